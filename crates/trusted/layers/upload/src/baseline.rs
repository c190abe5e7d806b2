//! What a backup may know of its job's past, so that it notices a source that has become empty.
//!
//! The store keeps this because the agent cannot: its cache may be lost, and its identity may have
//! only the right to write. Such an identity gets back the hashes that an earlier commit gave, and
//! no id, time or size.

use sealstore_format::{Result, TenantId};
use sealstore_log::{
    IndexRow, JobName, ListSearch, Log, SearchKey, SnapshotInfo, again_if_restated,
};
use sealstore_proto::v1::Baseline;

/// Answers a request for the baseline of the job that a snapshot called `name` would join `now`.
pub(crate) fn of_job(
    log: &Log,
    tenant: TenantId,
    name: &str,
    now: i64,
    may_read: bool,
) -> Result<Baseline> {
    let Some(found) = again_if_restated(|| find(log, tenant, name, now))? else {
        return Ok(Baseline::default());
    };
    let is_tree_with_content = (1..found.snapshot.length).contains(&found.snapshot.manifest_length);
    let is_undescribed = is_tree_with_content && found.sources.is_none();
    let snapshot = if is_undescribed && may_read { found.id.into() } else { Default::default() };
    Ok(Baseline { sources: found.sources, is_undescribed, snapshot })
}

/// The latest to arrive of the snapshots that tell most about the job's sources as they should be.
fn find(log: &Log, tenant: TenantId, name: &str, now: i64) -> Result<Option<SnapshotInfo>> {
    // Damage does not count, since it changes nothing about what the sources held.
    let rank = |it: &SnapshotInfo| (!it.snapshot.incomplete, !it.snapshot.imported);
    let (job, mut best) = (JobName::of(name, now), None);
    let (name_key, job_key) = (SearchKey::of_name(name), SearchKey::of_job(&job));
    let mut search = ListSearch::new(log, tenant);
    while let to_beat = best.as_ref().map(rank)
        && to_beat != Some((true, true))
        && let Some(info) = search.next(|row: &IndexRow| {
            (row.name == name_key || row.job == job_key)
                && Some((!row.is_incomplete, !row.is_imported)) > to_beat
        })?
    {
        let is_of_job = info.is_listed()
            && (info.snapshot.name == name || JobName::of_snapshot(&info.snapshot) == job);
        if is_of_job && to_beat < Some(rank(&info)) {
            best = Some(info);
        }
    }
    Ok(best)
}
