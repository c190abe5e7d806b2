//! What sealstore's clients and hosts share, and no enclave needs. It is kept out of
//! `sealstore-authority` and `sealstore-proto` so that an audit of the enclaves can leave it out.
//!
//! This crate never does I/O. It serves sealstore's own crates; programs use `sealstore-client`.

#![forbid(unsafe_code)]

pub mod bucket_problem;
mod causes;
pub mod certificate;
pub mod framing;
pub mod grpc;
pub mod refusal;
pub mod retention;
pub mod tls;
pub mod tunnel;

pub use causes::with_causes;
