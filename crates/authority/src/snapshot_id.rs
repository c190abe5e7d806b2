//! The ids of signed snapshots, which the writer and the core must each work out alike.
//!
//! Both have a say in them. So a writer cannot take the id of a snapshot that exists, and a daemon
//! cannot have two snapshots signed with one id.

use alloc::{format, string::String};

use sealstore_proto::limits::RECOVERED_TAG;

use crate::Digest;

/// What the ids of one session come from: the nonce of its `Hello`, and the salt of its `Welcome`.
pub fn seed(nonce: &[u8; 32], salt: &[u8; 32]) -> Digest {
    Digest::of(&[b"sealstore id seed v1", nonce, salt])
}

/// The id of a session's new snapshot or volume, after it has made `earlier` ones.
pub fn signed(seed: &Digest, earlier: u64) -> [u8; 16] {
    Digest::of(&[b"sealstore snapshot id v1", seed.as_bytes(), &earlier.to_be_bytes()]).prefix()
}

/// The id under which a repair lists a snapshot that was signed with `id`, and that the log has lost.
pub fn recovered(id: &[u8]) -> [u8; 16] {
    Digest::of(&[b"sealstore recovered id v1", id]).prefix()
}

/// The name of any recovered snapshot. Each has its own, so that no rule of retention forgets one for
/// another. It has no digits, which could be taken for a date or for the start of an id.
pub fn recovered_name(id: &[u8; 16]) -> String {
    let halves = id.iter().take(5).flat_map(|byte| [byte >> 4, byte & 15]);
    format!("{RECOVERED_TAG}-{}", halves.map(|half| char::from(b'k' + half)).collect::<String>())
}
