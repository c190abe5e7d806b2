//! Reads recipes: from an offset in a snapshot to the chunk that lies there.

pub(crate) mod checker;
pub(crate) mod cursor;
pub(crate) mod hash_tree;
pub(crate) mod nodes;
pub(crate) mod reconstruct;
pub(crate) mod seek;
