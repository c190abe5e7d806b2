//! Forgets snapshots at a client's request, brings them back, and retires jobs.

use alloc::{vec, vec::Vec};

use bytes::Bytes;
use hashbrown::{HashMap, HashSet};
use sealstore_authority::{retention::Arrival, tags};
use sealstore_format::{ErrorCode, Reason, Result, TenantId, require};
use sealstore_log::{
    Change, JobName, ListScan, ListSearch, Moment, SearchKey, SnapshotList, again_if_restated,
};
use sealstore_proto::{
    internal::{Action, ForgottenSnapshot, ListHead, ListRecord},
    limits::{MAX_LIST_ITEMS, MAX_NAME_BYTES},
    v1::{self, Right},
};

use super::caller::Caller;
use crate::store::Store;

pub(crate) fn set_forgotten(
    caller: &Caller<'_>,
    request: v1::Forget,
    is_forgotten: bool,
) -> Result<()> {
    require((1..=MAX_LIST_ITEMS).contains(&request.snapshots.len()), Reason::BadCount)?;
    require(is_forgotten || !request.by_rule, Reason::BadOption)?;
    let (store, tenant) = caller.tenant_with(&[Right::Delete])?;
    let now = store.log.moment_at(caller.now).not_before(request.client_time);
    if request.by_rule {
        store.log.look_before_deleting();
    }
    loop {
        let head = store.log.list(tenant);
        let changed = match find(&store, tenant, &head, &request, is_forgotten, now) {
            Err(ErrorCode::Conflict) if store.log.list(tenant).first != head.first => continue,
            found => found?,
        };
        // The search ran without the writer, so it counts only if nothing was edited since.
        let writer = store.log.writer();
        caller.tenant_with(&[Right::Delete])?;
        // A snapshot that the rules have kept in the place of these may be about to be marked.
        let is_in_doubt = request.by_rule && store.log.suspects.current().has_containers();
        require(!is_in_doubt, ErrorCode::Conflict)?;
        if store.log.list(tenant).edits == head.edits {
            let action = if is_forgotten { Action::Forget } else { Action::Unforget };
            let event =
                SnapshotList::of(&store.log, tenant).event(action, changed.iter().map(|it| &it.id));
            let change = match is_forgotten {
                true => ListRecord { forgotten: changed, ..Default::default() },
                false => ListRecord { unforgotten: changed, ..Default::default() },
            };
            writer.append(Change { list: Some((tenant, vec![change])), ..Default::default() })?;
            caller.record([event]);
            return Ok(());
        }
    }
}

/// What the log is to record of each snapshot, if the request can be granted in full.
fn find(
    store: &Store,
    tenant: TenantId,
    head: &ListHead,
    request: &v1::Forget,
    is_forgotten: bool,
    now: Moment,
) -> Result<Vec<ForgottenSnapshot>> {
    let chosen: HashSet<&Bytes> = request.snapshots.iter().collect();
    let (mut changed, mut names) = (Vec::new(), HashMap::new());
    let (mut has_pinned, mut has_kept_tag, policy) = (false, false, store.log.policy());
    let rules = policy.tenant(&tenant.0).filter(|_| request.by_rule);
    let ids: HashSet<_> = chosen.iter().map(|id| SearchKey::of_id(id)).collect();
    let (mut search, mut name_keys) = (ListSearch::at(&store.log, tenant, head), HashSet::new());
    while changed.len() < chosen.len() {
        let info = search.next(|row| ids.contains(&row.id))?.ok_or(ErrorCode::SnapshotNotFound)?;
        let would_change =
            if is_forgotten { info.is_listed() } else { info.is_forgotten_snapshot() };
        if would_change && chosen.contains(&info.snapshot.id) {
            has_pinned |= is_forgotten && info.is_pinned();
            has_kept_tag |= rules.is_some_and(|rules| tags::is_kept(rules, &info.snapshot));
            changed.push(info.change_at(now, request.by_rule));
            names.insert(info.name_digest(), Remainder::default());
            name_keys.insert(SearchKey::of_name(&info.snapshot.name));
        }
    }
    require(!has_pinned, ErrorCode::Pinned)?;
    require(!has_kept_tag, ErrorCode::Conflict)?;
    if request.by_rule {
        // The client has judged a listing, which damage or another client may have outdated.
        let mut search = ListSearch::at(&store.log, tenant, head);
        while !names.is_empty()
            && let Some(info) = search.next(|row| name_keys.contains(&row.name))?
        {
            let name = info.name_digest();
            if let Some(left) = names.get_mut(&name).filter(|_| info.is_listed()) {
                left.add((&info.snapshot).into(), !chosen.contains(&info.snapshot.id));
                // Once a complete one stays, no earlier arrival can make it too little.
                if left.kept.is_some() && left.is_enough() {
                    names.remove(&name);
                }
            }
        }
        require(names.values().all(Remainder::is_enough), ErrorCode::Conflict)?;
    }
    Ok(changed)
}

/// What a request would leave of one name's snapshots.
#[derive(Default)]
struct Remainder {
    keeps_latest: Option<bool>,
    /// The latest date among the complete ones that stay.
    kept: Option<i64>,
    /// The same among the complete ones that go, and that arrived after all that stay.
    lost: Option<i64>,
}

impl Remainder {
    /// Takes the snapshots from the latest arrival on.
    fn add(&mut self, arrival: Arrival, stays: bool) {
        self.keeps_latest.get_or_insert(stays);
        let time = arrival.is_complete.then_some(arrival.time);
        if stays {
            self.kept = self.kept.max(time);
        } else if self.kept.is_none() {
            // Only an import can be older than what arrived before it.
            self.lost =
                self.lost.max(time.map(|it| if arrival.is_imported { it } else { i64::MAX }));
        }
    }

    fn is_enough(&self) -> bool {
        self.keeps_latest == Some(true) && self.kept >= self.lost
    }
}

/// Marks the listed snapshots of the job called `name`. A later one has no mark, and so revives it.
pub(crate) fn retire(caller: &Caller<'_>, name: &str) -> Result<()> {
    require((1..=MAX_NAME_BYTES).contains(&name.len()), Reason::BadName)?;
    let (store, tenant) = caller.tenant_with(&[Right::Delete])?;
    let retired = again_if_restated(|| {
        // Whether a number in a snapshot's name is a date depends on that snapshot's time.
        let mut named = None;
        ListScan::new(&store.log, tenant).visit(&store.log, |info| {
            named = (info.snapshot.name == name).then(|| JobName::of_snapshot(&info.snapshot));
            named.is_none()
        })?;
        let wanted = named.unwrap_or_else(|| JobName::of(name, caller.now));
        let mut ids = Vec::new();
        ListScan::new(&store.log, tenant).visit(&store.log, |info| {
            let job = JobName::of_snapshot(&info.snapshot);
            if info.is_listed() && (job == wanted || job.shown() == name) {
                ids.push(info.snapshot.id);
            }
            ids.len() < MAX_LIST_ITEMS
        })?;
        Ok(ids)
    })?;
    require(!retired.is_empty(), ErrorCode::SnapshotNotFound)?;
    let event = SnapshotList::of(&store.log, tenant).event(Action::Retire, retired.first());
    let writer = store.log.writer();
    caller.tenant_with(&[Right::Delete])?;
    let list = Some((tenant, vec![ListRecord { retired, ..Default::default() }]));
    writer.append(Change { list, leaves_reserve: true, ..Default::default() })?;
    caller.record([event]);
    Ok(())
}
