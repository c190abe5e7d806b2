//! What an operation tells its caller while it runs, and when it ends.

use std::fmt;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use crate::{Entry, Error, Kind, Problem, ProblemKind, TreePath};

/// A report lists this many problems; events name them all.
const MAX_LISTED_PROBLEMS: usize = 1000;

/// Something that happened. Events arrive on the operation's own threads: handle them quickly.
#[derive(Debug)]
#[non_exhaustive]
pub enum Event<'a> {
    /// The totals so far. They start again from 0 when a backup is retried.
    Progress(&'a Totals),
    /// What the totals will come to, as far as that can be told in advance.
    Expected {
        /// Regular files.
        files: u64,
        /// Content, counted as [`Totals::bytes`] is.
        bytes: u64,
    },
    /// What became of a path; in a dry run, what would.
    Action(Action, &'a TreePath),
    /// An entry is done; in a dry run, it would be saved.
    Entry(&'a Entry),
    /// Something was skipped, or deserves a notice.
    Problem(&'a Problem),
    /// An attempt failed and another will follow.
    Retry {
        /// Why it failed.
        error: &'a Error,
        /// The wait before the next.
        delay: Duration,
    },
}

/// What a backup found at a path, compared with the last backup; or what a restore did there.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Action {
    /// The last backup, or the restore's target, had nothing there.
    New,
    /// What was there differed.
    Changed,
    /// What was there had the right content, and a restore has mended its metadata.
    Metadata,
    /// What was there is the same.
    Unchanged,
    /// A restore left what was there, because it was told not to overwrite it.
    Kept,
    /// A restore deleted it, because the snapshot lacks it.
    Deleted,
}

/// Running counts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Totals {
    /// Regular files.
    pub files: u64,
    /// The regular files that are [`Action::New`].
    pub files_new: u64,
    /// The regular files that are [`Action::Changed`] or [`Action::Metadata`].
    pub files_changed: u64,
    /// The regular files that are [`Action::Unchanged`].
    pub files_unchanged: u64,
    /// Entries of any kind that are [`Action::Kept`].
    pub kept: u64,
    /// Entries of any kind that are [`Action::Deleted`].
    pub deleted: u64,
    /// Directories.
    pub directories: u64,
    /// Symbolic links, FIFOs and devices.
    pub others: u64,
    /// Content handled, without holes and counting hard links once.
    pub bytes: u64,
    /// The part of `bytes` that a backup had to read, or a restore to fetch.
    pub bytes_read: u64,
    /// Content and manifest that a backup found in no earlier snapshot, before compression.
    pub bytes_new: u64,
    /// Problems that leave the result incomplete.
    pub failures: u64,
}

/// How an operation went.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Report {
    /// The final counts.
    pub totals: Totals,
    /// The first thousand problems.
    pub problems: Vec<Problem>,
}

impl Report {
    /// Whether the result holds all that was asked for. A command exits with 3 when this is false.
    pub fn is_complete(&self) -> bool {
        self.totals.failures == 0
    }
}

type Callback = dyn Fn(Event<'_>) + Send + Sync;

/// The caller's callback, if there is one.
#[derive(Clone, Default)]
pub(crate) struct Observer(Option<Arc<Callback>>);

impl Observer {
    pub(crate) fn new(callback: impl Fn(Event<'_>) + Send + Sync + 'static) -> Self {
        Self(Some(Arc::new(callback)))
    }

    pub(crate) fn tell(&self, event: Event<'_>) {
        if let Some(callback) = &self.0 {
            callback(event);
        }
    }
}

impl fmt::Debug for Observer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Observer")
    }
}

/// Builds a report and keeps the observer informed.
pub(crate) struct Reporter {
    observer: Observer,
    pub report: Report,
}

impl Reporter {
    pub(crate) fn new(observer: Observer) -> Self {
        Self { observer, report: Report::default() }
    }

    pub(crate) fn progress(&self) {
        self.observer.tell(Event::Progress(&self.report.totals));
    }

    pub(crate) fn entry(&mut self, entry: &Entry) {
        let totals = &mut self.report.totals;
        match entry.kind {
            Kind::File => totals.files += 1,
            Kind::Directory => totals.directories += 1,
            _ => totals.others += 1,
        }
        self.observer.tell(Event::Entry(entry));
    }

    pub(crate) fn action(&mut self, action: Action, path: &TreePath, is_file: bool) {
        let (totals, file) = (&mut self.report.totals, u64::from(is_file));
        match action {
            Action::New => totals.files_new += file,
            Action::Changed | Action::Metadata => totals.files_changed += file,
            Action::Unchanged => totals.files_unchanged += file,
            Action::Kept => totals.kept += 1,
            Action::Deleted => totals.deleted += 1,
        }
        self.observer.tell(Event::Action(action, path));
    }

    pub(crate) fn problem(
        &mut self,
        path: impl AsRef<Path>,
        kind: ProblemKind,
        reason: impl fmt::Display,
    ) {
        self.add(Problem::new(path, kind, reason));
    }

    pub(crate) fn add(&mut self, problem: Problem) {
        self.report.totals.failures += u64::from(problem.kind.is_failure());
        self.observer.tell(Event::Problem(&problem));
        if self.report.problems.len() < MAX_LISTED_PROBLEMS {
            self.report.problems.push(problem);
        }
    }

    pub(crate) fn add_all(&mut self, problems: Vec<Problem>) {
        problems.into_iter().for_each(|problem| self.add(problem));
    }

    pub(crate) fn finish(self) -> Report {
        self.progress();
        self.report
    }
}
