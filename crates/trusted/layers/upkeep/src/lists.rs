//! Sums up each tenant's snapshot list, and works out which of its snapshots are the newest.
//!
//! A list that has not changed is not read, and of one that has only grown, only its new records.

use alloc::collections::BTreeMap;

use hashbrown::HashSet;
use prost::Message;
use sealstore_format::{Result, SnapshotId, TenantId};
use sealstore_log::{ListScan, SnapshotInfo};
use sealstore_proto::internal::ListHead;

use crate::{
    ledger::{Holders, Key, Links, ListTotals, Series, TenantState},
    progress::READ_EFFORT,
    run::{Phase, RunState, hold, release, release_roots},
};

/// Only so many of a tenant's latest names are looked at for series, and so many series are kept.
const MAX_NAMES: usize = 1 << 16;
const MAX_SERIES: usize = 1 << 14;
/// Roughly what restating a snapshot takes besides its description.
const SNAPSHOT_BYTES: u64 = 150;

/// What a stretch of a list has.
#[derive(Default)]
struct Stretch {
    totals: ListTotals,
    /// For each name, its latest snapshot that is listed, and whether the name recurs.
    names: BTreeMap<Key, (Option<Series>, bool)>,
    /// The name of the latest snapshot that is listed.
    latest: Option<Key>,
}

impl Stretch {
    /// Takes in a snapshot that has arrived before all that it has.
    fn add(&mut self, info: &SnapshotInfo) {
        self.totals.add(totals_of(info));
        let name = info.name_digest().first_chunk().copied().unwrap_or_default();
        let has_room = self.names.len() < MAX_NAMES || self.names.contains_key(&name);
        if info.is_partial || info.is_replaced || !has_room {
            return;
        }
        let known = self.names.entry(name).and_modify(|(_, recurs)| *recurs = true);
        let (newest, recurs) = known.or_default();
        *recurs |= info.snapshot.recurs;
        if info.is_listed() {
            newest.get_or_insert(Series { root: info.root, recurs: false });
            self.latest.get_or_insert(name);
        }
    }

    /// The names whose newest snapshot is likely to be restored and built on: that of the latest,
    /// and those that recur. A name that is used once is taken to hold a date or a version.
    fn series(&self) -> impl Iterator<Item = (Key, Series)> {
        let listed = self
            .names
            .iter()
            .filter_map(|(&name, &(newest, recurs))| Some((name, Series { recurs, ..newest? })));
        listed.filter(|(name, series)| series.recurs || Some(*name) == self.latest)
    }
}

fn totals_of(info: &SnapshotInfo) -> ListTotals {
    let own_bytes = info.snapshot.length.saturating_sub(info.snapshot.carried_bytes);
    ListTotals {
        received_bytes: if info.is_partial { 0 } else { own_bytes },
        restated_bytes: SNAPSHOT_BYTES + info.snapshot.encoded_len() as u64,
        unlisted: (!info.is_listed()).into(),
        forgotten_snapshots: info.is_forgotten_snapshot().into(),
        forgotten_journals: (info.forgotten_at.is_some() && info.snapshot.is_journal).into(),
        damaged: info.snapshot.damaged.into(),
    }
}

/// Brings each tenant's state up to the run's lists, and returns the totals of all. From then on
/// the run heeds uploads. A dry run takes the snapshots that it `would_purge` for gone.
pub(crate) async fn sum_up_lists(
    run: &mut RunState,
    would_purge: &HashSet<SnapshotId>,
) -> Result<ListTotals> {
    would_purge.iter().try_for_each(|&id| run.purge(id))?;
    release_roots(run).await?;
    let mut totals = ListTotals::default();
    for head in run.lists.clone() {
        let tenant = TenantId::try_from(&head.tenant)?;
        let mut state = run.ledger.tenant(tenant)?;
        let has_changed = state.records != head.records || !would_purge.is_empty();
        if has_changed
            && !(would_purge.is_empty() && read_additions(run, &head, &mut state).await?)
        {
            let all = read(run, &head, head.first, would_purge).await?;
            (state.totals, state.series) = (all.totals, all.series().take(MAX_SERIES).collect());
        }
        totals.add(state.totals);
        let roots = state.series.values().filter_map(|series| series.root);
        let mut newest = Links::from_iter(roots.map(|root| (root.id, root)));
        for volume in head.volumes.iter().cloned().map(SnapshotInfo::new) {
            let volume = volume?;
            totals.add(totals_of(&volume));
            newest.extend(volume.root.map(|root| (root.id, root)));
        }
        if has_changed || !newest.keys().eq(state.newest.keys()) {
            change_newest(run, &state.newest, &newest).await?;
            let (records, edits) = (head.records, head.edits);
            run.ledger.set_tenant(tenant, TenantState { records, edits, newest, ..state })?;
        }
        run.finish_item(READ_EFFORT / 32).await;
    }
    run.progress.report().deepest_chain = run.ledger.deepest_chain();
    run.phase = Phase::Running;
    run.delete_retired().map(|()| totals)
}

/// Adds the snapshots that have arrived since `state`, unless it takes the whole list to place them.
async fn read_additions(
    run: &mut RunState,
    head: &ListHead,
    state: &mut TenantState,
) -> Result<bool> {
    if state.edits != head.edits || state.records == 0 {
        return Ok(false);
    }
    let mut added = read(run, head, state.records, &HashSet::new()).await?;
    for (name, (newest, recurs)) in &mut added.names {
        *recurs |= state.series.contains_key(name);
        // An earlier snapshot may have this name too.
        if newest.is_some() && !*recurs {
            return Ok(false);
        }
    }
    state.totals.add(added.totals);
    state.series.retain(|_, series| series.recurs || added.latest.is_none());
    state.series.extend(added.series());
    Ok(state.series.len() <= MAX_SERIES)
}

async fn read(
    run: &mut RunState,
    head: &ListHead,
    first: u64,
    skipped: &HashSet<SnapshotId>,
) -> Result<Stretch> {
    let mut scan = ListScan::since(TenantId::try_from(&head.tenant)?, head, first);
    let mut stretch = Stretch::default();
    while scan.remaining() > 0 {
        let page = scan.next_page(&run.cx.log)?;
        page.iter().filter(|info| !skipped.contains(&info.id)).for_each(|info| stretch.add(info));
        run.progress.spend(READ_EFFORT).await;
    }
    Ok(stretch)
}

/// The new roots are held first, so that what both have stays newest throughout.
async fn change_newest(run: &mut RunState, old: &Links, new: &Links) -> Result<()> {
    for root in new.values().filter(|root| !old.contains_key(&root.id)) {
        // Whether it may lack anything was settled when it was held for all.
        hold(run, *root, Holders::Newest, true).await?;
    }
    for root in old.values().filter(|root| !new.contains_key(&root.id)) {
        release(run, *root, Holders::Newest).await?;
    }
    Ok(())
}
