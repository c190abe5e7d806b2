//! SIGINT and SIGTERM.

use std::{
    future::poll_fn,
    pin::pin,
    sync::{
        Arc, LazyLock,
        atomic::{AtomicBool, Ordering},
    },
};

use anyhow::Result;
use signal_hook::consts::{SIGINT, SIGTERM};
use tokio::{
    signal::unix::{SignalKind, signal},
    sync::SetOnce,
};

/// Set by the handler itself. Ctrl-C also ends whatever feeds a backup's pipe, and that early end
/// of input must not be committed while the runtime has yet to hear of the signal.
static HAS_COME: LazyLock<Arc<AtomicBool>> = LazyLock::new(Arc::default);
static HEARD: SetOnce<()> = SetOnce::const_new();
static HEARD_AGAIN: SetOnce<()> = SetOnce::const_new();

#[derive(Debug, thiserror::Error)]
#[error("interrupted; run the command again to finish it")]
pub(crate) struct Interrupted;

pub(crate) fn listen() -> Result<()> {
    for number in [SIGINT, SIGTERM] {
        let mut signals = signal(SignalKind::from_raw(number))?;
        signal_hook::flag::register(number, HAS_COME.clone())?;
        tokio::spawn(async move {
            while signals.recv().await.is_some() {
                HAS_COME.store(true, Ordering::SeqCst);
                HEARD.set(()).or_else(|_| HEARD_AGAIN.set(())).ok();
            }
        });
    }
    Ok(())
}

pub(crate) fn has_come() -> bool {
    HAS_COME.load(Ordering::SeqCst)
}

/// Resolves once a signal has come.
pub(crate) async fn wait() {
    let mut heard = pin!(HEARD.wait());
    poll_fn(|task| if has_come() { ().into() } else { heard.as_mut().poll(task).map(drop) }).await;
}

/// Resolves once a second signal has come.
pub(crate) async fn wait_for_second() {
    HEARD_AGAIN.wait().await;
}

/// Runs `work`, and drops it when a signal comes.
pub(crate) async fn cancels<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    tokio::select! {
        biased;
        () = wait() => Err(Interrupted.into()),
        result = work => result,
    }
}
