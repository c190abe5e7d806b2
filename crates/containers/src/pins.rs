//! Lets a check read a folder beside its writer, by putting that writer's deletions off.
//!
//! The check pins the store's objects with a shared lock on the folder of the log, which needs no
//! right to write. The writer deletes an object only after the log has stopped naming it. So if the
//! writer finds the folder unlocked, any later check reads a log that does not need the object.

use std::{collections::BTreeSet, mem, sync::Arc};

use parking_lot::Mutex;

use crate::{
    Error, ObjectKind, ObjectName, Objects,
    access::Access,
    environment::{LockKind, OpenFile, OpenMode},
    folder::lock_soon,
};

const LOCKED_FOLDER: &str = "log";
/// Objects beyond this many are left for the next garbage collection to find.
const MAX_POSTPONED: usize = 1 << 18;

pub(crate) struct Pins {
    access: Arc<Access>,
    objects: Arc<Objects>,
    /// In a reader, this is the folder that it has locked.
    pin: Mutex<Option<Box<dyn OpenFile>>>,
    /// In the writer, this is what it has yet to delete.
    postponed: Mutex<BTreeSet<ObjectName>>,
}

impl Pins {
    pub(crate) fn new(access: Arc<Access>, objects: Arc<Objects>) -> Self {
        Self { access, objects, pin: Mutex::default(), postponed: Mutex::default() }
    }

    pub(crate) fn pin(&self) {
        if let Some(folder) = self.open_locked_folder()
            && lock_soon(&*self.access.environment, &*folder, LockKind::Shared).unwrap_or(false)
        {
            *self.pin.lock() = Some(folder);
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
        let mut postponed = self.postponed.lock();
        if postponed.is_empty() {
            tracing::warn!("a check is reading the store, so space is freed only after it ends");
        }
        let room = MAX_POSTPONED.saturating_sub(postponed.len());
        postponed.extend(later.into_iter().take(room));
        drop(postponed);
        self.objects.remove_all(&now)
    }

    /// Makes the removals that were put off, unless they still have to wait.
    pub(crate) fn remove_postponed(&self) -> Result<(), Error> {
        let mut postponed = self.postponed.lock();
        if postponed.is_empty() || self.is_pinned() {
            return Ok(());
        }
        let names = Vec::from_iter(mem::take(&mut *postponed));
        drop(postponed);
        self.objects.remove_all(&names)
    }

    pub(crate) fn close(&self) {
        self.pin.lock().take();
        if !self.postponed.lock().is_empty() {
            tracing::warn!("the check is still running, so the next `gc` frees that space");
        }
    }

    fn is_pinned(&self) -> bool {
        let folder = self.open_locked_folder();
        folder.is_some_and(|folder| matches!(folder.try_lock(LockKind::Exclusive), Ok(false)))
    }

    /// A bucket has nothing to lock, so its objects cannot be pinned.
    fn open_locked_folder(&self) -> Option<Box<dyn OpenFile>> {
        let Access { files, dir, is_bucket, .. } = &*self.access;
        (!is_bucket).then(|| files.open(&dir.join(LOCKED_FOLDER), OpenMode::Read).ok())?
    }
}
