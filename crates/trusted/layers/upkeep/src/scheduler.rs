//! Starts runs of upkeep for clients and for the host's schedule, one at a time.

use alloc::{boxed::Box, sync::Arc, vec::Vec};
use core::sync::atomic::{AtomicBool, Ordering};

use sealstore_format::{ErrorCode, Reason, Result, TenantId, require};
use sealstore_proto::{
    internal::{StepUpkeep, UpkeepStepped},
    v1::{self, upkeep::Task},
};
use spin::Mutex;

use crate::{
    automatic_repair::{repair_before, repair_suspects},
    check::Checker,
    collect::Collector,
    context::UpkeepContext,
    job::{RunFuture, UpkeepJob},
    optimize::Optimizer,
    progress::Reporter,
    request::{changes_nothing, check_request, host_may_start, share},
    resume::with_saved_ledger,
    run_history::RunHistory,
    verdicts::{self, Audience},
};

/// Sees to it that one run goes on at a time.
pub struct UpkeepScheduler {
    cx: Arc<UpkeepContext>,
    is_running: Arc<AtomicBool>,
    scheduled: Mutex<Option<UpkeepJob>>,
    /// A client waits for the scheduled run to make way.
    is_wanted: AtomicBool,
    /// Backups wait for the log to be written anew, so a run that only looks has to end.
    must_yield: Arc<AtomicBool>,
    history: RunHistory,
}

impl UpkeepScheduler {
    /// A scheduler with nothing running.
    pub fn new(cx: UpkeepContext) -> Self {
        let (is_running, scheduled, is_wanted, must_yield, history) = Default::default();
        Self { cx: Arc::new(cx), is_running, scheduled, is_wanted, must_yield, history }
    }

    /// How the last run of each task has ended. From before this start, only failures are known.
    pub fn last_runs(&self) -> Vec<v1::UpkeepRun> {
        let (mut runs, mut failed) = (self.history.runs(), self.cx.log.failed_runs());
        failed.retain(|failed| runs.iter().all(|run| run.task != failed.task));
        runs.extend(failed);
        runs
    }

    /// Starts a client's run. Unless it is a dry run, it ends the scheduled one.
    pub fn start_for_client(
        &self,
        upkeep: v1::Upkeep,
        audience: Audience,
        only: Option<TenantId>,
        now: i64,
    ) -> Result<UpkeepJob> {
        check_request(&self.cx.log, &upkeep)?;
        // A dry run is not worth losing the schedule's work for.
        if upkeep.dry_run {
            return self.start(upkeep, audience, only, now);
        }
        self.is_wanted.store(true, Ordering::SeqCst);
        let mut scheduled = self.cx.log.host.wait_for(&self.scheduled);
        self.is_wanted.store(false, Ordering::SeqCst);
        *scheduled = None;
        self.start(upkeep, audience, only, now)
    }

    /// Checks one tenant's snapshots. It neither waits for other runs nor keeps them waiting.
    pub fn start_for_tenant(&self, upkeep: v1::Upkeep, tenant: TenantId) -> Result<UpkeepJob> {
        let Some(Task::Check(task)) = upkeep.task else { return Err(ErrorCode::MissingRight) };
        let cx = &self.cx;
        check_request(&cx.log, &upkeep)?;
        cx.log.host.forget_frames()?;
        let progress = Reporter::new(true, 0);
        let outbox = progress.outbox.clone();
        let caches = Arc::new(verdicts::TenantCaches::new(&cx.log.host, share(task))?);
        let work = Box::pin(verdicts::check_tenant(cx.clone(), progress, caches.clone(), tenant));
        let mut run = UpkeepJob::new(cx.clone(), outbox, work);
        run.caches = Some(caches);
        Ok(run)
    }

    /// Takes a step of the run that the host schedules.
    pub fn step_scheduled(&self, step: StepUpkeep) -> Result<UpkeepStepped> {
        self.cx.log.set_time(step.now);
        let mut scheduled = self.cx.log.host.wait_for(&self.scheduled);
        require(scheduled.as_ref().is_none_or(|run| !run.is_repair), ErrorCode::UpkeepRunning)?;
        let earlier = scheduled.take().filter(|_| step.start.is_none());
        require(!self.is_wanted.load(Ordering::SeqCst), ErrorCode::UpkeepRunning)?;
        let run = match step.start {
            Some(upkeep) => {
                require(host_may_start(&upkeep), ErrorCode::MissingRight)?;
                check_request(&self.cx.log, &upkeep)?;
                self.start(upkeep, Audience::Nobody, None, step.now)?
            }
            None => earlier.ok_or(ErrorCode::UpkeepRunning)?,
        };
        run.step_for_host(&mut scheduled)
    }

