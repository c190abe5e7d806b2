//! The thread that carries out the survey's plans. It leaves the short files to other threads.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use super::directory::{self, Directory, Heritage};
use super::file::{FileMaker, Flaws, SHORT_FILE_BYTES};
use super::links::Linker;
use super::plan::{Extra, Plan, Step, Work};
use super::remove::{self, Remover};
use super::survey::NO_DIRECTORY;
use super::tally::{self, Tally};
use super::{Job, create, names, salvage, sync, unfinished};
use crate::disk::{DirStack, FileStatus, NameAt, open_directory};
use crate::event::Reporter;
use crate::extract::ItemReceiver;
use crate::pool::OrderedPool;
use crate::reader::fetcher::Fetched;
use crate::{Error, Kind, ProblemKind, Result, TreePath};

pub(super) fn restore(
    job: Arc<Job>,
    mut steps: ItemReceiver<Step>,
    reporter: Reporter,
) -> Result<Tally> {
    let mut tally = Tally::new(job.clone(), reporter);
    // The target is not made until there is something to put in it.
    let mut plan = loop {
        match steps.next()? {
            Step::Plan(plan) => break plan,
            Step::Gap(gap) => tally.gap(*gap),
            Step::Problem(problem) => tally.reporter.add(*problem),
            Step::End => return tally.require_something().map(|()| tally),
            Step::Extra(_) | Step::Piece(_) => {}
        }
    };
    let opened = Restorer::new(job.clone(), &mut plan, tally);
    let mut restorer = opened.map_err(|cause| Error::local("restore into", &job.target, cause))?;
    restorer.tally.done(&plan, Ok(Flaws::default()))?;
    let restored = restorer.restore_all(&mut steps);
    // What has been fetched is written and reported even after a failure.
    restored.and(restorer.drain())?;
    let tally = restorer.finish().map_err(|cause| Error::local("sync", &job.target, cause))?;
    tally.require_something().map(|()| tally)
}

struct Restorer {
    job: Arc<Job>,
    root: OwnedFd,
    /// Whether the target has been marked as unfinished.
    is_marked: bool,
    dirs: DirStack,
    /// The state of each directory in `dirs`. The first is the target.
    levels: Vec<Directory>,
    /// Directories that get their metadata at the very end, because their modes would keep a later
    /// hard link from reaching into them.
    postponed: Vec<Directory>,
    linker: Linker,
    remover: Remover,
    /// The first failure to sync a directory or a file system.
    sync_failure: Option<io::Error>,
    waiting: OrderedPool<Waiting>,
    tally: Tally,
}

/// What is left to do, in the order of the snapshot.
enum Waiting {
    /// A short file with its content, and how the making went once a thread has done it.
    File {
        maker: FileMaker,
        plan: Box<Plan>,
        content: Vec<Fetched>,
        made: Option<Result<io::Result<Flaws>>>,
    },
    /// A directory that has been left, and is finished once the files before it are.
    Directory(io::Result<Arc<OwnedFd>>, Box<Directory>),
}

impl Waiting {
    fn make(&mut self) {
        if let Self::File { maker, plan, content, made } = self {
            *made = Some(match plan.work {
                Work::Mend => Ok(maker.mend(plan)),
                _ => maker.make(plan, content.drain(..).map(Ok)),
            });
        }
    }
}

impl Restorer {
    /// `plan` is for the target itself.
    fn new(job: Arc<Job>, plan: &mut Plan, tally: Tally) -> io::Result<Self> {
        let root = directory::make_target(&job.target, plan)?;
        let (dirs, levels, postponed, linker, sync_failure) = Default::default();
        let mut restorer = Self {
            root: root.try_clone()?,
            is_marked: false,
            dirs,
            levels,
            postponed,
            linker,
            remover: Remover::new(job.clone()),
            sync_failure,
            waiting: OrderedPool::new(Waiting::make),
            tally,
            job,
        };
        restorer.push(root, plan)?;
        Ok(restorer)
    }

    /// Carries out all steps, and leaves every directory but the target.
    fn restore_all(&mut self, steps: &mut ItemReceiver<Step>) -> Result<()> {
        loop {
            match steps.next()? {
                Step::Plan(plan) => self.carry_out(plan, steps)?,
                Step::Extra(extra) => self.remove(*extra)?,
                Step::Problem(problem) => self.tally.reporter.add(*problem),
                Step::Gap(gap) => self.tally.gap(*gap),
                // This is the content of a file that could not be made, so skip it.
                Step::Piece(_) => {}
                Step::End => return self.go_up_to(&TreePath::default()),
            }
        }
    }

