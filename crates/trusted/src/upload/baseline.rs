//! What a backup may know of its job's past, so that it notices a source that has become empty.
//!
//! The store keeps this because the agent cannot: its cache may be lost, and its identity may have
//! only the right to write. Such an identity gets back the hashes that an earlier commit gave, and
//! no id, time or size.

use sealstore_proto::v1::Baseline;

use crate::{
    Result,
    ids::TenantId,
    jobs::JobName,
    log::{ShelfScan, Shelved, again_if_restated},
    store::Store,
};

/// Answers a request for the baseline of the job that a snapshot called `name` would join `now`.
pub(super) fn of_job(
    store: &Store,
    tenant: TenantId,
    name: &str,
    now: i64,
    may_read: bool,
) -> Result<Baseline> {
    let Some(found) = again_if_restated(|| find(store, tenant, name, now))? else {
        return Ok(Baseline::default());
    };
    let is_tree_with_content = (1..found.snapshot.length).contains(&found.snapshot.manifest_length);
    let is_undescribed = is_tree_with_content && found.sources.is_none();
    let snapshot = if is_undescribed && may_read { found.id.into() } else { Default::default() };
    Ok(Baseline { sources: found.sources, is_undescribed, snapshot })
}

/// The latest to arrive of the snapshots that tell most about the job's sources as they should be.
fn find(store: &Store, tenant: TenantId, name: &str, now: i64) -> Result<Option<Shelved>> {
    // Damage does not count, since it changes nothing about what the sources held.
    let rank = |it: &Shelved| (!it.snapshot.incomplete, !it.snapshot.imported);
    let (job, mut best) = (JobName::of(name, now), None);
    ShelfScan::new(store, tenant).visit(store, |shelved| {
        let is_of_job = shelved.is_listed()
            && (shelved.snapshot.name == name || JobName::of_snapshot(&shelved.snapshot) == job);
        if is_of_job && best.as_ref().map(rank) < Some(rank(&shelved)) {
            best = Some(shelved);
        }
        best.as_ref().map(rank) != Some((true, true))
    })?;
    Ok(best)
}
