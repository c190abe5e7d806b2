//! Saves a stream, unless it holds no data.

use std::io::Read;

use super::empty_input::{EMPTY_TAR_BYTES, why_empty};
use super::packer::Packer;
use crate::{Error, Result};

/// Appends all that `reader` gives, and returns the length of the manifest, which is 0.
pub(super) fn append(
    mut reader: impl Read + Send,
    allow_empty: bool,
    packer: &mut Packer,
) -> Result<u64> {
    let mut start = Vec::new();
    (&mut reader).take(EMPTY_TAR_BYTES as u64 + 1).read_to_end(&mut start).map_err(Error::Input)?;
    let appended = if start.len() > EMPTY_TAR_BYTES {
        packer.append_long(start.chain(reader))?
    } else if let Some(reason) = why_empty(&start).filter(|_| !allow_empty) {
        return Err(Error::NoData(reason));
    } else {
        packer.append(&start[..])?
    };
    appended.failure.map_or(Ok(0), |cause| Err(Error::Input(cause)))
}
