//! FastCDC's scan for a cut, by the Gear rolling hash.
//!
//! The hash is shifted left and then has a number added for each byte, and the data is cut where the
//! bits of a mask are all zero. This shifts only once for a group of bytes, by shifting the numbers
//! and the masks in advance. The cuts are those of the `fastcdc` crate, which takes two bytes a step.

use std::{fmt, ops::Range};

use fastcdc::v2020 as cdc;

/// The masks reach up to bit 47, so none loses a bit when it is shifted by less than this.
const GROUP: usize = 8;

/// What the hash adds for each byte, shifted for each place in a group.
#[derive(PartialEq, Eq)]
pub(crate) struct Gear([[u64; 256]; GROUP]);

impl fmt::Debug for Gear {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Gear(..)")
    }
}

impl Gear {
    pub(crate) fn new(numbers: [u64; 256]) -> Self {
        Self(std::array::from_fn(|place| numbers.map(|number| number << (GROUP - 1 - place))))
    }

    /// FastCDC's own numbers.
    pub(crate) fn public() -> Self {
        let (numbers, _) = cdc::get_gear_with_seed(0);
        Self::new(std::array::from_fn(|byte| numbers[byte]))
    }

    /// The first chunk's length, were `data` the whole stream. The sizes must be even.
    pub(crate) fn first_len(&self, data: &[u8], min: usize, average: usize, max: usize) -> usize {
        let len = data.len().min(max);
        if len <= min {
            return len;
        }
        // `fastcdc` never cuts before a last byte that has no partner.
        let end = len & !1;
        let (middle, mut hash) = (average.min(end), 0);
        let (strict, loose) = masks(average);
        self.scan(data, min..middle, strict, &mut hash)
            .or_else(|| self.scan(data, middle..end, loose, &mut hash))
            .unwrap_or(len)
    }

    /// Whether [`Gear::first_len`] would give `len`, unless it found a cut before that.
    pub(crate) fn may_cut_at(
        &self,
        data: &[u8],
        len: usize,
        min: usize,
        average: usize,
        max: usize,
    ) -> bool {
        if !(min..data.len().min(max) & !1).contains(&len) {
            return len == max && data.len() >= max;
        }
        // Older bytes have been shifted out of the hash.
        let window = &data[min.max(len.saturating_sub(u64::BITS as usize))..=len];
        let (strict, loose) = masks(average);
        window.iter().fold(0, |hash, &byte| self.roll(hash, byte))
            & if len < average { strict } else { loose }
            == 0
    }

    fn roll(&self, hash: u64, byte: u8) -> u64 {
        (hash << 1).wrapping_add(self.0[GROUP - 1][usize::from(byte)])
    }

    /// The first of `places` whose byte clears the bits of `mask` in the hash.
    fn scan(&self, data: &[u8], places: Range<usize>, mask: u64, hash: &mut u64) -> Option<usize> {
        let masks: [u64; GROUP] = std::array::from_fn(|place| mask << (GROUP - 1 - place));
        let (groups, rest) = data[places.clone()].as_chunks::<GROUP>();
        let mut rolling = *hash;
        for (number, group) in groups.iter().enumerate() {
            rolling <<= GROUP;
            for place in 0..GROUP {
                rolling = rolling.wrapping_add(self.0[place][usize::from(group[place])]);
                if rolling & masks[place] == 0 {
                    return Some(places.start + number * GROUP + place);
                }
            }
        }
        for (place, &byte) in (places.end - rest.len()..).zip(rest) {
            rolling = self.roll(rolling, byte);
            if rolling & mask == 0 {
                return Some(place);
            }
        }
        *hash = rolling;
        None
    }
}

/// The mask for a chunk that is shorter than `average`, and that for a longer one.
fn masks(average: usize) -> (u64, u64) {
    cdc::select_masks(average, cdc::Normalization::Level1)
}

#[cfg(test)]
mod tests {
    use proptest::{collection, prelude::*};

    use super::*;

    #[test]
    fn no_mask_loses_a_bit() {
        assert!(cdc::MASKS.iter().all(|mask| mask.leading_zeros() as usize >= GROUP));
    }

    proptest! {
        #[test]
        fn the_first_place_that_may_be_a_cut_is_the_cut(
            data in collection::vec(any::<u8>(), 0..1500),
            average in 128..512_usize,
        ) {
            let (gear, min, average, max) = (Gear::public(), 64, 2 * average, 1024);
            let first = (0..2000).find(|&len| gear.may_cut_at(&data, len, min, average, max));
            prop_assert_eq!(first.unwrap_or(data.len()), gear.first_len(&data, min, average, max));
        }

        #[test]
        fn the_cuts_are_those_of_the_fastcdc_crate(
            data in collection::vec(any::<u8>(), 0..6000),
            (min, average, max) in (32..128_usize, 128..512_usize, 512..1024_usize),
            seed: u64,
        ) {
            let (min, average, max) = (2 * min, 2 * average, 2 * max);
            let (plain, shifted) = cdc::get_gear_with_seed(seed);
            let gear = Gear::new(std::array::from_fn(|byte| plain[byte]));
            let (strict, loose) = cdc::select_masks(average, cdc::Normalization::Level1);
            for rest in (0..data.len()).step_by(37).map(|start| &data[start..]) {
                let (_, expected) = cdc::cut_gear(
                    rest, min, average, max, strict, loose, strict << 1, loose << 1, &plain, &shifted,
                );
                prop_assert_eq!(gear.first_len(rest, min, average, max), expected);
            }
        }
    }
}
