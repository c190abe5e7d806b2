//! Picks one place in 128 by the bytes there, 32 places at a time.
//!
//! Odess samples by a rolling hash, in which each step waits for the last. This test looks at each
//! place alone, so vectors can do it, and only the places that pass need a hash.

/// The places that one call judges.
pub(crate) const PLACES: usize = 32;
/// The bytes that it needs for that.
pub(crate) const SPAN: usize = PLACES + 16;

/// The 16-bit words that are weighed, each as its distance from the place and its weight.
/// The weights cancel, so a run of one byte sums to zero and is never picked.
const WORDS: [(usize, i16); 4] = [(0, 0x3c6f), (4, 0x2545), (9, -0x4e27), (15, -0x138d)];
/// A sum from 0x8000 up to this passes.
const LIMIT: i16 = i16::MIN + (1 << 9);

/// Bit `n` is set if the place `n` bytes into `bytes` is picked.
#[inline(always)]
pub(crate) fn picked(bytes: &[u8; SPAN]) -> u32 {
    #[cfg(all(target_arch = "x86_64", target_feature = "sse2"))]
    #[allow(unsafe_code)]
    // SAFETY: the target has SSE2, as the line above makes sure.
    return unsafe { sse2::picked(bytes) };
    #[cfg(not(all(target_arch = "x86_64", target_feature = "sse2")))]
    scalar(bytes)
}

#[cfg_attr(all(target_arch = "x86_64", target_feature = "sse2", not(test)), expect(dead_code))]
fn scalar(bytes: &[u8; SPAN]) -> u32 {
    let sum = |place: usize| {
        WORDS.iter().fold(0_i16, |sum, &(distance, weight)| {
            let word = i16::from_le_bytes([bytes[place + distance], bytes[place + distance + 1]]);
            sum.wrapping_add(word.wrapping_mul(weight))
        })
    };
    (0..PLACES).fold(0, |bits, place| bits | u32::from(sum(place) < LIMIT) << place)
}

/// Every x86-64 processor has SSE2, so there is nothing to ask it.
#[cfg(all(target_arch = "x86_64", target_feature = "sse2"))]
mod sse2 {
    use core::arch::x86_64::*;

    use super::{LIMIT, SPAN, WORDS};

    #[inline]
    #[target_feature(enable = "sse2")]
    pub(super) fn picked(bytes: &[u8; SPAN]) -> u32 {
        let even = every_other::<0>(bytes) | every_other::<16>(bytes) << 16;
        let odd = every_other::<1>(bytes) | every_other::<17>(bytes) << 16;
        even & 0x5555_5555 | odd & 0xaaaa_aaaa
    }

    /// Two bits for each of eight places, two bytes apart.
    #[inline]
    #[target_feature(enable = "sse2")]
    fn every_other<const FIRST: usize>(bytes: &[u8; SPAN]) -> u32 {
        let mut sums = _mm_setzero_si128();
        for &(distance, weight) in &WORDS {
            let words = bytes[FIRST + distance..].first_chunk().copied().unwrap_or_default();
            let words = i128::from_le_bytes(words);
            let words = _mm_set_epi64x((words >> 64) as i64, words as i64);
            sums = _mm_add_epi16(sums, _mm_mullo_epi16(words, _mm_set1_epi16(weight)));
        }
        _mm_movemask_epi8(_mm_cmplt_epi16(sums, _mm_set1_epi16(LIMIT))) as u32
    }
}

#[cfg(target_arch = "x86_64")]
pub(crate) mod avx2 {
    use core::arch::x86_64::*;

    use super::{LIMIT, SPAN, WORDS};

    #[inline]
    #[target_feature(enable = "avx2")]
    pub(crate) fn picked(bytes: &[u8; SPAN]) -> u32 {
        every_other::<0>(bytes) & 0x5555_5555 | every_other::<1>(bytes) & 0xaaaa_aaaa
    }

    /// Two bits for each of 16 places, two bytes apart.
    #[inline]
    #[target_feature(enable = "avx2")]
    fn every_other<const FIRST: usize>(bytes: &[u8; SPAN]) -> u32 {
        let mut sums = _mm256_setzero_si256();
        for &(distance, weight) in &WORDS {
            let words = &bytes[FIRST + distance..][..32];
            #[allow(unsafe_code)]
            // SAFETY: the slice has the 32 bytes that are read, and they need no alignment.
            let words = unsafe { _mm256_loadu_si256(words.as_ptr().cast()) };
            sums = _mm256_add_epi16(sums, _mm256_mullo_epi16(words, _mm256_set1_epi16(weight)));
        }
        _mm256_movemask_epi8(_mm256_cmpgt_epi16(_mm256_set1_epi16(LIMIT), sums)) as u32
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::hash::mix;

    #[test]
    fn vectors_pick_what_the_scalar_code_does_which_is_one_place_in_128() {
        let mut count = 0;
        for seed in 0..20_000 {
            let bytes = core::array::from_fn(|at| mix(seed << 8 | at as u64) as u8);
            assert_eq!(picked(&bytes), scalar(&bytes));
            count += picked(&bytes).count_ones();
        }
        assert!((4700..5300).contains(&count), "{count}");
    }

    #[test]
    fn no_run_is_picked() {
        assert!((0..=u8::MAX).all(|byte| picked(&[byte; SPAN]) == 0));
    }
}
