//! Reads what the catalog has left of a snapshot list, when the log has lost entries.
//!
//! The chain may have gaps, so only reading forwards shows which records count. They are then read
//! again backwards, a page at a time, as a scan does.

use alloc::vec::Vec;
use core::ops::Range;

use bytes::Bytes;
use prost::Message;
use sealstore_authority::Digest;
use sealstore_format::{ErrorCode, Result, TenantId, require};
use sealstore_proto::internal::{ListHead, ListRecord, Staging};

use super::{
    chain::{PAGE_RECORDS, read_records},
    fold::ListFold,
    info::SnapshotInfo,
};
use crate::{
    list_head::record_digest,
    list_links::era_of,
    log::{Condition, Log},
};

/// What is left of a tenant's snapshot list.
pub struct Remains {
    /// The head that the log gave the list when it was read.
    pub head: ListHead,
    /// The place of the next record.
    pub records: u64,
    /// No record is missing, as far as can be told.
    pub is_whole: bool,
    tenant: TenantId,
    list: Stretch,
    /// The pages that are still to be read again, with digests that keep the host from changing them.
    pages: Vec<(Range<u64>, Digest)>,
    fold: ListFold,
}

/// Records that make up one list, or one staged chain.
#[derive(Default)]
struct Stretch {
    places: Range<u64>,
    /// The places of those that were staged.
    staged: Range<u64>,
    /// The digest of the last one.
    digest: Bytes,
    has_gap: bool,
}

impl Stretch {
    fn from(place: u64, previous: Bytes) -> Self {
        Self { places: place..place, staged: place..place, digest: previous, has_gap: false }
    }

    fn add(&mut self, record: &ListRecord, digest: Bytes) {
        self.has_gap |= record.previous != self.digest;
        (self.places.end, self.digest) = (record.place + 1, digest);
        if is_staged(record) {
            self.staged.end = self.places.end;
        }
    }

    fn is_in_era(&self, era: u64) -> bool {
        !self.places.is_empty() && era_of(self.places.end - 1) == era
    }

    fn has(&self, record: &ListRecord) -> bool {
        if is_staged(record) { &self.staged } else { &self.places }.contains(&record.place)
    }
}

fn is_staged(record: &ListRecord) -> bool {
    matches!(record.staging(), Staging::Begins | Staging::GoesOn)
}

impl Remains {
    /// Looks at whatever records of the list the catalog has. The caller must not have the writer.
    pub fn of(log: &Log, tenant: TenantId) -> Result<Self> {
        // Under the writer, the catalog has every record that the list's head has.
        let writer = log.writer();
        let head = log.list(tenant);
        drop(writer);
        // A lost entry may have taken the head back, but only if it came after the last checkpoint.
        let is_head_proven = !matches!(log.condition(), Condition::Rebuilding { unproven: 1.. });
        let end = if is_head_proven { head.records } else { u64::MAX };
        let (mut list, mut staged) = (Stretch::default(), Stretch::default());
        let (mut pages, mut next) = (Vec::new(), 0);
        while let (page, digest) = read_page(log, tenant, next..end)?
            && let Some(after) = page.last().map(|(last, _)| last.place + 1)
        {
            pages.push((next..after, digest));
            next = after;
            for (record, digest) in page {
                let era = era_of(record.place);
                if !is_staged(&record) {
                    // Even if the end of a staged chain is lost, what follows it shows that it had one.
                    if staged.is_in_era(era) {
                        list = core::mem::take(&mut staged);
                    }
                    if record.restarts {
                        list = Stretch::from(record.place, record.previous.clone());
                    }
                    list.add(&record, digest);
                } else if !list.is_in_era(era) {
                    if !staged.is_in_era(era) {
                        staged = Stretch::from(record.place, Bytes::new());
                    }
                    staged.add(&record, digest);
                }
            }
        }
        let Range { start, end } = list.places;
        pages.retain(|(places, _)| places.start < end && start < places.end);
        let is_whole = !list.has_gap && (end > head.records || list.digest == head.digest);
        let (records, fold) = (end.max(head.records), ListFold::default());
        Ok(Self { head, records, is_whole, tenant, list, pages, fold })
    }

    /// The next snapshots, the latest to arrive first. A page may be empty.
    pub fn next_page(&mut self, log: &Log) -> Result<Option<Vec<SnapshotInfo>>> {
        if self.fold.ready.is_empty() {
            let Some((places, expected)) = self.pages.pop() else { return Ok(None) };
            let (page, digest) = read_page(log, self.tenant, places)?;
            require(digest == expected, ErrorCode::StaleCatalog)?;
            for (record, _) in page.into_iter().rev().filter(|(it, _)| self.list.has(it)) {
                self.fold.take(record)?;
            }
            if self.pages.is_empty() {
                self.fold.finish();
            }
        }
        Ok(Some(self.fold.next_page()))
    }
}

/// The first authentic records among `places`, in order, each with its digest, and one of them all.
fn read_page(
    log: &Log,
    tenant: TenantId,
    mut places: Range<u64>,
) -> Result<(Vec<(ListRecord, Bytes)>, Digest)> {
    let mut page = Vec::new();
    for encoded in read_records(log, tenant, places.start, PAGE_RECORDS)?.into_iter().flatten() {
        if let Ok(record) = ListRecord::decode(encoded.clone())
            && record.tenant == tenant.0.as_slice()
            && places.contains(&record.place)
        {
            places.start = record.place + 1;
            page.push((record, record_digest(&encoded)));
        }
    }
    let digest = Digest::of(&page.iter().map(|(_, digest)| &**digest).collect::<Vec<_>>());
    Ok((page, digest))
}
