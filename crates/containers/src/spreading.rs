//! When the writer of a folder fans its files out.

use std::{
    io,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use parking_lot::Mutex;

use crate::{
    access::Access,
    free_space::FreeSpace,
    storage::{FanOut, LocalStorage},
};

/// Counting a store's files is worth it again after it has gained this many.
const RECOUNT_AFTER: u64 = 256;

/// A daemon moves about this many files at a time, so that its stripes and its upkeep need not wait.
const PORTION: usize = 1 << 16;

pub(crate) struct Spreading {
    access: Arc<Access>,
    free_space: Arc<FreeSpace>,
    /// It is absent unless the store is a folder, and open for writing.
    storage: Option<Arc<LocalStorage>>,
    /// See [`StoreOptions::large_above`](crate::StoreOptions::large_above).
    large_above: u64,
    /// How many files had been created at the last attempt. It stays locked throughout each.
    attempted_at: Mutex<Option<u64>>,
    /// A daemon calls every few seconds, and so will take up what an attempt leaves.
    is_tended: AtomicBool,
}

impl Spreading {
    pub(crate) fn new(
        access: Arc<Access>,
        free_space: Arc<FreeSpace>,
        storage: Option<Arc<LocalStorage>>,
        large_above: u64,
    ) -> Self {
        let (attempted_at, is_tended) = Default::default();
        Self { access, free_space, storage, large_above, attempted_at, is_tended }
    }

    /// Fans the store out if it is large, until `should_stop`. Unless it is `after_upkeep`, it does
    /// nothing if little has changed since the last attempt.
    pub(crate) fn fan_out(&self, after_upkeep: bool, should_stop: &dyn Fn() -> bool) {
        let Some(storage) = &self.storage else { return };
        let is_tended = self.is_tended.fetch_or(!after_upkeep, Relaxed) || !after_upkeep;
        let mut attempted_at = self.attempted_at.lock();
        let created = storage.created_in_few_folders();
        if !after_upkeep && attempted_at.is_some_and(|at| created < at + RECOUNT_AFTER) {
            return;
        }
        *attempted_at = Some(created);
        let is_stopping = || self.access.is_closed() || should_stop();
        let check = || match is_stopping() {
            true => Err(io::ErrorKind::Interrupted.into()),
            false => {
                self.access.check_folder().map_err(io::Error::from).and(self.free_space.check())
            }
        };
        let raise_format = || self.access.raise_format();
        let attempt =
            FanOut { storage, above: self.large_above, raise_format: &raise_format, check: &check };
        match attempt.run(if is_tended { PORTION } else { usize::MAX }) {
            Ok(false) => *attempted_at = None,
            Err(error) if !is_stopping() => tracing::warn!(
                %error,
                "cannot spread all of the store's files over more folders, so listing them stays slow"
            ),
            Ok(true) | Err(_) => {}
        }
    }

    /// Waits for an attempt that is under way, which must not outlast the store's lock.
    pub(crate) fn close(&self) {
        drop(self.attempted_at.lock());
    }
}
