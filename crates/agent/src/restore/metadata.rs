//! Gives a restored inode its owner, attributes, mode and time, or says whether it has them.

use std::fmt::Display;
use std::io;
use std::os::fd::BorrowedFd;

use rustix::fs::{self, AtFlags, Gid, Mode, Timespec, Timestamps, Uid};
use rustix::io::Errno;
use rustix::process::{getegid, geteuid, getgroups};

use super::create::change_mode;
use super::{access, unfinished};
use crate::disk::xattrs::{ACCESS_ACL, DEFAULT_ACL, XattrTarget};
use crate::disk::{FileStatus, NameAt};
use crate::{Entry, Kind, Problem, ProblemKind, Xattr, escape};

pub(super) const CAPABILITIES: &[u8] = b"security.capability";
/// FAT keeps times in steps of two seconds. A time that is further off was out of range.
const COARSEST_TICK_SECONDS: u64 = 2;
const NOT_ROOT: &str = "only root can give this its owner, group and system attributes, so it has \
    fewer rights than it had; others may have too";

#[derive(Clone, Copy)]
pub(super) enum InodeHandle<'a> {
    Open(BorrowedFd<'a>),
    Unopened(NameAt<'a>),
}

/// Whether `inode` has all of `entry`'s metadata that this user could give it, flags aside.
pub(super) fn is_right(inode: InodeHandle<'_>, status: &FileStatus, entry: &Entry) -> bool {
    let has_owner = status.uid == entry.uid || (!is_root() && status.uid == geteuid().as_raw());
    let has_group = status.gid == entry.gid || !(is_root() || is_in_group(entry.gid));
    let entry = access::for_owner(entry, status.uid, status.gid);
    let has_xattrs = |present: Vec<Xattr>| {
        let is_excused = |xattr: &Xattr| is_privileged(xattr) && !is_root();
        entry.xattrs.iter().all(|it| present.binary_search(it).is_ok() || is_excused(it))
            && stale(&present, &entry).next().is_none()
    };
    (has_owner && has_group && status.mtime == entry.mtime)
        && (status.mode == entry.mode || is_symlink(&entry))
        && inode.xattr_target().read().is_ok_and(has_xattrs)
}

/// Applies `entry`'s metadata to `inode`, and returns what could not be applied.
/// `may_have_xattrs` says that the inode existed before, or may have inherited an ACL.
///
/// The order matters: a new owner clears capabilities and setuid, and attributes can be set only
/// while the mode allows writing. At no step may anyone have more rights than before or after.
#[must_use]
pub(super) fn apply(inode: InodeHandle<'_>, entry: &Entry, may_have_xattrs: bool) -> Vec<Problem> {
    let mut applier = Applier { inode, entry, problems: Vec::new() };
    if let Err(cause) = applier.apply(may_have_xattrs) {
        applier.complain("metadata", cause);
    }
    applier.problems
}

struct Applier<'a> {
    inode: InodeHandle<'a>,
    entry: &'a Entry,
    problems: Vec<Problem>,
}

