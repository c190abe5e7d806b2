//! Writes the log anew when it has lost entries.
//!
//! It works out what the log said from all that is left, and then restates that as shortening does.
//! Until the last entry of that, the old entries stay, so an interrupted run can be repeated.

use alloc::{collections::BTreeMap, format, string::String, sync::Arc, vec::Vec};
use core::iter;

use sealstore_proto::{
    internal::{LossChange, ShelfChange},
    v1::UpkeepStage,
};

use super::{
    keeper::{Keeper, Purpose},
    ledger::Flag,
    pace::{Pace, READ_EFFORT},
    roots::LOST_END,
};
use crate::{
    ErrorCode, Result,
    access::Policy,
    ids::TenantId,
    log::{Change, Condition, Shelved, UNKNOWN_DIGEST, UNKNOWN_PRINT, print_of},
    require,
    store::Store,
    suspects::Suspicion,
};

const SHELF_ATTEMPTS: usize = 8;

/// Without its owner's word, the core does this only if the hash chain still proves the policy and
/// every tenant's snapshots.
pub(super) async fn rebuild_log(store: Arc<Store>, pace: Pace) -> Result<()> {
    let is_owner = pace.is_for_owner;
    let unproven = match store.log.condition() {
        Condition::Broken { unproven } | Condition::Rebuilding { unproven } => {
            require(is_owner, ErrorCode::LogDamaged)?;
            store.log.set_condition(Condition::Rebuilding { unproven });
            unproven
        }
        Condition::Whole | Condition::NeedsOwner => 0,
    };
    let seeks_end = is_owner && (store.log.keeps_strays() || store.suspicion().lost_end);
    // After a crash, this makes the next writer finish the work and judge the snapshots.
    store.suspect_records();
    store.take_log_over()?;
    let has_catalog = store.writer().has_followed();
    let mut keeper = Keeper::new(store.clone(), pace, Purpose::Rebuild)?;
    keeper.read_remains().await?;
    let incomplete = keeper.judge_shelves().await?;
    if !incomplete.is_empty() && !is_owner {
        store.log.set_condition(Condition::NeedsOwner);
        return Err(ErrorCode::LogDamaged);
    }
    keeper.find_places(has_catalog, !has_catalog || seeks_end).await?;
    let mut added = BTreeMap::new();
    if unproven > 0 || !incomplete.is_empty() || seeks_end {
        added = keeper.gather_strays().await?;
    }
    if keeper.has_lost_links {
        keeper.append(Change { losses: LossChange::LinksLost, ..Default::default() })?;
    }
    keeper.restate_remains(added).await?;

    store.log.set_condition(Condition::Whole);
    if seeks_end {
        keeper.append(Change { keeps_strays: Some(false), ..Default::default() })?;
        store.dismiss(&Suspicion { lost_end: true, ..Default::default() });
    }
    let writer = store.writer();
    writer.rebuild_catalog()?;
    writer.clear_index()?;
    drop(writer);
    store.catch_caches_up_fully()?;
    keeper.remove_entries().await?;
    keeper.pace.note(|found| (found.log_was_rebuilt, found.unproven_entries) = (true, unproven));
    if seeks_end {
        keeper.pace.note(|found| found.unproven_entries += 1);
        keeper.pace.tell_missing(LOST_END.into()).await;
    }
    for tenant in incomplete {
        let whose = describe_tenant(&store.log.policy(), tenant);
        let name = format!("part of the list of snapshots of {whose}");
        keeper.pace.note(|found| found.incomplete_lists += 1);
        keeper.pace.tell_missing(name).await;
    }
    Ok(())
}

fn describe_tenant(policy: &Policy, tenant: TenantId) -> String {
    match policy.tenant(&tenant.0) {
        Some(listed) => format!("tenant {}", listed.name),
        None => format!("the unknown tenant {}", hex::encode(tenant.0)),
    }
}

impl Keeper {
    /// Takes the entries that are left into the ledger, the catalog's shelves and the trail.
    async fn read_remains(&mut self) -> Result<()> {
        let (store, keys, head) = (self.store.clone(), self.store.keys(), self.position);
        let entries = self.past.base.max(1)..=head.sequence;
        self.pace.begin(UpkeepStage::ReadingLog, 2 * entries.clone().count() as u64).await;
        // The links lead backwards, so only going that way shows which entries are this log's own.
        let mut linked = BTreeMap::from([(head.sequence, head.digest)]);
        let (mut linked_prints, mut prints, mut is_usable) =
            (BTreeMap::new(), Vec::new(), Vec::new());
        for sequence in entries.clone().rev() {
            let digest = linked.remove(&sequence).filter(|&it| it != UNKNOWN_DIGEST.into());
            let digest = digest.or_else(|| store.log.remembered(sequence));
            let print = linked_prints.remove(&sequence).or(store.log.remembered_print(sequence));
            let proven = digest.as_ref().map(print_of).or(print).filter(|&it| it != UNKNOWN_PRINT);
            let entry = store.surviving_entry(sequence)?.filter(|entry| match digest {
                Some(digest) => entry.position.digest == digest,
                // Whoever has an exposed key could have made it, and searched for one that fits a print.
                None => {
                    !keys.is_outlived(entry.generation)
                        && proven.is_none_or(|print| entry.position.print() == print)
                }
            });
            if let Some(entry) = entry.as_ref().filter(|_| proven.is_some()) {
                linked.extend(
                    [entry.previous()?, entry.skipped()?].map(|it| (it.sequence, it.digest)),
                );
                linked_prints.extend(entry.recent_prints());
            }
            // An entry of another history in the trail would hide a rollback from its clients.
            let on_trust =
                entry.as_ref().filter(|_| self.pace.is_for_owner).map(|it| it.position.print());
            prints.push(proven.or(on_trust).unwrap_or(UNKNOWN_PRINT));
            is_usable.push(entry.is_some());
            self.pace.advance(1);
            self.pace.spend(READ_EFFORT).await;
        }
        self.past.prints = prints.into_iter().rev().flatten().collect();
        for (sequence, is_usable) in entries.zip(is_usable.into_iter().rev()) {
            if is_usable && let Some(entry) = store.surviving_entry(sequence)? {
                self.ledger.apply(&entry, self.past.base)?;
                store.shelve_again(&entry)?;
            }
            self.pace.advance(1);
            self.pace.spend(READ_EFFORT).await;
        }
        Ok(())
    }

