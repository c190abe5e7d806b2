//! Lets a check read a folder beside its writer, by putting that writer's deletions off.
//!
//! The check holds a shared lock on the folder of the log, which needs no right to write. The
//! writer deletes an object only after the log has let go of it. So if it finds the folder
//! unlocked then, any check that comes later reads a log that no longer needs the object.

use std::{collections::BTreeSet, mem};

use parking_lot::Mutex;

use super::Store;
use crate::{
    Error, ObjectKind, ObjectName,
    environment::{LockKind, OpenFile, OpenMode},
    folder::lock_soon,
};

const LOCKED_FOLDER: &str = "log";
/// Beyond so many, objects are left for the next garbage collection to find.
const MAX_POSTPONED: usize = 1 << 18;

#[derive(Default)]
pub(super) struct Pins {
    /// In a reader, the folder that it has locked.
    held: Mutex<Option<Box<dyn OpenFile>>>,
    /// In the writer, what it has yet to delete.
    postponed: Mutex<BTreeSet<ObjectName>>,
}

impl Store {
    /// Keeps a writer on this machine from deleting containers and log entries, until this opening
    /// is closed. The writer does not wait; it deletes them later. In a bucket this does nothing.
    pub fn pin_objects(&self) {
        let folder = self
            .bucket
            .is_none()
            .then(|| self.files().open(&self.dir.join(LOCKED_FOLDER), OpenMode::Read));
        if let Some(Ok(folder)) = folder
            && lock_soon(&*self.environment, &*folder, LockKind::Shared).unwrap_or(false)
        {
            *self.pins.held.lock() = Some(folder);
        }
    }

    /// Removes objects, now or once no reader has pinned them.
    pub(crate) fn remove_objects(&self, names: &[ObjectName]) -> Result<(), Error> {
        let can_wait =
            |name: &ObjectName| matches!(name.kind, ObjectKind::Container | ObjectKind::LogEntry);
        if !names.iter().any(can_wait) || !self.is_pinned() {
            return self.objects.remove_all(names);
        }
        let (later, now): (Vec<_>, Vec<_>) = names.iter().copied().partition(can_wait);
        let mut postponed = self.pins.postponed.lock();
        if postponed.is_empty() {
            tracing::warn!("a check is reading the store, so space is freed only after it ends");
        }
        let room = MAX_POSTPONED.saturating_sub(postponed.len());
        postponed.extend(later.into_iter().take(room));
        drop(postponed);
        self.objects.remove_all(&now)
    }

    /// Makes the removals that were put off, unless they still have to wait.
    pub(super) fn remove_postponed(&self) -> Result<(), Error> {
        let mut postponed = self.pins.postponed.lock();
        if postponed.is_empty() || self.is_pinned() {
            return Ok(());
        }
        let names = Vec::from_iter(mem::take(&mut *postponed));
        drop(postponed);
        self.objects.remove_all(&names)
    }

    pub(super) fn release_pins(&self) {
        self.pins.held.lock().take();
        if !self.pins.postponed.lock().is_empty() {
            tracing::warn!("the check is still running, so the next `gc` frees that space");
        }
    }

    fn is_pinned(&self) -> bool {
        let is_locked =
            |folder: Box<dyn OpenFile>| matches!(folder.try_lock(LockKind::Exclusive), Ok(false));
        self.bucket.is_none()
            && self.files().open(&self.dir.join(LOCKED_FOLDER), OpenMode::Read).is_ok_and(is_locked)
    }
}
