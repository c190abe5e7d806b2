//! The last layer of sealstore's trusted core, and the program of the store's enclave: ECalls,
//! sessions, requests and rights. It puts the layers below it together.
//!
//! The host drives it through [`Core::call`], and it reaches storage through
//! [`Platform::call_host`]. Both carry encoded protobuf messages.
//!
//! No layer does I/O, reads a clock or starts a thread. None believes the host without checking, or
//! lets out anything but ciphertext, keyed tags, error codes and the totals that the threat model
//! lists. docs/internals/auditing.md gives the order to read them in; the first is `sealstore-format`.

#![no_std]
#![forbid(unsafe_code)]
#![warn(clippy::indexing_slicing)]

extern crate alloc;

mod copies;
mod dispatch;
mod events;
#[cfg(any(fuzzing, clippy))]
#[doc(hidden)]
pub mod fuzzing;
mod instance;
mod key_manager;
mod key_service;
#[cfg(feature = "probe")]
pub mod probe;
mod session;
mod settings;
mod status;
mod store;

pub use self::dispatch::Core;
pub use sealstore_boundary::{Platform, PlatformError, SealingKey};
