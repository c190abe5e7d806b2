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

/// Each commit of a volume or a journal leaves three small files, which only gc merges or deletes. So
/// gc does not wait for the schedule after this many.
const MOST_VOLUME_COMMITS: u64 = 16 << 10;

/// Skips the runs that fall due while the store is blank or locked.
pub(crate) async fn run_scheduled_upkeep(
    schedule: Schedule,
    throttle: &UpkeepThrottle,
    view: watch::Receiver<HostView>,
) {
    let now = || unix_time().unsigned_abs();
    let mut commits = VolumeCommits::default();
    loop {
        let mut due = schedule.next_after(now());
        while let Some(left @ 1..) = due.checked_sub(now()) {
            due = due.min(schedule.next_after(now()));
            sleep(Duration::from_secs(left.min(LONGEST_SLEEP))).await;
            if view.borrow().is_ready()
                && let Ok(count) = throttle.run(Party::Host, |core| core.volume_commits()).await
                && commits.call_for_gc(count)
            {
                run_task(throttle, "gc", Task::Collect(v1::Collect::default())).await;
            }
        }
        if view.borrow().is_ready() {
            run_task(throttle, "gc", Task::Collect(v1::Collect::default())).await;
            run_task(throttle, "optimize", Task::Optimize(v1::Optimize::default())).await;
        }
    }
}

#[derive(Default)]
struct VolumeCommits {
    /// The count when it last called for gc.
    collected: u64,
}

impl VolumeCommits {
    fn call_for_gc(&mut self, count: u64) -> bool {
        // The count starts over when the core is opened again.
        let is_due = count.checked_sub(self.collected).unwrap_or(count) >= MOST_VOLUME_COMMITS;
        self.collected = if is_due { count } else { self.collected.min(count) };
        is_due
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_16_384_commits_call_for_gc_once_also_after_the_core_was_opened_again() {
        let mut commits = VolumeCommits::default();
        let counts = [16_383, 16_384, 32_767, 40_000, 0, 16_383, 16_384];
        let expected = [false, true, false, true, false, false, true];
        assert_eq!(counts.map(|count| commits.call_for_gc(count)), expected);
    }
}
