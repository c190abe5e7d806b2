//! Gives a restored inode its owner, attributes, mode and time.

use std::io;
use std::os::fd::BorrowedFd;

use rustix::fs::{self, AtFlags, Gid, Mode, Timespec, Timestamps, Uid};
use rustix::io::Errno;

use super::create::change_mode;
use crate::disk::xattrs::{ACCESS_ACL, DEFAULT_ACL, XattrTarget};
use crate::disk::{FileStatus, NameAt};
use crate::{Entry, Kind, Problem, ProblemKind, escape};

const SETUID: u32 = 0o4000;
const SETGID: u32 = 0o2000;

#[derive(Clone, Copy)]
pub(super) enum InodeHandle<'a> {
    Open(BorrowedFd<'a>),
    Unopened(NameAt<'a>),
}

/// Applies `entry`'s metadata to `inode`, and returns what could not be applied.
/// `may_have_stale_xattrs` says that the inode existed before, or may have inherited an ACL.
///
/// The order matters: a new owner clears capabilities and setuid, and attributes can be set only
/// while the mode allows writing.
#[must_use]
pub(super) fn apply(
    inode: InodeHandle<'_>,
    entry: &Entry,
    may_have_stale_xattrs: bool,
) -> Vec<Problem> {
    let mut problems = Vec::new();
    let is_root = || rustix::process::geteuid().is_root();
    let mut complain = |what: &str, error: Errno| {
        let reason = format!("restored without its {what}: {}", io::Error::from(error));
        problems.push(Problem::new(&entry.path, ProblemKind::Metadata, reason));
    };
    let mut mode = entry.mode;
    if let Err(error) = inode.set_owner(Some(entry.uid), entry.gid) {
        // Only root can give files away, so for others that is no failure.
        if is_root() {
            complain("owner", error);
        }
        let has_group = inode.set_owner(None, entry.gid).is_ok();
        let has_owner = inode.status().is_ok_and(|status| status.uid == entry.uid);
        // Drop setuid and setgid, or the program would run as whoever restored it.
        if !entry.is_directory() {
            mode &= !(if has_owner { 0 } else { SETUID } | if has_group { 0 } else { SETGID });
        }
    }
    if may_have_stale_xattrs || !entry.xattrs.is_empty() {
        let xattr_target = inode.xattr_target();
        if may_have_stale_xattrs {
            remove_stale_xattrs(&xattr_target, entry);
        }
        // Set them in reverse order, so that `user.` attributes come before the ACL. The ACL
        // changes the mode, which may then forbid setting them.
        for xattr in entry.xattrs.iter().rev() {
            let is_privileged = [&b"trusted."[..], b"security."].map(|p| xattr.name.starts_with(p));
            match xattr_target.set(xattr) {
                Err(Errno::PERM | Errno::ACCESS) if is_privileged.contains(&true) && !is_root() => {
                }
                Err(error) => complain(&format!("attribute {}", escape(&xattr.name)), error),
                Ok(()) => {}
            }
        }
    }
    // A directory on the way to a source, such as /home, may well be somebody else's.
    let is_excused = |error| entry.implied && error == Errno::PERM;
    if !matches!(entry.kind, Kind::Symlink(_))
        && let Err(error) = inode.set_mode(mode)
        && !is_excused(error)
    {
        complain("mode", error);
    }
    if let Err(error) = inode.set_time(entry)
        && !is_excused(error)
    {
        complain("time", error);
    }
    problems
}

/// Removes ACLs and user attributes that the entry lacks. Labels that the system gave stay.
fn remove_stale_xattrs(xattr_target: &XattrTarget<'_>, entry: &Entry) {
    for name in xattr_target.names().unwrap_or_default() {
        let is_ours = name.starts_with(b"user.") || name == ACCESS_ACL || name == DEFAULT_ACL;
        if is_ours && entry.xattrs.iter().all(|xattr| xattr.name != name) {
            let _ = xattr_target.remove(&name);
        }
    }
}

impl<'a> InodeHandle<'a> {
    fn xattr_target(self) -> XattrTarget<'a> {
        match self {
            Self::Open(fd) => XattrTarget::Open(fd),
            Self::Unopened(place) => XattrTarget::Path(place.short_path()),
        }
    }

    fn status(self) -> io::Result<FileStatus> {
        match self {
            Self::Open(fd) => FileStatus::of(fd),
            Self::Unopened(place) => FileStatus::at(place),
        }
    }

    fn set_owner(self, uid: Option<u32>, gid: u32) -> rustix::io::Result<()> {
        // To the kernel this number means "leave it", which would leave a setuid file to root.
        if uid == Some(u32::MAX) || gid == u32::MAX {
            return Err(Errno::INVAL);
        }
        let (uid, gid) = (uid.map(Uid::from_raw), Some(Gid::from_raw(gid)));
        match self {
            Self::Open(fd) => fs::fchown(fd, uid, gid),
            Self::Unopened(at) => fs::chownat(at.dir, at.name, uid, gid, AtFlags::SYMLINK_NOFOLLOW),
        }
    }

    fn set_mode(self, mode: u32) -> rustix::io::Result<()> {
        match self {
            Self::Open(fd) => fs::fchmod(fd, Mode::from_raw_mode(mode)),
            Self::Unopened(place) => change_mode(place, mode),
        }
    }

    fn set_time(self, entry: &Entry) -> rustix::io::Result<()> {
        let time = Timespec { tv_sec: entry.mtime.seconds, tv_nsec: entry.mtime.nanos.into() };
        let times = Timestamps { last_access: time, last_modification: time };
        match self {
            Self::Open(fd) => fs::futimens(fd, &times),
            Self::Unopened(at) => fs::utimensat(at.dir, at.name, &times, AtFlags::SYMLINK_NOFOLLOW),
        }
    }
}
