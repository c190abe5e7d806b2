//! A directory of the target, from when the restorer enters it until it has its metadata.

use std::collections::HashSet;
use std::fs::DirBuilder;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;

use rustix::fs::{self, AtFlags, Mode, OFlags};
use rustix::io::Errno;

use super::flags::{self, LOCKS};
use super::listing::Listing;
use super::metadata::{self, InodeHandle};
use super::plan::{Plan, Work};
use super::sync::SyncMode;
use super::{create, unfinished};
use crate::disk::xattrs::{DEFAULT_ACL, XattrTarget};
use crate::disk::{FileStatus, NameAt, open_directory};
use crate::{Entry, Problem, ProblemKind, TreePath};

/// What a new inode may inherit from its directory, and must then get rid of.
#[derive(Clone, Copy, Default)]
pub(super) struct Heritage {
    pub has_acl: bool,
    pub has_flags: bool,
}

pub(super) struct Directory {
    pub path: TreePath,
    /// Where it is in the target, which differs from `path` under a substitute name.
    pub location: TreePath,
    pub sync_mode: SyncMode,
    /// It is known once the directory has been prepared for changes.
    heritage: Option<Heritage>,
    /// The folded forms of the names that have come so far.
    pub folded_names: HashSet<u64>,
    /// The metadata that it is to have, or `None` if it keeps its own.
    entry: Option<Entry>,
    /// The mode that it had before the restore.
    old_mode: u32,
    /// Whether it needs anything on leaving. One that nothing has changed is not touched at all.
    is_due: bool,
}

/// Opens the target, which may be reached through links.
pub(super) fn open_target(target: &Path) -> rustix::io::Result<OwnedFd> {
    fs::open(target, OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())
}

/// If the target's mode keeps its owner out, gives the owner all rights and returns that mode.
pub(super) fn unclose_target(target: &Path) -> Option<u32> {
    open_target(&target.join(".")).err().filter(|&error| error == Errno::ACCESS)?;
    let mode = FileStatus::following(target).ok()?.mode;
    fs::chmod(target, Mode::from_raw_mode(mode | 0o700)).ok().map(|()| mode)
}

/// Makes the target if it is missing. It is private if it is to get the metadata of `plan` later.
pub(super) fn make_target(target: &Path, plan: &mut Plan) -> io::Result<OwnedFd> {
    if plan.old.is_none() {
        let target = target.components().as_path();
        target.parent().map_or(Ok(()), std::fs::create_dir_all)?;
        let mode = if matches!(plan.work, Work::Make) { unfinished::DIRECTORY_MODE } else { 0o777 };
        match DirBuilder::new().mode(mode).create(target) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => plan.work = Work::Keep,
            made => made?,
        }
    }
    Ok(open_target(target)?)
}

/// Makes the directory of `plan` in `parent`. `has_twin` says that an earlier entry there has a
/// similar name.
pub(super) fn make(parent: BorrowedFd<'_>, plan: &mut Plan, has_twin: bool) -> io::Result<()> {
    let make =
        |name: &[u8]| fs::mkdirat(parent, name, Mode::from_raw_mode(unfinished::DIRECTORY_MODE));
    if plan.old.is_some() {
        fs::unlinkat(parent, plan.name(), AtFlags::empty())?;
        return Ok(make(plan.name())?);
    }
    let is_listed = |name| {
        let again = open_directory(NameAt { dir: parent, name: b"." })?;
        io::Result::Ok(Listing::read(again.as_fd())?.names.contains(name))
    };
    match make(plan.name()) {
        Ok(()) => Ok(()),
        // Another program has made it since the survey, such as a restore of another part.
        Err(Errno::EXIST) if !has_twin && is_listed(plan.name())? => {
            plan.work = Work::Keep;
            Ok(())
        }
        Err(_) => create::with_substitute(plan, make),
    }
}

