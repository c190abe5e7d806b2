//! Reads the records of a list back, with proof.

use alloc::vec::Vec;
use core::ops::Range;

use bytes::Bytes;
use prost::Message;
use sealstore_format::{ErrorCode, Result, TenantId, require};
use sealstore_keys::Token;
use sealstore_proto::internal::{ListHead, ListRecord};

use crate::{list_head::record_digest, log::Log};

/// A page of this many of the longest records still fits in a message.
pub(super) const PAGE_RECORDS: u64 = 64;

/// Reads some of a list's records, the latest first. Each one proves the one before it.
pub struct Chain {
    tenant: TenantId,
    /// The places of the records that are still to be read.
    unread: Range<u64>,
    /// The digest that the next record to be read must have.
    pub(super) expected: Bytes,
}

impl Chain {
    /// The records up to `head`, from the place `first` on.
    pub fn since(tenant: TenantId, head: &ListHead, first: u64) -> Self {
        Self::new(tenant, first..head.records, head.digest.clone())
    }

    /// The records at `places`, the last of which has this digest.
    pub(super) fn new(tenant: TenantId, places: Range<u64>, digest: Bytes) -> Self {
        Self { tenant, unread: places, expected: digest }
    }

    /// How many records are still to be read.
    pub fn remaining(&self) -> u64 {
        self.unread.end.saturating_sub(self.unread.start)
    }

    /// The next records, as the catalog has them now. A failure changes nothing.
    pub fn next_page(&mut self, log: &Log) -> Result<Vec<ListRecord>> {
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
        let page = records.into_iter().rev().map(verify).collect::<Result<_>>()?;
        (self.unread.end, self.expected) = (self.unread.end - count, expected);
        Ok(page)
    }
}

/// Calls `read`, and has the catalog put right if that fails. The caller must not have the writer.
/// It fails with `Conflict` if the list has been restated since it had a record at `place`.
pub(super) fn mending_catalog<T>(
    log: &Log,
    tenant: TenantId,
    place: u64,
    mut read: impl FnMut() -> Result<T>,
) -> Result<T> {
    read().or_else(|_| {
        // The catalog may trail an append that is under way. If that is not it, rewrite it.
        let writer = log.writer();
        require(log.list(tenant).first <= place, ErrorCode::Conflict)?;
        writer.follow()?;
        read().or_else(|_| writer.refill_lists().and_then(|()| read()))
    })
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
