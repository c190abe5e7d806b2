//! SHA-256's compression function on the SHA extensions, for one or two messages in step.

use core::arch::x86_64::*;
use core::array::from_fn;

use sealstore_cpu::Feature;

use crate::standard::{Block, ROUND_CONSTANTS, State};

/// The proof that the processor has the instructions.
#[derive(Clone, Copy)]
pub(crate) struct Kernel(());

impl Kernel {
    pub(crate) fn new() -> Option<Self> {
        Feature::Sha.is_present().then_some(Self(()))
    }

    /// Each state after its blocks. All lanes must have equally many.
    pub(crate) fn compress<const N: usize>(
        self,
        states: [State; N],
        blocks: [&[Block]; N],
    ) -> [State; N] {
        #[allow(unsafe_code)]
        // SAFETY: a `Kernel` is only made where the processor has these instructions.
        unsafe {
            compress(states, blocks)
        }
    }
}

/// A state as the instructions want it: in two vectors, named from their highest word down.
#[derive(Clone, Copy)]
struct Vectors {
    abef: __m128i,
    cdgh: __m128i,
}

#[target_feature(enable = "sha,ssse3,sse4.1")]
fn compress<const N: usize>(states: [State; N], blocks: [&[Block]; N]) -> [State; N] {
    let mut lanes = states.map(|[a, b, c, d, e, f, g, h]| Vectors {
        abef: vector([f, e, b, a]),
        cdgh: vector([h, g, d, c]),
    });
    for number in 0..blocks.iter().map(|blocks| blocks.len()).min().unwrap_or(0) {
        let before = lanes;
        // The last 16 words of each lane's message schedule, the oldest four first.
        let mut words = [[_mm_setzero_si128(); 4]; N];
        for (words, blocks) in words.iter_mut().zip(blocks) {
            for (words, bytes) in words.iter_mut().zip(blocks[number].as_chunks().0) {
                *words = big_endian_words(bytes);
            }
        }
        // Only without a loop do the words stay in registers.
        macro_rules! rows {
            ($($row:literal)*) => { $(four_rounds::<N, $row>(&mut lanes, &mut words);)* };
        }
        rows!(0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15);
        for (lane, before) in lanes.iter_mut().zip(before) {
            lane.abef = _mm_add_epi32(lane.abef, before.abef);
            lane.cdgh = _mm_add_epi32(lane.cdgh, before.cdgh);
        }
    }
    from_fn(|lane| {
        let ([f, e, b, a], [h, g, d, c]) = (numbers(lanes[lane].abef), numbers(lanes[lane].cdgh));
        [a, b, c, d, e, f, g, h]
    })
}

#[inline]
#[target_feature(enable = "sha,ssse3,sse4.1")]
fn four_rounds<const N: usize, const ROW: usize>(
    lanes: &mut [Vectors; N],
    words: &mut [[__m128i; 4]; N],
) {
    for (lane, words) in lanes.iter_mut().zip(words) {
        let [oldest, older, newer, newest] = *words;
        let inputs = _mm_add_epi32(oldest, vector(ROUND_CONSTANTS[ROW]));
        // Two rounds turn a, b, e and f into c, d, g and h, so the vectors take turns.
        lane.cdgh = _mm_sha256rnds2_epu32(lane.cdgh, lane.abef, inputs);
        lane.abef = _mm_sha256rnds2_epu32(lane.abef, lane.cdgh, _mm_shuffle_epi32::<0x0e>(inputs));
        let seven_back = _mm_alignr_epi8::<4>(newest, newer);
        let sum = _mm_add_epi32(_mm_sha256msg1_epu32(oldest, older), seven_back);
        *words = [older, newer, newest, _mm_sha256msg2_epu32(sum, newest)];
    }
}

#[inline]
#[target_feature(enable = "sha,ssse3,sse4.1")]
fn big_endian_words(bytes: &[u8; 16]) -> __m128i {
    let bytes = i128::from_le_bytes(*bytes);
    let reverse_each_word = vector([0x0001_0203, 0x0405_0607, 0x0809_0a0b, 0x0c0d_0e0f]);
    _mm_shuffle_epi8(_mm_set_epi64x((bytes >> 64) as i64, bytes as i64), reverse_each_word)
}

#[inline]
#[target_feature(enable = "sha,ssse3,sse4.1")]
fn vector([lowest, low, high, highest]: [u32; 4]) -> __m128i {
    _mm_set_epi32(highest as i32, high as i32, low as i32, lowest as i32)
}

#[inline]
#[target_feature(enable = "sha,ssse3,sse4.1")]
fn numbers(vector: __m128i) -> [u32; 4] {
    let (low, high) = (_mm_extract_epi64::<0>(vector), _mm_extract_epi64::<1>(vector));
    [low as u32, (low >> 32) as u32, high as u32, (high >> 32) as u32]
}