impl Directory {
    /// `dir` is the directory of `plan`, and `status` is its present one.
    pub(super) fn new(
        dir: BorrowedFd<'_>,
        status: &FileStatus,
        plan: &Plan,
        parent: Option<&Self>,
    ) -> Self {
        let old_mode = plan.old.map_or(status.mode, |old| old.mode);
        Self {
            path: plan.entry.path.clone(),
            location: parent.map(|parent| parent.location.join(plan.name())).unwrap_or_default(),
            sync_mode: SyncMode::new(dir, status, parent.map(|parent| parent.sync_mode)),
            heritage: None,
            folded_names: HashSet::new(),
            entry: (!matches!(plan.work, Work::Keep)).then(|| plan.entry.clone()),
            old_mode,
            // The survey changes the mode of a directory that it cannot search.
            is_due: matches!(plan.work, Work::Make | Work::Mend) || status.mode != old_mode,
        }
    }

    /// Gives an existing directory its owner and rights before anything is put in it, since those
    /// that it has may be wider. If it is locked against that, it keeps its metadata.
    pub(super) fn narrow(&mut self, dir: BorrowedFd<'_>, status: &FileStatus) -> io::Result<()> {
        let Some(entry) = self.entry.take() else { return Ok(()) };
        flags::unlock(dir, entry.flags)?;
        if !unfinished::is_unfinished_directory(status) {
            // What fails here fails again on leaving, and is reported then.
            let early = Entry { mode: entry.mode | 0o700, ..entry.clone() };
            drop(metadata::apply(InodeHandle::Open(dir), &early, true));
        }
        self.entry = Some(entry);
        Ok(())
    }

    /// Call this before adding or removing a name.
    pub(super) fn prepare(&mut self, dir: BorrowedFd<'_>) -> io::Result<Heritage> {
        if let Some(heritage) = self.heritage {
            return Ok(heritage);
        }
        let flags = flags::unlock(dir, self.entry.as_ref().map_or(0, |entry| entry.flags))
            .map_err(|cause| {
                io::Error::other(format!("its directory cannot be changed: {cause}"))
            })?;
        self.is_due |=
            create::make_writable(dir, FileStatus::of(dir)?.mode) || self.entry.is_some();
        let names = XattrTarget::Open(dir).names().unwrap_or_default();
        let has_acl = names.iter().any(|name| name == DEFAULT_ACL);
        Ok(*self.heritage.insert(Heritage { has_acl, has_flags: flags & !LOCKS != 0 }))
    }

    /// Roughly the memory that it takes.
    pub(super) fn memory_bytes(&self) -> usize {
        2 * self.path.as_bytes().len() + self.entry.as_ref().map_or(0, Entry::memory_bytes)
    }

    /// Whether its final mode would keep a later hard link from reaching into it.
    pub(super) fn ends_up_closed(&self) -> bool {
        self.is_due
            && self.entry.as_ref().map_or(self.old_mode, |entry| entry.mode) & 0o500 != 0o500
    }

    /// A directory gets its metadata last, since its children change its time and need its mode.
    pub(super) fn finish(&self, dir: Result<BorrowedFd<'_>, &io::Error>) -> Vec<Problem> {
        let problem =
            |cause: &io::Error| vec![Problem::new(&self.path, ProblemKind::Metadata, cause)];
        match (dir, &self.entry) {
            _ if !self.is_due => Vec::new(),
            (Err(cause), _) => problem(cause),
            (Ok(dir), Some(entry)) => {
                if let Err(cause) = flags::unlock(dir, entry.flags) {
                    return problem(&cause);
                }
                let mut problems = metadata::apply(InodeHandle::Open(dir), entry, true);
                problems.extend(flags::apply(dir, entry));
                problems
            }
            (Ok(dir), None) => match fs::fchmod(dir, Mode::from_raw_mode(self.old_mode)) {
                Err(error) if FileStatus::of(dir).is_ok_and(|it| it.mode != self.old_mode) => {
                    problem(&error.into())
                }
                _ => Vec::new(),
            },
        }
    }
}
