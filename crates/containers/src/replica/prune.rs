//! Deletes from a copy what only its old restore points need.

use std::time::SystemTime;

use super::{Replica, RestorePoint, Result};
use crate::outline::ids;
use crate::{ObjectId, ObjectKind, ObjectName};

/// Each page of the containers' listing takes 17 bytes an id, and a pass over the log.
const JUDGED_AT_ONCE: usize = 1 << 22;
const REMOVED_AT_ONCE: usize = 4096;
const CHECKPOINTS_KEPT: usize = 2;

impl Replica {
    /// Gives up the points that a later one had replaced by `time`, and deletes what no other
    /// needs. Returns how many objects that was. Only the copy's own log decides.
    pub fn delete_replaced(&self, time: SystemTime) -> Result<u64> {
        let (shown, points) = (self.point()?.map_or(0, |point| point.number), self.points()?);
        let is_old = |point: &&RestorePoint| point.time() <= time && point.number <= shown;
        let old = points.iter().take_while(is_old).count();
        let Some(kept @ [oldest, ..]) = old.checked_sub(1).map(|first| &points[first..]) else {
            return Ok(0);
        };
        // Durably and first, so that nobody goes back to a point that is no longer whole.
        self.remove_below(ObjectKind::Replica, oldest.number.into())?;
        self.target.own(self.target.storage().settle(ObjectKind::Replica))?;

        let beyond = Some(ObjectId(u128::from(oldest.head) + 1));
        let checkpoints = self.target.list(ObjectKind::Checkpoint, beyond, CHECKPOINTS_KEPT)?;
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
            let mut listed = self.target.list(ObjectKind::Container, below, JUDGED_AT_ONCE)?;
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

    /// For each container of a listing: whether it is in force at the first of `points`, or named
    /// on the way to another.
    fn needed(&self, listed: &[ObjectId], points: &[RestorePoint]) -> Result<Vec<bool>> {
        let (mut needed, mut done) = (vec![false; listed.len()], 0);
        let mut mark = |id: ObjectId, is_needed| {
            if let Ok(place) = listed.binary_search_by(|other| id.cmp(other)) {
                needed[place] = is_needed;
            }
        };
        for (place, point) in points.iter().enumerate() {
            self.target.follow(point.base.max(done + 1)..=point.head, self.jobs, |link| {
                link.named(Some(point.base)).for_each(|id| mark(id, true));
                if place == 0 {
                    ids(&link.outline.retired).for_each(|id| mark(id, false));
                }
                Ok(())
            })?;
            done = point.head;
        }
        Ok(needed)
    }

    /// Ids count from 1, and the ceiling's is 0.
    fn remove_below(&self, kind: ObjectKind, id: u128) -> Result<u64> {
        let (mut below, mut removed) = (ObjectId(id), 0);
        loop {
            let mut listed = self.target.list(kind, Some(below), REMOVED_AT_ONCE)?;
            listed.retain(|id| id.0 > 0);
            let Some(&last) = listed.last() else { return Ok(removed) };
            (below, removed) = (last, removed + self.remove(kind, &listed)?);
        }
    }

    fn remove(&self, kind: ObjectKind, ids: &[ObjectId]) -> Result<u64> {
        let remove = |&id: &_| self.target.objects().remove_files(ObjectName { kind, id });
        for batch in ids.chunks(REMOVED_AT_ONCE) {
            self.target.own(self.target.environment.try_map(self.jobs.get(), batch, remove))?;
        }
        Ok(ids.len() as u64)
    }
}
