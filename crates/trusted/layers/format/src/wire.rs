//! The compact encoding of chunk tables and recipe nodes, where protobuf's tags would add up.

use alloc::vec::Vec;

use hashbrown::HashMap;

use crate::{
    ErrorCode, Result,
    ids::{ChunkId, MAX_SEGMENT_CHUNKS, Run, SegmentId},
    require,
};

/// Writes varints, bytes and 16-byte ids. An id is spelled out once and then referred to.
#[derive(Default)]
pub struct WireWriter {
    bytes: Vec<u8>,
    ids: HashMap<[u8; 16], usize>,
}

impl WireWriter {
    /// Appends a varint.
    pub fn number(&mut self, number: impl Into<u64>) {
        prost::encoding::encode_varint(number.into(), &mut self.bytes);
    }

    /// Appends a length or an index as a varint.
    pub fn count(&mut self, count: usize) {
        self.number(count as u64);
    }

    /// Appends bytes whose length the reader knows.
    pub fn bytes(&mut self, bytes: &[u8]) {
        self.bytes.extend_from_slice(bytes);
    }

    pub(crate) fn id(&mut self, id: [u8; 16]) {
        let known = self.ids.len();
        let place = *self.ids.entry(id).or_insert(known);
        self.count(place);
        if place == known {
            self.bytes(&id);
        }
    }

    /// Appends a chunk's id.
    pub fn chunk_id(&mut self, id: ChunkId) {
        self.id(id.segment.0);
        self.number(id.ordinal);
    }

    pub(crate) fn run(&mut self, run: Run) {
        self.chunk_id(run.first);
        self.number(run.count);
    }

    /// Returns all that was written.
    pub fn finish(self) -> Vec<u8> {
        self.bytes
    }
}

/// Reads what [`WireWriter`] wrote. Every number comes with its limit.
pub struct Parser<'a> {
    rest: &'a [u8],
    ids: Vec<[u8; 16]>,
}

impl<'a> Parser<'a> {
    /// Starts at the first of `bytes`.
    pub fn new(bytes: &'a [u8]) -> Self {
        Self { rest: bytes, ids: Vec::new() }
    }

    /// Reads a varint, which is damaged if it exceeds `max`.
    pub fn number<T: TryFrom<u64> + PartialOrd>(&mut self, max: T) -> Result<T> {
        let number = prost::encoding::decode_varint(&mut self.rest).ok();
        let number = number.and_then(|number| T::try_from(number).ok());
        number.filter(|number| *number <= max).ok_or(ErrorCode::Damaged)
    }

    /// Reads a number that is 0 or 1.
    pub fn flag(&mut self) -> Result<bool> {
        Ok(self.number(1u8)? == 1)
    }

    /// Reads `N` bytes.
    pub fn bytes<const N: usize>(&mut self) -> Result<[u8; N]> {
        let (bytes, rest) = self.rest.split_first_chunk().ok_or(ErrorCode::Damaged)?;
        self.rest = rest;
        Ok(*bytes)
    }

    pub(crate) fn id(&mut self) -> Result<[u8; 16]> {
        let place = self.number(self.ids.len())?;
        if let Some(known) = self.ids.get(place) {
            return Ok(*known);
        }
        let id = self.bytes()?;
        self.ids.push(id);
        Ok(id)
    }

    /// Reads a chunk's id.
    pub fn chunk_id(&mut self) -> Result<ChunkId> {
        Ok(ChunkId {
            segment: SegmentId(self.id()?),
            ordinal: self.number(MAX_SEGMENT_CHUNKS - 1)?,
        })
    }

    pub(crate) fn run(&mut self, max_count: u32) -> Result<Run> {
        let run = Run { first: self.chunk_id()?, count: self.number(max_count)? };
        require(run.count > 0, ErrorCode::Damaged)?;
        Ok(run)
    }

    pub(crate) fn is_at_end(&self) -> bool {
        self.rest.is_empty()
    }

    pub(crate) fn finish(self) -> Result<()> {
        require(self.is_at_end(), ErrorCode::Damaged)
    }
}
