//! `--limit-upload` for `replicate`.

use std::{
    sync::{Mutex, PoisonError},
    thread,
    time::{Duration, Instant},
};

use crate::options::values::Rate;

/// Keeps a run to `--limit-upload` on average. Each object still goes at full speed.
pub(super) struct UploadLimiter {
    rate: Rate,
    /// The time at which the bytes so far would have been sent, at exactly that rate.
    due: Mutex<Instant>,
}

impl UploadLimiter {
    pub(super) fn new(rate: Rate) -> Self {
        Self { rate, due: Mutex::new(Instant::now()) }
    }

    pub(super) fn sleep_after(&self, bytes: u64) {
        // The lock is held during the sleep, so that the other jobs wait too.
        let mut due = self.due.lock().unwrap_or_else(PoisonError::into_inner);
        let cost = Duration::from_secs_f64(bytes as f64 / self.rate.0.get() as f64);
        let now = Instant::now();
        *due = now.max(*due + cost);
        thread::sleep(*due - now);
    }
}
