//! The jobs of an upload, each run outside the session's lock.

use alloc::{boxed::Box, collections::VecDeque, string::String, sync::Arc, vec::Vec};
use core::{ops::Range, sync::atomic::Ordering};

use bytes::Bytes;
use sealstore_proto::{
    internal::{Action, StoredSnapshot},
    limits::{SNAPSHOT_TIMES, check_volume_name},
    v1::{self, Right, StoreTotals, reply},
};

use super::{
    Shared, baseline, drafts,
    inbox::Ticket,
    packer::Packed,
    prepare::{self, Prepared},
    publish::{is_volume, publish},
    quota,
    reducer::Reducer,
    sealed::{self, SealedChunk},
    segment::SealedSegment,
    sources::Origin,
};
use crate::{
    ErrorCode, Result,
    access::Access,
    container::{Frame, Written},
    ids::{SegmentId, SnapshotId},
    log::Shelved,
    require,
    session::Caller,
    store::Store,
};

/// What the reducer does next.
pub(super) enum Task {
    Append(Vec<Prepared>),
    AppendSealed(Vec<SealedChunk>),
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
    Vet(Box<StoredSnapshot>),
    Park,
}

/// What follows from a task, besides frames and segments.
pub(super) enum Outcome {
    Nothing,
    Unfinished(VecDeque<Task>),
    Reply(Box<reply::Kind>),
    /// Publish all segments, with this snapshot if there is one.
    Flush(Option<Box<StoredSnapshot>>),
}

pub(crate) struct Job(pub(super) JobKind, pub(super) Shared);
pub(crate) struct Done(pub(super) DoneKind);

#[expect(clippy::large_enum_variant, reason = "a job is moved once and never queued")]
pub(super) enum JobKind {
    Prepare(Vec<(Ticket, v1::Chunks)>),
    Reduce { reducer: Option<Box<Reducer>>, tasks: VecDeque<Task>, unpublished: usize },
    Compress(Vec<Arc<Frame>>),
    Write(SealedSegment),
    Publish { segments: Vec<Written>, gained: StoreTotals, flush: Option<Option<StoredSnapshot>> },
}

pub(super) enum DoneKind {
    Prepared(Vec<(Ticket, Task)>),
    Reduced {
        reducer: Box<Reducer>,
        output: Packed,
        outcome: Outcome,
    },
    Compressed,
    Written(SegmentId, Written),
    Published {
        segments: usize,
        flush: Option<Option<StoredSnapshot>>,
        /// In the place of `flush`: its snapshot has to be vetted first.
        withheld: Option<Box<StoredSnapshot>>,
    },
}

