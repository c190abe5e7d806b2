//! The part of the reducer that looks for an upload's chunks in its tenant's earlier snapshots.

use alloc::{boxed::Box, vec::Vec};

use sealstore_authority::privacy::Scheme;
use sealstore_format::{ErrorCode, Result, SnapshotId};
use sealstore_read::{Cache, MIN_CACHE_BYTES};

use super::Reducer;
use crate::added;

const LEAVES_A_JOB: usize = 16;

/// How far the comparison has come.
pub(super) struct Comparison {
    /// The snapshots that are left, the present one last.
    left: Vec<SnapshotId>,
    offset: u64,
    /// How many more chunks may be looked at.
    allowance: u64,
    /// Old recipes in the store's own cache would push out bases, and hide the loss of their files.
    cache: Cache,
}

impl Comparison {
    /// Frees what it keeps only so as not to read things twice.
    pub(super) fn free(&self) {
        self.cache.clear();
    }
}

impl Reducer {
    /// Goes some way through the snapshots that one called `name` may repeat. At their end it
    /// returns what the upload has added, or `Some(None)` if they could not be read.
    pub(crate) fn measure_added(&mut self, name: &str, now: i64) -> Option<Option<u64>> {
        match self.compare(name, now) {
            Ok(false) => None,
            // A backup is worth more than this figure, so no failure here ends it.
            outcome => Some(outcome.ok().map(|_| self.added.total())),
        }
    }

    /// Returns whether the comparison has ended.
    fn compare(&mut self, name: &str, now: i64) -> Result<bool> {
        // The other schemes hide from the host which earlier containers a backup has to do with.
        if !matches!(self.cx.log.policy().privacy.scheme, Scheme::Exact) {
            return Ok(true);
        }
        let mut walk = match self.comparison.take() {
            Some(walk) => walk,
            None if !self.added.has_news() => return Ok(true),
            None => {
                self.added.sort();
                let left = added::comparable(&self.cx.log, self.tenant.id, name, now)?;
                let cache = Cache::new(MIN_CACHE_BYTES);
                Box::new(Comparison { left, offset: 0, allowance: self.added.allowance(), cache })
            }
        };
        let is_worthwhile = walk.allowance > 0 && self.added.has_news();
        let Some(&id) = walk.left.last().filter(|_| is_worthwhile) else { return Ok(true) };
        if self.compare_with(id, &mut walk)? {
            walk.left.pop();
            walk.offset = 0;
        }
        self.comparison = Some(walk);
        Ok(false)
    }

    /// Looks at some leaves of one snapshot, and returns whether it is done with that.
    fn compare_with(&mut self, id: SnapshotId, walk: &mut Comparison) -> Result<bool> {
        let mut source = match self.take_source(id) {
            Err(ErrorCode::SnapshotNotFound) => return Ok(true),
            source => source?,
        };
        for _ in 0..LEAVES_A_JOB {
            let rest = walk.offset..source.length;
            let cursor = source.cursor.as_mut().filter(|_| !rest.is_empty() && walk.allowance > 0);
            let Some(cursor) = cursor else { return Ok(true) };
            let reader = self.cx.chunks.reader().through(&walk.cache).quiet();
            let read = || cursor.extents(reader, &rest).map(<[_]>::to_vec);
            let (leaf, mut looked_at) = (self.cx.chunks.retrying(read)?, 0);
            for (extent, _) in leaf.iter().filter(|it| it.chunk.is_some()).zip(0..walk.allowance) {
                self.added.discount(extent);
                looked_at += 1;
            }
            walk.allowance -= looked_at.max(1);
            walk.offset = leaf.last().ok_or(ErrorCode::Damaged)?.range.end;
        }
        self.copying.sources.put(source);
        Ok(false)
    }
}
