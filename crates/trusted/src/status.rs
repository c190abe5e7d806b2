//! The totals: for a client as far as its rights go, and for the host as the threat model lists.

use alloc::vec::Vec;

use sealstore_authority::policy;
use sealstore_format::{ErrorCode, Result, TenantId};
use sealstore_log::{
    Deadline, JobReport, Permissions, Policy, kept_bytes, last_journal_backup, logical_bytes,
};
use sealstore_proto::{
    internal,
    limits::{DEFAULT_MAX_AGE_SECONDS, MAX_LIST_ITEMS},
    v1::{self, JobState, Right},
};

use crate::{copies, store::Store};

/// A host that asks after each step would otherwise learn the lengths of single chunks and deltas.
const SHIELDED_BYTES: u64 = 1 << 20;
/// Exact counts of chunks would show such a host where each chunk ends.
const SHIELDED_CHUNKS: u64 = 1 << 10;

/// How exact the totals are that somebody is told.
#[derive(Clone, Copy)]
struct Precision {
    is_rounded: bool,
}

impl Precision {
    fn bytes(self, bytes: u64) -> u64 {
        if self.is_rounded { bytes - bytes % SHIELDED_BYTES } else { bytes }
    }

    fn totals(self, totals: v1::StoreTotals) -> v1::StoreTotals {
        let count = |count| if self.is_rounded { count - count % SHIELDED_CHUNKS } else { count };
        v1::StoreTotals {
            received_bytes: self.bytes(totals.received_bytes),
            unique_bytes: self.bytes(totals.unique_bytes),
            after_delta_bytes: self.bytes(totals.after_delta_bytes),
            after_compression_bytes: self.bytes(totals.after_compression_bytes),
            metadata_bytes: self.bytes(totals.metadata_bytes),
            deferred_bytes: self.bytes(totals.deferred_bytes),
            chunks: count(totals.chunks),
            delta_chunks: count(totals.delta_chunks),
            containers: totals.containers,
        }
    }

    fn tenant(self, status: v1::TenantStatus) -> v1::TenantStatus {
        let (logical_bytes, kept_bytes) =
            (self.bytes(status.logical_bytes), self.bytes(status.kept_bytes));
        v1::TenantStatus { logical_bytes, kept_bytes, ..status }
    }
}

impl Store {
    /// An upkeep identity usually lives on the host, so it is told sizes no better than the host is.
    fn precision_for(&self, access: &Permissions) -> Precision {
        let is_upkeep = access.oversees() && !access.is_owner;
        Precision { is_rounded: is_upkeep && self.log.keys().header.is_shielded() }
    }

    pub(crate) fn stats(&self, access: &Permissions) -> Result<v1::Stats> {
        if access.oversees() {
            return Ok(self.all_stats(self.precision_for(access)));
        }
        let list = self.log.list(access.tenant.ok_or(ErrorCode::MissingRight)?.id);
        Ok(v1::Stats {
            snapshots: list.snapshots,
            logical_bytes: logical_bytes(&list),
            store: None,
        })
    }

    pub(crate) fn status(
        &self,
        access: &Permissions,
        request: v1::GetStatus,
        now: i64,
    ) -> Result<v1::Status> {
        // A repair marks snapshots before it dismisses the suspects, so this order misses nothing.
        let has_unrepaired_damage = self.log.has_unrepaired_damage();
        let (policy, stats) = (self.log.policy(), Some(self.stats(access)?));
        let (shown, upkeep) = if access.oversees() {
            (self.tenants_in_use(&policy)?, self.upkeep.last_runs())
        } else {
            let own = access.tenant.and_then(|own| policy.tenant(&own.id.0));
            let own = own.ok_or(ErrorCode::MissingRight)?;
            (alloc::vec![(own, self.tenant_status(&policy, own)?)], Vec::new())
        };
        let max_age = request.max_age_seconds.unwrap_or(DEFAULT_MAX_AGE_SECONDS);
        let deadline = Deadline { now: self.log.moment_at(now), max_age };
        let listable = access.tenant_with(&[Right::Read, Right::Delete]).map(|own| own.id);
        let (mut tenants, mut named) = (Vec::new(), Vec::new());
        for (place, (tenant, status)) in shown.into_iter().enumerate() {
            if request.omits_jobs {
                tenants.push(self.precision_for(access).tenant(status));
                continue;
            }
            let report = self.report_on(tenant)?;
            if access.is_owner || listable.is_ok_and(|own| own.0 == *tenant.id) {
                named.extend(report.jobs(deadline).into_iter().map(|job| (place, job)));
                // The sort is stable, so what does not fit in the reply is what matters least.
                named.sort_by_key(|(_, job)| job.state() < JobState::Late);
                named.truncate(MAX_LIST_ITEMS);
            }
            let status = self.precision_for(access).tenant(status);
            tenants.push(v1::TenantStatus { health: Some(report.health(deadline)), ..status });
        }
        for (place, job) in named {
            tenants.get_mut(place).ok_or(ErrorCode::Internal)?.jobs.push(job);
        }
        Ok(v1::Status {
            stats,
            tenants,
            upkeep,
            now,
            has_unrepaired_damage,
            is_policy_outdated: self.log.is_policy_outdated(),
            is_disk_full: self.log.host.is_disk_full(),
            copies: if access.oversees() { copies::noted(&self.log.host) } else { Vec::new() },
        })
    }

