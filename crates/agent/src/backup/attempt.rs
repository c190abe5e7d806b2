//! One attempt at a backup: sends what the producing thread makes, and commits it.

use std::pin::pin;

use bytes::Bytes;
use sealstore_client::{Client, Upload};
use tokio::sync::mpsc;

use super::packer::{Packed, Packer};
use super::steps::{StepBatch, StepSender, UploadStep};
use super::{Backup, Saved};
use crate::cache::{CacheCandidate, CacheFolder};
use crate::event::Reporter;
use crate::retry::Backoff;
use crate::worker::spawn;
use crate::{Error, Report, Result};

/// The number of batches, of up to 1 MiB each, that may wait between the thread and the sender.
const QUEUED_BATCHES: usize = 3;

/// Appends a snapshot's bytes to the packer, and returns how many of the last are its manifest.
pub(super) trait Produce: FnOnce(&mut Packer) -> Result<u64> + Send + 'static {}
impl<F: FnOnce(&mut Packer) -> Result<u64> + Send + 'static> Produce for F {}

/// Whether a source could be read again, if what was copied in its place turned out to be damaged.
#[derive(Clone, Copy)]
pub(super) enum SourceReads {
    Once,
    Repeatable,
}

/// An open upload, and the cache files that it may copy from.
pub(super) struct Attempt<'a> {
    backup: &'a Backup,
    pub upload: Upload,
    cache: Option<CacheFolder>,
    /// Cache files whose snapshots the daemon still has, and has not marked as damaged.
    parents: Vec<CacheCandidate>,
}

impl<'a> Attempt<'a> {
    pub(super) async fn open(
        backup: &'a Backup,
        client: &Client,
        reading: SourceReads,
    ) -> Result<Self> {
        let mut upload = client.upload().await?;
        let cache = backup.cache(client);
        let mut parents = Vec::new();
        if let Some(cache) = cache.as_ref().filter(|_| !backup.force) {
            for candidate in cache.candidates() {
                let may_copy = match reading {
                    SourceReads::Once => upload.verify_source(candidate.snapshot()).await?,
                    SourceReads::Repeatable => upload.can_copy_from(candidate.snapshot()).await?,
                };
                match may_copy {
                    true => parents.push(candidate),
                    false => cache.discard(&[candidate.snapshot()]),
                }
            }
        }
        Ok(Self { backup, upload, cache, parents })
    }

    /// Commits what `produce` makes, provided that `source_outcome` succeeds too. For a command,
    /// that is its exit status.
    pub(super) async fn save(
        self,
        produce: impl Produce,
        source_outcome: impl Future<Output = Result<()>>,
        backoff: &mut Backoff,
    ) -> Result<Saved> {
        let cache = self.cache.clone();
        let parents: Vec<_> = self.parents.iter().map(CacheCandidate::snapshot).collect();
        // This future is large, and would otherwise take room on every caller's stack.
        let saved = Box::pin(self.send_and_commit(produce, source_outcome, backoff)).await;
        if let (Err(error), Some(cache)) = (&saved, cache)
            && error.is_lost_source()
            && !parents.is_empty()
        {
            cache.discard(&parents);
            return Err(Error::SourceLost);
        }
        saved
    }

