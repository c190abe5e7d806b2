//! The memory that all transfers share, as slots that they queue for.

use std::sync::atomic::{AtomicUsize, Ordering};

use tokio::{
    sync::{Semaphore, SemaphorePermit},
    time::Instant,
};

pub(crate) struct Budget {
    slots: Semaphore,
    size: usize,
    waiting: AtomicUsize,
}

pub(crate) struct Slot<'a> {
    _permit: Option<SemaphorePermit<'a>>,
    pub(crate) since: Instant,
}

/// Counts a waiter for as long as it lives, also if its future is dropped.
struct Waiting<'a>(&'a AtomicUsize);

impl Budget {
    pub(crate) fn new(slots: usize) -> Self {
        Self { slots: Semaphore::new(slots), size: slots, waiting: AtomicUsize::new(0) }
    }

    /// First come, first served.
    pub(crate) async fn slot(&self) -> Slot<'_> {
        self.waiting.fetch_add(1, Ordering::Relaxed);
        let _waiting = Waiting(&self.waiting);
        Slot { _permit: self.slots.acquire().await.ok(), since: Instant::now() }
    }

    pub(crate) fn is_in_use(&self) -> bool {
        self.slots.available_permits() < self.size
    }

    pub(crate) fn is_contended(&self) -> bool {
        self.waiting.load(Ordering::Relaxed) > 0
    }
}

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Ordering::Relaxed);
    }
}
