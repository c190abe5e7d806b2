//! How a restore recognises what an interrupted one has left unfinished, even where it has been
//! told not to overwrite anything.

use std::os::fd::BorrowedFd;

use rustix::fs::FileType;

use crate::disk::FileStatus;
use crate::disk::xattrs::XattrTarget;
use crate::{Timestamp, Xattr};

/// A directory is made with this mode, and has it until all in it is restored. It is private, and
/// the sticky bit has no use there, so hardly any other directory has it.
pub(super) const DIRECTORY_MODE: u32 = 0o1700;

/// A file gets its name once it is written, but reaches the disk later. After a power loss it may
/// have its name and time, and lack its content. So from the first write until the last sync, the
/// target has this attribute, which says when the writing began.
pub(super) const MARK: &[u8] = b"user.sealstore.restoring";

pub(super) fn is_unfinished_directory(status: &FileStatus) -> bool {
    // The setgid bit is inherited.
    status.file_type == FileType::Directory && status.mode & !0o2000 == DIRECTORY_MODE
}

/// When a restore into `target` began that has not finished.
pub(super) fn since(target: BorrowedFd<'_>) -> Option<Timestamp> {
    let mut value = [0; 40];
    let len = rustix::fs::fgetxattr(target, MARK, &mut value[..]).ok()?;
    Timestamp::from_nanos(str::from_utf8(&value[..len]).ok()?.parse().ok()?)
}

/// Marks `target`, unless it is marked or cannot be. The file system's journal keeps this ahead of
/// all later changes.
pub(super) fn mark(target: BorrowedFd<'_>) {
    let set = |value| XattrTarget::Open(target).set(&Xattr { name: MARK.to_vec(), value });
    // The first write makes the file system tell its own time, which may be another machine's.
    if since(target).is_none()
        && set(Vec::new()).is_ok()
        && let Ok(status) = FileStatus::of(target)
    {
        let _ = set(status.ctime.as_nanos().to_string().into_bytes());
    }
}

pub(super) fn unmark(target: BorrowedFd<'_>) {
    let _ = XattrTarget::Open(target).remove(MARK);
}
