//! Volumes in the log's state: each lies whole in its tenant's shelf head.

use bytes::Bytes;
use sealstore_proto::internal::{ShelfChange, ShelfHead, StoredSnapshot, VolumeChange};

use super::{Log, counted_bytes};
use crate::{ErrorCode, Result, ids::TenantId};

fn id_of(volume: &StoredSnapshot) -> Option<&Bytes> {
    volume.snapshot.as_ref().map(|snapshot| &snapshot.id)
}

pub(crate) fn volume_lengths(head: &ShelfHead) -> impl Iterator<Item = u64> {
    head.volumes.iter().flat_map(|volume| &volume.snapshot).map(counted_bytes)
}

/// What counts against the tenant's quota.
pub(crate) fn kept_bytes(head: &ShelfHead) -> u64 {
    volume_lengths(head).fold(head.kept_bytes, u64::saturating_add)
}

pub(super) fn apply(head: &mut ShelfHead, change: &VolumeChange) -> Result<()> {
    let volume = change.volume.as_ref().ok_or(ErrorCode::Damaged)?;
    head.tenant = change.tenant.clone();
    head.volumes.retain(|old| id_of(old) != id_of(volume));
    head.volumes.extend((!change.is_removed).then(|| volume.clone()));
    Ok(())
}

/// A repair gives its verdicts on volumes as it does on snapshots.
pub(super) fn apply_verdicts(head: &mut ShelfHead, change: &ShelfChange) {
    for volume in head.volumes.iter_mut().flat_map(|volume| &mut volume.snapshot) {
        volume.damaged |= change.damaged.contains(&volume.id);
        volume.damaged &= !change.healed.contains(&volume.id);
    }
}

impl Log {
    pub(crate) fn volume(&self, tenant: TenantId, id: &[u8]) -> Option<StoredSnapshot> {
        let state = self.state.lock();
        let mut volumes = state.shelves.get(&tenant)?.volumes.iter();
        volumes.find(|volume| id_of(volume).is_some_and(|own| own == id)).cloned()
    }

    pub(crate) fn volume_count(&self) -> usize {
        self.state.lock().shelves.values().map(|head| head.volumes.len()).sum()
    }
}
