//! One run of upkeep, as whoever drives it sees it: steps, each followed by a report.

use alloc::{boxed::Box, sync::Arc, vec::Vec};
use core::{
    mem,
    sync::atomic::{AtomicBool, Ordering},
    task::{Context, Poll, Waker},
};

use sealstore_format::{ErrorCode, Result, require};
use sealstore_proto::{
    internal::{AuditEvent, UpkeepStepped},
    v1::{UpkeepReport, UpkeepStage, reply},
};

use crate::{context::UpkeepContext, progress::Outbox, run_history::StartedRun, verdicts};

pub(crate) type RunFuture = core::pin::Pin<Box<dyn Future<Output = Result<()>> + Send>>;

/// A run of upkeep. It is a future, so that it reads from top to bottom, yet needs no thread of
/// its own. Dropping it stops it.
pub struct UpkeepJob {
    work: Option<RunFuture>,
    outbox: Arc<Outbox>,
    cx: Arc<UpkeepContext>,
    /// The scheduler's flag, which this clears when it ends. A tenant's check has none.
    pub(crate) is_running: Option<Arc<AtomicBool>>,
    /// Only a tenant's check has these. Other runs go one at a time, and have their own budget.
    pub(crate) caches: Option<Arc<verdicts::TenantCaches>>,
    pub(crate) started: Option<StartedRun>,
    /// It is the automatic repair.
    pub(crate) is_repair: bool,
    /// A run that changes nothing, yet keeps others waiting, fails once this is set.
    pub(crate) must_yield: Option<Arc<AtomicBool>>,
}

impl UpkeepJob {
    pub(crate) fn new(cx: Arc<UpkeepContext>, outbox: Arc<Outbox>, work: RunFuture) -> Self {
        let (is_running, caches, started, is_repair, must_yield) = Default::default();
        Self { work: Some(work), outbox, cx, is_running, caches, started, is_repair, must_yield }
    }

    /// Whether it only checks one tenant's snapshots.
    pub fn is_for_tenant(&self) -> bool {
        self.is_running.is_none()
    }

    /// Lets go of what it can do without. It then goes on from where it was.
    pub fn free_memory(&self) {
        self.caches.iter().for_each(|caches| caches.free());
    }

    /// What the last step has found damaged.
    pub fn take_damage(&self) -> Vec<reply::Kind> {
        mem::take(&mut self.outbox.damage.lock())
    }

    /// What the last step has done that belongs in the audit log.
    pub fn take_events(&self) -> Vec<AuditEvent> {
        mem::take(&mut self.outbox.events.lock())
    }

    /// Works for a moment.
    pub fn step(&mut self) -> Result<UpkeepReport> {
        let must_yield = self.must_yield.as_ref().is_some_and(|it| it.load(Ordering::SeqCst));
        require(!must_yield, self.cx.log.failure())?;
        let work = self.work.as_mut().ok_or(ErrorCode::Internal)?;
        if let Poll::Ready(outcome) = work.as_mut().poll(&mut Context::from_waker(Waker::noop())) {
            if let Some(started) = self.started.take() {
                let report = *self.outbox.report.lock();
                started.end(&self.cx.log, &report, outcome);
            }
            self.end();
            outcome?;
            self.outbox.report.lock().set_stage(UpkeepStage::Finished);
        }
        Ok(*self.outbox.report.lock())
    }

    /// Works for a moment, and goes back into its `slot` unless it has ended.
    pub(crate) fn step_for_host(mut self, slot: &mut Option<Self>) -> Result<UpkeepStepped> {
        let report = self.step()?;
        let stepped = UpkeepStepped {
            is_finished: report.stage() == UpkeepStage::Finished,
            written_bytes: report.written_bytes,
            removed_bytes: report.removed_bytes,
            events: self.take_events(),
            damaged_snapshots: report.findings.unwrap_or_default().damaged_snapshots,
            waits_for_losses: report.waits_for_losses,
            was_full_pass: report.was_full_pass,
            ledger_was_wrong: report.ledger_was_wrong,
        };
        *slot = (!stepped.is_finished).then_some(self);
        Ok(stepped)
    }

    fn end(&mut self) {
        self.work = None;
        if let Some(is_running) = self.is_running.take() {
            self.cx.pins.release();
            self.cx.is_gc_behind.store(false, Ordering::SeqCst);
            is_running.store(false, Ordering::SeqCst);
        }
    }
}

impl Drop for UpkeepJob {
    fn drop(&mut self) {
        self.end();
    }
}
