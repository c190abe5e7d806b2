//! A tenant's jobs: its snapshots of one name, or of names that differ only in a date.
//!
//! All that is known of a job is read from the snapshot list, so a restart changes nothing.

pub(crate) mod health;
pub(crate) mod summary;

use alloc::{collections::BTreeMap, sync::Arc};

use sealstore_format::{Result, TenantId};
use spin::Mutex;

use self::summary::JobSummary;
use crate::{
    log::Log,
    snapshots::{chain::again_if_restated, scan::ListScan},
};

/// A tenant that would take the cache beyond this many jobs is read again each time.
const MAX_CACHED_JOBS: usize = 1 << 15;

/// What the last look at each tenant's snapshots found.
pub struct JobCache {
    log: Arc<Log>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    tenants: BTreeMap<TenantId, Cached>,
    /// How many jobs they have in all.
    jobs: usize,
}

/// What was read from a snapshot list, and how far that had got.
#[derive(Clone)]
struct Cached {
    summary: Arc<JobSummary>,
    records: u64,
    edits: u64,
}

impl JobCache {
    /// An empty cache.
    pub fn new(log: Arc<Log>) -> Self {
        Self { log, state: Mutex::default() }
    }

    /// Reads the tenant's snapshot list. If that has only gained snapshots since the last time, it
    /// reads only those.
    pub fn of(&self, tenant: TenantId) -> Result<Arc<JobSummary>> {
        again_if_restated(|| {
            let cached = self.state.lock().tenants.get(&tenant).cloned();
            let head = self.log.list(tenant);
            let read = |first| JobSummary::read(&self.log, ListScan::since(tenant, &head, first));
            let extended = match cached.filter(|cached| cached.edits == head.edits) {
                Some(cached) if cached.records == head.records => return Ok(cached.summary),
                Some(cached) => read(cached.records)?.after(&cached.summary),
                None => None,
            };
            let summary = Arc::new(extended.map_or_else(|| read(head.first), Ok)?);
            let State { tenants, jobs } = &mut *self.state.lock();
            *jobs -= tenants.remove(&tenant).map_or(0, |old| old.summary.len());
            if *jobs + summary.len() <= MAX_CACHED_JOBS {
                *jobs += summary.len();
                let (records, edits) = (head.records, head.edits);
                tenants.insert(tenant, Cached { summary: summary.clone(), records, edits });
            }
            Ok(summary)
        })
    }
}
