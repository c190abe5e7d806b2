//! A dry run: reports the survey's plans as if they had been carried out.

use std::io;
use std::os::fd::AsFd;
use std::sync::Arc;

use rustix::fs::FileType;

use super::create::{self, DIRECTORY_IN_THE_WAY};
use super::file::Flaws;
use super::listing::Listing;
use super::plan::{Extra, Plan, Step, Work};
use super::remove::Remover;
use super::tally::{self, Tally};
use super::{Job, directory};
use crate::event::Reporter;
use crate::extract::ItemReceiver;
use crate::{Kind, ProblemKind, Report, Result, TreePath};

pub(super) fn rehearse(
    job: Arc<Job>,
    mut steps: ItemReceiver<Step>,
    reporter: Reporter,
) -> Result<Report> {
    let (remover, tally) = (Remover::new(job.clone()), Tally::new(job.clone(), reporter));
    let mut rehearsal = Rehearsal { job, remover, tally };
    loop {
        match steps.next()? {
            Step::Plan(plan) => rehearsal.plan(*plan)?,
            Step::Extra(extra) => {
                let Extra { directory, location, names, .. } = *extra;
                if let Err(cause) = rehearsal.remove(&directory, &location, names) {
                    rehearsal.tally.reporter.problem(
                        tally::shown(&directory),
                        ProblemKind::Skipped,
                        cause,
                    );
                }
            }
            Step::Problem(problem) => rehearsal.tally.reporter.add(*problem),
            Step::Gap(gap) => rehearsal.tally.gap(*gap),
            Step::Piece(_) => {}
            Step::End => break,
        }
    }
    rehearsal.tally.require_something()?;
    Ok(rehearsal.tally.reporter.finish())
}

struct Rehearsal {
    job: Arc<Job>,
    remover: Remover,
    tally: Tally,
}

impl Rehearsal {
    fn plan(&mut self, mut plan: Plan) -> Result<()> {
        let is_made = matches!(plan.work, Work::Make);
        let is_at_directory = plan.old.is_some_and(|old| old.file_type == FileType::Directory);
        let outcome = match &mut plan.work {
            Work::Skip(cause) => Err(std::mem::replace(cause, io::ErrorKind::Other.into())),
            _ if is_made && is_at_directory => self.clear(&plan),
            _ => Ok(()),
        };
        if outcome.is_ok() && is_made && plan.first.is_none() && plan.entry.kind == Kind::File {
            self.tally.reporter.report.totals.bytes_read += plan.entry.stored_len();
        }
        self.tally.done(&plan, outcome.map(|()| Flaws::default()))
    }

    /// Fails if the directory that is in the place of `plan` would stay.
    fn clear(&mut self, plan: &Plan) -> io::Result<()> {
        let parent = plan.entry.path.parent().unwrap_or_default();
        let would_go = match &plan.to_clear {
            Some(location) => self.remove(&parent, location, vec![plan.name().to_vec()])?,
            None => Listing::read(self.open(&parent.join(plan.name()))?.as_fd())?.names.is_empty(),
        };
        if would_go { Ok(()) } else { Err(io::Error::other(DIRECTORY_IN_THE_WAY)) }
    }

    fn remove(
        &mut self,
        path: &TreePath,
        location: &TreePath,
        names: Vec<Vec<u8>>,
    ) -> io::Result<bool> {
        self.remover.remove((self.open(location)?.as_fd(), path), names, || Ok(()), &mut self.tally)
    }

    fn open(&self, location: &TreePath) -> io::Result<impl AsFd + use<>> {
        create::descend(directory::open_target(&self.job.target)?.as_fd(), location.names())
    }
}
