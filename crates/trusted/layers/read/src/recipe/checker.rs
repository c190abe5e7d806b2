//! The recipe check, which finds the ranges of a snapshot that cannot be read.

use alloc::{sync::Arc, vec::Vec};
use core::{ops::Range, slice};

use sealstore_boundary::Host;
use sealstore_format::{ChunkId, Link, LruBudget, Result, last_first, unless_damaged};
use sealstore_log::Version;
use sealstore_proto::limits::MAX_LIST_ITEMS;

use super::nodes::{read_children, read_extents};
use crate::{frame::Record, reader::Reader};

/// A random share of things that each have a uniformly distributed number.
#[derive(Clone, Copy, Default)]
pub struct Sample {
    share: f64,
    seed: u32,
}

impl Sample {
    /// Draws a `share` between 0 and 1.
    pub fn new(host: &Host, share: f64) -> Result<Self> {
        Ok(Self { share, seed: u32::from_le_bytes(host.random()?) })
    }

    /// Whether the thing with this number is in the sample.
    pub fn includes(self, number: u32) -> bool {
        f64::from(number.wrapping_add(self.seed)) < self.share * (f64::from(u32::MAX) + 1.0)
    }
}

/// How far the check of one snapshot has come.
pub struct RecipeCheck {
    unread: Vec<Visit>,
    /// How many lost ranges it has met, before neighbours were joined.
    met: usize,
    /// The ranges that cannot be read, in order.
    pub lost: Vec<Range<u64>>,
}

enum Visit {
    Enter(u64, Link),
    /// The node is sound if no more lost ranges than this have been met.
    Leave(ChunkId, usize),
}

enum Beneath {
    Children(Vec<Link>),
    Lost(Vec<Range<u64>>),
}

impl RecipeCheck {
    /// A check that starts at `root`.
    pub fn new(root: Option<Link>) -> Self {
        let unread = Vec::from_iter(root.map(|root| Visit::Enter(0, root)));
        Self { unread, met: 0, lost: Vec::new() }
    }

    /// Whether it has stopped short. A damaged leaf may recur in a snapshot all but endlessly.
    pub fn has_more(&self) -> bool {
        self.lost.len() >= MAX_LIST_ITEMS || self.met >= 256 * MAX_LIST_ITEMS
    }

    fn lose(&mut self, range: Range<u64>) {
        self.met += 1;
        let has_room = self.lost.len() < MAX_LIST_ITEMS;
        match self.lost.last_mut() {
            Some(last) if last.end == range.start => last.end = range.end,
            _ => self.lost.extend(has_room.then_some(range)),
        }
    }
}

/// The nodes that need not be checked again.
pub trait CheckedNodes {
    /// Whether an earlier check has found nothing lost beneath a node.
    fn is_checked(&self, node: ChunkId) -> Result<bool>;

    /// Notes that nothing is lost beneath a node.
    fn set_checked(&self, node: ChunkId) -> Result<()>;
}

/// A cache remembers only the nodes that were checked last.
impl CheckedNodes for LruBudget<ChunkId, ()> {
    fn is_checked(&self, node: ChunkId) -> Result<bool> {
        Ok(self.get(&node).is_some())
    }

    fn set_checked(&self, node: ChunkId) -> Result<()> {
        self.insert(node, (), 0);
        Ok(())
    }
}

/// What the checks of many snapshots share.
pub struct RecipeChecker {
    /// The leaves whose chunks are read even if nothing speaks against them.
    sample: Sample,
    /// A failure to read counts only until chunks move, since that may be its cause.
    unreadable: LruBudget<(ChunkId, Version), ()>,
}

impl RecipeChecker {
    /// A checker that reads the leaves in `sample`, and remembers failures within `bytes`.
    pub fn new(sample: Sample, bytes: usize) -> Self {
        Self { sample, unreadable: LruBudget::new(bytes) }
    }

    /// Forgets which chunks could not be read.
    pub fn forget(&self) {
        self.unreadable.clear();
    }

    /// Checks the next node, and returns how many of the snapshot's bytes it has read, or `None` at
    /// the end. A chunk is read if it or any of its bases is suspect or not sound.
    pub fn step(
        &self,
        reader: Reader<'_>,
        check: &mut RecipeCheck,
        nodes: &dyn CheckedNodes,
        is_suspect: &dyn Fn(ChunkId) -> Result<bool>,
    ) -> Result<Option<usize>> {
        while let Some(step) = check.unread.pop().filter(|_| !check.has_more()) {
            let (start, link) = match step {
                Visit::Enter(start, link) if !nodes.is_checked(link.id)? => (start, link),
                Visit::Leave(id, met) if met == check.met => {
                    nodes.set_checked(id)?;
                    continue;
                }
                _ => continue,
            };
            let reads_all = link.level == 0
                && link.fingerprint.words().next().is_some_and(|word| self.sample.includes(word));
            let read = || self.beneath(reader.healing(), start, &link, reads_all, is_suspect);
            let has_gaps = |beneath: &Beneath| {
                reader.uses_catalog() && matches!(beneath, Beneath::Lost(lost) if !lost.is_empty())
            };
            let beneath = reader.chunks.retrying_past_damage(read, has_gaps)?;
            check.unread.push(Visit::Leave(link.id, check.met));
            match beneath {
                Beneath::Lost(lost) => lost.into_iter().for_each(|range| check.lose(range)),
                Beneath::Children(children) => {
                    let placed = last_first(&children, start + link.length);
                    check.unread.extend(placed.map(|(start, child)| Visit::Enter(start, child)));
                }
            }
            return Ok(Some(if reads_all { link.length as usize } else { 0 }));
        }
        Ok(None)
    }

    fn beneath(
        &self,
        reader: Reader<'_>,
        start: u64,
        link: &Link,
        reads_all: bool,
        is_suspect: &dyn Fn(ChunkId) -> Result<bool>,
    ) -> Result<Beneath> {
        if link.level > 0
            && let Some(children) = unless_damaged(read_children(reader, link))?
        {
            return Ok(Beneath::Children(children));
        }
        let seem_sound = |records: &[Arc<Record>]| -> Result<bool> {
            let Some(all) = unless_damaged(reader.with_bases(records))? else { return Ok(false) };
            all.iter().map(|record| record.row.id).try_fold(!reads_all, |so_far, id| {
                Ok(so_far && reader.is_sound(id)? && !is_suspect(id)?)
            })
        };
        let (extents, mut lost) = (read_extents(reader, start, link)?, Vec::new());
        let records: Vec<_> = extents.iter().filter_map(|each| each.chunk.clone()).collect();
        let all_seem_sound = seem_sound(&records)?;
        for extent in extents {
            let is_readable = match &extent.chunk {
                Some(record) if all_seem_sound || seem_sound(slice::from_ref(record))? => true,
                Some(record) => self.can_read(reader, record)?,
                None => extent.is_hole,
            };
            lost.extend((!is_readable).then_some(extent.range));
        }
        Ok(Beneath::Lost(lost))
    }

    fn can_read(&self, reader: Reader<'_>, record: &Arc<Record>) -> Result<bool> {
        let key = (record.row.id, reader.version());
        if self.unreadable.get(&key).is_some() {
            return Ok(false);
        }
        let read = unless_damaged(reader.again(record).and_then(|it| reader.verified(&it)))?;
        if read.is_none() {
            self.unreadable.insert(key, (), 0);
        }
        Ok(read.is_some())
    }
}
