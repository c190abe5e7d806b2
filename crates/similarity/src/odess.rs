//! Min-hashes over a content-defined sample of a chunk's windows.

use crate::Sketch;
use crate::hash::{WINDOW, constants, roll};

/// Features in a super-feature. More would find only closer chunks; fewer, chance likenesses.
const GROUP: usize = 2;
const COUNT: usize = GROUP * Sketch::FEATURES;

/// One window in 128 hashes below this and is sampled.
const SAMPLED_BELOW: u32 = 1 << 25;

const FACTORS: [u32; COUNT] = constants(1);
const TERMS: [u32; COUNT] = constants(2);

/// The features of each super-feature, or `None` if no window was sampled.
pub(crate) fn groups(chunk: &[u8]) -> Option<[[u32; GROUP]; Sketch::FEATURES]> {
    let (head, body) = chunk.split_at_checked(WINDOW)?;
    let mut hash = head.iter().copied().fold(0, roll);
    let mut least = [u32::MAX; COUNT];
    let mut step = |&byte: &u8| {
        hash = roll(hash, byte);
        if hash < SAMPLED_BELOW {
            sample(&mut least, hash);
        }
    };
    // Blocks of a fixed size get unrolled.
    let (blocks, tail) = body.as_chunks::<8>();
    for block in blocks {
        block.iter().for_each(&mut step);
    }
    tail.iter().for_each(step);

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
