//! The container cache: what has been read from containers, decrypted and within a byte budget.

use alloc::{sync::Arc, vec::Vec};
use core::{
    hash::Hash,
    sync::atomic::{AtomicU64, Ordering},
};

use bytes::Bytes;
use lru::LruCache;
use sealstore_proto::internal::Lookups;
use spin::Mutex;

use super::Table;
use crate::{container::FrameSerial, ids::ObjectId};

/// Roughly what the cache's own bookkeeping takes for an entry.
const ENTRY_BYTES: usize = 160;

/// What a container is taken to weigh when the cache remembers having read from it.
const CONTAINER_BYTES: usize = 4 << 20;

/// With less, the frames of one chunk would push each other out.
pub(crate) const MIN_CACHE_BYTES: usize = 8 << 20;

pub(crate) struct Cache {
    pub(super) tables: Budgeted<ObjectId, Arc<Table>>,
    pub(super) frames: Budgeted<FrameSerial, Bytes>,
    /// Decoded deltas, since neighbouring chunks share most of their bases. They go by frame and
    /// offset, which unlike an id no other table can claim.
    pub(super) chunks: Budgeted<(FrameSerial, u32), Bytes>,
    /// The containers that frames were last read from.
    pub(super) containers: Budgeted<ObjectId, ()>,
}

impl Cache {
    /// The last 32nd of `bytes` is the directory's.
    pub(crate) fn new(bytes: usize) -> Self {
        Self {
            tables: Budgeted::new(bytes / 32 * 8),
            frames: Budgeted::new(bytes / 32 * 20),
            chunks: Budgeted::new(bytes / 32 * 3),
            containers: Budgeted::new(bytes / CONTAINER_BYTES * ENTRY_BYTES),
        }
    }

    pub(crate) fn clear(&self) {
        self.tables.clear();
        self.frames.clear();
        self.chunks.clear();
    }

    /// Those of the tables, the frames and the chunks.
    pub(crate) fn lookups(&self) -> [Lookups; 3] {
        [self.tables.lookups(), self.frames.lookups(), self.chunks.lookups()]
    }

    pub(crate) fn bytes(&self) -> usize {
        self.tables.bytes() + self.frames.bytes() + self.chunks.bytes()
    }
}

/// Evicts the least recently used entries to stay within its budget.
pub(crate) struct Budgeted<K: Hash + Eq, V> {
    budget: usize,
    state: Mutex<(Entries<K, V>, usize)>,
    hits: AtomicU64,
    /// Counted as what had to be put in, since a missing entry is looked for several times.
    misses: AtomicU64,
}

/// Each value with its size.
type Entries<K, V> = LruCache<K, (V, usize)>;

impl<K: Hash + Eq, V: Clone> Budgeted<K, V> {
    pub(crate) fn new(budget: usize) -> Self {
        let (hits, misses) = Default::default();
        Self { budget, state: Mutex::new((LruCache::unbounded(), 0)), hits, misses }
    }

    fn lookups(&self) -> Lookups {
        let [hits, misses] = [&self.hits, &self.misses].map(|it| it.load(Ordering::Relaxed));
        Lookups { hits, misses }
    }

    pub(super) fn budget(&self) -> usize {
        self.budget
    }

    pub(crate) fn bytes(&self) -> usize {
        self.state.lock().1
    }

    pub(crate) fn get(&self, key: &K) -> Option<V> {
        let found = self.state.lock().0.get(key).map(|(value, _)| value.clone());
        self.hits.fetch_add(found.is_some().into(), Ordering::Relaxed);
        found
    }

    pub(crate) fn clear(&self) {
        let _freed_after_the_lock =
            core::mem::replace(&mut *self.state.lock(), (LruCache::unbounded(), 0));
    }

    /// Returns the cached value, which is an earlier one if another thread was quicker.
    pub(crate) fn insert(&self, key: K, value: V, bytes: usize) -> V {
        // Declared first, so that they are freed after the lock is released.
        let mut evicted = Vec::new();
        self.misses.fetch_add(1, Ordering::Relaxed);
        let (entries, used) = &mut *self.state.lock();
        if let Some((earlier, _)) = entries.get(&key) {
            return earlier.clone();
        }
        entries.put(key, (value.clone(), bytes + ENTRY_BYTES));
        *used += bytes + ENTRY_BYTES;
        while *used > self.budget
            && let Some((_, (value, bytes))) = entries.pop_lru()
        {
            *used -= bytes;
            evicted.push(value);
        }
        value
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_least_recently_used_goes_first() {
        let cache = Budgeted::new(3 * (1000 + ENTRY_BYTES));
        (0..3).for_each(|key| _ = cache.insert(key, key, 1000));
        assert_eq!(cache.get(&0), Some(0));
        cache.insert(3, 3, 1000);
        assert_eq!([0, 1, 2, 3].map(|key| cache.get(&key)), [Some(0), None, Some(2), Some(3)]);
        cache.insert(4, 4, 1 << 20);
        assert_eq!(cache.bytes(), 0);
    }
}
