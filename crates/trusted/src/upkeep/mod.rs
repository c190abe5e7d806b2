//! Upkeep: garbage collection, optimizing, checking and repairing, beside uploads and downloads.
//!
//! All read the log into a ledger, decide chunk by chunk, and then use one mechanism: write new
//! containers, and append an entry that moves chunks there. Every entry leaves a sound store, so a
//! run can stop anywhere. docs/upkeep.md has the reasoning.

mod audit;
mod check;
mod collect;
mod encode;
mod expire;
mod follow;
mod heal;
mod history;
mod inspect;
mod keeper;
mod ledger;
mod mend;
mod optimize;
mod pace;
mod paged;
mod places;
mod rebase;
mod rebuild;
mod recognise;
mod renumber;
mod repair;
mod rewriter;
mod roots;
mod shorten;
mod survey;
mod sweep;
mod walk;

use alloc::{boxed::Box, sync::Arc, vec::Vec};
use core::{
    mem,
    pin::Pin,
    sync::atomic::{AtomicBool, Ordering},
    task::{Context, Poll, Waker},
};

use sealstore_proto::{
    internal::{AuditEvent, Tend, Tended},
    v1::{self, UpkeepReport, UpkeepStage, reply, upkeep::Task},
};
use spin::Mutex;

pub(crate) use self::audit::Audience;
use self::{
    history::{Begun, History},
    pace::{Outbox, Pace},
};
use crate::{ErrorCode, Result, ids::TenantId, require, store::Store};

/// Sees to it that one run goes on at a time.
#[derive(Default)]
pub(crate) struct Upkeep {
    is_running: Arc<AtomicBool>,
    scheduled: Mutex<Option<Run>>,
    /// A client waits for the scheduled run to make way.
    is_wanted: AtomicBool,
    /// Backups wait for the log to be written anew, so a run that only looks has to end.
    must_yield: Arc<AtomicBool>,
    history: History,
}

type Work = Pin<Box<dyn Future<Output = Result<()>> + Send>>;

/// A run of upkeep. It is a future, so that it reads from top to bottom, yet needs no thread of
/// its own. Dropping it stops it.
pub(crate) struct Run {
    work: Option<Work>,
    outbox: Arc<Outbox>,
    store: Arc<Store>,
    /// Absent for a run that others may go on beside.
    is_running: Option<Arc<AtomicBool>>,
    /// Only in a tenant's check. Other runs go one at a time, and have their own budget.
    memory: Option<Arc<audit::Memory>>,
    begun: Option<Begun>,
    /// It is a repair that nobody has asked for.
    is_mending: bool,
    /// Only in a run that changes nothing, and that others have to wait for.
    must_yield: Option<Arc<AtomicBool>>,
}

impl Upkeep {
    pub(crate) fn last_runs(&self) -> Vec<v1::UpkeepRun> {
        self.history.runs()
    }

    pub(crate) fn start_for_client(
        &self,
        store: Arc<Store>,
        upkeep: v1::Upkeep,
        audience: Audience,
        only: Option<TenantId>,
        now: i64,
    ) -> Result<Run> {
        check(&store, &upkeep)?;
        // A rehearsal is not worth losing the schedule's work for.
        if upkeep.dry_run {
            return self.start(store, upkeep, audience, only, now);
        }
        self.is_wanted.store(true, Ordering::SeqCst);
        let mut scheduled = store.host.wait_for(&self.scheduled);
        self.is_wanted.store(false, Ordering::SeqCst);
        *scheduled = None;
        self.start(store, upkeep, audience, only, now)
    }

