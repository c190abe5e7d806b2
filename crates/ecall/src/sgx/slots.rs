//! Waits for one of an enclave's thread slots, where Intel's runtime would fail.

use std::sync::{Condvar, Mutex, PoisonError};

use super::lock;

#[derive(Default)]
pub(super) struct Slots {
    /// How many calls have left the enclave.
    departures: Mutex<u64>,
    departed: Condvar,
}

impl Slots {
    /// Repeats `attempt`, which returns `None` if it found no free slot and so did nothing.
    pub(super) fn enter<T>(&self, mut attempt: impl FnMut() -> Option<T>) -> T {
        loop {
            // Read first: whoever holds a slot during the attempt is counted after this.
            let seen = *lock(&self.departures);
            if let Some(outcome) = attempt() {
                *lock(&self.departures) += 1;
                self.departed.notify_all();
                return outcome;
            }
            let woken = self.departed.wait_while(lock(&self.departures), |now| *now == seen);
            drop(woken.unwrap_or_else(PoisonError::into_inner));
        }
    }
}
