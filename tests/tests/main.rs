//! The client, the daemon and the trusted core, tested together over loopback.

#![allow(clippy::unwrap_used, clippy::panic)]

mod reduction;
mod round_trip;
mod tenants;