    /// Takes a step of the run that the host schedules.
    pub(crate) fn tend(&self, store: Arc<Store>, tend: Tend) -> Result<Tended> {
        store.clock.set(tend.now);
        let mut scheduled = store.host.wait_for(&self.scheduled);
        require(scheduled.as_ref().is_none_or(|run| !run.is_mending), ErrorCode::UpkeepRunning)?;
        let earlier = scheduled.take().filter(|_| tend.start.is_none());
        require(!self.is_wanted.load(Ordering::SeqCst), ErrorCode::UpkeepRunning)?;
        let run = match tend.start {
            Some(v1::Upkeep {
                task:
                    Some(
                        Task::Collect(v1::Collect { now: true, .. })
                        | Task::Check(_)
                        | Task::Repair(_),
                    ),
                ..
            }) => {
                return Err(ErrorCode::MissingRight);
            }
            Some(upkeep) => check(&store, &upkeep)
                .and_then(|()| self.start(store, upkeep, Audience::Nobody, None, tend.now))?,
            None => earlier.ok_or(ErrorCode::UpkeepRunning)?,
        };
        run.step_for_host(&mut scheduled)
    }

    /// Takes a step of the repair of what is suspected.
    pub(crate) fn mend(&self, store: Arc<Store>, now: i64) -> Result<Tended> {
        require(!store.is_read_only, ErrorCode::ReadOnly)?;
        store.clock.set(now);
        let mut scheduled = store.host.wait_for(&self.scheduled);
        require(!self.is_wanted.load(Ordering::SeqCst), ErrorCode::UpkeepRunning)?;
        // Mere healing is not worth losing the schedule's work for.
        let must_wait = |run: &Run| !run.is_mending && !store.look_for_damage(false).has_damage();
        require(!scheduled.as_ref().is_some_and(must_wait), ErrorCode::UpkeepRunning)?;
        let run = match scheduled.take().filter(|run| run.is_mending) {
            Some(run) => run,
            None => {
                let pace = Pace::new(false, now).quiet();
                let (outbox, work) =
                    (pace.outbox.clone(), Box::pin(mend::mend(store.clone(), pace)));
                let is_urgent = store.suspicion().records;
                let mut run = self.exclusive(store, outbox, work).inspect_err(|_| {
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
        store: Arc<Store>,
        upkeep: v1::Upkeep,
        audience: Audience,
        only: Option<TenantId>,
        now: i64,
    ) -> Result<Run> {
        let (mut pace, own) = (Pace::new(changes_nothing(&upkeep), now), store.clone());
        let outbox = pace.outbox.clone();
        let work: Work = match upkeep.task {
            Some(Task::Collect(task)) => Box::pin(mend::before(own, pace, move |store, pace| {
                collect::collect(store, pace, task, only, now)
            })),
            Some(Task::Optimize(task)) => Box::pin(mend::before(own, pace, move |store, pace| {
                optimize::optimize(store, pace, task.target)
            })),
            Some(Task::Check(task)) => {
                let marks = !upkeep.dry_run && !store.is_read_only;
                Box::pin(check::check(own, pace, share(task), audience, marks))
            }
            Some(Task::Repair(_)) => {
                pace.is_for_owner = audience == Audience::Owner;
                Box::pin(check::check(own, pace, 1.0, audience, false))
            }
            None => return Err(ErrorCode::BadRequest),
        };
        let mut run = self.exclusive(store, outbox, work)?;
        run.must_yield = changes_nothing(&upkeep).then(|| self.must_yield.clone());
        run.begun = self.history.begin(&upkeep, now);
        Ok(run)
    }

    /// A run that no other may go on beside.
    fn exclusive(&self, store: Arc<Store>, outbox: Arc<Outbox>, work: Work) -> Result<Run> {
        require(!self.is_running.swap(true, Ordering::SeqCst), ErrorCode::UpkeepRunning)?;
        self.must_yield.store(false, Ordering::SeqCst);
        let (work, is_running) = (Some(work), Some(self.is_running.clone()));
        Ok(Run {
            work,
            outbox,
            store,
            is_running,
            memory: None,
            begun: None,
            is_mending: false,
            must_yield: None,
        })
    }
}

fn changes_nothing(upkeep: &v1::Upkeep) -> bool {
    upkeep.dry_run || matches!(upkeep.task, Some(Task::Check(_)))
}

fn share(task: v1::Check) -> f64 {
    task.share.unwrap_or(1.0)
}

fn check(store: &Store, upkeep: &v1::Upkeep) -> Result<()> {
    require(!store.is_read_only || changes_nothing(upkeep), ErrorCode::ReadOnly)?;
    let mends_log = matches!(upkeep.task, Some(Task::Check(_) | Task::Repair(_)));
    require(mends_log || !store.log.is_broken(), ErrorCode::LogDamaged)?;
    let is_valid = upkeep.task.is_some_and(|task| match task {
        Task::Collect(task) => task.max_waste_percent() < 100,
        Task::Optimize(task) => (0.0..=1.0).contains(&task.target),
        Task::Check(task) => (0.0..=1.0).contains(&share(task)),
        Task::Repair(_) => true,
    });
    require(is_valid, ErrorCode::BadRequest)
}

impl Run {
    /// Checks one tenant's snapshots. It neither waits for other runs nor keeps them waiting.
    pub(crate) fn for_tenant(
        store: Arc<Store>,
        upkeep: v1::Upkeep,
        tenant: TenantId,
    ) -> Result<Self> {
        let Some(Task::Check(task)) = upkeep.task else { return Err(ErrorCode::MissingRight) };
        check(&store, &upkeep)?;
        store.host.forget_frames()?;
        let pace = Pace::new(true, 0);
        let outbox = pace.outbox.clone();
        let memory = Arc::new(audit::Memory::new(&store, share(task))?);
        let work = Box::pin(audit::check_tenant(store.clone(), pace, memory.clone(), tenant));
        Ok(Self {
            work: Some(work),
            outbox,
            store,
            is_running: None,
            memory: Some(memory),
            begun: None,
            is_mending: false,
            must_yield: None,
        })
    }

    pub(crate) fn is_for_tenant(&self) -> bool {
        self.is_running.is_none()
    }

    /// Lets go of what it can do without. It then goes on from where it was.
    pub(crate) fn free_memory(&self) {
        self.memory.iter().for_each(|memory| memory.free());
    }

    /// What the last step has found damaged.
    pub(crate) fn take_damage(&self) -> Vec<reply::Kind> {
        mem::take(&mut self.outbox.damage.lock())
    }

    /// What the last step has done that belongs in the audit log.
    pub(crate) fn take_events(&self) -> Vec<AuditEvent> {
        mem::take(&mut self.outbox.events.lock())
    }

    /// Works for a moment.
    pub(crate) fn step(&mut self) -> Result<UpkeepReport> {
        let must_yield = self.must_yield.as_ref().is_some_and(|it| it.load(Ordering::SeqCst));
        require(!must_yield, self.store.log_failure())?;
        let work = self.work.as_mut().ok_or(ErrorCode::Internal)?;
        if let Poll::Ready(outcome) = work.as_mut().poll(&mut Context::from_waker(Waker::noop())) {
            if let Some(begun) = self.begun.take() {
                let report = *self.outbox.report.lock();
                begun.end(&self.store, &report, outcome);
            }
            self.end();
            outcome?;
            self.outbox.report.lock().set_stage(UpkeepStage::Finished);
        }
        Ok(*self.outbox.report.lock())
    }

    /// Works for a moment, and goes back into its `slot` unless it has ended.
    fn step_for_host(mut self, slot: &mut Option<Self>) -> Result<Tended> {
        let report @ UpkeepReport { written_bytes, removed_bytes, waits_for_losses, .. } =
            self.step()?;
        let tended = Tended {
            is_finished: report.stage() == UpkeepStage::Finished,
            written_bytes,
            removed_bytes,
            events: self.take_events(),
            damaged_snapshots: report.findings.unwrap_or_default().damaged_snapshots,
            waits_for_losses,
        };
        *slot = (!tended.is_finished).then_some(self);
        Ok(tended)
    }

    fn end(&mut self) {
        self.work = None;
        if let Some(is_running) = self.is_running.take() {
            self.store.barrier.release();
            is_running.store(false, Ordering::SeqCst);
        }
    }
}

impl Drop for Run {
    fn drop(&mut self) {
        self.end();
    }
}
