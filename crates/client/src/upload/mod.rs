//! A snapshot under construction.

mod baseline;
mod encryptor;
mod plain;
mod proofs;
mod replace;
mod sender;
mod signer;
mod throttle;

use std::{ops::Range, sync::Arc, time::SystemTime};

use bytes::Bytes;
use sealstore_authority::Secret;
use sealstore_chunking::Chunker;
use sealstore_proto::{
    internal::Rpc,
    limits::{MAX_CHUNK_BYTES, MAX_LIST_ITEMS},
    v1::{self, reply, request},
};

pub use self::baseline::Baseline;

use self::{
    encryptor::Encryptor, plain::PlainChunks, proofs::ProofSetup, replace::Original,
    sender::RequestSender, signer::TreeSigner,
};
use crate::{
    Description, Error, KeySource, Result, Snapshot, SnapshotId, clock::unix_seconds,
    connection::Connection, encryption::statement::description_digest,
};

/// A snapshot that is built from chunks and from ranges of earlier snapshots, in order.
/// Dropping it before [`Upload::commit`] leaves no snapshot.
pub struct Upload {
    sender: RequestSender,
    chunks: ChunkPath,
    chunker: Chunker,
    /// Copied ranges that have not been sent yet. They come after all that `chunks` has buffered.
    copy: Option<(SnapshotId, Vec<v1::Range>)>,
    appended: u64,
    /// The snapshot whose place this one is to take.
    replaces: Option<Original>,
}

/// How chunks travel, which depends on who encrypts them.
enum ChunkPath {
    Plain(PlainChunks),
    Encrypted(Box<Encryptor>),
}

impl Upload {
    pub(crate) async fn start(connection: &Arc<Connection>) -> Result<Self> {
        let options = &connection.options;
        let (core, header) = connection.attest_ready().await?;
        let sender = RequestSender::new(
            connection.session_with(&core, Rpc::Upload).await?,
            options.upload_limit,
        );
        let is_slow = options.upload_limit.is_some() || !connection.link.is_on_this_machine();
        let welcome = sender.session.welcome();
        // Never compress if the store pads its frames. The host would see on the wire the
        // compressed lengths that the padding hides.
        let compresses = !welcome.pads_frames && options.compress_uploads.unwrap_or(is_slow);
        connection.remember_mode(&header)?;
        let (chunks, seed) = match connection.authenticator(header, &sender.session, Rpc::Upload)? {
            None => (
                ChunkPath::Plain(PlainChunks::new(compresses)),
                Secret::try_from(&welcome.chunking_seed[..]).ok(),
            ),
            Some(authenticator) => {
                let (key, seed) =
                    (authenticator.keys.newest, authenticator.keys.chunking_seed.clone());
                let compresses =
                    authenticator.header.client_encryption().is_some_and(|it| it.compresses);
                let proof_setup = options.proof_enclave.clone().map(|enclave| ProofSetup {
                    enclave,
                    store: authenticator.header.store(),
                    link: connection.link.clone(),
                    seen_state: connection.seen_state.clone(),
                });
                let signer = TreeSigner::new(
                    connection.signing_key.clone(),
                    connection.known_snapshots.clone(),
                    authenticator,
                    sender.session.id_seed()?,
                );
                let keys = KeySource::new(connection.clone())?;
                let encryptor = Encryptor::new(signer, keys, key, compresses, proof_setup);
                (ChunkPath::Encrypted(Box::new(encryptor)), seed)
            }
        };
        let chunker = seed.as_ref().map_or_else(Chunker::default, keyed_chunker);
        Ok(Self { sender, chunks, chunker, copy: None, appended: 0, replaces: None })
    }

    /// The chunker to cut with, so that chunks are duplicates of those that the store's other
    /// clients send. The cuts depend on a secret of the store's, so that chunk lengths do not
    /// identify a known file.
    pub fn chunker(&self) -> &Chunker {
        &self.chunker
    }

    /// Whether this client encrypts the chunks, under the read key that was current at the start.
    pub(crate) fn is_client_encrypted(&self) -> bool {
        matches!(self.chunks, ChunkPath::Encrypted(_))
    }

    /// Says, before anything is appended, that the chunks will be a volume's or a journal's.
    pub(crate) async fn begin(&mut self, request: request::Kind) -> Result<()> {
        self.sender.add(request).await
    }

    /// Appends one chunk of 1 to 65,536 bytes. Equal chunks are stored once, so cut with [`Upload::chunker`].
    pub async fn chunk(&mut self, chunk: &[u8]) -> Result<()> {
        check_chunk_length(chunk.len())?;
        self.end_copy().await?;
        match &mut self.chunks {
            ChunkPath::Plain(plain) => plain.add(chunk, &mut self.sender).await?,
            ChunkPath::Encrypted(encryptor) => encryptor.add_chunk(chunk, &mut self.sender).await?,
        }
        self.appended += chunk.len() as u64;
        Ok(())
    }