    fn carry_out(&mut self, mut plan: Box<Plan>, steps: &mut ItemReceiver<Step>) -> Result<()> {
        self.go_up_to(&plan.entry.path)?;
        let level = self.levels.last_mut().filter(|level| plan.entry.path.is_child_of(&level.path));
        let has_twin = match (level, &mut plan.work) {
            (_, Work::Skip(cause)) => {
                let cause = std::mem::replace(cause, io::ErrorKind::Other.into());
                return self.tally.done(&plan, Err(cause));
            }
            (None, _) => return self.tally.done(&plan, Err(io::Error::other(NO_DIRECTORY))),
            (Some(level), _) => !level.folded_names.insert(names::folded(plan.entry.path.name())),
        };
        // Of two names that the target cannot tell apart, the first must be the one that it gets.
        if has_twin && plan.old.is_none() {
            self.drain()?;
        }
        let maker = match self.maker(&plan) {
            Ok(maker) => maker,
            Err(cause) => return self.tally.done(&plan, Err(cause)),
        };
        let outcome = match (&plan.work, plan.first.clone(), &plan.entry.kind) {
            (_, _, Kind::Directory) => {
                self.enter(&maker.dir, &mut plan, has_twin).map(|()| Flaws::default())
            }
            (Work::Nothing | Work::Keep, ..) => Ok(Flaws::default()),
            (_, Some(first), _) => {
                self.linker.link(self.root.as_fd(), &maker, &mut plan, &first)?
            }
            (Work::Copy, ..) => {
                let name = plan.name().to_vec();
                maker.copy(NameAt { dir: maker.dir.as_fd(), name: &name }, &mut plan)?
            }
            // A file with more names must be there when the next of them comes.
            (_, _, Kind::File)
                if plan.entry.size <= SHORT_FILE_BYTES && plan.entry.link.is_none() =>
            {
                return self.hand_over(maker, plan, steps);
            }
            (Work::Mend, ..) => maker.mend(&plan),
            (_, _, Kind::File) => {
                let content = steps.pieces(plan.wanted.end - plan.wanted.start).inspect(|piece| {
                    if let Ok(Fetched::Content(bytes)) = piece {
                        self.tally.fetched(bytes.len() as u64);
                        self.tally.reporter.progress();
                    }
                });
                maker.make(&mut plan, content)?
            }
            _ => maker.special(&mut plan),
        };
        if let (Ok(flaws), Some(level)) = (&outcome, self.levels.last()) {
            self.linker.remember(&plan, &level.location, &flaws.missing);
        }
        self.tally.done(&plan, outcome)
    }

    /// Readies the current directory for `plan`.
    fn maker(&mut self, plan: &Plan) -> io::Result<FileMaker> {
        let dir = self.dirs.shared_top()?.clone();
        let level = self.levels.last_mut().ok_or(io::ErrorKind::NotFound)?;
        let mut heritage = Heritage::default();
        if matches!(plan.work, Work::Make | Work::Copy) {
            heritage = level.prepare(dir.as_fd())?;
            if !std::mem::replace(&mut self.is_marked, true) {
                unfinished::mark(self.root.as_fd());
            }
            if plan.to_clear.is_some() && !plan.entry.is_directory() {
                let names = vec![plan.name().to_vec()];
                self.remover.remove(
                    (dir.as_fd(), &level.path),
                    names,
                    || Ok(()),
                    &mut self.tally,
                )?;
            }
        }
        Ok(FileMaker { dir, heritage, sync_mode: level.sync_mode, job: self.job.clone() })
    }

    /// Leaves a short file to another thread.
    fn hand_over(
        &mut self,
        maker: FileMaker,
        plan: Box<Plan>,
        steps: &mut ItemReceiver<Step>,
    ) -> Result<()> {
        let len = plan.wanted.end - plan.wanted.start;
        let content = steps.pieces(len).collect::<Result<_>>()?;
        let (dir, bytes) = (maker.dir.clone(), len + plan.entry.memory_bytes() as u64);
        let done = self.waiting.push(
            Waiting::File { maker, plan, content, made: None },
            Some(&dir),
            bytes,
        )?;
        self.take_back(done)
    }

    fn remove(&mut self, Extra { directory, leftovers, names, .. }: Extra) -> Result<()> {
        self.go_up_to(&directory)?;
        // What is kept of a damaged file is spared, so any damage must be known by now.
        self.drain()?;
        let Some(level) = self.levels.last_mut().filter(|level| level.path == directory) else {
            return Ok(());
        };
        let removed = self.dirs.top().and_then(|dir| {
            for name in &leftovers {
                if let Err(cause) =
                    level.prepare(dir).and_then(|_| remove::leftover(NameAt { dir, name }))
                {
                    let reason = format!(
                        "an interrupted restore left this, and it cannot be deleted: {cause}"
                    );
                    self.tally.reporter.problem(directory.join(name), ProblemKind::Notice, reason);
                }
            }
            self.remover.remove(
                (dir, &directory),
                names,
                || level.prepare(dir).map(drop),
                &mut self.tally,
            )
        });
        if let Err(cause) = removed {
            let reason = format!("cannot delete in it: {cause}");
            self.tally.reporter.problem(tally::shown(&directory), ProblemKind::Skipped, reason);
        }
        Ok(())
    }

