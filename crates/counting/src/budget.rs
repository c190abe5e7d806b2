//! Derives the most references to a copy, t, from how many further copies may be stored.
//!
//! t is a power of two, and a copy goes by the count at which it begins. So when t doubles, every
//! chunk goes on with a copy that exists. Copies that were made for an earlier t stay paid for.

use alloc::vec::Vec;
use core::num::NonZeroU32;

use bytes::{Buf, BufMut};

use crate::CopyId;

const LEVELS: u32 = u32::BITS;
/// t halves only with this much room to spare, or it would swing and pay each time.
const HEADROOM: u64 = 3;

#[derive(Default)]
pub(crate) struct Budget {
    /// t is 2 to this power.
    level: u32,
    distinct: u64,
    /// No fewer than the further copies so far.
    spent: u64,
    /// For each level, the further copies that it would have led to from the start.
    costs: [u64; LEVELS as usize],
}

impl Budget {
    /// The copy for a chunk that has had `earlier` references. It has had fewer than t of them.
    pub(crate) fn place(&mut self, earlier: u32, percent: NonZeroU32) -> CopyId {
        match earlier {
            0 => self.distinct = self.distinct.saturating_add(1),
            _ => {
                let begun = self.costs.iter_mut().take(earlier.trailing_zeros() as usize + 1);
                begun.for_each(|cost| *cost = cost.saturating_add(1));
            }
        }
        let allowed = self.distinct.saturating_mul(percent.get().into()) / 100;
        // A level's own copies count twice here, so each leaves half of the rest to the next.
        while self.level + 1 < LEVELS && self.cost(self.level) > allowed.saturating_sub(self.spent)
        {
            self.level += 1;
        }
        while let Some(lower) = self.level.checked_sub(1)
            && self.cost(lower) <= allowed.saturating_sub(self.spent) / HEADROOM
        {
            self.spent += self.cost(lower).saturating_sub(self.cost(self.level));
            self.level = lower;
        }
        let first = earlier >> self.level << self.level;
        self.spent = self.spent.saturating_add(u64::from(earlier > 0 && first == earlier));
        CopyId(first)
    }

    fn cost(&self, level: u32) -> u64 {
        self.costs.get(level as usize).copied().unwrap_or_default()
    }

    pub(crate) fn save(&self, out: &mut Vec<u8>) {
        out.put_u32_le(self.level);
        [self.distinct, self.spent].into_iter().chain(self.costs).for_each(|it| out.put_u64_le(it));
    }

    pub(crate) fn load(saved: &mut &[u8]) -> Option<Self> {
        let level = saved.try_get_u32_le().ok().filter(|&level| level < LEVELS)?;
        let (distinct, spent) = (saved.try_get_u64_le().ok()?, saved.try_get_u64_le().ok()?);
        let mut budget = Self { level, distinct, spent, ..Self::default() };
        for cost in &mut budget.costs {
            *cost = saved.try_get_u64_le().ok()?;
        }
        Some(budget)
    }
}
