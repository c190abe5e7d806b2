//! Exact counts in a table of a fixed size.

use alloc::vec::Vec;
use core::num::NonZeroU32;

use hashbrown::HashMap;

use crate::{
    ChunkKey, CopyId, Spent,
    saved::{Fields, put_u32, put_u64},
};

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
        put_u64(out, self.counts.len() as u64);
        for (chunk, count) in self.counts {
            put_u64(out, chunk.0);
            put_u32(out, count);
        }
    }

    pub(crate) fn load(&mut self, fields: &mut Fields<'_>) -> Option<()> {
        let length = usize::try_from(fields.u64()?).ok()?;
        self.counts.reserve(length.min(self.capacity));
        for _ in 0..length {
            self.counts.insert(ChunkKey(fields.u64()?), fields.u32()?);
        }
        Some(())
    }
}
