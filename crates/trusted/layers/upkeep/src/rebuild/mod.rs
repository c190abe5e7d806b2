//! Writes the log anew when it has lost entries.
//!
//! It works out what the log said from all that is left, and then restates that as shortening does.
//! Until the last entry of that, the old entries stay, so an interrupted run can be repeated.

mod locate;
mod roots;

use alloc::{collections::BTreeMap, format, string::String, sync::Arc, vec::Vec};
use core::iter;

use sealstore_format::{ErrorCode, Result, TenantId, require};
use sealstore_log::{
    Change, Condition, History, Log, Policy, SnapshotInfo, SnapshotList, Suspicion, UNKNOWN_DIGEST,
    UNKNOWN_PREFIX, prefix_of,
};
use sealstore_proto::{
    internal::{ListRecord, LossChange},
    v1::{ObjectState, UpkeepStage},
};

use self::{locate::find_places, roots::find_roots};
use crate::{
    context::UpkeepContext,
    ledger::Flag,
    orphans::LOST_END,
    progress::{READ_EFFORT, Reporter},
    run::{Purpose, RunState},
    shorten::{LIST_ATTEMPTS, begin_restating, end_restating, remove_entries},
};

/// The snapshots that were on no list that can be reached, by the tenant that gets them.
type Recovered = BTreeMap<TenantId, Vec<SnapshotInfo>>;

fn describe_tenant(policy: &Policy, tenant: TenantId) -> String {
    match policy.tenant(&tenant.0) {
        Some(listed) => format!("tenant {}", listed.name),
        None => format!("the unknown tenant {}", hex::encode(tenant.0)),
    }
}

/// Writes the log anew. Unless the owner has asked, it does so only if the hash chain still
/// proves the policy and every tenant's snapshots.
pub(crate) async fn rebuild_log(cx: Arc<UpkeepContext>, progress: Reporter) -> Result<()> {
    let is_owner = progress.is_for_owner;
    let unproven = match cx.log.condition() {
        Condition::Broken { unproven } | Condition::Rebuilding { unproven } => {
            require(is_owner, ErrorCode::LogDamaged)?;
            cx.log.set_condition(Condition::Rebuilding { unproven });
            unproven
        }
        Condition::Whole | Condition::NeedsOwner => 0,
    };
    let seeks_end = is_owner && (cx.log.keeps_orphans() || cx.log.suspects.current().lost_end);
    // After a crash, this makes the next writer finish the work and judge the snapshots.
    cx.log.suspects.add_records();
    cx.log.take_over()?;
    // The host may still have containers that a lost entry retired, and that it is about to delete.
    // They have to go first, or the new log would build on them.
    cx.log.host.tidy(false).ok();
    let has_catalog = cx.log.writer().has_followed();
    let mut run = RunState::new(cx.clone(), progress, Purpose::Rebuild)?;
    read_remains(&mut run).await?;
    let incomplete = find_incomplete_lists(&cx.log, &mut run.progress).await?;
    if !incomplete.is_empty() && !is_owner {
        cx.log.set_condition(Condition::NeedsOwner);
        return Err(ErrorCode::LogDamaged);
    }
    find_places(&mut run, has_catalog, !has_catalog || seeks_end).await?;
    let mut added = BTreeMap::new();
    if unproven > 0 || !incomplete.is_empty() || seeks_end {
        added = recover_snapshots(&mut run).await?;
    }
    if run.has_lost_links {
        run.append(Change { losses: LossChange::LinksLost, ..Default::default() })?;
    }
    restate_remains(&mut run, added).await?;

    cx.log.set_condition(Condition::Whole);
    if seeks_end {
        run.append(Change { keeps_orphans: Some(false), ..Default::default() })?;
        cx.log.suspects.dismiss(&Suspicion { lost_end: true, ..Default::default() });
    }
    let writer = cx.log.writer();
    writer.rebuild_catalog()?;
    writer.clear_index()?;
    drop(writer);
    cx.log.catch_caches_up_fully()?;
    remove_entries(&mut run).await?;
    run.progress.note(|found| (found.log_was_rebuilt, found.unproven_entries) = (true, unproven));
    if seeks_end {
        run.progress.note(|found| found.unproven_entries += 1);
        run.progress.tell_object(LOST_END.into(), ObjectState::Missing).await;
    }
    for tenant in incomplete {
        let whose = describe_tenant(&cx.log.policy(), tenant);
        let name = format!("part of the list of snapshots of {whose}");
        run.progress.note(|found| found.incomplete_lists += 1);
        run.progress.tell_object(name, ObjectState::Missing).await;
    }
    Ok(())
}

