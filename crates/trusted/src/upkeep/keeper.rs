//! The state of a run, and how it changes the store.

use alloc::{sync::Arc, vec::Vec};

use sealstore_proto::{
    internal::{ObjectKind, ShelfHead},
    v1::{StoreTotals, UpkeepStage},
};

use super::{
    ledger::{Container, Ledger},
    pace::{Pace, READ_EFFORT},
    rebuild,
    rewriter::Rewriter,
    shorten::Past,
};
use crate::{
    ErrorCode, Result,
    container::Record,
    directory::{Home, Places},
    host::object_name,
    ids::{ChunkId, ObjectId, SegmentId},
    log::{Change, Condition, Entry, Position},
    read::{Cache, MIN_CACHE_BYTES, Overlay, Reader, Table, unless_damaged},
    require,
    store::Store,
};

pub(super) struct Keeper {
    pub(super) store: Arc<Store>,
    pub(super) pace: Pace,
    pub(super) ledger: Ledger,
    pub(super) rewriter: Rewriter,
    /// How far the ledger has followed the log.
    pub(super) position: Position,
    pub(super) past: Past,
    /// The shelves and totals when the run began.
    pub(super) shelves: Vec<ShelfHead>,
    pub(super) totals: StoreTotals,
    pub(super) purpose: Purpose,
    /// It has failed to read a recipe node or a table, and so cannot tell all that is needed.
    pub(super) has_lost_links: bool,
    /// Starts empty, so that whatever a check reads has come from the disk since it began.
    own_cache: Option<Cache>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Purpose {
    /// It drops chunks, and so has to know which are live.
    Collect,
    /// It gives chunks other bases, and so has to know what uploads build on.
    Optimize,
    /// It takes nothing away from an upload.
    Check,
    /// Nor does it, and it reads what is left of a log with a gap.
    Rebuild,
}

impl Keeper {
    /// Stands at the head of the log, with an empty ledger.
    pub(super) fn new(store: Arc<Store>, pace: Pace, purpose: Purpose) -> Result<Self> {
        if !pace.is_dry_run {
            store.settle_log()?;
        }
        let reads_disk = matches!(purpose, Purpose::Check | Purpose::Rebuild);
        if reads_disk {
            store.host.forget_frames()?;
        }
        store.barrier.rewind();
        let (head, totals, shelves) = store.log.moment();
        // Reading the log passes through every size that the store has had since its base.
        let most_containers = totals.containers.max(2 * (head.sequence - store.log.base()));
        Ok(Self {
            ledger: Ledger::new(&store, most_containers, store.settings.upkeep_bytes / 4 * 3),
            rewriter: Rewriter::default(),
            position: head,
            past: Past::new(&store),
            own_cache: reads_disk
                .then(|| Cache::new(store.settings.upkeep_bytes.max(MIN_CACHE_BYTES))),
            store,
            pace,
            shelves,
            totals,
            purpose,
            has_lost_links: false,
        })
    }

    /// Opens for a repair. If the log has lost entries, it writes the log anew first.
    pub(super) async fn open_whole(store: Arc<Store>, pace: Pace, has_gap: bool) -> Result<Self> {
        if !has_gap
            && !store.log.is_broken()
            && let Some(mut keeper) =
                unless_damaged(Self::open(store.clone(), pace.clone(), Purpose::Check).await)?
        {
            // Someone may have put the lost entries back.
            store.log.set_condition(Condition::Whole);
            if !pace.is_for_owner || !keeper.has_lost_end().await? {
                return Ok(keeper);
            }
        }
        rebuild::rebuild_log(store.clone(), pace.clone()).await?;
        Self::open(store, pace, Purpose::Check).await
    }

    /// Reads the whole log, and fails unless that leads to its head.
    pub(super) async fn open(store: Arc<Store>, pace: Pace, purpose: Purpose) -> Result<Self> {
        let mut keeper = Self::new(store, pace, purpose)?;
        let head = core::mem::replace(&mut keeper.position, keeper.store.log_start()?);
        keeper.pace.begin(UpkeepStage::ReadingLog, head.sequence - keeper.position.sequence).await;
        while keeper.position.sequence < head.sequence {
            keeper.read_entry()?;
            keeper.pace.advance(1);
            keeper.pace.spend(READ_EFFORT).await;
        }
        require(keeper.position == head, ErrorCode::Damaged)?;
        Ok(keeper)
    }

