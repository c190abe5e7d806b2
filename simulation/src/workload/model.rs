//! What the store has promised, and what it may or may not have done.
//!
//! Each snapshot and volume belongs to one worker, which does one thing at a time. So the only
//! uncertainty comes from requests that got no answer.

use bytes::Bytes;
use sealstore_proto::v1::{Pin, Snapshot};

use super::data::{self, Content};
use crate::world::tasks::{ensure, fail};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Snapshot,
    Volume,
}

/// A snapshot or a volume. Its place in the model is its tag or its name in the store.
pub(crate) struct Item {
    pub(crate) kind: Kind,
    pub(crate) worker: usize,
    pub(crate) tenant: usize,
    pub(crate) id: Option<Bytes>,
    pub(crate) is_listed: bool,
    /// A request to list or to hide it got no answer, and may still take effect.
    pub(crate) is_in_doubt: bool,
    /// How often it has been asked to be hidden.
    pub(crate) removals: u32,
    /// The contents that it has had. The last is its content now.
    pub(crate) history: Vec<Content>,
    /// The contents of a volume's commits that got no answer.
    pub(crate) unanswered: Vec<Content>,
    /// Until when, and until which `gc --now`, a forgotten snapshot must be kept.
    pub(crate) undo: Option<(i64, u64)>,
    /// Damage beyond redundancy may have touched it.
    pub(crate) may_be_damaged: bool,
    /// The ids of the snapshots that it has been asked to replace.
    pub(crate) replaced: Vec<Bytes>,
    /// The last such request got no answer, so it is listed under an id that is not known.
    pub(crate) is_id_in_doubt: bool,
    /// How many tags it has been given besides its first.
    pub(crate) tags: Serial,
    /// A request to pin it has been sent, and none to unpin it is known to have come after that.
    pub(crate) may_be_pinned: bool,
}

/// A number that the store may raise only when it is asked to, and must never lower.
#[derive(Clone, Copy, Default)]
pub(crate) struct Serial {
    pub(crate) acknowledged: u64,
    /// The requests that have gone unanswered since.
    pub(crate) unanswered: u64,
}

#[derive(Default)]
pub(crate) struct Model {
    pub(crate) items: Vec<Item>,
    pub(crate) policy: Serial,
    pub(crate) key_header: Serial,
    /// How many runs of `gc --now` have begun, and how many have ended.
    pub(crate) purges_begun: u64,
    pub(crate) purges_ended: u64,
}

impl Item {
    /// Whether it is certain to be listed.
    pub(crate) fn is_promised(&self) -> bool {
        self.is_listed && !self.is_in_doubt && !self.is_id_in_doubt
    }

    pub(crate) fn content(&self) -> Content {
        self.history[self.history.len() - 1].clone()
    }

    pub(crate) fn settle(&mut self, is_listed: bool) {
        (self.is_listed, self.is_in_doubt) = (is_listed, false);
    }

    pub(crate) fn begin_removal(&mut self) {
        self.is_in_doubt = true;
        self.removals += 1;
    }

    /// Whether `bytes` are a content that it has had since the version `oldest`, or the start of one.
    pub(crate) fn has_had(&self, oldest: usize, bytes: &[u8], is_whole: bool) -> bool {
        let mut possible = self.history[oldest..].iter().chain(&self.unanswered);
        possible.any(|content| data::matches(content, bytes, is_whole))
    }

    /// Learns from a whole read which commits have landed. After a claim, no other still can.
    pub(crate) fn learn(&mut self, bytes: &[u8], is_after_claim: bool) {
        if !data::matches(&self.content(), bytes, true) {
            let seen = self.unanswered.iter().position(|it| data::matches(it, bytes, true));
            self.history.extend(self.unanswered.drain(..seen.map_or(0, |place| place + 1)));
        }
        if is_after_claim {
            // A replica may have caught one that landed and was replaced, so they stay known.
            let current = self.history.len() - 1;
            self.history.splice(current..current, self.unanswered.drain(..));
        }
    }
}

