//! Asks a bucket at once for all that the trusted core reads, one by one, when it opens a store.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use super::{Objects, Part};
use crate::{ObjectId, ObjectKind, ObjectName};

/// Each kind, with how many of its newest are listed and how many are read.
const KINDS: [(ObjectKind, usize, usize); 4] = [
    (ObjectKind::KeyHeader, 1, 1),
    (ObjectKind::SealedKeys, 256, 4),
    (ObjectKind::Checkpoint, 4, 1),
    (ObjectKind::LogEntry, 32, 32),
];
/// A core that comes later, such as one that was locked, asks afresh.
const LIFETIME: Duration = Duration::from_secs(1);

/// Each answer is given once, and none after a change to its kind.
#[derive(Default)]
pub(super) struct Opening {
    made: Option<Instant>,
    /// Each with the limit that it was listed with.
    listings: HashMap<ObjectKind, (usize, Vec<ObjectId>)>,
    parts: HashMap<ObjectName, Part>,
}

impl Opening {
    pub(super) fn take_listing(
        &mut self,
        now: Instant,
        kind: ObjectKind,
        limit: usize,
    ) -> Option<Vec<ObjectId>> {
        let (listed, mut ids) = self.if_fresh(now).listings.remove(&kind)?;
        ids.truncate(limit);
        (limit <= listed).then_some(ids)
    }

    pub(super) fn take_part(&mut self, now: Instant, name: ObjectName) -> Option<Part> {
        self.if_fresh(now).parts.remove(&name)
    }

    pub(super) fn forget(&mut self, name: ObjectName) {
        self.listings.remove(&name.kind.original());
        self.parts.remove(&name);
    }

    fn if_fresh(&mut self, now: Instant) -> &mut Self {
        if self.made.is_some_and(|made| now.saturating_duration_since(made) > LIFETIME) {
            *self = Self::default();
        }
        self
    }
}

impl Objects {
    /// A writer must hold the bucket already. Failures are for the core's own calls to find.
    pub(crate) fn read_for_opening(&self) {
        let Some(far) = &self.far else { return };
        let fetch = |&(kind, listed, read): &(ObjectKind, usize, usize)| {
            let ids = self.list(kind, None, listed)?;
            let names: Vec<_> = ids.iter().take(read).map(|&id| ObjectName { kind, id }).collect();
            let read = |&name: &_| Ok(self.read_whole(name).ok().map(|part| (name, part)));
            self.environment
                .try_map(self.width(), &names, read)
                .map(|parts| (kind, listed, ids, parts))
        };
        let mut opening = Opening::default();
        let fetched: Result<_, crate::Error> =
            self.environment.try_map(self.width(), &KINDS, fetch);
        for (kind, listed, ids, parts) in fetched.unwrap_or_default() {
            opening.listings.insert(kind, (listed, ids));
            for (name, part) in parts.into_iter().flatten() {
                match kind {
                    ObjectKind::LogEntry => far.keep_entry(name.id, part),
                    _ => drop(opening.parts.insert(name, part)),
                }
            }
        }
        *far.opening.lock() = Opening { made: Some(self.environment.now()), ..opening };
    }
}
