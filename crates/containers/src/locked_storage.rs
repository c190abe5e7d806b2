//! A store's storage, locked against other writers without being opened as a store.

use std::{cell::RefCell, path, sync::Arc};

use crate::{
    BucketOptions, Location, OpenError, Storage, StoreOptions,
    commit_marker::RestorePoints,
    environment::Environment,
    folder::Lock,
    io_errors::AtPath,
    lease::{Applicant, Lease},
    redundancy::STRIPED_FILE,
    storage::{FanOut, INDEX_FOLDER, LocalStorage, holds_a_store},
};

/// Keeps daemons and other writers out of a folder or a bucket until it is dropped.
///
/// Unlike a [`Store`](crate::Store), it has no caches and leaves a copy's commit marker in force.
pub struct LockedStorage {
    storage: Arc<dyn Storage>,
    _lock: Option<Lock>,
    lease: Option<Arc<Lease>>,
}

impl LockedStorage {
    /// Locks the store at `location`, which may be missing or empty. It never displaces a writer
    /// that is running, but waits for the lease of one that was killed.
    pub fn open(
        location: &Location,
        environment: &Arc<dyn Environment>,
    ) -> Result<Self, OpenError> {
        let storage = location.open_or_create_storage_in(&**environment)?;
        match location {
            Location::Folder(dir) => {
                let dir = path::absolute(dir).at(dir)?;
                let lock = RefCell::new(Lock::take(&**environment, &dir, false)?);
                let storage = LocalStorage::new(&dir).on(environment.files());
                storage.take_over()?;
                // What is written through this lock joins no stripe, so the next writer has to scan.
                let (files, index) = (environment.files(), dir.join(INDEX_FOLDER));
                if files.is_file(&index.join(STRIPED_FILE)) {
                    files.remove_if_present(&index.join(STRIPED_FILE))?;
                    files.sync_folder(&index)?;
                }
                let reserve = storage.reserve(environment.clone());
                let fan_out = FanOut {
                    storage: &storage,
                    above: StoreOptions::default().large_above,
                    raise_format: &|| lock.borrow_mut().raise_format(&*environment.files(), &dir),
                    check: &|| reserve.check(),
                };
                if let Err(error) = fan_out.run(usize::MAX) {
                    tracing::warn!(%error, "cannot spread the copy's files over more folders");
                }
                let lock = lock.into_inner();
                Ok(Self { storage: Arc::new(storage), _lock: Some(lock), lease: None })
            }
            Location::Bucket(bucket) => {
                let applicant =
                    Applicant { environment, storage: &storage, url: &bucket.to_string() };
                let lease =
                    applicant.acquire(environment.random(), false, &BucketOptions::default())?;
                let is_copy = RestorePoints(&*storage).is_copy().map_err(OpenError::Copy)?;
                // No daemon's log entry can be in flight to a copy, and the lease says so.
                // Otherwise the next daemon would append an entry on opening, and the copy would
                // stop being one.
                if is_copy || !holds_a_store(&**environment, &*storage)? {
                    lease.append(|| Ok(())).map_err(OpenError::Copy)?;
                }
                Ok(Self { storage: lease.clone(), _lock: None, lease: Some(lease) })
            }
        }
    }

    /// The storage. Only write to it while this lock exists.
    pub fn storage(&self) -> &Arc<dyn Storage> {
        &self.storage
    }
}

impl Drop for LockedStorage {
    fn drop(&mut self) {
        if let Some(Err(error)) = self.lease.as_ref().map(|lease| lease.release()) {
            tracing::warn!(%error, "cannot release the copy's bucket, so the next run has to wait");
        }
    }
}