    /// Returns the tenants whose shelves lack records.
    async fn judge_shelves(&mut self) -> Result<Vec<TenantId>> {
        let mut incomplete = Vec::new();
        for tenant in self.store.log.tenants()? {
            // So that the catalog has every record that the head has.
            let writer = self.store.writer();
            let remains = self.store.remains_of_shelf(tenant)?;
            drop(writer);
            if remains.records > 0 {
                self.store.log.skip_records(tenant, remains.records);
            }
            let is_listed = self.store.log.policy().tenant(&tenant.0).is_some();
            let is_reachable = is_listed || remains.snapshots.is_empty();
            incomplete.extend((!remains.is_whole || !is_reachable).then_some(tenant));
            self.pace.spend(READ_EFFORT * (1 + remains.snapshots.len() / 64)).await;
        }
        Ok(incomplete)
    }

    /// Finds the snapshots that are on no shelf that can be reached, and says who gets them.
    async fn gather_strays(&mut self) -> Result<BTreeMap<TenantId, Vec<Shelved>>> {
        let mut strays = BTreeMap::<_, Vec<_>>::new();
        for tenant in self.store.log.tenants()? {
            let mut snapshots = self.store.remains_of_shelf(tenant)?.snapshots;
            for root in snapshots.iter().filter_map(|shelved| shelved.root) {
                self.ledger.with(root.id, |mark| mark.set(Flag::Marked))?;
            }
            if self.store.log.policy().tenant(&tenant.0).is_none()
                && let Some(heir) = self.store.log.policy().tenant_for_strays()
            {
                // Under their own names they would join the heir's jobs, and its retention.
                for Shelved { snapshot, .. } in &mut snapshots {
                    let prefix = hex::encode(tenant.0.first_chunk::<4>().unwrap_or(&[0; 4]));
                    snapshot.name = format!("recovered-{prefix}/{}", snapshot.name);
                }
                strays.entry(heir).or_default().extend(snapshots.into_iter().rev());
            }
            self.pace.spend(READ_EFFORT).await;
        }
        for (tenant, found) in self.find_roots().await? {
            strays.entry(tenant).or_default().push(found);
        }
        let count = strays.values().map(Vec::len).sum::<usize>() as u64;
        self.pace.note(|found| found.recovered_snapshots = count);
        Ok(strays)
    }

    async fn restate_remains(&mut self, mut added: BTreeMap<TenantId, Vec<Shelved>>) -> Result<()> {
        self.pace.begin(UpkeepStage::ShorteningLog, self.totals.containers).await;
        let base = self.begin_restating()?;
        let policy = self.store.log.policy();
        let has_heir = policy.tenant_for_strays().is_some();
        // The heir's id is the least, so it has the strays before their own shelves are emptied.
        for tenant in self.store.log.tenants()? {
            let is_emptied = has_heir && policy.tenant(&tenant.0).is_none();
            self.restate_what_is_left(
                tenant,
                added.remove(&tenant).unwrap_or_default(),
                is_emptied,
            )?;
            self.pace.spend(4 * READ_EFFORT).await;
        }
        self.end_restating(base).await
    }

    fn restate_what_is_left(
        &self,
        tenant: TenantId,
        added: Vec<Shelved>,
        is_emptied: bool,
    ) -> Result<()> {
        for _ in 0..SHELF_ATTEMPTS {
            let writer = self.store.writer();
            let remains = self.store.remains_of_shelf(tenant)?;
            if remains.records == 0 && added.is_empty() {
                return Ok(());
            }
            // Only the owner's run has accepted a gap, and the host must not make one for this.
            require(remains.is_whole || self.pace.is_for_owner, ErrorCode::StaleCatalog)?;
            let kept = remains.snapshots.iter().rev().filter(|_| !is_emptied);
            let restart = ShelfChange { restarts: true, ..Default::default() };
            let records =
                iter::once(restart).chain(added.iter().chain(kept).map(Shelved::restated));
            let shelf = Some((tenant, records.collect()));
            match writer.append(Change { shelf, ..Default::default() }) {
                Err(ErrorCode::Conflict) => {}
                appended => return appended,
            }
        }
        Err(ErrorCode::Conflict)
    }
}
