//! Lets a read-only daemon on a bucket rest while it has no clients, since each look costs requests.
//!
//! What a resting daemon knows of the policy and the keys may be a minute old. So a client that
//! arrives wakes it, and waits until it has looked.

use std::{sync::Arc, time::Duration};

use tokio::{
    sync::{Notify, watch},
    time::timeout,
};

/// A resting daemon still looks this often, so that its probes and metrics follow the store.
const LONGEST_REST: Duration = Duration::from_secs(60);
/// A client waits no longer than this for a look, which takes a minute during an outage.
const LONGEST_WAIT: Duration = Duration::from_secs(5);

#[derive(Default)]
pub(crate) struct ReaderRest {
    /// This is true from the start of a rest until the look after it has ended.
    is_resting: watch::Sender<bool>,
    wake: Notify,
    /// Each open session holds a clone.
    sessions: Arc<()>,
}

impl ReaderRest {
    /// Keeps the daemon from beginning a rest, for as long as the result is kept.
    pub(crate) fn prevent(&self) -> Arc<()> {
        self.sessions.clone()
    }

    /// Ends any rest, and resolves once the daemon has looked at the log.
    pub(crate) async fn end(&self) {
        let mut is_resting = self.is_resting.subscribe();
        if *is_resting.borrow_and_update() {
            self.wake.notify_waiters();
            timeout(LONGEST_WAIT, is_resting.changed()).await.ok();
        }
    }

    /// Rests, unless a session is open. The caller then looks, and calls [`Self::note_looked`].
    pub(crate) async fn take(&self) {
        if Arc::strong_count(&self.sessions) == 1 {
            let woken = self.wake.notified();
            self.is_resting.send_replace(true);
            timeout(LONGEST_REST, woken).await.ok();
        }
    }

    pub(crate) fn note_looked(&self) {
        self.is_resting.send_if_modified(std::mem::take);
    }
}
