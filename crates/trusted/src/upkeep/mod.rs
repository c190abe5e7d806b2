//! Upkeep: garbage collection and optimizing, beside uploads and downloads.
//!
//! Both read the log into a ledger, decide chunk by chunk, and then use one mechanism: write new
//! containers, and append an entry that moves chunks there. Every entry leaves a sound store, so a
//! run can stop anywhere. docs/upkeep.md has the reasoning.

mod collect;
mod encode;
mod expire;
mod follow;
mod keeper;
mod ledger;
mod optimize;
mod pace;
mod paged;
mod rebase;
mod rewriter;
mod shorten;
mod survey;
mod sweep;
mod walk;

use alloc::{boxed::Box, sync::Arc};
use core::{
    pin::Pin,
    sync::atomic::{AtomicBool, Ordering},
    task::{Context, Poll, Waker},
};

use sealstore_proto::{
    internal::{Tend, Tended},
    v1::{self, UpkeepReport, UpkeepStage, upkeep::Task},
};
use spin::Mutex;

use self::pace::Pace;
use crate::{ErrorCode, Result, require, store::Store};

/// Sees to it that one run goes on at a time.
#[derive(Default)]
pub(crate) struct Upkeep {
    is_running: Arc<AtomicBool>,
    scheduled: Mutex<Option<Run>>,
    /// A client waits for the scheduled run to make way.
    is_wanted: AtomicBool,
}

/// A run of upkeep. It is a future, so that it reads from top to bottom, yet needs no thread of
/// its own. Dropping it stops it.
pub(crate) struct Run {
    work: Option<Pin<Box<dyn Future<Output = Result<()>> + Send>>>,
    report: Arc<Mutex<UpkeepReport>>,
    store: Arc<Store>,
    is_running: Arc<AtomicBool>,
}

impl Upkeep {
    pub(crate) fn start_for_client(
        &self,
        store: Arc<Store>,
        upkeep: v1::Upkeep,
        now: i64,
    ) -> Result<Run> {
        check(&store, &upkeep)?;
        // A rehearsal is not worth losing the schedule's work for.
        if upkeep.dry_run {
            return self.start(store, upkeep, now);
        }
        self.is_wanted.store(true, Ordering::SeqCst);
        let mut scheduled = store.host.wait_for(&self.scheduled);
        self.is_wanted.store(false, Ordering::SeqCst);
        *scheduled = None;
        self.start(store, upkeep, now)
    }

    /// Takes a step of the run that the host schedules.
    pub(crate) fn tend(&self, store: Arc<Store>, tend: Tend) -> Result<Tended> {
        let mut scheduled = store.host.wait_for(&self.scheduled);
        let earlier = scheduled.take().filter(|_| tend.start.is_none());
        require(!self.is_wanted.load(Ordering::SeqCst), ErrorCode::UpkeepRunning)?;
        let mut run = match tend.start {
            Some(v1::Upkeep {
                task: Some(Task::Collect(v1::Collect { now: true, .. })), ..
            }) => {
                return Err(ErrorCode::MissingRight);
            }
            Some(upkeep) => {
                check(&store, &upkeep).and_then(|()| self.start(store, upkeep, tend.now))?
            }
            None => earlier.ok_or(ErrorCode::UpkeepRunning)?,
        };
        let report @ UpkeepReport { written_bytes, removed_bytes, .. } = run.step()?;
        let is_finished = report.stage() == UpkeepStage::Finished;
        *scheduled = (!is_finished).then_some(run);
        Ok(Tended { is_finished, written_bytes, removed_bytes })
    }

    fn start(&self, store: Arc<Store>, upkeep: v1::Upkeep, now: i64) -> Result<Run> {
        let (pace, own) = (Pace::new(upkeep.dry_run), store.clone());
        let report = pace.shared_report();
        let work: Pin<Box<dyn Future<Output = _> + Send>> = match upkeep.task {
            Some(Task::Collect(task)) => Box::pin(collect::collect(own, pace, task, now)),
            Some(Task::Optimize(task)) => Box::pin(optimize::optimize(own, pace, task.target)),
            None => return Err(ErrorCode::BadRequest),
        };
        require(!self.is_running.swap(true, Ordering::SeqCst), ErrorCode::UpkeepRunning)?;
        Ok(Run { work: Some(work), report, store, is_running: self.is_running.clone() })
    }
}

fn check(store: &Store, upkeep: &v1::Upkeep) -> Result<()> {
    require(!store.is_read_only || upkeep.dry_run, ErrorCode::ReadOnly)?;
    let is_valid = upkeep.task.is_some_and(|task| match task {
        Task::Collect(task) => task.max_waste_percent() < 100,
        Task::Optimize(task) => (0.0..=1.0).contains(&task.target),
    });
    require(is_valid, ErrorCode::BadRequest)
}

impl Run {
    /// Works for a moment.
    pub(crate) fn step(&mut self) -> Result<UpkeepReport> {
        let work = self.work.as_mut().ok_or(ErrorCode::Internal)?;
        if let Poll::Ready(outcome) = work.as_mut().poll(&mut Context::from_waker(Waker::noop())) {
            self.end();
            outcome?;
            self.report.lock().set_stage(UpkeepStage::Finished);
        }
        Ok(*self.report.lock())
    }

    fn end(&mut self) {
        if self.work.take().is_some() {
            self.store.barrier.release();
            self.is_running.store(false, Ordering::SeqCst);
        }
    }
}

impl Drop for Run {
    fn drop(&mut self) {
        self.end();
    }
}
