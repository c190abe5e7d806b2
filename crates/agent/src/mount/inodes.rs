//! How inodes are numbered. A number never comes to mean something else while the mount lasts, so
//! the kernel may keep whatever it has learnt about one.

/// The directory that is mounted.
pub(super) const TOP: u64 = 1;
/// Directories whose entries are lost count up from here.
pub(super) const FIRST_PLACEHOLDER: u64 = 2;
/// The directories that group snapshots by name or by tag count up from here.
pub(super) const FIRST_GROUP: u64 = 1 << 38;
/// Each snapshot has two symbolic links from here on: one for the top, and one for the groups.
pub(super) const FIRST_LINK: u64 = 1 << 39;
/// An inode in a snapshot has the snapshot's index plus one above these bits. They hold 0 for the
/// snapshot's root, and otherwise the entry's position plus one.
pub(super) const ENTRY_BITS: u32 = 40;
/// No more snapshots than this have room above [`ENTRY_BITS`].
pub(super) const MAX_SNAPSHOTS: usize = (1 << (u64::BITS - ENTRY_BITS)) - 2;

/// The root of the snapshot with this index.
pub(super) fn root_inode(index: usize) -> u64 {
    (index as u64 + 1) << ENTRY_BITS
}
