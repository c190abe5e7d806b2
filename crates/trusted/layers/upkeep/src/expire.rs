//! Applies the policy's retention rules, and purges snapshots whose undo period is over.

use alloc::{vec, vec::Vec};

use hashbrown::{HashMap, HashSet};
use prost::Message;
use sealstore_authority::{
    Digest,
    retention::{self, Arrival},
};
use sealstore_format::{ErrorCode, Result, SnapshotId, TenantId, require};
use sealstore_log::{
    Change, JobCache, ListScan, Log, Moment, Policy, SnapshotInfo, SnapshotList, counted_bytes,
};
use sealstore_proto::{
    internal::{Action, ListRecord},
    limits::MAX_LIST_ITEMS,
    v1::{self, UpkeepStage},
};

use crate::{
    context::UpkeepContext,
    ledger::{Judgement, Ledger, TenantState},
    progress::{READ_EFFORT, Reporter},
    rules::TenantRules,
};

/// An interrupted backup can be resumed for at least this many seconds.
const MIN_PARTIAL_LIFE: u64 = 24 * 3600;
/// Retention judges so many of a tenant's newest snapshots, and leaves the rest to later runs.
const MAX_JUDGED: usize = 1 << 19;

struct Judged {
    name: [u8; 32],
    arrival: Arrival,
    size: u64,
    id: SnapshotId,
    is_protected: bool,
}

impl Judged {
    fn new(info: &SnapshotInfo, rules: &TenantRules<'_>) -> Self {
        let (arrival, is_protected) = (Arrival::from(&info.snapshot), rules.protects(info));
        Self { name: info.name_digest(), arrival, size: info.size(), id: info.id, is_protected }
    }
}

/// A snapshot that is about to be purged.
struct Expired {
    id: SnapshotId,
    is_partial: bool,
    is_replaced: bool,
    is_journal: bool,
    counted_bytes: u64,
}

impl Expired {
    fn new(info: &SnapshotInfo) -> Self {
        let &SnapshotInfo { id, is_partial, is_replaced, .. } = info;
        let (is_journal, counted_bytes) = (info.snapshot.is_journal, counted_bytes(&info.snapshot));
        Self { id, is_partial, is_replaced, is_journal, counted_bytes }
    }

    fn total<'a>(all: impl Iterator<Item = &'a Self>) -> u64 {
        all.map(|it| it.counted_bytes).fold(0, u64::saturating_add)
    }
}

/// What a name that has no complete snapshot listed can fall back on.
#[derive(Default)]
struct Fallback {
    /// A listed snapshot is damaged, so even one that a person has forgotten is kept.
    spares_any: bool,
    /// Its complete forgotten snapshots, the latest to arrive first.
    arrivals: Vec<Arrival>,
    /// The same snapshots, in the same order.
    forgotten: Vec<Forgotten>,
}

struct Forgotten {
    id: SnapshotId,
    by_rule: bool,
    is_replaced: bool,
}

impl Fallback {
    fn spared(&self) -> Option<SnapshotId> {
        let places = retention::newest_first(&self.arrivals).into_iter();
        // A replaced snapshot holds what somebody wanted to be rid of, so it is the last resort.
        let best =
            places.filter_map(|it| self.forgotten.get(it)).min_by_key(|it| it.is_replaced)?;
        (best.by_rule || self.spares_any).then_some(best.id)
    }
}

/// What the first stage leaves for the others.
#[derive(Default)]
pub(crate) struct Expiration {
    /// What a dry run would have purged.
    pub(crate) would_purge: HashSet<SnapshotId>,
    /// The tenants whose rules need not be applied again until something changes.
    pub(crate) judgements: Vec<(TenantId, Judgement)>,
}

/// The first stage of garbage collection, which changes only snapshot lists.
pub(crate) struct Expiry<'a> {
    log: &'a Log,
    jobs: &'a JobCache,
    progress: &'a mut Reporter,
    now: Moment,
    skips_undo: bool,
    /// What earlier runs know of the lists. It is only ever a reason to leave a list alone.
    known: Option<&'a Ledger>,
    outcome: Expiration,
}

