//! Who owns a store and what they have signed: the rules that the trusted core, the daemon and
//! the client must all apply alike.
//!
//! This crate never reads a clock, a file or the network, and never sees a backup. It serves
//! sealstore's own crates; programs use the types that `sealstore-client` re-exports.

#![no_std]
#![forbid(unsafe_code)]

extern crate alloc;

pub mod certificate;
mod der;
pub mod encryption;
pub mod escrow;
pub mod exposure;
mod header;
mod hex_ids;
pub mod masks;
mod owners;
pub mod policy;
pub mod privacy;
pub mod renewal;
pub mod retention;
mod secret;
mod signing;
pub mod snapshot_id;
pub mod tags;
pub mod tls;

pub use header::{KeyHeader, keyring_digest, report_data};
pub use hex_ids::{Digest, KeyId, StoreId};
pub use owners::{OwnerChain, OwnerPublicKey};
pub use secret::Secret;
pub use signing::{Context, PublicKey, SigningKey, verified_signers};

/// A key, signature or signed document breaks a rule. The text says which, and holds no input.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Invalid(pub &'static str);

fn require(holds: bool, rule: &'static str) -> Result<(), Invalid> {
    if holds { Ok(()) } else { Err(Invalid(rule)) }
}
