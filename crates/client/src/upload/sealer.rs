//! Encrypts an upload's chunks, a few batches at once, and sends them in order.

use std::{collections::VecDeque, mem, sync::Arc};

use bytes::Bytes;
use sealstore_proto::{
    framing::sealed_chunks_head,
    limits::MAX_SEALED_BATCH,
    v1::{self, reply, request},
};
use tokio::{sync::Mutex, task};

use super::{Wire, signer::Signer};
use crate::{
    Client, Digest, Error, KeySource, ProofEnclave, Result, SnapshotId,
    encryption::{
        chunks::{self, MAX_PLAIN_BYTES, Message, SealedChunk},
        prover::Prover,
    },
};

/// Each batch costs a round trip for its keys, and one for its proof.
const BATCH_BYTES: usize = 4 << 20;
/// What a copied range weighs in a batch: about the pages of the hash tree that it rewrites.
const COPIED_RANGE_BYTES: usize = 4 << 10;
const BATCHES_AHEAD: usize = 2;
/// Zeros from this length on are sent as a hole. As chunks they would each cost a key.
const MIN_HOLE_BYTES: usize = 4 << 10;

enum Step {
    Chunk,
    Zeros(u64),
    Copy(SnapshotId, Vec<v1::Range>),
}

#[derive(Default)]
struct Batch {
    steps: Vec<Step>,
    messages: Vec<Message>,
    bytes: usize,
}

#[derive(Default)]
struct Sealed {
    envelope: Bytes,
    chunks: Vec<SealedChunk>,
    proof: Option<v1::Signed>,
}

/// A batch that a task is encrypting.
struct Pending(Vec<Step>, task::JoinHandle<Result<Sealed>>);

/// What every batch is encrypted with.
struct Means {
    keys: Mutex<KeySource>,
    read_key: Digest,
    compresses: bool,
}

pub(super) struct Sealer {
    client: Client,
    pub(super) signer: Signer,
    means: Arc<Means>,
    /// Until the first chunk, so that an upload which only copies does not start it.
    enclave: Option<ProofEnclave>,
    prover: Option<Prover>,
    filling: Batch,
    pending: VecDeque<Pending>,
    /// A batch is missing, so nothing after it may be sent.
    failure: Option<Error>,
}

impl Sealer {
    pub(super) fn new(
        client: &Client,
        signer: Signer,
        read_key: Digest,
        compresses: bool,
    ) -> Result<Self> {
        Ok(Self {
            client: client.clone(),
            signer,
            means: Arc::new(Means {
                keys: Mutex::new(KeySource::new(client)?),
                read_key,
                compresses,
            }),
            enclave: client.connection.options.proof_enclave.clone(),
            prover: None,
            filling: Batch::default(),
            pending: VecDeque::new(),
            failure: None,
        })
    }

    pub(super) async fn add_chunk(&mut self, chunk: &[u8], wire: &mut Wire) -> Result<()> {
        if chunk.len() >= MIN_HOLE_BYTES && chunk.iter().all(|&byte| byte == 0) {
            return self.add_zeros(chunk.len() as u64, wire).await;
        }
        for part in chunk.chunks(chunk.len().div_ceil(chunk.len().div_ceil(MAX_PLAIN_BYTES))) {
            self.filling.messages.push(Message::new(part));
            self.add(Step::Chunk, part.len(), wire).await?;
        }
        Ok(())
    }

    pub(super) async fn add_zeros(&mut self, length: u64, wire: &mut Wire) -> Result<()> {
        if let Some(Step::Zeros(zeros)) = self.filling.steps.last_mut() {
            *zeros += length;
            return Ok(());
        }
        self.add(Step::Zeros(length), size_of::<Step>(), wire).await
    }

    pub(super) async fn add_copy(
        &mut self,
        source: SnapshotId,
        ranges: Vec<v1::Range>,
        wire: &mut Wire,
    ) -> Result<()> {
        let bytes = ranges.len() * COPIED_RANGE_BYTES;
        self.add(Step::Copy(source, ranges), bytes, wire).await
    }

    pub(super) async fn flush(&mut self, wire: &mut Wire) -> Result<()> {
        self.advance(0, wire).await
    }

    async fn add(&mut self, step: Step, bytes: usize, wire: &mut Wire) -> Result<()> {
        self.filling.steps.push(step);
        self.filling.bytes += bytes;
        if self.filling.bytes >= BATCH_BYTES || self.filling.messages.len() >= MAX_SEALED_BATCH {
            self.advance(BATCHES_AHEAD, wire).await?;
        }
        Ok(())
    }

    /// Starts on the batch that is filling, and sends all but the last `ahead`.
    async fn advance(&mut self, ahead: usize, wire: &mut Wire) -> Result<()> {
        // It stays failed if this is cancelled, since a batch may then be half sent.
        if let Some(failure) =
            self.failure.replace(Error::invalid("the upload was interrupted; start another"))
        {
            return Err(self.failure.insert(failure).clone());
        }
        let advanced = async {
            self.start(wire).await?;
            while self.pending.len() > ahead
                && let Some(mut next) = self.pending.pop_front()
            {
                let sealed = (&mut next.1).await.map_err(Error::protocol)??;
                send(mem::take(&mut next.0), sealed, &mut self.signer, wire).await?;
            }
            Ok(())
        };
        let advanced: Result<()> = advanced.await;
        self.failure = advanced.clone().err();
        advanced
    }

