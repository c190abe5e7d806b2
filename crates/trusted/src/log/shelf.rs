//! A tenant's shelf: its snapshots and forgets, as a hash chain that the host's catalog holds.
//!
//! The core keeps only each chain's head. Reading backwards from it proves every record at once,
//! so the host can neither drop a snapshot from a listing nor bring one back.

use alloc::{string::String, vec::Vec};
use core::ops::Range;

use bytes::Bytes;
use hashbrown::{HashMap, HashSet};
use prost::Message;
use sealstore_authority::Digest;
use sealstore_proto::{
    internal::{ForgottenSnapshot, ShelfChange, ShelfHead, StoredSnapshot},
    limits::MIN_ID_DIGITS,
    v1::{Select, Snapshot, Sources},
};

use super::Moment;
use crate::{
    ErrorCode, Result,
    ids::{SnapshotId, TenantId},
    keys::Token,
    recipe::Link,
    require,
    store::Store,
};

/// Small enough that a page of the longest records fits in a message.
const PAGE_RECORDS: u64 = 64;

pub(super) fn record_digest(record: &[u8]) -> Bytes {
    Bytes::copy_from_slice(Digest::of(&[record]).as_bytes())
}

pub(super) fn content_size(snapshot: &Snapshot) -> u64 {
    snapshot.length.saturating_sub(snapshot.manifest_length)
}

/// What it counts against its tenant's quota. That includes the manifest, since the client says how
/// long that is.
pub(crate) fn counted_bytes(snapshot: &Snapshot) -> u64 {
    snapshot.length.saturating_add(snapshot.overhead)
}

/// A snapshot that has not been purged, or a volume.
#[derive(Clone)]
pub(crate) struct Shelved {
    pub(crate) id: SnapshotId,
    pub(crate) snapshot: Snapshot,
    pub(crate) root: Option<Link>,
    pub(crate) is_partial: bool,
    pub(crate) sources: Option<Sources>,
    /// What the store's clock had counted when it arrived.
    pub(crate) elapsed: Option<i64>,
    pub(crate) forgotten_at: Option<Moment>,
    pub(crate) is_forgotten_by_rule: bool,
}

impl Shelved {
    pub(crate) fn new(stored: StoredSnapshot) -> Result<Self> {
        let snapshot = stored.snapshot.ok_or(ErrorCode::Damaged)?;
        let root = (!stored.root.is_empty()).then(|| Link::decode(&stored.root)).transpose()?;
        // A hash tree follows the bytes of a signed snapshot.
        let tree_bytes = root.map_or(0, |root| root.length).checked_sub(snapshot.length);
        require(tree_bytes.is_some_and(|it| (it > 0) == snapshot.is_signed), ErrorCode::Damaged)?;
        Ok(Self {
            id: SnapshotId::try_from(&snapshot.id)?,
            snapshot,
            root,
            is_partial: stored.partial,
            sources: stored.sources,
            elapsed: stored.elapsed,
            forgotten_at: None,
            is_forgotten_by_rule: false,
        })
    }

    pub(crate) fn is_volume(&self) -> bool {
        self.snapshot.volume.is_some()
    }

    /// Whether a listing of snapshots or of volumes shows it.
    pub(crate) fn is_listed(&self) -> bool {
        !self.is_partial && self.forgotten_at.is_none()
    }

    /// Stands for its name where many are held at once, since a name can be long.
    pub(crate) fn name_digest(&self) -> [u8; 32] {
        *Digest::of(&[self.snapshot.name.as_bytes()]).as_bytes()
    }

    /// The one record that says all that is known of it.
    pub(crate) fn restated(&self) -> ShelfChange {
        let root = self.root.map(|root| root.encode()).unwrap_or_default().into();
        let forgotten = self.forgotten_at.map(|at| self.change_at(at, self.is_forgotten_by_rule));
        ShelfChange {
            added: Some(StoredSnapshot {
                snapshot: Some(self.snapshot.clone()),
                root,
                partial: self.is_partial,
                sources: self.sources.clone(),
                elapsed: self.elapsed,
            }),
            forgotten: forgotten.into_iter().collect(),
            is_restated: true,
            ..Default::default()
        }
    }

    /// What the log records when it is forgotten or brought back at `moment`.
    pub(crate) fn change_at(&self, moment: Moment, by_rule: bool) -> ForgottenSnapshot {
        moment.record(self.id, self.size(), by_rule)
    }

