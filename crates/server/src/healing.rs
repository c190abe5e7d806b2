//! What a serving daemon does about damage by itself: it scrubs, keeps the stripes, and repairs.

use std::time::{Duration, SystemTime};

use sealstore_containers::{Error, ScrubStep, Store};
use tokio::time::{Instant, sleep};

use crate::{Daemon, Mode};

const DAY: Duration = Duration::from_secs(24 * 3600);
/// What finding a file costs a disk, as bytes that it could have read instead.
const SEEK_BYTES: u64 = 32 << 10;
/// The scrubber first waits as if it had read this much, which leaves the disk to a starting daemon.
const HEAD_START_BYTES: u64 = 256 << 20;
/// The clock is read again after this long, and a failed step is tried again.
const LONGEST_REST: Duration = Duration::from_secs(600);
const STRIPE_INTERVAL: Duration = Duration::from_secs(5);

impl Daemon {
    /// Never resolves.
    pub(crate) async fn keep_healing(&self) {
        if self.mode() == Mode::Normal {
            tokio::join!(self.scrub(), self.keep_stripes(), self.keep_mending());
        }
        std::future::pending().await
    }

    async fn scrub(&self) {
        let Some(budget) = self.shared.scrub_budget else { return };
        let time_for = |bytes: u64| DAY.mul_f64(bytes as f64 / budget.as_u64() as f64);
        let mut rest = time_for(HEAD_START_BYTES).min(LONGEST_REST);
        loop {
            sleep(rest).await;
            let start = Instant::now();
            rest = match self.on_store("scrub", |store| store.scrub(SystemTime::now())).await {
                Some(ScrubStep::Verified { bytes_read }) => {
                    time_for(bytes_read + SEEK_BYTES).saturating_sub(start.elapsed())
                }
                Some(ScrubStep::Resting { rest }) => rest.min(LONGEST_REST),
                None => LONGEST_REST,
            };
        }
    }

    async fn keep_stripes(&self) {
        loop {
            sleep(STRIPE_INTERVAL).await;
            if self.on_store("make stripes", Store::tend_stripes).await.is_none() {
                sleep(LONGEST_REST).await;
            }
        }
    }

    /// Not on a worker, since those are the sessions'. A failure is logged.
    pub(crate) async fn on_store<T: Send + 'static>(
        &self,
        task: &str,
        call: fn(&Store) -> Result<T, Error>,
    ) -> Option<T> {
        let daemon = self.clone();
        let called = tokio::task::spawn_blocking(move || call(daemon.store())).await.ok()?;
        called.inspect_err(|error| tracing::warn!("cannot {task} for now: {error}")).ok()
    }
}
