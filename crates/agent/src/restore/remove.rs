//! Deletes what the snapshot lacks, and the temporary files of interrupted restores.

use std::collections::{BTreeSet, HashSet};
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use rustix::fs::{self, AtFlags, FileType, Mode};
use rustix::io::Errno;

use super::listing::Listing;
use super::tally::Tally;
use super::{Job, create, salvage};
use crate::disk::{DirStack, FileStatus, Inode, NameAt};
use crate::{Action, ProblemKind, TreePath};

pub(super) const PROTECTED: &str =
    "nothing is deleted here, since it holds a store or sealstore's own files";
pub(super) const MOUNTED: &str = "nothing is deleted here, since it is a mount point";

/// The inodes that must not be deleted: those at the protected paths, and the links on the way.
pub(super) fn protected(job: &Job) -> HashSet<Inode> {
    let paths = job.options.protected.iter();
    let links = paths.clone().flat_map(|path| path.ancestors()).filter_map(|path| {
        let place = NameAt { dir: fs::CWD, name: path.as_os_str().as_encoded_bytes() };
        FileStatus::at(place).ok().filter(|status| status.file_type == FileType::Symlink)
    });
    let ends = paths.filter_map(|path| FileStatus::following(path).ok());
    links.chain(ends).map(|status| status.inode).collect()
}

/// Whether a directory with these names is a store. One that a daemon serves has no protected path.
pub(super) fn is_store(listing: &Listing) -> bool {
    listing.names.contains(&b"sealstore.format"[..])
}

/// Whether `status` is of another mount or subvolume than the directory `parent`.
pub(super) fn is_mounted(status: &FileStatus, parent: Inode) -> bool {
    status.is_mount_point
        || (status.file_type == FileType::Directory
            && status.inode.file_system != parent.file_system)
}

/// Removes a temporary file, unless a restore that still runs is writing it.
pub(super) fn leftover(place: NameAt<'_>) -> io::Result<()> {
    if create::open_regular(place).is_ok_and(|(file, _)| !create::try_lock(&file)) {
        return Ok(());
    }
    match fs::unlinkat(place.dir, place.name, AtFlags::empty()) {
        Err(Errno::NOENT | Errno::ISDIR) => Ok(()),
        removed => Ok(removed?),
    }
}

/// In a dry run it only reports.
pub(super) struct Remover {
    job: Arc<Job>,
    protected: HashSet<Inode>,
}

/// A directory that is being emptied.
struct Level {
    path: TreePath,
    status: FileStatus,
    names: BTreeSet<Vec<u8>>,
    /// Something in it stays, so it stays too.
    stays: bool,
}

impl Remover {
    pub(super) fn new(job: Arc<Job>) -> Self {
        Self { protected: protected(&job), job }
    }

    /// Whether `path`, which is `name` in its directory, is asked for and surely not in the source.
    fn may_delete(&self, path: &TreePath, is_directory: bool, tally: &Tally) -> bool {
        let (Job { filter, unsaved, snapshot, .. }, gaps) = (&*self.job, &tally.gaps);
        let in_snapshot = filter.base.join_path(path);
        let last_gap = gaps[..gaps.partition_point(|gap| *gap.first() <= in_snapshot)].last();
        let is_salvaged = || path.name().ends_with(salvage::suffix(*snapshot).as_bytes());
        let is_spared = unsaved.may_hide(&in_snapshot)
            || last_gap.is_some_and(|gap| gap.covers(&in_snapshot))
            || (tally.met_damage && is_salvaged());
        filter.takes_in_target(path, is_directory) && !is_spared
    }

