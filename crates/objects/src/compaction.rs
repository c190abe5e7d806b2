//! Replaces a bucket's journal with one that has only what is alive.
//!
//! No content moves: the new journal shares the old one's chunks. The store keeps the old one for the
//! undo period, and garbage collection then frees what only that had.
//!
//! Writes go on while the live records are copied. What they have changed is then repeated in the
//! new journal, and they wait only for the last of that.

use std::{collections::BTreeMap, ops::Range, sync::Arc};

use sealstore_client::{Journal, JournalWriter, SnapshotId};

use crate::{
    ClientError, Result,
    chain::{Chain, Link},
    follower::{Follower, Position},
    format::{Record, Tier},
    index::{Index, PARTS, place_of},
    store::Store,
};

pub(crate) const BLOCK_BYTES: usize = 1 << 20;
/// Repeating changes is quicker than making them, so each round leaves fewer.
const ROUNDS: usize = 4;
/// Beyond so many extents of parts, an upload that is completed meanwhile is copied a second time.
const MAX_MOVED_EXTENTS: usize = 1 << 18;

/// A new journal that is being written.
struct Successor {
    writer: JournalWriter,
    chain: Chain,
    /// The journal that it copies from.
    source: SnapshotId,
    /// Where the extents of parts have gone: by the old start, the old end and the new start. An
    /// object that is made of those parts takes them over.
    moved: BTreeMap<u64, (u64, u64)>,
}

/// A compaction that is under way.
pub(crate) struct Compaction {
    follower: Arc<Follower>,
    successor: Successor,
    /// The index of the new journal, so that nothing has to be read back.
    index: Arc<Index>,
    /// The old journal's chain, as far as the new journal has all that it says.
    copied: Chain,
}

impl Successor {
    async fn begin(store: &Store, source: SnapshotId) -> Result<Self> {
        let (mut writer, mut chain) = (JournalWriter::open(&store.client).await?, Chain::new());
        chain.append(writer.upload(), Vec::new(), Tier::Inherited).await?;
        Ok(Self { writer, chain, source, moved: BTreeMap::new() })
    }

    /// Appends the content of `records` and then a block of them, and returns them as they are there.
    /// Records that repeat changes come with the index of what it has so far.
    async fn append(
        &mut self,
        mut records: Vec<Record>,
        so_far: Option<&Index>,
    ) -> Result<Vec<Record>> {
        for record in &mut records {
            let is_part = place_of(record).0 == PARTS;
            let is_of_parts = record.entry.as_ref().is_some_and(|it| !it.upload.is_empty());
            let so_far = so_far.filter(|_| is_of_parts);
            let copy = so_far.map(|index| index.lookup()?.get(place_of(record))).transpose()?;
            let Some(entry) = &mut record.entry else { continue };
            // Such an object may be huge, and its content would count twice against the quota.
            if let Some(copy) = copy.flatten().and_then(|it| it.entry)
                && (&copy.upload, &copy.etag, &copy.parts)
                    == (&entry.upload, &entry.etag, &entry.parts)
            {
                entry.extents = copy.extents;
                continue;
            }
            let old: Vec<_> = entry.ranges().collect();
            entry.extents.clear();
            for mut range in old {
                while so_far.is_some()
                    && let Some(new) = self.take_moved(&mut range)
                {
                    entry.push_range(new);
                }
                let start = self.writer.upload().appended();
                self.writer.upload().copy(self.source, range.clone()).await?;
                entry.push_range(start..self.writer.upload().appended());
                if is_part && self.moved.len() < MAX_MOVED_EXTENTS {
                    self.moved.insert(range.start, (range.end, start));
                }
            }
        }
        self.chain.append(self.writer.upload(), records.clone(), Tier::Inherited).await?;
        Ok(records)
    }

