//! Finds where a few bytes occur in the base.

use alloc::vec::Vec;

use crate::compare::window;

/// The bytes looked up at once. A shorter copy from afar costs more than its bytes do compressed.
pub(crate) const KEY_LEN: usize = 16;

/// Indexed keys lie end to end, so any match twice as long covers one.
pub(crate) const STRIDE: usize = KEY_LEN;

/// A hash table of positions in the base.
#[derive(Default)]
pub(crate) struct Index {
    slots: Vec<u32>,
}

impl Index {
    /// Forgets the last base, so that no delta depends on what was encoded before it.
    pub(crate) fn rebuild(&mut self, base: &[u8]) {
        self.slots.clear();
        self.slots.resize((2 * base.len() / STRIDE).next_power_of_two(), 0);
        let slots = self.slots.as_mut_slice();
        // Backwards, so that the first of equal keys stays: in a run, it starts the longest match.
        for (number, key) in base.as_chunks().0.iter().enumerate().rev() {
            slots[hash(key) & (slots.len() - 1)] = (number * STRIDE) as u32;
        }
    }

    /// A position at which `base` holds `key`.
    #[inline(always)]
    pub(crate) fn find(&self, base: &[u8], key: &[u8; KEY_LEN]) -> Option<usize> {
        let at = *self.slots.get(hash(key) & self.slots.len().wrapping_sub(1))? as usize;
        (window(base, at) == Some(key)).then_some(at)
    }
}

#[inline(always)]
fn hash(key: &[u8; KEY_LEN]) -> usize {
    let key = u128::from_le_bytes(*key);
    let folded = (key as u64)
        .wrapping_mul(0x9e37_79b9_7f4a_7c15)
        .wrapping_add(((key >> 64) as u64).wrapping_mul(0xbf58_476d_1ce4_e5b9));
    (folded >> 40) as usize
}
