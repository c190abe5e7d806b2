//! Reads a snapshot list backwards from its head.

use alloc::vec::Vec;
use core::ops::Range;

use bytes::Bytes;
use hashbrown::{HashMap, HashSet};
use prost::Message;
use sealstore_format::{ErrorCode, Result, SnapshotId, TenantId, require};
use sealstore_keys::Token;
use sealstore_proto::internal::{ForgottenSnapshot, ListHead, ListRecord};

use super::info::SnapshotInfo;
use crate::{clock::Moment, list_head::record_digest, log::Log};

/// A page of this many of the longest records still fits in a message.
pub(super) const PAGE_RECORDS: u64 = 64;

/// What last happened to a snapshot after it was added.
#[derive(Clone, Copy)]
enum Fate {
    Forgotten { at: Moment, by_rule: bool },
    Unforgotten,
    Purged,
}

/// Goes through a tenant's snapshots, forgotten ones too, the latest to arrive first.
pub struct ListScan {
    tenant: TenantId,
    /// The places of the records that are still to be read.
    unread: Range<u64>,
    /// The digest that the next record to be read must have.
    expected: Bytes,
    fates: HashMap<SnapshotId, Fate>,
    /// Whether each was last found to be damaged, or whole.
    verdicts: HashMap<SnapshotId, bool>,
    retired: HashSet<SnapshotId>,
    recurring: HashSet<SnapshotId>,
}

impl ListScan {
    /// Scans the snapshot list as it is now.
    pub fn new(log: &Log, tenant: TenantId) -> Self {
        Self::at(tenant, &log.list(tenant))
    }

    /// Scans the snapshot list as it was when `head` was its head.
    pub fn at(tenant: TenantId, head: &ListHead) -> Self {
        let (unread, expected) = (head.first..head.records, head.digest.clone());
        let (fates, verdicts, retired, recurring) = Default::default();
        Self { tenant, unread, expected, fates, verdicts, retired, recurring }
    }

    /// How many records are still to be read.
    pub fn remaining(&self) -> u64 {
        self.unread.end.saturating_sub(self.unread.start)
    }

    /// The next snapshots. It fails with `Conflict` if the list has been rewritten meanwhile.
    pub fn next_page(&mut self, log: &Log) -> Result<Vec<SnapshotInfo>> {
        if self.remaining() == 0 {
            return Ok(Vec::new());
        }
        let changes = self.read_page(log).or_else(|_| {
            // The catalog may trail an append that is under way. If that is not it, rewrite it.
            let writer = log.writer();
            require(log.list(self.tenant).first <= self.unread.start, ErrorCode::Conflict)?;
            writer.follow()?;
            self.read_page(log)
                .or_else(|_| writer.refill_lists().and_then(|()| self.read_page(log)))
        })?;
        self.fold(changes)
    }

    /// Takes in records, the latest first, and returns the snapshots that they added.
    pub(crate) fn fold(&mut self, changes: Vec<ListRecord>) -> Result<Vec<SnapshotInfo>> {
        let mut page = Vec::new();
        for change in changes {
            (self.unread.end, self.expected) = (change.place, change.previous);
            let fate =
                |it: &ForgottenSnapshot| Fate::Forgotten { at: it.into(), by_rule: it.by_rule };
            let forgotten = change.forgotten.iter().map(|it| (&it.id, fate(it)));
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
            let Some(mut added) = change.added.map(SnapshotInfo::new).transpose()? else {
                continue;
            };
            added.snapshot.retired |= self.retired.remove(&added.id);
            added.snapshot.recurs |= self.recurring.remove(&added.id);
            added.snapshot.damaged =
                self.verdicts.remove(&added.id).unwrap_or(added.snapshot.damaged);
            match self.fates.remove(&added.id) {
                Some(Fate::Purged) => continue,
                Some(Fate::Forgotten { at, by_rule }) => {
                    (added.forgotten_at, added.is_forgotten_by_rule) = (Some(at), by_rule)
                }
                Some(Fate::Unforgotten) | None => {}
            }
            page.push(added);
        }
        Ok(page)
    }

    /// Calls `visit` with each snapshot until it returns false.
    pub fn visit(mut self, log: &Log, mut visit: impl FnMut(SnapshotInfo) -> bool) -> Result<()> {
        while self.remaining() > 0 && self.next_page(log)?.into_iter().all(&mut visit) {}
        Ok(())
    }

    fn read_page(&self, log: &Log) -> Result<Vec<ListRecord>> {
        let count = self.remaining().min(PAGE_RECORDS);
        let records = read_records(log, self.tenant, self.unread.end - count, count)?;
        require(records.len() as u64 == count, ErrorCode::StaleCatalog)?;
        let mut expected = self.expected.clone();
        let verify = |record: Option<Bytes>| {
            let record = record.filter(|record| record_digest(record) == expected);
            let record = record.ok_or(ErrorCode::StaleCatalog)?;
            let change = ListRecord::decode(record).map_err(|_| ErrorCode::Damaged)?;
            expected = change.previous.clone();
            Ok(change)
        };
        records.into_iter().rev().map(verify).collect()
    }
}

/// Fetches records from the catalog, with `None` for each that cannot be decrypted.
pub(super) fn read_records(
    log: &Log,
    tenant: TenantId,
    first: u64,
    count: u64,
) -> Result<Vec<Option<Bytes>>> {
    let keys = log.keys();
    let records = log.host.read_catalog(keys.list_tag(tenant), first, count as u32)?;
    Ok(records.iter().map(|record| keys.decrypt_token(Token::CatalogRecord, record).ok()).collect())
}

/// Repeats `scan` if gc has rewritten the list meanwhile, which it does at most once in a run.
pub fn again_if_restated<T>(mut scan: impl FnMut() -> Result<T>) -> Result<T> {
    scan().or_else(|error| if error == ErrorCode::Conflict { scan() } else { Err(error) })
}
