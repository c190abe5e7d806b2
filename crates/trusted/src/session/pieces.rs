//! Cuts ranges of a snapshot into pieces, and rebuilds their bytes.

use alloc::{collections::VecDeque, sync::Arc, vec::Vec};
use core::{mem, ops::Range};

use sealstore_proto::{
    framing::SMALL_MESSAGE_BYTES,
    v1::{self, reply},
};

use crate::{
    ErrorCode, Result,
    container::Record,
    directory::Version,
    read::{ReadAhead, Reader, unless_damaged},
    recipe::{Cursor, Link, Scout},
    require,
    store::Store,
};

const PIECE_BYTES: usize = 1 << 20;
/// Tiny ranges still cost a chunk each.
const PIECE_CHUNKS: usize = 512;
const PIECES_AT_ONCE: usize = 4;
/// Small replies stay in the CPU's cache from copy to copy, in the client too.
const REPLY_BYTES: usize = SMALL_MESSAGE_BYTES - 16;

pub(super) type Ranges = VecDeque<Range<u64>>;

pub(super) struct Piece {
    /// Of the directory, when the records were read.
    version: Version,
    /// Ranges of chunks, or of gaps.
    parts: Vec<(Option<Arc<Record>>, Range<u64>)>,
    /// Without the gaps.
    length: usize,
    read_ahead: Option<Arc<ReadAhead>>,
}

pub(super) struct Planner(Cursor, Scout);

impl Planner {
    pub(super) fn new(root: Link) -> Self {
        Self(Cursor::new(root), Scout::new(root))
    }

    /// Takes pieces off the front of `ranges`, and reads ahead all the frames that they need.
    pub(super) fn plan(
        &mut self,
        store: &Store,
        mut ranges: Ranges,
    ) -> Result<(Vec<Piece>, Ranges)> {
        let reader = Reader::new(store).healing();
        self.1.look_ahead(reader, &ranges).ok();
        let (mut pieces, mut needed) = (Vec::new(), Vec::new());
        while pieces.len() < PIECES_AT_ONCE && !ranges.is_empty() {
            let piece = self.next_piece(reader, &mut ranges)?;
            let records: Vec<_> =
                piece.parts.iter().filter_map(|(record, _)| record.clone()).collect();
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
            for stretch in self.0.stretches(reader, &range.clone())? {
                let part = stretch.overlap(range);
                range.start += part.end - part.start;
                piece.length +=
                    stretch.chunk.as_ref().map_or(0, |_| part.end - part.start) as usize;
                piece.parts.push((stretch.chunk.clone(), part));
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
    pub(super) fn has_read_ahead(&self) -> bool {
        self.read_ahead.is_some()
    }

    pub(super) fn drop_read_ahead(&mut self) {
        self.read_ahead = None;
    }

    fn is_full(&self) -> bool {
        self.length >= PIECE_BYTES || self.parts.len() >= PIECE_CHUNKS
    }

    pub(super) fn has_gaps(&self) -> bool {
        self.parts.iter().any(|(record, _)| record.is_none())
    }

    /// Its content, with the lengths of what is lost in between.
    pub(super) fn rebuild(&self, store: &Store) -> Result<Vec<reply::Kind>> {
        let reader = Reader::new(store).healing();
        let (mut replies, mut content, mut last) = (Vec::new(), Vec::new(), None);
        let mut left = self.length;
        let take = |content: &mut Vec<u8>| {
            let content = v1::Content { content: mem::take(content).into() };
            (!content.content.is_empty()).then_some(reply::Kind::Content(content))
        };
        let is_outdated = reader.version() != self.version;
        let read = |record: &Record| match is_outdated {
            true => reader.verified(&*reader.again(record)?),
            false => reader.verified(record),
        };
        for (record, part) in &self.parts {
            // Runs of one chunk, such as zeros, are rebuilt and checked once.
            last = match (record, last) {
                (Some(record), Some((id, chunk))) if id == record.row.id => Some((id, chunk)),
                (Some(record), _) => Some((record.row.id, unless_damaged(read(record))?)),
                (None, _) => None,
            };
            if let Some((_, Some(chunk))) = &last {
                let part = chunk.get(part.start as usize..part.end as usize);
                let mut part = part.ok_or(ErrorCode::Damaged)?;
                // The host sees each reply's length, so replies must not end where chunks do.
                while !part.is_empty() {
                    if content.is_empty() {
                        content.reserve_exact(left.min(REPLY_BYTES));
                    }
                    let fitting;
                    (fitting, part) = part.split_at(part.len().min(REPLY_BYTES - content.len()));
                    content.extend_from_slice(fitting);
                    left = left.saturating_sub(fitting.len());
                    if content.len() == REPLY_BYTES {
                        replies.extend(take(&mut content));
                    }
                }
                continue;
            }
            replies.extend(take(&mut content));
            match replies.last_mut() {
                Some(reply::Kind::Lost(bytes)) if bytes.checked_add(part.end).is_some() => {
                    *bytes += part.end - part.start
                }
                _ => replies.push(reply::Kind::Lost(part.end - part.start)),
            }
        }
        replies.extend(take(&mut content));
        Ok(replies)
    }
}
