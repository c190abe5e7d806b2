//! Volumes: snapshots whose content changes under their id, with one writer at a time.
//!
//! Each change is checked and appended under the log's writer. So a commit lands only on the very
//! version that it was built on, however late it comes.

use alloc::vec;

use bytes::Bytes;
use sealstore_proto::{
    internal::{Action, StoredSnapshot, VolumeChange},
    limits::{MAX_LABEL_BYTES, MAX_TENANT_VOLUMES, MAX_VOLUMES},
    v1::{self, Right, Snapshot, VolumeState},
};

use crate::{
    ErrorCode, Result,
    access::Access,
    ids::TenantId,
    log::{Change, Shelved, counted_bytes},
    read::Reader,
    recipe::{Cursor, Gathered, HashTree, Link, parse_ranges},
    require,
    session::Caller,
    store::Store,
    upload::quota,
};

const WRITER_BYTES: usize = 16;

/// Overwriting destroys, which an identity that may only add backups must not be able to do.
fn writing_tenant(access: &Access) -> Result<TenantId> {
    access.tenant_with(&[Right::Read])?;
    Ok(access.tenant_with(&[Right::Write])?.id)
}

fn state(volume: &Snapshot) -> Result<&VolumeState> {
    volume.volume.as_ref().ok_or(ErrorCode::Damaged)
}

fn change(tenant: TenantId, volume: StoredSnapshot, is_removed: bool) -> Option<VolumeChange> {
    Some(VolumeChange { tenant: tenant.into(), volume: Some(volume), is_removed })
}

impl Store {
    /// The volume as it is now.
    pub(crate) fn volume(&self, tenant: TenantId, id: &[u8]) -> Result<Shelved> {
        Shelved::new(self.log.volume(tenant, id).ok_or(ErrorCode::VolumeNotFound)?)
    }

    /// Its root and its length, for a reader that has `seen` this state.
    pub(crate) fn volume_root(
        &self,
        tenant: TenantId,
        id: &[u8],
        seen: &VolumeState,
    ) -> Result<(Link, u64)> {
        let volume = self.volume(tenant, id)?;
        let now = state(&volume.snapshot)?;
        // A host could hold this core back, while another takes the commits.
        require(now.version >= seen.version, ErrorCode::RolledBack)?;
        require(seen.writer.is_empty() || now.writer == seen.writer, ErrorCode::Fenced)?;
        Ok((volume.root.ok_or(ErrorCode::Damaged)?, volume.snapshot.length))
    }

    /// The change that makes `new` the next version of its volume, or with version 1 creates that.
    /// The caller has the log's writer.
    pub(crate) fn commit_volume(
        &self,
        access: &Access,
        new: &mut StoredSnapshot,
    ) -> Result<Option<VolumeChange>> {
        let (tenant, next) =
            (writing_tenant(access)?, new.snapshot.as_mut().ok_or(ErrorCode::Internal)?);
        let VolumeState { version, writer, .. } = state(next)?.clone();
        let mut growth = counted_bytes(next);
        if version == 1 {
            let all = self.log.shelf(tenant).volumes;
            let mut names = all.iter().flat_map(|it| &it.snapshot).map(|it| &it.name);
            require(names.all(|name| *name != next.name), ErrorCode::VolumeExists)?;
            let has_room = all.len() < MAX_TENANT_VOLUMES && self.log.volume_count() < MAX_VOLUMES;
            require(has_room, ErrorCode::TooManyVolumes)?;
        } else {
            let old = self.volume(tenant, &next.id)?.snapshot;
            let before = state(&old)?.clone();
            require(before.writer == writer, ErrorCode::Fenced)?;
            require(before.version.checked_add(1) == Some(version), ErrorCode::Conflict)?;
            growth = growth.saturating_sub(counted_bytes(&old));
            // Refusing would cost a running machine its cached writes. Only upkeep takes the mark off.
            (next.id, next.name, next.damaged) = (old.id, old.name, old.damaged);
            next.volume = Some(VolumeState { version, ..before });
        }
        if growth > 0 {
            quota::check(self, access, growth)?;
        }
        Ok(change(tenant, new.clone(), false))
    }
}

