//! Cuts ranges of a snapshot into pieces, and rebuilds their bytes.

use alloc::{collections::VecDeque, sync::Arc, vec::Vec};
use core::ops::Range;

use bytes::Bytes;

use crate::{
    ErrorCode, Result,
    container::Record,
    directory::Version,
    read::{ReadAhead, Reader},
    recipe::{Cursor, Link, overlap},
    require,
    store::Store,
};

const PIECE_BYTES: usize = 1 << 20;
/// Tiny ranges still cost a chunk each.
const PIECE_CHUNKS: usize = 512;
const PIECES_AT_ONCE: usize = 4;

pub(super) type Ranges = VecDeque<Range<u64>>;

pub(super) struct Piece {
    /// Of the directory, when the records were read.
    version: Version,
    parts: Vec<(Arc<Record>, Range<usize>)>,
    length: usize,
    read_ahead: Option<Arc<ReadAhead>>,
}

pub(super) struct Planner(Cursor);

impl Planner {
    pub(super) fn new(root: Link) -> Self {
        Self(Cursor::new(root))
    }

    /// Takes pieces off the front of `ranges`, and reads ahead all the frames that they need.
    pub(super) fn plan(
        &mut self,
        store: &Store,
        mut ranges: Ranges,
    ) -> Result<(Vec<Piece>, Ranges)> {
        let reader = Reader::new(store);
        let (mut pieces, mut needed) = (Vec::new(), Vec::new());
        while pieces.len() < PIECES_AT_ONCE && !ranges.is_empty() {
            let piece = self.next_piece(reader, &mut ranges)?;
            let records: Vec<_> = piece.parts.iter().map(|(record, _)| record.clone()).collect();
            // Damage is for the piece to report, once all before it have been sent.
            needed.extend(reader.with_bases(&records).unwrap_or_default());
            pieces.push(piece);
        }
        let read_ahead = reader.fetch_ahead(&needed).ok().map(Arc::new);
        pieces.iter_mut().for_each(|piece| piece.read_ahead.clone_from(&read_ahead));
        Ok((pieces, ranges))
    }

    fn next_piece(&mut self, reader: Reader<'_>, ranges: &mut Ranges) -> Result<Piece> {
        let mut piece =
            Piece { version: reader.version(), parts: Vec::new(), length: 0, read_ahead: None };
        while !piece.is_full()
            && let Some(range) = ranges.front_mut()
        {
            let before = range.start;
            for (start, record) in self.0.chunks(reader, &range.clone())? {
                let part = overlap(*start, record, range);
                range.start += part.len() as u64;
                piece.length += part.len();
                piece.parts.push((record.clone(), part));
                if piece.is_full() {
                    break;
                }
            }
            require(range.start > before, ErrorCode::Damaged)?;
            ranges.pop_front_if(|range| range.is_empty());
        }
        Ok(piece)
    }
}

impl Piece {
    fn is_full(&self) -> bool {
        self.length >= PIECE_BYTES || self.parts.len() >= PIECE_CHUNKS
    }

    pub(super) fn rebuild(&self, store: &Store) -> Result<Bytes> {
        let (reader, mut content, mut last) =
            (Reader::new(store), Vec::with_capacity(self.length), None);
        let is_outdated = reader.version() != self.version;
        for (record, part) in &self.parts {
            // Runs of one chunk, such as zeros, are rebuilt and checked once.
            let chunk = match last.take() {
                Some((fingerprint, chunk)) if fingerprint == record.row.fingerprint => chunk,
                _ if is_outdated => reader.verified(&*reader.again(record)?)?,
                _ => reader.verified(record)?,
            };
            content.extend_from_slice(chunk.get(part.clone()).ok_or(ErrorCode::Damaged)?);
            last = Some((record.row.fingerprint, chunk));
        }
        Ok(content.into())
    }
}
