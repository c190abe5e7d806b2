//! An upload as a pipeline of jobs, which the host's threads run in parallel:
//!
//! prepare (parallel) → reduce (in order) → compress (parallel) → write (parallel) → publish (in order)
//!
//! Every queue between them is bounded, and a full one stops the stage before it.

mod baseline;
mod drafts;
mod inbox;
mod jobs;
mod locality;
mod offers;
mod packer;
mod pages;
mod prepare;
mod publish;
pub(crate) mod quota;
mod recent;
mod reducer;
mod sealed;
mod segment;
mod sources;
mod vet;

use alloc::{boxed::Box, collections::VecDeque, sync::Arc, vec::Vec};
use core::{
    mem,
    sync::atomic::{AtomicBool, AtomicU64, Ordering},
};

use sealstore_proto::{
    internal::{ObjectKind, ObjectName, StoredSnapshot},
    limits,
    v1::{Right, StoreTotals, reply, request},
};
use spin::{Mutex, MutexGuard, Once};

use self::{
    inbox::Inbox,
    jobs::{Done, DoneKind, Job, JobKind, Outcome, Task},
    locality::Locality,
    offers::Proving,
    reducer::Reducer,
    segment::SealedSegment,
    sources::Origin,
    vet::Vetted,
};
use crate::{
    ErrorCode, Result,
    barrier::Holds,
    container::{Frame, Written},
    ids::{SegmentId, SnapshotId},
    recipe::parse_ranges,
    require,
    session::{Caller, Work},
    store::Store,
};

const MAX_WAITING_FRAMES: usize = 8;
const MAX_UNWRITTEN_SEGMENTS: usize = 3;
/// One log entry covers this many segments or chunks, so that its sync costs little.
const PUBLISH_SEGMENTS: usize = 8;
const PUBLISH_CHUNKS: u64 = 8192;

enum Stage {
    Sealed(SealedSegment),
    Writing(SegmentId),
    Written(Written),
    Publishing,
}

/// What all jobs of an upload share. So its holds outlast its last job.
#[derive(Clone, Default)]
struct Shared {
    holds: Arc<Holds>,
    locality: Arc<Locality>,
    /// Set before the first job.
    vetted: Arc<Once<Mutex<Vetted>>>,
    is_volume: Arc<AtomicBool>,
    proving: Arc<Mutex<Option<Proving>>>,
    /// How many a session that signs has given to new snapshots and volumes.
    ids: Arc<AtomicU64>,
}

impl Shared {
    fn vetted(&self, store: &Store) -> MutexGuard<'_, Vetted> {
        self.vetted.call_once(|| Mutex::new(Vetted::new(store))).lock()
    }

    /// Whether its chunks are a volume's blocks.
    fn is_volume(&self) -> bool {
        self.is_volume.load(Ordering::Relaxed)
    }
}

#[derive(Default)]
pub(crate) struct Upload {
    shared: Shared,
    inbox: Inbox,
    /// Absent before the first task, and while a job has it.
    reducer: Option<Box<Reducer>>,
    /// The reducer is at work, or waits for a flush.
    is_reducing: bool,
    frames: VecDeque<Vec<Arc<Frame>>>,
    /// In order, since a segment may hold deltas against those before it.
    segments: VecDeque<Stage>,
    flush: Option<Option<StoredSnapshot>>,
    is_publishing: bool,
    unpublished_received_bytes: u64,
    unpublished_deferred_bytes: u64,
    is_committed: bool,
    holds_memory: bool,
    wants_park: bool,
}

impl Upload {
    fn parks_next(&self) -> bool {
        let is_next = self.inbox.is_empty_or_at_a_copy();
        let holds_too_much = self.reducer.as_ref().is_some_and(|it| it.holds_too_much());
        // Parking would let go of the root of a snapshot that waits to be vetted.
        (self.wants_park && is_next) || (holds_too_much && !self.inbox.is_at_a_vet())
    }

    fn can_reduce(&self) -> bool {
        let unwritten = self
            .segments
            .iter()
            .filter(|stage| !matches!(stage, Stage::Written(_) | Stage::Publishing));
        (self.parks_next() || self.inbox.has_task())
            && !self.is_reducing
            && self.frames.len() < MAX_WAITING_FRAMES
            && unwritten.count() < MAX_UNWRITTEN_SEGMENTS
            && self.segments.len() < 2 * PUBLISH_SEGMENTS
    }

    fn written(&self) -> impl Iterator<Item = &Written> {
        self.segments.iter().map_while(|stage| {
            if let Stage::Written(written) = stage { Some(written) } else { None }
        })
    }

