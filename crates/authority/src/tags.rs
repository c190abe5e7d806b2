//! How tags are matched and edited. Clients preview by the same code that the trusted core applies.

use alloc::{collections::BTreeSet, string::String, vec::Vec};

use sealstore_proto::v1;

/// The tags in a list such as `a, b`. A backup stores such a list as one tag.
pub fn parts(list: &str) -> impl Iterator<Item = &str> {
    list.split(',').map(str::trim).filter(|part| !part.is_empty())
}

/// Whether `tags` has `wanted`. On either side, `a,b` stands for both a and b.
pub fn has(tags: &[String], wanted: &str) -> bool {
    match parts(wanted).next() {
        Some(_) => {
            parts(wanted).all(|part| tags.iter().flat_map(|it| parts(it)).any(|it| it == part))
        }
        None => tags.iter().any(|tag| tag == wanted),
    }
}

/// Whether `tags` [`has`] any of `wanted`.
pub fn has_any(tags: &[String], wanted: &[String]) -> bool {
    wanted.iter().any(|list| has(tags, list))
}

/// Whether `snapshot` has a tag that `tenant` keeps, for all names or for this one.
pub fn is_kept(tenant: &v1::Tenant, snapshot: &v1::Snapshot) -> bool {
    let named = tenant.named_retention.iter().filter(|it| it.name == snapshot.name);
    let mut rules = tenant.retention.iter().chain(named.flat_map(|it| &it.retention));
    rules.any(|rules| has_any(&snapshot.tags, &rules.tags))
}

/// What `edit` makes of `tags`. Those that stay keep their order, and new ones follow. Removing `a`
/// from the tag `a,b` leaves `b`.
pub fn edited(tags: &[String], edit: &v1::EditTags) -> Vec<String> {
    let mut tags = if edit.clears { Vec::new() } else { tags.to_vec() };
    for tag in &edit.add {
        if !tags.contains(tag) {
            tags.push(tag.clone());
        }
    }
    let removed: BTreeSet<_> = edit.remove.iter().flat_map(|list| parts(list)).collect();
    let rest = |tag: String| {
        let (gone, left): (Vec<_>, Vec<_>) = parts(&tag).partition(|it| removed.contains(it));
        if gone.is_empty() { tag } else { left.join(",") }
    };
    tags.retain(|tag| !edit.remove.contains(tag));
    tags.into_iter().map(rest).filter(|tag| !tag.is_empty()).collect()
}