pub(crate) fn list(caller: &Caller<'_>) -> Result<v1::SnapshotPage> {
    let (store, access) = caller.access()?;
    let tenant = access.tenant_with(&[Right::Read, Right::Delete])?.id;
    let volumes = store.log.shelf(tenant).volumes.into_iter();
    Ok(v1::SnapshotPage { snapshots: volumes.filter_map(|it| it.snapshot).collect(), last: true })
}

pub(crate) fn claim(caller: &Caller<'_>, claim: v1::ClaimVolume) -> Result<Snapshot> {
    let v1::ClaimVolume { id, replaces, writer, holder } = claim;
    let is_valid = [0, WRITER_BYTES].contains(&writer.len()) && holder.len() <= MAX_LABEL_BYTES;
    require(is_valid, ErrorCode::BadRequest)?;
    let store = caller.access()?.0;
    let log = store.writer();
    let tenant = writing_tenant(&caller.access()?.1)?;
    let mut stored = store.log.volume(tenant, &id).ok_or(ErrorCode::VolumeNotFound)?;
    let volume = stored.snapshot.as_mut().ok_or(ErrorCode::Damaged)?;
    let before = state(volume)?;
    require(before.writer == replaces || before.writer == writer, ErrorCode::Fenced)?;
    let version = before.version.checked_add(1).ok_or(ErrorCode::Damaged)?;
    // A writer claims again before each retry, which on a full disk must not use the reserve up.
    let spares_reserve = before.writer == writer;
    // A slice would keep all of its request in memory.
    volume.volume = Some(VolumeState { version, writer: Bytes::copy_from_slice(&writer), holder });
    let claimed = volume.clone();
    log.append(Change {
        volume: change(tenant, stored, false),
        spares_reserve,
        ..Default::default()
    })?;
    Ok(claimed)
}

pub(crate) fn delete(caller: &Caller<'_>, delete: v1::DeleteVolume) -> Result<()> {
    let store = caller.access()?.0;
    let log = store.writer();
    let tenant = caller.access()?.1.tenant_with(&[Right::Delete])?.id;
    let stored = store.log.volume(tenant, &delete.id).ok_or(ErrorCode::VolumeNotFound)?;
    let mut last = Shelved::new(stored.clone())?;
    require(state(&last.snapshot)?.version == delete.version, ErrorCode::Conflict)?;
    (last.snapshot.volume, last.forgotten_at) = (None, Some(store.moment_at(caller.now)));
    let volume = change(tenant, stored, true);
    log.append(Change {
        volume,
        shelf: Some((tenant, vec![last.restated()])),
        ..Default::default()
    })?;
    caller.record([store.snapshot_event(Action::Forget, tenant, [&delete.id])]);
    Ok(())
}

pub(crate) fn map(caller: &Caller<'_>, map: v1::MapVolume) -> Result<v1::VolumeMap> {
    let (store, access) = caller.access()?;
    let tenant = access.tenant_with(&[Right::Read])?.id;
    let range = parse_ranges(map.range.as_slice())?.pop_front().unwrap_or_default();
    let seen = VolumeState { version: map.min_version, writer: map.writer, ..Default::default() };
    store.steadily(|| {
        let (root, length) = store.volume_root(tenant, &map.id, &seen)?;
        require(range.end <= length, ErrorCode::OutOfRange)?;
        let (reader, mut pages) = (Reader::new(&store).healing(), Gathered::default());
        let tree = caller.signs().then(|| HashTree::open(reader, root, length));
        let mut tree = tree.and_then(Result::ok).flatten();
        // What the client cannot check counts as no hole.
        tree.as_mut().map(|tree| tree.gather(reader, &range, &mut pages));
        let spans = Cursor::new(root).map(reader, range.clone())?;
        Ok(v1::VolumeMap { spans, authentication: tree.map(|tree| tree.evidence(pages)) })
    })
}
