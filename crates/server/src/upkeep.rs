//! Runs upkeep on a schedule, and keeps any upkeep out of the way of transfers.

use std::time::Duration;

use sealstore_proto::v1::{self, ErrorCode, upkeep::Task};
use tokio::time::{Instant, sleep};

use crate::{
    ByteSize, Daemon, Mode, Readiness,
    core::{self, Core},
    gate::Party,
    shared::Shared,
};

/// The clock is read again after this long, in case it was set or the machine slept.
const LONGEST_SLEEP: u64 = 60;

/// When a serving daemon collects garbage and then optimizes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Schedule {
    /// The time from one start to the next, in whole seconds.
    pub every: Duration,
    /// The first start after midnight, UTC, on 1 January 1970. With `every` a day, it is the time
    /// of day.
    pub offset: Duration,
}

impl Schedule {
    /// Starts `every` so long, from `offset` on.
    pub fn new(every: Duration, offset: Duration) -> Self {
        Self { every, offset }
    }

    fn next_after(self, now: u64) -> u64 {
        let every = self.every.as_secs().max(1);
        let since_last = (now % every + (every - self.offset.as_secs() % every)) % every;
        now.saturating_add(every - since_last)
    }
}

impl Shared {
    /// Takes a step of upkeep. While transfers run, it then rests for its share of the time.
    pub(crate) async fn throttled_for<T: Send + 'static>(
        &self,
        party: Party,
        step: impl FnOnce(&Core) -> core::Result<T> + Send + 'static,
    ) -> core::Result<T> {
        let timed = self.on_worker_for(party, move |core| {
            let start = Instant::now();
            Ok((step(core)?, start.elapsed()))
        });
        let ((done, took), share) = (timed.await?, u32::from(self.upkeep_share));
        if self.limits.transfers.is_in_use() {
            tokio::select! {
                () = sleep(took * (100 - share) / share) => {}
                () = self.stopping() => {}
            }
        }
        Ok(done)
    }
}

impl Daemon {
    /// Never resolves. Dropping it stops a run between two steps.
    pub(crate) async fn keep_schedule(&self) {
        let now = || core::now().unsigned_abs();
        while let Some(schedule) = self.shared.schedule.filter(|_| self.mode() == Mode::Normal) {
            let mut due = schedule.next_after(now());
            while let Some(left @ 1..) = due.checked_sub(now()) {
                due = due.min(schedule.next_after(now()));
                sleep(Duration::from_secs(left.min(LONGEST_SLEEP))).await;
            }
            if matches!(self.readiness(), Readiness::Ready { .. }) {
                self.tend("gc", Task::Collect(v1::Collect::default())).await;
                self.tend("optimize", Task::Optimize(v1::Optimize::default())).await;
            }
        }
        std::future::pending().await
    }

    async fn tend(&self, name: &str, task: Task) {
        let first = Some(v1::Upkeep { task: Some(task), dry_run: false });
        let mut next = first;
        loop {
            let start = next.take();
            match self.shared.throttled_for(Party::Host, move |core| core.tend(start)).await {
                Ok(tended) if !tended.is_finished => {}
                Ok(tended) if tended.waits_for_losses => {
                    return tracing::warn!(
                        "scheduled {name} keeps data that may belong to files which the store has lost; run `sealstore repair`, and put back the files that it names, or give them up with `sealstore gc --give-up-lost`"
                    );
                }
                Ok(tended) => {
                    let (wrote, removed) =
                        (ByteSize(tended.written_bytes), ByteSize(tended.removed_bytes));
                    return tracing::info!("scheduled {name} wrote {wrote} and removed {removed}");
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
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_next_start_is_always_ahead() {
        let [every, offset] = [24, 3].map(|hours| Duration::from_secs(hours * 3600));
        let next = |hour: u64| Schedule { every, offset }.next_after(hour * 3600) / 3600;
        assert_eq!([0, 2, 3, 4, 26, 27].map(next), [3, 3, 27, 27, 27, 51]);
    }
}
