//! A part of a download that one thread can rebuild by itself.

use alloc::{boxed::Box, sync::Arc, vec::Vec};
use core::ops::Range;

use bytes::Bytes;
use sealstore_format::{ErrorCode, Link, Result, unless_damaged};
use sealstore_log::Version;
use sealstore_proto::{
    limits::MAX_CHUNK_BYTES,
    v1::{Authentication, reply},
};

use super::replies::Replies;
use crate::{
    chunk_store::ChunkStore,
    frame::Record,
    reader::{Reader, frames::ReadAhead},
    recipe::nodes::Extent,
};

pub(super) const PIECE_BYTES: usize = 1 << 20;
/// A piece is limited in chunks too, since even a tiny range costs a whole chunk.
const PIECE_CHUNKS: usize = 512;

/// A range of one extent.
struct Part {
    extent: Extent,
    /// What is wanted of the extent, counted from its start.
    range: Range<u64>,
    /// How often it comes in a row.
    times: u64,
}

impl Part {
    fn length(&self) -> u64 {
        (self.range.end - self.range.start) * self.times
    }

    /// Whether it is a run of the longest chunk. No other is sent in short, since the host could tell
    /// its length from that of the reply.
    fn is_long_run(&self) -> bool {
        self.times > 1 && self.range == (0..MAX_CHUNK_BYTES as u64)
    }

    /// Its chunk, if it is all of that and the core can read it.
    fn whole_chunk(&self) -> Option<&Record> {
        let record = self.extent.chunk.as_deref().filter(|_| self.extent.lock.is_none())?;
        (self.range == (0..record.row.length.into())).then_some(record)
    }
}

/// A part of a download that one thread can rebuild by itself.
pub struct Piece {
    /// The directory's version when the records were read.
    version: Version,
    /// The root of the recipe that it is from.
    pub root: Link,
    /// Runs of zeros and of one chunk are sent in short.
    takes_repeats: bool,
    parts: Vec<Part>,
    /// How many extents its parts stand for.
    extents: usize,
    /// How many bytes it sends, which leaves out the gaps and what is sent in short.
    length: usize,
    pub(super) read_ahead: Option<Arc<ReadAhead>>,
    /// All that the client needs to check it.
    pub(super) evidence: Option<Box<Authentication>>,
}

impl Piece {
    pub(super) fn new(version: Version, root: Link, takes_repeats: bool) -> Self {
        let (parts, extents, length, read_ahead, evidence) = Default::default();
        Self { version, root, takes_repeats, parts, extents, length, read_ahead, evidence }
    }

    pub(super) fn is_full(&self) -> bool {
        self.length >= PIECE_BYTES || self.extents >= PIECE_CHUNKS
    }

    /// The longest hole that it can take.
    pub(super) fn room_for_zeros(&self) -> u64 {
        if self.takes_repeats { u64::MAX } else { (PIECE_BYTES - self.length) as u64 }
    }

    /// Adds `range` of `extent`.
    pub(super) fn push(&mut self, extent: Extent, range: Range<u64>) {
        self.extents += 1;
        let part = Part { extent, range, times: 1 };
        let id_of = |part: &Part| part.whole_chunk().map(|record| record.row.id);
        if let Some(last) = self.parts.last_mut()
            && id_of(&part).is_some_and(|id| id_of(last) == Some(id))
        {
            last.times += 1;
            if !(self.takes_repeats && last.is_long_run()) {
                self.length += part.length() as usize;
            }
            return;
        }
        self.length += match (&part.extent.chunk, &part.extent.lock) {
            (None, _) if part.extent.is_gap() || self.takes_repeats => 0,
            // An encrypted chunk is sent whole, however little of it is wanted.
            (Some(record), Some(_)) => part.length().max(record.row.length.into()),
            _ => part.length(),
        } as usize;
        self.parts.push(part);
    }

    /// The records of its chunks.
    pub(super) fn records(&self) -> Vec<Arc<Record>> {
        self.parts.iter().filter_map(|part| part.extent.chunk.clone()).collect()
    }

    /// Whether it keeps frames that were fetched ahead.
    pub fn has_read_ahead(&self) -> bool {
        self.read_ahead.is_some()
    }

    /// Frees the frames that were fetched ahead, so that they are fetched again when needed.
    pub fn drop_read_ahead(&mut self) {
        self.read_ahead = None;
    }

    /// Whether some of it is already known to be lost.
    pub fn has_gaps(&self) -> bool {
        self.parts.iter().any(|part| part.extent.is_gap())
    }

    /// Its content, with the lengths of what is lost in between.
    pub fn rebuild(&self, chunks: &ChunkStore) -> Result<Vec<reply::Kind>> {
        let reader = chunks.reader().healing();
        let mut out = Replies::new(self.length, chunks.log.is_client_encrypted());
        let is_ordinary = |part: &Part| part.times == 1 && part.whole_chunk().is_some();
        let is_outdated = reader.version() != self.version;
        for parts in self.parts.chunk_by(|a, b| is_ordinary(a) == is_ordinary(b)) {
            if !is_outdated && parts.iter().all(is_ordinary) {
                let records: Vec<_> = parts.iter().filter_map(Part::whole_chunk).collect();
                if unless_damaged(reader.append_verified(&records, out.content()))?.is_some() {
                    continue;
                }
            }
            self.rebuild_one_by_one(reader, is_outdated, parts, &mut out)?;
        }
        let evidence = self.evidence.as_deref().cloned().map(reply::Kind::Authentication);
        Ok(evidence.into_iter().chain(out.finish()).collect())
    }

    /// Rebuilds any parts, and finds out which of them are lost.
    fn rebuild_one_by_one(
        &self,
        reader: Reader<'_>,
        is_outdated: bool,
        parts: &[Part],
        out: &mut Replies,
    ) -> Result<()> {
        let read = |record: &Record| match is_outdated {
            true => reader.verified(&*reader.again(record)?),
            false => reader.verified(record),
        };
        let mut last: Option<(_, Option<Bytes>)> = None;
        for part @ Part { extent, range, .. } in parts {
            // Neighbouring ranges of one chunk share its rebuilding.
            last = match (&extent.chunk, last) {
                (Some(record), Some((id, chunk))) if id == record.row.id => Some((id, chunk)),
                (Some(record), _) => Some((record.row.id, unless_damaged(read(record))?)),
                (None, _) => None,
            };
            match (last.as_ref().and_then(|(_, chunk)| chunk.as_ref()), &extent.lock) {
                (Some(chunk), Some(lock)) => out.push_encrypted(chunk, &lock.narrowed(range)),
                (Some(chunk), None) if self.takes_repeats && part.is_long_run() => {
                    out.push_repeat(chunk, part.length())
                }
                (Some(chunk), None) => {
                    let wanted = chunk
                        .get(range.start as usize..range.end as usize)
                        .ok_or(ErrorCode::Damaged)?;
                    (0..part.times).for_each(|_| out.content().extend_from_slice(wanted));
                }
                _ if extent.is_hole && self.takes_repeats => out.push_repeat(&[], part.length()),
                _ if extent.is_hole => out.push_zeros(part.length() as usize),
                _ => out.push_lost(part.length()),
            }
        }
        Ok(())
    }
}
