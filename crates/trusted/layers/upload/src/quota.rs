//! Quotas. They go by the lengths of a tenant's own snapshots, so they tell it nothing of others.

use alloc::{vec, vec::Vec};

use sealstore_format::{ErrorCode, Result, TenantId, require};
use sealstore_log::{
    Change, ListSearch, Log, Permissions, counted_bytes, kept_bytes, quota_room, volume_lengths,
};
use sealstore_proto::{
    internal::{ListRecord, Refusal},
    limits::MAX_LIST_ITEMS,
    v1::Right,
};

use crate::context::Uploader;

/// Checks that a snapshot of this length would fit. Under the log's writer, that settles it.
///
/// Nothing is set aside for other uploads: one whose client has vanished would keep that client's
/// next attempt out.
pub(crate) fn check(log: &Log, access: &Permissions, length: u64) -> Result<()> {
    check_growth(log, access, length, false)
}

/// Like [`check`], but it may allow the slack that replacements have.
pub(crate) fn check_growth(
    log: &Log,
    access: &Permissions,
    bytes: u64,
    uses_slack: bool,
) -> Result<()> {
    let Some((tenant, quota)) = access.tenant.zip(access.limits.quota_bytes) else { return Ok(()) };
    if uses_slack && (access.is_owner || bytes <= SMALL_COMMIT_BYTES) {
        return Ok(());
    }
    let limit = if uses_slack { with_slack(quota) } else { quota };
    require(kept_bytes(&log.list(tenant.id)).saturating_add(bytes) <= limit, ErrorCode::OverQuota)
}

/// Checks that a new version of one of the tenant's volumes would fit. Only its commit says of
/// which, so this assumes the longest.
pub(crate) fn check_volume(
    log: &Log,
    access: &Permissions,
    length: u64,
    uses_slack: bool,
) -> Result<()> {
    let Some((tenant, _)) = access.tenant.zip(access.limits.quota_bytes) else { return Ok(()) };
    let longest = volume_lengths(&log.list(tenant.id)).max().unwrap_or(0);
    if length <= longest { Ok(()) } else { check_growth(log, access, length - longest, uses_slack) }
}

/// Replacements may take a tenant past its quota by this many bytes and this fraction in all.
/// Leaving a file out can cost a little, since chunks and the manifest are cut anew.
const REPLACEMENT_SLACK_BYTES: u64 = 1 << 20;
const REPLACEMENT_SLACK_SHARE: u64 = 16;

/// A tenant can record a deletion however far it is over a quota that was lowered. That stores no
/// more than an empty snapshot with its tags, which a quota does not limit either.
const SMALL_COMMIT_BYTES: u64 = 16 << 10;

fn with_slack(quota: u64) -> u64 {
    quota.saturating_add(REPLACEMENT_SLACK_BYTES + quota / REPLACEMENT_SLACK_SHARE)
}

/// Checks that a snapshot that counts `new` bytes may replace one that counts `old` bytes.
///
/// It takes over the old one's room, so a tenant at its quota can rewrite its history. So that this
/// does not make room without end, replaced snapshots may fill only as much again as the quota.
pub(crate) fn check_replacement(log: &Log, access: &Permissions, old: u64, new: u64) -> Result<()> {
    let Some((tenant, quota)) = access.tenant.zip(access.limits.quota_bytes) else { return Ok(()) };
    let limit = with_slack(quota);
    let head = log.list(tenant.id);
    let kept = kept_bytes(&head).saturating_sub(old).saturating_add(new);
    let replaced = head.replaced_bytes.saturating_add(old);
    require(replaced <= limit && (new <= old || kept <= limit), ErrorCode::OverQuota)?;
    // Bringing a replaced snapshot back asks no quota, so `kept` may be over the limit already.
    require(kept.saturating_add(replaced) <= limit.saturating_mul(2), ErrorCode::OverQuota)
}

/// Purges a tenant's older partial snapshots, once the newer ones add up to its quota.
///
/// They only save a resumed backup time. Counted against the quota, they would stop that backup.
pub(crate) fn trim_partials(log: &Log, tenant: TenantId, quota: u64) -> Result<()> {
    let (mut total, mut purged) = (0u64, Vec::new());
    let mut search = ListSearch::new(log, tenant);
    while purged.len() < MAX_LIST_ITEMS
        && let Some(info) = search.next(|row| row.is_partial)?
    {
        if info.is_partial {
            total = total.saturating_add(counted_bytes(&info.snapshot));
            purged.extend((total > quota).then(|| info.id.into()));
        }
    }
    if purged.is_empty() {
        return Ok(());
    }
    let changes = vec![ListRecord { purged, ..Default::default() }];
    log.writer().append(Change { list: Some((tenant, changes)), ..Default::default() })
}

/// An agent that keeps trying adds an entry to the log only once in so many seconds.
const RECORD_EVERY: u64 = 3600;

/// Records that the client's backup did not fit. It leaves no snapshot that could say so.
pub(crate) fn record_refusal(log: &Log, client: &dyn Uploader) -> Result<()> {
    let (access, now) = (client.access()?, client.now());
    let (tenant, writer) = (access.tenant_with(&[Right::Write])?.id, log.writer());
    let head = log.list(tenant);
    let Some(room) = quota_room(&head, access.limits.quota_bytes) else { return Ok(()) };
    let is_known = head.refusal.is_some_and(|last| {
        (last.room, last.backups_since) == (room, 0) && last.time.abs_diff(now) < RECORD_EVERY
    });
    if is_known {
        return Ok(());
    }
    let refusal = Some(Refusal { time: now, room, backups_since: 0 });
    let list = Some((tenant, vec![ListRecord { refusal, ..Default::default() }]));
    writer.append(Change { list, leaves_reserve: true, ..Default::default() })
}
