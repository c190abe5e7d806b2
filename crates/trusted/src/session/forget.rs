//! Forgets snapshots at a client's request, and brings them back.

use alloc::{vec, vec::Vec};

use bytes::Bytes;
use hashbrown::{HashMap, HashSet};
use sealstore_authority::retention::Arrival;
use sealstore_proto::{
    internal::{Action, ForgottenSnapshot, ShelfChange, ShelfHead},
    limits::MAX_LIST_ITEMS,
    v1::{self, Right},
};

use super::Caller;
use crate::{
    ErrorCode, Result,
    ids::TenantId,
    log::{Change, Moment, ShelfScan},
    require,
    store::Store,
};

pub(super) fn set_forgotten(
    caller: &Caller<'_>,
    request: v1::Forget,
    is_forgotten: bool,
) -> Result<()> {
    require((1..=MAX_LIST_ITEMS).contains(&request.snapshots.len()), ErrorCode::BadRequest)?;
    require(is_forgotten || !request.by_rule, ErrorCode::BadRequest)?;
    let (store, access) = caller.access()?;
    let tenant = access.tenant_with(&[Right::Delete])?.id;
    let now = store.moment_at(caller.now).not_before(request.client_time);
    if request.by_rule {
        store.look_before_deleting();
    }
    loop {
        let head = store.log.shelf(tenant);
        let changed = match find(&store, tenant, &head, &request, is_forgotten, now) {
            Err(ErrorCode::Conflict) if store.log.shelf(tenant).first != head.first => continue,
            found => found?,
        };
        // The scan ran without the writer, so it counts only if nothing was edited since.
        let writer = store.writer();
        caller.access()?.1.tenant_with(&[Right::Delete])?;
        // A snapshot that the rules have kept in the place of these may be about to be marked.
        require(!request.by_rule || !store.suspicion().has_containers(), ErrorCode::Conflict)?;
        if store.log.shelf(tenant).edits == head.edits {
            let action = if is_forgotten { Action::Forget } else { Action::Unforget };
            let event = store.snapshot_event(action, tenant, changed.iter().map(|it| &it.id));
            let change = match is_forgotten {
                true => ShelfChange { forgotten: changed, ..Default::default() },
                false => ShelfChange { unforgotten: changed, ..Default::default() },
            };
            writer.append(Change { shelf: Some((tenant, vec![change])), ..Default::default() })?;
            caller.record([event]);
            return Ok(());
        }
    }
}

/// What the log is to record of each snapshot, if the request can be granted in full.
fn find(
    store: &Store,
    tenant: TenantId,
    head: &ShelfHead,
    request: &v1::Forget,
    is_forgotten: bool,
    now: Moment,
) -> Result<Vec<ForgottenSnapshot>> {
    let chosen: HashSet<&Bytes> = request.snapshots.iter().collect();
    let (mut changed, mut names) = (Vec::new(), HashMap::new());
    ShelfScan::from(tenant, head).visit(store, |shelved| {
        let would_change = !shelved.is_partial && shelved.forgotten_at.is_some() != is_forgotten;
        if would_change && chosen.contains(&shelved.snapshot.id) {
            changed.push(shelved.change_at(now, request.by_rule));
            names.insert(shelved.name_digest(), Remainder::default());
        }
        changed.len() < chosen.len()
    })?;
    require(changed.len() == chosen.len(), ErrorCode::SnapshotNotFound)?;
    if request.by_rule {
        // The client has judged a listing, which damage or another client may have outdated.
        ShelfScan::from(tenant, head).visit(store, |shelved| {
            if let Some(left) =
                names.get_mut(&shelved.name_digest()).filter(|_| shelved.is_listed())
            {
                left.add((&shelved.snapshot).into(), !chosen.contains(&shelved.snapshot.id));
            }
            true
        })?;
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
