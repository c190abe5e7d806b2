//! Encrypts an upload's chunks, a few batches at once, and sends them in order.

use std::{collections::VecDeque, mem, sync::Arc};

use bytes::Bytes;
use sealstore_common::framing::encrypted_chunks_head;
use sealstore_proto::{
    limits::MAX_KEY_BATCH,
    v1::{self, reply, request},
};
use tokio::{sync::Mutex, task};

use super::{
    proofs::ProofSetup,
    sender::{RequestSender, take_content},
    signer::TreeSigner,
};
use crate::{
    Digest, Error, KeySource, Result, SnapshotId,
    encryption::chunks::{self, ChunkMessage, EncryptedChunk, MAX_PLAIN_BYTES},
    proof_enclave::Prover,
};

/// Batches are large, because each costs one round trip for its keys and one for its proof.
const BATCH_BYTES: usize = 4 << 20;
/// What a copied range counts for in a batch's size. It is about the size of the hash tree's pages
/// that the copy rewrites.
const COPIED_RANGE_BYTES: usize = 4 << 10;
const BATCHES_AHEAD: usize = 2;
/// Chunks of zeros from this length on are sent as holes, because each chunk would cost a key.
const MIN_HOLE_BYTES: usize = 4 << 10;

enum BatchItem {
    Chunk,
    Zeros(u64),
    Copy(SnapshotId, Vec<v1::Range>),
}

#[derive(Default)]
struct PlainBatch {
    items: Vec<BatchItem>,
    messages: Vec<ChunkMessage>,
    bytes: usize,
}

#[derive(Default)]
struct EncryptedBatch {
    envelope: Bytes,
    chunks: Vec<EncryptedChunk>,
    proof: Option<v1::Signed>,
}

/// A batch that a task is encrypting.
struct PendingBatch {
    items: Vec<BatchItem>,
    task: task::JoinHandle<Result<EncryptedBatch>>,
}

/// What every batch is encrypted with.
struct BatchKeys {
    keys: Mutex<KeySource>,
    read_key: Digest,
    compresses: bool,
}

/// Gathers an upload's chunks, holes and copies into batches, and encrypts each in a task.
pub(super) struct Encryptor {
    pub(super) signer: TreeSigner,
    batch_keys: Arc<BatchKeys>,
    /// This waits for the first chunk, so that an upload which only copies never calls the enclave.
    proof_setup: Option<ProofSetup>,
    prover: Option<Prover>,
    filling: PlainBatch,
    pending: VecDeque<PendingBatch>,
    /// Set once a batch has failed. Nothing after it may be sent, or the snapshot would have a gap.
    failure: Option<Error>,
}

impl Encryptor {
    pub(super) fn new(
        signer: TreeSigner,
        keys: KeySource,
        read_key: Digest,
        compresses: bool,
        proof_setup: Option<ProofSetup>,
    ) -> Self {
        Self {
            signer,
            batch_keys: Arc::new(BatchKeys { keys: Mutex::new(keys), read_key, compresses }),
            proof_setup,
            prover: None,
            filling: PlainBatch::default(),
            pending: VecDeque::new(),
            failure: None,
        }
    }

    pub(super) async fn add_chunk(
        &mut self,
        chunk: &[u8],
        sender: &mut RequestSender,
    ) -> Result<()> {
        if chunk.len() >= MIN_HOLE_BYTES && chunk.iter().all(|&byte| byte == 0) {
            return self.add_zeros(chunk.len() as u64, sender).await;
        }
        for part in chunk.chunks(chunk.len().div_ceil(chunk.len().div_ceil(MAX_PLAIN_BYTES))) {
            self.filling.messages.push(ChunkMessage::new(part));
            self.add(BatchItem::Chunk, part.len(), sender).await?;
        }
        Ok(())
    }

    pub(super) async fn add_zeros(
        &mut self,
        length: u64,
        sender: &mut RequestSender,
    ) -> Result<()> {
        if let Some(BatchItem::Zeros(zeros)) = self.filling.items.last_mut() {
            *zeros += length;
            return Ok(());
        }
        self.add(BatchItem::Zeros(length), size_of::<BatchItem>(), sender).await
    }

    pub(super) async fn add_copy(
        &mut self,
        source: SnapshotId,
        ranges: Vec<v1::Range>,
        sender: &mut RequestSender,
    ) -> Result<()> {
        let bytes = ranges.len() * COPIED_RANGE_BYTES;
        self.add(BatchItem::Copy(source, ranges), bytes, sender).await
    }

    pub(super) async fn flush(&mut self, sender: &mut RequestSender) -> Result<()> {
        self.advance(0, sender).await
    }

    async fn add(
        &mut self,
        item: BatchItem,
        bytes: usize,
        sender: &mut RequestSender,
    ) -> Result<()> {
        self.filling.items.push(item);
        self.filling.bytes += bytes;
        if self.filling.bytes >= BATCH_BYTES || self.filling.messages.len() >= MAX_KEY_BATCH {
            self.advance(BATCHES_AHEAD, sender).await?;
        }
        Ok(())
    }

