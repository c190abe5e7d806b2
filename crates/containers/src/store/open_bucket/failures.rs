//! Remembers how the bucket last failed.
//!
//! The trusted core hears only that the storage failed, which may also mean the disk of the caches.
//! With this, a daemon can tell its client that it was the bucket, and whether to try again.

use std::{io, sync::Arc, time::Instant};

use parking_lot::Mutex;

use crate::{Error, ObjectId, ObjectKind, ObjectName, Storage, environment::Environment};

type LastFailure = Mutex<Option<(Instant, io::ErrorKind)>>;

/// A bucket that notes its failures.
pub(super) struct WatchedBucket {
    environment: Arc<dyn Environment>,
    storage: Arc<dyn Storage>,
    pub(super) last_failure: Arc<LastFailure>,
}

impl WatchedBucket {
    pub(super) fn new(environment: Arc<dyn Environment>, storage: Arc<dyn Storage>) -> Self {
        Self { environment, storage, last_failure: Arc::default() }
    }

    fn note<T>(&self, outcome: Result<T, Error>) -> Result<T, Error> {
        if let Err(Error::Io(error) | Error::DiskFull(error)) = &outcome {
            *self.last_failure.lock() = Some((self.environment.now(), error.kind()));
        }
        outcome
    }
}

impl Storage for WatchedBucket {
    fn create(&self, name: ObjectName, pieces: &[&[u8]]) -> Result<(), Error> {
        self.note(self.storage.create(name, pieces))
    }

    fn replace(&self, name: ObjectName, pieces: &[&[u8]]) -> Result<(), Error> {
        self.note(self.storage.replace(name, pieces))
    }

    fn replace_counting_attempts(&self, name: ObjectName, pieces: &[&[u8]]) -> Result<u32, Error> {
        self.note(self.storage.replace_counting_attempts(name, pieces))
    }

    fn read(&self, name: ObjectName, offset: u64, length: usize) -> Result<Vec<u8>, Error> {
        self.note(self.storage.read(name, offset, length))
    }

    fn size(&self, name: ObjectName) -> Result<u64, Error> {
        self.note(self.storage.size(name))
    }

    fn list(
        &self,
        kind: ObjectKind,
        below: Option<ObjectId>,
        limit: usize,
    ) -> Result<Vec<ObjectId>, Error> {
        self.note(self.storage.list(kind, below, limit))
    }

    fn remove(&self, name: ObjectName) -> Result<(), Error> {
        self.note(self.storage.remove(name))
    }

    fn settle(&self, kind: ObjectKind) -> Result<(), Error> {
        self.note(self.storage.settle(kind))
    }

    fn remove_all(&self, names: &[ObjectName]) -> Result<(), Error> {
        self.note(self.storage.remove_all(names))
    }

    fn total_size(&self, kind: ObjectKind) -> Result<u64, Error> {
        self.note(self.storage.total_size(kind))
    }

    fn begin_stopping(&self) {
        self.storage.begin_stopping();
    }

    fn width(&self) -> usize {
        self.storage.width()
    }
}
