//! Works out the state of one snapshot and of its replacements, from single records.

use alloc::{collections::VecDeque, sync::Arc, vec, vec::Vec};

use bytes::Bytes;
use prost::Message;
use sealstore_format::{ErrorCode, LruBudget, Result, SnapshotId, TenantId};
use sealstore_proto::internal::{ForgottenSnapshot, ListHead, ListRecord, PinChange, TagChange};

use super::{
    chain::{mending_catalog, read_records},
    changes::Changes,
    fold::ListFold,
    info::SnapshotInfo,
};
use crate::{
    list_block::{Address, SearchKey},
    list_head::{is_replacement, record_digest},
    log::Log,
};

/// A scan costs about as much as reading this many bytes for each record, or more.
const SCANNED_RECORD_COST: u64 = 256;
/// A record that is read alone takes a call to the host, which costs about as much as these bytes.
const CALL_COST: u64 = 1024;
/// So much is cheap enough for any list.
const MIN_ALLOWANCE: u64 = 64 * CALL_COST;
/// The changes, and the records that are kept, may each take this fraction of the blocks' memory.
const MEMORY_SHARE: usize = 4;
/// A record of many ids takes this many times its length once it is decoded.
const DECODED_GROWTH: usize = 4;

/// Reads the records of one search. Its methods give `None` once a scan would be the better way.
pub(super) struct FamilyReader {
    tenant: TenantId,
    pub(super) changes: Changes,
    /// A record may change thousands of snapshots, so it is kept, by its place.
    kept: LruBudget<u64, Arc<ListRecord>>,
    /// What it may still spend on reading. It starts at the cost of a scan.
    allowance: u64,
}

impl FamilyReader {
    pub(super) fn at(log: &Log, tenant: TenantId, head: &ListHead) -> Self {
        let max_bytes = log.list_blocks.budget() / MEMORY_SHARE;
        let scan = head.records.saturating_sub(head.first).saturating_mul(SCANNED_RECORD_COST);
        let (changes, kept) = (Changes::new(max_bytes), LruBudget::new(max_bytes));
        Self { tenant, changes, kept, allowance: scan.saturating_add(MIN_ALLOWANCE) }
    }

    /// The snapshot that `original` adds and all that stand in its place, as a scan gives them.
    pub(super) fn family(
        &mut self,
        log: &Log,
        original: Arc<ListRecord>,
    ) -> Result<Option<VecDeque<SnapshotInfo>>> {
        let (mut fold, mut unread, mut members) = (ListFold::default(), vec![original], Vec::new());
        while let Some(own) = unread.pop() {
            let (id, _) = ids_of(&own)?.ok_or(ErrorCode::Damaged)?;
            let Some(later) = self.changes.of(SearchKey::of_id(&id.0), own.place) else {
                return Ok(None);
            };
            let mut has_tags = false;
            for address in later {
                let Some(record) = self.record(log, address)? else { return Ok(None) };
                let changes = changes_of(&record, id, has_tags);
                has_tags |= changes.tags.is_some();
                fold.take(changes)?;
                if ids_of(&record)?.is_some_and(|(_, replaced)| replaced == Some(id)) {
                    unread.push(record);
                }
            }
            let (added, is_restated, place) = (own.added.clone(), own.is_restated, own.place);
            members.push(ListRecord {
                added,
                is_restated,
                place,
                ..changes_of(&own, id, has_tags)
            });
        }
        members.sort_unstable_by_key(|member| !member.place);
        members.into_iter().try_for_each(|member| fold.take(member))?;
        Ok(Some(fold.ready))
    }

    /// The record at `address`, with its ids sorted.
    pub(super) fn record(
        &mut self,
        log: &Log,
        address: Address,
    ) -> Result<Option<Arc<ListRecord>>> {
        let (tenant, Address { place, digest }) = (self.tenant, address);
        let kept = self.kept.get(&place);
        if kept.is_some() || self.allowance == 0 {
            return Ok(kept);
        }
        let encoded = mending_catalog(log, tenant, place, || {
            let found = read_records(log, tenant, place, 1)?.pop().flatten();
            found.filter(|it| record_digest(it).starts_with(&digest)).ok_or(ErrorCode::StaleCatalog)
        })?;
        let length = encoded.len();
        let mut record = ListRecord::decode(encoded).map_err(|_| ErrorCode::Damaged)?;
        sort_ids(&mut record);
        // One that adds a snapshot is read at most twice, so its length cannot outweigh a scan.
        if record.added.is_some() {
            self.allowance = self.allowance.saturating_sub(CALL_COST);
            return Ok(Some(record.into()));
        }
        self.allowance = self.allowance.saturating_sub(CALL_COST + length as u64);
        let bytes = size_of::<ListRecord>() + DECODED_GROWTH * length;
        Ok(Some(self.kept.insert(place, record.into(), bytes)))
    }
}

/// The id of the snapshot that `record` adds, and of the one that this replaces.
pub(super) fn ids_of(record: &ListRecord) -> Result<Option<(SnapshotId, Option<SnapshotId>)>> {
    let Some(added) = record.added.as_ref().and_then(|it| it.snapshot.as_ref()) else {
        return Ok(None);
    };
    let replaced = is_replacement(record).then(|| SnapshotId::try_from(&added.replaces));
    Ok(Some((SnapshotId::try_from(&added.id)?, replaced.transpose()?)))
}

fn sort_ids(record: &mut ListRecord) {
    let ListRecord { purged, damaged, healed, retired, recurring, tags, pin, .. } = record;
    ([purged, damaged, healed, retired, recurring].into_iter())
        .chain(tags.iter_mut().map(|change| &mut change.snapshots))
        .chain(pin.iter_mut().map(|change| &mut change.snapshots))
        .for_each(|ids| ids.sort_unstable());
    for fates in [&mut record.forgotten, &mut record.unforgotten] {
        fates.sort_by(|a, b| a.id.cmp(&b.id));
    }
}

/// What a `record` with sorted ids changes of the snapshot `id`. Tags can be long, so they are left
/// out if a later record has given it some.
fn changes_of(record: &ListRecord, id: SnapshotId, has_tags: bool) -> ListRecord {
    let ids = |all: &[Bytes]| only(all, id, |it| it);
    let fates = |all: &[ForgottenSnapshot]| only(all, id, |it| &it.id);
    let tags = |change: &TagChange| {
        let snapshots = ids(&change.snapshots);
        (!has_tags && !snapshots.is_empty())
            .then(|| TagChange { snapshots, tags: change.tags.clone() })
    };
    ListRecord {
        forgotten: fates(&record.forgotten),
        unforgotten: fates(&record.unforgotten),
        purged: ids(&record.purged),
        damaged: ids(&record.damaged),
        healed: ids(&record.healed),
        retired: ids(&record.retired),
        recurring: ids(&record.recurring),
        tags: record.tags.as_ref().and_then(tags),
        pin: record.pin.as_ref().map(|it| PinChange { snapshots: ids(&it.snapshots), pin: it.pin }),
        ..Default::default()
    }
}

/// The first of the `sorted` items that has this `id`, if any.
fn only<T: Clone>(sorted: &[T], id: SnapshotId, id_of: fn(&T) -> &Bytes) -> Vec<T> {
    let id = id.0.as_slice();
    let first = sorted.get(sorted.partition_point(|it| id_of(it).as_ref() < id));
    first.filter(|it| id_of(it).as_ref() == id).cloned().into_iter().collect()
}
