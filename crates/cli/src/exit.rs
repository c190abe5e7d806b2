//! How a run ends: its exit status, and its one line of error.

use std::time::Duration;

use anyhow::Result;
use sealstore_agent::Report;

use crate::{interrupt, output};

/// How long a process has to tidy up once it has been told to end.
const TIME_TO_END: Duration = Duration::from_secs(5);

/// How a command that did not fail went.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Outcome {
    Done,
    /// Something was skipped, and has been named.
    Partial,
}

impl Outcome {
    /// The outcome of two steps together.
    pub(crate) fn and(self, other: Self) -> Self {
        if self == Self::Done { other } else { self }
    }
}

impl From<&Report> for Outcome {
    fn from(report: &Report) -> Self {
        if report.is_complete() { Self::Done } else { Self::Partial }
    }
}

/// The command line is wrong, whatever the store holds.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct Usage(String);

pub(crate) fn usage(problem: impl ToString) -> anyhow::Error {
    Usage(problem.to_string()).into()
}

/// Prints the error, if there is one, and returns the exit status.
pub(crate) fn report(result: Result<Outcome>) -> i32 {
    let error = match result {
        Ok(Outcome::Done) => return 0,
        Ok(Outcome::Partial) => return 3,
        Err(error) => error,
    };
    // A signal also breaks pipes and kills children, which is not worth telling. Nor is a reader
    // that has seen enough, as `head` soon has.
    if interrupt::has_come() {
        output::log::error(interrupt::Interrupted);
    } else if !output::stdout::reader_has_left() {
        output::log::error(&error);
    }
    if error.is::<Usage>() { 2 } else { 1 }
}

/// Ends the process if it is still there a few seconds after a signal, which is as safe as a crash.
/// One that `is_server` may have work to finish after the first, so only a second counts for it.
pub(crate) fn exit_if_stuck(is_server: bool) {
    tokio::spawn(async move {
        if is_server {
            interrupt::wait_for_second().await
        } else {
            interrupt::wait().await
        }
        tokio::time::sleep(TIME_TO_END).await;
        std::process::exit(report(Err(interrupt::Interrupted.into())));
    });
}
