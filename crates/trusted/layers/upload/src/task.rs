//! The tasks of the serial stage: one for each request of an upload, run in order by its reducer.

use alloc::{boxed::Box, collections::VecDeque, string::String, vec::Vec};
use core::ops::Range;

use bytes::Bytes;
use sealstore_format::{ErrorCode, Result, SnapshotId};
use sealstore_log::{Access, SnapshotInfo};
use sealstore_proto::v1::{self, Right, reply};

use crate::{
    baseline, commit::Commit, context::UploadContext, encrypted::EncryptedChunk, prepare::Prepared,
    reducer::Reducer, sources::Origin,
};

/// What the reducer does next.
pub(crate) enum Task {
    Append(Vec<Prepared>),
    AppendEncrypted(Vec<EncryptedChunk>),
    BeginProofs(v1::Warrant),
    Offer(v1::Signed),
    AppendPages(v1::Pages),
    GetPaths(SnapshotId, Vec<u64>),
    Copy(Origin, VecDeque<Range<u64>>),
    Zeros(u64),
    Probe {
        id: Bytes,
        is_thorough: bool,
    },
    GetBaseline(String),
    Commit(v1::Commit),
    CommitVolume(v1::CommitVolume),
    /// Commits a snapshot that was withheld, if none of the damage found meanwhile touches it.
    Vet(Box<Commit>),
    Park,
}

/// What follows from a task, besides frames and segments.
pub(crate) enum Outcome {
    Nothing,
    Unfinished(VecDeque<Task>),
    Reply(Box<reply::Kind>),
    /// Publish all segments, with this snapshot if there is one.
    Flush(Option<Box<Commit>>),
}

/// Of several `tasks`, all must only append.
pub(crate) fn run_tasks(
    mut tasks: VecDeque<Task>,
    reducer: &mut Reducer,
    cx: &UploadContext,
    access: &Access,
    now: i64,
) -> Result<Outcome> {
    while let Some(task) = tasks.pop_front() {
        let (before, is_new) =
            (reducer.length(), matches!(task, Task::Append(_) | Task::AppendEncrypted(_)));
        let outcome = task.run(reducer, cx, access, now)?;
        reducer.count_received(before, is_new);
        match outcome {
            Outcome::Nothing if !reducer.has_done_much() => {}
            Outcome::Nothing => break,
            Outcome::Unfinished(mut rest) => {
                rest.append(&mut tasks);
                return Ok(Outcome::Unfinished(rest));
            }
            outcome => return Ok(outcome),
        }
    }
    Ok(Outcome::Unfinished(tasks))
}

impl Task {
    /// Whether it has no answer.
    pub(crate) fn appends(&self) -> bool {
        matches!(
            self,
            Self::Append(_)
                | Self::AppendEncrypted(_)
                | Self::AppendPages(_)
                | Self::Copy(..)
                | Self::Zeros(_)
        )
    }

    fn run(
        self,
        reducer: &mut Reducer,
        cx: &UploadContext,
        access: &Access,
        now: i64,
    ) -> Result<Outcome> {
        let tenant = access.tenant_with(&[Right::Write])?;
        let answer = |kind| Outcome::Reply(Box::new(kind));
        let flush = |commit| Outcome::Flush(Some(Box::new(commit)));
        Ok(match self {
            Self::Append(batch) => reducer.append(cx, batch).map(|()| Outcome::Nothing)?,
            Self::AppendEncrypted(batch) => {
                reducer.append_encrypted(cx, batch).map(|()| Outcome::Nothing)?
            }
            Self::AppendPages(message) => {
                reducer.append_pages(cx, &message.pages).map(|()| Outcome::Nothing)?
            }
            Self::GetPaths(id, offsets) => {
                answer(reply::Kind::Authentication(reducer.evidence(cx, id, &offsets)?))
            }
            Self::BeginProofs(warrant) => {
                answer(reply::Kind::Challenge(reducer.begin_proofs(cx, &warrant)?))
            }
            Self::Offer(proof) => answer(reply::Kind::Stored(reducer.offer(cx, &proof, now)?)),
            Self::Copy(source, mut ranges) => {
                reducer.copy(cx, source, &mut ranges, now)?;
                if ranges.is_empty() {
                    Outcome::Nothing
                } else {
                    Outcome::Unfinished([Self::Copy(source, ranges)].into())
                }
            }
            Self::Zeros(length) => reducer.append_zeros(length).map(|()| Outcome::Nothing)?,
            Self::CommitVolume(commit) => flush(Commit::of_volume(commit, reducer, cx, now)?),
            Self::Probe { id, is_thorough } => {
                let probe = |id| reducer.probe(cx, id, is_thorough);
                match SnapshotId::try_from(&id).map_or(Ok(Some(false)), probe)? {
                    Some(may_copy) => {
                        reducer.shared.vetted(&cx.log).was_refused |= !may_copy;
                        answer(reply::Kind::Exists(may_copy))
                    }
                    None => Outcome::Unfinished([Self::Probe { id, is_thorough }].into()),
                }
            }
            Self::Vet(commit) => match reducer
                .vet(cx, SnapshotInfo::new(commit.stored.clone())?.root)?
            {
                Some(known) => {
                    reducer.shared.vetted(&cx.log).recipe = Some(known.ok_or(ErrorCode::Conflict)?);
                    Outcome::Flush(Some(commit))
                }
                None => Outcome::Unfinished([Self::Vet(commit)].into()),
            },
            Self::GetBaseline(name) => {
                let may_read = access.has(Right::Read);
                answer(reply::Kind::Baseline(baseline::of_job(
                    &cx.log, tenant.id, &name, now, may_read,
                )?))
            }
            Self::Park => {
                reducer.close_segment(cx)?;
                Outcome::Flush(None)
            }
            Self::Commit(commit) => flush(Commit::of_snapshot(commit, reducer, cx, now)?),
        })
    }
}