    async fn send_and_commit(
        self,
        produce: impl Produce,
        source_outcome: impl Future<Output = Result<()>>,
        backoff: &mut Backoff,
    ) -> Result<Saved> {
        let Self { backup, mut upload, cache, parents } = self;
        let (mut packer, mut batches) = packer(backup);
        packer.chunker = upload.chunker().clone();
        let folder = cache.clone();
        let result = spawn(move || {
            if let Some(folder) = folder {
                packer.use_cache(&folder, parents);
            }
            packer.run(produce)
        });
        let (mut result, mut source_outcome) = (pin!(result), pin!(source_outcome));
        let (mut packed, mut source_succeeded) = (None, false);
        while packed.is_none() || !source_succeeded {
            tokio::select! {
                batch = batches.recv(), if packed.is_none() => match batch {
                    Some(batch) => send(&mut upload, batch, backoff).await?,
                    None => packed = Some(match (&mut result).await {
                        // Wait before reporting this. A command that printed nothing has usually
                        // failed, and its exit status is the better error.
                        Err(error @ Error::NoData(_)) => Err(error),
                        packed => Ok(packed?),
                    }),
                },
                outcome = &mut source_outcome, if !source_succeeded => source_succeeded = outcome.map(|()| true)?,
                error = upload.failed() => return Err(error.into()),
            }
        }
        let packed = packed.ok_or(Error::WorkerLost)??;
        let description = backup.description(&packed);
        let Packed { report, is_compared, pending_header, .. } = packed;
        upload.flush().await?;
        let bytes_sent = upload.bytes_sent();
        let snapshot = upload.commit(description).await?;
        if let (Some(pending_header), Some(cache)) = (pending_header, cache)
            && pending_header.write(snapshot.id, true).is_ok()
        {
            cache.prune(pending_header.path());
        }
        Ok(Saved { snapshot, report, bytes_sent, is_compared })
    }
}

/// Runs `produce` with a packer that reads no content, and sends nothing.
pub(super) async fn dry_run(backup: &Backup, produce: impl Produce) -> Result<Report> {
    let (mut packer, mut batches) = packer(backup);
    packer.dry_run = true;
    let result = spawn(move || packer.run(produce));
    while batches.recv().await.is_some() {}
    Ok(result.await?.report)
}

/// The content and the manifest that `produce` would send.
#[cfg(any(fuzzing, clippy))]
pub(crate) fn pack_in_memory(
    produce: impl FnOnce(&mut Packer) -> Result<u64>,
) -> Result<(Vec<u8>, Vec<u8>)> {
    let (sender, mut batches) = mpsc::channel(1 << 20);
    let packer = Packer::new(StepSender::new(sender), Reporter::new(Default::default()), u64::MAX);
    let (manifest_size, mut content) = (packer.run(produce)?.manifest_size, Vec::new());
    while let Ok(batch) = batches.try_recv() {
        for step in batch.steps {
            match step {
                UploadStep::Chunks(range, _) => content.extend(&batch.bytes[range]),
                UploadStep::Repeats(range, count) => {
                    content.extend(batch.bytes[range].repeat(count))
                }
                _ => {}
            }
        }
    }
    let manifest = content.split_off(content.len() - manifest_size as usize);
    Ok((content, manifest))
}

fn packer(backup: &Backup) -> (Packer, mpsc::Receiver<StepBatch>) {
    let (sender, batches) = mpsc::channel(QUEUED_BATCHES);
    let reporter = Reporter::new(backup.observer.clone());
    (Packer::new(StepSender::new(sender), reporter, backup.checkpoint_bytes), batches)
}

async fn send(upload: &mut Upload, batch: StepBatch, backoff: &mut Backoff) -> Result<()> {
    let bytes = Bytes::from(batch.bytes);
    for step in batch.steps {
        match step {
            UploadStep::Chunks(range, lengths) => {
                upload.chunks(bytes.slice(range), &lengths).await?
            }
            UploadStep::Repeats(range, count) => {
                for _ in 0..count {
                    upload.chunk(&bytes[range.clone()]).await?;
                }
            }
            UploadStep::Copy(snapshot, range) => upload.copy(snapshot, range).await?,
            UploadStep::Probe(snapshot, answer) => {
                upload.flush().await?;
                // The thread is gone only if the backup has failed, and that error is reported
                // elsewhere.
                answer.send(upload.can_copy_from(snapshot).await?).ok();
            }
            UploadStep::Checkpoint(pending_header) => {
                if pending_header.write(upload.checkpoint().await?, false).is_ok() {
                    backoff.reset();
                }
            }
        }
    }
    Ok(())
}