/// One tenant's snapshot list, as it was when it was read.
struct ListVersion<'a> {
    policy: &'a Policy,
    tenant: TenantId,
    edits: u64,
}

impl<'a> Expiry<'a> {
    pub(crate) fn new(
        cx: &'a UpkeepContext,
        progress: &'a mut Reporter,
        known: Option<&'a Ledger>,
        skips_undo: bool,
    ) -> Self {
        let now = cx.log.moment_at(progress.now);
        let (log, jobs) = (&*cx.log, &*cx.jobs);
        Self { log, jobs, progress, now, skips_undo, known, outcome: Expiration::default() }
    }

    /// Goes through all tenants, or `only` one.
    pub(crate) async fn run(mut self, only: Option<TenantId>) -> Result<Expiration> {
        // An entry that had landed unnoticed would count as a change, and put every purge off.
        if !self.progress.is_dry_run {
            self.log.settle()?;
        }
        let (policy, head) = (self.log.policy(), self.log.head());
        // The counts are reset, since a run that meets damage repairs it and starts over.
        self.progress.report().put_off_tenants = 0;
        self.progress.report().last_good_snapshots = 0;
        self.progress.begin(UpkeepStage::Expiring, policy.body.tenants.len() as u64).await;
        for listed in policy.body.tenants.iter().filter(|listed| !listed.frozen) {
            let tenant = TenantId::try_from(&listed.id)?;
            if only.is_some_and(|only| only != tenant) {
                continue;
            }
            let mut list =
                ListVersion { policy: &policy, tenant, edits: self.log.list(tenant).edits };
            let known = self.known.map(|it| it.tenant(tenant)).transpose()?.unwrap_or_default();
            let ruled = match &TenantRules::of(listed) {
                Some(rules) if !self.still_holds(known.judgement, tenant, listed) => {
                    is_done(self.apply_rules(&mut list, rules, listed).await)?
                }
                _ => true,
            };
            // The purge reads the list anew, so a conflict that stopped the rules need not stop it.
            list.edits = self.log.list(tenant).edits;
            let purged = self.has_only_listed(tenant, &known).await?
                || is_done(self.purge(&mut list).await)?;
            self.progress.report().put_off_tenants += u64::from(!(ruled && purged));
            self.progress.advance(1);
        }
        // Any entry records the clock, so one of its own is needed only if there was none.
        if !self.progress.is_dry_run && self.log.head() == head {
            // The next run tries again, and at worst an undo period lasts longer.
            self.log.record_leap(self.now).ok();
        }
        Ok(self.outcome)
    }

    fn still_holds(&self, judgement: Judgement, tenant: TenantId, listed: &v1::Tenant) -> bool {
        judgement.records == self.log.list(tenant).records
            && judgement.rules == digest_of(listed)
            && judgement.latest_time <= self.now.reading.max(0).unsigned_abs()
    }

    /// Whether a list is known to have nothing that could be purged.
    async fn has_only_listed(&mut self, tenant: TenantId, known: &TenantState) -> Result<bool> {
        let head = self.log.list(tenant);
        if known.edits != head.edits || known.totals.unlisted > 0 {
            return Ok(false);
        }
        let mut scan = ListScan::since(tenant, &head, known.records);
        while scan.remaining() > 0 {
            if !scan.next_page(self.log)?.iter().all(SnapshotInfo::is_listed) {
                return Ok(false);
            }
            self.progress.spend(READ_EFFORT).await;
        }
        Ok(true)
    }

