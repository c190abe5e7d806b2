//! Brings single objects from the source to the copy, and counts them.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use sealstore_containers::{
    Error, Health, MAX_FILE_BYTES, ObjectKind, ObjectName, Restored, copies::ObjectLock,
};

use crate::{error::Result, side::Side};

pub(crate) struct Transfer<'a> {
    pub(crate) source: Side,
    pub(crate) target: &'a Side,
    /// The lock of a locked copy.
    pub(crate) lock: Option<&'a dyn ObjectLock>,
    /// Whether an object that the copy has is read back before it counts.
    pub(crate) verifies: bool,
    pub(crate) progress: &'a (dyn Fn(u64) + Sync),
    pub(crate) counts: Counts,
}

#[derive(Default)]
pub(crate) struct Counts {
    pub(crate) objects: AtomicU64,
    pub(crate) bytes: AtomicU64,
    pub(crate) mended: AtomicU64,
    pub(crate) verified: AtomicU64,
}

impl Transfer<'_> {
    /// Copies an object if need be, and returns whether the copy now holds the object whole.
    pub(crate) fn copy(&self, name: ObjectName) -> Result<bool> {
        Ok(self.holds(name)? || self.copy_anew(name)?)
    }

    /// Copies an object whatever the copy has, and returns whether the source has it whole.
    pub(crate) fn copy_anew(&self, name: ObjectName) -> Result<bool> {
        self.source.load(name)?.map_or(Ok(false), |object| self.write(&object).map(|()| true))
    }

    /// Copies what is left of a damaged container, since its table lets later backups heal it. A
    /// file that the copy already has stays.
    pub(crate) fn copy_remains(&self, name: ObjectName) -> Result<()> {
        let file = match self.source.storage().read(name, 0, MAX_FILE_BYTES) {
            Err(error) if error.is_loss() => return Ok(()),
            read => self.source.blame(read)?,
        };
        match self.target.storage().create(name, &[&file]) {
            Err(Error::AlreadyExists) => self.extend_lock(name),
            created => self.target.blame(created),
        }
    }

    /// Whether the copy has an object. One that an interrupted run has left gets this run's lock.
    pub(crate) fn holds(&self, name: ObjectName) -> Result<bool> {
        let is_held = if self.verifies { self.verify(name)? } else { self.seems_whole(name)? };
        let is_held = is_held && !self.is_planted(name)?;
        if is_held {
            self.extend_lock(name)?;
        }
        Ok(is_held)
    }

    /// Reads an object back from the copy, mends it from its own redundancy if need be, and returns
    /// whether it is whole now.
    pub(crate) fn verify(&self, name: ObjectName) -> Result<bool> {
        let health = self.target.blame(self.target.objects().examine(name, true))?.health;
        self.counts.mended.fetch_add((health == Health::Mended).into(), Relaxed);
        self.counts.verified.fetch_add((health != Health::Missing).into(), Relaxed);
        Ok(matches!(health, Health::Sound | Health::Mended))
    }

    fn seems_whole(&self, name: ObjectName) -> Result<bool> {
        let size = |side: &Side, file| side.blame(side.objects().file_size(file));
        // The spare is written last, so if it is there, both files are.
        let length = size(self.target, name.spare().unwrap_or(name))?.unwrap_or(0);
        if length == 0 || name.spare().is_some() {
            return Ok(length > 0);
        }
        // A server that keeps objects as plain files can leave a part of one when it is killed.
        Ok(size(&self.source, name)? == Some(length)
            || (self.verify(name)? && !self.differs(name)?))
    }

    /// Whether the copy has a sound container that is not the source's. Entries name containers
    /// before they are copied, so whoever may write to the copy can get there first.
    fn is_planted(&self, name: ObjectName) -> Result<bool> {
        if name.kind != ObjectKind::Container {
            return Ok(false);
        }
        let size = |side: &Side| side.blame(side.objects().file_size(name));
        let is_later =
            self.lock.map_or(Ok(false), |lock| self.target.blame(lock.is_later(name)))?;
        if is_later || (self.verifies && size(&self.source)? != size(self.target)?) {
            return self.differs(name);
        }
        Ok(false)
    }

    /// Whether the source has an object whole, and the copy has not the same.
    fn differs(&self, name: ObjectName) -> Result<bool> {
        let bytes = |side: &Side| side.blame(side.load(name)?.map(|it| it.encode()).transpose());
        let real = bytes(&self.source)?;
        Ok(real.is_some() && real != bytes(self.target)?)
    }

    fn extend_lock(&self, name: ObjectName) -> Result<()> {
        let Some(lock) = self.lock else { return Ok(()) };
        let mut files = [name].into_iter().chain(name.spare());
        self.target.blame(files.try_for_each(|file| lock.extend(file)))
    }

    /// Writes the bytes that the object was created with, and then its spare.
    pub(crate) fn write(&self, object: &Restored) -> Result<()> {
        let (target, name) = (self.target, object.name());
        let bytes = self.source.blame(object.encode())?;
        for file in [name].into_iter().chain(name.spare()) {
            target.blame(match target.storage().create(file, &[&bytes]) {
                Err(Error::AlreadyExists) => target.storage().replace(file, &[&bytes]),
                created => created,
            })?;
            self.counts.bytes.fetch_add(bytes.len() as u64, Relaxed);
            (self.progress)(bytes.len() as u64);
        }
        self.counts.objects.fetch_add(1, Relaxed);
        Ok(())
    }
}
