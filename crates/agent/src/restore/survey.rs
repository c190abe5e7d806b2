//! Walks the target beside the snapshot's entries, and plans what each needs.
//!
//! It runs ahead of the restorer, and lists each directory before the restorer changes that. Where
//! the target has no directory, it makes no system call at all.

use std::collections::HashSet;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use rustix::fs::{FileType, Mode};
use rustix::io::Errno;

use super::examine::Examiner;
use super::links::LinkPlanner;
use super::listing::Listing;
use super::partial::{self, Partial};
use super::plan::{Extra, Name, Plan, Step, Work};
use super::remove::{self, MOUNTED, PROTECTED};
use super::{Job, Purpose, create, directory, names, tally, unfinished};
use crate::disk::accounts::Accounts;
use crate::disk::{DirStack, FileStatus, Inode, NameAt};
use crate::extract::{ContentCheck, Item, ORPHAN};
use crate::pool::OrderedPool;
use crate::{Entry, Error, Kind, Problem, ProblemKind, Result, TreePath};

pub(super) const NO_DIRECTORY: &str = "its directory could not be restored";

pub(super) struct Survey {
    examiner: Examiner,
    accounts: Accounts,
    protected: HashSet<Inode>,
    /// The directories above the last entry, from the target on.
    levels: Vec<Level>,
    /// Those of them that the target has.
    dirs: DirStack,
    waiting: OrderedPool<Waiting>,
    links: LinkPlanner,
    steps: Vec<Step>,
}

/// A step, and what is needed to examine it if the target has its name.
type Waiting = (Step, Option<(Arc<OwnedFd>, Examiner)>);

struct Level {
    path: TreePath,
    /// What the target has there, if it has that directory.
    existing: Option<Existing>,
    /// Something else is there, and stays.
    is_blocked: bool,
}

struct Existing {
    listing: Listing,
    location: TreePath,
    inode: Inode,
    /// It is a source of the backup, or lies under one.
    is_in_source: bool,
    /// The snapshot lists all that it held, so other names in it are to be deleted.
    deletes: bool,
    /// Why nothing in it or under it may be deleted.
    spared: Option<&'static str>,
    /// The mode to put back, if a verification has changed it to look inside.
    closed_mode: Option<u32>,
}

impl Survey {
    pub(super) fn new(job: Arc<Job>, purpose: Purpose) -> Self {
        let (accounts, protected, levels, dirs, links, steps) = Default::default();
        let waiting = OrderedPool::new(|(step, found): &mut Waiting| {
            if let (Step::Plan(plan), Some((dir, examiner))) = (step, found.take()) {
                examiner.examine(dir.as_fd(), plan);
            }
        });
        let examiner = Examiner { job, purpose, unfinished_since: None };
        Self { examiner, accounts, protected, levels, dirs, waiting, links, steps }
    }

    /// The steps for the next items of the snapshot.
    pub(super) fn round(&mut self, items: Vec<Item>) -> Result<Vec<Step>> {
        for item in items {
            match item {
                _ if !self.examiner.job.is_wanted() => return Err(Error::WorkerLost),
                Item::Entry(entry) => self.plan(Plan::new(*entry))?,
                Item::Link(entry, first) => {
                    self.plan(Box::new(Plan { first: Some(first), ..*Plan::new(*entry) }))?
                }
                Item::Placeholder(path) => self.plan(made_up(path))?,
                Item::Orphan(path) => self.problem(&path, ProblemKind::Skipped, ORPHAN)?,
                Item::Gap(gap) => self.push(Step::Gap(gap))?,
                Item::Piece(_) => {}
                Item::End => {
                    while !self.levels.is_empty() {
                        self.leave()?;
                    }
                    self.push(Step::End)?;
                }
            }
        }
        self.drain()?;
        Ok(std::mem::take(&mut self.steps))
    }

    /// Waits until all steps so far have been examined.
    fn drain(&mut self) -> Result<()> {
        while !self.waiting.is_empty() {
            self.waiting.pop()?.into_iter().for_each(|(step, _)| self.settle(step));
        }
        Ok(())
    }

