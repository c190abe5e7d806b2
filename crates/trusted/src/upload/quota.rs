//! Quotas. They go by the lengths of a tenant's own snapshots, so they tell it nothing of others.

use alloc::{vec, vec::Vec};

use sealstore_proto::{internal::ShelfChange, limits::MAX_LIST_ITEMS};

use crate::{
    ErrorCode, Result,
    access::Access,
    ids::TenantId,
    log::{Change, ShelfScan, counted_bytes, kept_bytes, volume_lengths},
    require,
    store::Store,
};

/// A hash tree takes about a hundredth of a volume, and less of a backup. Up to this it is free.
const FREE_TREE_SHARE: u64 = 32;
const FREE_TREE_BYTES: u64 = 32 << 10;

/// What a snapshot of `length` counts beyond that. It must count all that it keeps from being freed.
pub(crate) fn overhead(length: u64, surplus: u64, tree_bytes: u64) -> u64 {
    surplus.saturating_add(tree_bytes.saturating_sub(length / FREE_TREE_SHARE + FREE_TREE_BYTES))
}

/// Checks that a snapshot of this length would fit. Under the log's writer, that settles it.
///
/// Nothing is set aside for other uploads: one whose client has vanished would keep that client's
/// next attempt out.
pub(crate) fn check(store: &Store, access: &Access, length: u64) -> Result<()> {
    let Some((tenant, quota)) = access.tenant.zip(access.limits.quota_bytes) else { return Ok(()) };
    let kept = kept_bytes(&store.log.shelf(tenant.id));
    require(kept.saturating_add(length) <= quota, ErrorCode::OverQuota)
}

/// Likewise for what will replace one of the tenant's volumes. Only its commit says which.
pub(super) fn check_volume(store: &Store, access: &Access, length: u64) -> Result<()> {
    let Some((tenant, _)) = access.tenant.zip(access.limits.quota_bytes) else { return Ok(()) };
    let longest = volume_lengths(&store.log.shelf(tenant.id)).max().unwrap_or(0);
    if length <= longest { Ok(()) } else { check(store, access, length - longest) }
}

/// Purges a tenant's older partial snapshots, once the newer ones add up to its quota.
///
/// They only save a resumed backup time. Counted against the quota, they would stop that backup.
pub(super) fn trim_partials(store: &Store, tenant: TenantId, quota: u64) -> Result<()> {
    let (mut total, mut purged) = (0u64, Vec::new());
    ShelfScan::new(store, tenant).visit(store, |shelved| {
        if shelved.is_partial {
            total = total.saturating_add(counted_bytes(&shelved.snapshot));
            purged.extend((total > quota).then(|| shelved.id.into()));
        }
        purged.len() < MAX_LIST_ITEMS
    })?;
    if purged.is_empty() {
        return Ok(());
    }
    let changes = vec![ShelfChange { purged, ..Default::default() }];
    store.writer().append(Change { shelf: Some((tenant, changes)), ..Default::default() })
}
