//! Writes a snapshot into a directory, and nowhere else.
//!
//! A restore has two stages, which run side by side. The `survey` reads the target, compares it with
//! the selected entries and makes a `plan` for each. Then only the content that the plans want is
//! fetched, and the `restorer` carries them out. A dry run and a verification are the same survey
//! with another second stage.
//!
//! Every system call names one component inside a directory that this restore opened without
//! following links. No existing file is ever written to: it is replaced by a new inode, which gets
//! its name only when it is whole.

mod access;
mod content;
mod create;
mod directory;
mod examine;
mod file;
mod flags;
mod links;
mod listing;
mod metadata;
mod names;
mod partial;
mod plan;
mod rehearsal;
mod remove;
mod restorer;
mod salvage;
mod survey;
mod sync;
mod tally;
#[cfg(test)]
mod tests;
mod unfinished;
mod verify;

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use sealstore_client::SnapshotId;

use crate::event::Reporter;
use crate::extract::{self, ContentCheck, Filter, ItemReceiver, Rounds, Unmatched};
use crate::reader::unsaved::Unsaved;
use crate::{Archive, ProblemKind, Report, RestoreOptions, Result, worker};
use plan::Step;
use survey::Survey;

/// What all the threads of one restore share.
pub(crate) struct Job {
    pub target: PathBuf,
    pub snapshot: SnapshotId,
    pub options: RestoreOptions,
    pub filter: Filter,
    pub unsaved: Unsaved,
    pub check: ContentCheck,
    pub is_cancelled: AtomicBool,
}

impl Job {
    /// Long work on local files asks this, since it would not notice the closed queue.
    fn is_wanted(&self) -> bool {
        !self.is_cancelled.load(Ordering::Relaxed)
    }
}

struct CancelOnDrop<'a>(&'a Job);

impl Drop for CancelOnDrop<'_> {
    fn drop(&mut self) {
        self.0.is_cancelled.store(true, Ordering::Relaxed);
    }
}

/// What a survey is made for.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Purpose {
    Restore,
    DryRun,
    Verify,
}

/// Restores, and holds `guard` for as long as a thread may write to the target.
pub(crate) async fn run(
    archive: &mut Archive,
    job: &Arc<Job>,
    unmatched: &mut Unmatched,
    mut reporter: Reporter,
    guard: impl Send + 'static,
) -> Result<Report> {
    let _cancel = CancelOnDrop(job);
    if job.options.delete && job.unsaved.is_vague() {
        let reason = "nothing is deleted, since the snapshot does not list all that it lacks";
        reporter.problem(".", ProblemKind::Notice, reason);
    }
    if job.options.dry_run {
        let rehearse = |job, steps| rehearsal::rehearse(job, steps, reporter);
        return pass(archive, job, unmatched, Purpose::DryRun, rehearse).await;
    }
    let restore = move |job, steps| {
        let _guard = guard;
        restorer::restore(job, steps, reporter)
    };
    let tally = pass(archive, job, unmatched, Purpose::Restore, restore).await?;
    if !job.options.verify {
        return Ok(tally.reporter.finish());
    }
    let verify = |job: Arc<Job>, steps| verify::verify(&job, steps, tally);
    pass(archive, job, unmatched, Purpose::Verify, verify).await
}

/// Surveys the selected entries a round at a time, and gives the steps to `consume` on a thread.
async fn pass<T: Send + 'static>(
    archive: &mut Archive,
    job: &Arc<Job>,
    unmatched: &mut Unmatched,
    purpose: Purpose,
    consume: impl FnOnce(Arc<Job>, ItemReceiver<Step>) -> Result<T> + Send + 'static,
) -> Result<T> {
    let mut rounds = Rounds::start(archive.manifest(), &job.filter, unmatched).await?;
    let (mut survey, job) = (Survey::new(job.clone(), purpose), job.clone());
    let feed = |mut sender| async move {
        let mut next = rounds.next().await;
        while let Some(items) = next? {
            let surveyed = worker::spawn(move || Ok((survey.round(items)?, survey)));
            // The manifest is read on while the survey's threads work.
            next = rounds.next().await;
            let steps;
            (steps, survey) = surveyed.await?;
            rounds.send(steps, &mut sender).await?;
        }
        Ok(())
    };
    extract::run(feed, move |steps| consume(job, steps)).await
}
