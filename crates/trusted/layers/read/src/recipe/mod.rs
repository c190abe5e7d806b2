//! Reads recipes: from an offset in a snapshot to the chunk that lies there.

pub(crate) mod audit;
pub(crate) mod cursor;
pub(crate) mod forensics;
pub(crate) mod hash_tree;
pub(crate) mod nodes;
pub(crate) mod seek;