    async fn apply_rules(
        &mut self,
        list: &mut ListVersion<'_>,
        rules: &TenantRules<'_>,
        listed: &v1::Tenant,
    ) -> Result<()> {
        let head = self.log.list(list.tenant);
        let (mut scan, mut all) = (ListScan::at(list.tenant, &head), Vec::new());
        while scan.remaining() > 0 && all.len() < MAX_JUDGED {
            let page = scan.next_page(self.log)?;
            all.extend(page.iter().filter(|it| it.is_listed()).map(|it| Judged::new(it, rules)));
            self.progress.spend(READ_EFFORT).await;
        }
        // The sort is stable, so each name's snapshots stay in order of arrival.
        all.sort_by_key(|judged| judged.name);
        let mut unkept = Vec::new();
        for series in all.chunk_by(|newer, older| newer.name == older.name) {
            let counting = series.first().map(|it| rules.counting(&it.name));
            let Some(rules) = counting.filter(|rules| !rules.is_empty()) else { continue };
            let arrivals: Vec<_> = series.iter().map(|it| it.arrival).collect();
            let mut kept = HashSet::new();
            let keep = |place, _| _ = kept.insert(place);
            retention::judge(&rules, &arrivals, self.now.reading, |_| 0, keep);
            let others = (0..).zip(series).filter(|(place, _)| !kept.contains(place));
            unkept.extend(others.map(|(_, it)| it).filter(|it| !it.is_protected));
        }
        let times = all.iter().flat_map(|it| [it.arrival.time, it.arrival.clock_time]);
        let latest_time = times.fold(0, i64::max);
        if unkept.is_empty() && latest_time <= self.now.reading {
            let (records, latest_time) = (head.records, latest_time.unsigned_abs());
            let judgement = Judgement { records, rules: digest_of(listed), latest_time };
            self.outcome.judgements.push((list.tenant, judgement));
        }
        for batch in unkept.chunks(MAX_LIST_ITEMS) {
            let forgotten: Vec<_> =
                batch.iter().map(|it| self.now.record(it.id, it.size, true)).collect();
            let ids = forgotten.iter().map(|it| &it.id);
            let event = SnapshotList::of(self.log, list.tenant).event(Action::Expire, ids);
            self.edit(list, ListRecord { forgotten, ..Default::default() })?;
            self.progress.record(event).await;
            self.progress.report().forgotten_snapshots += batch.len() as u64;
            if self.progress.is_dry_run && self.is_over(self.now, list.policy.undo_seconds()) {
                self.outcome.would_purge.extend(batch.iter().map(|it| it.id));
                self.progress.report().purged_snapshots += batch.len() as u64;
            }
            self.progress.spend(READ_EFFORT).await;
        }
        Ok(())
    }

    async fn purge(&mut self, list: &mut ListVersion<'_>) -> Result<()> {
        let spared = self.last_good_copies(list.tenant).await?;
        let (mut scan, mut expired) = (ListScan::new(self.log, list.tenant), Vec::new());
        let (mut may_seem_new, mut seen) = (true, HashSet::new());
        while scan.remaining() > 0 {
            let mut page = scan.next_page(self.log)?;
            // A purge takes the latest snapshot with its id, so an earlier one has to wait for that.
            page.retain(|it| {
                if seen.len() < MAX_JUDGED { seen.insert(it.id) } else { !seen.contains(&it.id) }
            });
            let page = page.into_iter();
            for it in page.filter(|it| self.has_expired(list.policy, it)) {
                match spared.contains(&it.id) {
                    true => self.progress.report().last_good_snapshots += 1,
                    false => expired.push(Expired::new(&it)),
                }
            }
            if expired.len() >= MAX_LIST_ITEMS || (scan.remaining() == 0 && !expired.is_empty()) {
                let whole = expired.iter().filter(|it| !it.is_partial);
                let ids: Vec<_> = whole.clone().map(|it| it.id.into()).collect();
                // Finding these reads the whole list, and the first batch marks all that it has room for.
                let recurring = match may_seem_new {
                    true => self.jobs.of(list.tenant)?.about_to_seem_new(),
                    false => Vec::new(),
                };
                may_seem_new = recurring.len() == MAX_LIST_ITEMS;
                let change = ListRecord {
                    purged: expired.iter().map(|it| it.id.into()).collect(),
                    purged_bytes: Expired::total(whole.clone()),
                    purged_replaced_bytes: Expired::total(whole.filter(|it| it.is_replaced)),
                    recurring,
                    ..Default::default()
                };
                self.edit(list, change)?;
                let mut event = SnapshotList::of(self.log, list.tenant).event(Action::Purge, &ids);
                event.details.extend(self.skips_undo.then(|| "now".into()));
                self.progress.record(event).await;
                for Expired { id, is_partial, is_journal, .. } in expired.drain(..) {
                    self.progress.report().purged_snapshots +=
                        u64::from(!is_partial && !is_journal);
                    self.progress.report().purged_journals += u64::from(is_journal);
                    self.outcome.would_purge.extend(self.progress.is_dry_run.then_some(id));
                }
            }
            self.progress.spend(READ_EFFORT).await;
        }
        Ok(())
    }

