//! A lock for each name, so that mending cannot bring back what is being removed.

use parking_lot::{Condvar, Mutex};

use crate::ObjectName;

#[derive(Default)]
pub(super) struct NameLocks {
    /// At most a few for each thread.
    held: Mutex<Vec<ObjectName>>,
    released: Condvar,
}

#[must_use]
pub(super) struct NameGuard<'a> {
    locks: &'a NameLocks,
    name: ObjectName,
}

impl NameLocks {
    pub(super) fn lock(&self, name: ObjectName) -> NameGuard<'_> {
        let mut held = self.held.lock();
        self.released.wait_while(&mut held, |held| held.contains(&name));
        held.push(name);
        NameGuard { locks: self, name }
    }
}

impl Drop for NameGuard<'_> {
    fn drop(&mut self) {
        self.locks.held.lock().retain(|name| *name != self.name);
        self.locks.released.notify_all();
    }
}
