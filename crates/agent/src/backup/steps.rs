//! Gathers the steps of an upload into batches for the sending task.

use std::ops::Range;

use sealstore_client::SnapshotId;
use tokio::sync::{mpsc, oneshot};

use crate::cache::PendingHeader;
use crate::{Error, Result};

/// A batch is small enough to be still in the CPU's cache when it is sent.
const BATCH_BYTES: usize = 256 << 10;
const BATCH_STEPS: usize = 4096;

#[derive(Default)]
pub(super) struct StepBatch {
    pub bytes: Vec<u8>,
    pub steps: Vec<UploadStep>,
}

pub(super) enum UploadStep {
    /// A range of the batch's bytes.
    Chunk(Range<usize>),
    Copy(SnapshotId, Range<u64>),
    Checkpoint(Box<PendingHeader>),
    /// Asks whether a snapshot may still be copied from.
    Probe(SnapshotId, oneshot::Sender<bool>),
}

/// The reading thread's end of the queue to the sending task.
pub(super) struct StepSender {
    sender: mpsc::Sender<StepBatch>,
    batch: StepBatch,
}

impl StepSender {
    pub(super) fn new(sender: mpsc::Sender<StepBatch>) -> Self {
        Self { sender, batch: StepBatch::default() }
    }

    pub(super) fn chunk(&mut self, chunk: &[u8]) -> Result<()> {
        if self.batch.bytes.len() + chunk.len() > BATCH_BYTES {
            self.flush()?;
        }
        let start = self.batch.bytes.len();
        self.batch.bytes.reserve_exact(BATCH_BYTES - start);
        self.batch.bytes.extend_from_slice(chunk);
        self.push(UploadStep::Chunk(start..self.batch.bytes.len()))
    }

    pub(super) fn copy(&mut self, snapshot: SnapshotId, range: Range<u64>) -> Result<()> {
        match self.batch.steps.last_mut() {
            Some(UploadStep::Copy(same, last)) if *same == snapshot && last.end == range.start => {
                last.end = range.end;
                Ok(())
            }
            _ => self.push(UploadStep::Copy(snapshot, range)),
        }
    }

    pub(super) fn checkpoint(&mut self, pending_header: PendingHeader) -> Result<()> {
        self.push(UploadStep::Checkpoint(Box::new(pending_header)))?;
        self.flush()
    }

    /// Waits until the daemon has taken all that came before, and has answered.
    pub(super) fn can_copy_from(&mut self, snapshot: SnapshotId) -> Result<bool> {
        let (sender, answer) = oneshot::channel();
        self.push(UploadStep::Probe(snapshot, sender))?;
        self.flush()?;
        answer.blocking_recv().map_err(|_| Error::WorkerLost)
    }

    /// Sends the batch, and waits if the queue is full. It fails once the backup has been
    /// cancelled, which ends the thread.
    pub(super) fn flush(&mut self) -> Result<()> {
        self.sender.blocking_send(std::mem::take(&mut self.batch)).map_err(|_| Error::WorkerLost)
    }

    fn push(&mut self, step: UploadStep) -> Result<()> {
        self.batch.steps.push(step);
        if self.batch.steps.len() < BATCH_STEPS { Ok(()) } else { self.flush() }
    }
}