    /// Whether a `gc` is running that the store has outgrown, so that it should not be held back.
    /// That lasts until its end, or each run would leave the next a larger store.
    pub fn is_gc_behind(&self) -> bool {
        self.cx.is_gc_behind.load(Ordering::SeqCst)
    }

    /// Does the work that the present step has set aside, until there is none.
    pub fn help(&self) {
        while self.cx.side_work.help() {}
    }

    /// Takes a step of the automatic repair.
    pub fn step_repair(&self, now: i64) -> Result<UpkeepStepped> {
        require(!self.cx.log.is_read_only(), ErrorCode::ReadOnly)?;
        self.cx.log.set_time(now);
        let mut scheduled = self.cx.log.host.wait_for(&self.scheduled);
        require(!self.is_wanted.load(Ordering::SeqCst), ErrorCode::UpkeepRunning)?;
        // Mere healing is not worth losing the schedule's work for.
        let must_wait =
            |run: &UpkeepJob| !run.is_repair && !self.cx.log.look_for_damage(false).has_damage();
        require(!scheduled.as_ref().is_some_and(must_wait), ErrorCode::UpkeepRunning)?;
        let run = match scheduled.take().filter(|run| run.is_repair) {
            Some(run) => run,
            None => {
                let progress = Reporter::new(false, now).quiet();
                let outbox = progress.outbox.clone();
                let is_urgent = self.cx.log.suspects.current().records;
                let work = Box::pin(repair_suspects(self.cx.clone(), progress, false));
                let mut run = self
                    .exclusive(UpkeepJob::new(self.cx.clone(), outbox, work))
                    .inspect_err(|_| self.must_yield.store(is_urgent, Ordering::SeqCst))?;
                run.is_repair = true;
                run
            }
        };
        run.step_for_host(&mut scheduled)
    }

    /// Garbage collection forgets and purges the snapshots of `only` that tenant, if one is given.
    fn start(
        &self,
        upkeep: v1::Upkeep,
        audience: Audience,
        only: Option<TenantId>,
        now: i64,
    ) -> Result<UpkeepJob> {
        let (mut progress, own) = (Reporter::new(changes_nothing(&upkeep), now), self.cx.clone());
        let outbox = progress.outbox.clone();
        let work: RunFuture = match upkeep.task {
            Some(Task::Collect(task)) => {
                let collector = Collector { task, only, is_full: upkeep.full };
                let collect = move |cx, progress, start| collector.run(cx, progress, start);
                let collect = move |cx, progress| with_saved_ledger(cx, progress, collect);
                Box::pin(repair_before(own, progress, collect))
            }
            Some(Task::Optimize(task)) => {
                let optimize = move |cx, progress, start| {
                    Optimizer::run(cx, progress, start, task.target, upkeep.full)
                };
                let optimize = move |cx, progress| with_saved_ledger(cx, progress, optimize);
                Box::pin(repair_before(own, progress, optimize))
            }
            Some(Task::Check(task)) => {
                let marks_damage = !upkeep.dry_run && !self.cx.log.is_read_only();
                Box::pin(Checker { share: share(task), audience, marks_damage }.run(own, progress))
            }
            Some(Task::Repair(_)) => {
                progress.is_for_owner = audience == Audience::Owner;
                Box::pin(Checker { share: 1.0, audience, marks_damage: false }.run(own, progress))
            }
            None => return Err(Reason::BadOption.into()),
        };
        let mut run = self.exclusive(UpkeepJob::new(self.cx.clone(), outbox, work))?;
        run.must_yield = changes_nothing(&upkeep).then(|| self.must_yield.clone());
        run.started = self.history.begin(&upkeep, now);
        Ok(run)
    }

    /// Makes `run` the one that goes on, unless another does.
    fn exclusive(&self, mut run: UpkeepJob) -> Result<UpkeepJob> {
        require(!self.is_running.swap(true, Ordering::SeqCst), ErrorCode::UpkeepRunning)?;
        run.is_running = Some(self.is_running.clone());
        self.must_yield.store(false, Ordering::SeqCst);
        Ok(run)
    }
}