    /// Deletes what may be deleted of `names` in `dir` and of all under them. `dir` is at `path`.
    /// `prepare` is called before each change to `dir` itself. Says whether all is gone.
    pub(super) fn remove(
        &self,
        (dir, path): (BorrowedFd<'_>, &TreePath),
        names: Vec<Vec<u8>>,
        mut prepare: impl FnMut() -> io::Result<()>,
        tally: &mut Tally,
    ) -> io::Result<bool> {
        let (mut dirs, status) = (DirStack::default(), FileStatus::of(dir)?);
        dirs.push(dir.try_clone_to_owned()?, None, status.inode);
        let mut levels = vec![Level {
            path: path.clone(),
            status,
            names: names.into_iter().collect(),
            stays: false,
        }];
        while self.job.is_wanted()
            && let Some(level) = levels.last_mut()
        {
            let (path, outcome) = match level.names.pop_first() {
                Some(name) => {
                    let (path, parent) = (level.path.join(&name), level.status.inode);
                    match self.visit(&mut dirs, &path, parent, tally) {
                        Ok(Visit::Enter(level)) => {
                            levels.push(level);
                            continue;
                        }
                        Ok(Visit::Spare) => (path, Ok(None)),
                        Ok(Visit::Unlink) => (path, Ok(Some(AtFlags::empty()))),
                        Err(cause) => (path, Err(cause)),
                    }
                }
                None => {
                    let Some(level) = levels.pop() else { break };
                    if levels.is_empty() {
                        return Ok(!level.stays);
                    }
                    if level.stays && FileStatus::of(dirs.top()?)?.mode != level.status.mode {
                        let _ = fs::fchmod(dirs.top()?, Mode::from_raw_mode(level.status.mode));
                    }
                    dirs.pop();
                    (level.path, Ok((!level.stays).then_some(AtFlags::REMOVEDIR)))
                }
            };
            let is_gone = outcome.and_then(|how| {
                if let Some(flags) = how.filter(|_| !self.job.options.dry_run) {
                    if levels.len() == 1 {
                        prepare()?;
                    }
                    fs::unlinkat(dirs.top()?, path.name(), flags)?;
                }
                Ok(how.is_some())
            });
            match &is_gone {
                Ok(true) => tally.reporter.action(Action::Deleted, &path, false),
                Ok(false) => {}
                Err(cause) if cause.kind() == io::ErrorKind::NotFound => continue,
                Err(cause) => tally.reporter.problem(
                    &path,
                    ProblemKind::Skipped,
                    format!("it cannot be deleted: {cause}"),
                ),
            }
            if let Some(level) = levels.last_mut() {
                level.stays |= !is_gone.unwrap_or(false);
            }
        }
        Ok(false)
    }

    /// Looks at `path`, which is in the top of `dirs`, and enters it if it is a directory to delete.
    fn visit(
        &self,
        dirs: &mut DirStack,
        path: &TreePath,
        parent: Inode,
        tally: &mut Tally,
    ) -> io::Result<Visit> {
        let place = NameAt { dir: dirs.top()?, name: path.name() };
        let status = FileStatus::at(place)?;
        let is_directory = status.file_type == FileType::Directory;
        if !self.may_delete(path, is_directory, tally) {
            return Ok(Visit::Spare);
        }
        let protected = self.protected.contains(&status.inode).then_some(PROTECTED);
        if let Some(reason) = protected.or(is_mounted(&status, parent).then_some(MOUNTED)) {
            tally.reporter.problem(path, ProblemKind::Notice, reason);
            return Ok(Visit::Spare);
        }
        if !is_directory {
            return Ok(Visit::Unlink);
        }
        path.check_size().map_err(io::Error::other)?;
        let may_change = !self.job.options.dry_run;
        let dir = create::open_to_search(place, &status, may_change)?;
        let listing = Listing::read(dir.as_fd())?;
        if is_store(&listing) {
            tally.reporter.problem(path, ProblemKind::Notice, PROTECTED);
            return Ok(Visit::Spare);
        }
        if may_change {
            create::make_writable(dir.as_fd(), status.mode);
        }
        dirs.push(dir, Some(path.name()), status.inode);
        Ok(Visit::Enter(Level { path: path.clone(), status, names: listing.names, stays: false }))
    }
}

enum Visit {
    Spare,
    Unlink,
    Enter(Level),
}
