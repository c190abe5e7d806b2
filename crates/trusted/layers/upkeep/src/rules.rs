//! Which of a tenant's retention rules apply to a snapshot.

use alloc::vec::Vec;

use hashbrown::HashMap;
use sealstore_authority::{
    Digest,
    retention::{self, Rule},
    tags,
};
use sealstore_log::SnapshotInfo;
use sealstore_proto::v1;

/// A tenant's rules, and those that take their place for some names.
pub(crate) struct TenantRules<'a> {
    tenant: &'a v1::Tenant,
    /// By the digest of the name.
    named: HashMap<[u8; 32], Option<&'a v1::Retention>>,
}

impl<'a> TenantRules<'a> {
    /// The rules of `tenant`, if it has any.
    pub(crate) fn of(tenant: &'a v1::Tenant) -> Option<Self> {
        let entry = |it: &'a v1::NamedRetention| {
            (*Digest::of(&[it.name.as_bytes()]).as_bytes(), it.retention.as_ref())
        };
        let named: HashMap<_, _> = tenant.named_retention.iter().map(entry).collect();
        (tenant.retention.is_some() || !named.is_empty()).then_some(Self { tenant, named })
    }

    /// The rules that count the snapshots of the name with this digest. With none, all are kept.
    pub(crate) fn counting(&self, name: &[u8; 32]) -> Vec<Rule> {
        let rules = self.named.get(name).copied().unwrap_or(self.tenant.retention.as_ref());
        rules.map(retention::from_wire).unwrap_or_default()
    }

    /// Whether a snapshot is kept by its pin or its tags, whatever its age.
    pub(crate) fn protects(&self, info: &SnapshotInfo) -> bool {
        info.is_pinned() || tags::is_kept(self.tenant, &info.snapshot)
    }
}
