//! A tenant's jobs: its snapshots of one name, or of names that differ only in a date.
//!
//! All that is known of a job is read from the snapshot list, so a restart changes nothing.

pub(crate) mod health;
pub(crate) mod name;
pub(crate) mod summary;

use alloc::{collections::BTreeMap, sync::Arc};

use bytes::Bytes;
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
    tenants: Mutex<BTreeMap<TenantId, Cached>>,
}

/// The digest of a snapshot list, and what was read from the list when it had that.
type Cached = (Bytes, Arc<JobSummary>);

impl JobCache {
    /// An empty cache.
    pub fn new(log: Arc<Log>) -> Self {
        Self { log, tenants: Mutex::default() }
    }

    /// Reads the tenant's snapshot list, unless that has not changed since the last time.
    pub fn of(&self, tenant: TenantId) -> Result<Arc<JobSummary>> {
        again_if_restated(|| {
            let head = self.log.list(tenant);
            let cached = self.tenants.lock().get(&tenant).cloned();
            if let Some((_, summary)) = cached.filter(|(digest, _)| *digest == head.digest) {
                return Ok(summary);
            }
            let summary = Arc::new(JobSummary::read(&self.log, ListScan::at(tenant, &head))?);
            let mut cache = self.tenants.lock();
            cache.remove(&tenant);
            let held: usize = cache.values().map(|(_, it)| it.jobs.len()).sum();
            if held + summary.jobs.len() <= MAX_CACHED_JOBS {
                cache.insert(tenant, (head.digest, summary.clone()));
            }
            Ok(summary)
        })
    }
}
