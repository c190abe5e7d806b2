//! What is left to do on the stripes.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use parking_lot::Mutex;

use crate::ObjectId;

/// If more containers than this are waiting, the queue is dropped and a scan finds them instead.
const MAX_QUEUED: usize = 1 << 16;

#[derive(Default)]
pub(crate) struct Backlog {
    /// New containers that are in no stripe yet.
    queue: Mutex<Vec<ObjectId>>,
    /// Whether the stripes are known to lack nothing but the queue and the removals.
    is_scanned: AtomicBool,
    /// Whether containers have been removed since the stripes last followed such removals.
    has_removals: AtomicBool,
    /// Whether any work has been added since the store was opened.
    was_changed: AtomicBool,
    /// Whether any work has been added since [`Backlog::take_busy`] was last called.
    is_busy: AtomicBool,
    is_hurried: AtomicBool,
}

impl Backlog {
    pub(crate) fn push(&self, container: ObjectId) {
        let mut queue = self.queue.lock();
        if queue.len() >= MAX_QUEUED {
            queue.clear();
            self.request_scan();
        }
        queue.push(container);
        self.note_change();
    }

    pub(crate) fn request_scan(&self) {
        self.set_scanned(false);
        self.note_change();
    }

    pub(super) fn note_removals(&self) {
        self.has_removals.store(true, SeqCst);
        self.note_change();
    }

    /// Says that a renewal begins which leaves nothing out. A change meanwhile asks for another.
    pub(super) fn begin_catching_up(&self) {
        self.has_removals.store(false, SeqCst);
        self.set_scanned(true);
    }

    /// Whether nothing is left to do but the queue.
    pub(super) fn is_caught_up(&self) -> bool {
        self.is_scanned() && !self.has_removals.load(SeqCst)
    }

    pub(crate) fn set_scanned(&self, is_scanned: bool) {
        self.is_scanned.store(is_scanned, SeqCst);
    }

    /// Ends any long work on the stripes, and lets no more begin.
    pub(crate) fn hurry(&self) {
        self.is_hurried.store(true, SeqCst);
    }

    /// Takes the oldest containers off the queue, as many as make whole groups of `group`.
    pub(super) fn take(&self, group: usize) -> Vec<ObjectId> {
        let mut queue = self.queue.lock();
        let count = queue.len() - queue.len() % group;
        queue.drain(..count).collect()
    }

    pub(super) fn queued(&self) -> Vec<ObjectId> {
        self.queue.lock().clone()
    }

    pub(super) fn clear(&self) {
        self.queue.lock().clear();
    }

    /// Whether any work has been added since the last call.
    pub(super) fn take_busy(&self) -> bool {
        self.is_busy.swap(false, SeqCst)
    }

    pub(super) fn is_scanned(&self) -> bool {
        self.is_scanned.load(SeqCst)
    }

    pub(super) fn was_changed(&self) -> bool {
        self.was_changed.load(SeqCst)
    }

    pub(crate) fn is_hurried(&self) -> bool {
        self.is_hurried.load(SeqCst)
    }

    fn note_change(&self) {
        self.was_changed.store(true, SeqCst);
        self.is_busy.store(true, SeqCst);
    }
}
