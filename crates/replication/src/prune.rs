//! Deletes from a copy what only its old restore points need.

use std::{collections::BTreeSet, num::NonZeroUsize};

use sealstore_containers::{ObjectId, ObjectKind, ObjectName, commit_marker::RestorePoint};

use crate::{error::Result, progress::Progress, side::Side};

/// Each page of the containers' listing takes 17 bytes an id, and a pass over the log.
const JUDGED_AT_ONCE: usize = 1 << 22;
const REMOVED_AT_ONCE: usize = 4096;
pub(crate) const CHECKPOINTS_KEPT: usize = 2;

pub(crate) struct Pruner<'a> {
    pub(crate) copy: &'a Side,
    pub(crate) jobs: NonZeroUsize,
}

impl Pruner<'_> {
    /// Deletes the points before `oldest` and all that only they need. `kept` gives it and all later
    /// ones. Returns how many objects that was.
    pub(crate) fn keep_from(
        &self,
        oldest: &RestorePoint,
        kept: impl FnOnce() -> Result<Vec<RestorePoint>>,
    ) -> Result<u64> {
        // The points are deleted first and durably, so that nobody rewinds to one that lacks
        // objects.
        self.remove_below(ObjectKind::Replica, oldest.number.into())?;
        self.copy.blame(self.copy.storage().settle(ObjectKind::Replica))?;

        let beyond = Some(ObjectId(u128::from(oldest.head) + 1));
        let checkpoints = self.copy.list(ObjectKind::Checkpoint, beyond, CHECKPOINTS_KEPT)?;
        let checkpoint = checkpoints.last().map_or(0, |id| id.0).max(oldest.base.into());
        Ok(self.remove_containers(oldest, kept)?
            + self.remove_below(ObjectKind::LogEntry, oldest.base.into())?
            + self.remove_below(ObjectKind::Checkpoint, checkpoint)?
            + self.remove_below(ObjectKind::KeyHeader, oldest.header.into())?
            + self.remove_below(ObjectKind::SealedKeys, u128::from(oldest.header) << 64)?)
    }

    /// While the oldest point keeps its base, the log says what has been retired since the last
    /// time. Otherwise the entries between may never have been copied, and all has to be judged.
    fn remove_containers(
        &self,
        oldest: &RestorePoint,
        kept: impl FnOnce() -> Result<Vec<RestorePoint>>,
    ) -> Result<u64> {
        let (progress, mut removed) = (Progress::of(self.copy)?, 0);
        let mut remove = |ids: &[ObjectId]| {
            removed += self.remove(ObjectKind::Container, ids)?;
            Ok(())
        };
        if progress.pruned_base == Some(oldest.base)
            && (oldest.base..=oldest.head).contains(&progress.pruned_head)
        {
            let mut retired = BTreeSet::new();
            self.copy.follow(progress.pruned_head + 1..=oldest.head, self.jobs, |summary| {
                retired.extend(summary.retired());
                if retired.len() < REMOVED_AT_ONCE && summary.number < oldest.head {
                    return Ok(());
                }
                remove(&self.present(std::mem::take(&mut retired))?)
            })?;
        } else {
            self.judge_containers(&kept()?, false, remove)?;
        }
        if removed > 0 {
            self.copy.blame(self.copy.storage().settle(ObjectKind::Container))?;
        }
        Progress::change(self.copy, |progress| {
            (progress.pruned_base, progress.pruned_head) = (Some(oldest.base), oldest.head);
        })?;
        Ok(removed)
    }

    /// Leaves out the containers that were retired before any run had copied them.
    fn present(&self, ids: BTreeSet<ObjectId>) -> Result<Vec<ObjectId>> {
        let find = |&id: &_| {
            let size = self.copy.objects().file_size(ObjectName::container(id));
            size.map(|size| size.map(|_| id))
        };
        let found = self.copy.environment.try_map(self.jobs.get(), &Vec::from_iter(ids), find);
        Ok(self.copy.blame(found)?.into_iter().flatten().collect())
    }

    /// Gives `visit` the copy's containers that `points` need if `are_needed`, and otherwise those
    /// that they do not, greatest first.
    pub(crate) fn judge_containers(
        &self,
        points: &[RestorePoint],
        are_needed: bool,
        mut visit: impl FnMut(&[ObjectId]) -> Result<()>,
    ) -> Result<()> {
        let mut below = None;
        loop {
            let mut listed = self.copy.list(ObjectKind::Container, below, JUDGED_AT_ONCE)?;
            let is_last = listed.len() < JUDGED_AT_ONCE;
            below = listed.last().copied();
            let mut needed = self.needed(&listed, points)?.into_iter();
            listed.retain(|_| needed.next() == Some(are_needed));
            visit(&listed)?;
            if is_last {
                return Ok(());
            }
        }
    }

    /// For each container of a listing: whether the first of `points` needs it, or a log entry
    /// on the way to a later one adds it.
    pub(crate) fn needed(&self, listed: &[ObjectId], points: &[RestorePoint]) -> Result<Vec<bool>> {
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
        let storage = self.copy.storage();
        let remove = |&id: &_| self.copy.objects().remove_files(ObjectName { kind, id });
        for batch in ids.chunks(REMOVED_AT_ONCE) {
            // A bucket deletes many objects in one request.
            self.copy.blame(if storage.width() > 1 {
                kind.spare().into_iter().chain([kind]).try_for_each(|kind| {
                    storage.remove_all(&Vec::from_iter(
                        batch.iter().map(|&id| ObjectName { kind, id }),
                    ))
                })
            } else {
                self.copy.environment.try_map(self.jobs.get(), batch, remove).map(drop)
            })?;
        }
        Ok(ids.len() as u64)
    }
}