    /// For each name with no complete snapshot listed, the newest complete one among those
    /// forgotten. If a rule forgot it, that was in the belief that a better one stayed, so it is
    /// never purged. What a person has forgotten is meant to go, unless damage may have come since.
    async fn last_good_copies(&mut self, tenant: TenantId) -> Result<HashSet<SnapshotId>> {
        let mut names = HashMap::<_, Fallback>::new();
        let mut scan = ListScan::new(self.log, tenant);
        while scan.remaining() > 0 {
            for it in scan.next_page(self.log)? {
                let spares_any = it.is_listed() && it.snapshot.damaged && !self.skips_undo;
                if spares_any || it.is_forgotten_by_rule {
                    names.entry(it.name_digest()).or_default().spares_any |= spares_any;
                }
            }
            self.progress.spend(READ_EFFORT).await;
        }
        if names.is_empty() {
            return Ok(HashSet::new());
        }
        let mut scan = ListScan::new(self.log, tenant);
        while scan.remaining() > 0 {
            for it in scan.next_page(self.log)? {
                let (name, arrival) = (it.name_digest(), Arrival::from(&it.snapshot));
                let is_backup = it.is_listed() || it.is_forgotten_snapshot();
                match names.get_mut(&name).filter(|_| arrival.is_complete && is_backup) {
                    Some(_) if it.is_listed() => _ = names.remove(&name),
                    Some(fallback) => {
                        fallback.arrivals.push(arrival);
                        let (by_rule, is_replaced) = (it.is_forgotten_by_rule, it.is_replaced);
                        fallback.forgotten.push(Forgotten { id: it.id, by_rule, is_replaced });
                    }
                    None => {}
                }
            }
            self.progress.spend(READ_EFFORT).await;
        }
        Ok(names.values().filter_map(Fallback::spared).collect())
    }

    fn has_expired(&self, policy: &Policy, info: &SnapshotInfo) -> bool {
        match info.forgotten_at {
            Some(then) => self.is_over(then, policy.undo_seconds()),
            None if info.is_partial => {
                let life = policy.undo_seconds().max(MIN_PARTIAL_LIFE);
                self.skips_undo || self.now.time.abs_diff(info.snapshot.time) >= life
            }
            None => false,
        }
    }

    /// Whether a period of `seconds` that began `then` is over.
    fn is_over(&self, then: Moment, seconds: u64) -> bool {
        self.skips_undo || then.after(seconds, self.now) <= self.now.reading
    }

    /// Appends `change`, unless the snapshot list or the policy that it was decided by has changed.
    fn edit(&self, list: &mut ListVersion<'_>, change: ListRecord) -> Result<()> {
        if self.progress.is_dry_run {
            return Ok(());
        }
        let (writer, log) = (self.log.writer(), self.log);
        let is_unchanged = log.list(list.tenant).edits == list.edits
            && log.policy().body.version == list.policy.body.version;
        // A snapshot that the rules have kept in the place of these may be about to be marked.
        let is_in_doubt = !change.forgotten.is_empty() && log.suspects.current().has_containers();
        require(is_unchanged && !is_in_doubt, ErrorCode::Conflict)?;
        writer.append(Change { list: Some((list.tenant, vec![change])), ..Default::default() })?;
        list.edits += 1;
        Ok(())
    }
}

fn digest_of(listed: &v1::Tenant) -> u64 {
    u64::from_le_bytes(Digest::of(&[&listed.encode_to_vec()]).prefix())
}

/// A tenant whose step meets a conflict waits for the next run, and holds up no other.
fn is_done(outcome: Result<()>) -> Result<bool> {
    match outcome {
        Err(ErrorCode::Conflict) => Ok(false),
        other => other.map(|()| true),
    }
}