    fn plan(&mut self, mut plan: Box<Plan>) -> Result<()> {
        if !self.examiner.job.options.numeric_owner {
            (plan.entry.uid, plan.entry.gid) = self.accounts.local_owner(&plan.entry);
        }
        // A backup of an interrupted restore's target has saved its mark.
        plan.entry.xattrs.retain(|xattr| xattr.name != unfinished::MARK);
        if plan.entry.path.is_root() {
            return self.target(plan);
        }
        if self.levels.is_empty() {
            self.target(made_up(TreePath::default()))?;
        }
        while self.levels.last().is_some_and(|level| !plan.entry.path.starts_with(&level.path)) {
            self.leave()?;
        }
        let mut found = self.find(&mut plan);
        if plan.entry.is_directory() {
            let opened =
                found.and_then(|parent| parent.map_or(Ok(None), |it| self.open(&it, &mut plan)));
            let existing = opened.unwrap_or_else(|cause| {
                plan.work = Work::Skip(cause);
                None
            });
            return self.enter(plan, existing);
        }
        if let Err(cause) = found {
            (plan.work, found) = (Work::Skip(cause), Ok(None));
        }
        let Ok(Some(dir)) = found else { return self.push(Step::Plan(plan)) };
        let (bytes, found) = (plan.entry.size, Some((dir.clone(), self.examiner.clone())));
        let done = self.waiting.push((Step::Plan(plan), found), Some(&dir), bytes)?;
        done.into_iter().for_each(|(step, _)| self.settle(step));
        Ok(())
    }

    /// Claims the name that `plan` has in the target, and returns its directory if there is one.
    fn find(&mut self, plan: &mut Plan) -> io::Result<Option<Arc<OwnedFd>>> {
        let (job, level) = (&self.examiner.job, self.levels.last_mut().filter(|it| !it.is_blocked));
        let Level { path, existing, .. } = level.ok_or_else(|| io::Error::other(NO_DIRECTORY))?;
        let Some(parent) = existing.as_mut().filter(|it| !it.listing.names.is_empty()) else {
            return Ok(None);
        };
        let (dir, entry) = (self.dirs.shared_top()?, &plan.entry);
        let (own, deletes) = (entry.path.name(), parent.deletes && parent.spared.is_none());
        if self.examiner.purpose == Purpose::Restore {
            plan.partial = Partial::find((dir.as_fd(), &parent.listing), job.snapshot, entry);
        }
        if !parent.listing.names.remove(own) {
            // What the file system takes for this name is replaced only if nothing is lost by that.
            let is_same = |spelled: &Vec<u8>| {
                FileStatus::at(NameAt { dir: dir.as_fd(), name: own }).is_ok_and(|old| {
                    let (path, is_directory) =
                        (path.join(spelled), old.file_type == FileType::Directory);
                    let is_doomed =
                        deletes && !job.unsaved.may_hide(&job.filter.base.join_path(&path));
                    let is_alike = is_directory == entry.is_directory()
                        && (is_directory
                            || (old.size, old.mtime.seconds) == (entry.size, entry.mtime.seconds));
                    job.filter.takes(&path, is_directory) && (is_doomed || is_alike)
                })
            };
            plan.name = match parent.listing.names.get(&names::substitute(own)) {
                Some(substitute) => Name::Substitute(substitute.clone()),
                None => {
                    parent.listing.similar(own).filter(is_same).map_or(Name::Own, Name::Spelled)
                }
            };
            if !parent.listing.names.remove(plan.name()) {
                return Ok(None);
            }
        }
        if job.options.delete && parent.spared.is_none() {
            plan.to_clear = Some(parent.location.clone());
        }
        Ok(Some(dir.clone()))
    }

