//! Saves a stream, unless it holds no data.

use std::io::Read;

use super::packer::Packer;
use crate::{Error, Result};

/// What GNU tar writes when it has no member to write: so many zeros.
const EMPTY_TAR_BYTES: usize = 10_240;

/// What compressors make of no input, as the length, the start and the end. They hide a failed
/// `dump | gzip` from a check for 0 bytes.
const COMPRESSED_NOTHING: [(usize, &[u8], &[u8]); 5] = [
    (20, b"\x1f\x8b\x08", &[0; 8]),                         // gzip
    (13, b"\x28\xb5\x2f\xfd", b"\x01\0\0\x99\xe9\xd8\x51"), // zstd
    (32, b"\xfd7zXZ\0", b"YZ"),                             // xz
    (14, b"BZh", &[0; 4]),                                  // bzip2
    (15, b"\x04\x22\x4d\x18", b"\x05\x5d\xcc\x02"),         // lz4
];

/// Appends all that `reader` gives, and returns the length of the manifest, which is 0.
pub(super) fn append(mut reader: impl Read, allow_empty: bool, packer: &mut Packer) -> Result<u64> {
    let mut start = Vec::new();
    (&mut reader).take(EMPTY_TAR_BYTES as u64 + 1).read_to_end(&mut start).map_err(Error::Input)?;
    let appended = if start.len() > EMPTY_TAR_BYTES {
        packer.append(start.chain(reader))?
    } else if let Some(reason) = emptiness(&start).filter(|_| !allow_empty) {
        return Err(Error::NoData(reason));
    } else {
        packer.append(&start[..])?
    };
    appended.failure.map_or(Ok(0), |cause| Err(Error::Input(cause)))
}

/// Why a stream that consists of `all` holds no data, if it holds none.
fn emptiness(all: &[u8]) -> Option<&'static str> {
    let is_like = |&(len, start, end): &(usize, &[u8], &[u8])| {
        all.len() == len && all.starts_with(start) && all.ends_with(end)
    };
    if all.is_empty() {
        Some("the input is empty")
    } else if all == [0; EMPTY_TAR_BYTES] {
        Some("the input is an empty tar archive")
    } else {
        COMPRESSED_NOTHING.iter().any(is_like).then_some("the input is empty once it is unpacked")
    }
}