impl Model {
    /// Adds what a client is about to commit, and returns its place.
    pub(crate) fn propose(
        &mut self,
        kind: Kind,
        worker: usize,
        tenant: usize,
        content: Content,
    ) -> usize {
        self.items.push(Item {
            kind,
            worker,
            tenant,
            id: None,
            is_listed: false,
            is_in_doubt: true,
            removals: 0,
            history: vec![content],
            unanswered: Vec::new(),
            undo: None,
            may_be_damaged: false,
            replaced: Vec::new(),
            is_id_in_doubt: false,
            tags: Serial::default(),
            may_be_pinned: false,
        });
        self.items.len() - 1
    }

    pub(crate) fn places(&self, filter: impl Fn(&Item) -> bool) -> Vec<usize> {
        (0..self.items.len()).filter(|&place| filter(&self.items[place])).collect()
    }

    /// The place of something that a tenant's listing shows, which must have been committed by it.
    pub(crate) fn identify(&self, tenant: usize, listed: &Snapshot) -> usize {
        let label = if listed.volume.is_some() { Some(&listed.name) } else { listed.tags.first() };
        let is_its = |item: &Item| {
            let was_replaced = [&listed.id, &listed.replaces].map(|id| item.replaced.contains(id));
            item.tenant == tenant
                && (item.id.as_ref().is_none_or(|id| *id == listed.id)
                    || was_replaced.contains(&true))
        };
        let place = label.and_then(|label| label.parse().ok());
        place.filter(|&place: &usize| self.items.get(place).is_some_and(is_its)).unwrap_or_else(
            || {
                fail!(
                    "tenant {tenant} lists {:?} {:?}, which it never made",
                    listed.name,
                    listed.tags
                )
            },
        )
    }

    /// Compares a tenant's listing with the items that are `judged`. A change that is seen must
    /// stay. If the listing `is_final`, so must the absence of one.
    pub(crate) fn compare(
        &mut self,
        tenant: usize,
        listing: &[Snapshot],
        judged: impl Fn(&Item) -> bool,
        is_final: bool,
    ) {
        let shown: Vec<_> = listing.iter().map(|listed| self.identify(tenant, listed)).collect();
        for place in self.places(|item| item.tenant == tenant && judged(item)) {
            let mut entries = listing.iter().zip(&shown).filter(|(_, shown)| **shown == place);
            let (entry, item) = (entries.next(), &mut self.items[place]);
            ensure!(entries.next().is_none(), "{:?} {place} is listed twice", item.kind);
            if let Some((listed, _)) = entry.filter(|_| item.kind == Kind::Snapshot) {
                let is_current = item.is_id_in_doubt || item.id.iter().all(|id| *id == listed.id);
                ensure!(is_current, "the replacement of Snapshot {place} is undone");
                ensure!(
                    item.may_be_pinned || listed.pin() == Pin::None,
                    "Snapshot {place} is pinned"
                );
                item.tags.observe("count of tags", listed.tags.len() as u64 - 1);
                item.is_id_in_doubt &= !is_final;
            }
            item.id = entry.map(|(listed, _)| listed.id.clone()).or(item.id.take());
            match (item.is_listed, entry.is_some()) {
                (was, is) if item.is_in_doubt && (was != is || is_final) => item.settle(is),
                (true, false) => fail!("{:?} {place} is lost: it is not listed", item.kind),
                (false, true) => fail!("{:?} {place} is listed, though it was gone", item.kind),
                _ => {}
            }
        }
    }
}

impl Serial {
    /// Checks the store's value, which is then promised in its turn.
    pub(crate) fn observe(&mut self, what: &str, value: u64) {
        let possible = self.acknowledged..=self.acknowledged + self.unanswered;
        ensure!(possible.contains(&value), "the {what} is {value}, and not in {possible:?}");
        *self = Self { acknowledged: value, unanswered: possible.end() - value };
    }
}
