//! Deletes from a copy what only its old restore points need.

use std::num::NonZeroUsize;

use sealstore_containers::{ObjectId, ObjectKind, ObjectName, commit_marker::RestorePoint};

use crate::{error::Result, side::Side};

/// Each page of the containers' listing takes 17 bytes an id, and a pass over the log.
const JUDGED_AT_ONCE: usize = 1 << 22;
const REMOVED_AT_ONCE: usize = 4096;
const CHECKPOINTS_KEPT: usize = 2;

pub(crate) struct Pruner<'a> {
    pub(crate) copy: &'a Side,
    pub(crate) jobs: NonZeroUsize,
}

impl Pruner<'_> {
    /// Deletes the points before `kept` and all that only they need. Returns how many objects that
    /// was.
    pub(crate) fn keep_only(&self, kept: &[RestorePoint]) -> Result<u64> {
        let Some(oldest) = kept.first() else { return Ok(0) };
        // The points are deleted first and durably, so that nobody rewinds to one that lacks
        // objects.
        self.remove_below(ObjectKind::Replica, oldest.number.into())?;
        self.copy.blame(self.copy.storage().settle(ObjectKind::Replica))?;

        let beyond = Some(ObjectId(u128::from(oldest.head) + 1));
        let checkpoints = self.copy.list(ObjectKind::Checkpoint, beyond, CHECKPOINTS_KEPT)?;
        let checkpoint = checkpoints.last().map_or(0, |id| id.0).max(oldest.base.into());
        Ok(self.remove_containers(kept)?
            + self.remove_below(ObjectKind::LogEntry, oldest.base.into())?
            + self.remove_below(ObjectKind::Checkpoint, checkpoint)?
            + self.remove_below(ObjectKind::KeyHeader, oldest.header.into())?
            + self.remove_below(ObjectKind::SealedKeys, u128::from(oldest.header) << 64)?)
    }

    fn remove_containers(&self, kept: &[RestorePoint]) -> Result<u64> {
        let (mut below, mut removed) = (None, 0);
        loop {
            let mut listed = self.copy.list(ObjectKind::Container, below, JUDGED_AT_ONCE)?;
            let is_last = listed.len() < JUDGED_AT_ONCE;
            below = listed.last().copied();
            let mut needed = self.needed(&listed, kept)?.into_iter();
            listed.retain(|_| needed.next() == Some(false));
            removed += self.remove(ObjectKind::Container, &listed)?;
            if is_last {
                return Ok(removed);
            }
        }
    }

    /// For each container of a listing: whether the first of `points` needs it, or a log entry
    /// on the way to a later one adds it.
    fn needed(&self, listed: &[ObjectId], points: &[RestorePoint]) -> Result<Vec<bool>> {
        let (mut needed, mut done) = (vec![false; listed.len()], 0);
        let mut mark = |id: ObjectId, is_needed| {
            if let Ok(position) = listed.binary_search_by(|other| id.cmp(other)) {
                needed[position] = is_needed;
            }
        };
        for (position, point) in points.iter().enumerate() {
            self.copy.follow(point.base.max(done + 1)..=point.head, self.jobs, |summary| {
                summary.added(Some(point.base)).for_each(|id| mark(id, true));
                if position == 0 {
                    summary.retired().for_each(|id| mark(id, false));
                }
                Ok(())
            })?;
            done = point.head;
        }
        Ok(needed)
    }

    /// Removes the objects of a kind whose ids are below `id`. The id 0 stays, since it is the
    /// commit marker's and no other object's.
    fn remove_below(&self, kind: ObjectKind, id: u128) -> Result<u64> {
        let (mut below, mut removed) = (ObjectId(id), 0);
        loop {
            let mut listed = self.copy.list(kind, Some(below), REMOVED_AT_ONCE)?;
            listed.retain(|id| id.0 > 0);
            let Some(&last) = listed.last() else { return Ok(removed) };
            (below, removed) = (last, removed + self.remove(kind, &listed)?);
        }
    }

    fn remove(&self, kind: ObjectKind, ids: &[ObjectId]) -> Result<u64> {
        let remove = |&id: &_| self.copy.objects().remove_files(ObjectName { kind, id });
        for batch in ids.chunks(REMOVED_AT_ONCE) {
            self.copy.blame(self.copy.environment.try_map(self.jobs.get(), batch, remove))?;
        }
        Ok(ids.len() as u64)
    }
}
