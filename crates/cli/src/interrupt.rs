//! Lets the rest of the program wait for SIGINT and SIGTERM.

use std::{
    fs,
    future::poll_fn,
    pin::pin,
    sync::{
        Arc, LazyLock,
        atomic::{AtomicBool, Ordering},
    },
};

use anyhow::Result;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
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
    [SIGINT, SIGTERM].into_iter().try_for_each(listen_for)
}

/// Treats the loss of the terminal like the other two signals, unless `nohup` has said to ignore it.
pub(crate) fn listen_for_hangup() -> Result<()> {
    let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
    let ignored = status.lines().find_map(|line| line.strip_prefix("SigIgn:"));
    match ignored.and_then(|mask| u128::from_str_radix(mask.trim(), 16).ok()) {
        Some(mask) if mask & 1 << (SIGHUP - 1) == 0 => listen_for(SIGHUP),
        _ => Ok(()),
    }
}

fn listen_for(number: i32) -> Result<()> {
    let mut signals = signal(SignalKind::from_raw(number))?;
    signal_hook::flag::register(number, WAS_RECEIVED.clone())?;
    tokio::spawn(async move {
        while signals.recv().await.is_some() {
            WAS_RECEIVED.store(true, Ordering::SeqCst);
            // Both the shell and the kernel tell of one hangup, so that is never a second signal.
            if FIRST_SIGNAL.set(()).is_err() && number != SIGHUP {
                SECOND_SIGNAL.set(()).ok();
            }
        }
    });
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
