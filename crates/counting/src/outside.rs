//! What a counter needs from its surroundings.

use alloc::vec::Vec;

use crate::Spent;

/// A place in the table outside.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Slot(pub u64);

/// A table that starts empty and whose accesses are watched, and a source of randomness.
///
/// Slots come sorted and each once, and all values of one counter have the same length.
pub trait Outside {
    /// The value that was last written to each slot. Having none is safe; an older one is not.
    fn read(&mut self, slots: &[Slot]) -> Result<Vec<Option<Vec<u8>>>, Spent>;

    /// Replaces the values of slots.
    fn write(&mut self, values: Vec<(Slot, Vec<u8>)>) -> Result<(), Spent>;

    /// A number that whoever watches cannot predict.
    fn random(&mut self) -> Result<u64, Spent>;
}
