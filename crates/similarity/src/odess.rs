//! Min-hashes over a content-defined sample of a chunk's windows.

use crate::Sketch;
use crate::hash::{WINDOW, constants, roll};

/// Features in a super-feature. More would find only closer chunks; fewer, chance likenesses.
const GROUP: usize = 2;
const COUNT: usize = GROUP * Sketch::FEATURES;

/// One window in 128 hashes below this and is sampled.
const SAMPLED_BELOW: u32 = 1 << 25;

/// Bytes in one unrolled round of the scan.
const BLOCK: usize = 8;

const FACTORS: [u32; COUNT] = constants(1);
const TERMS: [u32; COUNT] = constants(2);

/// The features of each super-feature, or `None` if no window was sampled.
pub(crate) fn groups(chunk: &[u8]) -> Option<[[u32; GROUP]; Sketch::FEATURES]> {
    let half = chunk.len().checked_sub(WINDOW)? / 2;
    let mut least = [u32::MAX; COUNT];
    let mut step = |hash: &mut u32, byte: u8| {
        *hash = roll(*hash, byte);
        if *hash < SAMPLED_BELOW {
            sample(&mut least, *hash);
        }
    };

    // Each hash waits for the one before it, so two halves side by side are faster than one pass.
    let hash_at = |at: usize| chunk[at..at + WINDOW].iter().copied().fold(0, roll);
    let (mut front_hash, mut back_hash) = (hash_at(0), hash_at(half));
    let (front, back) = chunk[WINDOW..].split_at(half);
    let (front_blocks, front_tail) = front.as_chunks::<BLOCK>();
    let (back_blocks, back_tail) = back.split_at(front_blocks.len() * BLOCK);
    for (front, back) in front_blocks.iter().zip(back_blocks.as_chunks::<BLOCK>().0) {
        for index in 0..BLOCK {
            step(&mut front_hash, front[index]);
            step(&mut back_hash, back[index]);
        }
    }
    front_tail.iter().for_each(|&byte| step(&mut front_hash, byte));
    back_tail.iter().for_each(|&byte| step(&mut back_hash, byte));

    (least != [u32::MAX; COUNT])
        .then(|| core::array::from_fn(|group| core::array::from_fn(|n| least[group * GROUP + n])))
}

/// Each feature is the least sample under its own permutation.
#[cold]
#[inline(never)]
fn sample(least: &mut [u32; COUNT], hash: u32) {
    for ((least, factor), term) in least.iter_mut().zip(FACTORS).zip(TERMS) {
        *least = hash.wrapping_mul(factor | 1).wrapping_add(term).min(*least);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::hash::mix;

    #[test]
    fn the_split_scan_sees_what_a_plain_one_does() {
        for len in WINDOW..600 {
            let bytes: [u8; 600] = core::array::from_fn(|at| mix((len << 16 | at) as u64) as u8);
            let mut least = [u32::MAX; COUNT];
            for window in bytes[..len].windows(WINDOW).skip(1) {
                let hash = window.iter().copied().fold(0, roll);
                if hash < SAMPLED_BELOW {
                    sample(&mut least, hash);
                }
            }
            let found = groups(&bytes[..len]).unwrap_or([[u32::MAX; GROUP]; Sketch::FEATURES]);
            assert_eq!(found.as_flattened(), least, "{len} bytes");
        }
    }
}