    pub(super) fn read_entry(&mut self) -> Result<Entry> {
        let entry = self.store.entry_after(self.position)?;
        self.ledger.apply(&entry, self.past.base)?;
        self.past.add(&entry);
        self.position = entry.position;
        Ok(entry)
    }

    /// Sees the store as the log has it, with the changes that are still to be committed.
    pub(super) fn reader(&self) -> Reader<'_> {
        Reader::with(&self.store, self)
            .through(self.own_cache.as_ref().unwrap_or(&self.store.cache))
    }

    /// Has later reads go to the disk again.
    pub(super) fn forget_what_was_read(&self) {
        self.own_cache.iter().for_each(Cache::clear);
    }

    /// A container's table. It may be unreadable only if nothing sound depends on it.
    pub(super) fn table(&self, id: ObjectId, container: &Container) -> Result<Option<Arc<Table>>> {
        let table = self.reader().table(id);
        match unless_damaged(table)? {
            None if container.sound > 0 => {
                self.store.suspect_container(id);
                Err(ErrorCode::Damaged)
            }
            table => Ok(table),
        }
    }

    /// Whether `container` is where this chunk lies, and it is not lost.
    pub(super) fn is_in_force(&self, container: ObjectId, record: &Record) -> Result<bool> {
        Ok(self.ledger.home(record.row.id)? == Some(Home { container, is_lost: false }))
    }

    /// Stores all that was rewritten, and then lets go of the containers that it replaces.
    pub(super) async fn commit(&mut self) -> Result<()> {
        let change = self.rewriter.write(&self.store)?;
        let retired = change.retired.iter().map(|name| ObjectId::try_from(&name.id));
        let retired: Vec<_> = retired.collect::<Result<_>>()?;
        let [gained, lost] =
            [change.gained, change.lost].map(|it| stored_bytes(&it.unwrap_or_default()));
        if !change.moved.is_empty() || !retired.is_empty() {
            self.append(change)?;
            self.remove(&retired)?;
        }
        self.store.barrier.release();
        {
            let mut report = self.pace.report();
            report.written_bytes += gained;
            report.removed_bytes += lost;
        }
        self.catch_up().await
    }

    /// Forgets what was not committed, for lack of room.
    pub(super) async fn give_up_rewriting(&mut self) -> Result<()> {
        self.rewriter = Rewriter::default();
        self.commit().await
    }

    pub(super) async fn commit_if_full(&mut self) -> Result<()> {
        if self.rewriter.is_full() { self.commit().await } else { Ok(()) }
    }

    pub(super) fn append(&self, change: Change) -> Result<Position> {
        let writer = self.store.writer();
        writer.append(change).map(|()| self.store.log.head()).inspect_err(|_| {
            if writer.is_in_doubt() {
                self.store.barrier.abandon();
            }
        })
    }

    pub(super) fn remove(&self, containers: &[ObjectId]) -> Result<()> {
        self.pace.report().removed_containers += containers.len() as u64;
        if containers.is_empty() || self.pace.is_dry_run {
            return Ok(());
        }
        self.store
            .host
            .remove(containers.iter().map(|&id| object_name(ObjectKind::Container, id)).collect())
    }

    /// Ends a run that has gone all the way, which leaves the totals with `lost` too much.
    pub(super) fn finish(self, lost: StoreTotals) -> Result<()> {
        if !self.pace.is_dry_run && lost != StoreTotals::default() {
            self.append(Change { lost: Some(lost), ..Default::default() })?;
        }
        // The host's caches only save time and space.
        self.store.host.tidy(self.pace.is_dry_run).ok();
        Ok(())
    }
}

impl Overlay for Keeper {
    fn record(&self, id: ChunkId) -> Option<Arc<Record>> {
        self.rewriter.record(id)
    }

    fn places(&self, id: SegmentId) -> Result<Option<Arc<Places>>> {
        self.ledger.places(id).map(Some)
    }

    fn has_all_places(&self) -> bool {
        true
    }
}

pub(super) fn stored_bytes(totals: &StoreTotals) -> u64 {
    totals.after_compression_bytes.saturating_add(totals.metadata_bytes)
}

/// Roughly the bytes that a chunk takes in its container.
pub(super) fn weight(record: &Record) -> u64 {
    const ROW_BYTES: u64 = 48;
    let (stored, length) = record.frame.place().map_or((1, 1), |it| (it.stored_length, it.length));
    ROW_BYTES + u64::from(record.row.encoded_length) * u64::from(stored) / u64::from(length.max(1))
}
