//! Looks at every byte of an object, and puts right what parity, a spare or a stripe can.

use std::collections::BTreeSet;

use super::{Objects, Part, spares::spare_of};
use crate::{
    Error, Health, Inspection, ObjectKind, ObjectName,
    envelope::{self, HEADER_BYTES, Header, MAX_FILE_BYTES, Restored, SECTOR_BYTES},
};

/// Any more are left to the scrubber.
const MAX_WORN: usize = 4096;

/// All that the storage has of an object.
pub(super) struct Gathered {
    /// Its file and then its spare, each with what it gave: else `NotFound` or `Damaged`.
    files: Vec<(ObjectName, Result<Restored, Error>)>,
    from_stripe: Option<Restored>,
    bytes_read: u64,
}

impl Gathered {
    /// The first copy that is whole, or else the first that has a header.
    fn best(&self) -> Option<&Restored> {
        let copies = self.files.iter().filter_map(|(_, copy)| copy.as_ref().ok());
        copies.chain(&self.from_stripe).min_by_key(|copy| !copy.is_whole())
    }

    pub(super) fn into_best(self) -> Result<Restored, Error> {
        self.best().cloned().ok_or_else(|| {
            let mut errors = self.files.into_iter().filter_map(|(_, copy)| copy.err());
            errors.find(|error| !matches!(error, Error::NotFound)).unwrap_or(Error::NotFound)
        })
    }

    fn missing_files(&self) -> usize {
        self.files.iter().filter(|(_, copy)| matches!(copy, Err(Error::NotFound))).count()
    }

    /// The files that are not exactly `object`.
    fn unsound_files(&self, object: &Restored) -> Vec<ObjectName> {
        let is_sound = |copy: &Restored| copy.was_sound && copy.header == object.header;
        let unsound = self.files.iter().filter(|(_, copy)| !copy.as_ref().is_ok_and(is_sound));
        unsound.map(|(file, _)| *file).collect()
    }
}

/// What [`Objects::examine`] found.
pub(crate) struct Examined {
    pub(crate) health: Health,
    pub(crate) object: Option<Restored>,
    pub(crate) bytes_read: u64,
    /// Whether one of its two files was sound and the other missing, as after a removal that was
    /// interrupted.
    pub(crate) was_single: bool,
}

impl Objects {
    /// Reads every byte of an object and of its spare, past every cache. If it `mends`, files that
    /// redundancy can put right are written again as they were created.
    ///
    /// A sector that the disk cannot read counts as lost. Other errors of the storage fail the call.
    pub fn inspect(&self, name: ObjectName, mends: bool) -> Result<Inspection, Error> {
        let Examined { health, object, bytes_read, .. } = self.examine(name, mends)?;
        Ok(Inspection {
            health,
            tail_length: object.as_ref().map_or(0, |object| object.header.tail_length as u32),
            part: object.map(|object| Part::new(&object.header, object.payload)),
            bytes_read,
        })
    }

    pub(crate) fn examine(&self, name: ObjectName, mends: bool) -> Result<Examined, Error> {
        let _examining = self.locks.lock(name);
        let gathered = self.gather(name)?;
        self.forget(name);
        let mut was_single = false;
        let health = match gathered.best().filter(|object| object.is_whole()) {
            Some(object) => match &gathered.unsound_files(object)[..] {
                [] => Health::Sound,
                files => {
                    was_single = files.len() == 1
                        && (gathered.files.len(), gathered.missing_files()) == (2, 1);
                    health_after(name, mends.then(|| self.write_again(object, files)))
                }
            },
            None if gathered.missing_files() == gathered.files.len() => Health::Missing,
            // It holds nothing of its own, so it gives way to a stripe that is made anew.
            None if name.kind == ObjectKind::Stripe => {
                let remove = || self.storage.remove(name).map(|()| self.stripes.want_survey());
                health_after(name, mends.then(remove))
            }
            None => Health::Damaged,
        };
        if health == Health::Mendable && !mends {
            self.note_worn(name);
        }
        let (object, bytes_read) = (gathered.best().cloned(), gathered.bytes_read);
        Ok(Examined { health, object, bytes_read, was_single })
    }

    pub(super) fn note_worn(&self, name: ObjectName) {
        let mut worn = self.worn.lock();
        if worn.len() < MAX_WORN {
            worn.insert(name);
        }
    }

    /// The objects that were found mendable since the last call.
    pub(crate) fn take_worn(&self) -> BTreeSet<ObjectName> {
        std::mem::take(&mut self.worn.lock())
    }

    /// Whether a file is shorter than its header says, or has no header that can be read.
    pub(crate) fn is_short(&self, name: ObjectName) -> bool {
        let measure = || {
            let header = Header::parse(name, &self.storage.read(name, 0, HEADER_BYTES)?)?;
            Ok::<_, Error>(self.storage.size(name)? < header.file_length() as u64)
        };
        measure().unwrap_or_else(|error| error.is_loss())
    }

    fn write_again(&self, object: &Restored, files: &[ObjectName]) -> Result<(), Error> {
        let bytes = envelope::encode(&object.header, &[&object.payload])?;
        files.iter().try_for_each(|&file| self.storage.replace(file, &[&bytes]))
    }

    pub(super) fn gather(&self, name: ObjectName) -> Result<Gathered, Error> {
        let mut gathered = self.gather_files(name)?;
        if name.kind == ObjectKind::Container && !gathered.best().is_some_and(Restored::is_whole) {
            gathered.from_stripe = self.rebuild_from_stripe(name.id)?;
        }
        Ok(gathered)
    }

    /// An object, if its own files give all of it.
    pub(crate) fn load_whole(&self, name: ObjectName) -> Result<Option<Restored>, Error> {
        Ok(self.gather_files(name)?.into_best().ok().filter(Restored::is_whole))
    }

    fn gather_files(&self, name: ObjectName) -> Result<Gathered, Error> {
        let mut gathered = Gathered { files: Vec::new(), from_stripe: None, bytes_read: 0 };
        for file in [name].into_iter().chain(spare_of(name)) {
            let copy = self.read_file(file).and_then(|bytes| {
                gathered.bytes_read += bytes.len() as u64;
                Restored::from_file(name, &bytes)
            });
            match copy {
                Err(error) if !error.is_loss() => return Err(error),
                copy => gathered.files.push((file, copy)),
            }
        }
        Ok(gathered)
    }

    /// All of a file, with zeros for the sectors that the disk cannot read.
    fn read_file(&self, file: ObjectName) -> Result<Vec<u8>, Error> {
        match self.storage.read(file, 0, MAX_FILE_BYTES) {
            Err(error) if error.is_unreadable() => {}
            read => return read,
        }
        let length = self.file_size(file)?.ok_or(Error::NotFound)?;
        let mut bytes = vec![0; length.min(MAX_FILE_BYTES as u64) as usize];
        // One at a time, so that a failing disk tries each bad sector only once more.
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

/// The health of a mendable object, once mending has been tried or not.
fn health_after(name: ObjectName, mending: Option<Result<(), Error>>) -> Health {
    match mending {
        Some(Ok(())) => Health::Mended,
        Some(Err(error)) => {
            tracing::warn!(object = %name, %error, "cannot write a mended object");
            Health::Mendable
        }
        None => Health::Mendable,
    }
}