    /// Takes a part's extent off the start of `range`, and returns where that is now.
    fn take_moved(&mut self, range: &mut Range<u64>) -> Option<Range<u64>> {
        let (end, new) = self.moved.remove(&range.start).filter(|(end, _)| *end <= range.end)?;
        Some(new..new + (end - std::mem::replace(&mut range.start, end)))
    }
}

impl Compaction {
    /// Does nearly all of the work, and holds up no write.
    pub(crate) async fn prepare(follower: &Arc<Follower>) -> Result<Self> {
        follower.refresh().await?;
        let held = follower.hold().await;
        let Position { view, chain } = held.as_ref().ok_or(ClientError::Conflict)?;
        let (view, copied, store) = (view.clone(), chain.clone(), &follower.store);
        drop(held);
        let mut successor = Successor::begin(store, view.journal.id).await?;
        let (index, mut last) = (store.index_file.index().await?, None::<Record>);
        loop {
            let mut records = view.index.lookup()?.batch(last.as_ref(), BLOCK_BYTES)?;
            last = records.last().cloned();
            if last.is_none() {
                break;
            }
            // The index moves on, and whatever has come since is repeated below.
            let ends =
                |it: &Record| it.entry.iter().flat_map(|it| it.ranges()).map(|it| it.end).max();
            records.retain(|record| ends(record) <= Some(copied.end));
            index.apply(successor.append(records, None).await?).await?;
        }
        let mut compaction = Self { follower: follower.clone(), successor, index, copied };
        for _ in 0..ROUNDS {
            let before = compaction.copied.end;
            if compaction.catch_up().await?.size == before {
                break;
            }
        }
        Ok(compaction)
    }

    /// Puts the new journal in the old one's place. Only the bucket's writer calls this, so none of
    /// this gateway's commits can interfere.
    pub(crate) async fn finish(mut self) -> Result<()> {
        let old = self.catch_up().await?;
        let Successor { mut writer, mut chain, .. } = self.successor;
        // A block that is not inherited calls for the next compaction, which frees what has died.
        if self.index.usage().last_removal.is_some() {
            chain.append(writer.upload(), Vec::new(), Tier::Final).await?;
        }
        let mut held = self.follower.hold().await;
        self.follower.succeed(&mut held, writer.replace(&old).await?, self.index, chain);
        Ok(())
    }

    /// Repeats the changes that the old journal has gained, and returns that as it is then.
    async fn catch_up(&mut self) -> Result<Journal> {
        let (old, store) = (self.follower.refresh().await?.journal, self.follower.store.clone());
        if old.id != self.successor.source {
            return Err(ClientError::Conflict.into());
        }
        let links = Link::walk(&store, old.id, self.copied.end, old.size).await?;
        if !links.is_empty() {
            self.successor.writer.catch_up_with(&old).await?;
        }
        let (mut changes, mut bytes) = (Vec::new(), 0);
        for (left, link) in links.into_iter().rev().enumerate().rev() {
            changes.extend(self.copied.push(link.block(&store, old.id).await?)?);
            bytes += link.trailer.length as usize;
            if !changes.is_empty() && (left == 0 || bytes >= BLOCK_BYTES) {
                let records = std::mem::take(&mut changes);
                bytes = 0;
                self.index.apply(self.successor.append(records, Some(&self.index)).await?).await?;
            }
        }
        Ok(old)
    }
}

/// Replaces `old` with a journal of all that `index` has, whose extents lie in `source`.
pub(crate) async fn replace(
    store: &Store,
    old: &Journal,
    source: SnapshotId,
    index: &Index,
) -> Result<()> {
    let (mut successor, mut last) = (Successor::begin(store, source).await?, None::<Record>);
    loop {
        let records = index.lookup()?.batch(last.as_ref(), BLOCK_BYTES)?;
        last = records.last().cloned();
        if last.is_none() {
            return Ok(successor.writer.replace(old).await.map(drop)?);
        }
        successor.append(records, None).await?;
    }
}
