//! A snapshot under construction.

mod baseline;
mod plain;
mod sealer;
mod wire;

use std::ops::Range;

use sealstore_authority::Secret;
use sealstore_chunking::Chunker;
use sealstore_proto::{
    internal::Rpc,
    limits::{MAX_CHUNK_BYTES, MAX_LIST_ITEMS},
    v1::{self, reply, request},
};

pub use self::baseline::Baseline;
pub(crate) use self::wire::Wire;
use self::{plain::Plain, sealer::Sealer};
use crate::{Client, Description, Error, Result, Snapshot, SnapshotId};

/// A snapshot that is built from chunks and from ranges of earlier snapshots, in order.
/// Dropping it before [`Upload::commit`] leaves no snapshot.
pub struct Upload {
    wire: Wire,
    chunks: Chunks,
    chunker: Chunker,
    /// It comes after all that `chunks` has.
    copy: Option<(SnapshotId, Vec<v1::Range>)>,
    appended: u64,
}

enum Chunks {
    Plain(Plain),
    Sealed(Box<Sealer>),
}

impl Upload {
    pub(crate) async fn start(client: &Client) -> Result<Self> {
        let (connection, options) = (&client.connection, &client.connection.options);
        let (core, header) = connection.attest_ready().await?;
        let wire =
            Wire::new(connection.session_with(&core, Rpc::Upload).await?, options.upload_limit);
        let is_slow = options.upload_limit.is_some() || !connection.link.is_on_this_machine();
        let welcome = wire.session.welcome();
        // The host would see on the wire the compressed lengths that padding hides in the store.
        let compresses = !welcome.pads_frames && options.compress_uploads.unwrap_or(is_slow);
        let seed = Secret::try_from(&welcome.chunking_seed[..]).ok();
        let chunks = match header.client_encryption() {
            None => Chunks::Plain(Plain::new(compresses)),
            Some(encryption) => {
                let key = connection.read_key(&header)?.ok_or(Error::NoReadKey)?.public;
                Chunks::Sealed(Box::new(Sealer::new(client, key, encryption.compresses)?))
            }
        };
        let chunker = seed.as_ref().map_or_else(Chunker::default, keyed_chunker);
        Ok(Self { wire, chunks, chunker, copy: None, appended: 0 })
    }

    /// Where to cut, so that chunks are duplicates of those that the store's other clients send.
    /// The cuts depend on a secret of the store's, which keeps their lengths from betraying a file.
    pub fn chunker(&self) -> &Chunker {
        &self.chunker
    }

    /// Says, before anything is appended, that the chunks will be a volume's blocks.
    pub(crate) async fn begin_volume(&mut self) -> Result<()> {
        self.wire.add(request::Kind::BeginVolume(v1::BeginVolume {})).await
    }

    /// Appends one chunk of 1 to 65,536 bytes. Equal chunks are stored once, so cut with [`Upload::chunker`].
    pub async fn chunk(&mut self, chunk: &[u8]) -> Result<()> {
        if !(1..=MAX_CHUNK_BYTES).contains(&chunk.len()) {
            return Err(Error::invalid("a chunk is 1 to 65,536 bytes"));
        }
        self.end_copy().await?;
        match &mut self.chunks {
            Chunks::Plain(plain) => plain.add(chunk, &mut self.wire).await?,
            Chunks::Sealed(sealer) => sealer.add_chunk(chunk, &mut self.wire).await?,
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
            self.end_copy().await?;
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
        self.end_copy().await?;
        self.add(request::Kind::Zeros(length)).await
    }

    /// Whether [`Upload::copy`] may name this snapshot. It needs no right to read.
    ///
    /// After a yes the upload keeps the snapshot, even if someone forgets it. A long upload should
    /// ask again now and then, since the answer turns to no once the snapshot is found damaged.
    pub async fn can_copy_from(&mut self, source: SnapshotId) -> Result<bool> {
        self.ask(request::Kind::Probe(source.to_wire())).await
    }

    /// Like [`Upload::can_copy_from`], but the daemon first reads the snapshot's list of chunks. That
    /// is worth its time where the data could not be sent again if a copy failed, as with a pipe.
    pub async fn verify_source(&mut self, source: SnapshotId) -> Result<bool> {
        self.ask(request::Kind::Verify(source.to_wire())).await
    }

    async fn ask(&mut self, question: request::Kind) -> Result<bool> {
        match self.wire.call(question).await? {
            reply::Kind::Exists(exists) => Ok(exists),
            _ => Err(Error::unexpected_reply()),
        }
    }

    /// Where the job called `name` found data before. It needs no right to read.
    pub async fn baseline(&mut self, name: &str) -> Result<Baseline> {
        match self.wire.call(request::Kind::GetBaseline(name.into())).await? {
            reply::Kind::Baseline(baseline) => Ok(Baseline::from_wire(baseline)),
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
        self.wire.session.bytes_sent()
    }

    /// Resolves when the upload has failed, to be raced against a source that may stall.
    /// It is safe to cancel.
    pub async fn failed(&mut self) -> Error {
        self.wire.session.receive().await.err().unwrap_or_else(Error::unexpected_reply)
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
        match self.wire.call(commit).await? {
            reply::Kind::Snapshot(made) if made.length == self.appended => Ok(made),
            _ => Err(Error::unexpected_reply()),
        }
    }

    /// Sends what is buffered.
    pub async fn flush(&mut self) -> Result<()> {
        self.end_copy().await?;
        match &mut self.chunks {
            Chunks::Plain(plain) => plain.send(&mut self.wire).await?,
            Chunks::Sealed(sealer) => sealer.flush(&mut self.wire).await?,
        }
        self.wire.flush().await
    }

    async fn end_copy(&mut self) -> Result<()> {
        let Some((id, ranges)) = self.copy.take() else { return Ok(()) };
        self.add(request::Kind::Copy(v1::Copy { snapshot: id.to_wire(), ranges })).await
    }

    /// Adds a request that has no answer, after all chunks so far.
    async fn add(&mut self, request: request::Kind) -> Result<()> {
        match &mut self.chunks {
            Chunks::Plain(plain) => {
                plain.send(&mut self.wire).await?;
                self.wire.add(request).await
            }
            Chunks::Sealed(sealer) => sealer.add_request(request, &mut self.wire).await,
        }
    }
}

fn keyed_chunker(seed: &Secret) -> Chunker {
    Chunker::default().keyed(std::array::from_fn(|byte| {
        let derived = seed.derive(&[b"sealstore chunking table v1", &[byte as u8]]);
        u64::from_le_bytes(derived.as_bytes().first_chunk().copied().unwrap_or_default())
    }))
}
