//! Runs upkeep for a client, a step a job, and reports after each.

use alloc::{boxed::Box, vec, vec::Vec};

use sealstore_proto::v1::{self, Right, UpkeepStage, reply, request, upkeep::Task};

use super::{Caller, Work};
use crate::{ErrorCode, Result, require, upkeep::Run};

#[derive(Default)]
pub(super) struct Maintain {
    is_busy: bool,
    next: Option<Job>,
}

pub(super) enum Job {
    Start(v1::Upkeep),
    Step(Box<Run>),
}

impl Work for Maintain {
    type Job = Job;
    type Done = (Box<Run>, v1::UpkeepReport);

    fn admit(caller: &Caller<'_>) -> Result<()> {
        require(caller.access()?.1.has(Right::Maintain), ErrorCode::MissingRight)
    }

    fn has_room(&self) -> bool {
        !self.is_busy
    }

    fn accept(&mut self, request: request::Kind) -> Result<()> {
        let request::Kind::Upkeep(upkeep) = request else { return Err(ErrorCode::BadRequest) };
        (self.is_busy, self.next) = (true, Some(Job::Start(upkeep)));
        Ok(())
    }

    fn runnable(&self) -> usize {
        self.next.is_some().into()
    }

    fn take_job(&mut self) -> Option<Job> {
        self.next.take()
    }

    fn run(job: Job, caller: &Caller<'_>) -> Result<Self::Done> {
        Self::admit(caller)?;
        let mut run = match job {
            Job::Step(run) => run,
            Job::Start(upkeep) => {
                let (store, access) = caller.access()?;
                let skips_undo = matches!(upkeep.task, Some(Task::Collect(collect)) if collect.now);
                require(access.is_owner || !skips_undo, ErrorCode::MissingRight)?;
                Box::new(caller.instance.upkeep.start_for_client(store, upkeep, caller.now)?)
            }
        };
        let report = run.step()?;
        Ok((run, report))
    }

    fn finish(&mut self, (run, report): Self::Done) -> Vec<reply::Kind> {
        self.is_busy = report.stage() != UpkeepStage::Finished;
        self.next = self.is_busy.then_some(Job::Step(run));
        vec![reply::Kind::Report(report)]
    }
}
