//! Protects the store's files from decay: it verifies them slowly, and groups them into stripes.

use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

use bytesize::ByteSize;
use sealstore_containers::{ScrubStep, Store};
use tokio::time::{Instant, sleep};

use super::blocking::{DELAY_AFTER_FAILURE, call_store};

const DAY: Duration = Duration::from_secs(24 * 3600);
/// Each file is charged this much extra, since a disk could read that in the time of one seek.
const SEEK_BYTES: u64 = 32 << 10;
/// The scrubber first waits as if it had read this much, which leaves the disk to a starting daemon.
const HEAD_START_BYTES: u64 = 256 << 20;
/// An idle scrubber reads the clock again after this long, in case it has been set.
const LONGEST_SLEEP: Duration = Duration::from_secs(600);
const STRIPE_INTERVAL: Duration = Duration::from_secs(5);

/// Verifies and mends one object after another, reading no more than `daily_budget` in a day.
pub(crate) async fn scrub(store: &Arc<Store>, daily_budget: ByteSize) {
    let time_for = |bytes: u64| DAY.mul_f64(bytes as f64 / daily_budget.as_u64() as f64);
    let mut delay = time_for(HEAD_START_BYTES).min(LONGEST_SLEEP);
    loop {
        sleep(delay).await;
        let start = Instant::now();
        delay = match call_store(store, "scrub", |store| store.scrub(SystemTime::now())).await {
            Some(ScrubStep::Verified { bytes_read }) => {
                time_for(bytes_read + SEEK_BYTES).saturating_sub(start.elapsed())
            }
            Some(ScrubStep::Resting { rest }) => rest.min(LONGEST_SLEEP),
            None => DELAY_AFTER_FAILURE,
        };
    }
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
