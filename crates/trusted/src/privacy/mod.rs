//! The privacy schemes. Each gives every chunk a [`Label`], and the rest of the core takes chunks
//! with different labels for strangers. docs/privacy.md says what that closes, and what it leaves.

mod epoch;
mod overflow;
mod saved;

use alloc::vec::Vec;

use sealstore_authority::{Digest, privacy::Scheme};
use sealstore_counting::CopyId;

pub(crate) use self::epoch::Epoch;
use crate::{
    Result,
    access::Tenant,
    ids::{DomainId, Fingerprint, RealmId},
    store::Store,
};

/// Among which chunks the tags of a frame find duplicates. It stays with them for good, so they
/// keep the rules that they were stored under.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) enum TagDomain {
    /// All that were stored under the exact scheme.
    Store,
    /// Those of one tenant, or of one epoch.
    Apart(RealmId),
    /// Those of one epoch that are the same copy.
    Counted(RealmId),
    /// None: they have no tags.
    Untagged,
}

impl TagDomain {
    /// Whether its chunks may have twins within it that the host must not find. Each is then whole,
    /// has no sketch, and is compressed by itself.
    pub(crate) fn hides_twins(self) -> bool {
        matches!(self, Self::Counted(_) | Self::Untagged)
    }
}

/// Two chunks share a stored copy only if all of this is equal.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct Label {
    pub(crate) fingerprint: Fingerprint,
    pub(crate) tags: TagDomain,
    /// 0 unless the tags are counted.
    pub(crate) copy: CopyId,
}

/// Where a scheme puts a tenant's new chunks.
#[derive(Clone, Copy)]
pub(crate) struct Space {
    /// It differs wherever `tags` does, which keeps bases and sketches apart too.
    pub(crate) domain: DomainId,
    pub(crate) tags: TagDomain,
}

impl Space {
    fn without_epochs(scheme: Scheme, tenant: Tenant) -> Option<Self> {
        match scheme {
            Scheme::Exact => Some(Self { domain: tenant.domain, tags: TagDomain::Store }),
            // Sharing groups do not count here.
            Scheme::PerTenant => {
                let realm = RealmId(derived(b"sealstore tenant realm v1", &[], &tenant.id.0));
                Some(Self::within(DomainId(tenant.id.0), realm, TagDomain::Apart))
            }
            _ => None,
        }
    }

    fn within(domain: DomainId, realm: RealmId, tags: fn(RealmId) -> TagDomain) -> Self {
        let domain = DomainId(derived(b"sealstore realm domain v1", &realm.0, &domain.0));
        Self { domain, tags: tags(realm) }
    }

    pub(crate) fn label(self, fingerprint: Fingerprint, copy: CopyId) -> Label {
        Label { fingerprint, tags: self.tags, copy }
    }
}

fn derived(purpose: &[u8], realm: &[u8], id: &[u8]) -> [u8; 16] {
    Digest::of(&[purpose, realm, id]).as_bytes().first_chunk().copied().unwrap_or_default()
}

impl Store {
    /// Counts a batch of chunks that `tenant` has sent, and says where they go and as which copies.
    pub(crate) fn place_chunks(
        &self,
        tenant: Tenant,
        fingerprints: &[Fingerprint],
        now: i64,
    ) -> Result<(Space, Vec<CopyId>)> {
        let firsts = || alloc::vec![CopyId::default(); fingerprints.len()];
        let by_itself = |scheme| Some((Space::without_epochs(scheme, tenant)?, firsts()));
        if let Some(placed) = by_itself(self.log.policy().privacy.scheme) {
            return Ok(placed);
        }
        let mut epoch = self.host.wait_for(&self.epoch);
        // Asked again, so that a batch that has waited does not bring an old scheme back.
        let scheme = self.log.policy().privacy.scheme;
        if let Some(placed) = by_itself(scheme) {
            return Ok(placed);
        }
        let (realm, copies) = self.count(&mut epoch, scheme, fingerprints, now)?;
        let tags = if copies.is_some() { TagDomain::Counted } else { TagDomain::Apart };
        Ok((Space::within(tenant.domain, realm, tags), copies.unwrap_or_else(firsts)))
    }

    /// Where the nodes of `tenant`'s recipes go. A range that is copied again and again makes the
    /// same nodes each time, so under a scheme with epochs the host is never asked about them.
    pub(crate) fn place_nodes(&self, tenant: Tenant) -> Space {
        Space::without_epochs(self.log.policy().privacy.scheme, tenant)
            .unwrap_or(Space { domain: tenant.domain, tags: TagDomain::Untagged })
    }
}
