//! What can still be learned from a log that has lost entries.
//!
//! Nothing here is proven by the hash chain: a lost entry may have revoked an identity, and the host
//! chooses which entries are lost. So a store that was opened this way serves only its owner's
//! `check` and `repair`.

use alloc::{collections::BTreeSet, vec::Vec};
use core::sync::atomic::Ordering;

use bytes::Bytes;
use prost::Message;
use sealstore_proto::{
    internal::{ShelfChange, UpdateCatalog},
    v1::StoreTotals,
};

use super::{
    Entry, Log, Position, ShelfScan, Shelved, entry,
    shelf::record_digest,
    state::State,
    totals::{add_totals, subtract_totals},
};
use crate::{
    ErrorCode, Result,
    host::Host,
    ids::TenantId,
    keys::{Keys, Token},
    read::unless_damaged,
    require,
    store::Store,
};

const PAGE_RECORDS: u32 = 64;

/// How far a log can be relied on.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Condition {
    /// As far as anything has noticed.
    Whole,
    /// It has a gap that the core cannot close by itself. The store still serves reads.
    NeedsOwner,
    /// It had a gap when the store was opened. So many entries after the last checkpoint are lost.
    Broken { unproven: u64 },
    /// Likewise, and its owner has asked for it to be written anew.
    Rebuilding { unproven: u64 },
}

/// What is left of a tenant's shelf.
pub(crate) struct Remains {
    /// The latest to arrive is first.
    pub(crate) snapshots: Vec<Shelved>,
    /// The place of the next record.
    pub(crate) records: u64,
    /// No record is missing, as far as can be told.
    pub(crate) is_whole: bool,
}

/// What a log's entries add up to.
#[derive(Default)]
pub(crate) struct Counts {
    pub(crate) totals: StoreTotals,
    /// For each key generation.
    pub(crate) containers: Vec<u64>,
}

impl Log {
    /// Opens a log from the entries that are left. It fails unless some are lost.
    pub(crate) fn salvage(host: &Host, keys: &Keys, anchor: &[u8]) -> Result<Self> {
        let (anchor, last) = (Position::open_anchor(keys, anchor)?, entry::last_sequence(host)?);
        let read = |sequence| unless_damaged(entry::read(host, keys, sequence));
        let newest = entry::newest_readable(host, keys, last)?.ok_or(ErrorCode::Damaged)?;
        let (base, mut lost) = (newest.body.base, 0);
        let mut state = match unless_damaged(State::restore(host, keys, anchor, base))? {
            Some(state) => state,
            None => {
                let mut blank = State::new(keys, anchor)?;
                blank.skip_to(base.saturating_sub(1));
                blank
            }
        };
        for sequence in state.head().sequence + 1..=last {
            let is_applied = match read(sequence)? {
                Some(entry) if lost == 0 => state.apply(keys, &entry).map(|()| true)?,
                Some(entry) => unless_damaged(state.apply_past_gap(keys, &entry))?.is_some(),
                None => false,
            };
            lost += u64::from(!is_applied);
        }
        let is_current =
            last >= anchor.sequence && state.header_serial <= keys.header.body().serial;
        require(lost > 0 && is_current, ErrorCode::Damaged)?;
        state.skip_to(last);
        state.base = state.base.max(base);
        let log = Self::with(state);
        log.set_condition(Condition::Broken { unproven: lost });
        Ok(log)
    }

    pub(crate) fn condition(&self) -> Condition {
        *self.condition.lock()
    }

    pub(crate) fn set_condition(&self, condition: Condition) {
        *self.condition.lock() = condition;
    }

    /// Whether the store may serve only its owner's `check` and `repair`.
    pub(crate) fn is_broken(&self) -> bool {
        matches!(self.condition(), Condition::Broken { .. } | Condition::Rebuilding { .. })
    }

    /// The head of the log, and the counts as of it.
    pub(crate) fn counts(&self) -> (Position, Counts) {
        let state = self.state.lock();
        (state.head(), Counts { totals: state.totals, containers: state.containers.clone() })
    }

