//! What the end-to-end tests share: test data, and daemons on loopback.

#![allow(clippy::unwrap_used, clippy::panic, missing_docs)]

pub mod boundary;
pub mod data;
pub mod disk;
pub mod key_server;
pub mod privacy;
pub mod relay;
pub mod s3;
mod site;

pub use site::{Running, Site, restored};
