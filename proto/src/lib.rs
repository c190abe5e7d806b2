//! The messages of sealstore, generated from the `.proto` files in this package.
//!
//! This crate never does I/O. It is `no_std` unless the `grpc` feature adds the tonic client and server.

#![cfg_attr(not(feature = "grpc"), no_std)]

extern crate alloc;

/// What clients and the daemon exchange.
#[allow(missing_docs, clippy::large_enum_variant)]
pub mod v1 {
    include!(concat!(env!("OUT_DIR"), "/sealstore.v1.rs"));
}

/// What crosses the enclave's boundary or is stored. Only sealstore's own crates should use it.
#[doc(hidden)]
#[allow(missing_docs, clippy::large_enum_variant)]
pub mod internal {
    include!(concat!(env!("OUT_DIR"), "/sealstore.internal.rs"));
}

pub mod framing;
pub mod limits;
mod payloads;
mod rope;

pub use rope::{Rope, field_head};

/// The encoded file descriptors of the gRPC service, for reflection.
#[cfg(feature = "grpc")]
pub const SERVICE_DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/service.bin"));
