//! Reads a snapshot list backwards from its head.

use alloc::vec::Vec;
use core::ops::Range;

use bytes::Bytes;
use prost::Message;
use sealstore_format::{ErrorCode, Result, TenantId, require};
use sealstore_keys::Token;
use sealstore_proto::internal::{ListHead, ListRecord};

use super::{fold::ListFold, info::SnapshotInfo};
use crate::{list_head::record_digest, log::Log};

/// A page of this many of the longest records still fits in a message.
pub(super) const PAGE_RECORDS: u64 = 64;

/// Goes through a tenant's snapshots, forgotten ones too, the latest to arrive first.
pub struct ListScan {
    tenant: TenantId,
    /// The places of the records that are still to be read.
    unread: Range<u64>,
    /// The digest that the next record to be read must have.
    expected: Bytes,
    fold: ListFold,
}

impl ListScan {
    /// Scans the snapshot list as it is now.
    pub fn new(log: &Log, tenant: TenantId) -> Self {
        Self::at(tenant, &log.list(tenant))
    }

    /// Scans the snapshot list as it was when `head` was its head.
    pub fn at(tenant: TenantId, head: &ListHead) -> Self {
        let (unread, expected) = (head.first..head.records, head.digest.clone());
        Self { tenant, unread, expected, fold: ListFold::default() }
    }

    /// How many records are still to be read, and snapshots to be returned.
    pub fn remaining(&self) -> u64 {
        self.unread_records().saturating_add(self.fold.ready.len() as u64)
    }

    fn unread_records(&self) -> u64 {
        self.unread.end.saturating_sub(self.unread.start)
    }

    /// The next snapshots. It fails with `Conflict` if the list has been rewritten meanwhile.
    pub fn next_page(&mut self, log: &Log) -> Result<Vec<SnapshotInfo>> {
        if self.fold.ready.is_empty() && self.unread_records() > 0 {
            self.fold_page(log)?;
        }
        // One record can bring any number of replacements with it.
        let count = self.fold.ready.len().min(PAGE_RECORDS as usize);
        Ok(self.fold.ready.drain(..count).collect())
    }

    fn fold_page(&mut self, log: &Log) -> Result<()> {
        let changes = self.read_page(log).or_else(|_| {
            // The catalog may trail an append that is under way. If that is not it, rewrite it.
            let writer = log.writer();
            require(log.list(self.tenant).first <= self.unread.start, ErrorCode::Conflict)?;
            writer.follow()?;
            self.read_page(log)
                .or_else(|_| writer.refill_lists().and_then(|()| self.read_page(log)))
        })?;
        for change in changes {
            (self.unread.end, self.expected) = (change.place, change.previous.clone());
            self.fold.take(change)?;
        }
        if self.unread_records() == 0 {
            self.fold.finish();
        }
        Ok(())
    }

    /// Calls `visit` with each snapshot until it returns false.
    pub fn visit(mut self, log: &Log, mut visit: impl FnMut(SnapshotInfo) -> bool) -> Result<()> {
        while self.remaining() > 0 && self.next_page(log)?.into_iter().all(&mut visit) {}
        Ok(())
    }

    fn read_page(&self, log: &Log) -> Result<Vec<ListRecord>> {
        let count = self.unread_records().min(PAGE_RECORDS);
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
