//! Fetches ranges of one snapshot, across lost connections and past damage.

use std::collections::VecDeque;
use std::ops::Range;

use bytes::Bytes;
use sealstore_client::{Client, Download, SnapshotId};

use crate::event::Observer;
use crate::retry::Backoff;
use crate::{Error, Result, Retry};

/// After damage, this many ranges are asked for one at a time, to learn which it is in.
const CAREFUL_RANGES: usize = 64;

pub(crate) enum Piece {
    Content(Bytes),
    Lost(u64),
}

pub(super) struct Fetcher {
    client: Client,
    snapshot: SnapshotId,
    download: Option<Download>,
    /// What has not been handed out yet. None is empty.
    pending: VecDeque<Range<u64>>,
    /// How many of those the download has been asked for.
    requested: usize,
    /// Received, and not handed out yet.
    surplus: Bytes,
    careful: usize,
    pub backoff: Backoff,
}

impl Fetcher {
    pub(super) fn new(client: Client, download: Download) -> Self {
        Self {
            client,
            snapshot: download.snapshot().id,
            download: Some(download),
            pending: VecDeque::new(),
            requested: 0,
            surplus: Bytes::new(),
            careful: 0,
            backoff: Backoff::new(Retry::default(), Observer::default()),
        }
    }

    /// Sets what to fetch, in place of whatever an abandoned call left.
    pub(super) fn start(&mut self, ranges: impl IntoIterator<Item = Range<u64>>) {
        if self.requested > 0 {
            self.disconnect();
        }
        self.pending = ranges.into_iter().filter(|range| !range.is_empty()).collect();
    }

    pub(super) async fn fetch(&mut self, range: Range<u64>) -> Result<Bytes> {
        self.start([range]);
        let mut bytes = Vec::new();
        while !self.pending.is_empty() {
            bytes.extend_from_slice(&self.next().await?);
        }
        Ok(bytes.into())
    }

    pub(super) async fn next_piece(&mut self) -> Result<Piece> {
        let left = self.pending.front().map_or(0, |range| range.end - range.start);
        match self.next().await {
            Err(error) if error.is_damage() => Ok(Piece::Lost(left)),
            other => other.map(Piece::Content),
        }
    }

    /// The next piece of the first unfinished range. If the error is damage, the rest of that
    /// range is dropped and the next call goes on with the one after.
    pub(super) async fn next(&mut self) -> Result<Bytes> {
        while self.surplus.is_empty() {
            match self.receive().await {
                Ok(bytes) => {
                    self.surplus = bytes;
                    self.backoff.reset();
                }
                Err(error) => self.recover(error).await?,
            }
        }
        let range = self.pending.front_mut().ok_or(Error::Malformed)?;
        let len = (range.end - range.start).min(self.surplus.len() as u64);
        range.start += len;
        if range.is_empty() {
            self.pending.pop_front();
            self.requested = self.requested.saturating_sub(1);
            self.careful = self.careful.saturating_sub(1);
        }
        Ok(self.surplus.split_to(len as usize))
    }

    async fn receive(&mut self) -> Result<Bytes> {
        let download = match &mut self.download {
            Some(download) => download,
            none => none.insert(self.client.download(self.snapshot).await?),
        };
        if self.requested == 0 {
            self.requested = if self.careful > 0 { 1 } else { self.pending.len() };
            download.request(joined(self.pending.iter().take(self.requested)));
        }
        download.next().await?.ok_or(Error::Malformed)
    }

    async fn recover(&mut self, error: Error) -> Result<()> {
        // Damage that keeps the snapshot from opening is laid on one range after another.
        let suspects = self.requested;
        self.disconnect();
        if !error.is_damage() {
            return self.backoff.wait(error).await;
        }
        self.careful = CAREFUL_RANGES;
        if suspects > 1 {
            return Ok(());
        }
        self.pending.pop_front();
        Err(error)
    }

    fn disconnect(&mut self) {
        (self.download, self.requested, self.surplus) = (None, 0, Bytes::new());
    }
}

fn joined<'a>(ranges: impl Iterator<Item = &'a Range<u64>>) -> Vec<Range<u64>> {
    let mut joined: Vec<Range<u64>> = Vec::new();
    for range in ranges {
        match joined.last_mut() {
            Some(last) if last.end == range.start => last.end = range.end,
            _ => joined.push(range.clone()),
        }
    }
    joined
}
