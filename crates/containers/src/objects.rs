//! Objects in their envelopes, on any storage.

mod far;
mod fetcher;
mod frames;
mod heal;
mod locks;
mod opening;
mod read;
mod spares;

use std::{collections::BTreeSet, num::NonZeroUsize, sync::Arc};

use lru::LruCache;
use parking_lot::Mutex;

pub(crate) use self::frames::FrameCache;
pub use self::read::{Part, Span};
use self::{far::Far, fetcher::Fetcher, locks::NameLocks};
use crate::{
    Error, NewObject, ObjectId, ObjectKind, ObjectName, Storage, StoreOptions,
    envelope::{self, Header, Restored},
    environment::Environment,
    stripes::Stripes,
};

const REPORTED: NonZeroUsize = NonZeroUsize::MIN.saturating_add(255);
/// What a cached header takes.
const CACHED_HEADER_BYTES: usize = 192;
const REMOVED_AT_ONCE: usize = 1000;

/// Write-once objects. Every byte that a read returns has passed a checksum, and what parity, a
/// spare or a stripe can make up for does not fail it.
pub struct Objects {
    pub(crate) environment: Arc<dyn Environment>,
    storage: Arc<dyn Storage>,
    parity_percent: u8,
    headers: Mutex<LruCache<ObjectName, Header>>,
    /// The containers that reads have had to heal most lately, so that each range need not.
    healed: Mutex<Vec<Restored>>,
    /// Objects that were found mendable, and left as they are.
    worn: Mutex<BTreeSet<ObjectName>>,
    /// The damaged objects that the log of this process has named lately.
    reported: Mutex<LruCache<ObjectName, ()>>,
    locks: NameLocks,
    far: Option<Far>,
    pub(crate) stripes: Stripes,
}

impl Objects {
    /// Keeps objects on `storage`.
    pub fn new(storage: impl Storage + 'static, options: &StoreOptions) -> Self {
        let capacity = NonZeroUsize::new(options.envelope_memory / CACHED_HEADER_BYTES);
        // Unlike `new`, this allocates nothing ahead.
        let mut headers = LruCache::unbounded();
        headers.resize(capacity.unwrap_or(NonZeroUsize::MIN));
        Self {
            environment: options.environment.clone(),
            storage: Arc::new(storage),
            parity_percent: options.parity_percent,
            headers: Mutex::new(headers),
            healed: Mutex::default(),
            worn: Mutex::default(),
            reported: Mutex::new(LruCache::new(REPORTED)),
            locks: NameLocks::default(),
            far: None,
            stripes: Stripes::default(),
        }
    }

    /// Reads ahead and keeps what it reads, for a storage that is across a network.
    pub(crate) fn far_away(self, frames: FrameCache) -> Self {
        Self {
            far: Some(Far::new(Fetcher::new(
                self.environment.clone(),
                self.storage.clone(),
                frames,
            ))),
            ..self
        }
    }

    /// How many calls are worth making at once.
    pub(crate) fn width(&self) -> usize {
        self.storage.width()
    }

    /// Stores an object durably, with its spare if its kind has one, or fails with
    /// [`Error::AlreadyExists`]. After any other error the object may exist.
    pub fn create(&self, object: &NewObject) -> Result<(), Error> {
        let (name, file) = (object.name, self.encode(object)?);
        self.far.iter().for_each(|far| far.opening.lock().forget(name));
        match spares::spare_of(name) {
            Some(spare) => self.create_with_spare(name, spare, &file)?,
            None => self.create_single(name, &file)?,
        }
        if let Some(far) = &self.far {
            far.note_created(name, file);
        }
        Ok(())
    }

    fn create_single(&self, name: ObjectName, file: &[u8]) -> Result<(), Error> {
        // Whoever takes the container off the queue waits here until it is written.
        let _creating = self.locks.lock(name);
        if name.kind == ObjectKind::Container {
            self.stripes.queue(name.id);
        }
        self.storage.create(name, &[file])?;
        self.forget(name);
        Ok(())
    }

