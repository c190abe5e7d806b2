//! Keeps all that a copy shows under Object Lock.
//!
//! All of it is locked until one time, which is half a span further off than it has to be. So most
//! runs only lock what they write, and one run in each half span extends every lock. A restore
//! point is locked last, so the end of its own lock says until when all that it needs is safe.
//! A thief can extend that lock alone, so the end that is known from outside the bucket counts too.

use std::{
    hash::{BuildHasher, RandomState},
    num::NonZeroUsize,
    sync::{Mutex, PoisonError},
    time::{Duration, SystemTime},
};

use sealstore_authority::Digest;
use sealstore_containers::{
    ObjectId, ObjectKind, ObjectName, commit_marker::RestorePoint, copies::ObjectLock,
};

use crate::{
    error::{ReplicaError, Result},
    prune::{CHECKPOINTS_KEPT, Pruner},
    side::Side,
    update::SEALED_KEYS,
};

const ENTRIES_AT_ONCE: usize = 1 << 16;

/// Until when a copy is locked, as far as is known without trusting its bucket.
#[derive(Default)]
pub(crate) struct KnownEnd(Mutex<Option<SystemTime>>);

impl KnownEnd {
    pub(crate) fn get(&self) -> Option<SystemTime> {
        *self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn set(&self, end: SystemTime) -> SystemTime {
        *self.0.lock().unwrap_or_else(PoisonError::into_inner).insert(end)
    }
}

pub(crate) struct Locker<'a> {
    pub(crate) known: &'a KnownEnd,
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
        self.go_on(point)?.map_or_else(|| self.renew(point), Ok)
    }

    /// Like [`keep`](Self::keep), for a point that no source vouches for and that may be forged.
    pub(crate) fn keep_everything(&self, point: &RestorePoint) -> Result<SystemTime> {
        let until = if self.known.get().is_some() { self.go_on(point)? } else { None };
        until.map_or_else(|| self.renew_everything(&point.store), Ok)
    }

    /// Goes on with the lock that `point` has, unless its renewal is due.
    fn go_on(&self, point: &RestorePoint) -> Result<Option<SystemTime>> {
        if self.lock.spans().is_none() {
            return Ok(None);
        }
        // A thief cannot foresee which entry is looked at.
        let count = (point.head.saturating_add(1)).saturating_sub(*point.entries().start());
        let entry = RandomState::new().hash_one(()).checked_rem(count);
        let entry = entry.map(|back| ObjectName::numbered(ObjectKind::LogEntry, point.head - back));
        let mut until = self.known.get().into_iter().fold(self.furthest(), SystemTime::min);
        for name in
            entry.into_iter().chain([ObjectName::numbered(ObjectKind::Replica, point.number)])
        {
            until = until
                .min(self.copy.blame(self.lock.end_of(name))?.unwrap_or(SystemTime::UNIX_EPOCH));
        }
        if !self.is_far_enough(until) {
            return Ok(None);
        }
        self.copy.blame(self.lock.begin(&point.store, self.span, until))?;
        Ok(Some(self.known.set(until)))
    }

    /// Extends the lock on all that the bucket holds of `store`.
    pub(crate) fn renew_everything(&self, store: &Digest) -> Result<SystemTime> {
        let until = self.begin(store)?;
        self.copy.blame(self.lock.extend_records(self.span))?;
        self.copy.blame(self.lock.extend_everything())?;
        Ok(self.known.set(until))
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
        match pruner.judge_containers(&[*point], true, |ids| extend(ObjectKind::Container, ids)) {
            // With a gap in the log, any container may be needed.
            Err(ReplicaError::CopyDamaged(_)) => return self.renew_everything(&point.store),
            judged => judged?,
        }
        extend(ObjectKind::Replica, &[ObjectId(point.number.into())])?;
        Ok(self.known.set(until))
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
