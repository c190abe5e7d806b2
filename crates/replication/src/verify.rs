//! Reads a share of a copy back, and writes again what is missing or damaged there.

use std::num::NonZeroUsize;

use sealstore_containers::{ObjectId, ObjectKind, ObjectName, commit_marker::RestorePoint};

use crate::{
    error::{ReplicaError, Result},
    lock::Locker,
    prune::Pruner,
    share::Share,
    transfer::Transfer,
};

pub(crate) struct Verifier<'a> {
    pub(crate) transfer: &'a Transfer<'a>,
    /// What the copy shows.
    pub(crate) point: &'a RestorePoint,
    pub(crate) jobs: NonZeroUsize,
}

impl Verifier<'_> {
    /// Returns the containers that the point needs, and that are damaged on both sides.
    pub(crate) fn verify(&self, share: &Share) -> Result<Vec<ObjectId>> {
        self.mend(self.point.entries().filter(|&number| share.has_entry(number)))?;
        let containers = share.in_copy.iter().map(|&id| ObjectName::container(id));
        let damaged = self.unsound(containers.collect())?.into_iter().map(|name| name.id);
        let mut doubted = Vec::from_iter(damaged);
        // The update has brought most of these since they were listed.
        for &id in &share.only_in_source {
            let (copy, name) = (self.transfer.target, ObjectName::container(id));
            doubted.extend(copy.blame(copy.objects().file_size(name))?.is_none().then_some(id));
        }
        let mut lost = Vec::new();
        for id in self.needed(doubted)? {
            if !self.copy_again(ObjectName::container(id))? {
                self.transfer.copy_remains(ObjectName::container(id))?;
                lost.push(id);
            }
        }
        Ok(lost)
    }

    /// Whether a container that the point needs has a shorter lock than the point. Only someone who
    /// has extended the point's lock alone, to put off its renewal, can cause that.
    pub(crate) fn finds_short_lock(&self, share: &Share, locker: &Locker) -> Result<bool> {
        let Some(&id) = share.in_copy.first() else { return Ok(false) };
        let (source, name) = (&self.transfer.source, ObjectName::container(id));
        // Asking the source first saves reading the log for a container that is long retired.
        Ok(!locker.covers(name)?
            && source.blame(source.objects().file_size(name))?.is_some()
            && !self.needed(vec![id])?.is_empty())
    }

    fn unsound(&self, mut names: Vec<ObjectName>) -> Result<Vec<ObjectName>> {
        let (environment, verify) = (&self.transfer.target.environment, Transfer::verify);
        let sound =
            environment.try_map(self.jobs.get(), &names, |&it| verify(self.transfer, it))?;
        let mut sound = sound.into_iter();
        names.retain(|_| sound.next() == Some(false));
        Ok(names)
    }

    /// Only the log can tell, so it is read whole if there is any doubt.
    fn needed(&self, mut ids: Vec<ObjectId>) -> Result<Vec<ObjectId>> {
        if !ids.is_empty() {
            ids.sort_unstable_by(|one, other| other.cmp(one));
            let pruner = Pruner { copy: self.transfer.target, jobs: self.jobs };
            let needed = match pruner.needed(&ids, &[*self.point]) {
                // The lost entry may lie outside the share, which would then never move on to it.
                Err(ReplicaError::CopyDamaged(_)) => {
                    self.mend(self.point.entries())?;
                    pruner.needed(&ids, &[*self.point])
                }
                needed => needed,
            };
            let mut needed = needed?.into_iter();
            ids.retain(|_| needed.next() == Some(true));
        }
        Ok(ids)
    }

    /// Makes sure that the copy has these log entries and its key header.
    fn mend(&self, entries: impl Iterator<Item = u64>) -> Result<()> {
        let header = ObjectName::numbered(ObjectKind::KeyHeader, self.point.header);
        let entries = entries.map(|number| ObjectName::numbered(ObjectKind::LogEntry, number));
        for name in self.unsound(entries.chain([header]).collect())? {
            if !self.copy_again(name)? {
                return Err(ReplicaError::CopyDamaged(name));
            }
        }
        Ok(())
    }

    fn copy_again(&self, name: ObjectName) -> Result<bool> {
        let is_copied = self.transfer.copy_anew(name)?;
        if is_copied {
            tracing::warn!(object = %name, "the copy had lost an object, so it was copied again");
        }
        Ok(is_copied)
    }
}
