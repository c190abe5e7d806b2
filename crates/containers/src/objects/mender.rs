//! Makes up for damage to an object with its parity, its spare or its stripe.
//!
//! A read **heals** an object in memory and writes nothing. **Mending** writes its file again.

use std::{collections::BTreeSet, num::NonZeroUsize, sync::Arc};

use lru::LruCache;
use parking_lot::Mutex;

use super::{
    files::{Copies, ObjectFiles},
    reader::Reader,
};
use crate::{Error, ObjectId, ObjectKind, ObjectName, Part, Span, envelope::Restored};

/// Mendable objects beyond this many are left for the scrubber to find.
const MAX_MENDABLE: usize = 4096;
const MAX_REPORTED: NonZeroUsize = NonZeroUsize::MIN.saturating_add(255);

/// Rebuilds a container from its stripe, if that is possible.
pub(super) type Rebuild<'a> = &'a dyn Fn(ObjectId) -> Result<Option<Restored>, Error>;

/// The state of an object, or of a store's caches.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Health {
    /// Every byte is as it was written.
    Sound,
    /// Something is wrong that redundancy can put right. Reads give the right bytes meanwhile.
    Mendable,
    /// It was mendable, and has been put right.
    Mended,
    /// It is beyond its redundancy, and was left as it is.
    Damaged,
    /// Nothing is left of it.
    Missing,
}

/// What reading all of an object found.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Inspection {
    /// Its state.
    pub health: Health,
    /// The whole payload, with zeros in the sectors that are lost. Nothing if the header is lost.
    pub part: Option<Part>,
    /// How many of the payload's last bytes are its tail.
    pub tail_length: u32,
    /// What the inspection read from the storage.
    pub bytes_read: u64,
}

/// What [`Objects::examine`](super::Objects::examine) found.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Examined {
    /// Its state.
    pub health: Health,
    /// What is left of it, unless its header is lost.
    pub object: Option<Restored>,
    /// How many bytes were read from the storage.
    pub bytes_read: u64,
    /// Whether one of its two files was sound and the other missing. An interrupted removal leaves
    /// an object like that, so it is no sign of a bad disk.
    pub lacked_one_file: bool,
    /// Whether it was parity beyond mending, and has been deleted.
    pub(super) was_discarded: bool,
}

impl From<Examined> for Inspection {
    fn from(Examined { health, object, bytes_read, .. }: Examined) -> Self {
        let tail_length = object.as_ref().map_or(0, |object| object.header.tail_length as u32);
        Self { health, part: object.as_ref().map(Restored::part), tail_length, bytes_read }
    }
}

pub(super) struct Mender {
    reader: Arc<Reader>,
    files: Arc<ObjectFiles>,
    /// The objects that were found mendable, and were left as they are.
    mendable: Mutex<BTreeSet<ObjectName>>,
    /// The damaged objects that this process has recently warned of.
    reported: Mutex<LruCache<ObjectName, ()>>,
}

impl Mender {
    pub(super) fn new(reader: Arc<Reader>, files: Arc<ObjectFiles>) -> Self {
        let reported = Mutex::new(LruCache::new(MAX_REPORTED));
        Self { reader, files, mendable: Mutex::default(), reported }
    }

    /// Reads part of an object, and heals the object in memory if that fails.
    pub(super) fn read(
        &self,
        name: ObjectName,
        span: Span,
        rebuild: Rebuild,
    ) -> Result<Part, Error> {
        let cause = match self.reader.read(name, span) {
            Err(cause) if cause.is_loss() => cause,
            read => return read,
        };
        self.heal(name, rebuild, &cause).and_then(|object| object.get(span)).inspect_err(|error| {
            // A damaged object is read again and again, and one warning is enough.
            if matches!(error, Error::Damaged(_)) && self.reported.lock().put(name, ()).is_none() {
                tracing::warn!(object = %name, %cause, "an object is damaged");
            }
        })
    }

    /// Reads every byte of an object. If it `mends`, it also writes what redundancy can put right.
    pub(super) fn examine(
        &self,
        name: ObjectName,
        mends: bool,
        rebuild: Rebuild,
    ) -> Result<Examined, Error> {
        let locked = self.files.lock(name);
        let copies = self.load(name, rebuild)?;
        self.reader.forget(name);
        let (mut lacked_one_file, mut was_discarded) = (false, false);
        let health = match copies.best().filter(|object| object.is_whole()) {
            Some(object) => match &copies.unsound_files(object)[..] {
                [] => Health::Sound,
                files => {
                    lacked_one_file = files.len() == 1 && copies.is_one_of_two_missing();
                    health_after(name, mends.then(|| self.files.rewrite(&locked, object, files)))
                }
            },
            None if copies.are_all_missing() => Health::Missing,
            // Parity holds no data of its own, so it is deleted and later computed again.
            None if name.kind == ObjectKind::Stripe => {
                let health =
                    health_after(name, mends.then(|| self.files.remove_locked(&locked, name)));
                was_discarded = health == Health::Mended;
                health
            }
            None => Health::Damaged,
        };
        if health == Health::Mendable && !mends {
            self.note_mendable(name);
        }
        let (object, bytes_read) = (copies.best().cloned(), copies.bytes_read);
        Ok(Examined { health, object, bytes_read, lacked_one_file, was_discarded })
    }

    pub(super) fn take_mendable(&self) -> BTreeSet<ObjectName> {
        std::mem::take(&mut self.mendable.lock())
    }

    fn heal(&self, name: ObjectName, rebuild: Rebuild, cause: &Error) -> Result<Restored, Error> {
        if let Some(object) = self.reader.healed(name) {
            return Ok(object);
        }
        let object = self.load(name, rebuild)?.into_best()?;
        if object.is_whole() {
            let advice = "a read healed an object in memory; unless a daemon serves the store, run `sealstore repair`";
            self.note_mendable(name);
            tracing::warn!(object = %name, %cause, "{advice}");
        }
        self.reader.keep_healed(&object);
        Ok(object)
    }

    /// Loads an object's own files, and turns to its stripe only if those are not enough.
    fn load(&self, name: ObjectName, rebuild: Rebuild) -> Result<Copies, Error> {
        let mut copies = self.files.load_copies(name)?;
        if name.kind == ObjectKind::Container && !copies.best().is_some_and(Restored::is_whole) {
            copies.from_stripe = rebuild(name.id)?;
        }
        Ok(copies)
    }

    fn note_mendable(&self, name: ObjectName) {
        let mut mendable = self.mendable.lock();
        if mendable.len() < MAX_MENDABLE {
            mendable.insert(name);
        }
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