    /// Starts to encrypt the batch that is filling, and sends all pending batches but the last
    /// `ahead`.
    async fn advance(&mut self, ahead: usize, sender: &mut RequestSender) -> Result<()> {
        // Mark the upload as failed until this call finishes. If it is cancelled, a batch may be
        // half sent.
        if let Some(failure) =
            self.failure.replace(Error::invalid("the upload was interrupted; start another"))
        {
            return Err(self.failure.insert(failure).clone());
        }
        let advanced = async {
            self.start(sender).await?;
            while self.pending.len() > ahead
                && let Some(mut next) = self.pending.pop_front()
            {
                let encrypted = (&mut next.task).await.map_err(Error::protocol)??;
                send(mem::take(&mut next.items), encrypted, &mut self.signer, sender).await?;
            }
            Ok(())
        };
        let advanced: Result<()> = advanced.await;
        self.failure = advanced.clone().err();
        advanced
    }

    async fn start(&mut self, sender: &mut RequestSender) -> Result<()> {
        let PlainBatch { items, messages, .. } = mem::take(&mut self.filling);
        if let Some(setup) = self.proof_setup.take_if(|_| !messages.is_empty()) {
            self.prover = setup.begin(sender).await?;
        }
        if !items.is_empty() {
            let encrypting = encrypt(self.batch_keys.clone(), self.prover.clone(), messages);
            self.pending.push_back(PendingBatch { items, task: task::spawn(encrypting) });
        }
        Ok(())
    }
}

impl Drop for PendingBatch {
    fn drop(&mut self) {
        self.task.abort();
    }
}

async fn encrypt(
    batch_keys: Arc<BatchKeys>,
    prover: Option<Prover>,
    mut messages: Vec<ChunkMessage>,
) -> Result<EncryptedBatch> {
    if messages.is_empty() {
        return Ok(EncryptedBatch::default());
    }
    let (compresses, read_key) = (batch_keys.compresses, batch_keys.read_key);
    let hashed = task::spawn_blocking(move || {
        if compresses {
            ChunkMessage::compress_all(&mut messages);
        }
        (messages.iter().map(ChunkMessage::digest).collect::<Vec<_>>(), messages)
    });
    let (digests, messages) = hashed.await.map_err(Error::protocol)?;
    let requests: Vec<_> = digests.iter().map(chunks::key_request).collect();
    let answers = batch_keys.keys.lock().await.derive(&requests).await?;
    let encrypted = task::spawn_blocking(move || {
        let (envelope, chunks) =
            chunks::encrypt_all(messages.into_iter().zip(digests), &answers, &read_key)?;
        let proof =
            prover.and_then(|it| it.prove(chunks.iter().map(|it| it.ciphertext.clone()).collect()));
        Ok(EncryptedBatch { envelope, chunks, proof })
    });
    encrypted.await.map_err(Error::protocol)?
}

async fn send(
    items: Vec<BatchItem>,
    encrypted: EncryptedBatch,
    signer: &mut TreeSigner,
    sender: &mut RequestSender,
) -> Result<()> {
    let stored = match encrypted.proof {
        None => vec![0; encrypted.chunks.len()].into(),
        Some(proof) => match sender.call(request::Kind::Offer(proof)).await? {
            reply::Kind::Stored(stored) if stored.len() == encrypted.chunks.len() => stored,
            _ => return Err(Error::unexpected_reply()),
        },
    };
    let mut chunks = encrypted.chunks.into_iter().zip(stored);
    let mut request = ChunksRequest { envelope: encrypted.envelope, ..Default::default() };
    signer.expect(items.iter().filter_map(|item| match item {
        BatchItem::Copy(source, ranges) => Some((*source, &ranges[..])),
        _ => None,
    }));
    for item in items {
        let other = match item {
            BatchItem::Chunk => {
                let (chunk, stored) = chunks.next().ok_or_else(Error::unexpected_reply)?;
                signer.add_chunk(chunk.tag, chunk.plain_length);
                request.add(&chunk, stored == 1, sender).await?;
                continue;
            }
            BatchItem::Zeros(length) => {
                signer.add_zeros(length);
                request::Kind::Zeros(length)
            }
            BatchItem::Copy(source, ranges) => {
                request::Kind::Copy(signer.add_copy(source, ranges, sender).await?)
            }
        };
        request.send(sender).await?;
        sender.add(other).await?;
    }
    request.send(sender).await?;
    signer.send_pages(sender).await
}

/// Consecutive encrypted chunks that are sent in one request.
#[derive(Default)]
struct ChunksRequest {
    envelope: Bytes,
    content: Vec<u8>,
    lengths: Vec<u32>,
    plain_lengths: Vec<u32>,
    keys: Vec<u8>,
}

impl ChunksRequest {
    async fn add(
        &mut self,
        chunk: &EncryptedChunk,
        is_stored: bool,
        sender: &mut RequestSender,
    ) -> Result<()> {
        let content = if is_stored { &[][..] } else { &chunk.ciphertext };
        if self.content.len() + content.len() > sender.message_bytes {
            self.send(sender).await?;
        }
        self.content.extend_from_slice(content);
        self.lengths.push(content.len() as u32);
        self.plain_lengths.push(chunk.plain_length);
        self.keys.extend_from_slice(&chunk.wrapped_key);
        Ok(())
    }

    async fn send(&mut self, sender: &mut RequestSender) -> Result<()> {
        if self.lengths.is_empty() {
            return Ok(());
        }
        let (lengths, keys) =
            (mem::take(&mut self.plain_lengths), mem::take(&mut self.keys).into());
        let locks = v1::Locks { envelope: self.envelope.clone(), lengths, keys };
        let head = encrypted_chunks_head(mem::take(&mut self.lengths), locks, self.content.len());
        sender.add_framed(&head, take_content(&mut self.content)).await
    }
}
