//! Knows the directories that a backup leaves out for what they are, and not for their names.

use std::path::PathBuf;

use super::walk_options::WalkOptions;
use crate::disk::{Inode, inode_of};

/// These mounts are tmpfs like `/tmp`, so their type does not give them away, but they hold only
/// the running system's state.
const SYSTEM_MOUNTS: [&str; 2] = ["/dev", "/run"];

pub(super) struct SpecialDirectories {
    pub stores: Vec<Inode>,
    pub caches: Vec<Inode>,
    pub system_mounts: Vec<Inode>,
}

impl SpecialDirectories {
    pub(super) fn new(options: &WalkOptions) -> Self {
        let inodes = |paths: &[PathBuf]| paths.iter().filter_map(|path| inode_of(path)).collect();
        Self {
            stores: inodes(&options.stores),
            caches: inodes(&options.caches),
            system_mounts: inodes(&SYSTEM_MOUNTS.map(PathBuf::from)),
        }
    }

    pub(super) fn is_store_or_cache(&self, inode: Inode) -> bool {
        self.stores.contains(&inode) || self.caches.contains(&inode)
    }
}
