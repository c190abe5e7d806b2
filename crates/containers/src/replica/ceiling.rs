//! What the ceiling means to those who open a copy as a store.

use std::{io, sync::Arc};

use super::{
    ReplicaError, RestorePoint,
    point::{CEILING, OPENED, numbered},
};
use crate::{Error, ObjectId, ObjectKind, ObjectName, Storage};

const REMOVED_AT_ONCE: usize = 1024;

impl RestorePoint {
    /// The greatest id that shows, for the kinds of which a store heeds the newest.
    fn limit(&self, kind: ObjectKind) -> Option<u128> {
        match kind.original() {
            ObjectKind::Replica => Some(self.number.into()),
            ObjectKind::KeyHeader => Some(self.header.into()),
            ObjectKind::LogEntry | ObjectKind::Checkpoint => Some(self.head.into()),
            _ => None,
        }
    }

    fn require_whole(self) -> Result<Self, Error> {
        let advice =
            "it is a first copy that was interrupted, which `sealstore replicate` finishes";
        if self.header == 0 { Err(Error::Io(io::Error::other(advice))) } else { Ok(self) }
    }

    /// Deletes what this point hides, and makes the rest durable, whoever wrote it.
    pub(super) fn clear_above(&self, storage: &dyn Storage) -> Result<(), Error> {
        // The points go first, so that none outlasts its objects.
        let others = ObjectKind::ALL.iter().copied().filter(|&kind| kind != ObjectKind::Replica);
        for kind in [ObjectKind::Replica].into_iter().chain(others) {
            while let Some(limit) = self.limit(kind)
                && storage.list(kind, None, 1)?.first().is_some_and(|id| id.0 > limit)
            {
                let ids = storage.list(kind, None, REMOVED_AT_ONCE)?.into_iter();
                let hidden = ids.filter(|id| id.0 > limit).map(|id| ObjectName { kind, id });
                storage.remove_all(&Vec::from_iter(hidden))?;
            }
            storage.settle(kind)?;
        }
        Ok(())
    }
}

/// Whether a storage is a copy that no writer has opened since its last run.
pub(crate) fn has_ceiling(storage: &dyn Storage) -> Result<bool, Error> {
    Ok(RestorePoint::ceiling(storage)?.is_some())
}

/// Readies a storage for a writer. If it is a copy, it then holds just what it showed.
pub(crate) fn lift_ceiling(storage: &dyn Storage) -> Result<(), Error> {
    if storage.list(ObjectKind::Replica, None, 1)?.is_empty() {
        return Ok(());
    }
    let ceiling = RestorePoint::ceiling(storage)?;
    match ceiling.map(RestorePoint::require_whole).transpose()? {
        Some(point) if point.is_rewound_to(storage)? => {
            return Err(io::Error::other(ReplicaError::Rewound.to_string()).into());
        }
        Some(point) => point.clear_above(storage)?,
        None if storage.list(ObjectKind::Replica, Some(ObjectId(1)), 1)?.is_empty() => {
            return Ok(());
        }
        None => {}
    }
    // A ceiling that came back, with a power cut or from a backup, would hide all later work.
    ceiling.unwrap_or(RestorePoint::origin([0; 32].into())).write(storage, OPENED)?;
    storage.remove(numbered(ObjectKind::Replica, CEILING))
}

/// Readies a storage for a reader. If it is a copy, it shows only its restore point of the moment.
pub(crate) fn below_ceiling(storage: Arc<dyn Storage>) -> Result<Arc<dyn Storage>, Error> {
    if storage.list(ObjectKind::Replica, None, 1)?.is_empty() {
        return Ok(storage);
    }
    RestorePoint::ceiling(&*storage)?.map(RestorePoint::require_whole).transpose()?;
    Ok(Arc::new(BelowCeiling(storage)))
}

struct BelowCeiling(Arc<dyn Storage>);

impl BelowCeiling {
    /// Read before what it limits, which is then complete up to there.
    fn limit(&self, kind: ObjectKind) -> Result<Option<u128>, Error> {
        if RestorePoint::origin([0; 32].into()).limit(kind).is_none() {
            return Ok(None);
        }
        Ok(RestorePoint::ceiling(&*self.0)?.and_then(|point| point.limit(kind)))
    }
}

/// Readers learn of entries, checkpoints and headers by listing, so only that needs a limit.
impl Storage for BelowCeiling {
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
