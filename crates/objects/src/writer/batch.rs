//! Gathers what waits for a bucket's writer into one commit.

use std::time::Duration;

use parking_lot::Mutex;
use sealstore_client::{Appended, SnapshotId};
use tokio::sync::{mpsc, oneshot};

use crate::{
    Error, Result, changes::Change, compaction::Compaction, content::Piece, format::Record,
};

/// A batch stays in memory until it is durable, so that it can be sent again.
const MAX_CONTENT_BYTES: usize = 32 << 20;
const MAX_RECORD_BYTES: usize = 1 << 20;
/// Content that nobody waits for is committed after this pause, which frees its memory.
const PAUSE: Duration = Duration::from_millis(250);

/// For each change, its record and the journal that has it, or why it was not made.
pub(crate) type Outcomes = Vec<Result<(Record, SnapshotId)>>;

pub(crate) enum Job {
    Piece(Piece),
    /// It comes after the pieces of its changes' content.
    Changes(Vec<Change>, oneshot::Sender<Result<Outcomes>>),
    /// The lock is never taken. It only lets tasks share a reference to a job.
    Compact(Box<Mutex<Compaction>>, oneshot::Sender<Result<()>>),
}

/// The jobs that wait. They need no bound here, since each piece has a share of bounded memory and
/// each other job has a caller who waits.
pub(super) struct Queue {
    receiver: mpsc::UnboundedReceiver<Job>,
    /// The next job, if a batch could not take it.
    held: Option<Job>,
}

#[derive(Default)]
pub(super) struct Batch {
    pub(super) jobs: Vec<Job>,
    content_bytes: usize,
    record_bytes: usize,
    /// Somebody waits for an answer.
    is_awaited: bool,
    pub(super) is_closed: bool,
    /// The quota has refused it once, so its block repeats no others.
    pub(super) is_frugal: bool,
}

impl Job {
    /// A copy can fail for what its source is, and must then take no other change with it.
    fn goes_alone(&self) -> bool {
        match self {
            Self::Piece(_) => false,
            Self::Changes(changes, _) => changes.iter().any(|it| it.content.is_shared()),
            Self::Compact(..) => true,
        }
    }

    pub(super) fn only_removes(&self) -> bool {
        matches!(self, Self::Changes(all, _) if all.iter().all(|it| it.record.entry.is_none()))
    }

    pub(super) fn fail(self, error: Error) {
        match self {
            Self::Piece(piece) => *piece.placement.lock() = Some(Err(error)),
            Self::Changes(_, answer) => _ = answer.send(Err(error)),
            Self::Compact(_, answer) => _ = answer.send(Err(error)),
        }
    }
}

impl Queue {
    pub(super) fn new(receiver: mpsc::UnboundedReceiver<Job>) -> Self {
        Self { receiver, held: None }
    }

    /// The next job. It is safe to cancel.
    pub(super) async fn next(&mut self) -> Option<Job> {
        match self.held.take() {
            Some(job) => Some(job),
            None => self.receiver.recv().await,
        }
    }

    /// The next job, if one waits.
    pub(super) fn waiting(&mut self) -> Option<Job> {
        self.held.take().or_else(|| self.receiver.try_recv().ok())
    }
}

impl Batch {
    pub(super) fn push(&mut self, job: Job) {
        match &job {
            Job::Piece(piece) => self.content_bytes += piece.bytes.len(),
            Job::Changes(changes, _) => {
                self.record_bytes += changes.iter().map(Change::record_bytes).sum::<usize>();
                self.is_awaited = true;
            }
            Job::Compact(..) => {}
        }
        self.is_closed |= job.goes_alone()
            || self.content_bytes >= MAX_CONTENT_BYTES
            || self.record_bytes >= MAX_RECORD_BYTES;
        self.jobs.push(job);
    }

    /// Takes another job, or else closes.
    pub(super) async fn grow(&mut self, queue: &mut Queue) {
        if self.is_closed {
            return;
        }
        let job = match self.is_awaited {
            true => queue.waiting(),
            false => tokio::time::timeout(PAUSE, queue.next()).await.ok().flatten(),
        };
        match job {
            Some(job) if !job.goes_alone() => self.push(job),
            held => (queue.held, self.is_closed) = (held, true),
        }
    }

    pub(super) fn pieces(&self) -> impl Iterator<Item = &Piece> {
        self.jobs.iter().filter_map(|job| if let Job::Piece(it) = job { Some(it) } else { None })
    }

    pub(super) fn changes(&self) -> impl Iterator<Item = &Change> {
        self.jobs.iter().flat_map(|job| if let Job::Changes(all, _) = job { &all[..] } else { &[] })
    }

    pub(super) fn appended(&self, outcomes: &Outcomes) -> Appended {
        if self.jobs.iter().all(Job::only_removes) {
            Appended::Deletion
        } else if outcomes.iter().flatten().any(|(it, _)| it.is_object() && it.entry.is_some()) {
            Appended::Backup
        } else {
            Appended::Other
        }
    }

    /// Answers the jobs, given the outcomes of all their changes in order.
    pub(super) fn finish(self, outcomes: Outcomes) {
        let mut outcomes = outcomes.into_iter();
        for job in self.jobs {
            if let Job::Changes(changes, answer) = job {
                answer.send(Ok(outcomes.by_ref().take(changes.len()).collect())).ok();
            }
        }
    }
}
