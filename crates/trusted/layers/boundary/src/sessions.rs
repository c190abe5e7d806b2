//! The sessions that are open.

use alloc::{collections::BTreeMap, sync::Arc};
use core::sync::atomic::{AtomicU64, Ordering};

use sealstore_format::{ErrorCode, Result, require};
use spin::Mutex;

use crate::host::Host;

/// Sessions by the numbers that the host knows them by.
pub struct Sessions<S: ?Sized> {
    open: Mutex<BTreeMap<u64, Arc<S>>>,
    most: usize,
    next: AtomicU64,
}

impl<S: ?Sized> Sessions<S> {
    /// A table with room for `most` sessions.
    pub fn new(host: &Host, most: usize) -> Result<Self> {
        // Numbers start at random, so that a session of a lost enclave is not taken for a new one.
        let next = AtomicU64::new(u64::from_le_bytes(host.random()?));
        Ok(Self { open: Mutex::default(), most, next })
    }

    /// Keeps `session` if there is room, and returns its number.
    pub fn add(&self, session: Arc<S>) -> Result<u64> {
        let (id, mut open) = (self.next.fetch_add(1, Ordering::Relaxed), self.open.lock());
        require(open.len() < self.most, ErrorCode::TooManySessions)?;
        open.insert(id, session);
        Ok(id)
    }

    /// Finds a session. An unknown one is taken to be from before a restart.
    pub fn get(&self, id: u64) -> Result<Arc<S>> {
        self.open.lock().get(&id).cloned().ok_or(ErrorCode::Restarted)
    }

    /// Takes a session out.
    pub fn remove(&self, id: u64) -> Option<Arc<S>> {
        self.open.lock().remove(&id)
    }
}
