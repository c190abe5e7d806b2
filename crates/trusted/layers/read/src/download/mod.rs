//! Cuts ranges of a snapshot into pieces, and rebuilds their bytes.

mod prefetch;
mod replies;

use alloc::{borrow::Cow, boxed::Box, collections::VecDeque, sync::Arc, vec::Vec};
use core::ops::Range;

use sealstore_format::{ErrorCode, Link, Result, require, unless_damaged};
use sealstore_log::Version;
use sealstore_proto::v1::{Authentication, reply};

use self::{prefetch::Prefetcher, replies::Replies};
use crate::{
    chunk_store::ChunkStore,
    frame::Record,
    reader::{Reader, frames::ReadAhead},
    recipe::{
        cursor::Cursor,
        hash_tree::{GatheredPages, HashTree},
        nodes::Extent,
    },
};

const PIECE_BYTES: usize = 1 << 20;
/// A piece is limited in chunks too, since even a tiny range costs a whole chunk.
const PIECE_CHUNKS: usize = 512;
const PIECE_PAGE_BYTES: usize = 256 << 10;
const PIECES_AT_ONCE: usize = 4;

/// The ranges of a snapshot that are still to be sent, in order.
pub type Ranges = VecDeque<Range<u64>>;

/// A part of a download that one thread can rebuild by itself.
pub struct Piece {
    /// The directory's version when the records were read.
    version: Version,
    /// The root of the recipe that it is from.
    pub root: Link,
    /// Its extents, each with the range of it that is wanted.
    parts: Vec<(Extent, Range<u64>)>,
    /// How many bytes it sends, which leaves out the gaps.
    length: usize,
    read_ahead: Option<Arc<ReadAhead>>,
    /// All that the client needs to check it.
    evidence: Option<Box<Authentication>>,
}

/// Cuts one download into pieces.
pub struct Planner {
    cursor: Cursor,
    prefetcher: Prefetcher,
    /// Its ranges are likely to be short and far apart.
    seeks: bool,
    /// The snapshot's length, if the client wants the hash tree that may follow that.
    signed_length: Option<u64>,
    tree: Option<HashTree>,
    lacks_statement: bool,
}

impl Planner {
    /// A planner that `seeks` for scattered ranges, and sends the hash tree behind `signed_length`.
    pub fn new(root: Link, seeks: bool, signed_length: Option<u64>) -> Self {
        Self {
            cursor: Cursor::new(root),
            prefetcher: Prefetcher::new(root),
            seeks,
            signed_length,
            tree: None,
            lacks_statement: false,
        }
    }

    /// Goes on in a later version of a volume.
    pub fn follow(&mut self, root: Link, length: u64) {
        if self.cursor.root() != root {
            *self = Self::new(root, self.seeks, self.signed_length.and(Some(length)));
        }
    }

