//! The envelope round every object: a header, the payload, and a checksum for each sector.
//!
//! The header and the payload together are the body. Its sectors are counted from the start of the
//! file, so that they are also the disk's, and one bad block spoils one sector.

use std::ops::Range;

use crate::{
    Error, ObjectName,
    encoding::{CHECKSUM_BYTES, Fields, append_checksum, checksum, strip_checksum},
};

const MAGIC: [u8; 8] = *b"SEALOBJ\n";
const VERSION: u16 = 1;
pub(crate) const HEADER_BYTES: usize = 84;
pub(crate) const SECTOR_BYTES: usize = 4096;
/// Bounds what a header can make a reader allocate.
pub(crate) const MAX_PAYLOAD_BYTES: usize = 1 << 30;

/// An object to be stored.
#[derive(Clone, Copy, Debug)]
pub struct NewObject<'a> {
    /// A name that was never used before.
    pub name: ObjectName,
    /// Which of the store's keys sealed the payload.
    pub key_generation: u32,
    /// What the object's own key is derived with.
    pub salt: [u8; 32],
    /// The payload is these pieces, joined: at most 1 GiB.
    pub payload: &'a [&'a [u8]],
    /// How many of the payload's last bytes [`Span::Tail`](crate::Span::Tail) reads.
    pub tail: u32,
}

impl NewObject<'_> {
    /// The bytes that go before and after the payload.
    pub(crate) fn envelope(&self) -> Result<(Vec<u8>, Vec<u8>), Error> {
        let length = self.payload.iter().fold(0, |sum, piece| piece.len().saturating_add(sum));
        if length > MAX_PAYLOAD_BYTES {
            return Err(Error::BadRequest("the payload is over 1 GiB"));
        }
        if self.tail as usize > length {
            return Err(Error::BadRequest("the tail is longer than the payload"));
        }
        let parity_shards = 0u32;
        let mut header = Vec::with_capacity(HEADER_BYTES);
        header.extend(MAGIC);
        header.extend(VERSION.to_le_bytes());
        header.extend((self.name.kind as u16).to_le_bytes());
        header.extend(self.key_generation.to_le_bytes());
        header.extend(self.name.id.0.to_be_bytes());
        header.extend(self.salt);
        header.extend((length as u64).to_le_bytes());
        header.extend(self.tail.to_le_bytes());
        header.extend(parity_shards.to_le_bytes());
        append_checksum(0, &mut header);
        let checksums = sector_checksums([&header[..]].iter().chain(self.payload).copied());
        Ok((header, checksums))
    }
}

fn sector_checksums<'a>(body: impl Iterator<Item = &'a [u8]>) -> Vec<u8> {
    let mut checksums = Vec::new();
    let (mut hasher, mut filled) = (crc32fast::Hasher::new(), 0);
    for mut piece in body {
        while !piece.is_empty() {
            let (taken, rest) = piece.split_at(piece.len().min(SECTOR_BYTES - filled));
            hasher.update(taken);
            (piece, filled) = (rest, (filled + taken.len()) % SECTOR_BYTES);
            if filled == 0 {
                checksums.extend(std::mem::take(&mut hasher).finalize().to_le_bytes());
            }
        }
    }
    if filled > 0 {
        checksums.extend(hasher.finalize().to_le_bytes());
    }
    checksums
}

/// A header that has been checked: its lengths are bounded and agree with each other.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Header {
    pub(crate) key_generation: u32,
    pub(crate) salt: [u8; 32],
    pub(crate) payload_length: usize,
    pub(crate) tail_length: usize,
    /// Parity follows the checksums, where a reader that does not repair can ignore it.
    pub(crate) parity_shards: u32,
}

impl Header {
    /// Parses the first bytes of what should be the object `name`.
    pub(crate) fn parse(name: ObjectName, bytes: &[u8]) -> Result<Self, Error> {
        // The checksum comes first, so that a flipped bit is never taken for a newer version.
        let checked = bytes.get(..HEADER_BYTES).and_then(|header| strip_checksum(0, header));
        let mut fields = Fields(checked.ok_or(Error::Damaged("the header fails its checksum"))?);
        match (fields.array(), fields.u16()) {
            (Some(MAGIC), Some(VERSION)) => Self::parse_fields(name, fields)
                .ok_or(Error::Damaged("the header does not describe this object")),
            (Some(MAGIC), Some(version)) if version > VERSION => Err(Error::NewerFormat),
            _ => Err(Error::Damaged("the file is not an object")),
        }
    }

    fn parse_fields(name: ObjectName, mut fields: Fields) -> Option<Self> {
        let (kind, key_generation, id) = (fields.u16()?, fields.u32()?, fields.array()?);
        let header = Self {
            key_generation,
            salt: fields.array()?,
            payload_length: usize::try_from(fields.u64()?).ok()?,
            tail_length: fields.u32()? as usize,
            parity_shards: fields.u32()?,
        };
        let named = kind == name.kind as u16 && id == name.id.0.to_be_bytes();
        let bounded = (header.tail_length..=MAX_PAYLOAD_BYTES).contains(&header.payload_length);
        (named && bounded).then_some(header)
    }

    /// Where the sectors' checksums are in the file. They start where the body ends.
    pub(crate) fn checksums(&self) -> Range<usize> {
        let body = HEADER_BYTES + self.payload_length;
        body..body + body.div_ceil(SECTOR_BYTES) * CHECKSUM_BYTES
    }

    /// Widens a range of the body to whole sectors.
    pub(crate) fn sectors_round(&self, range: &Range<usize>) -> Range<usize> {
        let end = range.end.next_multiple_of(SECTOR_BYTES).min(self.checksums().start);
        range.start - range.start % SECTOR_BYTES..end
    }
}

/// Checks `sectors`, read from `offset` in the body, against all the object's `checksums`.
pub(crate) fn verify(sectors: &[u8], offset: usize, checksums: &[u8]) -> Result<(), Error> {
    let mut stored = checksums.chunks_exact(CHECKSUM_BYTES).skip(offset / SECTOR_BYTES);
    let matches = |sector| stored.next() == Some(&checksum(0, sector)[..]);
    let sound = sectors.chunks(SECTOR_BYTES).all(matches);
    sound.then_some(()).ok_or(Error::Damaged("a sector fails its checksum"))
}