impl JobKind {
    pub(super) fn run(self, shared: Shared, caller: &Caller<'_>) -> Result<DoneKind> {
        let (store, access) = caller.access()?;
        let tenant = access.tenant_with(&[Right::Write])?;
        // Damage that is found from now on may touch what this upload has chosen.
        drop(shared.vetted(&store));
        Ok(match self {
            Self::Prepare(messages) if store.is_client_encrypted => {
                let prepare = |(ticket, message)| {
                    let batch = sealed::prepare(&store, tenant, &shared, message, caller.now)?;
                    Ok((ticket, Task::AppendSealed(batch)))
                };
                DoneKind::Prepared(messages.into_iter().map(prepare).collect::<Result<_>>()?)
            }
            Self::Prepare(messages) => {
                let split = |(ticket, message)| Ok((ticket, prepare::split(message)?));
                let (tickets, runs): (Vec<_>, Vec<_>) =
                    messages.into_iter().map(split).collect::<Result<_>>()?;
                let mut batches = prepare::prepare(&store, tenant, &shared, runs, caller.now)?;
                if !shared.is_volume() {
                    drafts::draft(&store, &mut batches);
                }
                DoneKind::Prepared(
                    tickets.into_iter().zip(batches.into_iter().map(Task::Append)).collect(),
                )
            }
            Self::Reduce { reducer, tasks, unpublished } => {
                let is_import = |task: &_| matches!(task, Task::Commit(it) if it.time.is_some());
                let is_import = tasks.iter().any(is_import);
                require(access.is_owner || !is_import, ErrorCode::MissingRight)?;
                let check = if shared.is_volume() { quota::check_volume } else { quota::check };
                let mut reducer = reducer.unwrap_or_else(|| {
                    Box::new(Reducer::new(&store, tenant, shared, caller.id_seed()))
                });
                let outcome = run_tasks(tasks, &mut reducer, &store, &access, caller.now)?;
                check(&store, &access, reducer.counted_bytes())?;
                DoneKind::Reduced { output: reducer.take_output(unpublished), reducer, outcome }
            }
            Self::Compress(frames) => {
                let level = store.settings.zstd_level;
                frames.iter().try_for_each(|frame| frame.pack(&store, level).map(drop))?;
                DoneKind::Compressed
            }
            Self::Write(segment) => DoneKind::Written(segment.id, segment.write(&store.host)?),
            Self::Publish { segments, gained, mut flush } => {
                let stored = flush.as_mut().and_then(Option::as_mut);
                let is_withheld = publish(caller, &shared, &segments, gained, stored)?;
                let withheld = flush.take_if(|_| is_withheld).flatten().map(Box::new);
                let stored = flush.as_ref().and_then(Option::as_ref).filter(|it| !is_volume(it));
                store.counters.backed_up_bytes.fetch_add(gained.received_bytes, Ordering::Relaxed);
                match (stored, access.limits.quota_bytes) {
                    (Some(StoredSnapshot { partial: false, snapshot, .. }), _) => {
                        let id = snapshot.iter().map(|it| &it.id);
                        caller.record([store.snapshot_event(Action::Backup, tenant.id, id)]);
                    }
                    // If this fails, the next partial snapshot tries again.
                    (Some(_), Some(bytes)) => _ = quota::trim_partials(&store, tenant.id, bytes),
                    _ => {}
                }
                DoneKind::Published { segments: segments.len(), flush, withheld }
            }
        })
    }
}

