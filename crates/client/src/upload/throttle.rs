//! Keeps an upload under its rate limit.

use std::{num::NonZeroU64, time::Duration};

use tokio::time::Instant;

/// After a pause, the upload may catch up by at most this much time's worth of bytes.
const BURST: Duration = Duration::from_millis(250);

pub(super) struct Throttle {
    bytes_per_second: NonZeroU64,
    free_at: Instant,
}

impl Throttle {
    pub(super) fn new(bytes_per_second: NonZeroU64) -> Self {
        Self { bytes_per_second, free_at: Instant::now() }
    }

    /// The size of message that keeps the flow smooth.
    pub(super) fn burst_bytes(&self) -> usize {
        (self.bytes_per_second.get() as f64 * BURST.as_secs_f64()) as usize
    }

    /// Waits until `bytes` more may be sent.
    pub(super) async fn admit(&mut self, bytes: usize) {
        let now = Instant::now();
        let cost = Duration::from_secs_f64(bytes as f64 / self.bytes_per_second.get() as f64);
        self.free_at = self.free_at.max(now.checked_sub(BURST).unwrap_or(now)) + cost;
        tokio::time::sleep_until(self.free_at).await;
    }
}
