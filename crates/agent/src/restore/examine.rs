//! Compares one entry with what the target has in its place, and decides what that needs.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use rustix::fs::{Advice, FileType};

use super::access::{SETGID, SETUID};
use super::metadata::{self, CAPABILITIES, InodeHandle};
use super::plan::{Likeness, Plan, Work};
use super::{Job, Purpose, create, flags, unfinished};
use crate::disk::xattrs::XattrTarget;
use crate::disk::{FileStatus, NameAt};
use crate::{Entry, Kind, Overwrite, Timestamp};

/// It leaves all as it was, and any thread can use it.
#[derive(Clone)]
pub(super) struct Examiner {
    pub job: Arc<Job>,
    pub purpose: Purpose,
    /// When a restore into the target began that has not finished.
    pub unfinished_since: Option<Timestamp>,
}

impl Examiner {
    /// The rule for `old`. What an interrupted restore has made is not the user's, and is not trusted.
    fn overwrite(&self, entry: &Entry, old: &FileStatus) -> Overwrite {
        let is_suspect = match old.file_type {
            FileType::RegularFile => {
                self.unfinished_since.is_some_and(|it| old.ctime >= it) && old.mtime == entry.mtime
            }
            _ => unfinished::is_unfinished_directory(old) && entry.is_directory(),
        };
        match is_suspect || self.purpose == Purpose::Verify {
            true => Overwrite::Always,
            false => self.job.options.overwrite,
        }
    }

    pub(super) fn may_change(&self, entry: &Entry, old: &FileStatus) -> bool {
        match self.overwrite(entry, old) {
            Overwrite::Always | Overwrite::IfChanged => true,
            Overwrite::IfNewer => entry.mtime > old.mtime,
            Overwrite::Never => false,
        }
    }

    /// Completes the plan for anything but a directory, whose name is listed in `dir`.
    pub(super) fn examine(&self, dir: BorrowedFd<'_>, plan: &mut Plan) {
        let place = NameAt { dir, name: plan.name() };
        let old = match FileStatus::at(place) {
            Ok(old) => old,
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => return,
            Err(cause) => return plan.work = Work::Skip(cause),
        };
        let (entry, may_change) = (&plan.entry, self.may_change(&plan.entry, &old));
        // A later name can be linked to a kept file, if that has the right content.
        let is_worth_a_look = plan.first.is_none() && (may_change || entry.link.is_some());
        let (likeness, work) = match entry.kind {
            _ if !is_worth_a_look => None,
            Kind::File => self.file(place, entry, &old),
            _ => special(place, entry, &old),
        }
        .unwrap_or((Likeness::None, Work::Make));
        (plan.old, plan.likeness) = (Some(old), likeness);
        plan.work = if may_change { work } else { Work::Keep };
    }

    /// Returns `None` unless the content is right. A file that cannot be read counts as wrong.
    fn file(&self, place: NameAt<'_>, entry: &Entry, old: &FileStatus) -> Option<(Likeness, Work)> {
        if (old.file_type, old.size) != (FileType::RegularFile, entry.size) {
            return None;
        }
        let file = match create::open_to_read(place) {
            Err(_) if self.purpose == Purpose::Verify && (old.mode | entry.mode) & 0o400 == 0 => {
                create::open_unreadable(place, old.mode).ok()?
            }
            opened => opened.ok()?,
        };
        let work = match is_right(file.as_fd(), old, entry) {
            true => Work::Nothing,
            false if can_be_mended(&file, old, entry) => Work::Mend,
            false => Work::Copy,
        };
        let is_trusted =
            self.overwrite(entry, old) == Overwrite::IfChanged && old.mtime == entry.mtime;
        if is_trusted && !matches!(work, Work::Copy) {
            return Some((Likeness::Trusted, work));
        }
        if self.purpose == Purpose::Verify {
            forget_cached(&file);
        }
        let has_content = self.job.check.has_content_while(&file, entry, || self.job.is_wanted());
        has_content.ok()??.then_some((Likeness::Proven, work))
    }

    /// What the directory `dir` needs. Only one that `is_asked_for` loses its own metadata.
    pub(super) fn directory(
        &self,
        dir: BorrowedFd<'_>,
        old: &FileStatus,
        entry: &Entry,
        is_asked_for: bool,
    ) -> Work {
        if unfinished::is_unfinished_directory(old) && old.mode != entry.mode {
            Work::Mend
        } else if !is_asked_for || !self.may_change(entry, old) {
            Work::Keep
        } else if is_right(dir, old, entry) {
            Work::Nothing
        } else {
            Work::Mend
        }
    }

