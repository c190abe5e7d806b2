//! Cuts ranges of a snapshot into pieces, and rebuilds their bytes.

use alloc::{borrow::Cow, collections::VecDeque, sync::Arc, vec::Vec};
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
    recipe::{Cursor, Link, Scout, Stretch},
    require,
    store::Store,
};

const PIECE_BYTES: usize = 1 << 20;
/// Tiny ranges still cost a chunk each.
const PIECE_CHUNKS: usize = 512;
const PIECES_AT_ONCE: usize = 4;
static ZEROS: [u8; 4096] = [0; 4096];
/// Small replies stay in the CPU's cache from copy to copy, in the client too.
const REPLY_BYTES: usize = SMALL_MESSAGE_BYTES - 16;

pub(super) type Ranges = VecDeque<Range<u64>>;

pub(super) struct Piece {
    /// Of the directory, when the records were read.
    version: Version,
    pub(super) root: Link,
    /// Each with the range of it that is wanted.
    parts: Vec<(Stretch, Range<u64>)>,
    /// Without the gaps.
    length: usize,
    read_ahead: Option<Arc<ReadAhead>>,
}

pub(super) struct Planner {
    cursor: Cursor,
    scout: Scout,
    /// Its ranges are likely to be short and far apart.
    seeks: bool,
}

impl Planner {
    pub(super) fn new(root: Link, seeks: bool) -> Self {
        Self { cursor: Cursor::new(root), scout: Scout::new(root), seeks }
    }

    /// Goes on in a later version of a volume.
    pub(super) fn follow(&mut self, root: Link) {
        if self.cursor.root() != root {
            *self = Self::new(root, self.seeks);
        }
    }

    /// Takes pieces off the front of `ranges`, and reads ahead all the frames that they need.
    pub(super) fn plan(
        &mut self,
        store: &Store,
        mut ranges: Ranges,
    ) -> Result<(Vec<Piece>, Ranges)> {
        let reader = Reader::new(store).healing();
        self.scout.look_ahead(reader, &ranges).ok();
        let (mut pieces, mut needed) = (Vec::new(), Vec::new());
        while pieces.len() < PIECES_AT_ONCE && !ranges.is_empty() {
            let piece = self.next_piece(reader, &mut ranges)?;
            let records: Vec<_> =
                piece.parts.iter().filter_map(|(stretch, _)| stretch.chunk.clone()).collect();
            // Damage is for the piece to report, once all before it have been sent.
            needed.extend(reader.with_bases(&records).unwrap_or_default());
            pieces.push(piece);
        }
        let read_ahead = reader.fetch_ahead(&needed).ok().map(Arc::new);
        pieces.iter_mut().for_each(|piece| piece.read_ahead.clone_from(&read_ahead));
        Ok((pieces, ranges))
    }

    fn next_piece(&mut self, reader: Reader<'_>, ranges: &mut Ranges) -> Result<Piece> {
        let (version, root) = (reader.version(), self.cursor.root());
        let mut piece = Piece { version, root, parts: Vec::new(), length: 0, read_ahead: None };
        while !piece.is_full()
            && let Some(range) = ranges.front_mut()
        {
            let (before, sought) = (range.start, range.end - range.start <= PIECE_BYTES as u64);
            let stretches = match self.seeks && sought {
                true => Cow::Owned(self.cursor.seek(reader, range)?),
                false => Cow::Borrowed(self.cursor.stretches(reader, range)?),
            };
            for stretch in stretches.iter() {
                let mut part = stretch.overlap(range);
                if stretch.is_hole {
                    part.end = part.end.min(part.start + (PIECE_BYTES - piece.length) as u64);
                }
                range.start += part.end - part.start;
                piece.length += if stretch.is_gap() { 0 } else { (part.end - part.start) as usize };
                piece.parts.push((stretch.clone(), part));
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
        self.parts.iter().any(|(stretch, _)| stretch.is_gap())
    }

    /// Its content, with the lengths of what is lost in between.
    pub(super) fn rebuild(&self, store: &Store) -> Result<Vec<reply::Kind>> {
        let reader = Reader::new(store).healing();
        let (mut out, mut last) = (Replies { left: self.length, ..Default::default() }, None);
        let is_outdated = reader.version() != self.version;
        let read = |record: &Record| match is_outdated {
            true => reader.verified(&*reader.again(record)?),
            false => reader.verified(record),
        };
        for (stretch, part) in &self.parts {
            // Runs of one chunk are rebuilt and checked once.
            last = match (&stretch.chunk, last) {
                (Some(record), Some((id, chunk))) if id == record.row.id => Some((id, chunk)),
                (Some(record), _) => Some((record.row.id, unless_damaged(read(record))?)),
                (None, _) => None,
            };
            match &last {
                Some((_, Some(chunk))) => {
                    let part = chunk.get(part.start as usize..part.end as usize);
                    out.push(part.ok_or(ErrorCode::Damaged)?)
                }
                _ if stretch.is_hole => out.push_zeros((part.end - part.start) as usize),
                _ => out.push_lost(part.end - part.start),
            }
        }
        out.end_content();
        Ok(out.replies)
    }
}

#[derive(Default)]
struct Replies {
    replies: Vec<reply::Kind>,
    content: Vec<u8>,
    /// The most content that is still to come.
    left: usize,
}

impl Replies {
    /// The host sees each reply's length, so replies must not end where chunks do.
    fn push(&mut self, mut bytes: &[u8]) {
        while !bytes.is_empty() {
            if self.content.is_empty() {
                self.content.reserve_exact(self.left.min(REPLY_BYTES));
            }
            let fitting;
            (fitting, bytes) = bytes.split_at(bytes.len().min(REPLY_BYTES - self.content.len()));
            self.content.extend_from_slice(fitting);
            self.left = self.left.saturating_sub(fitting.len());
            if self.content.len() == REPLY_BYTES {
                self.end_content();
            }
        }
    }

    fn push_zeros(&mut self, length: usize) {
        for done in (0..length).step_by(ZEROS.len()) {
            self.push(ZEROS.get(..length - done).unwrap_or(&ZEROS));
        }
    }

    fn push_lost(&mut self, length: u64) {
        self.end_content();
        match self.replies.last_mut() {
            Some(reply::Kind::Lost(bytes)) if bytes.checked_add(length).is_some() => {
                *bytes += length
            }
            _ => self.replies.push(reply::Kind::Lost(length)),
        }
    }

    fn end_content(&mut self) {
        if !self.content.is_empty() {
            let content = mem::take(&mut self.content).into();
            self.replies.push(reply::Kind::Content(v1::Content { content }));
        }
    }
}
