//! Keeps a run and a daemon from writing to one copy at once.

use std::{path, sync::Arc};

use super::{Replica, has_ceiling, lift_ceiling};
use crate::{
    BucketOptions, Location, OpenError, Storage, Takeover,
    environment::{Environment, RealEnvironment},
    fence::Fence,
    files::AtPath,
    folder::Lock,
    storage::{LocalStorage, holds_a_store},
};

/// What keeps daemons and other runs out, until it is dropped.
pub(super) enum Hold {
    Locked { _lock: Lock },
    Claimed(Arc<Fence>),
}

impl Replica {
    /// Opens the copy at `location`, which may be missing or empty, and keeps other writers out.
    /// It never displaces one that is running, but waits for the lease of one that was killed.
    pub fn open(location: &Location) -> Result<Self, OpenError> {
        Self::open_in(location, Arc::new(RealEnvironment))
    }

    /// Like [`open`](Self::open), with the time, the threads and the files of `environment`.
    pub fn open_in(
        location: &Location,
        environment: Arc<dyn Environment>,
    ) -> Result<Self, OpenError> {
        let storage = location.open_or_create_storage_in(&*environment)?;
        let (storage, hold): (Arc<dyn Storage>, _) = match location {
            Location::Folder(dir) => {
                let dir = path::absolute(dir).at(dir)?;
                let (lock, storage) = (
                    Lock::take(&*environment, &dir, false)?,
                    LocalStorage::new(&dir).on(environment.files()),
                );
                storage.take_over()?;
                (Arc::new(storage), Hold::Locked { _lock: lock })
            }
            Location::Bucket(bucket) => {
                let options = BucketOptions::default();
                let fence = Fence::take(
                    &environment,
                    &storage,
                    &bucket.to_string(),
                    environment.random(),
                    false,
                    &options,
                )?;
                let is_copy = has_ceiling(&*storage).map_err(OpenError::Copy)?;
                // No daemon's entry can be on its way, so the next need not append one to find out.
                // That would make merely opening it a promotion.
                if is_copy || !holds_a_store(&*environment, &*storage)? {
                    fence.append(|| Ok(())).map_err(OpenError::Copy)?;
                }
                (fence.clone(), Hold::Claimed(fence))
            }
        };
        Ok(Self { _hold: Some(hold), ..Self::new(storage).environment(environment) })
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        if let Self::Claimed(fence) = self
            && let Err(error) = fence.release()
        {
            tracing::warn!(%error, "cannot release the copy's bucket, so the next run has to wait");
        }
    }
}

/// Makes a daemon the writer of a bucket, which may be a copy.
pub(crate) fn take_bucket(
    environment: &Arc<dyn Environment>,
    storage: &Arc<dyn Storage>,
    shown: &str,
    seat: u128,
    is_brief: bool,
    mut options: BucketOptions,
) -> Result<Arc<Fence>, OpenError> {
    // A run has many log entries on their way, which a daemon's fence does not allow for.
    if options.takeover == Takeover::Now && has_ceiling(&**storage).map_err(OpenError::Copy)? {
        options.takeover = Takeover::IfAbandoned;
    }
    let fence = Fence::take(environment, storage, shown, seat, is_brief, &options)?;
    lift_ceiling(&*fence).inspect_err(|_| _ = fence.release()).map_err(OpenError::Copy)?;
    Ok(fence)
}
