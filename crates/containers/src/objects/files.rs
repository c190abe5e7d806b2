//! Creates, removes and loads the files of objects, and keeps the caches in step with them.
//!
//! Keys and log entries have a second file, their spare, so that the loss of one file can neither
//! lock a store nor silently undo its newest backup. Whoever creates the first file owns the name.
//! A spare is only ever written with the bytes of that file.

use std::sync::Arc;

use parking_lot::Mutex;

use super::{
    locks::{NameGuard, NameLocks},
    reader::Reader,
    remote::Signpost,
};
use crate::{
    Error, NewObject, ObjectId, ObjectKind, ObjectName, Storage,
    envelope::{self, HEADER_BYTES, Header, MAX_FILE_BYTES, Restored, SECTOR_BYTES},
    environment::Environment,
};

const REMOVED_AT_ONCE: usize = 1000;
/// This is more sealed keys than a store has for its newest key header.
const SEALED_KEYS_COMPLETED: usize = 64;

pub(super) struct ObjectFiles {
    environment: Arc<dyn Environment>,
    storage: Arc<dyn Storage>,
    reader: Arc<Reader>,
    parity_percent: u8,
    locks: NameLocks,
    /// The last log entry that this process has stored together with its spare.
    last_whole_entry: Mutex<Option<ObjectId>>,
}

/// What the file of an object and its spare gave.
#[derive(Default)]
pub(super) struct Copies {
    /// The file comes before its spare. Each error is a loss, such as `NotFound` or `Damaged`.
    files: Vec<(ObjectName, Result<Restored, Error>)>,
    pub(super) from_stripe: Option<Restored>,
    pub(super) bytes_read: u64,
}

impl ObjectFiles {
    pub(super) fn new(
        environment: Arc<dyn Environment>,
        storage: Arc<dyn Storage>,
        reader: Arc<Reader>,
        parity_percent: u8,
    ) -> Self {
        let (locks, last_whole_entry) = Default::default();
        Self { environment, storage, reader, parity_percent, locks, last_whole_entry }
    }

