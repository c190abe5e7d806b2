//! Counts and reports what has become of each entry.

use std::collections::HashSet;
use std::io;
use std::path::Path;
use std::sync::Arc;

use super::file::Flaws;
use super::plan::{Name, Plan};
use super::{Job, salvage};
use crate::event::Reporter;
use crate::extract::PLACEHOLDER;
use crate::{Action, Error, Gap, Kind, Problem, ProblemKind, Result, TreePath, escape};

pub(super) struct Tally {
    job: Arc<Job>,
    pub reporter: Reporter,
    /// The gaps of the manifest so far, in order.
    pub gaps: Vec<Gap>,
    pub met_damage: bool,
    /// If a verification follows, the entries that it cannot expect to find.
    pub not_restored: HashSet<TreePath>,
    /// The notices about metadata that have been given. Each would apply to many files.
    notices: HashSet<String>,
}

impl Tally {
    pub(super) fn new(job: Arc<Job>, reporter: Reporter) -> Self {
        let (gaps, met_damage, not_restored, notices) = Default::default();
        Self { job, reporter, gaps, met_damage, not_restored, notices }
    }

    pub(super) fn gap(&mut self, gap: Gap) {
        let directory = gap.directory().relative_to(&self.job.filter.base).unwrap_or_default();
        self.reporter.problem(shown(&directory), ProblemKind::Damaged, &gap);
        self.gaps.push(gap);
        self.met_damage = true;
    }

    /// Adds problems with metadata.
    pub(super) fn add_all(&mut self, problems: Vec<Problem>) {
        for mut problem in problems {
            if problem.path.as_os_str().is_empty() {
                problem.path.push(".");
            }
            if problem.kind != ProblemKind::Notice || self.notices.insert(problem.reason.clone()) {
                self.reporter.add(problem);
            }
        }
    }

    /// Counts `len` bytes of content that have been fetched.
    pub(super) fn fetched(&mut self, len: u64) {
        self.reporter.report.totals.bytes += len;
        self.reporter.report.totals.bytes_read += len;
    }

    /// Reports how carrying out `plan` went. A disk that can take no more ends the restore, since
    /// fetching the rest would be pointless.
    pub(super) fn done(&mut self, plan: &Plan, outcome: io::Result<Flaws>) -> Result<()> {
        use io::ErrorKind::{QuotaExceeded, ReadOnlyFilesystem, StorageFull};
        let (entry, action) = (&plan.entry, plan.action());
        let is_whole = outcome.as_ref().is_ok_and(|flaws| flaws.missing.is_empty());
        if self.job.options.verify && (!is_whole || action == Action::Kept) {
            self.not_restored.insert(entry.path.clone());
        }
        let Flaws { missing, problems } = match outcome {
            Ok(flaws) => flaws,
            Err(cause)
                if matches!(cause.kind(), StorageFull | QuotaExceeded | ReadOnlyFilesystem) =>
            {
                return Err(Error::local("restore", entry.path.as_path(), cause));
            }
            Err(cause) => {
                // The message is all that is left of a link on a target that cannot hold one.
                let reason = match &entry.kind {
                    Kind::Symlink(target) => format!("{cause}; it is a link to {}", escape(target)),
                    _ => cause.to_string(),
                };
                self.reporter.problem(&entry.path, ProblemKind::Skipped, reason);
                return Ok(());
            }
        };
        self.add_all(problems);
        if !is_whole {
            let name = salvage::kept_name(entry, plan.name(), &missing, self.job.snapshot);
            let kept_as = name.map(|name| entry.path.parent().unwrap_or_default().join(&name));
            let reason = salvage::describe(&missing, kept_as.as_ref());
            let problem = Problem::new(&entry.path, ProblemKind::Damaged, reason);
            self.reporter.add(Problem { missing, kept_as, ..problem });
            self.met_damage = true;
            return Ok(());
        }
        if let Name::Substitute(name) = &plan.name {
            let reason = format!(
                "restored as {}, since the target refuses its name or takes it for another",
                escape(name)
            );
            let kept_as = entry.path.parent().map(|parent| parent.join(name));
            self.reporter.add(Problem {
                kept_as,
                ..Problem::new(&entry.path, ProblemKind::Metadata, reason)
            });
        }
        if plan.is_made_up {
            if !entry.path.is_root() {
                self.reporter.problem(&entry.path, ProblemKind::Metadata, PLACEHOLDER);
            }
            return Ok(());
        }
        if action != Action::Kept {
            if plan.first.is_none() {
                let fetched = plan.wanted.end - plan.wanted.start;
                self.reporter.report.totals.bytes += entry.stored_len() - fetched;
            }
            self.reporter.entry(entry);
        }
        self.reporter.action(action, &entry.path, entry.kind == Kind::File);
        self.reporter.progress();
        Ok(())
    }

    /// Fails if damage has kept everything from being restored.
    pub(super) fn require_something(&self) -> Result<()> {
        let totals = &self.reporter.report.totals;
        let got_nothing = (totals.files, totals.others, totals.bytes, totals.kept) == (0, 0, 0, 0);
        if self.met_damage && got_nothing { Err(Error::NothingRestored) } else { Ok(()) }
    }
}

/// The path by which a problem names `path`.
pub(super) fn shown(path: &TreePath) -> &Path {
    if path.is_root() { Path::new(".") } else { path.as_path() }
}
