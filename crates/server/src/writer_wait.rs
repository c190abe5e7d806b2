//! Waits for another writer to be done with the store.

use std::{
    sync::{Arc, Mutex, MutexGuard, PoisonError, Weak},
    thread,
    time::{Duration, Instant},
};

use sealstore_containers::{Location, OpenError, Store};

/// The delay between two attempts on a bucket, each of which costs some requests.
const BUCKET_RETRY_DELAY: Duration = Duration::from_secs(1);
/// A writer in this process may belong to the caller and so never finish. It is only waited for
/// until it has had the store for this long.
const OWN_WRITER_TIMEOUT: Duration = Duration::from_secs(10);

/// The stores that this process writes, each with the time at which it opened them.
static OWN_WRITERS: Mutex<Vec<(Location, Weak<Instant>)>> = Mutex::new(Vec::new());

/// Records that this process is a store's writer, until it is dropped.
pub(crate) struct OwnWriter {
    _start: Arc<Instant>,
}

impl OwnWriter {
    pub(crate) fn begin(store: &Location) -> Self {
        let start = Arc::new(Instant::now());
        own_writers().push((store.resolved(), Arc::downgrade(&start)));
        Self { _start: start }
    }
}

/// Calls `open` again while the store is busy and `keep_waiting` returns true. `open` itself waits
/// half a second for the lock, so this does not spin.
pub(crate) fn open_when_free(
    store: &Location,
    open: impl Fn() -> Result<Store, OpenError>,
    keep_waiting: impl Fn() -> bool,
) -> Result<Store, OpenError> {
    let mut has_waited = false;
    loop {
        let shown = match open() {
            Err(OpenError::Busy(shown)) if has_old_own_writer(store) => {
                return Err(OpenError::InUse(shown));
            }
            Err(OpenError::Busy(shown)) if keep_waiting() => shown,
            opened => return opened,
        };
        if !std::mem::replace(&mut has_waited, true) {
            tracing::warn!("waiting for another command to finish with {shown:?}");
        }
        if store.folder().is_none() {
            thread::sleep(BUCKET_RETRY_DELAY);
        }
    }
}

fn has_old_own_writer(store: &Location) -> bool {
    let store = store.resolved();
    let is_old = |start: Arc<Instant>| start.elapsed() > OWN_WRITER_TIMEOUT;
    own_writers().iter().any(|(own, start)| *own == store && start.upgrade().is_some_and(is_old))
}

fn own_writers() -> MutexGuard<'static, Vec<(Location, Weak<Instant>)>> {
    let mut writers = OWN_WRITERS.lock().unwrap_or_else(PoisonError::into_inner);
    writers.retain(|(_, start)| start.strong_count() > 0);
    writers
}
