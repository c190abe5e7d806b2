//! Finds the end of a log that another process writes, without listing it.
//!
//! On a versioned bucket, each entry that shortening has deleted leaves a delete marker, and a
//! listing may have to pass them all. Asking for the entries after the last known one takes the same
//! time however many there are.

use std::sync::Arc;

use parking_lot::Mutex;

use super::signpost::Signpost;
use crate::{Error, ObjectId, ObjectKind, ObjectName, Storage, environment::Environment};

pub(super) struct LogEnd {
    environment: Arc<dyn Environment>,
    storage: Arc<dyn Storage>,
    /// An entry that was the newest when it was last looked for.
    known: Mutex<Option<u128>>,
    /// Those of the signpost, if that has led to the known entry.
    checkpoints: Mutex<Option<Vec<ObjectId>>>,
}

impl LogEnd {
    pub(super) fn new(environment: Arc<dyn Environment>, storage: Arc<dyn Storage>) -> Self {
        Self { environment, storage, known: Mutex::default(), checkpoints: Mutex::default() }
    }

    pub(super) fn note_listed(&self, newest: ObjectId) {
        *self.known.lock() = Some(newest.0);
    }

    /// The newest entry. It is absent if only a listing can tell.
    pub(super) fn find(&self) -> Result<Option<ObjectId>, Error> {
        let Some(known) = *self.known.lock() else { return Ok(None) };
        let (mut end, mut checkpoints) = (self.find_from(known)?, None);
        if end.is_none()
            && let Some(signpost) = Signpost::read(&*self.storage)?.filter(|it| it.entry.0 > known)
        {
            end = self.find_from(signpost.entry.0)?;
            checkpoints = end.and(Some(signpost.checkpoints));
        }
        if end != Some(known) {
            *self.checkpoints.lock() = checkpoints;
        }
        Ok(end.inspect(|&end| *self.known.lock() = Some(end)).map(ObjectId))
    }

    /// The newest checkpoints, for the one time that the core asks after shortening has overtaken it.
    pub(super) fn take_checkpoints(&self) -> Option<Vec<ObjectId>> {
        self.checkpoints.lock().take()
    }

    /// The last entry of those that follow `known`, unless shortening has reached that.
    fn find_from(&self, known: u128) -> Result<Option<u128>, Error> {
        // The steps double until one leads past the end, and then halve.
        let (mut end, mut step) = (known, 1u128);
        while let Some(next) = end.checked_add(step)
            && self.has_entry(next)?
        {
            (end, step) = (next, next - known);
        }
        let mut beyond = end.saturating_add(step);
        while beyond - end > 1 {
            let middle = end + (beyond - end) / 2;
            if self.has_entry(middle)? { end = middle } else { beyond = middle }
        }
        // Shortening deletes the spares of all older entries before it deletes an entry. So if this
        // spare is still there, no entry after it has been deleted or had its name used again.
        Ok(self.has_file(ObjectKind::SpareLogEntry, known)?.then_some(end))
    }

    /// An entry counts even if only its spare is left.
    fn has_entry(&self, number: u128) -> Result<bool, Error> {
        let kinds = [ObjectKind::LogEntry, ObjectKind::SpareLogEntry];
        let has = |&kind: &ObjectKind| self.has_file(kind, number);
        Ok(self.environment.try_map(self.storage.width(), &kinds, has)?.contains(&true))
    }

    /// This reads a byte, since only then does a 404 say whether it comes from the server itself.
    fn has_file(&self, kind: ObjectKind, number: u128) -> Result<bool, Error> {
        match self.storage.read(ObjectName { kind, id: ObjectId(number) }, 0, 1) {
            Err(Error::NotFound) => Ok(false),
            read => read.map(|_| true),
        }
    }
}
