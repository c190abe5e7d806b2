//! The head of a tenant's snapshot list, which is all that the core keeps of it, with its volumes.

use bytes::Bytes;
use prost::Message;
use sealstore_authority::Digest;
use sealstore_format::{ErrorCode, Result, require};
use sealstore_proto::{
    internal::{ListHead, ListRecord, StoredSnapshot, VolumeChange},
    v1::Snapshot,
};

pub(crate) fn record_digest(record: &[u8]) -> Bytes {
    Bytes::copy_from_slice(Digest::of(&[record]).as_bytes())
}

pub(crate) fn content_size(snapshot: &Snapshot) -> u64 {
    snapshot.length.saturating_sub(snapshot.manifest_length)
}

/// What a snapshot counts against its tenant's quota. The manifest is included, since only the
/// client says how long that is.
pub fn counted_bytes(snapshot: &Snapshot) -> u64 {
    snapshot.length.saturating_add(snapshot.overhead).saturating_sub(snapshot.carried_bytes)
}

/// A hash tree is free up to this fraction of its snapshot. Honest ones take a hundredth or less.
const FREE_TREE_SHARE: u64 = 32;
const FREE_TREE_BYTES: u64 = 32 << 10;

/// What a snapshot counts beyond its `length`, so that it pays for all that it keeps stored.
pub fn quota_overhead(length: u64, surplus: u64, tree_bytes: u64) -> u64 {
    surplus.saturating_add(tree_bytes.saturating_sub(length / FREE_TREE_SHARE + FREE_TREE_BYTES))
}

pub(crate) fn id_of(volume: &StoredSnapshot) -> Option<&Bytes> {
    volume.snapshot.as_ref().map(|snapshot| &snapshot.id)
}

/// What each of the tenant's volumes counts against its quota.
pub fn volume_lengths(head: &ListHead) -> impl Iterator<Item = u64> {
    head.volumes.iter().flat_map(|volume| &volume.snapshot).map(counted_bytes)
}

fn journals(head: &ListHead) -> impl Iterator<Item = &Snapshot> {
    head.volumes.iter().flat_map(|volume| &volume.snapshot).filter(|it| it.is_journal)
}

/// The sizes of the tenant's listed snapshots, and of its journals.
pub fn logical_bytes(head: &ListHead) -> u64 {
    journals(head).map(content_size).fold(head.logical_bytes, u64::saturating_add)
}

/// When a backup was last completed in one of the tenant's journals.
pub fn last_journal_backup(head: &ListHead) -> Option<i64> {
    journals(head).filter_map(|it| it.volume.as_ref()?.last_backup).max()
}

/// What counts against the tenant's quota.
pub fn kept_bytes(head: &ListHead) -> u64 {
    volume_lengths(head)
        .fold(head.kept_bytes.saturating_sub(head.replaced_bytes), u64::saturating_add)
}

/// A scan goes backwards, so it has to hold each replacement and each change of tags until it comes
/// to the snapshot concerned. Such *amendments* may take this much memory, until the list is restated.
const MAX_AMENDED_BYTES: u64 = 16 << 20;
/// What holding an amendment takes besides its own bytes.
const AMENDMENT_BYTES: u64 = 640;

/// Whether `record` puts a snapshot in the place of another.
pub(crate) fn is_replacement(record: &ListRecord) -> bool {
    let added = record.added.as_ref().and_then(|added| added.snapshot.as_ref());
    !record.is_restated && added.is_some_and(|added| !added.replaces.is_empty())
}

fn amended_bytes(record: &ListRecord) -> u64 {
    let is_amendment = record.tags.is_some() || is_replacement(record);
    if is_amendment { AMENDMENT_BYTES + record.encoded_len() as u64 } else { 0 }
}

/// Checks that the list has room for the amendments among `records`.
pub fn check_amendments(head: &ListHead, records: &[ListRecord]) -> Result<()> {
    let total = records.iter().map(amended_bytes).fold(head.amended_bytes, u64::saturating_add);
    require(total <= MAX_AMENDED_BYTES, ErrorCode::TooManyEdits)
}