/// Of several `tasks`, all must only append.
fn run_tasks(
    mut tasks: VecDeque<Task>,
    reducer: &mut Reducer,
    store: &Store,
    access: &Access,
    now: i64,
) -> Result<Outcome> {
    while let Some(task) = tasks.pop_front() {
        let (before, is_new) =
            (reducer.length(), matches!(task, Task::Append(_) | Task::AppendSealed(_)));
        let outcome = task.run(reducer, store, access, now)?;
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
    pub(super) fn appends(&self) -> bool {
        matches!(
            self,
            Self::Append(_)
                | Self::AppendSealed(_)
                | Self::AppendPages(_)
                | Self::Copy(..)
                | Self::Zeros(_)
        )
    }

    fn run(
        self,
        reducer: &mut Reducer,
        store: &Store,
        access: &Access,
        now: i64,
    ) -> Result<Outcome> {
        let tenant = access.tenant_with(&[Right::Write])?;
        let answer = |kind| Outcome::Reply(Box::new(kind));
        Ok(match self {
            Self::Append(batch) => reducer.append(store, batch).map(|()| Outcome::Nothing)?,
            Self::AppendSealed(batch) => {
                reducer.append_sealed(store, batch).map(|()| Outcome::Nothing)?
            }
            Self::AppendPages(message) => {
                reducer.append_pages(store, &message.pages).map(|()| Outcome::Nothing)?
            }
            Self::GetPaths(id, offsets) => {
                answer(reply::Kind::Authentication(reducer.evidence(store, id, &offsets)?))
            }
            Self::BeginProofs(warrant) => {
                answer(reply::Kind::Challenge(reducer.begin_proofs(store, &warrant)?))
            }
            Self::Offer(proof) => answer(reply::Kind::Stored(reducer.offer(store, &proof, now)?)),
            Self::Copy(source, mut ranges) => {
                reducer.copy(store, source, &mut ranges, now)?;
                if ranges.is_empty() {
                    Outcome::Nothing
                } else {
                    Outcome::Unfinished([Self::Copy(source, ranges)].into())
                }
            }
            Self::Zeros(length) => reducer.append_zeros(length).map(|()| Outcome::Nothing)?,
            Self::CommitVolume(commit) => {
                Outcome::Flush(Some(Box::new(next_version(commit, reducer, store, now)?)))
            }
            Self::Probe { id, is_thorough } => {
                let probe = |id| reducer.probe(store, id, is_thorough);
                match SnapshotId::try_from(&id).map_or(Ok(Some(false)), probe)? {
                    Some(may_copy) => {
                        reducer.shared.vetted(store).was_refused |= !may_copy;
                        answer(reply::Kind::Exists(may_copy))
                    }
                    None => Outcome::Unfinished([Self::Probe { id, is_thorough }].into()),
                }
            }
            Self::Vet(stored) => match reducer.vet(store, Shelved::new(*stored.clone())?.root)? {
                Some(known) => {
                    reducer.shared.vetted(store).recipe = Some(known.ok_or(ErrorCode::Conflict)?);
                    Outcome::Flush(Some(stored))
                }
                None => Outcome::Unfinished([Self::Vet(stored)].into()),
            },
            Self::GetBaseline(name) => {
                let may_read = access.has(Right::Read);
                answer(reply::Kind::Baseline(baseline::of_job(
                    store, tenant.id, &name, now, may_read,
                )?))
            }
            Self::Park => {
                reducer.seal(store)?;
                Outcome::Flush(None)
            }
            Self::Commit(commit) => {
                let v1::Commit {
                    name,
                    tags,
                    manifest_length,
                    time,
                    partial,
                    incomplete,
                    sources,
                    tree_end,
                } = commit;
                require(manifest_length <= reducer.length(), ErrorCode::BadRequest)?;
                let (root, sizes) = reducer.root(store, tree_end.as_ref())?;
                let root = root.map(|root| root.encode()).unwrap_or_default().into();
                let snapshot = v1::Snapshot {
                    id: reducer.new_id(store)?.into(),
                    name,
                    tags,
                    time: time.unwrap_or(now).clamp(*SNAPSHOT_TIMES.start(), *SNAPSHOT_TIMES.end()),
                    manifest_length,
                    imported: time.is_some(),
                    incomplete,
                    ..sizes
                };
                let stored = StoredSnapshot {
                    snapshot: Some(snapshot),
                    root,
                    partial,
                    sources,
                    elapsed: None,
                };
                Outcome::Flush(Some(Box::new(stored)))
            }
        })
    }
}

/// What a commit would make of a volume. Whether it may is settled when it is published.
fn next_version(
    commit: v1::CommitVolume,
    reducer: &mut Reducer,
    store: &Store,
    now: i64,
) -> Result<StoredSnapshot> {
    let v1::CommitVolume { mut id, name, version, writer, tree_end } = commit;
    let is_new = id.is_empty();
    let is_valid = match is_new {
        true => version == 0 && writer.is_empty() && check_volume_name(&name).is_ok(),
        false => (1..u64::MAX).contains(&version),
    };
    require(is_valid, ErrorCode::BadRequest)?;
    require(reducer.damaged_volume.is_none_or(|source| source.0 == *id), ErrorCode::Damaged)?;
    if is_new {
        id = reducer.new_id(store)?.into();
    }
    require(reducer.length() > 0, ErrorCode::BadRequest)?;
    let (root, sizes) = reducer.root(store, tree_end.as_ref())?;
    let snapshot = v1::Snapshot {
        id,
        name,
        time: now.clamp(*SNAPSHOT_TIMES.start(), *SNAPSHOT_TIMES.end()),
        volume: Some(v1::VolumeState { version: version + 1, writer, ..Default::default() }),
        ..sizes
    };
    let root = root.ok_or(ErrorCode::Internal)?.encode().into();
    Ok(StoredSnapshot { snapshot: Some(snapshot), root, ..Default::default() })
}
