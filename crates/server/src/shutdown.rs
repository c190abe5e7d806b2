//! The two stages in which a server stops.
//!
//! While it is *draining*, it takes no new clients and lets running sessions go on. Once it is
//! *stopping*, it ends those too.

use tokio::sync::watch;

/// Clones share their state.
#[derive(Clone, Default)]
pub(crate) struct Shutdown {
    is_draining: watch::Sender<bool>,
    /// Each [`BusyGuard`] holds a receiver, so this sender also knows when the last one is gone.
    is_stopping: watch::Sender<bool>,
}

/// Keeps [`Shutdown::idle`] waiting until it is dropped. Each session and each ECall has one.
pub(crate) struct BusyGuard {
    _receiver: watch::Receiver<bool>,
}

impl Shutdown {
    pub(crate) fn begin_draining(&self) {
        self.is_draining.send_replace(true);
    }

    pub(crate) fn stop_now(&self) {
        self.begin_draining();
        self.is_stopping.send_replace(true);
    }

    pub(crate) fn is_draining(&self) -> bool {
        *self.is_draining.borrow()
    }

    pub(crate) fn is_stopping(&self) -> bool {
        *self.is_stopping.borrow()
    }

    pub(crate) fn busy_guard(&self) -> BusyGuard {
        BusyGuard { _receiver: self.is_stopping.subscribe() }
    }

    /// Resolves once the server is draining.
    pub(crate) async fn draining(&self) {
        self.is_draining.subscribe().wait_for(|&is_draining| is_draining).await.ok();
    }

    /// Resolves once the server is stopping.
    pub(crate) async fn stopping(&self) {
        self.is_stopping.subscribe().wait_for(|&is_stopping| is_stopping).await.ok();
    }

    /// Resolves once no session or ECall is left.
    pub(crate) async fn idle(&self) {
        self.is_stopping.closed().await;
    }
}