    /// Stores one of the host's own objects, whether or not its name is taken.
    pub(crate) fn overwrite(&self, object: &NewObject) -> Result<(), Error> {
        let _writing = self.locks.lock(object.name);
        let replaced = self.storage.replace(object.name, &[&self.encode(object)?]);
        self.forget(object.name);
        replaced
    }

    fn encode(&self, object: &NewObject) -> Result<Vec<u8>, Error> {
        if object.name.kind.original() != object.name.kind {
            return Err(Error::BadRequest("a spare is made with its object"));
        }
        envelope::encode(&Header::new(object, self.parity_percent)?, object.payload)
    }

    /// Up to `limit` ids of a kind, greatest first. Pass the last as `below` for the next page.
    /// An object counts even if only its spare is left.
    pub fn list(
        &self,
        kind: ObjectKind,
        below: Option<ObjectId>,
        limit: usize,
    ) -> Result<Vec<ObjectId>, Error> {
        let from_the_top = self.far.as_ref().filter(|_| below.is_none());
        if let Some(ids) = from_the_top
            .and_then(|far| far.opening.lock().take_listing(self.environment.now(), kind, limit))
        {
            return Ok(ids);
        }
        let kinds: Vec<_> = [kind].into_iter().chain(kind.spare()).collect();
        let list = |&kind: &ObjectKind| self.storage.list(kind, below, limit);
        let mut ids = self.environment.try_map(self.width(), &kinds, list)?.concat();
        if kind.spare().is_some() {
            ids.sort_by(|a, b| b.cmp(a));
            ids.dedup();
            ids.truncate(limit);
        }
        if let (ObjectKind::LogEntry, Some(far), Some(&newest)) = (kind, &self.far, ids.first()) {
            far.note_entry(newest);
        }
        Ok(ids)
    }

    /// Removes an object, as [`remove_all`](Self::remove_all) does. One that is already gone is no
    /// failure.
    pub fn remove(&self, name: ObjectName) -> Result<(), Error> {
        self.remove_all(&[name])
    }

    pub(crate) fn remove_files(&self, name: ObjectName) -> Result<(), Error> {
        let _removing = self.locks.lock(name);
        // The spare goes first, so that keys with only a spare are always a loss to be mended.
        let mut files = spares::spare_of(name).into_iter().chain([name]);
        let removed = files.try_for_each(|file| self.storage.remove(file));
        self.forget(name);
        removed
    }

    /// In order, unless the storage is far away.
    pub(crate) fn remove_many(&self, names: &[ObjectName]) -> Result<(), Error> {
        if self.far.is_none() {
            return names.iter().try_for_each(|&name| self.remove_files(name));
        }
        // Sorted, so that two callers cannot wait for each other.
        let mut names = names.to_vec();
        names.sort_unstable();
        names.dedup();
        names.chunks(REMOVED_AT_ONCE).try_for_each(|names| {
            let _removing: Vec<_> = names.iter().map(|&name| self.locks.lock(name)).collect();
            let spares: Vec<_> = names.iter().copied().filter_map(spares::spare_of).collect();
            let removed =
                self.storage.remove_all(&spares).and_then(|()| self.storage.remove_all(names));
            names.iter().for_each(|&name| self.forget(name));
            removed
        })
    }

    /// Returns once whatever is being done to an object is finished.
    pub(crate) fn wait_for(&self, name: ObjectName) {
        drop(self.locks.lock(name));
    }

    /// The length of a file, unless it is missing.
    pub(crate) fn file_size(&self, file: ObjectName) -> Result<Option<u64>, Error> {
        match self.storage.size(file) {
            Err(Error::NotFound) => Ok(None),
            Err(error) if error.is_unreadable() => Ok(Some(0)),
            size => size.map(Some),
        }
    }

    /// Drops all that is cached of an object.
    pub(crate) fn forget(&self, name: ObjectName) {
        self.headers.lock().pop(&name);
        self.healed.lock().retain(|healed| healed.header.name != name);
        match (name.kind, &self.far) {
            (ObjectKind::Container, Some(far)) => far.containers.frames.forget(name.id),
            (_, Some(far)) => far.opening.lock().forget(name),
            (_, None) => {}
        }
    }
}
