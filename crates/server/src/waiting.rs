//! Waits for another writer to be done with the store.

use std::{
    sync::{Arc, Mutex, MutexGuard, PoisonError, Weak},
    thread,
    time::{Duration, Instant},
};

use sealstore_containers::{Location, OpenError, Store};

/// Between two attempts on a bucket, each of which costs some requests.
const BUCKET_REST: Duration = Duration::from_secs(1);
/// A writer in this same process may be the caller's own, which it would wait for in vain.
const LONGEST_OWN_TURN: Duration = Duration::from_secs(10);

/// The stores that this process writes, each with the time at which it opened them.
static OWN_TURNS: Mutex<Vec<(Location, Weak<Instant>)>> = Mutex::new(Vec::new());

/// Says that this process writes a store, until it is dropped.
pub(crate) struct Turn {
    _start: Arc<Instant>,
}

impl Turn {
    pub(crate) fn begin(store: &Location) -> Self {
        let start = Arc::new(Instant::now());
        own_turns().push((store.resolved(), Arc::downgrade(&start)));
        Self { _start: start }
    }
}

/// Calls `open` for as long as it finds the store busy and the caller `goes_on`. Each such call
/// takes half a second.
pub(crate) fn open_in_turn(
    store: &Location,
    open: impl Fn() -> Result<Store, OpenError>,
    goes_on: impl Fn() -> bool,
) -> Result<Store, OpenError> {
    let mut has_waited = false;
    loop {
        let shown = match open() {
            Err(OpenError::Busy(shown)) if is_kept_here(store) => {
                return Err(OpenError::InUse(shown));
            }
            Err(OpenError::Busy(shown)) if goes_on() => shown,
            opened => return opened,
        };
        if !std::mem::replace(&mut has_waited, true) {
            tracing::warn!("waiting for another command to finish with {shown:?}");
        }
        if store.folder().is_none() {
            thread::sleep(BUCKET_REST);
        }
    }
}

fn is_kept_here(store: &Location) -> bool {
    let store = store.resolved();
    let is_old = |start: Arc<Instant>| start.elapsed() > LONGEST_OWN_TURN;
    own_turns().iter().any(|(own, start)| *own == store && start.upgrade().is_some_and(is_old))
}

fn own_turns() -> MutexGuard<'static, Vec<(Location, Weak<Instant>)>> {
    let mut turns = OWN_TURNS.lock().unwrap_or_else(PoisonError::into_inner);
    turns.retain(|(_, start)| start.strong_count() > 0);
    turns
}
