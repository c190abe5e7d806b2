//! What the host is told for its audit log: fixed words, key ids, tenants' labels, and the start of
//! snapshots' ids.

use alloc::{collections::BTreeMap, string::String, vec, vec::Vec};

use bytes::Bytes;
use sealstore_authority::PublicKey;
use sealstore_log::Policy;
use sealstore_proto::{
    internal::{Action, AuditEvent},
    v1,
};

pub(crate) fn event(action: Action) -> AuditEvent {
    AuditEvent { action: action.into(), ..Default::default() }
}

pub(crate) fn key_id(key: &PublicKey) -> Bytes {
    Bytes::copy_from_slice(key.id().as_bytes())
}

/// One event for the new policy, and one for each tenant and identity that it changes.
pub(crate) fn policy_events(old: &Policy, new: &Policy, is_shielded: bool) -> Vec<AuditEvent> {
    let (before, after) = (&old.body, &new.body);
    let event = |action| AuditEvent { version: after.version, ..event(action) };
    let details = changed([
        ("undo-period", before.undo_seconds != after.undo_seconds),
        ("reveal-tenant-names", before.reveals_tenant_names != after.reveals_tenant_names),
        ("privacy", before.privacy != after.privacy),
    ]);
    let mut events = vec![AuditEvent { details, ..event(Action::SetPolicy) }];

    let known: BTreeMap<_, _> = before.tenants.iter().map(|it| (&it.id, it)).collect();
    let mut labels = BTreeMap::new();
    for tenant in &after.tenants {
        let (old, label) = (known.get(&tenant.id).copied(), new.label(tenant, is_shielded));
        let details = tenant_changes(old.unwrap_or(&v1::Tenant::default()), tenant);
        if old.is_none() || !details.is_empty() {
            let action = if old.is_none() { Action::AddTenant } else { Action::ChangeTenant };
            events.push(AuditEvent { tenant: label.clone(), details, ..event(action) });
        }
        labels.insert(&tenant.id, label);
    }

    let about = |action, identity: &v1::Identity| AuditEvent {
        tenant: labels.get(&identity.tenant).cloned().unwrap_or_default(),
        identity: PublicKey::try_from(&identity.key[..]).map(|it| key_id(&it)).unwrap_or_default(),
        rights: identity.rights.clone(),
        ..event(action)
    };
    let mut left: BTreeMap<_, _> = before.identities.iter().map(|it| (&it.key, it)).collect();
    for identity in &after.identities {
        if left.remove(&identity.key) != Some(identity) {
            events.push(about(Action::Grant, identity));
        }
    }
    events.extend(left.into_values().map(|identity| about(Action::Revoke, identity)));
    events
}

fn tenant_changes(old: &v1::Tenant, new: &v1::Tenant) -> Vec<String> {
    let (before, after) = (old.limits.unwrap_or_default(), new.limits.unwrap_or_default());
    changed([
        (if new.removed { "removed" } else { "reinstated" }, old.removed != new.removed),
        (if new.frozen { "frozen" } else { "thawed" }, old.frozen != new.frozen),
        ("retention", old.retention != new.retention || old.named_retention != new.named_retention),
        ("sharing-group", old.sharing_group != new.sharing_group),
        ("quota", before.quota_bytes != after.quota_bytes),
        ("upload-rate", before.upload_rate != after.upload_rate),
        ("download-rate", before.download_rate != after.download_rate),
    ])
}

/// What differs between two key headers, which are public anyway.
pub(crate) fn header_changes(old: &v1::KeyHeader, new: &v1::KeyHeader) -> Vec<String> {
    changed([
        ("owners", old.owners != new.owners),
        ("enclave", old.enclave_policy != new.enclave_policy),
        ("hosts", old.hosts != new.hosts),
        ("encryption", old.client_encryption != new.client_encryption),
        ("generation", old.generations.len() != new.generations.len()),
    ])
}

fn changed<const N: usize>(words: [(&str, bool); N]) -> Vec<String> {
    words.into_iter().filter(|(_, has_changed)| *has_changed).map(|(word, _)| word.into()).collect()
}
