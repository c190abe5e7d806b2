//! The cryptography of a client-encrypted store: encrypting chunks, and signing and verifying
//! snapshots.
//!
//! Nothing here talks to a server. `docs/internals/client-encryption.md` explains the design.

pub(crate) mod chunks;
pub(crate) mod credential;
pub(crate) mod hash_tree;
pub(crate) mod secrets;
pub(crate) mod settings;
pub(crate) mod statement;
pub(crate) mod verifier;