    /// Keeps everyone else from creating, mending or removing an object.
    pub(super) fn lock(&self, name: ObjectName) -> NameGuard<'_> {
        self.locks.lock(name)
    }

    /// Returns once whatever is being done to an object is finished.
    pub(super) fn wait_for(&self, name: ObjectName) {
        drop(self.lock(name));
    }

    pub(super) fn create(&self, object: &NewObject) -> Result<(), Error> {
        self.create_announced(object, || ())
    }

    /// Like [`create`](Self::create), and calls `announce` before an object with no spare is
    /// written. Whoever learns of the object that way can [`wait_for`](Self::wait_for) it.
    pub(super) fn create_announced(
        &self,
        object: &NewObject,
        announce: impl FnOnce(),
    ) -> Result<(), Error> {
        let (name, file) = (object.name, self.encode(object)?);
        if let Some(remote) = self.reader.remote() {
            remote.will_create(name);
        }
        match name.spare() {
            Some(spare) => self.create_with_spare(name, spare, &file)?,
            None => {
                let _creating = self.lock(name);
                announce();
                self.storage.create(name, &[&file])?;
                self.reader.forget(name);
            }
        }
        if let Some(remote) = self.reader.remote() {
            remote.keep_created(name, file);
        }
        Ok(())
    }

    /// Stores one of the host's own objects, whether or not its name is taken.
    pub(super) fn overwrite(&self, object: &NewObject) -> Result<(), Error> {
        let _writing = self.lock(object.name);
        let replaced = self.storage.replace(object.name, &[&self.encode(object)?]);
        self.reader.forget(object.name);
        replaced
    }

    /// Writes `files` again with the bytes that `object` was created with. The caller holds the
    /// object's lock.
    pub(super) fn rewrite(
        &self,
        _locked: &NameGuard,
        object: &Restored,
        files: &[ObjectName],
    ) -> Result<(), Error> {
        let bytes = object.encode()?;
        files.iter().try_for_each(|&file| self.storage.replace(file, &[&bytes]))
    }

    pub(super) fn list(
        &self,
        kind: ObjectKind,
        below: Option<ObjectId>,
        limit: usize,
    ) -> Result<Vec<ObjectId>, Error> {
        self.reader.list(kind, below, limit)
    }

    pub(super) fn remove(&self, name: ObjectName) -> Result<(), Error> {
        self.remove_locked(&self.lock(name), name)
    }

    /// Like [`remove`](Self::remove), for a caller that holds the object's lock.
    pub(super) fn remove_locked(&self, _locked: &NameGuard, name: ObjectName) -> Result<(), Error> {
        // The spare goes first. So keys that have only a spare were never being removed, and it is
        // always right to mend them.
        let mut files = name.spare().into_iter().chain([name]);
        let removed = files.try_for_each(|file| self.storage.remove(file));
        self.reader.forget(name);
        removed
    }

    /// Removes objects in order, or in batches if the storage is remote.
    pub(super) fn remove_all(&self, names: &[ObjectName]) -> Result<(), Error> {
        if self.reader.remote().is_none() {
            return names.iter().try_for_each(|&name| self.remove(name));
        }
        let entries = names.iter().filter(|name| name.kind == ObjectKind::LogEntry);
        if let Some(oldest) = entries.map(|name| name.id).min() {
            let newest = *self.last_whole_entry.lock();
            // A bucket that is full must still delete, and readers can do without the signpost.
            if let Some(entry) = newest {
                Signpost::write(&*self.storage, entry).ok();
            }
            self.remove_spare_entries_below(oldest)?;
        }
        // Taking the locks in one order keeps two callers from waiting for each other.
        let mut names = names.to_vec();
        names.sort_unstable();
        names.dedup();
        names.chunks(REMOVED_AT_ONCE).try_for_each(|names| {
            let _removing: Vec<_> = names.iter().map(|&name| self.lock(name)).collect();
            let spares: Vec<_> = names.iter().filter_map(|name| name.spare()).collect();
            let removed =
                self.storage.remove_all(&spares).and_then(|()| self.storage.remove_all(names));
            names.iter().for_each(|&name| self.reader.forget(name));
            removed
        })
    }

    /// Log entries are only removed below the base, but in any order. A reader of a bucket relies
    /// on the spares of all older entries going first.
    fn remove_spare_entries_below(&self, mut below: ObjectId) -> Result<(), Error> {
        let kind = ObjectKind::SpareLogEntry;
        loop {
            let ids = self.storage.list(kind, Some(below), REMOVED_AT_ONCE)?;
            self.storage
                .remove_all(&Vec::from_iter(ids.iter().map(|&id| ObjectName { kind, id })))?;
            let Some(&last) = ids.get(REMOVED_AT_ONCE - 1) else { return Ok(()) };
            below = last;
        }
    }

    /// The length of a file, or nothing if it is missing. One that the disk cannot read has 0.
    pub(super) fn size(&self, file: ObjectName) -> Result<Option<u64>, Error> {
        match self.storage.size(file) {
            Err(Error::NotFound) => Ok(None),
            Err(error) if error.is_unreadable() => Ok(Some(0)),
            size => size.map(Some),
        }
    }

    pub(super) fn is_truncated(&self, name: ObjectName, length: &mut Option<u32>) -> bool {
        let mut measure = || {
            let header = Header::parse(name, &self.storage.read(name, 0, HEADER_BYTES)?)?;
            *length = header.file_length().try_into().ok();
            Ok::<_, Error>(self.storage.size(name)? < header.file_length() as u64)
        };
        measure().unwrap_or_else(|error| error.is_loss())
    }

    /// An object, if its own files and their parity give all of it.
    pub(super) fn load_whole(&self, name: ObjectName) -> Result<Option<Restored>, Error> {
        Ok(self.load_copies(name)?.into_best().ok().filter(Restored::is_whole))
    }

    /// Reads every byte of an object's file and of its spare.
    pub(super) fn load_copies(&self, name: ObjectName) -> Result<Copies, Error> {
        let mut copies = Copies::default();
        for file in [name].into_iter().chain(name.spare()) {
            let copy = self.read_file(file).and_then(|bytes| {
                copies.bytes_read += bytes.len() as u64;
                Restored::from_file(name, &bytes)
            });
            match copy {
                Err(error) if !error.is_loss() => return Err(error),
                copy => copies.files.push((file, copy)),
            }
        }
        Ok(copies)
    }

    /// Gives a spare to each object that a crash can have left without one.
    pub(super) fn complete_newest(&self) -> Result<(), Error> {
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

    fn encode(&self, object: &NewObject) -> Result<Vec<u8>, Error> {
        if object.name.kind.original() != object.name.kind {
            return Err(Error::BadRequest("a spare is made with its object"));
        }
        envelope::encode(&Header::new(object, self.parity_percent)?, object.payload)
    }

    fn create_with_spare(
        &self,
        name: ObjectName,
        spare: ObjectName,
        file: &[u8],
    ) -> Result<(), Error> {
        // The previous entry may have been stored without its spare, and this one builds on it.
        // Looking costs a bucket a request, so there it is skipped if the answer is known.
        let whole = self.last_whole_entry.lock().filter(|_| self.reader.remote().is_some());
        let complete_previous = || match (name.kind, name.id.0.checked_sub(1).map(ObjectId)) {
            (ObjectKind::LogEntry, Some(id)) if Some(id) != whole => {
                self.complete(ObjectName { id, ..name })
            }
            _ => Ok(()),
        };
        let look_for_spare = || (self.lock(name), self.size(spare));
        let (completed, (creating, spare_size)) =
            self.environment.both(self.storage.width(), complete_previous, look_for_spare);
        if completed.and(spare_size)?.is_some() {
            return Err(Error::AlreadyExists);
        }
        match self.storage.create(name, &[file]) {
            Ok(()) => self.write_spare(spare, file).inspect(|()| {
                if name.kind == ObjectKind::LogEntry {
                    *self.last_whole_entry.lock() = Some(name.id);
                }
            }),
            Err(Error::AlreadyExists) => {
                drop(creating);
                // The caller will build on the object that has the name, so that needs its spare.
                self.complete(name).and(Err(Error::AlreadyExists))
            }
            Err(error) => Err(error),
        }
    }

    /// Writes the spare of an object that has none.
    fn complete(&self, name: ObjectName) -> Result<(), Error> {
        let Some(spare) = name.spare() else { return Ok(()) };
        let _completing = self.lock(name);
        if self.size(spare)?.is_none()
            && let Some(object) = self.load_whole(name)?
        {
            self.write_spare(spare, &object.encode()?)?;
        }
        Ok(())
    }

    fn write_spare(&self, spare: ObjectName, file: &[u8]) -> Result<(), Error> {
        match self.storage.create(spare, &[file]) {
            // Another process has written the spare meanwhile, but may not have synced it.
            Err(Error::AlreadyExists) => self.storage.replace(spare, &[file]),
            created => created,
        }
    }

    /// All of a file, with zeros for the sectors that the disk cannot read.
    fn read_file(&self, file: ObjectName) -> Result<Vec<u8>, Error> {
        match self.storage.read(file, 0, MAX_FILE_BYTES) {
            Err(error) if error.is_unreadable() => {}
            read => return read,
        }
        let length = self.size(file)?.ok_or(Error::NotFound)?;
        let mut bytes = vec![0; length.min(MAX_FILE_BYTES as u64) as usize];
        // Reading one sector at a time makes a failing disk try each bad sector only once more.
        for (number, sector) in bytes.chunks_mut(SECTOR_BYTES).enumerate() {
            match self.storage.read(file, (number * SECTOR_BYTES) as u64, sector.len()) {
                Ok(read) => sector.iter_mut().zip(read).for_each(|(byte, read)| *byte = read),
                Err(error) if error.is_unreadable() => {}
                Err(error) => return Err(error),
            }
        }
        Ok(bytes)
    }
}