/// Whether the list should be restated, to make room for more amendments.
pub fn has_many_amendments(head: &ListHead) -> bool {
    head.amended_bytes > MAX_AMENDED_BYTES / 4
}

pub(crate) fn apply_volume(head: &mut ListHead, change: &VolumeChange) -> Result<()> {
    let volume = change.volume.as_ref().ok_or(ErrorCode::Damaged)?;
    head.tenant = change.tenant.clone();
    // A journal takes the place of any other of its name. Going by the name also holds where the log
    // has lost the entry that replaced or deleted that one.
    let journal_name = |it: &StoredSnapshot| {
        it.snapshot.as_ref().filter(|it| it.is_journal).map(|it| it.name.clone())
    };
    let name = journal_name(volume);
    head.volumes
        .retain(|old| id_of(old) != id_of(volume) && (name.is_none() || journal_name(old) != name));
    head.volumes.extend((!change.is_removed).then(|| volume.clone()));
    Ok(())
}

/// Adds the next record, which was decoded from `encoded`.
pub(crate) fn apply_record(head: &mut ListHead, change: ListRecord, encoded: &[u8]) {
    head.tenant = Bytes::copy_from_slice(&change.tenant);
    head.records = head.records.saturating_add(1);
    let is_replacement = is_replacement(&change);
    let is_edit = change.added.is_none() || change.restarts || is_replacement;
    head.edits = head.edits.saturating_add(is_edit.into());
    if change.restarts {
        (head.first, head.snapshots) = (change.place, 0);
        (head.logical_bytes, head.kept_bytes) = (0, 0);
        (head.replaced_bytes, head.amended_bytes) = (0, 0);
    }
    head.amended_bytes = head.amended_bytes.saturating_add(amended_bytes(&change));
    head.digest = record_digest(encoded);
    // Volumes lie in the head, so a repair's verdicts on them are applied here.
    for volume in head.volumes.iter_mut().flat_map(|volume| &mut volume.snapshot) {
        volume.damaged |= change.damaged.contains(&volume.id);
        volume.damaged &= !change.healed.contains(&volume.id);
    }
    let added = change.added.filter(|added| !added.partial);
    if let Some(snapshot) = added.and_then(|added| added.snapshot) {
        head.snapshots = head.snapshots.saturating_add(1);
        head.logical_bytes = head.logical_bytes.saturating_add(content_size(&snapshot));
        head.kept_bytes = head.kept_bytes.saturating_add(counted_bytes(&snapshot));
        if !snapshot.imported && !change.is_restated && !is_replacement {
            head.last_backup = Some(snapshot.clock_time.unwrap_or(snapshot.time));
            head.refusal.take_if(|refusal| snapshot.length > refusal.room);
            if let Some(refusal) = &mut head.refusal {
                refusal.backups_since = refusal.backups_since.saturating_add(1);
            }
        }
    }
    head.refusal = change.refusal.or(head.refusal);
    head.kept_bytes = head.kept_bytes.saturating_sub(change.purged_bytes);
    head.replaced_bytes = head.replaced_bytes.saturating_sub(change.purged_replaced_bytes);
    for forgotten in change.forgotten {
        head.snapshots = head.snapshots.saturating_sub(1);
        head.logical_bytes = head.logical_bytes.saturating_sub(forgotten.size);
        head.replaced_bytes = head.replaced_bytes.saturating_add(forgotten.replaced_bytes());
    }
    for unforgotten in change.unforgotten {
        head.snapshots = head.snapshots.saturating_add(1);
        head.logical_bytes = head.logical_bytes.saturating_add(unforgotten.size);
        head.replaced_bytes = head.replaced_bytes.saturating_sub(unforgotten.replaced_bytes());
    }
}

/// How much of its `quota` a tenant has left.
pub fn quota_room(head: &ListHead, quota: Option<u64>) -> Option<u64> {
    quota.map(|quota| quota.saturating_sub(kept_bytes(head)))
}
