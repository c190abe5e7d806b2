//! The tar format: reading members, and writing a snapshot as an archive.
//!
//! The `tar` crate codes the fixed headers. Extended headers are handled here, because that crate
//! cannot parse a value with a newline in it, as names and binary attributes may have.

mod export;
#[cfg(any(fuzzing, clippy))]
pub(crate) mod fuzzing;
mod members;
mod pax;

pub(crate) use export::export;
pub(crate) use members::{Member, Members, TRUNCATED, read_failed};

const BLOCK_BYTES: u64 = 512;

/// The zeros that follow `len` bytes.
fn padding(len: u64) -> usize {
    (len.wrapping_neg() % BLOCK_BYTES) as usize
}
