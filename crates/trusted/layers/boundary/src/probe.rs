//! Tells a measurement of leakage which chunk is behind each thing that the host sees.
//!
//! That gives plaintext fingerprints away, so this module exists only with the `probe` feature, which
//! no enclave has. The measurement uses it to score its own guesses, on a scratch store.

use alloc::sync::Arc;

use sealstore_format::Fingerprint;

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

/// Passes events on to a listener, if there is one.
#[derive(Clone, Default)]
pub struct Probe(pub Option<Listener>);

impl Probe {
    /// Reports [`Event::Sent`] for each of these chunks.
    pub fn sent(&self, chunks: &[Fingerprint]) {
        chunks.iter().for_each(|chunk| self.report(chunk, Event::Sent));
    }

    /// Reports [`Event::Tag`].
    pub fn tagged(&self, chunk: &Fingerprint, tag: u64) {
        self.report(chunk, Event::Tag(tag));
    }

    /// Reports [`Event::CountKey`].
    pub fn counted(&self, chunk: &Fingerprint, key: u64) {
        self.report(chunk, Event::CountKey(key));
    }

    fn report(&self, chunk: &Fingerprint, event: Event) {
        self.0.iter().for_each(|listener| listener(&chunk.0, event));
    }
}
