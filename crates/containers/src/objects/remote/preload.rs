//! Listings and objects that were fetched before the trusted core asked for them.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use crate::{ObjectId, ObjectKind, ObjectName, Part};

/// A core that opens the store later than this, such as one that was locked, gets fresh answers.
const LIFETIME: Duration = Duration::from_secs(1);

/// Each object and each listing from the top is given only once, and nothing is given after a
/// change to its kind.
#[derive(Default)]
pub(super) struct Preloaded {
    fetched: Option<Instant>,
    listings: HashMap<ObjectKind, Listing>,
    parts: HashMap<ObjectName, Part>,
}

/// The greatest ids of a kind.
struct Listing {
    ids: Vec<ObjectId>,
    /// Whether the kind has no others.
    is_whole: bool,
    is_top_taken: bool,
}

impl Preloaded {
    pub(super) fn new(now: Instant) -> Self {
        Self { fetched: Some(now), ..Self::default() }
    }

    pub(super) fn put_listing(&mut self, kind: ObjectKind, limit: usize, ids: Vec<ObjectId>) {
        self.listings
            .insert(kind, Listing { is_whole: ids.len() < limit, ids, is_top_taken: false });
    }

    pub(super) fn put_part(&mut self, name: ObjectName, part: Part) {
        self.parts.insert(name, part);
    }

    pub(super) fn take_listing(
        &mut self,
        now: Instant,
        kind: ObjectKind,
        below: Option<ObjectId>,
        limit: usize,
    ) -> Option<Vec<ObjectId>> {
        self.expire(now);
        let listing = self.listings.get_mut(&kind)?;
        // Whoever asks for the top again wants to know whether anything is new, and later pages
        // must fit the fresh answer.
        if below.is_none() && std::mem::replace(&mut listing.is_top_taken, true) {
            self.listings.remove(&kind);
            return None;
        }
        let ids = listing.ids.iter().copied().filter(|&id| below.is_none_or(|below| id < below));
        let ids: Vec<_> = ids.take(limit).collect();
        (listing.is_whole || ids.len() == limit).then_some(ids)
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
