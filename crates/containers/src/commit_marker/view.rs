//! A view of a copy that hides what lies beyond its commit marker.

use std::sync::Arc;

use super::{RestorePoint, RestorePoints};
use crate::{
    Error, ObjectId, ObjectKind, ObjectName, Storage,
    copy_notes::{CopyNotes, OWN},
};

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

    /// The file that stands in for `name`, if that is the note of a copy which was rewound.
    fn substitute(&self, name: ObjectName) -> Result<Option<Vec<u8>>, Error> {
        let shown = if name == OWN { RestorePoints(&*self.0).marker()? } else { None };
        shown.map_or(Ok(None), |shown| CopyNotes(&*self.0).own_if_rewound(shown.time(), shown.head))
    }

    /// A copy lists its own note even if that is gone, so that deleting it silences no alert.
    fn list_notes(&self, below: Option<ObjectId>, limit: usize) -> Result<Vec<ObjectId>, Error> {
        let mut ids = self.0.list(OWN.kind, below, limit)?;
        if let Err(position) = ids.binary_search_by(|id| OWN.id.cmp(id))
            && below.is_none_or(|below| OWN.id < below)
            && RestorePoints(&*self.0).marker()?.is_some()
        {
            ids.insert(position, OWN.id);
            ids.truncate(limit);
        }
        Ok(ids)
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
        let Some(file) = self.substitute(name)? else { return self.0.read(name, offset, length) };
        Ok(file.into_iter().skip(offset.try_into().unwrap_or(usize::MAX)).take(length).collect())
    }

    fn will_read(&self, name: ObjectName, offset: u64, length: usize) {
        self.0.will_read(name, offset, length)
    }

    fn size(&self, name: ObjectName) -> Result<u64, Error> {
        self.substitute(name)?.map_or_else(|| self.0.size(name), |file| Ok(file.len() as u64))
    }

    fn list(
        &self,
        kind: ObjectKind,
        below: Option<ObjectId>,
        limit: usize,
    ) -> Result<Vec<ObjectId>, Error> {
        if kind == OWN.kind {
            return self.list_notes(below, limit);
        }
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
