//! Runs blocking work beside the async runtime.

use tokio::sync::oneshot;

use crate::{Error, Result};

/// Runs `work` on a new thread. Tokio's blocking pool would not do, because a runtime waits for
/// that when it shuts down, and a read of standard input may never return.
pub(crate) fn spawn<T: Send + 'static, F: FnOnce() -> Result<T> + Send + 'static>(
    work: F,
) -> impl Future<Output = Result<T>> + use<T, F> {
    let (sender, result) = oneshot::channel();
    // If the thread cannot start, the sender is dropped, and so the future fails.
    let _ = std::thread::Builder::new().name("sealstore-agent".into()).spawn(move || {
        let _ = sender.send(work());
    });
    async { result.await.unwrap_or(Err(Error::WorkerLost)) }
}
