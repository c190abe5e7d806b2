//! Lets the rest of the program wait for SIGINT and SIGTERM.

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
    sync::{RwLock, RwLockReadGuard, SetOnce},
};

/// The signal handler sets this itself, without waiting for the runtime. Ctrl-C also ends the
/// program that feeds a backup's pipe, and the backup must not take that for the end of its input
/// and commit.
static WAS_RECEIVED: LazyLock<Arc<AtomicBool>> = LazyLock::new(Arc::default);
static FIRST_SIGNAL: SetOnce<()> = SetOnce::const_new();
static SECOND_SIGNAL: SetOnce<()> = SetOnce::const_new();
static PENDING_CLEANUP: RwLock<()> = RwLock::const_new(());

#[derive(Debug, thiserror::Error)]
#[error("interrupted; run the command again to finish it")]
pub(crate) struct Interrupted;

pub(crate) fn listen() -> Result<()> {
    for number in [SIGINT, SIGTERM] {
        let mut signals = signal(SignalKind::from_raw(number))?;
        signal_hook::flag::register(number, WAS_RECEIVED.clone())?;
        tokio::spawn(async move {
            while signals.recv().await.is_some() {
                WAS_RECEIVED.store(true, Ordering::SeqCst);
                FIRST_SIGNAL.set(()).or_else(|_| SECOND_SIGNAL.set(())).ok();
            }
        });
    }
    Ok(())
}

pub(crate) fn was_received() -> bool {
    WAS_RECEIVED.load(Ordering::SeqCst)
}

/// Resolves once a signal has come.
pub(crate) async fn wait() {
    let mut heard = pin!(FIRST_SIGNAL.wait());
    poll_fn(|task| if was_received() { ().into() } else { heard.as_mut().poll(task).map(drop) })
        .await;
}

/// Resolves once a second signal has come.
pub(crate) async fn wait_for_second() {
    SECOND_SIGNAL.wait().await;
}

/// Runs `work`, and drops it when a signal comes.
pub(crate) async fn cancels<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    tokio::select! {
        biased;
        () = wait() => Err(Interrupted.into()),
        result = work => result,
    }
}

/// Until the result is dropped, one signal does not end the process, however long it takes to stop.
pub(crate) async fn postpone_exit() -> RwLockReadGuard<'static, ()> {
    PENDING_CLEANUP.read().await
}

/// Resolves once nothing [postpones the exit](postpone_exit), or a second signal has come.
pub(crate) async fn wait_for_cleanup() {
    tokio::select! {
        _ = PENDING_CLEANUP.write() => {}
        () = wait_for_second() => {}
    }
}
