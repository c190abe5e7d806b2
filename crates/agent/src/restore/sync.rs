//! Puts what a restore wrote on disk.
//!
//! Syncing each of many small files would take far longer than writing them. So a file system is
//! synced as a whole when the restore leaves it, except where that would not reach the disk.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;

use rustix::io::Errno;

use crate::disk::{FileStatus, FileSystem};

/// How one directory of the target, and the files in it, get synced.
#[derive(Clone, Copy)]
pub(super) struct SyncMode {
    file_system: (u32, u32),
    /// Whether the restore entered the file system at this directory. On leaving it, all has been
    /// written to that file system.
    is_top: bool,
    pub is_one_by_one: bool,
}

impl SyncMode {
    pub(super) fn new(dir: BorrowedFd<'_>, status: &FileStatus, parent: Option<Self>) -> Self {
        let file_system = status.inode.file_system;
        match parent.filter(|parent| parent.file_system == file_system) {
            Some(parent) => Self { is_top: false, ..parent },
            None => {
                let is_one_by_one = FileSystem::of(dir) == FileSystem::External;
                Self { file_system, is_top: true, is_one_by_one }
            }
        }
    }

    /// Call this when a file in the directory has been written.
    pub(super) fn file_done(self, file: BorrowedFd<'_>) -> io::Result<()> {
        if self.is_one_by_one { one(file) } else { Ok(()) }
    }

    /// Whether [`Self::directory_done`] has anything to do.
    pub(super) fn is_due(self) -> bool {
        self.is_top || self.is_one_by_one
    }

    /// Call this when all in the directory has been written.
    pub(super) fn directory_done(self, dir: BorrowedFd<'_>) -> io::Result<()> {
        self.file_done(dir)?;
        if self.is_top {
            rustix::fs::syncfs(dir)?;
        }
        Ok(())
    }

    /// Syncs the directories above `target`, which the restore may have made.
    pub(super) fn parents_done(self, target: &Path) -> io::Result<()> {
        let parents = target.ancestors().skip(1).filter(|_| self.is_one_by_one);
        // One that cannot be opened was not made by this restore.
        let mut opened = parents.filter_map(|it| File::open(it.join(".")).ok());
        opened.try_for_each(|dir| one(dir.as_fd()))
    }
}

/// Syncs one file or directory, unless its file system has no such operation for it.
pub(super) fn one(inode: BorrowedFd<'_>) -> io::Result<()> {
    match rustix::fs::fsync(inode) {
        Err(Errno::INVAL) => Ok(()),
        synced => Ok(synced?),
    }
}
