//! The jobs of an upload, each run outside the session's lock.

use alloc::{boxed::Box, collections::VecDeque, sync::Arc, vec::Vec};

use sealstore_format::{ErrorCode, Result, SegmentId, require};
use sealstore_log::Tenant;
use sealstore_proto::v1::{self, Right, StoreTotals};
use sealstore_read::Frame;
use sealstore_write::Written;

use crate::{
    commit::Commit,
    context::{UploadContext, Uploader},
    encrypted,
    inbox::Ticket,
    kind::Encryption,
    packer::Packed,
    prepare,
    publish::{Publication, publish},
    quota,
    reducer::Reducer,
    segment::Segment,
    shared::Shared,
    speculation,
    task::{Outcome, Task, run_tasks},
};

/// A piece of an upload's work, which any thread may run.
pub struct UploadJob(pub(crate) JobKind, pub(crate) Arc<Shared>);

/// The result of an [`UploadJob`].
pub struct UploadDone(pub(crate) DoneKind);

pub(crate) enum JobKind {
    Prepare(Vec<(Ticket, v1::Chunks)>),
    Reduce { reducer: Option<Box<Reducer>>, tasks: VecDeque<Task>, unpublished: usize },
    Compress(Vec<Arc<Frame>>),
    Write(Segment),
    Publish { segments: Vec<Written>, gained: StoreTotals, commit: Option<Box<Commit>> },
}

pub(crate) enum DoneKind {
    Prepared(Vec<(Ticket, Task)>),
    Reduced { reducer: Box<Reducer>, output: Packed, outcome: Outcome },
    Compressed,
    Written(SegmentId, Written),
    Published { segments: usize, commit: Publication },
}

impl UploadJob {
    /// Does the work, for a `client` that must still have the right to write.
    pub fn run(self, cx: &Arc<UploadContext>, client: &dyn Uploader) -> Result<UploadDone> {
        let records_refusals = self.1.kind.records_refusals() && !self.1.replaces.is_completed();
        let done = self.work(cx, client).map(UploadDone);
        if records_refusals && matches!(done, Err(ErrorCode::OverQuota)) {
            // The client is told either way, and the next refusal tries again.
            quota::record_refusal(&cx.log, client).ok();
        }
        done
    }

    fn work(self, cx: &Arc<UploadContext>, client: &dyn Uploader) -> Result<DoneKind> {
        let Self(job, ref shared) = self;
        let (access, now) = (client.access()?, client.now());
        let tenant = access.tenant_with(&[Right::Write])?;
        // Damage that is found from now on may touch what this upload has chosen.
        drop(shared.verified(&cx.log));
        Ok(match job {
            JobKind::Prepare(messages) => {
                let (tickets, messages): (Vec<_>, _) = messages.into_iter().unzip();
                let tasks = prepare_tasks(cx, tenant, shared, messages, now)?;
                DoneKind::Prepared(tickets.into_iter().zip(tasks).collect())
            }
            JobKind::Reduce { reducer, tasks, unpublished } => {
                let is_import = |task: &_| matches!(task, Task::Commit(it) if it.time.is_some());
                require(access.is_owner || !tasks.iter().any(is_import), ErrorCode::MissingRight)?;
                let new = || Box::new(Reducer::new(cx.clone(), tenant, shared.clone()));
                let mut reducer = reducer.unwrap_or_else(new);
                let outcome = run_tasks(tasks, &mut reducer, &access, now)?;
                shared.check_quota(&cx.log, &access, reducer.counted_bytes())?;
                DoneKind::Reduced { output: reducer.take_output(unpublished), reducer, outcome }
            }
            JobKind::Compress(frames) => {
                for frame in frames {
                    cx.reduction.pack(&cx.chunks, &frame, cx.reduction.zstd_level)?;
                }
                DoneKind::Compressed
            }
            JobKind::Write(segment) => DoneKind::Written(segment.id, segment.write(&cx.log.host)?),
            JobKind::Publish { segments, gained, commit } => {
                let commit = publish(cx, client, shared, &segments, gained, commit)?;
                let total = &mut cx.counters().backed_up_bytes;
                *total = total.wrapping_add(gained.received_bytes);
                DoneKind::Published { segments: segments.len(), commit }
            }
        })
    }
}

fn prepare_tasks(
    cx: &UploadContext,
    tenant: Tenant,
    shared: &Shared,
    messages: Vec<v1::Chunks>,
    now: i64,
) -> Result<Vec<Task>> {
    let messages = messages.into_iter();
    if let Encryption::ByClient { .. } = shared.kind.encryption {
        let prepare = |message| encrypted::prepare(cx, tenant, shared, message, now);
        return messages.map(|message| prepare(message).map(Task::AppendEncrypted)).collect();
    }
    let runs = messages.map(prepare::split).collect::<Result<_>>()?;
    let mut batches = prepare::prepare(cx, tenant, shared, runs, now)?;
    if shared.kind.makes_deltas(&cx.reduction) {
        speculation::speculate(cx, &mut batches);
    }
    Ok(batches.into_iter().map(Task::Append).collect())
}
