//! A view of a copy that hides what lies beyond its commit marker.

use std::sync::Arc;

use super::{RestorePoint, RestorePoints};
use crate::{Error, ObjectId, ObjectKind, ObjectName, Storage};

/// Prepares a storage for a reader. If it is a copy, the result shows only what its commit marker
/// covers at the time of each call.
pub fn committed_view(storage: Arc<dyn Storage>) -> Result<Arc<dyn Storage>, Error> {
    if storage.list(ObjectKind::Replica, None, 1)?.is_empty() {
        return Ok(storage);
    }
    RestorePoints(&*storage).usable_marker()?;
    Ok(Arc::new(CommittedView(storage)))
}

struct CommittedView(Arc<dyn Storage>);

impl CommittedView {
    /// The marker must be read before the listing that it limits, which is then complete up to it.
    fn limit(&self, kind: ObjectKind) -> Result<Option<u128>, Error> {
        if RestorePoint::origin([0; 32].into()).limit(kind).is_none() {
            return Ok(None);
        }
        Ok(RestorePoints(&*self.0).marker()?.and_then(|point| point.limit(kind)))
    }
}

/// Readers learn of entries, checkpoints and headers by listing, so only that needs a limit.
impl Storage for CommittedView {
    fn create(&self, name: ObjectName, pieces: &[&[u8]]) -> Result<(), Error> {
        self.0.create(name, pieces)
    }

    fn replace(&self, name: ObjectName, pieces: &[&[u8]]) -> Result<(), Error> {
        self.0.replace(name, pieces)
    }

    fn read(&self, name: ObjectName, offset: u64, length: usize) -> Result<Vec<u8>, Error> {
        self.0.read(name, offset, length)
    }

    fn will_read(&self, name: ObjectName, offset: u64, length: usize) {
        self.0.will_read(name, offset, length)
    }

    fn size(&self, name: ObjectName) -> Result<u64, Error> {
        self.0.size(name)
    }

    fn list(
        &self,
        kind: ObjectKind,
        below: Option<ObjectId>,
        limit: usize,
    ) -> Result<Vec<ObjectId>, Error> {
        let hidden = self.limit(kind)?.map(|limit| ObjectId(limit + 1));
        self.0.list(kind, below.into_iter().chain(hidden).min(), limit)
    }

    fn remove(&self, name: ObjectName) -> Result<(), Error> {
        self.0.remove(name)
    }

    fn settle(&self, kind: ObjectKind) -> Result<(), Error> {
        self.0.settle(kind)
    }

    fn total_size(&self, kind: ObjectKind) -> Result<u64, Error> {
        self.0.total_size(kind)
    }

    fn width(&self) -> usize {
        self.0.width()
    }
}