    /// Completes the plan for a directory whose name is in `parent`, and opens what is there if that
    /// is a directory too.
    fn open(&mut self, parent: &OwnedFd, plan: &mut Plan) -> io::Result<Option<Existing>> {
        let name = plan.name().to_vec();
        let place = NameAt { dir: parent.as_fd(), name: &name };
        let old = *plan.old.insert(FileStatus::at(place)?);
        let is_asked_for = self.is_asked_for(&plan.entry);
        if old.file_type != FileType::Directory {
            // A backup of /lib/modules records /lib as a directory even where it is a link to
            // usr/lib. Replacing that link would wreck the system. The same goes for a source that
            // was a link to another disk.
            let was_this_link = plan.entry.via_link && old.file_type == FileType::Symlink;
            return match is_asked_for
                && !was_this_link
                && self.examiner.may_change(&plan.entry, &old)
            {
                true => Ok(None),
                false => Err(io::Error::other("a link or a file is in its place: move that away")),
            };
        }
        let dir = create::open_to_search(place, &old, self.examiner.purpose != Purpose::DryRun)?;
        plan.work = self.examiner.directory(dir.as_fd(), &old, &plan.entry, is_asked_for);
        self.list(dir, plan).map(Some)
    }

    fn target(&mut self, mut plan: Box<Plan>) -> Result<()> {
        let job = self.examiner.job.clone();
        let failed = |cause| Error::local("restore into", &job.target, cause);
        self.protected = remove::protected(&job);
        let is_verifying = self.examiner.purpose == Purpose::Verify;
        let closed_mode = is_verifying.then(|| directory::unclose_target(&job.target)).flatten();
        let existing = match directory::open_target(&job.target) {
            Err(Errno::NOENT) => None,
            opened => {
                let dir = opened.map_err(|error| failed(error.into()))?;
                self.examiner.unfinished_since = unfinished::since(dir.as_fd());
                let old = *plan.old.insert(FileStatus::of(&dir).map_err(failed)?);
                let existing = Existing { closed_mode, ..self.list(dir, &plan).map_err(failed)? };
                let (is_asked_for, is_empty) =
                    (self.is_asked_for(&plan.entry), existing.listing.names.is_empty());
                let dir = self.dirs.top().map_err(failed)?;
                plan.work =
                    self.examiner.target((dir, &old), &mut plan.entry, is_asked_for, is_empty);
                Some(existing)
            }
        };
        if plan.is_made_up {
            plan.work = Work::Keep;
        }
        plan.entry.implied = true;
        self.enter(plan, existing)
    }

    /// A directory that only leads to a source, or to the selected part, is not asked for.
    fn is_asked_for(&self, directory: &Entry) -> bool {
        !directory.implied
            && !directory.invented
            && self.examiner.job.filter.takes(&directory.path, true)
    }

    /// Lists `dir`, which is the directory of `plan`, and makes it the current one.
    fn list(&mut self, dir: OwnedFd, plan: &Plan) -> io::Result<Existing> {
        let (job, status) = (&self.examiner.job, FileStatus::of(&dir)?);
        let parent = self.levels.last().and_then(|level| level.existing.as_ref());
        // A mount under a source may have been left out of the backup.
        let is_mounted =
            parent.is_some_and(|it| it.is_in_source && remove::is_mounted(&status, it.inode));
        let listing = Listing::read(dir.as_fd())?;
        let is_protected = self.protected.contains(&status.inode) || remove::is_store(&listing);
        let reason = is_protected.then_some(PROTECTED);
        let existing = Existing {
            listing,
            location: parent.map(|parent| parent.location.join(plan.name())).unwrap_or_default(),
            inode: status.inode,
            is_in_source: !plan.entry.implied
                || parent.is_some_and(|it| it.is_in_source || plan.is_made_up),
            deletes: job.options.delete && !plan.entry.implied,
            spared: parent.and_then(|it| it.spared).or(reason).or(is_mounted.then_some(MOUNTED)),
            closed_mode: plan
                .old
                .map(|old| old.mode)
                .filter(|&mode| self.examiner.purpose == Purpose::Verify && mode != status.mode),
        };
        self.dirs.push(dir, parent.map(|_| plan.name()), status.inode);
        Ok(existing)
    }

