//! Cuts ranges of a snapshot into pieces. `piece` rebuilds their bytes.

mod piece;
mod prefetch;
mod replies;

use alloc::{borrow::Cow, collections::VecDeque, sync::Arc, vec::Vec};
use core::ops::Range;

use sealstore_format::{ErrorCode, Link, Result, require, unless_damaged};

pub use self::piece::Piece;
use self::{piece::PIECE_BYTES, prefetch::Prefetcher};
use crate::{
    chunk_store::ChunkStore,
    reader::Reader,
    recipe::{
        cursor::Cursor,
        hash_tree::{GatheredPages, HashTree},
        nodes::Extent,
    },
};

const PIECE_PAGE_BYTES: usize = 256 << 10;
const PIECES_AT_ONCE: usize = 4;

/// The ranges of a snapshot that are still to be sent, in order.
pub type Ranges = VecDeque<Range<u64>>;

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

    /// Takes pieces off the front of `ranges`, and reads ahead all the frames that they need. If
    /// the client `takes_repeats`, the pieces send holes and runs of one chunk in short.
    #[inline(never)] // So that a profile shows this stage, which runs in order.
    pub fn plan(
        &mut self,
        chunks: &ChunkStore,
        mut ranges: Ranges,
        takes_repeats: bool,
    ) -> Result<(Vec<Piece>, Ranges)> {
        let reader = chunks.reader().healing();
        self.prefetcher.look_ahead(reader, &ranges).ok();
        if let Some(length) = self.signed_length.filter(|_| self.tree.is_none()) {
            let opened = unless_damaged(HashTree::open(reader, self.cursor.root(), length))?;
            (self.lacks_statement, self.tree) = (opened.is_none(), opened.flatten());
        }
        let (mut pieces, mut needed) = (Vec::new(), Vec::new());
        while pieces.len() < PIECES_AT_ONCE && !ranges.is_empty() {
            let piece = self.next_piece(reader, &mut ranges, takes_repeats)?;

            // Damage is for the piece to report, once all before it have been sent.
            needed.extend(reader.with_bases(&piece.records()).unwrap_or_default());
            pieces.push(piece);
        }
        let read_ahead = reader.fetch_ahead(&needed).ok().map(Arc::new);
        pieces.iter_mut().for_each(|piece| piece.read_ahead.clone_from(&read_ahead));
        Ok((pieces, ranges))
    }

    fn next_piece(
        &mut self,
        reader: Reader<'_>,
        ranges: &mut Ranges,
        takes_repeats: bool,
    ) -> Result<Piece> {
        let mut piece = Piece::new(reader.version(), self.cursor.root(), takes_repeats);
        let is_full = |piece: &Piece, pages: &GatheredPages| {
            piece.is_full() || pages.bytes >= PIECE_PAGE_BYTES
        };
        let mut pages = GatheredPages::default();
        while !is_full(&piece, &pages)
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
                    part.end = part.end.min(part.start.saturating_add(piece.room_for_zeros()));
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
                piece.push(if is_checkable { extent.clone() } else { gap }, part);
                if is_full(&piece, &pages) {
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