    fn enter(&mut self, parent: &OwnedFd, plan: &mut Plan, has_twin: bool) -> io::Result<()> {
        if matches!(plan.work, Work::Make) {
            directory::make(parent.as_fd(), plan, has_twin)?;
        }
        let place = NameAt { dir: parent.as_fd(), name: plan.name() };
        // A strange umask may have taken the owner's rights from a new directory.
        let dir = open_directory(place).or_else(|_| -> io::Result<_> {
            Ok(create::open_to_search(
                place,
                &FileStatus::at(place)?,
                matches!(plan.work, Work::Make),
            )?)
        })?;
        self.push(dir, plan)
    }

    /// Makes `dir`, which is the directory of `plan`, the current one.
    fn push(&mut self, dir: OwnedFd, plan: &Plan) -> io::Result<()> {
        let status = FileStatus::of(&dir)?;
        let mut level = Directory::new(dir.as_fd(), &status, plan, self.levels.last());
        if matches!(plan.work, Work::Mend)
            && let Err(cause) = level.narrow(dir.as_fd(), &status)
        {
            self.tally.reporter.problem(tally::shown(&level.path), ProblemKind::Metadata, cause);
        }
        self.dirs.push(dir, self.levels.last().map(|_| plan.name()), status.inode);
        self.levels.push(level);
        Ok(())
    }

    /// Leaves the directories that `path` is not in.
    fn go_up_to(&mut self, path: &TreePath) -> Result<()> {
        while let Some(mut level) = self.levels.pop_if(|level| !path.starts_with(&level.path)) {
            let dir = self.dirs.shared_top().cloned();
            self.dirs.pop();
            level.folded_names = Default::default();
            if self.waiting.is_empty() {
                self.finish_directory(dir, level);
                continue;
            }
            let (kept_open, bytes) = (dir.as_ref().ok().cloned(), level.memory_bytes() as u64);
            let done = self.waiting.push(
                Waiting::Directory(dir, level.into()),
                kept_open.as_ref(),
                bytes,
            )?;
            self.take_back(done)?;
        }
        Ok(())
    }

    /// Finishes all that waits.
    fn drain(&mut self) -> Result<()> {
        let mut outcome = Ok(());
        while !self.waiting.is_empty() {
            outcome = outcome.and(self.waiting.pop().and_then(|done| self.take_back(done)));
        }
        outcome
    }

    /// Reports the files that threads have made, and finishes the directories between them. It goes
    /// on past a full disk, and then returns that error.
    fn take_back(&mut self, done: Vec<Waiting>) -> Result<()> {
        let mut outcome = Ok(());
        for item in done {
            match item {
                Waiting::File { plan, made, .. } => {
                    let made = made.ok_or(Error::WorkerLost)??;
                    if let Ok(flaws) = &made {
                        self.tally.fetched(
                            plan.wanted.end - plan.wanted.start - salvage::total(&flaws.missing),
                        );
                    }
                    outcome = outcome.and(self.tally.done(&plan, made));
                }
                // One that lacks a file must not look finished to the next restore.
                Waiting::Directory(..) if outcome.is_err() => {}
                Waiting::Directory(dir, level) => self.finish_directory(dir, *level),
            }
        }
        outcome
    }

    fn finish_directory(&mut self, dir: io::Result<Arc<OwnedFd>>, level: Directory) {
        let sync_mode = level.sync_mode;
        if level.ends_up_closed() {
            self.postponed.push(level);
        } else {
            self.tally.add_all(level.finish(dir.as_ref().map(AsFd::as_fd)));
        }
        if sync_mode.is_due() {
            let synced = dir.and_then(|dir| sync_mode.directory_done(dir.as_fd()));
            self.sync_failure = self.sync_failure.take().or(synced.err());
        }
    }

    /// Fails if what was restored may not be on disk.
    fn finish(mut self) -> io::Result<Tally> {
        let root = self.root.as_fd();
        for level in &self.postponed {
            let dir = create::descend(root, level.location.names());
            self.tally.add_all(level.finish(dir.as_ref().map(AsFd::as_fd)));
            dir.map_or(Ok(()), |dir| sync::one(dir.as_fd()))?;
        }
        let target = self.levels.first().ok_or(io::ErrorKind::NotFound)?;
        self.sync_failure.map_or(Ok(()), Err)?;
        target.sync_mode.directory_done(root)?;
        // The target's own metadata comes after this, since it may forbid removing the mark.
        unfinished::unmark(root);
        self.tally.add_all(target.finish(Ok(root)));
        sync::one(root)?;
        target.sync_mode.parents_done(&self.job.target)?;
        Ok(self.tally)
    }
}
