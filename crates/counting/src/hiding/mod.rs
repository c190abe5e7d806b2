//! Exact counts in a cache, with the rest in a table outside.
//!
//! A batch loads all that it misses with one read, is counted, and then evicts with one write.

mod buckets;
mod cache;

use alloc::vec::Vec;
use core::num::NonZeroU32;

use bytes::{Buf, BufMut};

pub use self::buckets::bucket_of;
use self::{buckets::Buckets, cache::CountCache};
use crate::{Access, ChunkKey, CopyId, Eviction, Outside, Slot, Spent};

/// The count of one chunk.
#[derive(Clone, Copy)]
struct Tally {
    chunk: ChunkKey,
    /// Its copies go by this and the following numbers. It is random, so a chunk whose entry was
    /// lost or withheld does not come back to the copies that it had.
    first_copy: u32,
    count: u32,
    /// How often the table outside was asked for it.
    accesses: u32,
}

impl Tally {
    const BYTES: usize = 20;

    fn put(&self, out: &mut Vec<u8>) {
        out.put_u64_le(self.chunk.0);
        [self.first_copy, self.count, self.accesses].into_iter().for_each(|it| out.put_u32_le(it));
    }

    fn take(saved: &mut &[u8]) -> Option<Self> {
        Some(Self {
            chunk: ChunkKey(saved.try_get_u64_le().ok()?),
            first_copy: saved.try_get_u32_le().ok()?,
            count: saved.try_get_u32_le().ok()?,
            accesses: saved.try_get_u32_le().ok()?,
        })
    }
}

/// What the table has of a chunk, and how often the slot that it belongs in was accessed.
type Found = (Option<Tally>, u64);

pub(crate) struct Hiding {
    max_references: NonZeroU32,
    capacity: usize,
    access: Access,
    eviction: Eviction,
    cache: CountCache,
    buckets: Buckets,
    /// Until the first eviction the cache has every count, and the table is not asked.
    has_evicted: bool,
    references: u64,
}

impl Hiding {
    pub(crate) fn new(
        max_references: NonZeroU32,
        capacity: usize,
        access: Access,
        eviction: Eviction,
    ) -> Self {
        let (cache, buckets, has_evicted, references) = Default::default();
        Self { max_references, capacity, access, eviction, cache, buckets, has_evicted, references }
    }

    pub(crate) fn count(
        &mut self,
        chunks: &[ChunkKey],
        outside: &mut impl Outside,
    ) -> Result<Vec<CopyId>, Spent> {
        self.load_missing(chunks, outside)?;
        let copies: Result<_, _> = chunks.iter().map(|&chunk| self.count_cached(chunk)).collect();
        self.evict(outside).and(copies)
    }

    fn load_missing(&mut self, all: &[ChunkKey], outside: &mut impl Outside) -> Result<(), Spent> {
        let missing = sorted(all.iter().copied().filter(|&chunk| !self.cache.has(chunk)).collect());
        let found = match self.access {
            _ if missing.is_empty() || !self.has_evicted => alloc::vec![(None, 0); missing.len()],
            Access::Bucket => self.buckets.find(&missing, outside)?,
            Access::Direct | Access::KAnonymous(_) => self.find_in_slots(&missing, outside)?,
        };
        for (chunk, (known, slot_accesses)) in missing.into_iter().zip(found) {
            let mut entry = match known {
                Some(entry) => entry,
                None => {
                    Tally { chunk, first_copy: outside.random()? as u32, count: 0, accesses: 0 }
                }
            };
            entry.accesses = entry.accesses.saturating_add(1);
            let is_ranked = self.eviction == Eviction::LeastExternal;
            self.cache.insert(entry, if is_ranked { slot_accesses } else { 0 });
        }
        Ok(())
    }

    fn find_in_slots(
        &mut self,
        chunks: &[ChunkKey],
        outside: &mut impl Outside,
    ) -> Result<Vec<Found>, Spent> {
        let decoys = self.decoys(chunks.len(), outside)?.into_iter().map(|entry| entry.chunk);
        let slots = sorted(decoys.chain(chunks.iter().copied()).map(|it| Slot(it.0)).collect());
        let values = outside.read(&slots)?;
        let find = |chunk: &ChunkKey| {
            let mut value = values.get(slots.binary_search(&Slot(chunk.0)).ok()?)?.as_deref()?;
            Tally::take(&mut value).filter(|entry| entry.chunk == *chunk)
        };
        let found = chunks.iter().map(find);
        Ok(found.map(|entry| (entry, entry.map_or(0, |it| it.accesses.into()))).collect())
    }

    /// Cached entries whose slots are accessed too, so that `wanted` others do not stand out.
    fn decoys(&mut self, wanted: usize, outside: &mut impl Outside) -> Result<Vec<Tally>, Spent> {
        let Access::KAnonymous(k) = self.access else { return Ok(Vec::new()) };
        let mut decoys = Vec::new();
        for _ in 0..wanted * usize::from(k.saturating_sub(1)) {
            decoys.extend(self.cache.any(outside.random()?));
        }
        Ok(decoys)
    }

    fn count_cached(&mut self, chunk: ChunkKey) -> Result<CopyId, Spent> {
        self.references = self.references.wrapping_add(1);
        let entry = self.cache.entry(chunk).ok_or(Spent)?;
        let copy = CopyId(entry.first_copy.wrapping_add(entry.count / self.max_references));
        entry.count = entry.count.checked_add(1).ok_or(Spent)?;
        let count = entry.count;
        match self.eviction {
            Eviction::LeastRecent => self.cache.rank(chunk, self.references),
            Eviction::LeastFrequent => self.cache.rank(chunk, count.into()),
            Eviction::Random | Eviction::LeastExternal => {}
        }
        Ok(copy)
    }

    fn evict(&mut self, outside: &mut impl Outside) -> Result<(), Spent> {
        let mut evicted = Vec::new();
        while self.cache.len() > self.capacity {
            let victim = match self.eviction {
                Eviction::Random => self.cache.any(outside.random()?).map(|entry| entry.chunk),
                _ => self.cache.lowest(),
            };
            evicted.push(victim.and_then(|chunk| self.cache.remove(chunk)).ok_or(Spent)?);
        }
        if evicted.is_empty() {
            return Ok(());
        }
        self.has_evicted = true;
        if self.access == Access::Bucket {
            return self.buckets.store(evicted, outside);
        }
        // A write with no decoys would name the count that the read hid.
        evicted.append(&mut self.decoys(evicted.len(), outside)?);
        evicted.sort_unstable_by_key(|entry| entry.chunk);
        evicted.dedup_by_key(|entry| entry.chunk);
        let value = |entry: Tally| {
            let mut value = Vec::with_capacity(Tally::BYTES);
            entry.put(&mut value);
            (Slot(entry.chunk.0), value)
        };
        outside.write(evicted.into_iter().map(value).collect())
    }

    pub(crate) fn save(self, out: &mut Vec<u8>) {
        out.put_u32_le(self.has_evicted.into());
        out.put_u64_le(self.references);
        self.buckets.save(out);
        self.cache.save(out);
    }

    pub(crate) fn load(&mut self, saved: &mut &[u8]) -> Option<()> {
        (self.has_evicted, self.references) =
            (saved.try_get_u32_le().ok()? != 0, saved.try_get_u64_le().ok()?);
        (self.buckets, self.cache) = (Buckets::load(saved)?, CountCache::load(saved)?);
        Some(())
    }
}

fn sorted<T: Ord>(mut items: Vec<T>) -> Vec<T> {
    items.sort_unstable();
    items.dedup();
    items
}