impl Copies {
    /// The first copy that is whole, or else the first that has a header.
    pub(super) fn best(&self) -> Option<&Restored> {
        let copies = self.files.iter().filter_map(|(_, copy)| copy.as_ref().ok());
        copies.chain(&self.from_stripe).min_by_key(|copy| !copy.is_whole())
    }

    pub(super) fn into_best(self) -> Result<Restored, Error> {
        self.best().cloned().ok_or_else(|| {
            let mut errors = self.files.into_iter().filter_map(|(_, copy)| copy.err());
            errors.find(|error| !matches!(error, Error::NotFound)).unwrap_or(Error::NotFound)
        })
    }

    pub(super) fn are_all_missing(&self) -> bool {
        self.missing_files() == self.files.len()
    }

    pub(super) fn is_one_of_two_missing(&self) -> bool {
        (self.missing_files(), self.files.len()) == (1, 2)
    }

    /// The files that are not exactly `object`.
    pub(super) fn unsound_files(&self, object: &Restored) -> Vec<ObjectName> {
        let is_sound = |copy: &Restored| copy.was_sound && copy.header == object.header;
        let unsound = self.files.iter().filter(|(_, copy)| !copy.as_ref().is_ok_and(is_sound));
        unsound.map(|(file, _)| *file).collect()
    }

    fn missing_files(&self) -> usize {
        self.files.iter().filter(|(_, copy)| matches!(copy, Err(Error::NotFound))).count()
    }
}
