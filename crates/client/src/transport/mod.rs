//! Carries bytes to a daemon or a key server: gRPC over the outer TLS, which ends at the host, and
//! inside it the inner TLS, which ends in the trusted core.
//!
//! It never decides whether a core can be trusted, or whether a session may go without the inner
//! TLS. `connection` does that. Read `link` first, and then `session`.

mod credit;
mod dial;
mod happy_eyeballs;
mod inner_tls;
pub(crate) mod link;
pub(crate) mod session;
pub(crate) mod speculative;
mod streaming;
mod tls_config;
