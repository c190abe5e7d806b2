//! The trusted core of sealstore: all that sees plaintext or keys.
//!
//! The host drives it through [`Core::call`], and it reaches storage through
//! [`Platform::call_host`]. Both carry encoded protobuf messages. [`KeyCore`] and [`Prover`] are
//! the two other enclaves of a client-encrypted store, and are driven likewise.
//!
//! This crate never does I/O, reads a clock or starts a thread; never believes the host without
//! checking; and never lets out anything but ciphertext, keyed tags, error codes and the totals
//! that the threat model lists.

#![no_std]
#![forbid(unsafe_code)]
#![warn(clippy::indexing_slicing)]

extern crate alloc;
#[cfg(test)]
extern crate std;

mod access;
mod barrier;
mod bases;
mod container;
mod custody;
mod directory;
mod dispatch;
mod events;
mod frequency;
#[cfg(any(fuzzing, clippy))]
#[doc(hidden)]
pub mod fuzzing;
mod host;
mod ids;
mod index;
mod instance;
mod jobs;
mod key_server;
mod key_service;
mod keys;
mod log;
mod overview;
mod platform;
mod privacy;
mod prover;
mod read;
mod recipe;
mod session;
mod settings;
mod store;
mod suspects;
mod upkeep;
mod upload;
mod volumes;
mod warrants;
mod wire;

pub use dispatch::Core;
pub use key_server::KeyCore;
pub use platform::{Clue, Platform, PlatformError, SealingKey};
pub use prover::Prover;
use sealstore_proto::v1::ErrorCode;

/// Errors are codes, so that they cannot carry a secret out.
type Result<T> = core::result::Result<T, ErrorCode>;

fn require(holds: bool, otherwise: ErrorCode) -> Result<()> {
    if holds { Ok(()) } else { Err(otherwise) }
}