    /// Like [`Self::directory`], for the target itself and the snapshot's root.
    ///
    /// A target that is in use, such as `/tmp`, keeps its own metadata. If it has the root's mode
    /// and owner, it is assumed to come from an earlier restore, and gets the root's time.
    pub(super) fn target(
        &self,
        (dir, old): (BorrowedFd<'_>, &FileStatus),
        entry: &mut Entry,
        is_asked_for: bool,
        is_empty: bool,
    ) -> Work {
        let is_shared = old.mode & 0o1000 != 0;
        if is_asked_for && is_empty && !is_shared && self.job.filter.base.is_root() {
            return if is_right(dir, old, entry) { Work::Nothing } else { Work::Mend };
        }
        let is_alike = old.mode == entry.mode && (old.uid == entry.uid || !metadata::is_root());
        let own_xattrs = XattrTarget::Open(dir).read().ok().filter(|_| is_alike);
        let is_asked_for = is_asked_for && own_xattrs.is_some();
        if let Some(mut xattrs) = own_xattrs {
            xattrs.retain(|xattr| xattr.name != unfinished::MARK);
            // A lock that the root has too may be taken off while the restore writes.
            let flags =
                flags::present(dir) & (!flags::LOCKS | entry.flags) | entry.flags & flags::LOCKS;
            (entry.uid, entry.gid, entry.xattrs, entry.flags) = (old.uid, old.gid, xattrs, flags);
        }
        self.directory(dir, old, entry, is_asked_for)
    }
}

/// Makes the next read of `file` come from the disk, if it has been synced.
pub(super) fn forget_cached(file: &File) {
    let _ = rustix::fs::fadvise(file, 0, None, Advice::DontNeed);
}

fn is_right(inode: BorrowedFd<'_>, status: &FileStatus, entry: &Entry) -> bool {
    metadata::is_right(InodeHandle::Open(inode), status, entry) && flags::are_right(inode, entry)
}

/// Whether `file` itself can be given the metadata of `entry`. Its other names would get that too.
/// Whoever could write to it may still have it open, so it must not change its owner, lose a writer
/// or become a privileged program.
fn can_be_mended(file: &File, old: &FileStatus, entry: &Entry) -> bool {
    let is_privileged = entry.mode & (SETUID | SETGID) != 0
        || entry.xattrs.iter().any(|xattr| xattr.name == CAPABILITIES);
    let owner = if metadata::is_root() { entry.uid } else { rustix::process::geteuid().as_raw() };
    (old.names, old.uid) == (1, owner)
        && !is_privileged
        && keeps_writers(file, old, entry)
        && !flags::need_new_file(file.as_fd(), entry)
}

/// Whether all who may write to `file` surely still may once it has the rights of `entry`.
fn keeps_writers(file: &File, old: &FileStatus, entry: &Entry) -> bool {
    let has_same_acl = || {
        let present = XattrTarget::Open(file.as_fd()).read();
        present.is_ok_and(|present| metadata::acl(&present) == metadata::acl(&entry.xattrs))
    };
    let is_shared = old.mode & 0o022 != 0;
    old.mode & 0o222 & !entry.mode == 0 && (!is_shared || (old.gid == entry.gid && has_same_acl()))
}

/// Like [`Examiner::file`], for a link, a FIFO or a device. Making one anew is as cheap as mending it.
fn special(place: NameAt<'_>, entry: &Entry, old: &FileStatus) -> Option<(Likeness, Work)> {
    let kind = match old.file_type {
        FileType::Symlink => {
            Kind::Symlink(rustix::fs::readlinkat(place.dir, place.name, []).ok()?.into_bytes())
        }
        FileType::Fifo => Kind::Fifo,
        FileType::CharacterDevice => Kind::CharDevice(old.device),
        FileType::BlockDevice => Kind::BlockDevice(old.device),
        _ => return None,
    };
    let is_right = || metadata::is_right(InodeHandle::Unopened(place), old, entry);
    (kind == entry.kind)
        .then(|| (Likeness::Proven, if is_right() { Work::Nothing } else { Work::Make }))
}
