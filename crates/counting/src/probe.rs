//! A stand-in for the host that shows what the host would see. It exists only with the `probe`
//! feature, which no enclave has.

use alloc::vec::Vec;

use hashbrown::HashMap;

use crate::{Outside, Slot, Spent};

/// A table in memory that counts its accesses, for tests and experiments. Its randomness is the
/// same in every run.
///
/// ```
/// use std::num::NonZeroU32;
/// use sealstore_counting::{ChunkKey, Counter, Method, probe::InMemory};
///
/// let max_references = NonZeroU32::new(2).unwrap();
/// let mut counter = Counter::new(Method::Bounded { max_references }, 1000);
/// let copies = counter.count(&[ChunkKey(7); 3], &mut InMemory::default()).unwrap();
/// assert!(copies[0] == copies[1] && copies[1] != copies[2]);
/// ```
#[derive(Debug, Default)]
pub struct InMemory {
    slots: HashMap<Slot, (Option<Vec<u8>>, u64)>,
    draws: u64,
}

impl InMemory {
    /// How often each slot was read or written.
    pub fn accesses(&self) -> impl Iterator<Item = (Slot, u64)> {
        self.slots.iter().map(|(&slot, &(_, accesses))| (slot, accesses))
    }

    fn access(&mut self, slot: Slot) -> &mut Option<Vec<u8>> {
        let (value, accesses) = self.slots.entry(slot).or_default();
        *accesses += 1;
        value
    }
}

impl Outside for InMemory {
    fn read(&mut self, slots: &[Slot]) -> Result<Vec<Option<Vec<u8>>>, Spent> {
        Ok(slots.iter().map(|&slot| self.access(slot).clone()).collect())
    }

    fn write(&mut self, values: Vec<(Slot, Vec<u8>)>) -> Result<(), Spent> {
        values.into_iter().for_each(|(slot, value)| *self.access(slot) = Some(value));
        Ok(())
    }

    /// SplitMix64.
    fn random(&mut self) -> Result<u64, Spent> {
        self.draws = self.draws.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.draws ^ self.draws >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        Ok(mixed ^ mixed >> 31)
    }
}
