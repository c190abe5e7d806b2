//! A snapshot under construction.

use std::{mem, num::NonZeroU64, ops::Range};

use sealstore_proto::{
    framing::{chunks_head, frame},
    limits::{
        MAX_CHUNK_BYTES, MAX_CHUNKS_BYTES, MAX_CHUNKS_COUNT, MAX_LIST_ITEMS, MAX_REQUESTS_IN_TUNNEL,
    },
    v1::{self, reply, request},
};

use crate::{
    Description, Error, Result, Snapshot, SnapshotId, channel::session::Session, throttle::Throttle,
};

/// Requests that are shorter than this travel together, up to as many bytes.
const GATHERED_BYTES: usize = 48 << 10;

/// A snapshot that is built from chunks and from ranges of earlier snapshots, in order.
/// Dropping it before [`Upload::commit`] leaves no snapshot.
pub struct Upload {
    session: Session,
    compress: bool,
    throttle: Option<Throttle>,
    message_bytes: usize,
    // At most one of the chunks and the copy is pending, which keeps their order.
    content: Vec<u8>,
    last_chunk_at: usize,
    lengths: Vec<u32>,
    copy: Option<(SnapshotId, Vec<v1::Range>)>,
    /// Short requests that wait for more, and their number.
    gathered: (Vec<u8>, usize),
    appended: u64,
}

impl Upload {
    pub(crate) fn new(session: Session, compress: bool, limit: Option<NonZeroU64>) -> Self {
        let throttle = limit.map(Throttle::new);
        let message_bytes = throttle.as_ref().map_or(usize::MAX, Throttle::burst_bytes);
        let message_bytes = message_bytes.clamp(MAX_CHUNK_BYTES, MAX_CHUNKS_BYTES);
        let (content, lengths) = Default::default();
        Self {
            session,
            compress,
            throttle,
            message_bytes,
            content,
            last_chunk_at: 0,
            lengths,
            copy: None,
            gathered: Default::default(),
            appended: 0,
        }
    }

    /// Appends one chunk of 1 to 65,536 bytes. Equal chunks are stored once, so cut by content.
    pub async fn chunk(&mut self, chunk: &[u8]) -> Result<()> {
        if !(1..=MAX_CHUNK_BYTES).contains(&chunk.len()) {
            return Err(Error::invalid("a chunk is 1 to 65,536 bytes"));
        }
        let is_repeat = |upload: &Self| upload.content[upload.last_chunk_at..] == *chunk;
        let is_full = self.lengths.len() == MAX_CHUNKS_COUNT
            || (self.content.len() + chunk.len() > self.message_bytes && !is_repeat(self));
        if is_full || self.copy.is_some() {
            self.end_request().await?;
        }
        if is_repeat(self) {
            self.lengths.push(0);
        } else {
            self.last_chunk_at = self.content.len();
            self.content.reserve_exact(self.message_bytes - self.content.len());
            self.content.extend_from_slice(chunk);
            self.lengths.push(chunk.len() as u32);
        }
        self.appended += chunk.len() as u64;
        Ok(())
    }

    /// Appends a range of one of this tenant's snapshots without sending it. A range on that
    /// snapshot's chunk boundaries takes next to no space.
    pub async fn copy(&mut self, source: SnapshotId, range: Range<u64>) -> Result<()> {
        if range.is_empty() {
            return Ok(());
        }
        let length = range.end - range.start;
        self.appended = self.appended.checked_add(length).ok_or(Error::OutOfRange)?;
        let continues = matches!(&self.copy, Some((id, ranges)) if *id == source && ranges.len() < MAX_LIST_ITEMS);
        if !continues {
            self.end_request().await?;
        }
        let (_, ranges) = self.copy.get_or_insert((source, Vec::new()));
        match ranges.last_mut() {
            Some(last) if last.offset + last.length == range.start => last.length += length,
            _ => ranges.push(v1::Range { offset: range.start, length }),
        }
        Ok(())
    }

    /// Appends zeros, which take no room.
    pub async fn zeros(&mut self, length: u64) -> Result<()> {
        self.appended = self.appended.checked_add(length).ok_or(Error::OutOfRange)?;
        self.request(request::Kind::Zeros(length)).await
    }

    /// Whether [`Upload::copy`] may name this snapshot. It needs no right to read.
    pub async fn can_copy_from(&mut self, source: SnapshotId) -> Result<bool> {
        match self.session.call(request::Kind::Probe(source.to_wire())).await? {
            reply::Kind::Exists(exists) => Ok(exists),
            _ => Err(Error::unexpected_reply()),
        }
    }