    /// Appends chunks of these `lengths`, which lie one after another in `content`. That is like
    /// calling [`Upload::chunk`] for each, but an unshielded daemon is passed up to 1 MiB at a time
    /// without a copy. It may then keep all the memory that `content` is a slice of, until it is done.
    pub async fn chunks(&mut self, content: Bytes, lengths: &[usize]) -> Result<()> {
        lengths.iter().copied().try_for_each(check_chunk_length)?;
        let length = content.len();
        if lengths.iter().sum::<usize>() != length {
            return Err(Error::invalid("the chunks' lengths must add up to that of their content"));
        }
        self.end_copy().await?;
        match &mut self.chunks {
            ChunkPath::Plain(plain) => plain.add_all(content, lengths, &mut self.sender).await?,
            ChunkPath::Encrypted(encryptor) => {
                for chunk in plain::split(&content, lengths) {
                    encryptor.add_chunk(chunk, &mut self.sender).await?;
                }
            }
        }
        self.appended += length as u64;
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
        match &mut self.chunks {
            ChunkPath::Plain(plain) => {
                plain.send(&mut self.sender).await?;
                self.sender.add(request::Kind::Zeros(length)).await
            }
            ChunkPath::Encrypted(encryptor) => encryptor.add_zeros(length, &mut self.sender).await,
        }
    }

    /// Whether [`Upload::copy`] may name this snapshot. It needs no right to read.
    ///
    /// After a yes the upload keeps the snapshot, even if someone forgets it. A long upload should
    /// ask again now and then, since the answer turns to no once the snapshot is found damaged.
    ///
    /// In a client-encrypted store it is also no for a snapshot that is not signed. One that copies from
    /// that all the same is partly unauthenticated.
    pub async fn can_copy_from(&mut self, source: SnapshotId) -> Result<bool> {
        self.ask(source, request::Kind::Probe).await
    }

    /// Like [`Upload::can_copy_from`], but the daemon first reads the snapshot's list of chunks. That
    /// is worth its time where the data could not be sent again if a copy failed, as with a pipe.
    pub async fn verify_source(&mut self, source: SnapshotId) -> Result<bool> {
        self.ask(source, request::Kind::Verify).await
    }

    async fn ask(
        &mut self,
        source: SnapshotId,
        question: fn(Bytes) -> request::Kind,
    ) -> Result<bool> {
        match (self.sender.call(question(source.to_wire())).await?, &mut self.chunks) {
            (reply::Kind::Exists(true), ChunkPath::Encrypted(encryptor)) => {
                match encryptor.signer.statement_of(source, &mut self.sender).await {
                    Ok(Some(signed)) => {
                        Ok(signed.root.iter().all(|root| root.unsigned_length == 0))
                    }
                    Ok(None) | Err(Error::Damaged) => Ok(false),
                    Err(error) => Err(error),
                }
            }
            (reply::Kind::Exists(exists), _) => Ok(exists),
            _ => Err(Error::unexpected_reply()),
        }
    }

    /// Lets later copies reach all that a journal holds now.
    pub(crate) async fn renew_source(&mut self, journal: SnapshotId) -> Result<()> {
        self.end_copy().await?;
        let ChunkPath::Encrypted(encryptor) = &mut self.chunks else {
            // If the answer is no, the next copy fails and says why.
            return self.can_copy_from(journal).await.map(drop);
        };
        encryptor.flush(&mut self.sender).await?;
        encryptor.signer.renew(journal, &mut self.sender).await
    }

    /// In a client-encrypted store, checks the name and size that the daemon has listed for a
    /// volume against what its writer signed.
    pub(crate) async fn check_volume(
        &mut self,
        id: SnapshotId,
        name: &str,
        size: u64,
    ) -> Result<()> {
        let ChunkPath::Encrypted(encryptor) = &mut self.chunks else { return Ok(()) };
        match encryptor.signer.statement_of(id, &mut self.sender).await? {
            Some(signed) if signed.description != description_digest(name, &[], None) => {
                Err(Error::Forged("it is another volume than the one that was asked for"))
            }
            // The volume may simply have been resized since it was listed, so this is a conflict
            // and not a forgery.
            Some(signed) if signed.length != size => Err(Error::Conflict),
            Some(_) => Ok(()),
            None => encryptor.signer.accept_unsigned(id),
        }
    }