    fn can_publish(&self) -> bool {
        let (segments, chunks) = (
            self.written().count(),
            self.written().map(|written| written.totals.chunks).sum::<u64>(),
        );
        let is_due = match self.flush {
            Some(_) => segments == self.segments.len(),
            None => segments >= PUBLISH_SEGMENTS || chunks >= PUBLISH_CHUNKS,
        };
        is_due && !self.is_publishing
    }

    fn take_reduce(&mut self) -> Option<JobKind> {
        if !self.can_reduce() {
            return None;
        }
        let tasks = match self.parks_next() {
            true => VecDeque::from([Task::Park]),
            false => self.inbox.take_tasks(self.wants_park),
        };
        (self.is_reducing, self.holds_memory) = (true, true);
        Some(JobKind::Reduce {
            reducer: self.reducer.take(),
            tasks,
            unpublished: self.segments.len(),
        })
    }

    fn take_write(&mut self) -> Option<JobKind> {
        let (stage, id) =
            self.segments.iter_mut().find_map(|stage| stage.writable().map(|id| (stage, id)))?;
        let Stage::Sealed(segment) = mem::replace(stage, Stage::Writing(id)) else { return None };
        Some(JobKind::Write(segment))
    }

    fn take_publish(&mut self) -> Option<JobKind> {
        if !self.can_publish() {
            return None;
        }
        let count = self.written().count();
        let stages = self
            .segments
            .iter_mut()
            .take(count)
            .map(|stage| mem::replace(stage, Stage::Publishing));
        let segments = stages.filter_map(|stage| {
            if let Stage::Written(written) = stage { Some(written) } else { None }
        });
        let received_bytes = mem::take(&mut self.unpublished_received_bytes);
        let deferred_bytes = mem::take(&mut self.unpublished_deferred_bytes);
        self.is_publishing = true;
        Some(JobKind::Publish {
            segments: segments.collect(),
            gained: StoreTotals { received_bytes, deferred_bytes, ..Default::default() },
            flush: self.flush.take(),
        })
    }

    fn take_prepare(&mut self) -> Option<JobKind> {
        let messages = self.inbox.take_received();
        (!messages.is_empty()).then_some(JobKind::Prepare(messages))
    }

    fn flushed(&mut self, snapshot: Option<StoredSnapshot>) -> Option<reply::Kind> {
        self.is_reducing = false;
        if snapshot.iter().flat_map(|it| &it.snapshot).any(|it| it.volume.is_some()) {
            (self.reducer, self.is_committed) = (None, false);
        }
        if snapshot.as_ref().is_none_or(|snapshot| !snapshot.partial) {
            self.reducer.iter_mut().for_each(|reducer| reducer.shrink());
            (self.holds_memory, self.wants_park) = (false, false);
        }
        if snapshot.as_ref().is_some_and(|snapshot| !snapshot.partial) {
            self.shared.holds.replace(Vec::new());
        }
        snapshot?.snapshot.map(reply::Kind::Snapshot)
    }
}

impl Stage {
    fn writable(&self) -> Option<SegmentId> {
        if let Self::Sealed(segment) = self {
            segment.is_packed().then_some(segment.id)
        } else {
            None
        }
    }
}

impl Work for Upload {
    type Job = Job;
    type Done = Done;

    const MAX_REQUEST_BYTES: usize = limits::MAX_UPLOAD_REQUEST_BYTES;

    fn admit(caller: &Caller<'_>) -> Result<()> {
        let (store, access) = caller.access()?;
        access.tenant_with(&[Right::Write])?;
        require(!store.is_read_only, ErrorCode::ReadOnly)?;
        // After a crash, nothing that a log with a gap has taken would open without its owner.
        require(!store.look_for_damage(true).records, store.log_failure())
    }

    fn has_room(&self) -> bool {
        self.inbox.has_room()
    }

