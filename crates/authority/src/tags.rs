//! How tags are matched and edited. Clients preview by the same code that the trusted core applies.

use alloc::{string::String, vec::Vec};

use sealstore_proto::v1;

/// Whether `tags` has any of `wanted`. One of those with commas also stands for all its parts together.
pub fn has_any(tags: &[String], wanted: &[String]) -> bool {
    let has = |wanted: &str| tags.iter().any(|tag| tag == wanted);
    wanted.iter().any(|list| has(list) || list.split(',').all(has))
}

/// What `edit` makes of `tags`. Those that stay keep their order, and new ones follow.
pub fn edited(tags: &[String], edit: &v1::EditTags) -> Vec<String> {
    let mut tags = if edit.clears { Vec::new() } else { tags.to_vec() };
    for tag in &edit.add {
        if !tags.contains(tag) {
            tags.push(tag.clone());
        }
    }
    tags.retain(|tag| !edit.remove.contains(tag));
    tags
}
