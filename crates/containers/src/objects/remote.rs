//! Saves round trips to a storage that is across a network, by reading ahead and keeping things.

mod containers;
mod frames;
mod log_entries;
mod preload;

use std::sync::Arc;

use parking_lot::Mutex;

pub(crate) use self::frames::FrameCache;
use self::{containers::ContainerFetcher, log_entries::EntryCache, preload::Preloaded};
use super::direct::DirectReader;
use crate::{Error, ObjectId, ObjectKind, ObjectName, Part, Span, envelope};

/// Most log entries, checkpoints and keys fit in one read of this length.
pub(super) const FIRST_READ_BYTES: usize = 256 << 10;

/// What the trusted core reads when it opens a store: each kind, with how many of its newest
/// objects are listed and how many are read.
const PRELOADED_KINDS: [(ObjectKind, usize, usize); 4] = [
    (ObjectKind::KeyHeader, 1, 1),
    (ObjectKind::SealedKeys, 256, 4),
    (ObjectKind::Checkpoint, 4, 1),
    (ObjectKind::LogEntry, 32, 32),
];

pub(crate) struct RemoteCache {
    direct: DirectReader,
    containers: Arc<ContainerFetcher>,
    entries: EntryCache,
    preloaded: Mutex<Preloaded>,
}

impl RemoteCache {
    pub(super) fn new(direct: DirectReader, frames: FrameCache) -> Self {
        let containers =
            ContainerFetcher::new(direct.environment.clone(), direct.storage.clone(), frames);
        Self {
            containers: Arc::new(containers),
            entries: EntryCache::new(direct.clone()),
            preloaded: Mutex::default(),
            direct,
        }
    }

    pub(super) fn list(
        &self,
        kind: ObjectKind,
        below: Option<ObjectId>,
        limit: usize,
    ) -> Result<Vec<ObjectId>, Error> {
        if below.is_none()
            && let Some(ids) =
                self.preloaded.lock().take_listing(self.direct.environment.now(), kind, limit)
        {
            return Ok(ids);
        }
        let ids = self.direct.list(kind, below, limit)?;
        if let (ObjectKind::LogEntry, Some(&newest)) = (kind, ids.first()) {
            self.entries.note_exists(newest);
        }
        Ok(ids)
    }

    pub(super) fn read_whole(&self, name: ObjectName) -> Result<Part, Error> {
        if name.kind == ObjectKind::LogEntry {
            return self.entries.read(name);
        }
        let preloaded = self.preloaded.lock().take_part(self.direct.environment.now(), name);
        preloaded.map_or_else(|| self.direct.read_whole(name), Ok)
    }

    pub(super) fn read_container(&self, id: ObjectId, span: Span) -> Result<Part, Error> {
        self.containers.read(id, span)
    }

    /// Begins to fetch a container, or only its table.
    pub(crate) fn prefetch(&self, container: ObjectId, span: Span) {
        self.containers.prefetch(container, span);
    }

    /// Asks at once for all that the trusted core will read one by one when it opens the store.
    ///
    /// A writer must have the lease already. Failures are ignored, since the core's own reads will
    /// meet them again.
    pub(crate) fn preload(&self) {
        let (environment, width) = (&self.direct.environment, self.direct.storage.width());
        let fetch = |&(kind, listed, read): &(ObjectKind, usize, usize)| {
            let ids = self.list(kind, None, listed)?;
            let names: Vec<_> = ids.iter().take(read).map(|&id| ObjectName { kind, id }).collect();
            let read = |&name: &_| Ok(self.direct.read_whole(name).ok().map(|part| (name, part)));
            environment.try_map(width, &names, read).map(|parts| (kind, listed, ids, parts))
        };
        let fetched: Result<_, Error> = environment.try_map(width, &PRELOADED_KINDS, fetch);
        let mut preloaded = Preloaded::new(environment.now());
        for (kind, listed, ids, parts) in fetched.unwrap_or_default() {
            preloaded.put_listing(kind, listed, ids);
            for (name, part) in parts.into_iter().flatten() {
                match kind {
                    ObjectKind::LogEntry => self.entries.keep(name.id, part),
                    _ => preloaded.put_part(name, part),
                }
            }
        }
        *self.preloaded.lock() = preloaded;
    }

    /// Drops any preloaded listing that a new object would be missing from.
    pub(super) fn will_create(&self, name: ObjectName) {
        self.preloaded.lock().forget(name);
    }

    /// Keeps the file of a new object, which is likely to be read soon.
    pub(super) fn keep_created(&self, name: ObjectName, file: Vec<u8>) {
        match name.kind {
            ObjectKind::Container => self.containers.frames.write(name.id, 0, &file),
            ObjectKind::LogEntry => {
                self.entries.note_exists(name.id);
                if let Ok(part) = envelope::extract_whole(name, file) {
                    self.entries.keep(name.id, part);
                }
            }
            _ => {}
        }
    }

    pub(super) fn forget(&self, name: ObjectName) {
        match name.kind {
            ObjectKind::Container => self.containers.frames.forget(name.id),
            _ => self.preloaded.lock().forget(name),
        }
    }

    /// Empties the cache of containers, so that reads show what the storage has now.
    pub(crate) fn forget_frames(&self) {
        self.containers.frames.clear();
    }
}
