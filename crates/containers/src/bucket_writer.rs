//! What the writer of a bucket does beyond the writer of a folder.
//!
//! It confirms its lease after each log entry, and keeps a copy of the catalog in the bucket.

use std::{sync::Arc, time::Instant};

use parking_lot::Mutex;

use crate::{
    Error, NewObject, ObjectKind, Objects, environment::Environment, indexes::Indexes, lease::Lease,
};

/// After copying the catalog, a daemon waits this many times as long as that took.
const COPY_PAUSE_FACTOR: u32 = 50;

pub(crate) struct BucketWriter {
    environment: Arc<dyn Environment>,
    objects: Arc<Objects>,
    indexes: Arc<Indexes>,
    pub(crate) lease: Arc<Lease>,
    /// The newest checkpoint, if the copy of the catalog is older.
    uncopied: Mutex<Option<u64>>,
    /// The earliest time for the next copy. It stays locked while a copy is made.
    next_copy: Mutex<Option<Instant>>,
}

impl BucketWriter {
    pub(crate) fn new(
        environment: Arc<dyn Environment>,
        objects: Arc<Objects>,
        indexes: Arc<Indexes>,
        lease: Arc<Lease>,
    ) -> Self {
        Self {
            environment,
            objects,
            indexes,
            lease,
            uncopied: Mutex::default(),
            next_copy: Mutex::default(),
        }
    }

    /// Stores one of the trusted core's objects.
    pub(crate) fn create(&self, object: &NewObject) -> Result<(), Error> {
        let create = || self.objects.create(object);
        match object.name.kind {
            ObjectKind::LogEntry => self.lease.append(create),
            ObjectKind::Checkpoint => {
                create().inspect(|()| *self.uncopied.lock() = Some(object.name.id.0 as u64))
            }
            _ => create(),
        }
    }

    /// Copies the catalog to the bucket, if there is a newer checkpoint and a copy is due.
    pub(crate) fn tend_catalog_copy(&self) -> Result<(), Error> {
        self.copy_catalog(false)
    }

    /// Copies the catalog one last time and releases the lease, unless that has been lost.
    pub(crate) fn close(&self) {
        if self.lease.is_fenced() {
            return;
        }
        if let Err(error) = self.copy_catalog(true) {
            tracing::warn!(%error, "cannot copy the catalog to the bucket");
        }
        if let Err(error) = self.lease.release() {
            tracing::warn!(%error, "cannot release the bucket, so another machine has to wait");
        }
    }

    fn copy_catalog(&self, is_last_chance: bool) -> Result<(), Error> {
        let (mut next_copy, start) = (self.next_copy.lock(), self.environment.now());
        if next_copy.is_some_and(|at| at > start) && !is_last_chance {
            return Ok(());
        }
        let Some(sequence) = self.uncopied.lock().take() else { return Ok(()) };
        let saved = self.indexes.catalog()?.save_copy(&self.objects, sequence);
        *next_copy =
            Some(self.environment.now() + self.environment.since(start) * COPY_PAUSE_FACTOR);
        saved.inspect_err(|_| _ = self.uncopied.lock().get_or_insert(sequence))
    }
}
