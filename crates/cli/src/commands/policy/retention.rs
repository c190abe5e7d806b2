//! What a policy file would change in one tenant's retention rules.

use anyhow::Result;
use sealstore_agent::escape;
use sealstore_client::{NamedRetention, Policy, Tenant};

use super::{file::TenantSection, plan::PlannedChange};
use crate::commands::keep_flags::{KeepFlags, describe};

/// Gives a tenant of `policy` the `wanted` rules, and returns how they differ from its `old` ones.
pub(super) fn apply(
    policy: &mut Policy,
    wanted: &TenantSection,
    old: Option<&Tenant>,
) -> Result<Vec<PlannedChange>> {
    let tenant = &wanted.name;
    let of = |name: &str, keep: &KeepFlags| NamedRetention::new(name, &keep.rules(), &keep.tags());
    let general = of("", &wanted.retention);
    let named: Vec<_> = wanted.retention_for.iter().map(|it| of(&it.name, &it.retention)).collect();
    policy.set_retention(tenant, &general.rules)?;
    policy.set_keep_tags(tenant, &general.keep_tags)?;
    policy.set_named_retention(tenant, &named)?;

    let (rules, tags) = old.map(|it| (&it.retention[..], &it.keep_tags[..])).unwrap_or_default();
    let mut changes =
        Vec::from_iter(change(tenant, Some(&NamedRetention::new("", rules, tags)), general));
    let old_named = old.map_or(&[][..], |old| &old.named_retention);
    for gone in old_named.iter().filter(|old| named.iter().all(|new| new.name != old.name)) {
        let text = format!("drop the rules of {tenant} for the name {}", escape(&gone.name));
        changes.push(PlannedChange { text, is_by_omission: true });
    }
    for new in named {
        changes.extend(change(tenant, old_named.iter().find(|old| old.name == new.name), new));
    }
    Ok(changes)
}

/// How one set of rules changes, if it does. The tenant's own have an empty name.
fn change(
    tenant: &str,
    old: Option<&NamedRetention>,
    mut new: NamedRetention,
) -> Option<PlannedChange> {
    new.rules.retain(|rule| !rule.keeps_nothing());
    let mut text = format!("have {tenant} keep {}", describe(&new.rules, &new.keep_tags));
    if !new.name.is_empty() {
        text += &format!(" of the name {}", escape(&new.name));
    }
    // A tag that is left out no longer protects its snapshots.
    let dropped = old.iter().flat_map(|old| &old.keep_tags).find(|it| !new.keep_tags.contains(it));
    if let Some(tag) = dropped {
        text += &format!(", and no longer the tag {}", escape(tag));
    }
    (old != Some(&new)).then_some(PlannedChange { text, is_by_omission: dropped.is_some() })
}