    /// All that the host may know.
    pub(crate) fn counters_for_host(&self) -> Result<internal::Counters> {
        let (policy, is_shielded) = (self.log.policy(), self.log.keys().header.is_shielded());
        let precision = Precision { is_rounded: is_shielded };
        let for_host = |(tenant, status): (_, v1::TenantStatus)| {
            Ok(v1::TenantStatus {
                name: policy.label(tenant, is_shielded),
                snapshots: status.snapshots,
                logical_bytes: precision.bytes(status.logical_bytes),
                kept_bytes: precision.bytes(status.kept_bytes),
                last_backup: status.last_backup,
                limits: status.limits,
                health: Some(self.report_on(tenant)?.totals()),
                ..Default::default()
            })
        };
        let tenants = self.tenants_in_use(&policy)?.into_iter().map(for_host);
        let (mut tenants, upkeep) = (tenants.collect::<Result<Vec<_>>>()?, self.upkeep.last_runs());
        // The policy's order is often that of the names, which would give the aliases away.
        tenants.sort_by(|one, other| one.name.cmp(&other.name));
        let totals =
            v1::StoreTotals { chunks: 0, delta_chunks: 0, ..precision.totals(self.log.totals()) };
        let stats = Some(v1::Stats { store: Some(totals), ..Default::default() });
        let (counters, cache) = (self.uploads.counters().clone(), &self.chunks.tables.cache);
        let [tables, frames, decoded_chunks] = cache.lookups().map(Some);
        Ok(internal::Counters {
            cache_bytes: precision.bytes((cache.bytes() + self.log.directory.bytes()) as u64),
            tables,
            frames,
            decoded_chunks,
            backed_up_bytes: precision.bytes(counters.backed_up_bytes),
            status: Some(v1::Status { stats, tenants, upkeep, ..Default::default() }),
            ..counters
        })
    }

    fn report_on(&self, tenant: &v1::Tenant) -> Result<JobReport> {
        let quota = tenant.limits.and_then(|limits| limits.quota_bytes);
        Ok(JobReport::new(&self.log, &self.jobs, TenantId::try_from(&tenant.id)?, quota))
    }

    fn all_stats(&self, precision: Precision) -> v1::Stats {
        let (snapshots, logical_bytes) = self.log.snapshot_totals();
        let store = Some(precision.totals(self.log.totals()));
        v1::Stats { snapshots, logical_bytes: precision.bytes(logical_bytes), store }
    }

    /// Those that backups are expected of. Every store has the owner's own tenant, used or not.
    fn tenants_in_use<'a>(
        &self,
        policy: &'a Policy,
    ) -> Result<Vec<(&'a v1::Tenant, v1::TenantStatus)>> {
        let mut found = Vec::new();
        for tenant in policy.body.tenants.iter().filter(|tenant| !tenant.removed) {
            let status = self.tenant_status(policy, tenant)?;
            let is_unused = tenant.name == policy::LOCAL_TENANT
                && status.snapshots == 0
                && status.logical_bytes == 0
                // If it is the only one, forgetting its snapshots must not look like a new store.
                && (status.last_backup.is_none() || policy.body.tenants.len() > 1)
                && !policy.body.identities.iter().any(|identity| identity.tenant == tenant.id)
                && !self.report_on(tenant)?.has_trouble();
            found.extend((!is_unused).then_some((tenant, status)));
        }
        Ok(found)
    }

    fn tenant_status(&self, policy: &Policy, tenant: &v1::Tenant) -> Result<v1::TenantStatus> {
        let list = self.log.list(TenantId::try_from(&tenant.id)?);
        let label = policy.label(tenant, self.log.keys().header.is_shielded());
        Ok(v1::TenantStatus {
            name: tenant.name.clone(),
            alias: if label == tenant.name { Default::default() } else { label },
            snapshots: list.snapshots,
            logical_bytes: logical_bytes(&list),
            kept_bytes: kept_bytes(&list),
            last_backup: list.last_backup.or(last_journal_backup(&list)),
            limits: tenant.limits,
            frozen: tenant.frozen,
            ..Default::default()
        })
    }
}
