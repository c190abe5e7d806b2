//! Runs `gc` and `optimize` on a schedule.

use std::time::Duration;

use bytesize::ByteSize;
use sealstore_proto::v1::{self, ErrorCode, upkeep::Task};
use tokio::{sync::watch, time::sleep};

use crate::{
    clock::unix_time, fairness::Party, host_view::HostView, schedule::Schedule,
    upkeep_throttle::UpkeepThrottle,
};

/// The clock is read again after this many seconds, in case it was set or the machine slept.
const LONGEST_SLEEP: u64 = 60;

/// Skips the runs that fall due while the store is blank or locked.
pub(crate) async fn run_scheduled_upkeep(
    schedule: Schedule,
    throttle: &UpkeepThrottle,
    view: watch::Receiver<HostView>,
) {
    let now = || unix_time().unsigned_abs();
    loop {
        let mut due = schedule.next_after(now());
        while let Some(left @ 1..) = due.checked_sub(now()) {
            due = due.min(schedule.next_after(now()));
            sleep(Duration::from_secs(left.min(LONGEST_SLEEP))).await;
        }
        if view.borrow().is_ready() {
            run_task(throttle, "gc", Task::Collect(v1::Collect::default())).await;
            run_task(throttle, "optimize", Task::Optimize(v1::Optimize::default())).await;
        }
    }
}

/// Runs `task` to its end and logs the result. If a client's upkeep displaces it, it starts again.
async fn run_task(throttle: &UpkeepThrottle, name: &str, task: Task) {
    let first = Some(v1::Upkeep { task: Some(task), ..Default::default() });
    let mut next = first;
    loop {
        let start = next.take();
        match throttle.run(Party::Host, move |core| core.step_scheduled_upkeep(start)).await {
            Ok(step) if !step.is_finished => {}
            Ok(step) if step.waits_for_losses => {
                return tracing::warn!(
                    "scheduled {name} keeps data that may belong to files which the store has lost; run `sealstore repair`, and put back the files that it names, or give them up with `sealstore gc --give-up-lost`"
                );
            }
            Ok(step) => {
                let (wrote, removed) = (ByteSize(step.written_bytes), ByteSize(step.removed_bytes));
                if step.ledger_was_wrong {
                    tracing::warn!(
                        "a full pass has found the ledger of earlier runs to be wrong, and has replaced it; run `sealstore check`"
                    );
                }
                let pass = if step.was_full_pass { ", in a full pass" } else { "" };
                return tracing::info!(
                    "scheduled {name} wrote {wrote} and removed {removed}{pass}"
                );
            }
            Err(ErrorCode::UpkeepRunning) => {
                if start.is_none() {
                    tracing::info!("scheduled {name} makes way for a client's upkeep");
                }
                sleep(Duration::from_secs(LONGEST_SLEEP)).await;
                next = first;
            }
            Err(code) => {
                return tracing::error!(
                    "scheduled {name} failed with {}; run `sealstore {name}` to learn more",
                    code.as_str_name()
                );
            }
        }
    }
}
