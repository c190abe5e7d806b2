//! How the last run of each task has ended. It is forgotten when the core stops.

use alloc::{collections::BTreeMap, sync::Arc, vec::Vec};

use sealstore_proto::v1::{self, UpkeepReport, UpkeepRun, UpkeepTask, upkeep::Task};
use spin::Mutex;

use crate::Result;

#[derive(Clone, Default)]
pub(super) struct History(Arc<Mutex<BTreeMap<UpkeepTask, UpkeepRun>>>);

/// A run that the history is to hear of.
pub(super) struct Begun {
    history: History,
    task: UpkeepTask,
    began: i64,
}

impl History {
    pub(super) fn begin(&self, upkeep: &v1::Upkeep, began: i64) -> Option<Begun> {
        let task = match upkeep.task.filter(|_| !upkeep.dry_run)? {
            Task::Collect(_) => UpkeepTask::Gc,
            Task::Optimize(_) => UpkeepTask::Optimize,
            Task::Check(_) => UpkeepTask::Check,
            Task::Repair(_) => UpkeepTask::Repair,
        };
        Some(Begun { history: self.clone(), task, began })
    }

    pub(super) fn runs(&self) -> Vec<UpkeepRun> {
        self.0.lock().values().copied().collect()
    }
}

impl Begun {
    pub(super) fn end(self, report: &UpkeepReport, outcome: Result<()>) {
        let findings = report.findings.unwrap_or_default();
        let run = UpkeepRun {
            task: self.task.into(),
            began: self.began,
            failure: outcome.err().map(|code| v1::Failure { code: code.into() }),
            written_bytes: report.written_bytes,
            removed_bytes: report.removed_bytes,
            damaged_snapshots: findings.damaged_snapshots,
            damaged_objects: findings.damaged_objects,
        };
        self.history.0.lock().insert(self.task, run);
    }
}
