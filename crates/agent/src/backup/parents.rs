//! The parent snapshots, which are the earlier ones that a backup copies unchanged data from.
//!
//! A copy sends no bytes, and a stream cannot be read again. So a backup has to learn that a snapshot
//! has been found damaged before it copies more from it, and from then on send the bytes instead.

use std::time::{Duration, Instant};

use super::steps::StepSender;
use crate::Result;
use crate::cache::{CacheCandidate, CacheKey, CacheReader, Record, RecordKind};

/// Asking the daemon waits for all data in flight. So the next check comes this many times as long
/// later, which keeps the cost near 2%.
const RECHECK_FACTOR: u32 = 50;
const MIN_RECHECK_INTERVAL: Duration = Duration::from_millis(500);
/// After the input has paused for this long, the parents are checked again at once. Little data is
/// in flight then, and damage may have been found meanwhile.
const PAUSE: Duration = Duration::from_millis(50);

pub(super) struct ParentSnapshots {
    /// Each parent's cache file, and whether the parent may still be copied from.
    all: Vec<(CacheReader, bool)>,
    next_recheck: Instant,
    /// The parent in which something was last found.
    last_found: usize,
    /// One of them is the last backup of this name, and says which files that had.
    pub has_own_versions: bool,
}

impl ParentSnapshots {
    pub(super) fn new(candidates: Vec<CacheCandidate>) -> Self {
        let (mut all, mut has_own_versions) = (Vec::new(), false);
        for candidate in candidates {
            let is_own = candidate.is_own;
            let Some(parent) = candidate.load() else { continue };
            has_own_versions |= is_own && parent.has_versions;
            all.push((parent, true));
        }
        let next_recheck = Instant::now() + MIN_RECHECK_INTERVAL;
        Self { all, last_found: 0, next_recheck, has_own_versions }
    }

    /// What a committed snapshot had at the path with this key.
    pub(super) fn last_version(&mut self, path: &CacheKey) -> Option<Record> {
        let mut committed = self.all.iter_mut().filter(|(parent, _)| parent.has_versions);
        committed.find_map(|(parent, _)| Some(parent.find(path, RecordKind::Version)?.1))
    }

    pub(super) fn get(&mut self, index: usize) -> &mut CacheReader {
        &mut self.all[index].0
    }

    /// The chunk that is likely to come next, since it followed the last one that was found.
    pub(super) fn expected_chunk(&mut self) -> Option<Record> {
        self.all.get_mut(self.last_found)?.0.expected_chunk()
    }

    /// Returns the index of the first parent that has `key`, and the number and content of its
    /// record.
    pub(super) fn find(
        &mut self,
        key: &CacheKey,
        kind: RecordKind,
    ) -> Option<(usize, u64, Record)> {
        let mut usable = self.all.iter_mut().enumerate().filter(|(_, (_, is_usable))| *is_usable);
        let found = usable.find_map(|(index, (parent, _))| {
            parent.find(key, kind).map(|(number, record)| (index, number, record))
        });
        found.inspect(|&(index, ..)| self.last_found = index)
    }

    /// Like [`ParentSnapshots::find`], but now and then it first asks the daemon which parents are
    /// still intact.
    pub(super) fn find_to_copy(
        &mut self,
        key: &CacheKey,
        kind: RecordKind,
        steps: &mut StepSender,
    ) -> Result<Option<(usize, u64, Record)>> {
        let found = self.find(key, kind);
        if found.is_none() || Instant::now() < self.next_recheck {
            return Ok(found);
        }
        let start = Instant::now();
        for (parent, is_usable) in self.all.iter_mut().filter(|(_, is_usable)| *is_usable) {
            *is_usable = steps.can_copy_from(parent.snapshot)?;
        }
        self.next_recheck =
            Instant::now() + (start.elapsed() * RECHECK_FACTOR).max(MIN_RECHECK_INTERVAL);
        Ok(found.filter(|&(index, ..)| self.all[index].1).or_else(|| self.find(key, kind)))
    }

    /// Notes how long the input kept the backup waiting for the bytes that come next.
    pub(super) fn note_wait(&mut self, wait: Duration) {
        if wait >= PAUSE {
            self.next_recheck = Instant::now();
        }
    }
}