    /// Its bytes without the manifest.
    pub(crate) fn size(&self) -> u64 {
        content_size(&self.snapshot)
    }
}

/// What last happened to a snapshot after it was added.
#[derive(Clone, Copy)]
enum Fate {
    Forgotten { at: Moment, by_rule: bool },
    Unforgotten,
    Purged,
}

/// Goes through a tenant's snapshots, forgotten ones too, the latest to arrive first.
pub(crate) struct ShelfScan {
    tenant: TenantId,
    /// The places of the records that are still to be read.
    unread: Range<u64>,
    expected: Bytes,
    fates: HashMap<SnapshotId, Fate>,
    /// Whether each was last found to be damaged, or whole.
    verdicts: HashMap<SnapshotId, bool>,
    retired: HashSet<SnapshotId>,
    recurring: HashSet<SnapshotId>,
}

impl ShelfScan {
    pub(crate) fn new(store: &Store, tenant: TenantId) -> Self {
        Self::from(tenant, &store.log.shelf(tenant))
    }

    /// Scans the shelf as it was when `head` was its head.
    pub(crate) fn from(tenant: TenantId, head: &ShelfHead) -> Self {
        let (unread, expected) = (head.first..head.records, head.digest.clone());
        let (fates, verdicts, retired, recurring) = Default::default();
        Self { tenant, unread, expected, fates, verdicts, retired, recurring }
    }

    /// How many records are still to be read.
    pub(crate) fn remaining(&self) -> u64 {
        self.unread.end.saturating_sub(self.unread.start)
    }

    /// [`ErrorCode::Conflict`] means that the shelf has been restated since the scan began.
    pub(crate) fn next_page(&mut self, store: &Store) -> Result<Vec<Shelved>> {
        if self.remaining() == 0 {
            return Ok(Vec::new());
        }
        let changes = self.read_page(store).or_else(|_| {
            // The catalog may trail an append that is under way. If that is not it, rewrite it.
            let writer = store.writer();
            require(store.log.shelf(self.tenant).first <= self.unread.start, ErrorCode::Conflict)?;
            writer.follow()?;
            self.read_page(store)
                .or_else(|_| writer.refill_shelves().and_then(|()| self.read_page(store)))
        })?;
        self.fold(changes)
    }

    /// Takes in records, the latest first, and returns the snapshots that they added.
    pub(super) fn fold(&mut self, changes: Vec<ShelfChange>) -> Result<Vec<Shelved>> {
        let mut page = Vec::new();
        for change in changes {
            (self.unread.end, self.expected) = (change.place, change.previous);
            let forgotten = change
                .forgotten
                .iter()
                .map(|it| (&it.id, Fate::Forgotten { at: it.into(), by_rule: it.by_rule }));
            let unforgotten = change.unforgotten.iter().map(|it| (&it.id, Fate::Unforgotten));
            let purged = change.purged.iter().map(|id| (id, Fate::Purged));
            for (id, fate) in purged.chain(forgotten).chain(unforgotten) {
                self.fates.entry(SnapshotId::try_from(id)?).or_insert(fate);
            }
            let damaged = change.damaged.iter().map(|id| (id, true));
            for (id, is_damaged) in damaged.chain(change.healed.iter().map(|id| (id, false))) {
                self.verdicts.entry(SnapshotId::try_from(id)?).or_insert(is_damaged);
            }
            for id in &change.retired {
                self.retired.insert(SnapshotId::try_from(id)?);
            }
            for id in &change.recurring {
                self.recurring.insert(SnapshotId::try_from(id)?);
            }
            let Some(mut added) = change.added.map(Shelved::new).transpose()? else { continue };
            added.snapshot.retired |= self.retired.remove(&added.id);
            added.snapshot.recurs |= self.recurring.remove(&added.id);
            added.snapshot.damaged =
                self.verdicts.remove(&added.id).unwrap_or(added.snapshot.damaged);
            match self.fates.remove(&added.id) {
                Some(Fate::Purged) => {}
                Some(Fate::Forgotten { at, by_rule }) => page.push(Shelved {
                    forgotten_at: Some(at),
                    is_forgotten_by_rule: by_rule,
                    ..added
                }),
                Some(Fate::Unforgotten) | None => page.push(added),
            }
        }
        Ok(page)
    }