    fn accept(&mut self, request: request::Kind) -> Result<()> {
        require(!self.is_committed, ErrorCode::BadRequest)?;
        match request {
            request::Kind::Chunks(message) => self.inbox.push_chunks(message),
            request::Kind::Copy(copy) => {
                let id = SnapshotId::try_from(&copy.snapshot).map_err(|_| ErrorCode::BadRequest)?;
                let origin = Origin { id, of_tree: copy.of_tree, version: copy.version };
                self.inbox.push(Task::Copy(origin, parse_ranges(&copy.ranges)?))
            }
            request::Kind::Pages(message) => {
                pages::check(&message.pages)?;
                self.inbox.push(Task::AppendPages(message))
            }
            request::Kind::GetPaths(paths) if paths.offsets.len() <= limits::MAX_PATHS => {
                let id =
                    SnapshotId::try_from(&paths.snapshot).map_err(|_| ErrorCode::BadRequest)?;
                self.inbox.push(Task::GetPaths(id, paths.offsets))
            }
            request::Kind::Zeros(length) => self.inbox.push(Task::Zeros(length)),
            request::Kind::BeginVolume(_) => {
                self.shared.is_volume.store(true, Ordering::Relaxed);
                return Ok(());
            }
            request::Kind::CommitVolume(commit) => {
                self.is_committed = true;
                self.inbox.push(Task::CommitVolume(commit))
            }
            request::Kind::BeginProofs(warrant) => self.inbox.push(Task::BeginProofs(warrant)),
            request::Kind::Offer(proof) => self.inbox.push(Task::Offer(proof)),
            request::Kind::Probe(id) => self.inbox.push(Task::Probe { id, is_thorough: false }),
            request::Kind::Verify(id) => self.inbox.push(Task::Probe { id, is_thorough: true }),
            request::Kind::GetBaseline(name) if name.len() <= limits::MAX_NAME_BYTES => {
                self.inbox.push(Task::GetBaseline(name))
            }
            request::Kind::Commit(commit) if limits::check_commit(&commit).is_ok() => {
                self.is_committed = !commit.partial;
                self.inbox.push(Task::Commit(commit))
            }
            _ => return Err(ErrorCode::BadRequest),
        }
        self.holds_memory = true;
        Ok(())
    }

    fn runnable(&self) -> usize {
        usize::from(self.can_reduce())
            + usize::from(self.can_publish())
            + self.segments.iter().filter_map(Stage::writable).count()
            + self.frames.len()
            + self.inbox.jobs_to_prepare()
    }

    fn take_job(&mut self) -> Option<Job> {
        // The serial stage sets the pace, so it goes first; then whatever frees memory.
        let job = self.take_reduce().or_else(|| self.take_publish()).or_else(|| self.take_write());
        job.or_else(|| self.frames.pop_front().map(JobKind::Compress))
            .or_else(|| self.take_prepare())
            .map(|job| Job(job, self.shared.clone()))
    }

    fn run(job: Job, caller: &Caller<'_>) -> Result<Done> {
        let is_backup = !job.1.is_volume();
        let done = job.0.run(job.1, caller).map(Done);
        if is_backup && matches!(done, Err(ErrorCode::OverQuota)) {
            // The client is told either way, and the next refusal tries again.
            crate::jobs::record_refusal(caller).ok();
        }
        done
    }

    fn finish(&mut self, done: Done) -> Vec<reply::Kind> {
        let mut reply = None;
        match done.0 {
            DoneKind::Prepared(batches) => self.inbox.prepared(batches),
            DoneKind::Reduced { mut reducer, output, outcome } => {
                self.unpublished_deferred_bytes += reducer.take_deferred_bytes();
                let received = self.unpublished_received_bytes;
                self.unpublished_received_bytes =
                    received.saturating_add(reducer.take_received_bytes());
                self.reducer = Some(reducer);
                self.frames.extend(output.frames);
                self.segments.extend(output.segments.into_iter().map(Stage::Sealed));
                self.is_reducing = matches!(outcome, Outcome::Flush(_));
                match outcome {
                    Outcome::Nothing => {}
                    Outcome::Unfinished(tasks) => self.inbox.put_back(tasks),
                    Outcome::Reply(answer) => reply = Some(*answer),
                    Outcome::Flush(snapshot) => self.flush = Some(snapshot.map(|it| *it)),
                }
            }
            DoneKind::Compressed => {}
            DoneKind::Written(id, written) => {
                if let Some(stage) = self
                    .segments
                    .iter_mut()
                    .find(|stage| matches!(stage, Stage::Writing(own) if *own == id))
                {
                    *stage = Stage::Written(written);
                }
            }
            DoneKind::Published { segments, flush, withheld } => {
                self.segments.drain(..segments.min(self.segments.len()));
                self.is_publishing = false;
                if let Some(snapshot) = withheld {
                    self.is_reducing = false;
                    self.inbox.put_back([Task::Vet(snapshot)].into());
                }
                reply = flush.and_then(|snapshot| self.flushed(snapshot));
            }
        }
        reply.into_iter().collect()
    }

    fn holds_memory(&self) -> bool {
        self.holds_memory
    }

    fn park(&mut self) {
        self.wants_park = self.holds_memory;
    }

    fn kept_bytes(&self) -> usize {
        self.inbox.bytes_from_first_copy()
    }

    /// Only segments that were never offered to the log: an append that failed may have landed.
    fn into_garbage(self) -> Vec<ObjectName> {
        let unpublished = self.segments.into_iter().filter_map(|stage| match stage {
            Stage::Written(written) => Some(written.placements),
            _ => None,
        });
        unpublished
            .flatten()
            .filter_map(|placement| placement.container)
            .map(|name| ObjectName { kind: ObjectKind::Container.into(), id: name.id })
            .collect()
    }
}
