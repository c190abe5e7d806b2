//! Decides which files share a chunk.
//!
//! A chunk costs the store about a hundred bytes, which is too much for a file of a few hundred. So
//! small files that are neighbours in one directory are joined. Their names decide where a group
//! ends, so that adding or editing a file changes one group and no other.

pub(super) const MAX_BYTES: u64 = 1024;
const MAX_GROUP_FILES: usize = 64;

pub(crate) fn is_small(size: u64) -> bool {
    (1..=MAX_BYTES).contains(&size)
}

/// Whether a group ends with its `count`th file, which is called `name`.
pub(super) fn ends_group(name: &[u8], count: usize) -> bool {
    count == MAX_GROUP_FILES || blake3::hash(name).as_bytes()[0] < 8
}

const _: () = assert!(MAX_GROUP_FILES as u64 * MAX_BYTES <= 1 << 16, "a group is one chunk");