impl Applier<'_> {
    fn apply(&mut self, may_have_xattrs: bool) -> io::Result<()> {
        let (inode, entry, mut status) = (self.inode, self.entry, self.inode.status()?);
        let read = || inode.xattr_target().read().unwrap_or_default();
        let mut present = if may_have_xattrs { read() } else { Vec::new() };
        let needs_owner = (status.uid, status.gid) != (entry.uid, entry.gid);
        if (needs_owner || present != entry.xattrs) && !is_symlink(entry) {
            let (old_acl, new_acl) = (acl(&present), acl(&entry.xattrs));
            let moves_rights = old_acl != new_acl || (needs_owner && old_acl.is_some());
            let shared = if moves_rights { 0o1000 } else { 0o1000 | entry.mode & 0o77 };
            let interim = status.mode & (0o700 | shared) | 0o200;
            if interim != status.mode && inode.set_mode(interim).is_ok() {
                present = read();
            }
        }
        if needs_owner {
            status = self.set_owner()?;
            present.retain(|xattr| xattr.name != CAPABILITIES);
        }
        let granted = access::for_owner(entry, status.uid, status.gid);
        if !is_root() && (granted.mode, &granted.xattrs) != (entry.mode, &entry.xattrs) {
            self.notice();
        }
        let mode = self.set_xattrs(&granted, &present);
        // The target itself may well be somebody else's.
        let excused =
            |error| if entry.implied && error == Errno::PERM { Ok(false) } else { Err(error) };
        let set_mode =
            if is_symlink(entry) { Ok(false) } else { inode.set_mode(mode).map(|()| true) };
        let set_time = inode.set_time(entry).map(|()| true).or_else(excused);
        // Some file systems accept what they cannot keep.
        let status = inode.status()?;
        match set_mode.or_else(excused) {
            _ if status.mode == mode => {}
            Err(error) => self.complain("mode", io::Error::from(error)),
            Ok(true) => {
                self.complain("mode", format!("it has {:o} instead of {mode:o}", status.mode))
            }
            Ok(false) => {}
        }
        match set_time {
            Err(error) => self.complain("time", io::Error::from(error)),
            Ok(true)
                if status.mtime.seconds.abs_diff(entry.mtime.seconds) > COARSEST_TICK_SECONDS =>
            {
                self.complain("time", "the target cannot hold it")
            }
            Ok(_) => {}
        }
        Ok(())
    }

    /// Sets as much as it can of the owner and the group, and returns the status after that.
    fn set_owner(&mut self) -> io::Result<FileStatus> {
        let Entry { uid, gid, .. } = *self.entry;
        let set = self.inode.set_owner(Some(uid), Some(gid));
        if set.is_err() {
            let _ = self.inode.set_owner(None, Some(gid));
            let _ = self.inode.set_owner(Some(uid), None);
        }
        let status = self.inode.status()?;
        // Only root can give files away, so for others that is no failure.
        if (status.uid, status.gid) != (uid, gid) && is_root() {
            self.complain("owner", io::Error::from(set.err().unwrap_or(Errno::NOTSUP)));
        }
        Ok(status)
    }

    /// Makes the attributes those of `entry`, and returns the mode that is safe with the result.
    fn set_xattrs(&mut self, entry: &Entry, present: &[Xattr]) -> u32 {
        let mut mode = entry.mode;
        if present == entry.xattrs {
            return mode;
        }
        let target = self.inode.xattr_target();
        for Xattr { name, .. } in stale(present, entry) {
            match target.remove(name) {
                Ok(()) | Err(Errno::NODATA) => {}
                Err(error) => {
                    mode &= if name == ACCESS_ACL { !0o70 } else { !0 };
                    let (name, error) = (escape(name), io::Error::from(error));
                    self.add(
                        ProblemKind::Metadata,
                        format!("it keeps the attribute {name}: {error}"),
                    );
                }
            }
        }
        // Set them in reverse order, so that `user.` attributes come before the ACL. The ACL
        // changes the mode, which may then forbid setting them.
        for xattr in entry.xattrs.iter().rev().filter(|it| present.binary_search(it).is_err()) {
            match target.set(xattr) {
                Ok(()) => continue,
                Err(Errno::PERM | Errno::ACCESS) if is_privileged(xattr) && !is_root() => {
                    self.notice()
                }
                Err(error) => self.complain(
                    &format!("attribute {}", escape(&xattr.name)),
                    io::Error::from(error),
                ),
            }
            if xattr.name == ACCESS_ACL {
                mode = access::without_acl(mode, &xattr.value)
                    & if acl(present).is_some() { !0o70 } else { !0 };
            } else if xattr.name.starts_with(b"system.") && xattr.name.ends_with(b"acl") {
                // Another kind of ACL, such as that of NFS 4, may have denied anything.
                mode &= !0o77;
            }
        }
        mode
    }

    fn complain(&mut self, what: &str, cause: impl Display) {
        self.add(ProblemKind::Metadata, format!("restored without its {what}: {cause}"));
    }

    /// Nobody asked for a directory that only leads to a source, so that gets no notice.
    fn notice(&mut self) {
        if !self.entry.implied {
            self.add(ProblemKind::Notice, NOT_ROOT);
        }
    }

    fn add(&mut self, kind: ProblemKind, reason: impl Display) {
        self.problems.push(Problem::new(&self.entry.path, kind, reason));
    }
}

/// The ACLs, capabilities and user attributes that the entry lacks. Labels that the system gave stay.
fn stale<'a>(present: &'a [Xattr], entry: &'a Entry) -> impl Iterator<Item = &'a Xattr> {
    present.iter().filter(|Xattr { name, .. }| {
        (name.starts_with(b"user.") || [ACCESS_ACL, DEFAULT_ACL, CAPABILITIES].contains(&&name[..]))
            && name != unfinished::MARK
            && entry.xattrs.binary_search_by(|xattr| xattr.name.cmp(name)).is_err()
    })
}

pub(super) fn acl(xattrs: &[Xattr]) -> Option<&Xattr> {
    xattrs.iter().find(|xattr| xattr.name == ACCESS_ACL)
}

fn is_privileged(xattr: &Xattr) -> bool {
    xattr.name.starts_with(b"trusted.") || xattr.name.starts_with(b"security.")
}

fn is_symlink(entry: &Entry) -> bool {
    matches!(entry.kind, Kind::Symlink(_))
}

pub(super) fn is_root() -> bool {
    geteuid().is_root()
}

fn is_in_group(gid: u32) -> bool {
    getgroups().unwrap_or_default().into_iter().chain([getegid()]).any(|it| it.as_raw() == gid)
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

    fn set_owner(self, uid: Option<u32>, gid: Option<u32>) -> rustix::io::Result<()> {
        // To the kernel this number means "leave it", which would leave a setuid file to root.
        if uid == Some(u32::MAX) || gid == Some(u32::MAX) {
            return Err(Errno::INVAL);
        }
        let (uid, gid) = (uid.map(Uid::from_raw), gid.map(Gid::from_raw));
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
