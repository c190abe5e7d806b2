//! Starts runs of upkeep for clients and for the host's schedule, one at a time.

use alloc::{boxed::Box, sync::Arc, vec::Vec};
use core::sync::atomic::{AtomicBool, Ordering};

use sealstore_format::{ErrorCode, Result, TenantId, require};
use sealstore_proto::{
    internal::{Tend, Tended},
    v1::{self, upkeep::Task},
};
use spin::Mutex;

use crate::{
    check::Checker,
    collect::Collector,
    context::UpkeepContext,
    history::RunHistory,
    job::{UpkeepJob, Work},
    mend,
    optimize::Optimizer,
    pace::{Outbox, Pace},
    request::{changes_nothing, check_request, share},
    verdicts::Audience,
};

/// Sees to it that one run goes on at a time.
#[derive(Default)]
pub struct UpkeepScheduler {
    is_running: Arc<AtomicBool>,
    scheduled: Mutex<Option<UpkeepJob>>,
    /// A client waits for the scheduled run to make way.
    is_wanted: AtomicBool,
    /// Backups wait for the log to be written anew, so a run that only looks has to end.
    must_yield: Arc<AtomicBool>,
    history: RunHistory,
}

impl UpkeepScheduler {
    pub fn last_runs(&self) -> Vec<v1::UpkeepRun> {
        self.history.runs()
    }

    pub fn start_for_client(
        &self,
        cx: Arc<UpkeepContext>,
        upkeep: v1::Upkeep,
        audience: Audience,
        only: Option<TenantId>,
        now: i64,
    ) -> Result<UpkeepJob> {
        check_request(&cx.log, &upkeep)?;
        // A rehearsal is not worth losing the schedule's work for.
        if upkeep.dry_run {
            return self.start(cx, upkeep, audience, only, now);
        }
        self.is_wanted.store(true, Ordering::SeqCst);
        let mut scheduled = cx.log.host.wait_for(&self.scheduled);
        self.is_wanted.store(false, Ordering::SeqCst);
        *scheduled = None;
        self.start(cx, upkeep, audience, only, now)
    }

    /// Takes a step of the run that the host schedules.
    pub fn step_scheduled(&self, cx: Arc<UpkeepContext>, tend: Tend) -> Result<Tended> {
        cx.log.set_time(tend.now);
        let mut scheduled = cx.log.host.wait_for(&self.scheduled);
        require(scheduled.as_ref().is_none_or(|run| !run.is_mending), ErrorCode::UpkeepRunning)?;
        let earlier = scheduled.take().filter(|_| tend.start.is_none());
        require(!self.is_wanted.load(Ordering::SeqCst), ErrorCode::UpkeepRunning)?;
        let run = match tend.start {
            Some(v1::Upkeep {
                task:
                    Some(
                        Task::Collect(
                            v1::Collect { now: true, .. } | v1::Collect { gives_up_lost: true, .. },
                        )
                        | Task::Check(_)
                        | Task::Repair(_),
                    ),
                ..
            }) => {
                return Err(ErrorCode::MissingRight);
            }
            Some(upkeep) => check_request(&cx.log, &upkeep)
                .and_then(|()| self.start(cx, upkeep, Audience::Nobody, None, tend.now))?,
            None => earlier.ok_or(ErrorCode::UpkeepRunning)?,
        };
        run.step_for_host(&mut scheduled)
    }

    /// Takes a step of the repair of what is suspected.
    pub fn step_repair(&self, cx: Arc<UpkeepContext>, now: i64) -> Result<Tended> {
        require(!cx.log.is_read_only(), ErrorCode::ReadOnly)?;
        cx.log.set_time(now);
        let mut scheduled = cx.log.host.wait_for(&self.scheduled);
        require(!self.is_wanted.load(Ordering::SeqCst), ErrorCode::UpkeepRunning)?;
        // Mere healing is not worth losing the schedule's work for.
        let must_wait =
            |run: &UpkeepJob| !run.is_mending && !cx.log.look_for_damage(false).has_damage();
        require(!scheduled.as_ref().is_some_and(must_wait), ErrorCode::UpkeepRunning)?;
        let run = match scheduled.take().filter(|run| run.is_mending) {
            Some(run) => run,
            None => {
                let pace = Pace::new(false, now).quiet();
                let (outbox, work) = (pace.outbox.clone(), Box::pin(mend::mend(cx.clone(), pace)));
                let is_urgent = cx.log.suspects.current().records;
                let mut run = self.exclusive(cx, outbox, work).inspect_err(|_| {
                    self.must_yield.store(is_urgent, Ordering::SeqCst);
                })?;
                run.is_mending = true;
                run
            }
        };
        run.step_for_host(&mut scheduled)
    }

    /// Garbage collection forgets and purges the snapshots of `only` that tenant, if one is given.
    fn start(
        &self,
        cx: Arc<UpkeepContext>,
        upkeep: v1::Upkeep,
        audience: Audience,
        only: Option<TenantId>,
        now: i64,
    ) -> Result<UpkeepJob> {
        let (mut pace, own) = (Pace::new(changes_nothing(&upkeep), now), cx.clone());
        let outbox = pace.outbox.clone();
        let work: Work = match upkeep.task {
            Some(Task::Collect(task)) => Box::pin(mend::before(own, pace, move |cx, pace| {
                Collector::run(cx, pace, task, only, now)
            })),
            Some(Task::Optimize(task)) => Box::pin(mend::before(own, pace, move |cx, pace| {
                Optimizer::run(cx, pace, task.target)
            })),
            Some(Task::Check(task)) => {
                let marks = !upkeep.dry_run && !cx.log.is_read_only();
                Box::pin(Checker::run(own, pace, share(task), audience, marks))
            }
            Some(Task::Repair(_)) => {
                pace.is_for_owner = audience == Audience::Owner;
                Box::pin(Checker::run(own, pace, 1.0, audience, false))
            }
            None => return Err(ErrorCode::BadRequest),
        };
        let mut run = self.exclusive(cx, outbox, work)?;
        run.must_yield = changes_nothing(&upkeep).then(|| self.must_yield.clone());
        run.begun = self.history.begin(&upkeep, now);
        Ok(run)
    }

    fn exclusive(
        &self,
        cx: Arc<UpkeepContext>,
        outbox: Arc<Outbox>,
        work: Work,
    ) -> Result<UpkeepJob> {
        let run = UpkeepJob::exclusive(&self.is_running, cx, outbox, work)?;
        self.must_yield.store(false, Ordering::SeqCst);
        Ok(run)
    }
}