    /// Takes pieces off the front of `ranges`, and reads ahead all the frames that they need.
    pub fn plan(
        &mut self,
        chunks: &ChunkStore,
        mut ranges: Ranges,
    ) -> Result<(Vec<Piece>, Ranges)> {
        let reader = chunks.reader().healing();
        self.prefetcher.look_ahead(reader, &ranges).ok();
        if let Some(length) = self.signed_length.filter(|_| self.tree.is_none()) {
            let opened = unless_damaged(HashTree::open(reader, self.cursor.root(), length))?;
            (self.lacks_statement, self.tree) = (opened.is_none(), opened.flatten());
        }
        let (mut pieces, mut needed) = (Vec::new(), Vec::new());
        while pieces.len() < PIECES_AT_ONCE && !ranges.is_empty() {
            let piece = self.next_piece(reader, &mut ranges)?;
            let records: Vec<_> =
                piece.parts.iter().filter_map(|(extent, _)| extent.chunk.clone()).collect();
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
        let mut piece =
            Piece { version, root, parts: Vec::new(), length: 0, read_ahead: None, evidence: None };
        let mut pages = GatheredPages::default();
        while !piece.is_full(&pages)
            && let Some(range) = ranges.front_mut()
        {
            let (before, is_short) = (range.start, range.end - range.start <= PIECE_BYTES as u64);
            let extents = match self.seeks && is_short && !reader.chunks.log.is_client_encrypted() {
                true => Cow::Owned(self.cursor.seek(reader, range)?),
                false => Cow::Borrowed(self.cursor.extents(reader, range)?),
            };
            for extent in extents.iter() {
                let mut part = extent.overlap(range);
                if extent.is_hole {
                    part.end = part.end.min(part.start + (PIECE_BYTES - piece.length) as u64);
                }
                let place = range.start..range.start + (part.end - part.start);
                range.start = place.end;
                let gap = Extent::of(extent.range.clone(), None);
                // The client would refuse an extent without its pages, so that is sent as a gap.
                let is_checkable = match self.tree.as_mut().filter(|_| !extent.is_gap()) {
                    Some(tree) => {
                        unless_damaged(tree.gather(reader, &place, &mut pages))?.is_some()
                    }
                    None => !self.lacks_statement,
                };
                let extent = if is_checkable { extent } else { &gap };
                piece.length += match (&extent.chunk, &extent.lock) {
                    _ if extent.is_gap() => 0,
                    // An encrypted chunk is sent whole, however little of it is wanted.
                    (Some(record), Some(_)) => {
                        (part.end - part.start).max(record.row.length.into())
                    }
                    _ => part.end - part.start,
                } as usize;
                piece.parts.push((extent.clone(), part));
                if piece.is_full(&pages) {
                    break;
                }
            }
            require(range.start > before, ErrorCode::Damaged)?;
            ranges.pop_front_if(|range| range.is_empty());
        }
        piece.evidence = self.tree.as_ref().map(|tree| tree.evidence(pages).into());
        Ok(piece)
    }
}

impl Piece {
    /// Whether it keeps frames that were fetched ahead.
    pub fn has_read_ahead(&self) -> bool {
        self.read_ahead.is_some()
    }

    /// Frees the frames that were fetched ahead, so that they are fetched again when needed.
    pub fn drop_read_ahead(&mut self) {
        self.read_ahead = None;
    }

    fn is_full(&self, pages: &GatheredPages) -> bool {
        self.length >= PIECE_BYTES
            || pages.bytes >= PIECE_PAGE_BYTES
            || self.parts.len() >= PIECE_CHUNKS
    }

    /// Whether some of it is already known to be lost.
    pub fn has_gaps(&self) -> bool {
        self.parts.iter().any(|(extent, _)| extent.is_gap())
    }

    /// Its content, with the lengths of what is lost in between.
    pub fn rebuild(&self, chunks: &ChunkStore) -> Result<Vec<reply::Kind>> {
        let reader = chunks.reader().healing();
        let (mut out, mut last) =
            (Replies::new(self.length, chunks.log.is_client_encrypted()), None);
        let is_outdated = reader.version() != self.version;
        let read = |record: &Record| match is_outdated {
            true => reader.verified(&*reader.again(record)?),
            false => reader.verified(record),
        };
        for (extent, part) in &self.parts {
            // Runs of one chunk are rebuilt and checked once.
            last = match (&extent.chunk, last) {
                (Some(record), Some((id, chunk))) if id == record.row.id => Some((id, chunk)),
                (Some(record), _) => Some((record.row.id, unless_damaged(read(record))?)),
                (None, _) => None,
            };
            match (&last, &extent.lock) {
                (Some((_, Some(chunk))), Some(lock)) => {
                    out.push_encrypted(chunk, &lock.narrowed(part))
                }
                (Some((_, Some(chunk))), None) => {
                    let part = chunk.get(part.start as usize..part.end as usize);
                    out.push(part.ok_or(ErrorCode::Damaged)?)
                }
                _ if extent.is_hole => out.push_zeros((part.end - part.start) as usize),
                _ => out.push_lost(part.end - part.start),
            }
        }
        let evidence = self.evidence.as_deref().cloned().map(reply::Kind::Authentication);
        Ok(evidence.into_iter().chain(out.finish()).collect())
    }
}
