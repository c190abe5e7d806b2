//! The keys that a client has, and the files in which they are kept.
//!
//! Nothing here talks to a server.

pub(crate) mod escrow_key;
pub(crate) mod identity;
mod key_file;
pub(crate) mod owner_key;
pub(crate) mod read_keys;
