//! What an operation tells its caller while it runs, and when it ends.

use std::fmt;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use crate::error::shown;
use crate::{Entry, Error, Kind, TreePath};

/// A report lists this many problems; events name them all.
const MAX_LISTED_PROBLEMS: usize = 1000;

/// Something that happened. Events arrive on the operation's own threads: handle them quickly.
#[derive(Debug)]
#[non_exhaustive]
pub enum Event<'a> {
    /// The totals so far. They start again from 0 when a backup is retried.
    Progress(&'a Totals),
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

/// Running counts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Totals {
    /// Regular files.
    pub files: u64,
    /// Directories.
    pub directories: u64,
    /// Symbolic links, FIFOs and devices.
    pub others: u64,
    /// Content handled, without holes and counting hard links once.
    pub bytes: u64,
    /// The part of `bytes` that a backup had to read.
    pub bytes_read: u64,
    /// Content and manifest that a backup found in no earlier snapshot, before compression.
    pub bytes_new: u64,
    /// Problems that leave the result incomplete.
    pub failures: u64,
}

/// Something wrong with one path. The operation went on.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Problem {
    /// On disk for a backup of paths; otherwise in the snapshot.
    pub path: PathBuf,
    /// What became of it.
    pub kind: ProblemKind,
    /// Why, as text that is safe to print.
    pub reason: String,
    /// The ranges of a damaged file that are lost, in order.
    pub missing: Vec<Range<u64>>,
    /// Where a restore put the rest of a damaged file, with zeros for what is lost.
    pub kept_as: Option<TreePath>,
    /// The path is known not to be a directory, so the problem hides no other paths.
    pub(crate) is_leaf: bool,
}

/// What became of a path that had a problem.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ProblemKind {
    /// It was left out.
    Skipped,
    /// It was not restored, since the store has lost content of it, or entries under it.
    Damaged,
    /// It was kept, but without some of its metadata.
    Metadata,
    /// It changed each time that it was read. What was read last is kept.
    Changed,
    /// It held data at an earlier backup of the job and now holds none, like an unmounted disk.
    Emptied,
    /// The snapshot that is being read lacks it or a part of it, because its backup fell short.
    Unsaved,
    /// It is a mount point that the backup was told not to enter.
    MountLeftOut,
    /// It was deleted between the listing of its directory and its turn.
    Vanished,
    /// It was handled by a rule that the user may not expect.
    Notice,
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

impl ProblemKind {
    /// Whether something that was asked for is missing from the result.
    pub fn is_failure(self) -> bool {
        !matches!(self, Self::Vanished | Self::Notice | Self::MountLeftOut)
    }
}

impl Problem {
    pub(crate) fn new(
        path: impl AsRef<Path>,
        kind: ProblemKind,
        reason: impl fmt::Display,
    ) -> Self {
        let (path, reason) = (path.as_ref().to_owned(), reason.to_string());
        Self { path, kind, reason, missing: Vec::new(), kept_as: None, is_leaf: false }
    }
}

impl Report {
    /// Whether the result holds all that was asked for. A command exits with 3 when this is false.
    pub fn is_complete(&self) -> bool {
        self.totals.failures == 0
    }
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let verb = match self.kind {
            ProblemKind::Skipped => "skipped ",
            ProblemKind::Damaged => "damaged ",
            ProblemKind::Unsaved => "incomplete ",
            ProblemKind::MountLeftOut => "left out ",
            _ => "",
        };
        write!(f, "{verb}{}: {}", shown(&self.path), self.reason)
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

    pub(crate) fn finish(self) -> Report {
        self.progress();
        self.report
    }
}
