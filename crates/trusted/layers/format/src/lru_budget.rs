//! A cache that stays within a budget of bytes.

use alloc::vec::Vec;
use core::{
    hash::Hash,
    sync::atomic::{AtomicU64, Ordering},
};

use lru::LruCache;
use sealstore_proto::internal::Lookups;
use spin::Mutex;

/// Roughly what the cache's own bookkeeping takes for an entry.
pub const LRU_ENTRY_BYTES: usize = 160;

/// Evicts the least recently used entries to stay within its budget.
pub struct LruBudget<K: Hash + Eq, V> {
    budget: usize,
    state: Mutex<(Entries<K, V>, usize)>,
    hits: AtomicU64,
    /// Counted as what had to be put in, since a missing entry is looked for several times.
    misses: AtomicU64,
}

/// Each value with its size.
type Entries<K, V> = LruCache<K, (V, usize)>;

impl<K: Hash + Eq, V: Clone> LruBudget<K, V> {
    /// An empty cache that may hold `budget` bytes.
    pub fn new(budget: usize) -> Self {
        let (hits, misses) = Default::default();
        Self { budget, state: Mutex::new((LruCache::unbounded(), 0)), hits, misses }
    }

    /// The hits and misses so far.
    pub fn lookups(&self) -> Lookups {
        let [hits, misses] = [&self.hits, &self.misses].map(|it| it.load(Ordering::Relaxed));
        Lookups { hits, misses }
    }

    /// The bytes that it may hold.
    pub fn budget(&self) -> usize {
        self.budget
    }

    /// The bytes that it holds.
    pub fn bytes(&self) -> usize {
        self.state.lock().1
    }

    /// Finds a value, and marks it as just used.
    pub fn get(&self, key: &K) -> Option<V> {
        let found = self.state.lock().0.get(key).map(|(value, _)| value.clone());
        self.hits.fetch_add(found.is_some().into(), Ordering::Relaxed);
        found
    }

    /// Drops all entries.
    pub fn clear(&self) {
        let _freed_after_the_lock =
            core::mem::replace(&mut *self.state.lock(), (LruCache::unbounded(), 0));
    }

    /// Evicts the least recently used value, if an entry of `bytes` would not fit beside it.
    pub fn evict_for(&self, bytes: usize) -> Option<V> {
        let (entries, used) = &mut *self.state.lock();
        let is_full = *used + bytes + LRU_ENTRY_BYTES > self.budget;
        let (_, (value, bytes)) = is_full.then(|| entries.pop_lru())??;
        *used -= bytes;
        Some(value)
    }

    /// Returns the cached value, which is an earlier one if another thread was quicker.
    pub fn insert(&self, key: K, value: V, bytes: usize) -> V {
        // Declared first, so that they are freed after the lock is released.
        let mut evicted = Vec::new();
        self.misses.fetch_add(1, Ordering::Relaxed);
        let (entries, used) = &mut *self.state.lock();
        if let Some((earlier, _)) = entries.get(&key) {
            return earlier.clone();
        }
        entries.put(key, (value.clone(), bytes + LRU_ENTRY_BYTES));
        *used += bytes + LRU_ENTRY_BYTES;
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
        let cache = LruBudget::new(3 * (1000 + LRU_ENTRY_BYTES));
        (0..3).for_each(|key| _ = cache.insert(key, key, 1000));
        assert_eq!(cache.get(&0), Some(0));
        cache.insert(3, 3, 1000);
        assert_eq!([0, 1, 2, 3].map(|key| cache.get(&key)), [Some(0), None, Some(2), Some(3)]);
        assert_eq!([cache.evict_for(1000), cache.evict_for(1000)], [Some(0), None]);
        cache.insert(4, 4, 1 << 20);
        assert_eq!(cache.bytes(), 0);
    }
}
