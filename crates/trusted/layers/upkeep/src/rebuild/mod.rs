//! Writes the log anew when it has lost entries.
//!
//! It works out what the log said from all that is left, and then restates that as shortening does.
//! Until the last entry of that, the old entries stay, so an interrupted run can be repeated.

mod locate;
mod roots;

use alloc::{collections::BTreeMap, format, string::String, sync::Arc, vec::Vec};

use sealstore_format::{ErrorCode, Link, Result, TenantId, require};
use sealstore_log::{
    Change, Condition, History, Log, Policy, Remains, Suspicion, UNKNOWN_DIGEST, UNKNOWN_PREFIX,
    prefix_of,
};
use sealstore_proto::{
    internal::LossChange,
    v1::{ObjectState, UpkeepStage},
};

use self::{
    locate::find_places,
    roots::{describe, find_roots},
};
use crate::{
    context::UpkeepContext,
    ledger::Flag,
    orphans::LOST_END,
    progress::{READ_EFFORT, Reporter},
    restate_list::NewList,
    run::{Purpose, RunState},
    shorten::{begin_restating, end_restating, remove_entries},
};

/// The snapshots that were on no list that can be reached.
#[derive(Default)]
struct Recovered {
    /// The roots of those that are on no list at all, by the tenant that gets them.
    roots: BTreeMap<TenantId, Vec<Link>>,
    /// The tenants that the policy does not know, and whose snapshots another gets.
    unknown: Vec<TenantId>,
}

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
    let mut added = Recovered::default();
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
        let mut remains = Remains::of(log, tenant)?;
        if remains.records > 0 {
            log.skip_records(tenant, remains.records);
        }
        let is_known = log.policy().tenant(&tenant.0).is_some();
        let mut is_reachable = true;
        while !is_known
            && is_reachable
            && let Some(page) = remains.next_page(log)?
        {
            is_reachable = page.is_empty();
        }
        incomplete.extend((!remains.is_whole || !is_reachable).then_some(tenant));
        progress.spend(4 * READ_EFFORT).await;
    }
    Ok(incomplete)
}

/// Finds the snapshots that are on no snapshot list that can be reached, and says who gets them.
async fn recover_snapshots(run: &mut RunState) -> Result<Recovered> {
    let (mut recovered, mut count) = (Recovered::default(), 0);
    for tenant in run.cx.log.tenants()? {
        let policy = run.cx.log.policy();
        let is_moved = policy.tenant(&tenant.0).is_none() && policy.tenant_for_orphans().is_some();
        recovered.unknown.extend(is_moved.then_some(tenant));
        let mut remains = Remains::of(&run.cx.log, tenant)?;
        while let Some(page) = remains.next_page(&run.cx.log)? {
            for root in page.iter().filter_map(|info| info.root) {
                run.ledger.try_set(root.id, Flag::Marked)?;
            }
            count += if is_moved { page.len() as u64 } else { 0 };
            run.progress.spend(READ_EFFORT).await;
        }
    }
    for (tenant, root) in find_roots(run).await? {
        recovered.roots.entry(tenant).or_default().push(root);
        count += 1;
    }
    run.progress.note(|found| found.recovered_snapshots = count);
    Ok(recovered)
}

async fn restate_remains(run: &mut RunState, mut added: Recovered) -> Result<()> {
    run.progress.begin(UpkeepStage::ShorteningLog, run.totals.containers).await;
    let base = begin_restating(run)?.sequence;
    let (log, policy) = (run.cx.log.clone(), run.cx.log.policy());
    let recipient = policy.tenant_for_orphans();
    // The recipient has the least id, so it gets the snapshots before their lists are emptied.
    for tenant in log.tenants()? {
        let (mut remains, mut list) = (Remains::of(&log, tenant)?, NewList::new(&log, tenant));
        // Only the owner's run has accepted a gap, and the host must not make one for this.
        require(remains.is_whole || run.progress.is_for_owner, ErrorCode::StaleCatalog)?;
        let is_emptied = recipient.is_some() && policy.tenant(&tenant.0).is_none();
        while !is_emptied && let Some(page) = remains.next_page(&log)? {
            page.iter().try_for_each(|info| list.add_earlier(info))?;
            run.progress.spend(READ_EFFORT).await;
        }
        for root in added.roots.remove(&tenant).unwrap_or_default().into_iter().rev() {
            list.add_earlier(&describe(run, root)?)?;
            run.progress.spend(READ_EFFORT / 32).await;
        }
        for &unknown in added.unknown.iter().rev().filter(|_| recipient == Some(tenant)) {
            take_over_list(run, unknown, &mut list).await?;
        }
        if remains.records > 0 || !list.is_empty() {
            list.replace(run, &remains.head).await?;
        }
        run.progress.spend(4 * READ_EFFORT).await;
    }
    end_restating(run, base).await
}

/// Adds the snapshots of a tenant that the policy does not know to another's `list`.
async fn take_over_list(run: &mut RunState, unknown: TenantId, list: &mut NewList) -> Result<()> {
    let prefix = hex::encode(unknown.0.first_chunk::<4>().unwrap_or(&[0; 4]));
    let mut remains = Remains::of(&run.cx.log, unknown)?;
    while let Some(page) = remains.next_page(&run.cx.log)? {
        for mut info in page {
            // Under their own names they would join the recipient's jobs, and its retention.
            info.snapshot.name = format!("recovered-{prefix}/{}", info.snapshot.name);
            list.add_earlier(&info)?;
        }
        run.progress.spend(READ_EFFORT).await;
    }
    Ok(())
}