    /// Calls `visit` with each snapshot until it returns false.
    pub(crate) fn visit(
        mut self,
        store: &Store,
        mut visit: impl FnMut(Shelved) -> bool,
    ) -> Result<()> {
        while self.remaining() > 0 && self.next_page(store)?.into_iter().all(&mut visit) {}
        Ok(())
    }

    fn read_page(&self, store: &Store) -> Result<Vec<ShelfChange>> {
        let (keys, count) = (store.keys(), self.remaining().min(PAGE_RECORDS));
        let records = store.host.read_catalog(
            keys.shelf_tag(self.tenant),
            self.unread.end - count,
            count as u32,
        )?;
        require(records.len() as u64 == count, ErrorCode::StaleCatalog)?;
        let mut expected = self.expected.clone();
        let open = |sealed: &Bytes| {
            let record = keys.open_token(Token::CatalogRecord, sealed).ok();
            let record = record
                .filter(|record| record_digest(record) == expected)
                .ok_or(ErrorCode::StaleCatalog)?;
            let change = ShelfChange::decode(record).map_err(|_| ErrorCode::Damaged)?;
            expected = change.previous.clone();
            Ok(change)
        };
        records.iter().rev().map(open).collect()
    }
}

impl Store {
    /// The tenant's volume or snapshot with this id, which may be partial but not forgotten.
    pub(crate) fn find_snapshot(&self, tenant: TenantId, id: &[u8]) -> Result<Option<Shelved>> {
        if let Some(volume) = self.log.volume(tenant, id) {
            return Shelved::new(volume).map(Some);
        }
        again_if_restated(|| {
            let mut found = None;
            ShelfScan::new(self, tenant).visit(self, |shelved| {
                found = Some(shelved).filter(|shelved| shelved.id.0 == id);
                found.is_none()
            })?;
            Ok(found.filter(|found| found.forgotten_at.is_none()))
        })
    }

    /// Likewise, unless it is damaged: a copy would pass the damage on.
    pub(crate) fn find_source(&self, tenant: TenantId, id: &[u8]) -> Result<Option<Shelved>> {
        Ok(self.find_snapshot(tenant, id)?.filter(|found| !found.snapshot.damaged))
    }

    pub(crate) fn select_snapshot(&self, tenant: TenantId, select: &Select) -> Result<Shelved> {
        let id = hex::decode(&select.snapshot).ok().filter(|_| select.by_id);
        match id.and_then(|id| self.log.volume(tenant, &id)) {
            Some(volume) => Shelved::new(volume),
            None if !select.writer.is_empty() => Err(ErrorCode::VolumeNotFound),
            None => again_if_restated(|| self.select_once(tenant, select)),
        }
    }

    fn select_once(&self, tenant: TenantId, select: &Select) -> Result<Shelved> {
        let prefix: String = select.snapshot.to_ascii_lowercase();
        let may_be_id = !select.by_name
            && prefix.len() >= MIN_ID_DIGITS
            && prefix.bytes().all(|digit| digit.is_ascii_hexdigit());
        let (mut named, mut is_name_settled) = (None::<Shelved>, select.by_id);
        let (mut prefixed, mut is_id_settled) = (Vec::new(), !may_be_id);
        ShelfScan::new(self, tenant).visit(self, |shelved| {
            let Snapshot { time, imported, .. } = shelved.snapshot;
            if !shelved.is_listed() || select.before.is_some_and(|before| time >= before) {
                return true;
            }
            if !is_id_settled && hex::encode(shelved.id.0).starts_with(&prefix) {
                prefixed.push(shelved.clone());
                is_id_settled = prefixed.len() > 1 || prefix.len() == 2 * shelved.id.0.len();
            }
            if !is_name_settled && shelved.snapshot.name == select.snapshot {
                // An import may be older than what arrived before it; any other snapshot is newer.
                is_name_settled = !imported;
                if named.as_ref().is_none_or(|newest| time > newest.snapshot.time) {
                    named = Some(shelved);
                }
            }
            !(is_name_settled && is_id_settled)
        })?;
        let mut matches = named.into_iter().chain(prefixed);
        let found = matches.next().ok_or(ErrorCode::SnapshotNotFound)?;
        require(matches.all(|other| other.id == found.id), ErrorCode::AmbiguousSnapshot)?;
        Ok(found)
    }
}

/// Garbage collection restates a shelf once a run at most.
pub(crate) fn again_if_restated<T>(mut scan: impl FnMut() -> Result<T>) -> Result<T> {
    scan().or_else(|error| if error == ErrorCode::Conflict { scan() } else { Err(error) })
}
