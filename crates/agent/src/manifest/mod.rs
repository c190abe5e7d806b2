//! The list of a snapshot's entries: a B-tree over their paths, written children first.
//!
//! Nodes end where names say so, and hold only relative positions. So a change to a few files
//! changes a few nodes, and the rest deduplicate. `docs/trees.md` gives the layout.

mod index;
mod leaf;
#[cfg(test)]
mod tests;
mod wire;
mod writer;

pub(crate) use index::{FOOTER_BYTES, Node, NodeRef};
pub(crate) use writer::ManifestWriter;

/// A reader refuses a longer node.
const MAX_NODE_BYTES: u64 = 16 << 20;
/// The most entries or children in a node.
const MAX_NODE_ITEMS: usize = 1024;
/// A reader refuses a node whose paths add up to more once their shared prefixes are put back.
const MAX_NODE_PATH_BYTES: usize = 4 << 20;

/// The most holes recorded for one file.
pub(crate) const MAX_HOLES: usize = 1 << 17;
/// The most bytes of extended attributes recorded for one file.
pub(crate) const MAX_XATTR_BYTES: usize = 4 << 20;
