//! The tar format: reading members, and writing a snapshot as an archive.
//!
//! On the way in, [`compression`] unpacks the input, [`blocks`] finds the headers of each archive in
//! it, and [`members`] makes entries of them. GNU tar is the reference for what an archive means.
//!
//! The `tar` crate only writes the fixed headers. It cannot read several of the old forms, nor a
//! pax value with a newline in it, as names and binary attributes may have.

mod acl;
mod attributes;
mod blocks;
mod compression;
mod export;
mod fflags;
mod fields;
#[cfg(any(fuzzing, clippy))]
pub(crate) mod fuzzing;
mod header;
mod lookahead;
mod members;
mod pax;
mod remarks;
mod sparse;

use std::borrow::Cow;
use std::io;

use crate::Error;
pub(crate) use export::export;
pub(crate) use members::{Member, Members};

const BLOCK_BYTES: usize = 512;

/// The mode of a directory that an archive does not list, although it has members under it.
pub(crate) const UNLISTED_DIRECTORY_MODE: u32 = 0o755;

pub(crate) const TRUNCATED: Error = Error::BadTar(Cow::Borrowed("it ends too soon"));

/// The zeros that follow `len` bytes.
fn padding(len: u64) -> usize {
    (len.wrapping_neg() % BLOCK_BYTES as u64) as usize
}

fn bad_tar(reason: impl Into<Cow<'static, str>>) -> Error {
    Error::BadTar(reason.into())
}

/// The error behind a failed read of an archive. The readers here wrap theirs in an [`io::Error`].
pub(crate) fn read_failed(cause: io::Error) -> Error {
    cause.downcast().unwrap_or_else(|cause| match cause.kind() {
        io::ErrorKind::UnexpectedEof => TRUNCATED,
        _ => Error::Input(cause),
    })
}
