//! Saves round trips to a storage that is across a network, by reading ahead and keeping things.

mod containers;
mod frames;
mod log_end;
mod log_entries;
mod preload;
mod saved_entries;
mod signpost;

use std::{
    io,
    sync::{Arc, OnceLock},
    time::Instant,
};

use parking_lot::Mutex;

use self::{
    containers::ContainerFetcher, log_end::LogEnd, log_entries::EntryCache, preload::Preloaded,
    saved_entries::SavedEntries,
};
pub(crate) use self::{frames::FrameCache, signpost::Signpost};
use super::direct::DirectReader;
use crate::{Error, ObjectId, ObjectKind, ObjectName, Part, Span, envelope};

/// Most log entries, checkpoints and keys fit in one read of this length.
pub(super) const FIRST_READ_BYTES: usize = 256 << 10;

/// What the trusted core reads when it opens a store: each kind, with how many of its newest
/// objects are listed and how many are read. The cache of log entries reads those itself.
const PRELOADED_KINDS: [(ObjectKind, usize, usize); 4] = [
    (ObjectKind::KeyHeader, 1, 1),
    (ObjectKind::SealedKeys, 256, 4),
    (ObjectKind::Checkpoint, 4, 1),
    (ObjectKind::LogEntry, 32, 0),
];

type LastFailure = Mutex<Option<(Instant, io::ErrorKind)>>;

pub(crate) struct RemoteCache {
    direct: DirectReader,
    containers: Arc<ContainerFetcher>,
    entries: EntryCache,
    preloaded: Mutex<Preloaded>,
    /// It is set in a process that follows another one's log.
    log_end: OnceLock<LogEnd>,
    /// When and how the bucket last failed. Whoever opens the bucket sets it.
    pub(crate) last_failure: OnceLock<Arc<LastFailure>>,
}

impl RemoteCache {
    pub(super) fn new(direct: DirectReader, frames: FrameCache) -> Self {
        let (DirectReader { environment, storage, .. }, frames) =
            (direct.clone(), Arc::new(frames));
        Self {
            containers: Arc::new(ContainerFetcher::new(environment, storage, frames.clone())),
            entries: EntryCache::new(direct.clone(), SavedEntries(frames)),
            preloaded: Mutex::default(),
            log_end: OnceLock::new(),
            last_failure: OnceLock::new(),
            direct,
        }
    }

    /// From now on, finds the newest log entry without a listing where it can. That does not suit
    /// a copy, whose commit marker limits only listings.
    pub(crate) fn follow_log(&self) {
        let DirectReader { environment, storage, .. } = self.direct.clone();
        self.log_end.get_or_init(|| LogEnd::new(environment, storage));
    }

    /// Says that the deduplication index is about to be built from nothing.
    pub(crate) fn expect_indexing(&self) {
        self.containers.expect_indexing();
    }

    pub(super) fn list(
        &self,
        kind: ObjectKind,
        below: Option<ObjectId>,
        limit: usize,
    ) -> Result<Vec<ObjectId>, Error> {
        let now = self.direct.environment.now();
        if let Some(ids) = self.preloaded.lock().take_listing(now, kind, below, limit) {
            return Ok(ids);
        }
        if (kind, below) == (ObjectKind::Checkpoint, None)
            && let Some(ids) = self.log_end.get().and_then(LogEnd::take_checkpoints)
        {
            return Ok(ids.into_iter().take(limit).collect());
        }
        let log_end = self.log_end.get().filter(|_| (kind, below) == (ObjectKind::LogEntry, None));
        if let Some(log_end) = log_end.filter(|_| limit == 1)
            && let Some(newest) = log_end.find()?
        {
            self.entries.note_exists(newest);
            return Ok(vec![newest]);
        }
        let list = || self.direct.list(kind, below, limit);
        let ids = log_end.map_or_else(list, |log_end| log_end.list(list))?;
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
            if kind == ObjectKind::LogEntry {
                self.entries.preload(&ids);
            }
            let names: Vec<_> = ids.iter().take(read).map(|&id| ObjectName { kind, id }).collect();
            let read = |&name: &_| Ok(self.direct.read_whole(name).ok().map(|part| (name, part)));
            environment.try_map(width, &names, read).map(|parts| (kind, listed, ids, parts))
        };
        let fetched: Result<_, Error> = environment.try_map(width, &PRELOADED_KINDS, fetch);
        let mut preloaded = Preloaded::new(environment.now());
        for (kind, listed, ids, parts) in fetched.unwrap_or_default() {
            preloaded.put_listing(kind, listed, ids);
            parts.into_iter().flatten().for_each(|(name, part)| preloaded.put_part(name, part));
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

    /// Empties the cache on the local disk and drops what was preloaded, so that reads show what the storage has now.
    pub(crate) fn forget_frames(&self) {
        self.containers.frames.clear();
        *self.preloaded.lock() = Preloaded::default();
    }
}