    fn enter(&mut self, plan: Box<Plan>, mut existing: Option<Existing>) -> Result<()> {
        let (path, is_blocked) = (plan.entry.path.clone(), matches!(plan.work, Work::Skip(_)));
        self.push(Step::Plan(plan))?;
        if let Some(existing) = &mut existing {
            // These go first, since they may take the room that the restore needs.
            let useful = partial::snapshot_prefix(self.examiner.job.snapshot);
            let leftovers =
                existing.listing.take_temporary(|name| !name.starts_with(useful.as_bytes()));
            self.extra(&path, &existing.location, leftovers, Vec::new())?;
        }
        self.levels.push(Level { path, existing, is_blocked });
        Ok(())
    }

    fn leave(&mut self) -> Result<()> {
        let Some(Level { path, existing: Some(mut existing), .. }) = self.levels.pop() else {
            return Ok(());
        };
        if let Some(mode) = existing.closed_mode.map(Mode::from_raw_mode) {
            self.drain()?;
            let closed = self.dirs.top().and_then(|dir| Ok(rustix::fs::fchmod(dir, mode)?));
            closed.map_err(|cause| Error::local("put back the mode of", path.as_path(), cause))?;
        }
        self.dirs.pop();
        let leftovers = existing.listing.take_temporary(|_| true);
        let mut names: Vec<_> =
            existing.listing.names.into_iter().filter(|_| existing.deletes).collect();
        if let Some(reason) = existing.spared.filter(|_| !names.is_empty()) {
            names.clear();
            self.problem(&path, ProblemKind::Notice, reason)?;
        }
        self.extra(&path, &existing.location, leftovers, names)
    }

    fn extra(
        &mut self,
        directory: &TreePath,
        location: &TreePath,
        leftovers: Vec<Vec<u8>>,
        names: Vec<Vec<u8>>,
    ) -> Result<()> {
        if leftovers.is_empty() && names.is_empty() {
            return Ok(());
        }
        let (directory, location) = (directory.clone(), location.clone());
        self.push(Step::Extra(Extra { directory, location, leftovers, names }.into()))
    }

    fn problem(&mut self, path: &TreePath, kind: ProblemKind, reason: &str) -> Result<()> {
        self.push(Step::Problem(Problem::new(tally::shown(path), kind, reason).into()))
    }

    /// Adds a step that needs no examining, behind those that do.
    fn push(&mut self, step: Step) -> Result<()> {
        if self.waiting.is_empty() {
            self.settle(step);
        } else {
            self.waiting
                .push((step, None), None, 0)?
                .into_iter()
                .for_each(|(step, _)| self.settle(step));
        }
        Ok(())
    }

    /// Makes the decisions that depend on earlier steps, and says what content the step wants.
    fn settle(&mut self, mut step: Step) {
        if let Step::Plan(plan) = &mut step
            && !plan.entry.is_directory()
        {
            self.links.settle(plan);
            let is_made = matches!(plan.work, Work::Make) && plan.first.is_none();
            let is_fetched = match self.examiner.purpose {
                Purpose::Restore => is_made,
                Purpose::DryRun => false,
                Purpose::Verify => is_made && !ContentCheck::has_digest(&plan.entry),
            };
            plan.partial.take_if(|_| !is_fetched);
            plan.to_clear
                .take_if(|_| plan.old.is_none_or(|old| old.file_type != FileType::Directory));
            if is_fetched {
                plan.wanted = plan.entry.stored();
                plan.wanted.start += plan.partial.as_ref().map_or(0, |partial| partial.len);
            }
        }
        self.steps.push(step);
    }
}

/// The plan for a directory that has no entry. A new one is private, and an existing one keeps its
/// metadata.
fn made_up(path: TreePath) -> Box<Plan> {
    let (uid, gid) = (rustix::process::geteuid().as_raw(), rustix::process::getegid().as_raw());
    let (mtime, entry) =
        (std::time::SystemTime::now().into(), Entry::new(path, Kind::Directory, 0o700));
    Box::new(Plan {
        is_made_up: true,
        ..*Plan::new(Entry { uid, gid, mtime, implied: true, ..entry })
    })
}
