//! Keeps apart the chunks that a privacy scheme does not let share a stored copy, by giving them
//! different labels. docs/reference/privacy.md says what that hides from the host.

use sealstore_authority::{Digest, privacy::Scheme};
use sealstore_counting::CopyId;
use sealstore_format::{DomainId, Fingerprint, Label, RealmId, TagDomain};
use sealstore_log::{Policy, Tenant};

/// Where a scheme puts a tenant's new chunks.
#[derive(Clone, Copy)]
pub struct Space {
    /// Their frames' domain. It differs wherever `tags` does, to keep bases and sketches apart.
    pub domain: DomainId,
    /// The domain in which they are deduplicated.
    pub tags: TagDomain,
}

impl Space {
    /// The tenant's space, unless the scheme has epochs, each of which has a space of its own.
    pub fn without_epochs(scheme: Scheme, tenant: Tenant) -> Option<Self> {
        match scheme {
            Scheme::Exact => Some(Self { domain: tenant.domain, tags: TagDomain::Store }),
            // This scheme keeps even the tenants of one sharing group apart.
            Scheme::PerTenant => {
                let realm = RealmId(derived(b"sealstore tenant realm v1", &[], &tenant.id.0));
                Some(Self::within(DomainId(tenant.id.0), realm, TagDomain::Apart))
            }
            _ => None,
        }
    }

    /// The space of `domain` within `realm`, whose kind of tags `tags` gives.
    pub fn within(domain: DomainId, realm: RealmId, tags: fn(RealmId) -> TagDomain) -> Self {
        let domain = DomainId(derived(b"sealstore realm domain v1", &realm.0, &domain.0));
        Self { domain, tags: tags(realm) }
    }

    /// The label of a chunk in this space.
    pub fn label(self, fingerprint: Fingerprint, copy: CopyId) -> Label {
        Label { fingerprint, tags: self.tags, copy }
    }

    /// Where the nodes of `tenant`'s recipes go. A range that is copied again and again makes the
    /// same nodes each time, so under a scheme with epochs the host is never asked about them.
    pub fn of_nodes(policy: &Policy, tenant: Tenant) -> Self {
        Self::without_epochs(policy.privacy.scheme, tenant)
            .unwrap_or(Self { domain: tenant.domain, tags: TagDomain::Untagged })
    }
}

fn derived(purpose: &[u8], realm: &[u8], id: &[u8]) -> [u8; 16] {
    Digest::of(&[purpose, realm, id]).prefix()
}
