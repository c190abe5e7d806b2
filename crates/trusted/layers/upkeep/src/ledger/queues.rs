//! Names the pages of the ledger on which work waits, so that a run visits no others.

use alloc::{collections::BTreeSet, vec, vec::Vec};

use sealstore_format::{ObjectId, Parser, Result, WireWriter};
use spin::Mutex;

use super::{
    container::Container,
    paged::{Key, Paged, Value},
};

/// Things of about the same age build on the same others, which are then still in the cache.
const SORTED_AT_ONCE: usize = 1 << 16;

/// A kind of work that waits.
#[derive(Clone, Copy)]
pub(crate) enum Queue {
    /// Containers whose tables have yet to be read.
    Unsurveyed,
    /// Containers that chunks have left.
    Wasteful,
    /// Containers that wait to be merged.
    Tiny,
    /// Roots whose references have yet to be counted.
    Unheld,
    /// Roots whose references have yet to be taken back.
    Purged,
    /// Segments with chunks that no snapshot has.
    Dead,
    /// Segments with chunks that have left the newest snapshots, or never were in them.
    Outdated,
    /// Segments whose deltas this run is about to look through.
    Wanted,
}

const QUEUES: usize = Queue::Wanted as usize + 1;

/// How far a pass over some pages is. By default it goes over all.
#[derive(Default)]
pub(crate) struct Scan {
    pub(super) queue: Option<Queue>,
    page: u32,
    /// What is left of the last batch of containers.
    pub(super) batch: vec::IntoIter<(ObjectId, Container)>,
}

impl Scan {
    pub(crate) fn of(queue: Queue) -> Self {
        Self { queue: Some(queue), ..Default::default() }
    }
}

#[derive(Default)]
pub(crate) struct Queues(Mutex<[BTreeSet<u32>; QUEUES]>);

impl Queues {
    pub(super) fn add(&self, queue: Queue, page: u32) {
        self.0.lock().get_mut(queue as usize).map(|pages| pages.insert(page));
    }

    /// The next page that `scan` has not given yet, of the so many that there are.
    pub(super) fn next_of(&self, scan: &mut Scan, pages: u32) -> Option<u32> {
        let page = match scan.queue {
            Some(queue) => *self.0.lock().get(queue as usize)?.range(scan.page..).next()?,
            None => scan.page,
        };
        scan.page = page.saturating_add(1);
        (page < pages).then_some(page)
    }

    pub(super) fn remove(&self, queue: Queue, page: u32) {
        self.0.lock().get_mut(queue as usize).map(|pages| pages.remove(&page));
    }

    /// How many pages are in a queue.
    pub(crate) fn count(&self, queue: Queue) -> usize {
        self.0.lock().get(queue as usize).map_or(0, BTreeSet::len)
    }

    /// What `pick` makes of the entries on the next pages of `map`, in the order that it gives.
    pub(super) fn next_batch<V: Value, O: Ord + Copy, T>(
        &self,
        map: &Mutex<Paged<V>>,
        scan: &mut Scan,
        pick: impl Fn(Key, &V) -> Option<(O, T)>,
    ) -> Result<Option<Vec<T>>> {
        let (mut map, mut found) = (map.lock(), Vec::new());
        while found.len() < SORTED_AT_ONCE
            && let Some(page) = self.next_of(scan, map.pages())
        {
            found.extend(map.page(page)?.iter().filter_map(|(&key, value)| pick(key, value)));
        }
        found.sort_by_key(|(order, _)| *order);
        Ok((!found.is_empty()).then(|| found.into_iter().map(|(_, it)| it).collect()))
    }

    pub(super) fn write(&self, out: &mut WireWriter) {
        for pages in &*self.0.lock() {
            out.count(pages.len());
            let previous = [&0].into_iter().chain(pages);
            pages.iter().zip(previous).for_each(|(page, previous)| out.number(page - previous));
        }
    }

    /// Adds the pages that were written.
    pub(super) fn restore(&self, parser: &mut Parser<'_>) -> Result<()> {
        for pages in &mut *self.0.lock() {
            let mut page = 0;
            for _ in 0..parser.number(u32::MAX)? {
                page += parser.number(u32::MAX - page)?;
                pages.insert(page);
            }
        }
        Ok(())
    }
}
