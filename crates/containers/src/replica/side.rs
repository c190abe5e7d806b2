//! The source or the target, and what can be read of either with no key.

use std::{num::NonZeroUsize, ops::RangeInclusive, sync::Arc};

use prost::Message;
use sealstore_authority::{Digest, KeyHeader};
use sealstore_proto::internal::StoredHeader;

use super::{ReplicaError, RestorePoint, Result, below_ceiling, point::numbered};
use crate::{
    Error, Health, ObjectId, ObjectKind, ObjectName, Objects, Part, Storage, StoreOptions,
    envelope::Restored, environment::Environment, outline::Link,
};

const ENTRIES_AT_ONCE: usize = 256;
/// The owner would have to change the keys this often within a few reads.
const STATE_ATTEMPTS: usize = 16;

pub(super) struct Side {
    pub(super) environment: Arc<dyn Environment>,
    pub(super) storage: Arc<dyn Storage>,
    objects: Objects,
    is_source: bool,
}

impl Side {
    /// A source that is itself a copy shows its restore point.
    pub(super) fn source(
        environment: Arc<dyn Environment>,
        storage: Arc<dyn Storage>,
    ) -> Result<Self> {
        let storage = below_ceiling(storage).map_err(ReplicaError::Source)?;
        Ok(Self { is_source: true, ..Self::target(environment, storage) })
    }

    pub(super) fn target(environment: Arc<dyn Environment>, storage: Arc<dyn Storage>) -> Self {
        let options = StoreOptions { environment: environment.clone(), ..StoreOptions::default() };
        let objects = Objects::new(storage.clone(), &options);
        Self { environment, storage, objects, is_source: false }
    }

    pub(super) fn storage(&self) -> &dyn Storage {
        &*self.storage
    }

    pub(super) fn objects(&self) -> &Objects {
        &self.objects
    }

    /// Says whose storage has failed.
    pub(super) fn own<T>(&self, result: Result<T, Error>) -> Result<T> {
        result.map_err(if self.is_source { ReplicaError::Source } else { ReplicaError::Target })
    }

    fn damaged(&self, name: ObjectName) -> ReplicaError {
        match self.is_source {
            true => ReplicaError::SourceDamaged(name),
            false => ReplicaError::CopyDamaged(name),
        }
    }

    pub(super) fn list(
        &self,
        kind: ObjectKind,
        below: Option<ObjectId>,
        limit: usize,
    ) -> Result<Vec<ObjectId>> {
        self.own(self.objects.list(kind, below, limit))
    }

    /// The greatest id of a kind whose ids count from 1, or else 0.
    pub(super) fn newest(&self, kind: ObjectKind) -> Result<u64> {
        let ids = self.list(kind, Some(ObjectId(u64::MAX.into())), 1)?;
        Ok(ids.first().map_or(0, |id| id.0 as u64))
    }

    /// An object of which every byte has passed a checksum, if need be after healing in memory.
    pub(super) fn load(&self, name: ObjectName) -> Result<Option<Restored>> {
        let found = self.own(self.objects.examine(name, false))?;
        if self.is_source && found.health == Health::Mendable && !found.was_single {
            let advice =
                "an object of the source was healed in memory; run `sealstore repair` there";
            tracing::warn!(object = %name, "{advice}");
        }
        Ok(found.object.filter(Restored::is_whole))
    }

    pub(super) fn require(&self, name: ObjectName) -> Result<Restored> {
        self.load(name)?.ok_or(self.damaged(name))
    }

    /// The store's id, and a digest of the header.
    pub(super) fn header(&self, serial: u64) -> Result<(Digest, Digest)> {
        let name = numbered(ObjectKind::KeyHeader, serial);
        let payload = self.require(name)?.payload;
        let stored = StoredHeader::decode(payload.clone()).ok();
        let header = stored.and_then(|stored| KeyHeader::verify(stored.header).ok());
        let store = header.ok_or(self.damaged(name))?.store();
        Ok(((*store.as_bytes()).into(), Digest::of(&[&payload])))
    }

    pub(super) fn entry(&self, number: u64) -> Result<(Link, Restored)> {
        let name = numbered(ObjectKind::LogEntry, number);
        let object = self.require(name)?;
        let part = Part::new(&object.header, object.payload.clone());
        Ok((Link::parse(number, &part).ok_or(self.damaged(name))?, object))
    }

    /// Shows `visit` these entries in order.
    pub(super) fn follow(
        &self,
        numbers: RangeInclusive<u64>,
        jobs: NonZeroUsize,
        mut visit: impl FnMut(&Link) -> Result<()>,
    ) -> Result<()> {
        batches(numbers).try_for_each(|batch| {
            let links = self
                .environment
                .try_map(jobs.get(), &batch, |&number| self.entry(number).map(|it| it.0))?;
            links.iter().try_for_each(&mut visit)
        })
    }

    /// A key header and a log entry that were the newest at one moment, unless there is no header.
    pub(super) fn state(&self) -> Result<Option<RestorePoint>> {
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

    fn state_at(&self, header: u64, head: u64) -> Result<RestorePoint> {
        let (store, header_digest) = self.header(header)?;
        let mut state = RestorePoint { header, header_digest, head, ..RestorePoint::origin(store) };
        if head > 0 {
            let (last, _) = self.entry(head)?;
            (state.base, state.head_digest) = (last.outline.base, last.digest);
        }
        Ok(state)
    }
}

pub(super) fn batches(mut numbers: RangeInclusive<u64>) -> impl Iterator<Item = Vec<u64>> {
    let batch = move || Some(numbers.by_ref().take(ENTRIES_AT_ONCE).collect::<Vec<_>>());
    std::iter::from_fn(batch).take_while(|batch| !batch.is_empty())
}
