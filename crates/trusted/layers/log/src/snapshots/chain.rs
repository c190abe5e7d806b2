//! How the records of a list are linked, and how they are read back with proof.
//!
//! A long list does not fit in one entry, so it is restated as a second chain, the *staged* one,
//! while the list itself goes on. One last record makes the staged chain the list. Each staged chain
//! begins an *era*: a range of places of its own, beyond all that the list has used.

use alloc::{boxed::Box, vec::Vec};
use core::ops::Range;

use bytes::Bytes;
use prost::Message;
use sealstore_format::{ErrorCode, Result, TenantId, require};
use sealstore_keys::Token;
use sealstore_proto::internal::{ListHead, ListRecord, Staging};

use crate::{
    list_head::{apply_record, record_digest},
    log::Log,
};

/// A page of this many of the longest records still fits in a message.
pub(super) const PAGE_RECORDS: u64 = 64;
const ERA_PLACES: u64 = 1 << 36;

/// The first place of the era that `place` is in.
pub(super) fn era_of(place: u64) -> u64 {
    place - place % ERA_PLACES
}

/// The place of the next record that has this `staging`, and the digest that it must hold.
fn next_link(head: &ListHead, staging: Staging) -> (u64, Bytes) {
    let staged = head.staged.as_deref().unwrap_or(head);
    match staging {
        Staging::None => (head.records, head.digest.clone()),
        Staging::Begins => {
            (era_of(head.records.max(staged.records)).saturating_add(ERA_PLACES), Bytes::new())
        }
        Staging::GoesOn | Staging::Ends => (staged.records, staged.digest.clone()),
    }
}

/// Encodes `records` as the next links after `head`.
pub(crate) fn link(
    mut head: ListHead,
    tenant: TenantId,
    records: Vec<ListRecord>,
) -> Result<Vec<Bytes>> {
    let link = |record: ListRecord| {
        let (place, previous) = next_link(&head, record.staging());
        let record = ListRecord { tenant: tenant.into(), place, previous, ..record };
        let encoded = Bytes::from(record.encode_to_vec());
        extend(&mut head, record, &encoded, false).map(|()| encoded)
    };
    records.into_iter().map(link).collect()
}

/// Adds a record that was decoded from `encoded`. Past a gap in the log, it takes the record's word
/// for those that are lost.
pub(crate) fn extend(
    head: &mut ListHead,
    record: ListRecord,
    encoded: &[u8],
    is_past_gap: bool,
) -> Result<()> {
    let (staging, place) = (record.staging(), record.place);
    let next = next_link(head, staging);
    let skips = is_past_gap && (next.0.saturating_add(1)..1 << 63).contains(&place);
    require(skips || (place == next.0 && record.previous == next.1), ErrorCode::Damaged)?;
    if staging == Staging::None {
        head.records = place;
        apply_record(head, record, encoded);
        return Ok(());
    }
    let begun = head.staged.take().filter(|staged| staged.first == era_of(place));
    require(begun.is_some() || staging == Staging::Begins || skips, ErrorCode::Damaged)?;
    let mut staged = begun.map_or_else(ListHead::default, |staged| *staged);
    (staged.first, staged.records) = (era_of(place), place);
    apply_record(&mut staged, record, encoded);
    head.tenant = staged.tenant.clone();
    if staging == Staging::Ends {
        // These do not follow from the snapshots that are left, and the list has kept them current.
        let ListHead { edits, last_backup, volumes, refusal, .. } = core::mem::take(head);
        *head = ListHead { edits: edits + 1, last_backup, volumes, refusal, ..staged };
    } else {
        head.staged = Some(Box::new(staged));
    }
    Ok(())
}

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
