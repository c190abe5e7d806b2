//! The source or the target, and what can be read of either with no key.

use std::{num::NonZeroUsize, ops::RangeInclusive, sync::Arc};

use prost::Message;
use sealstore_authority::{Digest, KeyHeader};
use sealstore_containers::{
    Error, Health, LogSummary, ObjectId, ObjectKind, ObjectName, Objects, Restored, Storage,
    StoreOptions,
    commit_marker::{RestorePoint, RestorePoints, committed_view},
    environment::Environment,
};
use sealstore_proto::internal::StoredHeader;

use crate::error::{ReplicaError, Result};

const ENTRIES_AT_ONCE: usize = 256;
/// Reading the state starts again if the keys change meanwhile, but only this many times.
const STATE_ATTEMPTS: usize = 16;

pub(crate) struct Side {
    pub(crate) environment: Arc<dyn Environment>,
    pub(crate) storage: Arc<dyn Storage>,
    objects: Objects,
    is_source: bool,
}

/// The state that a copy shows.
pub(crate) struct Visible {
    /// Its number is 0 unless an update has committed it.
    pub(crate) point: RestorePoint,
    /// Whether the copy has no commit marker, so that a daemon may have written to it.
    pub(crate) was_opened: bool,
}

impl Side {
    /// A source that is itself a copy is read only up to its commit marker.
    pub(crate) fn source(
        environment: Arc<dyn Environment>,
        storage: Arc<dyn Storage>,
    ) -> Result<Self> {
        let storage = committed_view(storage).map_err(ReplicaError::Source)?;
        Ok(Self { is_source: true, ..Self::target(environment, storage) })
    }

    pub(crate) fn target(environment: Arc<dyn Environment>, storage: Arc<dyn Storage>) -> Self {
        let mut options = StoreOptions::default();
        options.environment = environment.clone();
        let objects = Objects::new(storage.clone(), &options);
        Self { environment, storage, objects, is_source: false }
    }

    pub(crate) fn storage(&self) -> &dyn Storage {
        &*self.storage
    }

    pub(crate) fn points(&self) -> RestorePoints<'_> {
        RestorePoints(&*self.storage)
    }

    pub(crate) fn objects(&self) -> &Objects {
        &self.objects
    }

    /// Turns a failure of the storage into an error that says which side it was on.
    pub(crate) fn blame<T>(&self, result: Result<T, Error>) -> Result<T> {
        result.map_err(if self.is_source { ReplicaError::Source } else { ReplicaError::Target })
    }

    fn damaged(&self, name: ObjectName) -> ReplicaError {
        match self.is_source {
            true => ReplicaError::SourceDamaged(name),
            false => ReplicaError::CopyDamaged(name),
        }
    }

    pub(crate) fn list(
        &self,
        kind: ObjectKind,
        below: Option<ObjectId>,
        limit: usize,
    ) -> Result<Vec<ObjectId>> {
        self.blame(self.objects.list(kind, below, limit))
    }

    /// The greatest id of a kind whose ids count from 1, or else 0.
    fn newest(&self, kind: ObjectKind) -> Result<u64> {
        let ids = self.list(kind, Some(ObjectId(u64::MAX.into())), 1)?;
        Ok(ids.first().map_or(0, |id| id.0 as u64))
    }

    /// An object of which every byte has passed a checksum, if need be after healing in memory.
    pub(crate) fn load(&self, name: ObjectName) -> Result<Option<Restored>> {
        let found = self.blame(self.objects.examine(name, false))?;
        if self.is_source && found.health == Health::Mendable && !found.lacked_one_file {
            let advice =
                "an object of the source was healed in memory; run `sealstore repair` there";
            tracing::warn!(object = %name, "{advice}");
        }
        Ok(found.object.filter(Restored::is_whole))
    }

    fn require(&self, name: ObjectName) -> Result<Restored> {
        self.load(name)?.ok_or(self.damaged(name))
    }

    /// The store's id, and a digest of the header.
    pub(crate) fn header(&self, serial: u64) -> Result<(Digest, Digest)> {
        let name = ObjectName::numbered(ObjectKind::KeyHeader, serial);
        let payload = self.require(name)?.part().payload;
        let stored = StoredHeader::decode(payload.clone()).ok();
        let header = stored.and_then(|stored| KeyHeader::verify(stored.header).ok());
        let store = header.ok_or(self.damaged(name))?.store();
        Ok(((*store.as_bytes()).into(), Digest::of(&[&payload])))
    }

    pub(crate) fn entry(&self, number: u64) -> Result<(LogSummary, Restored)> {
        let name = ObjectName::numbered(ObjectKind::LogEntry, number);
        let object = self.require(name)?;
        Ok((LogSummary::parse(number, &object.part()).ok_or(self.damaged(name))?, object))
    }

    /// Calls `visit` with the summary of each of these log entries, in order.
    pub(crate) fn follow(
        &self,
        numbers: RangeInclusive<u64>,
        jobs: NonZeroUsize,
        mut visit: impl FnMut(&LogSummary) -> Result<()>,
    ) -> Result<()> {
        batches(numbers).try_for_each(|batch| {
            let summaries = self
                .environment
                .try_map(jobs.get(), &batch, |&number| self.entry(number).map(|it| it.0))?;
            summaries.iter().try_for_each(&mut visit)
        })
    }

    /// A key header and a log entry that were the newest at one moment, unless there is no header.
    pub(crate) fn state(&self) -> Result<Option<RestorePoint>> {
        for _ in 0..STATE_ATTEMPTS {
            let serial = self.newest(ObjectKind::KeyHeader)?;
            if serial == 0 {
                return Ok(None);
            }
            let head = self.newest(ObjectKind::LogEntry)?;
            let state = self.state_at(serial, head);
            let is_outdated = self.newest(ObjectKind::KeyHeader)? != serial
                || (state.is_err() && self.newest(ObjectKind::LogEntry)? != head);
            if !is_outdated {
                return state.map(Some);
            }
        }
        Err(ReplicaError::Busy)
    }

    /// What a reader of this side sees, unless it is empty.
    pub(crate) fn visible(&self) -> Result<Option<Visible>> {
        if let Some(point) = self.blame(self.points().marker())? {
            return Ok(Some(Visible { point, was_opened: false }));
        }
        let Some(found) = self.state()? else {
            let has = |kind| self.list(kind, None, 1).map(|ids| !ids.is_empty());
            let has_data = has(ObjectKind::LogEntry)? || has(ObjectKind::Container)?;
            return if has_data { Err(ReplicaError::NotACopy) } else { Ok(None) };
        };
        let last = self.blame(self.points().last())?.filter(|last| last.has_state_of(&found));
        Ok(Some(Visible { point: last.unwrap_or(found), was_opened: true }))
    }

    fn state_at(&self, header: u64, head: u64) -> Result<RestorePoint> {
        let (store, header_digest) = self.header(header)?;
        let mut state = RestorePoint::origin(store);
        (state.header, state.header_digest, state.head) = (header, header_digest, head);
        if head > 0 {
            let (last, _) = self.entry(head)?;
            (state.base, state.head_digest) = (last.base(), last.digest);
        }
        Ok(state)
    }
}

pub(crate) fn batches(mut numbers: RangeInclusive<u64>) -> impl Iterator<Item = Vec<u64>> {
    let batch = move || Some(numbers.by_ref().take(ENTRIES_AT_ONCE).collect::<Vec<_>>());
    std::iter::from_fn(batch).take_while(|batch| !batch.is_empty())
}
