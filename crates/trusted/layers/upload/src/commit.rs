//! What a client's commit is to add to the log.

use sealstore_format::{ErrorCode, Result, require};
use sealstore_proto::{
    internal::StoredSnapshot,
    limits::{SNAPSHOT_TIMES, check_volume_name},
    v1,
};

use crate::{context::UploadContext, reducer::Reducer};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum CommitKind {
    /// A snapshot from which an interrupted backup can resume. The upload goes on.
    Partial,
    Backup,
    NewVolume,
    /// A volume's next version, which the user of a disk is waiting for.
    NextVersion,
}

pub(crate) struct Commit {
    pub(crate) kind: CommitKind,
    pub(crate) stored: StoredSnapshot,
}

impl Commit {
    pub(crate) fn of_snapshot(
        commit: v1::Commit,
        reducer: &mut Reducer,
        cx: &UploadContext,
        now: i64,
    ) -> Result<Self> {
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
        let (root, sizes) = reducer.root(cx, tree_end.as_ref())?;
        let root = root.map(|root| root.encode()).unwrap_or_default().into();
        let snapshot = v1::Snapshot {
            id: reducer.new_id(cx)?.into(),
            name,
            tags,
            time: time.unwrap_or(now).clamp(*SNAPSHOT_TIMES.start(), *SNAPSHOT_TIMES.end()),
            manifest_length,
            imported: time.is_some(),
            incomplete,
            ..sizes
        };
        let stored =
            StoredSnapshot { snapshot: Some(snapshot), root, partial, sources, elapsed: None };
        Ok(Self { kind: if partial { CommitKind::Partial } else { CommitKind::Backup }, stored })
    }

    /// What a commit would make of a volume. Whether it may is settled when it is published.
    pub(crate) fn of_volume(
        commit: v1::CommitVolume,
        reducer: &mut Reducer,
        cx: &UploadContext,
        now: i64,
    ) -> Result<Self> {
        let v1::CommitVolume { mut id, name, version, writer, tree_end } = commit;
        let is_new = id.is_empty();
        let is_valid = match is_new {
            true => version == 0 && writer.is_empty() && check_volume_name(&name).is_ok(),
            false => (1..u64::MAX).contains(&version),
        };
        require(is_valid, ErrorCode::BadRequest)?;
        require(reducer.damaged_volume.is_none_or(|source| source.0 == *id), ErrorCode::Damaged)?;
        if is_new {
            id = reducer.new_id(cx)?.into();
        }
        require(reducer.length() > 0, ErrorCode::BadRequest)?;
        let (root, sizes) = reducer.root(cx, tree_end.as_ref())?;
        let snapshot = v1::Snapshot {
            id,
            name,
            time: now.clamp(*SNAPSHOT_TIMES.start(), *SNAPSHOT_TIMES.end()),
            volume: Some(v1::VolumeState { version: version + 1, writer, ..Default::default() }),
            ..sizes
        };
        let root = root.ok_or(ErrorCode::Internal)?.encode().into();
        let kind = if is_new { CommitKind::NewVolume } else { CommitKind::NextVersion };
        Ok(Self {
            kind,
            stored: StoredSnapshot { snapshot: Some(snapshot), root, ..Default::default() },
        })
    }
}
