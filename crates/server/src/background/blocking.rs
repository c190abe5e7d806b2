//! Calls the store from a background task.

use std::{sync::Arc, time::Duration};

use sealstore_containers::{Error, Store};

/// How long a task waits before it tries a failed step again.
pub(super) const DELAY_AFTER_FAILURE: Duration = Duration::from_secs(600);

/// Runs `call` on one of the runtime's blocking threads, which leaves the core's workers to the
/// sessions. A failure is logged as "cannot `task` for now", and gives `None`.
pub(super) async fn call_store<T: Send + 'static>(
    store: &Arc<Store>,
    task: &str,
    call: fn(&Store) -> Result<T, Error>,
) -> Option<T> {
    let store = store.clone();
    let called = tokio::task::spawn_blocking(move || call(&store)).await.ok()?;
    called.inspect_err(|error| tracing::warn!("cannot {task} for now: {error}")).ok()
}
