//! Volumes: snapshots whose content changes under their id, with one writer at a time.
//!
//! Each change is checked and appended under the log's writer. So a commit lands only on the very
//! version that it was built on, however late it comes.

use alloc::vec;

use bytes::Bytes;
use sealstore_format::{ErrorCode, Reason, Result, TenantId, require};
use sealstore_log::{Change, SnapshotInfo, SnapshotList, quota_room, volume_state};
use sealstore_proto::{
    internal::{Action, StoredSnapshot, VolumeChange},
    limits::MAX_LABEL_BYTES,
    v1::{self, Right, Snapshot, VolumeState},
};
use sealstore_read::{Cursor, GatheredPages, HashTree, parse_ranges};

use super::caller::Caller;

const WRITER_BYTES: usize = 16;

fn change(tenant: TenantId, volume: StoredSnapshot, is_removed: bool) -> Option<VolumeChange> {
    Some(VolumeChange { tenant: tenant.into(), volume: Some(volume), is_removed })
}

pub(crate) fn list(caller: &Caller<'_>, journals: bool) -> Result<v1::SnapshotPage> {
    let (store, tenant) = caller.tenant_with(&[Right::Read, Right::Delete])?;
    let head = store.log.list(tenant);
    let quota_room = quota_room(&head, caller.access()?.1.limits.quota_bytes);
    let volumes = head.volumes.into_iter().filter_map(|it| it.snapshot);
    let snapshots = volumes.filter(|it| it.is_journal == journals).collect();
    Ok(v1::SnapshotPage { snapshots, last: true, quota_room, window_end: None })
}

/// Makes the caller the volume's only writer, or with an empty `writer` lets the volume go.
pub(crate) fn lease(caller: &Caller<'_>, claim: v1::ClaimVolume) -> Result<Snapshot> {
    let v1::ClaimVolume { id, replaces, writer, holder } = claim;
    let is_valid = [0, WRITER_BYTES].contains(&writer.len()) && holder.len() <= MAX_LABEL_BYTES;
    require(is_valid, Reason::BadVolume)?;
    let store = caller.access()?.0;
    let log_writer = store.log.writer();
    let tenant = caller.access()?.1.volume_writer()?;
    let mut stored = store.log.volume(tenant, &id).ok_or(ErrorCode::VolumeNotFound)?;
    let volume = stored.snapshot.as_mut().ok_or(ErrorCode::Damaged)?;
    require(!volume.is_journal, ErrorCode::VolumeNotFound)?;
    let before = volume_state(volume)?;
    require(before.writer == replaces || before.writer == writer, ErrorCode::Fenced)?;
    let version = before.version.checked_add(1).ok_or(ErrorCode::Damaged)?;
    // A writer renews its lease before each retry, which on a full disk must not use the reserve up.
    let leaves_reserve = before.writer == writer;
    // A slice would keep all of its request in memory.
    let writer = Bytes::copy_from_slice(&writer);
    volume.volume = Some(VolumeState { version, writer, holder, ..Default::default() });
    let leased = volume.clone();
    let volume = change(tenant, stored, false);
    log_writer.append(Change { volume, leaves_reserve, ..Default::default() })?;
    Ok(leased)
}

pub(crate) fn delete(caller: &Caller<'_>, delete: v1::DeleteVolume) -> Result<()> {
    let store = caller.access()?.0;
    let log_writer = store.log.writer();
    let tenant = caller.tenant_with(&[Right::Delete])?.1;
    let stored = store.log.volume(tenant, &delete.id).ok_or(ErrorCode::VolumeNotFound)?;
    let last = SnapshotInfo::new(stored.clone())?;
    require(volume_state(&last.snapshot)?.version == delete.version, ErrorCode::Conflict)?;
    let volume = change(tenant, stored, true);
    let list = Some((tenant, vec![last.deleted_at(store.log.moment_at(caller.now))]));
    log_writer.append(Change { volume, list, ..Default::default() })?;
    caller.record([SnapshotList::of(&store.log, tenant).event(Action::Forget, [&delete.id])]);
    Ok(())
}

pub(crate) fn map(caller: &Caller<'_>, map: v1::MapVolume) -> Result<v1::VolumeMap> {
    let (store, tenant) = caller.tenant_with(&[Right::Read])?;
    let range = parse_ranges(map.range.as_slice())?.pop_front().unwrap_or_default();
    let seen = VolumeState { version: map.min_version, writer: map.writer, ..Default::default() };
    store.chunks.retrying(|| {
        let (root, length) = SnapshotList::of(&store.log, tenant).volume_root(&map.id, &seen)?;
        require(range.end <= length, ErrorCode::OutOfRange)?;
        let (reader, mut pages) = (store.chunks.reader().healing(), GatheredPages::default());
        let tree = caller.signs().then(|| HashTree::open(reader, root, length));
        let mut tree = tree.and_then(Result::ok).flatten();
        // If pages are missing, the client cannot check a hole, and so takes it for data.
        tree.as_mut().map(|tree| tree.gather(reader, &range, &mut pages));
        let spans = Cursor::new(root).map(reader, range.clone())?;
        Ok(v1::VolumeMap { spans, authentication: tree.map(|tree| tree.evidence(pages)) })
    })
}