    async fn start(&mut self, wire: &mut Wire) -> Result<()> {
        let Batch { steps, messages, .. } = mem::take(&mut self.filling);
        if let Some(enclave) = self.enclave.take_if(|_| !messages.is_empty()) {
            self.prover = enclave.begin(&self.client, wire).await?;
        }
        if !steps.is_empty() {
            let sealing = seal(self.means.clone(), self.prover.clone(), messages);
            self.pending.push_back(Pending(steps, task::spawn(sealing)));
        }
        Ok(())
    }
}

impl Drop for Pending {
    fn drop(&mut self) {
        self.1.abort();
    }
}

async fn seal(
    means: Arc<Means>,
    prover: Option<Prover>,
    mut messages: Vec<Message>,
) -> Result<Sealed> {
    if messages.is_empty() {
        return Ok(Sealed::default());
    }
    let (compresses, read_key) = (means.compresses, means.read_key);
    let hashed = task::spawn_blocking(move || {
        if compresses {
            Message::compress_all(&mut messages);
        }
        (messages.iter().map(Message::digest).collect::<Vec<_>>(), messages)
    });
    let (digests, messages) = hashed.await.map_err(Error::protocol)?;
    let requests: Vec<_> = digests.iter().map(chunks::key_request).collect();
    let answers = means.keys.lock().await.derive(&requests).await?;
    let sealed = task::spawn_blocking(move || {
        let (envelope, chunks) =
            chunks::seal_all(messages.into_iter().zip(digests), &answers, &read_key)?;
        let proof =
            prover.and_then(|it| it.prove(chunks.iter().map(|it| it.ciphertext.clone()).collect()));
        Ok(Sealed { envelope, chunks, proof })
    });
    sealed.await.map_err(Error::protocol)?
}

async fn send(
    steps: Vec<Step>,
    sealed: Sealed,
    signer: &mut Signer,
    wire: &mut Wire,
) -> Result<()> {
    let stored = match sealed.proof {
        None => vec![0; sealed.chunks.len()].into(),
        Some(proof) => match wire.call(request::Kind::Offer(proof)).await? {
            reply::Kind::Stored(stored) if stored.len() == sealed.chunks.len() => stored,
            _ => return Err(Error::unexpected_reply()),
        },
    };
    let mut chunks = sealed.chunks.into_iter().zip(stored);
    let mut request = ChunksRequest { envelope: sealed.envelope, ..Default::default() };
    signer.expect(steps.iter().filter_map(|step| match step {
        Step::Copy(source, ranges) => Some((*source, &ranges[..])),
        _ => None,
    }));
    for step in steps {
        let other = match step {
            Step::Chunk => {
                let (chunk, stored) = chunks.next().ok_or_else(Error::unexpected_reply)?;
                signer.add_chunk(chunk.tag, chunk.plain_length);
                request.add(&chunk, stored == 1, wire).await?;
                continue;
            }
            Step::Zeros(length) => {
                signer.add_zeros(length);
                request::Kind::Zeros(length)
            }
            Step::Copy(source, ranges) => {
                request::Kind::Copy(signer.add_copy(source, ranges, wire).await?)
            }
        };
        request.send(wire).await?;
        wire.add(other).await?;
    }
    request.send(wire).await?;
    signer.send_pages(wire).await
}

#[derive(Default)]
struct ChunksRequest {
    envelope: Bytes,
    content: Vec<u8>,
    lengths: Vec<u32>,
    plain_lengths: Vec<u32>,
    keys: Vec<u8>,
}

impl ChunksRequest {
    async fn add(&mut self, chunk: &SealedChunk, is_stored: bool, wire: &mut Wire) -> Result<()> {
        let content = if is_stored { &[][..] } else { &chunk.ciphertext };
        if self.content.len() + content.len() > wire.message_bytes {
            self.send(wire).await?;
        }
        self.content.extend_from_slice(content);
        self.lengths.push(content.len() as u32);
        self.plain_lengths.push(chunk.plain_length);
        self.keys.extend_from_slice(&chunk.wrapped_key);
        Ok(())
    }

    async fn send(&mut self, wire: &mut Wire) -> Result<()> {
        if self.lengths.is_empty() {
            return Ok(());
        }
        let (lengths, keys) =
            (mem::take(&mut self.plain_lengths), mem::take(&mut self.keys).into());
        let locks = v1::Locks { envelope: self.envelope.clone(), lengths, keys };
        let head = sealed_chunks_head(mem::take(&mut self.lengths), locks, self.content.len());
        wire.add_framed(&head, &self.content).await?;
        self.content.clear();
        Ok(())
    }
}
