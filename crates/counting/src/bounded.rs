//! Exact counts in a table of a fixed size.

use alloc::vec::Vec;
use core::num::NonZeroU32;

use bytes::{Buf, BufMut};
use hashbrown::HashMap;

use crate::{ChunkKey, CopyId, Spent};

pub(crate) struct Bounded {
    max_references: NonZeroU32,
    capacity: usize,
    counts: HashMap<ChunkKey, u32>,
}

impl Bounded {
    pub(crate) fn new(max_references: NonZeroU32, capacity: usize) -> Self {
        Self { max_references, capacity, counts: HashMap::new() }
    }

    pub(crate) fn count(&mut self, chunks: &[ChunkKey]) -> Result<Vec<CopyId>, Spent> {
        let is_new = self.counts.is_empty();
        let count = |&chunk: &ChunkKey| {
            let count = self.counts.entry(chunk).or_default();
            let copy = CopyId(*count / self.max_references);
            *count = count.checked_add(1).ok_or(Spent)?;
            if is_new || self.counts.len() <= self.capacity { Ok(copy) } else { Err(Spent) }
        };
        chunks.iter().map(count).collect()
    }

    pub(crate) fn save(self, out: &mut Vec<u8>) {
        out.reserve_exact(8 + 12 * self.counts.len());
        out.put_u64_le(self.counts.len() as u64);
        for (chunk, count) in self.counts {
            out.put_u64_le(chunk.0);
            out.put_u32_le(count);
        }
    }

    pub(crate) fn load(&mut self, saved: &mut &[u8]) -> Option<()> {
        let length = usize::try_from(saved.try_get_u64_le().ok()?).ok()?;
        self.counts.reserve(length.min(self.capacity));
        for _ in 0..length {
            self.counts
                .insert(ChunkKey(saved.try_get_u64_le().ok()?), saved.try_get_u32_le().ok()?);
        }
        Some(())
    }
}
