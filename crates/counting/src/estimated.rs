//! Counts in a count-min sketch. A chunk's estimate rises with each of its references, and other
//! chunks only raise it further, so a copy gets no more references than it would from true counts.

use alloc::{vec, vec::Vec};

use bytes::{Buf, BufMut};

use crate::{Bound, ChunkKey, CopyId, Spent, budget::Budget};

const ROWS: usize = 4;

pub(crate) struct Estimated {
    bound: Bound,
    budget: Budget,
    width: usize,
    counters: Vec<u32>,
    /// How many of them are not 0.
    used: usize,
}

impl Estimated {
    pub(crate) fn new(bound: Bound, width: usize) -> Self {
        let width = width.max(1);
        Self { bound, budget: Budget::default(), width, counters: vec![0; ROWS * width], used: 0 }
    }

    pub(crate) fn count(&mut self, chunks: &[ChunkKey]) -> Result<Vec<CopyId>, Spent> {
        // A crowded sketch takes new chunks for further copies, and a budget would pay by raising t.
        if matches!(self.bound, Bound::BudgetPercent(_)) && 2 * self.used > self.counters.len() {
            return Err(Spent);
        }
        chunks.iter().map(|&chunk| self.count_one(chunk)).collect()
    }

    fn count_one(&mut self, ChunkKey(key): ChunkKey) -> Result<CopyId, Spent> {
        // The key is uniform, so its two halves give each row a column.
        let (start, stride) = (key & u64::from(u32::MAX), key >> 32);
        let column = |row: usize| start + row as u64 * stride;
        let places: [usize; ROWS] =
            core::array::from_fn(|row| row * self.width + column(row) as usize % self.width);
        let earlier = places.iter().filter_map(|&place| self.counters.get(place)).min();
        let earlier = *earlier.ok_or(Spent)?;
        let count = earlier.checked_add(1).ok_or(Spent)?;
        for place in places {
            if let Some(counter) = self.counters.get_mut(place) {
                self.used += usize::from(*counter == 0);
                *counter = count.max(*counter);
            }
        }
        Ok(match self.bound {
            Bound::References(most) => CopyId(earlier / most),
            Bound::BudgetPercent(percent) => self.budget.place(earlier, percent),
        })
    }

    pub(crate) fn save(self, out: &mut Vec<u8>) {
        self.budget.save(out);
        out.reserve_exact(size_of_val(self.counters.as_slice()));
        self.counters.into_iter().for_each(|counter| out.put_u32_le(counter));
    }

    pub(crate) fn load(&mut self, saved: &mut &[u8]) -> Option<()> {
        self.budget = Budget::load(saved)?;
        for counter in &mut self.counters {
            *counter = saved.try_get_u32_le().ok()?;
        }
        self.used = self.counters.iter().filter(|&&counter| counter > 0).count();
        Some(())
    }
}
