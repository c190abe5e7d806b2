//! Clients that speak the inner session to the core, with TLS over buffers and no I/O.

pub(crate) mod identity;
pub(crate) mod owner;
pub(crate) mod requests;
pub(crate) mod session;
