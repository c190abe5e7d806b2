//! Reads at any position, and guesses from the last reads what to request next.

use std::{ops::Range, sync::Arc, time::Duration};

use bytes::Bytes;

use super::transfer::Transfer;
use crate::{Error, Piece, Result, SnapshotId, connection::Connection};

/// What the first read after a seek requests.
const MIN_REQUEST_BYTES: u64 = 64 << 10;
/// A request cannot be taken back. So many unwanted bytes are received and dropped; for more, a new
/// session is cheaper.
const MAX_SKIPPED_BYTES: u64 = 4 << 20;
/// The first retry may go to a connection that has broken unnoticed, so there is a second.
const RETRY_PAUSES: [Duration; 2] = [Duration::ZERO, Duration::from_millis(100)];

/// Bytes of a snapshot, and where they are in it.
#[derive(Default)]
pub(super) struct Block {
    offset: u64,
    pub bytes: Bytes,
}

impl Block {
    /// The indexes of the bytes that are in `wanted`, if the first that is wanted is here.
    pub(super) fn part_from(&self, wanted: &Range<u64>) -> Option<Range<usize>> {
        let start = wanted.start.checked_sub(self.offset)?;
        let end = (wanted.end - self.offset).min(self.bytes.len() as u64);
        (start < end).then_some(start as usize..end as usize)
    }
}

/// The size of a request does not decide the memory that it takes, because the daemon sends only as
/// fast as the bytes are taken.
pub(super) struct ReadAhead {
    connection: Arc<Connection>,
    snapshot: SnapshotId,
    transfer: Option<Transfer>,
    /// What `transfer` has been asked for by reads, and has not returned yet.
    coming: Range<u64>,
    /// Where the reader last jumped to. As much is requested ahead as it has read since.
    run_start: u64,
    /// Where the latest read was to start.
    pub last_wanted: u64,
    /// Whether the reader is known to take all that it may.
    pub reads_all: bool,
}

impl ReadAhead {
    pub(super) fn new(
        connection: Arc<Connection>,
        snapshot: SnapshotId,
        transfer: Transfer,
    ) -> Self {
        let transfer = Some(transfer);
        Self {
            connection,
            snapshot,
            transfer,
            coming: 0..0,
            run_start: 0,
            last_wanted: 0,
            reads_all: false,
        }
    }

    /// The block that has the first byte of `wanted`. Nothing past `wanted` is requested.
    pub(super) async fn read(&mut self, wanted: Range<u64>) -> Result<Block> {
        self.last_wanted = wanted.start;
        // The daemon ends a session whose client pauses for long, so an old one is opened again.
        let mut pauses = if self.transfer.is_some() { RETRY_PAUSES.iter() } else { [].iter() };
        loop {
            match self.receive(&wanted).await {
                Ok(block) => {
                    // A tenant has only so many sessions, and a reader at its end seldom goes on.
                    if self.coming.start >= wanted.end {
                        self.disconnect();
                    }
                    return block.ok_or(Error::Damaged);
                }
                Err(error) => {
                    self.disconnect();
                    match pauses.next().filter(|_| error.is_transient()) {
                        Some(&pause) => tokio::time::sleep(pause).await,
                        None => return Err(error),
                    }
                }
            }
        }
    }

    /// A transfer from which no bytes of a read are still to come.
    pub(super) async fn idle_transfer(&mut self) -> Result<&mut Transfer> {
        if !self.coming.is_empty() {
            self.disconnect();
        }
        self.transfer().await
    }

    /// Returns `None` if the first byte of `wanted` is lost.
    async fn receive(&mut self, wanted: &Range<u64>) -> Result<Option<Block>> {
        let reach = self.coming.end.min(self.coming.start.saturating_add(MAX_SKIPPED_BYTES));
        if !(self.coming.start..=reach).contains(&wanted.start) {
            if reach < self.coming.end {
                self.disconnect();
            }
            while !self.coming.is_empty() {
                self.next_piece().await?;
            }
            (self.coming, self.run_start) = (wanted.start..wanted.start, wanted.start);
        }
        let ahead = match self.reads_all {
            true => u64::MAX,
            false => (wanted.start - self.run_start).max(MIN_REQUEST_BYTES),
        };
        if self.coming.end - wanted.start < ahead && self.coming.end < wanted.end {
            let more = self.coming.end..self.coming.end.saturating_add(ahead).min(wanted.end);
            self.transfer().await?.request([more.clone()]);
            self.coming.end = more.end;
        }
        loop {
            let offset = self.coming.start;
            match self.next_piece().await? {
                _ if self.coming.start <= wanted.start => {}
                Piece::Content(bytes) => return Ok(Some(Block { offset, bytes })),
                Piece::Lost(_) => return Ok(None),
            }
        }
    }

    async fn next_piece(&mut self) -> Result<Piece> {
        let piece = self.transfer().await?.next_piece().await?;
        self.coming.start += piece.len();
        Ok(piece)
    }

    async fn transfer(&mut self) -> Result<&mut Transfer> {
        Ok(match &mut self.transfer {
            Some(transfer) => transfer,
            // Starting takes a large future, and is rare.
            none => none
                .insert(Box::pin(Transfer::start(&self.connection, self.snapshot.into())).await?.0),
        })
    }

    /// Ends the session. The next read opens another.
    pub(super) fn disconnect(&mut self) {
        (self.transfer, self.coming.end) = (None, self.coming.start);
    }
}
