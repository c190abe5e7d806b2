//! Finds snapshots through a list's index, and reads only the records that concern them.

use alloc::{collections::BTreeMap, sync::Arc, vec::Vec};

use bytes::Bytes;
use prost::Message;
use sealstore_format::{ErrorCode, Result, SnapshotId, TenantId};
use sealstore_proto::internal::{ForgottenSnapshot, ListHead, ListRecord, PinChange, TagChange};

use super::{
    chain::{mending_catalog, read_records},
    fold::ListFold,
    index::Blocks,
    info::SnapshotInfo,
};
use crate::{
    list_block::{Block, IndexRow},
    list_head::record_digest,
    log::Log,
};

/// A record that changes thousands of snapshots is kept, so that it is not read for each of them.
const MIN_KEPT_BYTES: usize = 2 << 10;
const MAX_KEPT_RECORDS: usize = 8;

/// Yields some of a tenant's snapshots, in the order and the state that a
/// [`ListScan`](super::scan::ListScan) gives them. The caller must not have the log's writer.
pub struct ListSearch<'a> {
    log: &'a Log,
    state: SearchState,
}

/// How far a search has got.
pub struct SearchState {
    tenant: TenantId,
    blocks: Blocks,
    /// The blocks so far, the latest first, each with the place of its first record.
    seen: Vec<(u64, Arc<Block>)>,
    /// How many rows of the last of those are still to be looked at.
    rows_left: usize,
    kept: BTreeMap<u64, Arc<ListRecord>>,
    fold: ListFold,
}

impl<'a> ListSearch<'a> {
    /// Searches the snapshot list as it is now.
    pub fn new(log: &'a Log, tenant: TenantId) -> Self {
        Self::at(log, tenant, &log.list(tenant))
    }

    /// Searches the snapshot list as it was when `head` was its head.
    pub fn at(log: &'a Log, tenant: TenantId, head: &ListHead) -> Self {
        Self { log, state: SearchState::at(tenant, head) }
    }

    /// The next snapshot whose row `is_wanted`. Others may come too, so the caller has to look at
    /// what it gets. Each row is shown once, in the order of the records, so it may be shown well
    /// before its snapshot is due.
    ///
    /// It fails with `Conflict` if the list has been rewritten meanwhile.
    pub fn next(
        &mut self,
        is_wanted: impl FnMut(&IndexRow) -> bool,
    ) -> Result<Option<SnapshotInfo>> {
        self.state.next(self.log, is_wanted)
    }
}

impl SearchState {
    /// The start of a search of the list as it was when `head` was its head.
    pub fn at(tenant: TenantId, head: &ListHead) -> Self {
        let (seen, kept, fold) = Default::default();
        Self { tenant, blocks: Blocks::at(tenant, head), seen, rows_left: 0, kept, fold }
    }

    /// Like [`ListSearch::next`], for a search that outlives its borrow of the log.
    pub fn next(
        &mut self,
        log: &Log,
        mut is_wanted: impl FnMut(&IndexRow) -> bool,
    ) -> Result<Option<SnapshotInfo>> {
        while self.fold.ready.is_empty() {
            let rows = self.seen.last().and_then(|(_, block)| block.rows.get(..self.rows_left));
            // A replacement is listed beside its original, so it has to wait for that.
            let is_needed = |(_, row): &(_, &IndexRow)| is_wanted(row) || self.fold.awaits(row.id);
            if let Some((left, &row)) = rows.unwrap_or_default().iter().enumerate().rfind(is_needed)
            {
                self.rows_left = left;
                self.fold_snapshot(log, row)?;
            } else if let Some((start, block)) = self.blocks.next(log)? {
                self.rows_left = block.rows.len();
                self.seen.push((start, block));
            } else {
                self.rows_left = 0;
                self.fold.finish();
                break;
            }
        }
        Ok(self.fold.ready.pop_front())
    }

    /// Folds the record that has added a snapshot of the last block, after all that have changed it.
    fn fold_snapshot(&mut self, log: &Log, row: IndexRow) -> Result<()> {
        let last = self.seen.len().saturating_sub(1);
        let own = self.record(log, last, row.offset)?;
        let id = added_id(&own).ok_or(ErrorCode::Damaged)?;
        let mentions = self.seen.iter().enumerate().flat_map(|(number, (_, block))| {
            block.mentions_of(row.id).map(move |offset| (number, offset))
        });
        let later: Vec<_> = mentions.take_while(|&at| at != (last, row.offset)).collect();
        for (number, offset) in later {
            let record = self.record(log, number, offset)?;
            self.fold.take(changes_of(&record, id))?;
            // What was said so far is about a later snapshot with the same id.
            if added_id(&record) == Some(id) {
                self.fold.discard_changes(SnapshotId::try_from(id)?);
            }
        }
        let (added, is_restated) = (own.added.clone(), own.is_restated);
        self.fold.take(ListRecord { added, is_restated, ..changes_of(&own, id) })
    }

    /// The record at `offset` in the block that has this `number` among those seen.
    fn record(&mut self, log: &Log, number: usize, offset: u8) -> Result<Arc<ListRecord>> {
        let (start, block) = self.seen.get(number).ok_or(ErrorCode::Internal)?;
        let (tenant, place) = (self.tenant, start + u64::from(offset));
        if let Some(kept) = self.kept.get(&place) {
            return Ok(kept.clone());
        }
        let digest = block.digests.get(usize::from(offset)).ok_or(ErrorCode::Damaged)?;
        let encoded = mending_catalog(log, tenant, place, || {
            let found = read_records(log, tenant, place, 1)?.pop().flatten();
            found.filter(|it| record_digest(it).starts_with(digest)).ok_or(ErrorCode::StaleCatalog)
        })?;
        let record = Arc::new(ListRecord::decode(encoded.clone()).map_err(|_| ErrorCode::Damaged)?);
        if encoded.len() >= MIN_KEPT_BYTES && record.added.is_none() {
            if self.kept.len() == MAX_KEPT_RECORDS {
                self.kept.pop_last();
            }
            self.kept.insert(place, record.clone());
        }
        Ok(record)
    }
}

fn added_id(record: &ListRecord) -> Option<&Bytes> {
    Some(&record.added.as_ref()?.snapshot.as_ref()?.id)
}

/// What `record` changes of the snapshot `id`.
fn changes_of(record: &ListRecord, id: &Bytes) -> ListRecord {
    let ids = |all: &[Bytes]| all.iter().filter(|it| *it == id).cloned().collect();
    let fates = |all: &[ForgottenSnapshot]| all.iter().filter(|it| it.id == id).cloned().collect();
    let tags = |it: &TagChange| TagChange { snapshots: ids(&it.snapshots), tags: it.tags.clone() };
    ListRecord {
        forgotten: fates(&record.forgotten),
        unforgotten: fates(&record.unforgotten),
        purged: ids(&record.purged),
        damaged: ids(&record.damaged),
        healed: ids(&record.healed),
        retired: ids(&record.retired),
        recurring: ids(&record.recurring),
        tags: record.tags.as_ref().map(tags),
        pin: record.pin.as_ref().map(|it| PinChange { snapshots: ids(&it.snapshots), pin: it.pin }),
        ..Default::default()
    }
}
