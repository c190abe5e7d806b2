//! The second file that keys and log entries have, so that no one file's loss can lock a store or
//! silently take its log back.
//!
//! The first file's exclusive creation decides who has a name. A spare is only ever written with
//! the bytes of that file.

use super::Objects;
use crate::{Error, ObjectId, ObjectKind, ObjectName, envelope};

/// More than a store has for its newest key header.
const SEALED_KEYS_COMPLETED: usize = 64;

pub(super) fn spare_of(name: ObjectName) -> Option<ObjectName> {
    Some(ObjectName { kind: name.kind.spare()?, ..name })
}

impl Objects {
    pub(super) fn create_with_spare(
        &self,
        name: ObjectName,
        spare: ObjectName,
        file: &[u8],
    ) -> Result<(), Error> {
        // The entry before may have landed without its spare, and this one builds on it.
        let complete_previous = || match (name.kind, name.id.0.checked_sub(1)) {
            (ObjectKind::LogEntry, Some(id)) => {
                self.complete(ObjectName { id: ObjectId(id), ..name })
            }
            _ => Ok(()),
        };
        let (completed, (creating, spare_size)) =
            self.environment.both(self.width(), complete_previous, || {
                (self.locks.lock(name), self.file_size(spare))
            });
        if completed.and(spare_size)?.is_some() {
            return Err(Error::AlreadyExists);
        }
        match self.storage.create(name, &[file]) {
            Ok(()) => self.write_spare(spare, file),
            Err(Error::AlreadyExists) => {
                drop(creating);
                // The caller will take the winner for durable, and act on it.
                self.complete(name).and(Err(Error::AlreadyExists))
            }
            Err(error) => Err(error),
        }
    }

    /// Gives a spare to each object that a crash can have left without one.
    pub(crate) fn complete_newest(&self) -> Result<(), Error> {
        for (kind, count) in [
            (ObjectKind::LogEntry, 1),
            (ObjectKind::KeyHeader, 1),
            (ObjectKind::SealedKeys, SEALED_KEYS_COMPLETED),
        ] {
            let ids = self.storage.list(kind, None, count)?;
            ids.into_iter().try_for_each(|id| self.complete(ObjectName { kind, id }))?;
        }
        Ok(())
    }

    /// Writes the spare of an object that has none.
    fn complete(&self, name: ObjectName) -> Result<(), Error> {
        let Some(spare) = spare_of(name) else { return Ok(()) };
        let _completing = self.locks.lock(name);
        if self.file_size(spare)?.is_none()
            && let Some(object) = self.load_whole(name)?
        {
            self.write_spare(spare, &envelope::encode(&object.header, &[&object.payload])?)?;
        }
        Ok(())
    }

    fn write_spare(&self, spare: ObjectName, file: &[u8]) -> Result<(), Error> {
        match self.storage.create(spare, &[file]) {
            // Another process has copied the first file meanwhile, but may not have synced it.
            Err(Error::AlreadyExists) => self.storage.replace(spare, &[file]),
            created => created,
        }
    }
}
