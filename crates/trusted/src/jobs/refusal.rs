//! Backups that a quota has refused. They leave no snapshot, so the shelf gets a record of its own.

use alloc::vec;

use sealstore_proto::{
    internal::{Refusal, ShelfChange, ShelfHead},
    v1::Right,
};

use crate::{
    Result,
    log::{Change, kept_bytes},
    session::Caller,
};

/// An agent that keeps trying adds an entry to the log only once in so many seconds.
const RECORD_EVERY: u64 = 3600;

/// Records that the caller's backup did not fit.
pub(crate) fn record_refusal(caller: &Caller<'_>) -> Result<()> {
    let (store, access) = caller.access()?;
    let (tenant, writer) = (access.tenant_with(&[Right::Write])?.id, store.writer());
    let head = store.log.shelf(tenant);
    let Some(room) = room(&head, access.limits.quota_bytes) else { return Ok(()) };
    let is_known = head.refusal.is_some_and(|last| {
        (last.room, last.backups_since) == (room, 0)
            && last.time.abs_diff(caller.now) < RECORD_EVERY
    });
    if is_known {
        return Ok(());
    }
    let refusal = Some(Refusal { time: caller.now, room, backups_since: 0 });
    let shelf = Some((tenant, vec![ShelfChange { refusal, ..Default::default() }]));
    writer.append(Change { shelf, spares_reserve: true, ..Default::default() })
}

/// The time of the last refusal, unless there is reason to think that it will not happen again.
///
/// A small backup that fits says nothing of the large one that did not. So there must also be more
/// room now, or else `max_age` must have passed, in which the large one would have been tried again.
pub(super) fn standing(head: &ShelfHead, quota: Option<u64>, max_age: u64) -> Option<i64> {
    let (refusal, room) = head.refusal.zip(room(head, quota))?;
    let is_long_ago = head.last_backup >= Some(refusal.time.saturating_add_unsigned(max_age));
    let is_made_good = refusal.backups_since > 0 && (room > refusal.room || is_long_ago);
    (!is_made_good).then_some(refusal.time)
}

fn room(head: &ShelfHead, quota: Option<u64>) -> Option<u64> {
    quota.map(|quota| quota.saturating_sub(kept_bytes(head)))
}