    /// Where the job called `name` found data before. It needs no right to read.
    pub async fn baseline(&mut self, name: &str) -> Result<Baseline> {
        match self.sender.call(request::Kind::GetBaseline(name.into())).await? {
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
        match (description.replaces, &self.replaces) {
            (Some(old), _) => self.commit_replacement(old, description.commit).await,
            (None, None) => self.finish(description.commit).await,
            (None, Some(_)) => Err(Error::invalid(
                "an upload that replaces a snapshot has to commit with `Description::replacing`",
            )),
        }
    }

    /// The bytes appended so far.
    pub fn appended(&self) -> u64 {
        self.appended
    }

    /// The bytes of the inner session that were sent so far.
    pub fn bytes_sent(&self) -> u64 {
        self.sender.session.bytes_sent()
    }

    /// Resolves when the upload has failed, to be raced against a source that may stall.
    /// It is safe to cancel.
    pub async fn failed(&mut self) -> Error {
        self.sender.session.receive().await.err().unwrap_or_else(Error::unexpected_reply)
    }

    async fn finish(&mut self, commit: v1::Commit) -> Result<Snapshot> {
        let statement = v1::Statement {
            description: description_digest(&commit.name, &commit.tags, commit.time),
            time: unix_seconds(SystemTime::now()),
            ..Default::default()
        };
        self.finish_as(statement, commit).await
    }

    /// Commits a snapshot. Where it is signed, `statement` has its description and time.
    async fn finish_as(
        &mut self,
        statement: v1::Statement,
        commit: v1::Commit,
    ) -> Result<Snapshot> {
        let v1::Commit { manifest_length, incomplete, .. } = commit;
        let statement = v1::Statement { manifest_length, incomplete, ..statement };
        let request = |tree_end| request::Kind::Commit(v1::Commit { tree_end, ..commit });
        Snapshot::from_wire(self.send_commit(statement, request).await?)
    }

    /// Makes all that was appended the content of the volume called `name`, and starts afresh.
    pub(crate) async fn commit_volume(
        &mut self,
        name: &str,
        commit: v1::CommitVolume,
    ) -> Result<v1::Snapshot> {
        let statement = v1::Statement {
            id: commit.id.clone(),
            description: description_digest(name, &[], None),
            version: commit.version.saturating_add(1),
            time: unix_seconds(SystemTime::now()),
            ..Default::default()
        };
        let request =
            |tree_end| request::Kind::CommitVolume(v1::CommitVolume { tree_end, ..commit });
        let made = self.send_commit(statement, request).await?;
        if made.name != name {
            return Err(Error::unexpected_reply());
        }
        self.appended = 0;
        Ok(made)
    }

    /// Sends the commit that `request` builds. In a client-encrypted store it first completes and
    /// signs `statement`.
    async fn send_commit(
        &mut self,
        statement: v1::Statement,
        request: impl FnOnce(Option<v1::TreeEnd>) -> request::Kind,
    ) -> Result<v1::Snapshot> {
        self.flush().await?;
        let (length, version) = (self.appended, statement.version);
        let mut signer = match &mut self.chunks {
            ChunkPath::Encrypted(encryptor) => Some(&mut encryptor.signer),
            ChunkPath::Plain(_) => None,
        };
        let signed = signer.as_mut().map(|it| it.sign(v1::Statement { length, ..statement }));
        let (tree_end, id) = signed.transpose()?.unzip();
        match self.sender.call(request(tree_end)).await? {
            reply::Kind::Snapshot(made)
                if made.length == length && id.iter().all(|id| made.id == id) =>
            {
                if let Some(signer) = signer {
                    signer.committed(Snapshot::from_wire(made.clone())?.id, version);
                }
                Ok(made)
            }
            _ => Err(Error::unexpected_reply()),
        }
    }

    /// Sends what is buffered.
    pub async fn flush(&mut self) -> Result<()> {
        self.end_copy().await?;
        match &mut self.chunks {
            ChunkPath::Plain(plain) => plain.send(&mut self.sender).await?,
            ChunkPath::Encrypted(encryptor) => encryptor.flush(&mut self.sender).await?,
        }
        self.sender.flush().await
    }

    async fn end_copy(&mut self) -> Result<()> {
        let Some((id, ranges)) = self.copy.take() else { return Ok(()) };
        match &mut self.chunks {
            ChunkPath::Plain(plain) => {
                plain.send(&mut self.sender).await?;
                let copy = v1::Copy { snapshot: id.to_wire(), ranges, ..Default::default() };
                self.sender.add(request::Kind::Copy(copy)).await
            }
            ChunkPath::Encrypted(encryptor) => {
                encryptor.add_copy(id, ranges, &mut self.sender).await
            }
        }
    }
}

fn check_chunk_length(length: usize) -> Result<()> {
    let is_valid = (1..=MAX_CHUNK_BYTES).contains(&length);
    is_valid.then_some(()).ok_or_else(|| Error::invalid("a chunk is 1 to 65,536 bytes"))
}

pub(crate) fn keyed_chunker(seed: &Secret) -> Chunker {
    Chunker::default().keyed(std::array::from_fn(|byte| {
        let derived = seed.derive(&[b"sealstore chunking table v1", &[byte as u8]]);
        u64::from_le_bytes(derived.as_bytes().first_chunk().copied().unwrap_or_default())
    }))
}
