//! Keeps all that a copy shows under Object Lock.
//!
//! All of it is locked until one time, which is half a span further off than it has to be. So most
//! runs only lock what they write, and one run in each half span extends every lock. A restore
//! point is locked last, so the end of its own lock says until when all that it needs is safe.

use std::{
    num::NonZeroUsize,
    time::{Duration, SystemTime},
};

use sealstore_authority::Digest;
use sealstore_containers::{
    ObjectId, ObjectKind, ObjectName, commit_marker::RestorePoint, copies::ObjectLock,
};

use crate::{
    error::Result,
    prune::{CHECKPOINTS_KEPT, Pruner},
    side::Side,
    update::SEALED_KEYS,
};

const ENTRIES_AT_ONCE: usize = 1 << 16;

pub(crate) struct Locker<'a> {
    pub(crate) copy: &'a Side,
    pub(crate) lock: &'a dyn ObjectLock,
    pub(crate) span: Duration,
    pub(crate) jobs: NonZeroUsize,
}

impl Locker<'_> {
    /// Locks a copy of `store` that shows no point yet.
    pub(crate) fn begin(&self, store: &Digest) -> Result<SystemTime> {
        let until = self.furthest();
        self.copy.blame(self.lock.begin(store, self.span, until)).map(|()| until)
    }

    /// Makes sure that `point` stays locked for a span from now, and returns until when it is.
    /// What is written afterwards is locked until then too.
    pub(crate) fn keep(&self, point: &RestorePoint) -> Result<SystemTime> {
        let name = ObjectName::numbered(ObjectKind::Replica, point.number);
        let end = match self.lock.spans() {
            Some(_) => self.copy.blame(self.lock.end_of(name))?,
            None => None,
        };
        let Some(end) = end.filter(|&end| self.is_far_enough(end)) else {
            return self.renew(point);
        };
        let until = end.min(self.furthest());
        self.copy.blame(self.lock.begin(&point.store, self.span, until)).map(|()| until)
    }

    /// Whether an object's lock lasts for a span from now.
    pub(crate) fn covers(&self, name: ObjectName) -> Result<bool> {
        Ok(self.copy.blame(self.lock.end_of(name))?.is_some_and(|end| self.is_far_enough(end)))
    }

    /// Extends the lock on all that `point` needs.
    pub(crate) fn renew(&self, point: &RestorePoint) -> Result<SystemTime> {
        let until = self.begin(&point.store)?;
        let extend = |kind: ObjectKind, ids: &[ObjectId]| {
            let mut kinds = [kind].into_iter().chain(kind.spare());
            self.copy.blame(kinds.try_for_each(|kind| self.lock.extend_all(kind, ids)))
        };
        self.copy.blame(self.lock.extend_records(self.span))?;
        extend(ObjectKind::KeyHeader, &[ObjectId(point.header.into())])?;
        let mut sealed = self.copy.list(ObjectKind::SealedKeys, None, SEALED_KEYS)?;
        sealed.retain(|id| id.0 >> 64 == point.header.into());
        extend(ObjectKind::SealedKeys, &sealed)?;
        let checkpoints = self.copy.list(ObjectKind::Checkpoint, None, CHECKPOINTS_KEPT)?;
        extend(ObjectKind::Checkpoint, &checkpoints)?;
        let mut entries = point.entries().rev().map(|number| ObjectId(number.into())).peekable();
        while entries.peek().is_some() {
            extend(ObjectKind::LogEntry, &Vec::from_iter(entries.by_ref().take(ENTRIES_AT_ONCE)))?;
        }
        let pruner = Pruner { copy: self.copy, jobs: self.jobs };
        pruner.judge_containers(&[*point], true, |ids| extend(ObjectKind::Container, ids))?;
        extend(ObjectKind::Replica, &[ObjectId(point.number.into())]).map(|()| until)
    }

    fn is_far_enough(&self, end: SystemTime) -> bool {
        end >= self.copy.environment.wall_clock() + self.span
    }

    /// This is a whole second, as a server may keep no finer times.
    fn furthest(&self) -> SystemTime {
        let time = self.copy.environment.wall_clock() + self.span + self.span / 2;
        let since = time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
        SystemTime::UNIX_EPOCH + Duration::from_secs(since.as_secs() + 1)
    }
}
