//! Cuts a run into steps, and keeps its report.

use alloc::{string::String, sync::Arc, vec::Vec};
use core::{future::poll_fn, mem, task::Poll};

use sealstore_proto::{
    internal::AuditEvent,
    v1::{DamagedObject, Findings, ObjectState, UpkeepReport, UpkeepStage, reply},
};
use spin::{Mutex, MutexGuard};

/// Effort is counted in bytes handled. A step takes some tenths of a second at most.
const STEP_EFFORT: usize = 8 << 20;
/// What a call to the host counts as.
pub(crate) const READ_EFFORT: usize = 32 << 10;

/// What a run has to tell whoever drives it.
#[derive(Default)]
pub(crate) struct Outbox {
    pub(crate) report: Mutex<UpkeepReport>,
    /// The damage that this step has found.
    pub(crate) damage: Mutex<Vec<reply::Kind>>,
    pub(crate) events: Mutex<Vec<AuditEvent>>,
}

/// Keeps a run's report, and ends each step once that has spent its effort.
#[derive(Clone, Default)]
pub(crate) struct Reporter {
    pub(crate) is_dry_run: bool,
    /// The owner has asked for a repair, and so accepts that what cannot be found is missing.
    pub(crate) is_for_owner: bool,
    /// When the run began, by the host's clock.
    pub(crate) now: i64,
    /// Nobody has asked what is damaged, so no object is named.
    is_quiet: bool,
    pub(crate) outbox: Arc<Outbox>,
    effort: usize,
}

impl Reporter {
    pub(crate) fn new(is_dry_run: bool, now: i64) -> Self {
        Self { is_dry_run, now, ..Default::default() }
    }

    /// A copy for a part of the same run that names no damage.
    pub(crate) fn quiet(&self) -> Self {
        Self { is_quiet: true, ..self.clone() }
    }

    pub(crate) fn report(&self) -> MutexGuard<'_, UpkeepReport> {
        self.outbox.report.lock()
    }

    pub(crate) fn note(&self, change: impl FnOnce(&mut Findings)) {
        change(self.report().findings.get_or_insert_default());
    }

    /// Sends `damage` ahead of the next report.
    pub(crate) async fn tell(&mut self, damage: reply::Kind) {
        self.outbox.damage.lock().extend((!self.is_quiet).then_some(damage));
        self.spend(STEP_EFFORT / 16).await;
    }

    /// Names an object, or a part of the log, that is not sound.
    pub(crate) async fn tell_object(&mut self, name: String, state: ObjectState) {
        self.tell(reply::Kind::DamagedObject(DamagedObject { name, state: state.into() })).await;
    }

    /// Ends the step, so that no later failure keeps `event` from the audit log.
    pub(crate) async fn record(&mut self, event: AuditEvent) {
        if !self.is_dry_run && !event.snapshots.is_empty() {
            self.outbox.events.lock().push(event);
            self.spend(STEP_EFFORT).await;
        }
    }

    /// Each stage starts a step, so that whoever watches sees it.
    pub(crate) async fn begin(&mut self, stage: UpkeepStage, total: u64) {
        {
            let mut report = self.report();
            (report.stage, report.stage_done, report.stage_total) = (stage.into(), 0, total);
        }
        self.spend(STEP_EFFORT).await;
    }

    pub(crate) fn advance(&self, done: u64) {
        let mut report = self.report();
        report.stage_done = report.stage_done.saturating_add(done).min(report.stage_total);
    }

    /// Counts one more item of the stage as done, at the cost of `effort`.
    pub(crate) async fn finish_item(&mut self, effort: usize) {
        self.advance(1);
        self.spend(effort).await;
    }

    /// Ends the step if it has done enough.
    pub(crate) async fn spend(&mut self, effort: usize) {
        self.effort = self.effort.saturating_add(effort);
        let mut is_due = self.effort >= STEP_EFFORT;
        if is_due {
            self.effort = 0;
        }
        poll_fn(|_| if mem::take(&mut is_due) { Poll::Pending } else { Poll::Ready(()) }).await;
    }
}
