//! The envelope round every object: a header and the payload, cut into sectors that each carry a
//! checksum, and then sectors of parity.
//!
//! Sectors are counted from the start of the file, so that they are also the disk's, and one bad
//! block spoils one sector. Each has its own checksum, so none matters more than another.

mod header;
mod part;
mod restore;
mod sectors;

use std::ops::Range;

use bytes::Bytes;

use self::sectors::{CONTENT_BYTES, Geometry, SectorChecksums};
pub(crate) use self::{
    header::{HEADER_BYTES, Header, MAX_PAYLOAD_BYTES},
    sectors::{MAX_PARITY_PERCENT, SECTOR_BYTES},
};
pub use self::{
    part::{Part, Span},
    restore::Restored,
    sectors::MAX_FILE_BYTES,
};
use crate::{Error, ObjectName, erasure};

/// An object to be stored.
#[derive(Clone, Copy, Debug)]
pub struct NewObject<'a> {
    /// A name that was never used before.
    pub name: ObjectName,
    /// Which of the store's keys encrypted the payload.
    pub key_generation: u32,
    /// The salt from which the object's own key is derived.
    pub salt: [u8; 32],
    /// The payload is these pieces, joined: at most 1 GiB.
    pub payload: &'a [&'a [u8]],
    /// How many of the payload's last bytes [`Span::Tail`] reads.
    pub tail: u32,
}

/// The bytes of an object's file. The same header and payload always give the same bytes.
pub(crate) fn encode(header: &Header, payload: &[&[u8]]) -> Result<Vec<u8>, Error> {
    let (geometry, encoded) = (header.geometry(), header.encode());
    let mut file = Vec::with_capacity(header.file_length());
    let (checksums, mut finished) = (SectorChecksums::of(header.name), 0);
    for mut piece in [&encoded[..]].into_iter().chain(payload.iter().copied()) {
        while !piece.is_empty() {
            if file.len() % SECTOR_BYTES == CONTENT_BYTES {
                file.resize(file.len().next_multiple_of(SECTOR_BYTES), 0);
                // The sector is still in the CPU's cache.
                checksums.finish(finished, geometry, &mut file[finished * SECTOR_BYTES..]);
                finished += 1;
            }
            let room = CONTENT_BYTES - file.len() % SECTOR_BYTES;
            let (taken, rest) = piece.split_at(piece.len().min(room));
            file.extend_from_slice(taken);
            piece = rest;
        }
    }
    file.resize(header.file_length(), 0);
    if geometry.parity > 0 {
        let content = |sector| sector * SECTOR_BYTES..sector * SECTOR_BYTES + CONTENT_BYTES;
        let end = content(geometry.data - 1).end;
        file[end - HEADER_BYTES..end].copy_from_slice(&encoded);
        for (data, parity) in geometry.groups() {
            let data: Vec<_> = data.map(|sector| &file[content(sector)]).collect();
            for (sector, shard) in parity.zip(erasure::encode(&data, geometry.parity)?) {
                file[content(sector)].copy_from_slice(&shard);
            }
        }
    }
    for (number, sector) in file.chunks_mut(SECTOR_BYTES).enumerate().skip(finished) {
        checksums.finish(number, geometry, sector);
    }
    Ok(file)
}

/// The file of a small object that is not encrypted.
pub(crate) fn keyless_file(name: ObjectName, payload: &[u8]) -> Result<Vec<u8>, Error> {
    let object = NewObject { name, key_generation: 0, salt: [0; 32], payload: &[payload], tail: 0 };
    encode(&Header::new(&object, 1)?, object.payload)
}

/// Gives a `range` of the payload, from the sectors that [`Header::bytes_holding`] names for it.
/// It verifies them, and removes their checksums without allocating.
pub(crate) fn extract(
    header: &Header,
    range: &Range<usize>,
    mut read: Vec<u8>,
) -> Result<Part, Error> {
    let length = header.bytes_holding(range).len();
    if read.len() < length {
        return Err(Error::Damaged("the file is shorter than its header says"));
    }
    let (checksums, sectors, mut filled) =
        (SectorChecksums::of(header.name), sectors::holding(range), 0);
    let skipped = (HEADER_BYTES + range.start).saturating_sub(sectors.start * CONTENT_BYTES);
    for (number, start) in sectors.zip((0..).step_by(SECTOR_BYTES)) {
        let checked = checksums.check(number, &read[start..length.min(start + SECTOR_BYTES)]);
        let checked = checked.filter(|(_, stated)| *stated == header.geometry());
        let content = checked.ok_or(BAD_SECTOR)?.0.len();
        read.copy_within(start..start + content, filled);
        filled += content;
    }
    Ok(header.part(if range.is_empty() {
        Bytes::new()
    } else {
        Bytes::from(read).slice(skipped..skipped + range.len())
    }))
}

/// Checks all of an object's file, and gives all of its payload.
pub(crate) fn extract_whole(name: ObjectName, file: Vec<u8>) -> Result<Part, Error> {
    let header = Header::parse(name, &file)?;
    extract(&header, &(0..header.payload_length), file)
}

const BAD_SECTOR: Error = Error::Damaged("a sector fails its checksum");
