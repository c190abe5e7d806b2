//! Tells a measurement of leakage which chunk is behind each thing that the host sees.
//!
//! That gives plaintext fingerprints away, so this module exists only with the `probe` feature, which
//! no enclave has. The measurement uses it to score its own guesses, on a scratch store.

use alloc::sync::Arc;

use sealstore_format::Fingerprint;

use crate::host::Host;

/// Is called with the SHA-256 of a chunk, and what has happened to that chunk.
pub type Listener = Arc<dyn Fn(&[u8; 32], Event) + Send + Sync>;

/// What has happened to a chunk.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event {
    /// A client has sent it, and not as a repeat of the one before.
    Sent,
    /// The host is about to be asked for it by this tag.
    Tag(u64),
    /// It is counted under this key.
    CountKey(u64),
}

impl Host {
    /// Tells the probe, if there is one, what has happened to the chunk with this `fingerprint`.
    pub fn reveal(&self, fingerprint: &Fingerprint, event: Event) {
        self.probe.iter().for_each(|listener| listener(&fingerprint.0, event));
    }
}
