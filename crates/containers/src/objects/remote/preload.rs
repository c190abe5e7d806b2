//! Listings and objects that were fetched before the trusted core asked for them.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use crate::{ObjectId, ObjectKind, ObjectName, Part};

/// A core that opens the store later than this, such as one that was locked, gets fresh answers.
const LIFETIME: Duration = Duration::from_secs(1);

/// Each answer is given only once, and never after a change to its kind.
#[derive(Default)]
pub(super) struct Preloaded {
    fetched: Option<Instant>,
    /// The ids of each kind, with the limit that they were listed with.
    listings: HashMap<ObjectKind, (usize, Vec<ObjectId>)>,
    parts: HashMap<ObjectName, Part>,
}

impl Preloaded {
    pub(super) fn new(now: Instant) -> Self {
        Self { fetched: Some(now), ..Self::default() }
    }

    pub(super) fn put_listing(&mut self, kind: ObjectKind, limit: usize, ids: Vec<ObjectId>) {
        self.listings.insert(kind, (limit, ids));
    }

    pub(super) fn put_part(&mut self, name: ObjectName, part: Part) {
        self.parts.insert(name, part);
    }

    pub(super) fn take_listing(
        &mut self,
        now: Instant,
        kind: ObjectKind,
        limit: usize,
    ) -> Option<Vec<ObjectId>> {
        self.expire(now);
        let (listed, mut ids) = self.listings.remove(&kind)?;
        ids.truncate(limit);
        (limit <= listed).then_some(ids)
    }

    pub(super) fn take_part(&mut self, now: Instant, name: ObjectName) -> Option<Part> {
        self.expire(now);
        self.parts.remove(&name)
    }

    pub(super) fn forget(&mut self, name: ObjectName) {
        self.listings.remove(&name.kind.original());
        self.parts.remove(&name);
    }

    fn expire(&mut self, now: Instant) {
        if self.fetched.is_some_and(|fetched| now.saturating_duration_since(fetched) > LIFETIME) {
            *self = Self::default();
        }
    }
}
