//! A tenant's jobs: its snapshots of one name, or of names that differ only in a date.
//!
//! All that is known of a job is read from the tenant's shelf, so a restart changes nothing.

mod health;
mod name;
mod refusal;
mod summary;

use alloc::{collections::BTreeMap, sync::Arc, vec, vec::Vec};

use bytes::Bytes;
use sealstore_proto::{
    internal::{Action, ShelfChange},
    limits::{MAX_LIST_ITEMS, MAX_NAME_BYTES},
    v1::Right,
};
use spin::Mutex;

use self::summary::Summary;
pub(crate) use self::{
    health::{Deadline, Report},
    name::JobName,
    refusal::record_refusal,
};
use crate::{
    ErrorCode, Result,
    ids::TenantId,
    log::{Change, ShelfScan, Shelved, again_if_restated},
    require,
    session::Caller,
    store::Store,
};

/// Tenants that would take the cache beyond so many jobs are read again each time.
const MAX_CACHED_JOBS: usize = 1 << 15;

/// What the last look at each tenant's snapshots found.
#[derive(Default)]
pub(crate) struct JobCache(Mutex<BTreeMap<[u8; 16], Cached>>);

/// The digest that a shelf had, and what was read from it.
type Cached = (Bytes, Arc<Summary>);

impl Store {
    /// Reads the tenant's shelf, unless that has not changed since the last time.
    pub(crate) fn jobs_of(&self, tenant: TenantId) -> Result<Arc<Summary>> {
        again_if_restated(|| {
            let head = self.log.shelf(tenant);
            let cached = self.jobs.0.lock().get(&tenant.0).cloned();
            if let Some((_, summary)) = cached.filter(|(digest, _)| *digest == head.digest) {
                return Ok(summary);
            }
            let summary = Arc::new(Summary::read(self, ShelfScan::from(tenant, &head))?);
            let mut cache = self.jobs.0.lock();
            cache.remove(&tenant.0);
            let held: usize = cache.values().map(|(_, it)| it.jobs.len()).sum();
            if held + summary.jobs.len() <= MAX_CACHED_JOBS {
                cache.insert(tenant.0, (head.digest, summary.clone()));
            }
            Ok(summary)
        })
    }
}

/// Marks the listed snapshots of the job called `name`. A later one has no mark, and so revives it.
pub(crate) fn retire(caller: &Caller<'_>, name: &str) -> Result<()> {
    require((1..=MAX_NAME_BYTES).contains(&name.len()), ErrorCode::BadRequest)?;
    let (store, access) = caller.access()?;
    let tenant = access.tenant_with(&[Right::Delete])?.id;
    let retired = again_if_restated(|| {
        // Whether a number in a snapshot's name is a date depends on that snapshot's time.
        let mut named = None;
        ShelfScan::new(&store, tenant).visit(&store, |Shelved { snapshot, .. }| {
            named = (snapshot.name == name).then(|| JobName::of_snapshot(&snapshot));
            named.is_none()
        })?;
        let wanted = named.unwrap_or_else(|| JobName::of(name, caller.now));
        let mut ids = Vec::new();
        ShelfScan::new(&store, tenant).visit(&store, |shelved| {
            let job = JobName::of_snapshot(&shelved.snapshot);
            if shelved.is_listed() && (job == wanted || job.shown() == name) {
                ids.push(shelved.snapshot.id);
            }
            ids.len() < MAX_LIST_ITEMS
        })?;
        Ok(ids)
    })?;
    require(!retired.is_empty(), ErrorCode::SnapshotNotFound)?;
    let event = store.snapshot_event(Action::Retire, tenant, retired.first());
    let writer = store.writer();
    caller.access()?.1.tenant_with(&[Right::Delete])?;
    let shelf = Some((tenant, vec![ShelfChange { retired, ..Default::default() }]));
    writer.append(Change { shelf, spares_reserve: true, ..Default::default() })?;
    caller.record([event]);
    Ok(())
}
