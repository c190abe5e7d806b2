//! The first bytes of an object, from which the position of every other byte follows.

use std::ops::Range;

use bytes::Bytes;

use super::{
    Geometry, NewObject, Part, Span,
    sectors::{self, CONTENT_BYTES, SECTOR_BYTES},
};
use crate::{
    Error, ObjectName,
    encoding::{Fields, append_checksum, strip_checksum},
};

const MAGIC: [u8; 8] = *b"SEALOBJ\n";
const VERSION: u16 = 1;
pub(crate) const HEADER_BYTES: usize = 84;
/// Bounds what a header can make a reader allocate.
pub(crate) const MAX_PAYLOAD_BYTES: usize = 1 << 30;

/// A header that has been checked: its lengths are bounded and agree with each other.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Header {
    pub(crate) name: ObjectName,
    pub(crate) key_generation: u32,
    pub(crate) salt: [u8; 32],
    pub(crate) payload_length: usize,
    pub(crate) tail_length: usize,
    /// It verifies sectors that parity has rebuilt, since their own checksums were lost with them.
    payload_checksum: u32,
    /// The parity sectors of each group.
    parity: usize,
}

impl Header {
    pub(crate) fn new(object: &NewObject, parity_percent: u8) -> Result<Self, Error> {
        let length = object.payload.iter().fold(0, |sum, piece| piece.len().saturating_add(sum));
        if length > MAX_PAYLOAD_BYTES {
            return Err(Error::BadRequest("the payload is over 1 GiB"));
        }
        if object.tail as usize > length {
            return Err(Error::BadRequest("the tail is longer than the payload"));
        }
        let mut hasher = crc32fast::Hasher::new();
        object.payload.iter().for_each(|piece| hasher.update(piece));
        // A small object that has a spare needs no parity, and so stays one short write.
        let least = usize::from(parity_percent > 0 && object.name.kind.spare().is_none());
        Ok(Self {
            name: object.name,
            key_generation: object.key_generation,
            salt: object.salt,
            payload_length: length,
            tail_length: object.tail as usize,
            payload_checksum: hasher.finalize(),
            parity: Geometry::parity_for(length + 2 * HEADER_BYTES, parity_percent).max(least),
        })
    }

    pub(crate) fn encode(&self) -> Vec<u8> {
        let mut bytes = Vec::with_capacity(HEADER_BYTES);
        bytes.extend(MAGIC);
        bytes.extend(VERSION.to_le_bytes());
        bytes.extend((self.name.kind as u16).to_le_bytes());
        bytes.extend(self.key_generation.to_le_bytes());
        bytes.extend(self.name.id.0.to_be_bytes());
        bytes.extend(self.salt);
        bytes.extend((self.payload_length as u32).to_le_bytes());
        bytes.extend(self.payload_checksum.to_le_bytes());
        bytes.extend((self.tail_length as u32).to_le_bytes());
        bytes.extend((self.parity as u32).to_le_bytes());
        append_checksum(0, &mut bytes);
        bytes
    }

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
            name,
            key_generation,
            salt: fields.array()?,
            payload_length: fields.u32()? as usize,
            payload_checksum: fields.u32()?,
            tail_length: fields.u32()? as usize,
            parity: fields.u32()? as usize,
        };
        let named = kind == name.kind as u16 && id == name.id.0.to_be_bytes();
        let bounded = (header.tail_length..=MAX_PAYLOAD_BYTES).contains(&header.payload_length);
        (named && bounded && header.geometry().is_possible()).then_some(header)
    }

    pub(crate) fn describes(&self, payload: &[u8]) -> bool {
        payload.len() == self.payload_length && crc32fast::hash(payload) == self.payload_checksum
    }

    pub(super) fn geometry(&self) -> Geometry {
        // With parity, a copy of the header ends the last sector of data.
        let headers = if self.parity > 0 { 2 } else { 1 };
        let data = (headers * HEADER_BYTES + self.payload_length).div_ceil(CONTENT_BYTES);
        Geometry { data, parity: self.parity }
    }

    pub(crate) fn file_length(&self) -> usize {
        let sectors = self.geometry().sectors();
        match self.parity {
            0 => HEADER_BYTES + self.payload_length + sectors * (SECTOR_BYTES - CONTENT_BYTES),
            _ => sectors * SECTOR_BYTES,
        }
    }

    /// Where a span is in the payload.
    pub(crate) fn locate(&self, span: Span) -> Result<Range<usize>, Error> {
        let size = self.payload_length;
        match span {
            Span::Whole => Ok(0..size),
            Span::Tail => Ok(size - self.tail_length..size),
            Span::Range { offset, length } => match offset.checked_add(length) {
                Some(end) if end <= size as u64 => Ok(offset as usize..end as usize),
                _ => Err(Error::BadRequest("the range ends beyond the payload")),
            },
        }
    }

    pub(super) fn part(&self, payload: Bytes) -> Part {
        Part { key_generation: self.key_generation, salt: self.salt, payload }
    }

    /// The whole sectors of the file that hold a range of the payload.
    pub(crate) fn bytes_holding(&self, range: &Range<usize>) -> Range<usize> {
        let sectors = sectors::holding(range);
        sectors.start * SECTOR_BYTES..self.file_length().min(sectors.end * SECTOR_BYTES)
    }
}