    /// Makes all that was appended durable as an unlisted snapshot, which a later upload can
    /// copy from if this one is interrupted.
    pub async fn checkpoint(&mut self) -> Result<SnapshotId> {
        Ok(self.finish(v1::Commit { partial: true, ..Default::default() }).await?.id)
    }

    /// Makes the snapshot. It is durable when this returns.
    pub async fn commit(mut self, description: impl Into<Description>) -> Result<Snapshot> {
        let description = description.into();
        description.check()?;
        self.finish(description.0).await
    }

    /// The bytes appended so far.
    pub fn appended(&self) -> u64 {
        self.appended
    }

    /// The bytes of the inner session that were sent so far.
    pub fn bytes_sent(&self) -> u64 {
        self.session.bytes_sent()
    }

    /// Resolves when the upload has failed, to be raced against a source that may stall.
    /// It is safe to cancel.
    pub async fn failed(&mut self) -> Error {
        self.session.receive().await.err().unwrap_or_else(Error::unexpected_reply)
    }

    async fn finish(&mut self, commit: v1::Commit) -> Result<Snapshot> {
        Snapshot::from_wire(self.conclude(request::Kind::Commit(commit)).await?)
    }

    /// Makes all that was appended a volume's content, and starts afresh.
    pub(crate) async fn commit_volume(&mut self, commit: v1::CommitVolume) -> Result<v1::Snapshot> {
        let made = self.conclude(request::Kind::CommitVolume(commit)).await?;
        self.appended = 0;
        Ok(made)
    }

    async fn conclude(&mut self, commit: request::Kind) -> Result<v1::Snapshot> {
        self.flush().await?;
        match self.session.call(commit).await? {
            reply::Kind::Snapshot(made) if made.length == self.appended => Ok(made),
            _ => Err(Error::unexpected_reply()),
        }
    }

    /// Adds a request that has no answer.
    pub(crate) async fn request(&mut self, request: request::Kind) -> Result<()> {
        self.end_request().await?;
        self.gather(&frame(&v1::Request { kind: Some(request) }), &[]).await
    }

    /// Sends what is buffered.
    pub async fn flush(&mut self) -> Result<()> {
        self.end_request().await?;
        self.queue_gathered()?;
        self.session.flush().await
    }

    /// Makes a request of the pending chunks or ranges.
    async fn end_request(&mut self) -> Result<()> {
        if let Some((id, ranges)) = self.copy.take() {
            let kind = Some(request::Kind::Copy(v1::Copy { snapshot: id.to_wire(), ranges }));
            return self.gather(&frame(&v1::Request { kind }), &[]).await;
        }
        if self.lengths.is_empty() {
            return Ok(());
        }
        let mut plain = mem::take(&mut self.content);
        let packed = self.compress.then(|| lz4_flex::block::compress(&plain));
        let packed = packed.filter(|packed| packed.len() < plain.len());
        let content = packed.as_ref().unwrap_or(&plain);
        let head = chunks_head(mem::take(&mut self.lengths), packed.is_some(), content.len());
        self.last_chunk_at = 0;
        let sent = self.gather(&head, content).await;
        plain.clear();
        self.content = plain;
        sent
    }

    async fn gather(&mut self, head: &[u8], content: &[u8]) -> Result<()> {
        let (bytes, requests) = &mut self.gathered;
        bytes.extend_from_slice(head);
        *requests += 1;
        if content.len() < GATHERED_BYTES {
            bytes.extend_from_slice(content);
            if bytes.len() < GATHERED_BYTES && *requests < MAX_REQUESTS_IN_TUNNEL / 2 {
                self.wait_to_send(head.len() + content.len()).await;
                return Ok(());
            }
            self.queue_gathered()?;
        } else {
            self.queue_gathered()?;
            self.session.queue_plaintext(content)?;
        }
        self.wait_to_send(head.len() + content.len()).await;
        self.session.flush().await
    }

    fn queue_gathered(&mut self) -> Result<()> {
        self.session.queue_plaintext(&mem::take(&mut self.gathered).0)
    }

    async fn wait_to_send(&mut self, bytes: usize) {
        if let Some(throttle) = &mut self.throttle {
            throttle.admit(bytes).await;
        }
    }
}
