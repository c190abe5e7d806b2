//! Gathers the steps of an upload into batches for the sending task.

use std::ops::Range;

use sealstore_client::SnapshotId;
use tokio::sync::{mpsc, oneshot};

use crate::cache::PendingHeader;
use crate::{Error, Result};

/// A batch fills one request, and an embedded daemon works on its bytes where they are.
const BATCH_BYTES: usize = 1 << 20;
const BATCH_STEPS: usize = 4096;

#[derive(Default)]
pub(super) struct StepBatch {
    pub bytes: Vec<u8>,
    pub steps: Vec<UploadStep>,
}

pub(super) enum UploadStep {
    /// Chunks of these lengths, which lie one after another in this range of the batch's bytes.
    Chunks(Range<usize>, Vec<usize>),
    /// So many chunks that are all this range of the batch's bytes.
    Repeats(Range<usize>, usize),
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
        let StepBatch { bytes, steps } = &mut self.batch;
        let is_repeat = |last: &Range<usize>| bytes[last.clone()] == *chunk;
        match steps.last_mut() {
            Some(UploadStep::Repeats(last, count)) if is_repeat(last) => {
                *count += 1;
                return Ok(());
            }
            Some(UploadStep::Chunks(all, lengths)) if lengths.last() == Some(&chunk.len()) => {
                let last = all.end - chunk.len()..all.end;
                if is_repeat(&last) {
                    // The first occurrence moves to the new step, so that it is sent only once.
                    all.end = last.start;
                    lengths.pop();
                    return self.push(UploadStep::Repeats(last, 2));
                }
            }
            _ => {}
        }
        if bytes.len() + chunk.len() > BATCH_BYTES {
            self.flush()?;
        }
        let StepBatch { bytes, steps } = &mut self.batch;
        let start = bytes.len();
        bytes.reserve_exact(BATCH_BYTES - start);
        bytes.extend_from_slice(chunk);
        if let Some(UploadStep::Chunks(all, lengths)) = steps.last_mut() {
            all.end = bytes.len();
            lengths.push(chunk.len());
            return Ok(());
        }
        self.push(UploadStep::Chunks(start..start + chunk.len(), vec![chunk.len()]))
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
        let mut batch = std::mem::take(&mut self.batch);
        // An embedded daemon keeps a batch's memory, and counts only the bytes in it.
        batch.bytes.shrink_to_fit();
        self.sender.blocking_send(batch).map_err(|_| Error::WorkerLost)
    }

    fn push(&mut self, step: UploadStep) -> Result<()> {
        self.batch.steps.push(step);
        if self.batch.steps.len() < BATCH_STEPS { Ok(()) } else { self.flush() }
    }
}