/// Takes the entries that are left into the ledger, the catalog's lists and the trail.
async fn read_remains(run: &mut RunState) -> Result<()> {
    let (cx, keys, head) = (run.cx.clone(), run.cx.log.keys(), run.position);
    let entries = run.log_usage.base.max(1)..=head.sequence;
    run.progress.begin(UpkeepStage::ReadingLog, 2 * entries.clone().count() as u64).await;
    // The links lead backwards, so only going that way shows which entries are this log's own.
    let mut linked = BTreeMap::from([(head.sequence, head.digest)]);
    let mut linked_prefixes = BTreeMap::new();
    let (mut prefixes, mut is_usable) = (Vec::new(), Vec::new());
    for sequence in entries.clone().rev() {
        let digest = linked.remove(&sequence).filter(|&it| it != UNKNOWN_DIGEST.into());
        let digest = digest.or_else(|| cx.log.remembered(sequence));
        let prefix = linked_prefixes.remove(&sequence).or(cx.log.remembered_prefix(sequence));
        let proven = digest.as_ref().map(prefix_of).or(prefix).filter(|&it| it != UNKNOWN_PREFIX);
        let entry = History(&cx.log).surviving_entry(sequence)?.filter(|entry| match digest {
            Some(digest) => entry.position.digest == digest,
            // Whoever has an exposed key could forge entries until one fits the prefix.
            None => {
                !keys.is_exposed_and_replaced(entry.generation)
                    && proven.is_none_or(|prefix| entry.position.prefix() == prefix)
            }
        });
        if let Some(entry) = entry.as_ref().filter(|_| proven.is_some()) {
            linked.extend([entry.previous()?, entry.skipped()?].map(|it| (it.sequence, it.digest)));
            linked_prefixes.extend(entry.recent_prefixes());
        }
        // An entry of another history in the trail would hide a rollback from its clients.
        let on_trust =
            entry.as_ref().filter(|_| run.progress.is_for_owner).map(|it| it.position.prefix());
        prefixes.push(proven.or(on_trust).unwrap_or(UNKNOWN_PREFIX));
        is_usable.push(entry.is_some());
        run.progress.finish_item(READ_EFFORT).await;
    }
    run.log_usage.prefixes = prefixes.into_iter().rev().flatten().collect();
    for (sequence, is_usable) in entries.zip(is_usable.into_iter().rev()) {
        if is_usable && let Some(entry) = History(&cx.log).surviving_entry(sequence)? {
            run.ledger.apply(&entry, run.log_usage.base)?;
            cx.log.restore_list_records(&entry)?;
        }
        run.progress.finish_item(READ_EFFORT).await;
    }
    Ok(())
}

/// Returns the tenants whose lists lack records.
async fn find_incomplete_lists(log: &Log, progress: &mut Reporter) -> Result<Vec<TenantId>> {
    let mut incomplete = Vec::new();
    for tenant in log.tenants()? {
        // Under the writer, the catalog has every record that the list's head has.
        let writer = log.writer();
        let remains = SnapshotList::of(log, tenant).remains()?;
        drop(writer);
        if remains.records > 0 {
            log.skip_records(tenant, remains.records);
        }
        let is_reachable = log.policy().tenant(&tenant.0).is_some() || remains.snapshots.is_empty();
        incomplete.extend((!remains.is_whole || !is_reachable).then_some(tenant));
        progress.spend(READ_EFFORT * (1 + remains.snapshots.len() / 64)).await;
    }
    Ok(incomplete)
}

/// Finds the snapshots that are on no snapshot list that can be reached, and says who gets them.
async fn recover_snapshots(run: &mut RunState) -> Result<Recovered> {
    let mut recovered = BTreeMap::<_, Vec<_>>::new();
    for tenant in run.cx.log.tenants()? {
        let mut snapshots = SnapshotList::of(&run.cx.log, tenant).remains()?.snapshots;
        for root in snapshots.iter().filter_map(|info| info.root) {
            run.ledger.try_set(root.id, Flag::Marked)?;
        }
        if run.cx.log.policy().tenant(&tenant.0).is_none()
            && let Some(recipient) = run.cx.log.policy().tenant_for_orphans()
        {
            // Under their own names they would join the recipient's jobs, and its retention.
            for SnapshotInfo { snapshot, .. } in &mut snapshots {
                let prefix = hex::encode(tenant.0.first_chunk::<4>().unwrap_or(&[0; 4]));
                snapshot.name = format!("recovered-{prefix}/{}", snapshot.name);
            }
            recovered.entry(recipient).or_default().extend(snapshots.into_iter().rev());
        }
        run.progress.spend(READ_EFFORT).await;
    }
    for (tenant, found) in find_roots(run).await? {
        recovered.entry(tenant).or_default().push(found);
    }
    let count = recovered.values().map(Vec::len).sum::<usize>() as u64;
    run.progress.note(|found| found.recovered_snapshots = count);
    Ok(recovered)
}

async fn restate_remains(run: &mut RunState, mut added: Recovered) -> Result<()> {
    run.progress.begin(UpkeepStage::ShorteningLog, run.totals.containers).await;
    let base = begin_restating(run)?;
    let policy = run.cx.log.policy();
    let has_recipient = policy.tenant_for_orphans().is_some();
    // The recipient has the least id, so it gets the snapshots before their lists are emptied.
    for tenant in run.cx.log.tenants()? {
        let is_emptied = has_recipient && policy.tenant(&tenant.0).is_none();
        restate_list(run, tenant, added.remove(&tenant).unwrap_or_default(), is_emptied)?;
        run.progress.spend(4 * READ_EFFORT).await;
    }
    end_restating(run, base).await
}

fn restate_list(
    run: &RunState,
    tenant: TenantId,
    added: Vec<SnapshotInfo>,
    is_emptied: bool,
) -> Result<()> {
    for _ in 0..LIST_ATTEMPTS {
        let writer = run.cx.log.writer();
        let remains = SnapshotList::of(&run.cx.log, tenant).remains()?;
        if remains.records == 0 && added.is_empty() {
            return Ok(());
        }
        // Only the owner's run has accepted a gap, and the host must not make one for this.
        require(remains.is_whole || run.progress.is_for_owner, ErrorCode::StaleCatalog)?;
        let kept = remains.snapshots.iter().rev().filter(|_| !is_emptied);
        let restart = ListRecord { restarts: true, ..Default::default() };
        let restated = added.iter().chain(kept).map(SnapshotInfo::restated);
        let list = Some((tenant, iter::once(restart).chain(restated).collect()));
        match writer.append(Change { list, ..Default::default() }) {
            Err(ErrorCode::Conflict) => {}
            appended => return appended,
        }
    }
    Err(ErrorCode::Conflict)
}
