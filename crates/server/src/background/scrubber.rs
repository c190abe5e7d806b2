//! Protects the store's files from decay: it verifies them slowly, and groups them into stripes.

use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

use bytesize::ByteSize;
use sealstore_containers::{ScrubStep, SizeEstimate, Store};
use tokio::time::{Instant, sleep};

use super::blocking::{DELAY_AFTER_FAILURE, call_store};

const DAY: Duration = Duration::from_secs(24 * 3600);
/// Each file is charged this much extra, since a disk could read that in the time of one seek.
const SEEK_BYTES: u64 = 32 << 10;
/// The scrubber first waits as if it had read this much, which leaves the disk to a starting daemon.
const HEAD_START_BYTES: u64 = 256 << 20;
/// An idle scrubber reads the clock again after this long, in case it has been set.
const LONGEST_SLEEP: Duration = Duration::from_secs(600);
/// A round also covers the log and the stripes, the store grows meanwhile, and its size is a guess.
const ROUND_MARGIN: f64 = 1.25;
const STRIPE_INTERVAL: Duration = Duration::from_secs(5);

/// Verifies and mends one object after another. It reads `least_budget` in a day, or as much more
/// as it takes to go round the store in a `period`.
pub(crate) async fn scrub(store: &Arc<Store>, least_budget: ByteSize, period: Option<Duration>) {
    let time_at = |budget: f64, bytes: u64| DAY.mul_f64(bytes as f64 / budget);
    let (mut budget, mut next_estimate) = (least_budget.as_u64() as f64, Instant::now());
    let mut delay = time_at(budget, HEAD_START_BYTES).min(LONGEST_SLEEP);
    loop {
        sleep(delay).await;
        if let Some(period) = period.filter(|_| Instant::now() >= next_estimate)
            && let Some(size) = call_store(store, "measure the store", Store::estimate_size).await
        {
            budget = daily_bytes(size, period).max(least_budget.as_u64() as f64);
            next_estimate = Instant::now() + DAY;
        }
        let start = Instant::now();
        delay = match call_store(store, "scrub", |store| store.scrub(SystemTime::now())).await {
            Some(ScrubStep::Verified { bytes_read }) => {
                time_at(budget, bytes_read + SEEK_BYTES).saturating_sub(start.elapsed())
            }
            Some(ScrubStep::Resting { rest }) => rest.min(LONGEST_SLEEP),
            None => DELAY_AFTER_FAILURE,
        };
    }
}

/// What has to be read in a day to go round a store of this size in a `period`.
fn daily_bytes(size: SizeEstimate, period: Duration) -> f64 {
    let charged = size.bytes as f64 + size.containers as f64 * SEEK_BYTES as f64;
    ROUND_MARGIN * charged / period.div_duration_f64(DAY)
}

/// Makes parity for new containers, if the store has stripes.
pub(crate) async fn keep_stripes(store: &Arc<Store>) {
    loop {
        sleep(STRIPE_INTERVAL).await;
        if call_store(store, "make stripes", Store::tend_stripes).await.is_none() {
            sleep(DELAY_AFTER_FAILURE).await;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Settings;

    #[test]
    fn the_default_goes_round_a_folder_in_a_month_and_reads_little_of_a_bucket() {
        let mut size = SizeEstimate::default();
        (size.containers, size.bytes) = (50_000_000, 100 << 40);
        let days = |settings: Settings| {
            size.bytes as f64 / daily_bytes(size, settings.scrub_period.unwrap())
        };
        assert!((20.0..30.0).contains(&days(Settings::default())));
        assert!((700.0..1000.0).contains(&days(Settings::for_bucket())));
        assert!(Settings::for_bucket().scrub_budget.is_some());
    }
}
