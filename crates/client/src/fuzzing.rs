//! Gives the fuzz targets access to keys. No other build contains this module.

use sealstore_authority::SigningKey;
use sealstore_proto::v1;

use crate::{Identity, OwnerKey, Policy, keys::identity::PinnedStore};

/// The key with which the owner signs, and opens sessions.
pub fn signing_key(owner: &OwnerKey) -> &SigningKey {
    &owner.signing
}

/// The key with which an identity opens sessions.
pub fn identity_key(identity: &Identity) -> &SigningKey {
    &identity.key
}

/// The tenants of a policy, with their ids.
pub fn tenants(policy: Policy) -> Vec<v1::Tenant> {
    policy.0.tenants
}

/// All that an identity holds.
pub fn pins(identity: &Identity) -> impl PartialEq {
    let Identity {
        key,
        pin: PinnedStore { store, owners, header_serial, shielded, tenant, read_key },
        outer_ca,
    } = identity;
    let read_key = read_key.as_ref().map(|it| (it.public, it.seed.is_some()));
    (key.pkcs8(), store, owners, header_serial, shielded, tenant, read_key, outer_ca)
}
