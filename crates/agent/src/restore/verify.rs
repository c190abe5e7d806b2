//! A verification: a second survey, after which no content may be left to restore.

use std::io::{self, Read};
use std::os::fd::AsFd;

use super::plan::{Likeness, Plan, Step, Work};
use super::tally::Tally;
use super::{Job, create, directory, examine};
use crate::disk::NameAt;
use crate::extract::ItemReceiver;
use crate::reader::fetcher::Fetched;
use crate::{ProblemKind, Report, Result};

/// `tally` is that of the restore.
pub(super) fn verify(job: &Job, mut steps: ItemReceiver<Step>, mut tally: Tally) -> Result<Report> {
    loop {
        let plan = match steps.next()? {
            Step::End => return Ok(tally.reporter.finish()),
            Step::Plan(plan) if !tally.not_restored.contains(&plan.entry.path) => plan,
            _ => continue,
        };
        let failure = match &plan.work {
            Work::Skip(cause) => cause.to_string(),
            _ if plan.old.is_none() => "it is missing".into(),
            Work::Make if plan.first.is_none() && plan.likeness == Likeness::None => {
                if !plan.wanted.is_empty() && stream_is_right(job, &plan, &mut steps)? {
                    continue;
                }
                "it differs from the snapshot, or cannot be read".into()
            }
            _ => continue,
        };
        let reason = format!("the verification failed: {failure}");
        tally.reporter.problem(super::tally::shown(&plan.entry.path), ProblemKind::Changed, reason);
    }
}

/// A stream has no digest, so it is fetched again. It has no holes, and lies directly in the target.
fn stream_is_right(job: &Job, plan: &Plan, steps: &mut ItemReceiver<Step>) -> Result<bool> {
    let open = || -> io::Result<_> {
        let target = directory::open_target(&job.target)?;
        create::open_regular(NameAt { dir: target.as_fd(), name: plan.name() })
    };
    let Some((mut file, _)) = open().ok().filter(|(_, status)| status.size == plan.entry.size)
    else {
        return Ok(false);
    };
    examine::forget_cached(&file);
    let mut local = Vec::new();
    for piece in steps.content(&plan.entry) {
        let Fetched::Content(bytes) = piece? else { return Ok(false) };
        local.resize(bytes.len(), 0);
        if file.read_exact(&mut local).is_err() || local != bytes {
            return Ok(false);
        }
    }
    Ok(true)
}
