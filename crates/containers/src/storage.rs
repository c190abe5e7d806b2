//! Where the bytes of objects live.

pub mod conformance;
mod fan_out;
mod layout;
mod listing;
mod local;
mod read_only;
mod reserve;
#[cfg(feature = "s3")]
pub(crate) mod s3;

use std::sync::Arc;

pub(crate) use fan_out::FanOut;
pub(crate) use layout::{INDEX_FOLDER, KIND_FOLDERS, SUSPECTS_FOLDER};
pub(crate) use listing::{changed_folders, has_fanned_out, has_small_folders};
pub use local::LocalStorage;
pub(crate) use read_only::ReadOnly;
pub(crate) use reserve::Reserve;
#[cfg(feature = "s3")]
pub(crate) use s3::S3Storage;

use crate::{Error, ObjectId, ObjectKind, ObjectName, OpenError, environment::Environment};

/// Write-once byte strings, by name. A back end knows nothing of what is in them.
///
/// Every back end passes [`conformance::check`].
pub trait Storage: Send + Sync {
    /// Stores `pieces`, joined, and returns once they would survive a power cut.
    ///
    /// Readers see all of the object or none. If the name is taken, the result is
    /// [`Error::AlreadyExists`] and nothing changes. After any other error the object may exist.
    fn create(&self, name: ObjectName, pieces: &[&[u8]]) -> Result<(), Error>;

    /// Stores `pieces`, joined, whether or not the name is taken, and returns once they would
    /// survive a power cut. It is only for mending an object with the bytes it was created with.
    ///
    /// Each read sees what was there before or all of the new bytes, after an error too.
    fn replace(&self, name: ObjectName, pieces: &[&[u8]]) -> Result<(), Error>;

    /// Like [`replace`](Self::replace), and says how many attempts it took. All but the last may
    /// still land, even after a later call has stored other bytes.
    fn replace_counting_attempts(&self, name: ObjectName, pieces: &[&[u8]]) -> Result<u32, Error> {
        self.replace(name, pieces).map(|()| 1)
    }

    /// Reads `length` bytes from `offset`; fewer only where the object ends first.
    ///
    /// A missing object is [`Error::NotFound`].
    fn read(&self, name: ObjectName, offset: u64, length: usize) -> Result<Vec<u8>, Error>;

    /// The object's length, or [`Error::NotFound`].
    fn size(&self, name: ObjectName) -> Result<u64, Error>;

    /// Up to `limit` ids of a kind, greatest first. Pass the last as `below` for the next page.
    fn list(
        &self,
        kind: ObjectKind,
        below: Option<ObjectId>,
        limit: usize,
    ) -> Result<Vec<ObjectId>, Error>;

    /// Removes an object. One that is already gone is no failure.
    ///
    /// The removal of keys and their spares must be durable. Any other object may be back after a
    /// power cut, and is then removed again.
    fn remove(&self, name: ObjectName) -> Result<(), Error>;

    /// Says that a range will be read soon. It is only a hint.
    fn will_read(&self, _name: ObjectName, _offset: u64, _length: usize) {}

    /// Makes all visible creations and removals of a kind durable, also those of a process that
    /// was killed. It writes nothing new, so a read-only storage does it too.
    fn settle(&self, _kind: ObjectKind) -> Result<(), Error> {
        Ok(())
    }

    /// Removes objects, in any order. After an error any of them may be left.
    fn remove_all(&self, names: &[ObjectName]) -> Result<(), Error> {
        names.iter().try_for_each(|&name| self.remove(name))
    }

    /// The lengths of all objects of a kind.
    fn total_size(&self, kind: ObjectKind) -> Result<u64, Error> {
        self.list(kind, None, usize::MAX)?.into_iter().try_fold(0u64, |total, id| {
            match self.size(ObjectName { kind, id }) {
                Err(Error::NotFound) => Ok(total),
                size => Ok(total.saturating_add(size?)),
            }
        })
    }

    /// Says that the process is stopping. From now on, calls fail once a server stops answering,
    /// instead of waiting for it to come back.
    fn begin_stopping(&self) {}

    /// How many calls are worth making at once. It is over 1 where each waits for a network.
    fn width(&self) -> usize {
        1
    }
}

impl<S: Storage + ?Sized> Storage for Arc<S> {
    fn create(&self, name: ObjectName, pieces: &[&[u8]]) -> Result<(), Error> {
        (**self).create(name, pieces)
    }

    fn replace(&self, name: ObjectName, pieces: &[&[u8]]) -> Result<(), Error> {
        (**self).replace(name, pieces)
    }

    fn replace_counting_attempts(&self, name: ObjectName, pieces: &[&[u8]]) -> Result<u32, Error> {
        (**self).replace_counting_attempts(name, pieces)
    }

    fn read(&self, name: ObjectName, offset: u64, length: usize) -> Result<Vec<u8>, Error> {
        (**self).read(name, offset, length)
    }

    fn size(&self, name: ObjectName) -> Result<u64, Error> {
        (**self).size(name)
    }

    fn list(
        &self,
        kind: ObjectKind,
        below: Option<ObjectId>,
        limit: usize,
    ) -> Result<Vec<ObjectId>, Error> {
        (**self).list(kind, below, limit)
    }

    fn remove(&self, name: ObjectName) -> Result<(), Error> {
        (**self).remove(name)
    }

    fn will_read(&self, name: ObjectName, offset: u64, length: usize) {
        (**self).will_read(name, offset, length)
    }

    fn settle(&self, kind: ObjectKind) -> Result<(), Error> {
        (**self).settle(kind)
    }

    fn remove_all(&self, names: &[ObjectName]) -> Result<(), Error> {
        (**self).remove_all(names)
    }

    fn total_size(&self, kind: ObjectKind) -> Result<u64, Error> {
        (**self).total_size(kind)
    }

    fn begin_stopping(&self) {
        (**self).begin_stopping()
    }

    fn width(&self) -> usize {
        (**self).width()
    }
}

/// Whether a bucket has keys or a log.
pub(crate) fn holds_a_store(
    environment: &dyn Environment,
    storage: &dyn Storage,
) -> Result<bool, OpenError> {
    use ObjectKind::{KeyHeader, LogEntry, SpareKeyHeader, SpareLogEntry};
    let kinds = [KeyHeader, LogEntry, SpareKeyHeader, SpareLogEntry];
    let listed = environment.try_map(storage.width(), &kinds, |&kind| storage.list(kind, None, 1));
    Ok(listed.map_err(OpenError::from_bucket)?.iter().any(|ids| !ids.is_empty()))
}
