//! The rules that every access policy must meet.

use alloc::{
    collections::{BTreeMap, BTreeSet},
    format,
    string::String,
};

use sealstore_proto::{
    limits::{MAX_LABEL_BYTES, MAX_NAME_BYTES, are_tags},
    v1::{self, Right},
};

use crate::{Digest, Invalid, PublicKey, privacy, require, retention};

/// The tenant that every store has, which the owner acts for unless it names another.
pub const LOCAL_TENANT: &str = "local";
/// The id of [`LOCAL_TENANT`].
pub const LOCAL_TENANT_ID: [u8; 16] = [0; 16];

const MAX_ENTRIES: usize = 4096;
const MAX_NAMED_RETENTIONS: usize = 1024;
const DEFAULT_UNDO_SECONDS: u64 = 14 * 24 * 3600;

/// For how many seconds a forgotten snapshot can be brought back.
pub fn undo_seconds(policy: &v1::Policy) -> u64 {
    policy.undo_seconds.unwrap_or(DEFAULT_UNDO_SECONDS)
}

/// Whether the host is told the tenants' names. An unshielded store's host can read them anyway.
pub fn reveals_tenant_names(policy: &v1::Policy, is_shielded: bool) -> bool {
    policy.reveals_tenant_names.unwrap_or(!is_shielded)
}

/// What the host knows a tenant by if not by its name. No name looks like it.
pub fn alias(tenant: &v1::Tenant) -> String {
    format!("#{:.12}", Digest::of(&[b"sealstore tenant alias v1", &tenant.id]))
}

/// The policy of a store whose owner has set none.
pub fn initial() -> v1::Policy {
    let id = LOCAL_TENANT_ID.to_vec().into();
    let local = v1::Tenant { id, name: LOCAL_TENANT.into(), ..Default::default() };
    v1::Policy { tenants: alloc::vec![local], ..Default::default() }
}

/// Checks the name of a tenant or a sharing group. Such names are safe to print and in paths.
pub fn check_name(name: &str) -> Result<(), Invalid> {
    let allowed = |c: char| c.is_alphanumeric() || "._-@".contains(c);
    require(
        name.len() <= 128 && name.starts_with(char::is_alphanumeric) && name.chars().all(allowed),
        "a name is 1 to 128 bytes of letters, digits and . _ - @, and starts with a letter or digit",
    )
}

/// Whether any tenant keeps snapshots by their tags, or has rules for a name.
pub fn has_names_or_tags(policy: &v1::Policy) -> bool {
    policy.tenants.iter().any(tenant_has_names_or_tags)
}

/// The same of one tenant.
pub fn tenant_has_names_or_tags(tenant: &v1::Tenant) -> bool {
    !tenant.named_retention.is_empty() || tenant.retention.iter().any(|it| !it.tags.is_empty())
}

/// Checks a tenant's retention rules, those for single names too.
pub fn check_retention(tenant: &v1::Tenant) -> Result<(), Invalid> {
    let (named, mut names) = (&tenant.named_retention, BTreeSet::new());
    require(named.len() <= MAX_NAMED_RETENTIONS, "a tenant has rules for at most 1,024 names")?;
    for v1::NamedRetention { name, .. } in named {
        require(
            (1..=MAX_NAME_BYTES).contains(&name.len()),
            "a snapshot's name is 1 to 4,096 bytes",
        )?;
        require(names.insert(name), "one name has two sets of retention rules")?;
    }
    for rules in tenant.retention.iter().chain(named.iter().flat_map(|it| &it.retention)) {
        require(are_tags(&rules.tags), "rules keep at most 64 tags, of 1 to 255 bytes each")?;
        let keeps_any = !rules.tags.is_empty() || !retention::from_wire(rules).is_empty();
        require(keeps_any, "these retention rules would keep nothing")?;
    }
    Ok(())
}

/// Checks that `policy` is consistent in itself.
pub fn check(policy: &v1::Policy) -> Result<(), Invalid> {
    check_size(policy.tenants.len(), policy.identities.len())?;
    privacy::from_wire(policy.privacy)?;
    let (mut tenants, mut names) = (BTreeMap::new(), BTreeSet::new());
    for tenant in &policy.tenants {
        check_name(&tenant.name)?;
        if !tenant.sharing_group.is_empty() {
            check_name(&tenant.sharing_group)?;
        }
        check_retention(tenant)?;
        let is_new = tenants.insert(&tenant.id[..], tenant).is_none();
        require(tenant.id.len() == 16 && is_new, "a tenant's id is malformed or taken")?;
        require(names.insert(&tenant.name), "two tenants have the same name")?;
    }
    let mut keys = BTreeSet::new();
    for identity in &policy.identities {
        let key = PublicKey::try_from(&identity.key[..])?;
        require(keys.insert(key.id()), "two identities have the same key")?;
        check_identity(identity, tenants.get(&identity.tenant[..]).copied())?;
    }
    Ok(())
}

/// Checks that a policy may have so many tenants and identities.
pub fn check_size(tenants: usize, identities: usize) -> Result<(), Invalid> {
    require(
        tenants.max(identities) <= MAX_ENTRIES,
        "a policy has at most 4,096 tenants and 4,096 identities",
    )
}

/// Checks an identity's label and rights. `tenant` is the one that it names, if the policy has that.
pub fn check_identity(identity: &v1::Identity, tenant: Option<&v1::Tenant>) -> Result<(), Invalid> {
    require(identity.label.len() <= MAX_LABEL_BYTES, "a label is at most 255 bytes")?;
    require(!identity.rights.is_empty(), "an identity needs at least one right")?;
    let allowed: &[Right] = if identity.tenant.is_empty() {
        &[Right::Maintain, Right::Monitor]
    } else {
        let active = tenant.is_some_and(|tenant| !tenant.removed);
        require(active, "an identity's tenant is unknown or removed")?;
        &[Right::Write, Right::Read, Right::Delete]
    };
    require(
        identity.rights.iter().all(|&right| allowed.iter().any(|&ok| ok as i32 == right)),
        "write, read and delete are for a tenant's identity; maintain and monitor for one with no tenant",
    )
}
