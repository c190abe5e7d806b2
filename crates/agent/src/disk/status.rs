//! What `statx` says about a file.

use std::io;
use std::os::fd::AsFd;

use rustix::fs::{AtFlags, FileType, StatxAttributes, StatxFlags, StatxTimestamp};

use super::NameAt;
use crate::entry::NANOS_PER_SECOND;
use crate::{Device, Entry, Kind, Timestamp, TreePath};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Inode {
    pub file_system: (u32, u32),
    pub number: u64,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct FileStatus {
    pub inode: Inode,
    pub file_type: FileType,
    pub mode: u32,
    pub uid: u32,
    pub gid: u32,
    pub names: u32,
    pub size: u64,
    /// Fewer blocks are allocated than the size needs.
    pub may_have_holes: bool,
    /// Something is mounted here. Kernels before Linux 5.8 never say so.
    pub is_mount_point: bool,
    pub mtime: Timestamp,
    pub ctime: Timestamp,
    pub device: Device,
}

impl FileStatus {
    /// The status of `place`. This neither follows a link nor triggers an automount.
    pub(crate) fn at(place: NameAt<'_>) -> io::Result<Self> {
        Self::query(place, AtFlags::SYMLINK_NOFOLLOW | AtFlags::NO_AUTOMOUNT)
    }

    pub(crate) fn following(path: &std::path::Path) -> io::Result<Self> {
        let name = path.as_os_str().as_encoded_bytes();
        Self::query(NameAt { dir: rustix::fs::CWD, name }, AtFlags::empty())
    }

    pub(crate) fn of(file: impl AsFd) -> io::Result<Self> {
        Self::query(NameAt { dir: file.as_fd(), name: b"" }, AtFlags::EMPTY_PATH)
    }

    fn query(place: NameAt<'_>, flags: AtFlags) -> io::Result<Self> {
        let found = rustix::fs::statx(place.dir, place.name, flags, StatxFlags::BASIC_STATS)?;
        let time = |time: StatxTimestamp| Timestamp {
            seconds: time.tv_sec,
            nanos: time.tv_nsec.min(NANOS_PER_SECOND - 1),
        };
        let file_system = (found.stx_dev_major, found.stx_dev_minor);
        Ok(Self {
            inode: Inode { file_system, number: found.stx_ino },
            file_type: FileType::from_raw_mode(found.stx_mode.into()),
            mode: u32::from(found.stx_mode) & 0o7777,
            uid: found.stx_uid,
            gid: found.stx_gid,
            names: found.stx_nlink,
            size: found.stx_size,
            may_have_holes: found.stx_blocks.saturating_mul(512) < found.stx_size,
            is_mount_point: found.stx_attributes.contains(StatxAttributes::MOUNT_ROOT),
            mtime: time(found.stx_mtime),
            ctime: time(found.stx_ctime),
            device: Device { major: found.stx_rdev_major, minor: found.stx_rdev_minor },
        })
    }

    /// An entry with this owner, mode and time, and no content yet.
    pub(crate) fn entry(&self, path: TreePath, kind: Kind) -> Entry {
        Entry {
            uid: self.uid,
            gid: self.gid,
            mtime: self.mtime,
            ..Entry::new(path, kind, self.mode)
        }
    }

    /// Whether two readings of the status show the same file, unchanged.
    pub(crate) fn is_same_version(&self, other: &Self) -> bool {
        (self.inode, self.size, self.mtime, self.ctime)
            == (other.inode, other.size, other.mtime, other.ctime)
    }
}

/// The inode that `path` leads to, if any.
pub(crate) fn inode_of(path: &std::path::Path) -> Option<Inode> {
    FileStatus::following(path).ok().map(|status| status.inode)
}
