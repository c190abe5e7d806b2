//! Tells a measurement of leakage which chunk is behind each thing that the host sees.
//!
//! That gives plaintext fingerprints away, so this module exists only with the `probe` feature, which
//! no enclave has. The measurement uses it to score its own guesses, on a scratch store.

use alloc::sync::Arc;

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
