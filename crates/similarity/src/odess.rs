//! Min-hashes over a content-defined sample of a chunk's windows.

use crate::Sketch;
use crate::hash::{WINDOW, constants, mix};
use crate::sampling::{self, PLACES, SPAN};

/// Features in a super-feature. More would find only closer chunks; fewer, chance likenesses.
const GROUP: usize = 2;
const COUNT: usize = GROUP * Sketch::FEATURES;
/// So many features are computed, since that fills a vector. The last are not used.
const LANES: usize = COUNT.next_power_of_two();

/// The places that are judged before any is hashed. With fewer, more branches are mispredicted.
const ROUND: usize = 4 * PLACES;

const FACTORS: [u32; LANES] = constants(1);
const TERMS: [u32; LANES] = constants(2);
const WORD_FACTORS: [u64; WINDOW / 8] = [mix(1) | 1, mix(2) | 1, mix(3) | 1, mix(4) | 1];

/// The features of each super-feature, or `None` if no window was sampled.
pub(crate) fn groups(chunk: &[u8]) -> Option<[[u32; GROUP]; Sketch::FEATURES]> {
    let least = least_hashes(chunk);
    (least[..COUNT] != [u32::MAX; COUNT])
        .then(|| core::array::from_fn(|group| core::array::from_fn(|n| least[group * GROUP + n])))
}

fn least_hashes(chunk: &[u8]) -> [u32; LANES] {
    #[cfg(target_arch = "x86_64")]
    if sealstore_cpu::Feature::Avx2.is_present() {
        #[allow(unsafe_code)]
        // SAFETY: the processor has AVX2, as the line above makes sure.
        return unsafe { scan_with_avx2(chunk) };
    }
    scan(chunk, sampling::picked)
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2")]
fn scan_with_avx2(chunk: &[u8]) -> [u32; LANES] {
    scan(chunk, |bytes| sampling::avx2::picked(bytes))
}

/// It is always inlined, so that it is compiled for the instructions of each caller.
#[inline(always)]
fn scan(chunk: &[u8], pick: impl Fn(&[u8; SPAN]) -> u32) -> [u32; LANES] {
    let mut least = [u32::MAX; LANES];
    for start in (0..chunk.len()).step_by(ROUND) {
        let rest = &chunk[start..];
        let mut places = match rest.first_chunk() {
            Some(bytes) => picked(bytes, &pick),
            None => picked(&core::array::from_fn(|at| rest.get(at).copied().unwrap_or(0)), &pick),
        };
        while places != 0 {
            let place = places.trailing_zeros() as usize;
            if let Some(window) = rest.get(place..).and_then(<[_]>::first_chunk) {
                sample(&mut least, window);
            }
            places &= places - 1;
        }
    }
    least
}

#[inline(always)]
fn picked(bytes: &[u8; ROUND - PLACES + SPAN], pick: &impl Fn(&[u8; SPAN]) -> u32) -> u128 {
    let mut places = 0;
    for first in [0, PLACES, 2 * PLACES, 3 * PLACES] {
        if let Some(bytes) = bytes[first..].first_chunk() {
            places |= u128::from(pick(bytes)) << first;
        }
    }
    places
}

/// Each feature is the least hash under its own permutation.
#[inline(always)]
fn sample(least: &mut [u32; LANES], window: &[u8; WINDOW]) {
    let words = window.as_chunks().0.iter().map(|word| u64::from_le_bytes(*word));
    let terms = words.zip(WORD_FACTORS).map(|(word, factor)| word.wrapping_mul(factor));
    let hash = mix(terms.fold(0, |sum: u64, term| sum.rotate_left(8).wrapping_add(term))) as u32;
    for ((least, factor), term) in least.iter_mut().zip(FACTORS).zip(TERMS) {
        *least = hash.wrapping_mul(factor | 1).wrapping_add(term).min(*least);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rounds_see_what_a_scan_of_each_window_does() {
        for len in WINDOW..600 {
            let bytes: [u8; 700] = core::array::from_fn(|at| mix((len << 16 | at) as u64) as u8);
            let mut least = [u32::MAX; LANES];
            for rest in (0..=len - WINDOW).map(|place| &bytes[place..]) {
                if sampling::picked(rest.first_chunk().unwrap()) & 1 == 1 {
                    sample(&mut least, rest.first_chunk().unwrap());
                }
            }
            let found = groups(&bytes[..len]).unwrap_or([[u32::MAX; GROUP]; Sketch::FEATURES]);
            assert_eq!(found.as_flattened(), &least[..COUNT], "{len} bytes");
            assert_eq!(scan(&bytes[..len], sampling::picked), least, "{len} bytes, without AVX2");
        }
    }
}
