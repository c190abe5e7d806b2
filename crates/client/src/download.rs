//! Ranged reads of a snapshot.

use std::{collections::VecDeque, ops::Range};

use bytes::Bytes;
use sealstore_proto::{
    limits::MAX_LIST_ITEMS,
    v1::{self, reply, request},
};

use crate::{Error, Result, Snapshot, channel::session::Session};

/// The daemon takes this many `Read` messages ahead of the content that the client has taken.
const READS_IN_FLIGHT: usize = 2;

/// An open snapshot. Offsets count through its content and on into its manifest.
pub struct Download {
    session: Session,
    snapshot: Snapshot,
    unsent: VecDeque<Range<u64>>,
    /// The bytes still to come for each `Read` that was sent.
    awaited: VecDeque<u128>,
    /// What follows a gap would pass for the bytes that are lost.
    has_failed: bool,
    /// Of a volume: the last that this client has committed.
    pub(crate) min_version: u64,
}

/// The next of the requested bytes.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Piece {
    /// They, checked against their fingerprints.
    Content(Bytes),
    /// So many cannot be read.
    Lost(u64),
}

impl Download {
    pub(crate) fn new(session: Session, snapshot: Snapshot) -> Self {
        Self {
            session,
            snapshot,
            unsent: VecDeque::new(),
            awaited: VecDeque::new(),
            has_failed: false,
            min_version: 0,
        }
    }

    /// The snapshot that was selected.
    pub fn snapshot(&self) -> &Snapshot {
        &self.snapshot
    }

    /// Queues ranges for [`Download::next`] to return.
    pub fn request(&mut self, ranges: impl IntoIterator<Item = Range<u64>>) {
        for range in ranges.into_iter().filter(|range| !range.is_empty()) {
            match self.unsent.back_mut() {
                Some(last) if last.end == range.start => last.end = range.end,
                _ => self.unsent.push_back(range),
            }
        }
    }

    /// The next bytes that were requested, in pieces of any size, or `None` when all have come.
    /// The daemon has checked each against its fingerprint. Damage is an error, after which
    /// nothing more comes.
    pub async fn next(&mut self) -> Result<Option<Bytes>> {
        if !self.has_failed {
            match self.next_piece().await? {
                Some(Piece::Content(content)) => return Ok(Some(content)),
                Some(Piece::Lost(_)) => self.has_failed = true,
                None => return Ok(None),
            }
        }
        Err(Error::Damaged)
    }

    /// Like [`Download::next`], but goes on past damage.
    pub async fn next_piece(&mut self) -> Result<Option<Piece>> {
        while self.awaited.len() < READS_IN_FLIGHT && !self.unsent.is_empty() {
            let batch = self.unsent.drain(..self.unsent.len().min(MAX_LIST_ITEMS));
            let ranges: Vec<_> = batch
                .map(|range| v1::Range { offset: range.start, length: range.end - range.start })
                .collect();
            self.awaited.push_back(ranges.iter().map(|range| u128::from(range.length)).sum());
            self.session
                .queue(request::Kind::Read(v1::Read { ranges, min_version: self.min_version }))?;
        }
        let Some(awaited) = self.awaited.front_mut() else { return Ok(None) };
        let (length, piece) = match self.session.receive().await? {
            reply::Kind::Content(it) => (it.content.len() as u64, Piece::Content(it.content)),
            reply::Kind::Lost(length) => (length, Piece::Lost(length)),
            _ => return Err(Error::unexpected_reply()),
        };
        *awaited = awaited.checked_sub(length.into()).ok_or_else(Error::unexpected_reply)?;
        if *awaited == 0 {
            self.awaited.pop_front();
        }
        Ok(Some(piece))
    }
}
