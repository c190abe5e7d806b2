//! How much a session may send to a remote daemon, and what it sends while it has nothing to say.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, AtomicUsize, Ordering::SeqCst},
    },
    time::Duration,
};

use futures_util::{Stream, stream};
use sealstore_proto::{
    limits::{FIRST_CREDIT, MAX_TUNNEL_BYTES},
    v1::Tunnel,
};
use tokio::{sync::mpsc, time::timeout};

const SHORTEST_REST_MS: u64 = 100;
const LONGEST_REST_MS: u64 = 5000;

pub(super) struct Credit {
    bytes: AtomicUsize,
    /// How long the session may be silent.
    rest_ms: AtomicU64,
}

impl Credit {
    pub(super) fn new() -> Arc<Self> {
        Arc::new(Self { bytes: FIRST_CREDIT.into(), rest_ms: SHORTEST_REST_MS.into() })
    }

    pub(super) fn set_idle_timeout(&self, milliseconds: Option<u64>) {
        let rest = milliseconds.map_or(LONGEST_REST_MS, |timeout| timeout / 4);
        self.rest_ms.store(rest.clamp(SHORTEST_REST_MS, LONGEST_REST_MS), SeqCst);
    }

    pub(super) fn is_spent(&self) -> bool {
        self.bytes.load(SeqCst) == 0
    }

    pub(super) fn add(&self, bytes: u32) {
        self.bytes.update(SeqCst, SeqCst, |own| own.saturating_add(bytes as usize));
    }

    /// How many of `wanted` bytes the next message may have.
    pub(super) fn spend(&self, wanted: usize) -> usize {
        let wanted = wanted.min(MAX_TUNNEL_BYTES);
        self.bytes.update(SeqCst, SeqCst, |own| own.saturating_sub(wanted)).min(wanted)
    }

    /// Fills each pause in `outgoing` with a message that keeps the session alive, and gives spare
    /// credit back for others to use. The connection polls this, whatever the session's owner does.
    pub(super) fn keep_alive(
        self: Arc<Self>,
        outgoing: mpsc::Receiver<Tunnel>,
    ) -> impl Stream<Item = Tunnel> + Send + 'static {
        stream::unfold((self, outgoing), |(credit, mut outgoing)| async move {
            let rest = Duration::from_millis(credit.rest_ms.load(SeqCst));
            let message = timeout(rest, outgoing.recv()).await.unwrap_or_else(|_| {
                let spare =
                    credit.bytes.fetch_min(FIRST_CREDIT, SeqCst).saturating_sub(FIRST_CREDIT);
                Some(Tunnel { credit: spare as u32, ..Default::default() })
            });
            Some((message?, (credit, outgoing)))
        })
    }
}