    /// The counts were `claimed` at a moment at which the containers were really as `found`.
    pub(crate) fn correct(&self, claimed: &Counts, found: &Counts) {
        let mut state = self.state.lock();
        add_totals(&mut state.totals, &found.totals);
        subtract_totals(&mut state.totals, &claimed.totals);
        let generations = state.containers.len().max(found.containers.len());
        state.containers.resize(generations, 0);
        for (place, count) in state.containers.iter_mut().enumerate() {
            let [claimed, found] =
                [claimed, found].map(|it| *it.containers.get(place).unwrap_or(&0));
            *count = count.saturating_add(found).saturating_sub(claimed);
        }
    }

    /// Has a shelf go on at `place`, after records that only the catalog had.
    pub(crate) fn skip_records(&self, tenant: TenantId, place: u64) {
        let mut state = self.state.lock();
        let head = state.shelves.entry(tenant).or_default();
        (head.tenant, head.records) = (tenant.into(), head.records.max(place));
    }

    /// Every tenant that has a shelf, or that the policy knows.
    pub(crate) fn tenants(&self) -> Result<BTreeSet<TenantId>> {
        let state = self.state.lock();
        let listed = state.policy.body.tenants.iter().map(|tenant| TenantId::try_from(&tenant.id));
        listed.chain(state.shelves.keys().copied().map(Ok)).collect()
    }
}

impl Store {
    /// What a session is told that cannot go on because the log has a gap.
    pub(crate) fn log_failure(&self) -> ErrorCode {
        // Clients of every release try again after this code, and by then the log is written anew.
        let is_passing = self.log.condition() == Condition::Whole && !self.is_read_only;
        if is_passing { ErrorCode::TooManySessions } else { ErrorCode::LogDamaged }
    }

    /// An authentic entry with this number, unless it is lost.
    pub(crate) fn surviving_entry(&self, sequence: u64) -> Result<Option<Entry>> {
        unless_damaged(entry::read(&self.host, &self.keys(), sequence))
    }

    /// Puts an entry's shelf records in the catalog, beside those that only the catalog still has.
    pub(crate) fn shelve_again(&self, entry: &Entry) -> Result<()> {
        let writer = self.writer();
        let (cursor, records) = (self.host.cursors()?.catalog, writer.shelf_records(&entry.body)?);
        self.log.caches_lag.store(true, Ordering::Relaxed);
        self.host.update_catalog(UpdateCatalog { cursor, records, ..Default::default() })
    }

    /// Reads whatever records of a shelf the catalog has.
    pub(crate) fn remains_of_shelf(&self, tenant: TenantId) -> Result<Remains> {
        let (keys, head) = (self.keys(), self.log.shelf(tenant));
        // A lost entry may have taken the head back, but only if it came after the last checkpoint.
        let is_head_proven =
            !matches!(self.log.condition(), Condition::Rebuilding { unproven: 1.. });
        let end = if is_head_proven { head.records } else { u64::MAX };
        let open = |sealed: &Bytes| {
            let record = keys.open_token(Token::CatalogRecord, sealed).ok()?;
            let change = ShelfChange::decode(record.clone()).ok()?;
            (change.tenant == tenant.0.as_slice()).then(|| (change, record_digest(&record)))
        };
        let (mut changes, mut next, mut digest, mut is_whole) = (Vec::new(), 0, Bytes::new(), true);
        loop {
            let (page, before) =
                (self.host.read_catalog(keys.shelf_tag(tenant), next, PAGE_RECORDS)?, next);
            for (change, own) in page.iter().filter_map(open) {
                if !(next..end).contains(&change.place) {
                    continue;
                }
                if change.restarts {
                    changes.clear();
                }
                is_whole = change.restarts || (is_whole && change.previous == digest);
                (next, digest) = (change.place + 1, own);
                changes.push(change);
            }
            if next == before {
                break;
            }
        }
        is_whole &= next > head.records || digest == head.digest;
        changes.reverse();
        let snapshots = ShelfScan::from(tenant, &head).fold(changes)?;
        Ok(Remains { snapshots, records: next.max(head.records), is_whole })
    }
}
