//! Finds the end of a log that another process writes, without listing it.
//!
//! On a versioned bucket, each entry that shortening has deleted leaves a delete marker, and a
//! listing may have to pass them all. Asking for the entries after the last known one takes the same
//! time however many there are.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::Mutex;

use super::signpost::Signpost;
use crate::{Error, ObjectId, ObjectKind, ObjectName, Storage, environment::Environment, lease};

/// The log is listed again after this time. A replaced writer's late put can make an old entry look
/// like the end, and the signpost that would correct that may be missing or stale.
const LISTING_INTERVAL: Duration = Duration::from_secs(3600);

/// An entry that was the newest when it was last looked for.
#[derive(Clone, Copy)]
struct Known {
    entry: u128,
    /// When the listing was made from which the log has been followed.
    listed: Instant,
}

pub(super) struct LogEnd {
    environment: Arc<dyn Environment>,
    storage: Arc<dyn Storage>,
    known: Mutex<Option<Known>>,
    /// Those of the signpost, if that has led to the known entry.
    checkpoints: Mutex<Option<Vec<ObjectId>>>,
}

impl LogEnd {
    pub(super) fn new(environment: Arc<dyn Environment>, storage: Arc<dyn Storage>) -> Self {
        Self { environment, storage, known: Mutex::default(), checkpoints: Mutex::default() }
    }

    /// Runs `list`, which gives the newest entries, and follows the log from there if it can.
    pub(super) fn list(
        &self,
        list: impl FnOnce() -> Result<Vec<ObjectId>, Error>,
    ) -> Result<Vec<ObjectId>, Error> {
        // A writer of version 1 deletes entries before the spares of older ones, and stores no
        // signpost. So the log is followed only from a listing made after the last such writer.
        let listed = match self.known() {
            Some(known) => Some(known.listed),
            None => {
                lease::newest_is_of_this_version(&*self.storage)?.then(|| self.environment.now())
            }
        };
        let ids = list()?;
        *self.checkpoints.lock() = None;
        *self.known.lock() =
            ids.first().zip(listed).map(|(id, listed)| Known { entry: id.0, listed });
        Ok(ids)
    }

    /// The newest entry. It is absent if only a listing can tell.
    pub(super) fn find(&self) -> Result<Option<ObjectId>, Error> {
        let Some(known) = self.known() else { return Ok(None) };
        let (mut end, mut checkpoints) = (self.find_from(known.entry)?, None);
        // The signpost is read last, since it is stored before any deletion that the search has met.
        if let Some(signpost) = Signpost::read(&*self.storage)?
            && signpost.entry.0 > end.unwrap_or(known.entry)
        {
            end = self.find_from(signpost.entry.0)?;
            checkpoints = end.and(Some(signpost.checkpoints));
        }
        if end != Some(known.entry) {
            *self.checkpoints.lock() = checkpoints;
        }
        Ok(end.inspect(|&entry| *self.known.lock() = Some(Known { entry, ..known })).map(ObjectId))
    }

    fn known(&self) -> Option<Known> {
        self.known.lock().filter(|known| self.environment.since(known.listed) < LISTING_INTERVAL)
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
        // spare is still there, no entry after it has been deleted or had its name used again,
        // unless a replaced writer has put the spare back.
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
