//! Flow control and keep-alive messages for a session with a remote daemon.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, AtomicUsize, Ordering::SeqCst},
    },
    time::Duration,
};

use futures_util::{Stream, stream};
use sealstore_common::tunnel::{FIRST_CREDIT, MAX_TUNNEL_BYTES};
use sealstore_proto::v1::Tunnel;
use tokio::{sync::mpsc, time::timeout};

/// With the framing of gRPC and TLS, this just fits in two of the segments of 64 KiB that Linux sends.
const MESSAGE_BYTES: usize = MAX_TUNNEL_BYTES - (1 << 10);
const MIN_KEEP_ALIVE_MS: u64 = 100;
const MAX_KEEP_ALIVE_MS: u64 = 5000;

/// The number of bytes that the daemon has allowed a session to send.
pub(super) struct Credit {
    bytes: AtomicUsize,
    /// How long the session may be silent before it sends a keep-alive message.
    keep_alive_ms: AtomicU64,
}

impl Credit {
    pub(super) fn new() -> Arc<Self> {
        Arc::new(Self { bytes: FIRST_CREDIT.into(), keep_alive_ms: MIN_KEEP_ALIVE_MS.into() })
    }

    pub(super) fn set_idle_timeout(&self, milliseconds: Option<u64>) {
        let interval = milliseconds.map_or(MAX_KEEP_ALIVE_MS, |timeout| timeout / 4);
        self.keep_alive_ms.store(interval.clamp(MIN_KEEP_ALIVE_MS, MAX_KEEP_ALIVE_MS), SeqCst);
    }

    pub(super) fn is_spent(&self) -> bool {
        self.bytes.load(SeqCst) == 0
    }

    pub(super) fn add(&self, bytes: u32) {
        self.bytes.update(SeqCst, SeqCst, |own| own.saturating_add(bytes as usize));
    }

    /// Takes credit for up to `wanted` bytes, and returns how many the next message may have.
    pub(super) fn spend(&self, wanted: usize) -> usize {
        let wanted = wanted.min(MESSAGE_BYTES);
        self.bytes.update(SeqCst, SeqCst, |own| own.saturating_sub(wanted)).min(wanted)
    }

    /// Sends a keep-alive message in each pause of `outgoing`, which also returns unused credit so
    /// that other sessions can have it. The HTTP/2 connection polls this stream, so it works even
    /// while the session's caller is busy.
    pub(super) fn keep_alive(
        self: Arc<Self>,
        outgoing: mpsc::Receiver<Tunnel>,
    ) -> impl Stream<Item = Tunnel> + Send + 'static {
        stream::unfold((self, outgoing), |(credit, mut outgoing)| async move {
            let interval = Duration::from_millis(credit.keep_alive_ms.load(SeqCst));
            let message = timeout(interval, outgoing.recv()).await.unwrap_or_else(|_| {
                let unused =
                    credit.bytes.fetch_min(FIRST_CREDIT, SeqCst).saturating_sub(FIRST_CREDIT);
                Some(Tunnel { credit: unused as u32, ..Default::default() })
            });
            Some((message?, (credit, outgoing)))
        })
    }
}
