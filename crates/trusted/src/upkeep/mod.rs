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
mod run;
mod shorten;
mod survey;
mod sweep;
mod walk;

use alloc::{boxed::Box, sync::Arc, vec::Vec};
use core::sync::atomic::{AtomicBool, Ordering};

use sealstore_proto::{
    internal::{Tend, Tended},
    v1::{self, upkeep::Task},
};
use spin::Mutex;

pub(crate) use self::{audit::Audience, run::Run};
use self::{
    history::History,
    pace::{Outbox, Pace},
    run::Work,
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

    fn exclusive(&self, store: Arc<Store>, outbox: Arc<Outbox>, work: Work) -> Result<Run> {
        let run = Run::exclusive(&self.is_running, store, outbox, work)?;
        self.must_yield.store(false, Ordering::SeqCst);
        Ok(run)
    }
}

fn changes_nothing(upkeep: &v1::Upkeep) -> bool {
    upkeep.dry_run || matches!(upkeep.task, Some(Task::Check(_)))
}

fn share(task: v1::Check) -> f64 {
    task.share.unwrap_or(1.0)
}

/// Whether it may run on a log that has lost entries.
pub(crate) fn runs_past_gap(upkeep: &v1::Upkeep) -> bool {
    matches!(upkeep.task, Some(Task::Check(_) | Task::Repair(_)))
}

fn check(store: &Store, upkeep: &v1::Upkeep) -> Result<()> {
    require(!store.is_read_only || changes_nothing(upkeep), ErrorCode::ReadOnly)?;
    require(runs_past_gap(upkeep) || !store.log.is_broken(), ErrorCode::LogDamaged)?;
    let is_valid = upkeep.task.is_some_and(|task| match task {
        Task::Collect(task) => task.max_waste_percent() < 100,
        Task::Optimize(task) => (0.0..=1.0).contains(&task.target),
        Task::Check(task) => (0.0..=1.0).contains(&share(task)),
        Task::Repair(_) => true,
    });
    require(is_valid, ErrorCode::BadRequest)
}
