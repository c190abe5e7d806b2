//! One attempt at a backup: sends what the producing thread makes, and commits it.

use std::pin::pin;

use sealstore_client::{Client, Upload};
use tokio::sync::mpsc;

use super::outbox::{Batch, Outbox, Step};
use super::packer::{Packed, Packer};
use super::{Backup, Saved};
use crate::cache::{Candidate, Folder};
use crate::event::Reporter;
use crate::retry::Backoff;
use crate::worker::spawn;
use crate::{Error, Report, Result};

/// Batches between the thread and the sender, of about 256 KiB each.
const QUEUED_BATCHES: usize = 8;

/// Appends a snapshot's bytes to the packer, and returns how many of the last are its manifest.
pub(super) trait Produce: FnOnce(&mut Packer) -> Result<u64> + Send + 'static {}
impl<F: FnOnce(&mut Packer) -> Result<u64> + Send + 'static> Produce for F {}

/// Whether a source could be read again, if what was copied in its place turned out to be damaged.
#[derive(Clone, Copy)]
pub(super) enum Reading {
    Once,
    Repeatable,
}

pub(super) struct Session<'a> {
    backup: &'a Backup,
    pub upload: Upload,
    cache: Option<Folder>,
    /// Cache files whose snapshots the daemon still has, and has not marked as damaged.
    sources: Vec<Candidate>,
}

impl<'a> Session<'a> {
    pub(super) async fn open(
        backup: &'a Backup,
        client: &Client,
        reading: Reading,
    ) -> Result<Self> {
        let mut upload = client.upload().await?;
        let cache = backup.cache(client);
        let mut sources = Vec::new();
        if let Some(cache) = cache.as_ref().filter(|_| !backup.force) {
            for candidate in cache.candidates() {
                let may_copy = match reading {
                    Reading::Once => upload.verify_source(candidate.snapshot()).await?,
                    Reading::Repeatable => upload.can_copy_from(candidate.snapshot()).await?,
                };
                match may_copy {
                    true => sources.push(candidate),
                    false => cache.discard(&[candidate.snapshot()]),
                }
            }
        }
        Ok(Self { backup, upload, cache, sources })
    }

    /// Commits what `produce` makes, provided that `consent` ends well too.
    pub(super) async fn save(
        self,
        produce: impl Produce,
        consent: impl Future<Output = Result<()>>,
        backoff: &mut Backoff,
    ) -> Result<Saved> {
        let cache = self.cache.clone();
        let sources: Vec<_> = self.sources.iter().map(Candidate::snapshot).collect();
        let saved = self.send_and_commit(produce, consent, backoff).await;
        if let (Err(error), Some(cache)) = (&saved, cache)
            && error.is_lost_source()
            && !sources.is_empty()
        {
            cache.discard(&sources);
            return Err(Error::SourceLost);
        }
        saved
    }

    async fn send_and_commit(
        self,
        produce: impl Produce,
        consent: impl Future<Output = Result<()>>,
        backoff: &mut Backoff,
    ) -> Result<Saved> {
        let Self { backup, mut upload, cache, sources } = self;
        let (mut packer, mut batches) = packer(backup);
        packer.chunker = upload.chunker().clone();
        let folder = cache.clone();
        let result = spawn(move || {
            if let Some(folder) = folder {
                packer.use_cache(&folder, sources);
            }
            packer.run(produce)
        });
        let (mut result, mut consent) = (pin!(result), pin!(consent));
        let (mut packed, mut consented) = (None, false);
        while packed.is_none() || !consented {
            tokio::select! {
                batch = batches.recv(), if packed.is_none() => match batch {
                    Some(batch) => send(&mut upload, batch, backoff).await?,
                    None => packed = Some(match (&mut result).await {
                        // A command that printed nothing has usually failed, which is the better reason.
                        Err(error @ Error::NoData(_)) => Err(error),
                        packed => Ok(packed?),
                    }),
                },
                outcome = &mut consent, if !consented => consented = outcome.map(|()| true)?,
                error = upload.failed() => return Err(error.into()),
            }
        }
        let packed = packed.ok_or(Error::WorkerLost)??;
        let description = backup.description(&packed);
        let Packed { report, seal, .. } = packed;
        upload.flush().await?;
        let bytes_sent = upload.bytes_sent();
        let snapshot = upload.commit(description).await?;
        if let (Some(seal), Some(cache)) = (seal, cache)
            && seal.apply(snapshot.id, true).is_ok()
        {
            cache.prune(seal.path());
        }
        Ok(Saved { snapshot, report, bytes_sent })
    }
}

/// Runs `produce` with a packer that reads no content, and sends nothing.
pub(super) async fn rehearse(backup: &Backup, produce: impl Produce) -> Result<Report> {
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
    let packer = Packer::new(Outbox::new(sender), Reporter::new(Default::default()), u64::MAX);
    let (manifest_size, mut content) = (packer.run(produce)?.manifest_size, Vec::new());
    while let Ok(batch) = batches.try_recv() {
        content.extend(batch.bytes);
    }
    let manifest = content.split_off(content.len() - manifest_size as usize);
    Ok((content, manifest))
}

fn packer(backup: &Backup) -> (Packer, mpsc::Receiver<Batch>) {
    let (sender, batches) = mpsc::channel(QUEUED_BATCHES);
    let reporter = Reporter::new(backup.observer.clone());
    (Packer::new(Outbox::new(sender), reporter, backup.checkpoint_bytes), batches)
}

async fn send(upload: &mut Upload, batch: Batch, backoff: &mut Backoff) -> Result<()> {
    for step in batch.steps {
        match step {
            Step::Chunk(range) => upload.chunk(&batch.bytes[range]).await?,
            Step::Copy(snapshot, range) => upload.copy(snapshot, range).await?,
            Step::Probe(snapshot, answer) => {
                upload.flush().await?;
                // The thread is gone only if the backup has failed, which shows elsewhere.
                answer.send(upload.can_copy_from(snapshot).await?).ok();
            }
            Step::Checkpoint(seal) => {
                if seal.apply(upload.checkpoint().await?, false).is_ok() {
                    backoff.reset();
                }
            }
        }
    }
    Ok(())
}
