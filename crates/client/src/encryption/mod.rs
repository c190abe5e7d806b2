//! All that a client does because its store is client-encrypted. docs/client-encryption.md has the
//! design.

pub(crate) mod checker;
pub(crate) mod chunks;
pub(crate) mod credential;
pub(crate) mod hash_tree;
pub(crate) mod key_server;
pub(crate) mod key_source;
pub(crate) mod masked;
pub(crate) mod prover;
pub(crate) mod read_keys;
pub(crate) mod secrets;
pub(crate) mod settings;
pub(crate) mod statement;
