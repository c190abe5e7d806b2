//! The ways into and out of an enclave: the [`Platform`], typed OCalls through the [`Host`], ECalls,
//! and the inner TLS channel to a client.
//!
//! It checks the shape of what the host says, and never its truth: that is for the layer that asked.
//! It never sees a store's keys. Read `sealstore-keys` next.

#![no_std]
#![forbid(unsafe_code)]
#![warn(clippy::indexing_slicing)]

extern crate alloc;

mod channel;
mod ecall;
mod host;
mod platform;
#[cfg(feature = "probe")]
pub mod probe;
mod sessions;

pub use self::{
    channel::{Channel, HAS_PLAIN_SESSIONS, Transport, new_tls_identity},
    ecall::serve,
    host::{Host, object_name},
    platform::{Platform, PlatformError, SealingKey},
    sessions::Sessions,
};
