//! SHA-256's compression function on the SHA extensions, for several messages in step.

use core::arch::x86_64::*;
use core::array::from_fn;

use sealstore_cpu::Feature;

pub(crate) const BLOCK_BYTES: usize = 64;
pub(crate) type Block = [u8; BLOCK_BYTES];
/// The words that FIPS 180-4 calls a to h.
pub(crate) type State = [u32; 8];

/// The fractions of the square roots of the first 8 primes.
pub(crate) const INITIAL_STATE: State = [
    0x6a09_e667,
    0xbb67_ae85,
    0x3c6e_f372,
    0xa54f_f53a,
    0x510e_527f,
    0x9b05_688c,
    0x1f83_d9ab,
    0x5be0_cd19,
];

/// The fractions of the cube roots of the first 64 primes, four rounds to a row.
const ROUND_CONSTANTS: [[u32; 4]; 16] = [
    [0x428a_2f98, 0x7137_4491, 0xb5c0_fbcf, 0xe9b5_dba5],
    [0x3956_c25b, 0x59f1_11f1, 0x923f_82a4, 0xab1c_5ed5],
    [0xd807_aa98, 0x1283_5b01, 0x2431_85be, 0x550c_7dc3],
    [0x72be_5d74, 0x80de_b1fe, 0x9bdc_06a7, 0xc19b_f174],
    [0xe49b_69c1, 0xefbe_4786, 0x0fc1_9dc6, 0x240c_a1cc],
    [0x2de9_2c6f, 0x4a74_84aa, 0x5cb0_a9dc, 0x76f9_88da],
    [0x983e_5152, 0xa831_c66d, 0xb003_27c8, 0xbf59_7fc7],
    [0xc6e0_0bf3, 0xd5a7_9147, 0x06ca_6351, 0x1429_2967],
    [0x27b7_0a85, 0x2e1b_2138, 0x4d2c_6dfc, 0x5338_0d13],
    [0x650a_7354, 0x766a_0abb, 0x81c2_c92e, 0x9272_2c85],
    [0xa2bf_e8a1, 0xa81a_664b, 0xc24b_8b70, 0xc76c_51a3],
    [0xd192_e819, 0xd699_0624, 0xf40e_3585, 0x106a_a070],
    [0x19a4_c116, 0x1e37_6c08, 0x2748_774c, 0x34b0_bcb5],
    [0x391c_0cb3, 0x4ed8_aa4a, 0x5b9c_ca4f, 0x682e_6ff3],
    [0x748f_82ee, 0x78a5_636f, 0x84c8_7814, 0x8cc7_0208],
    [0x90be_fffa, 0xa450_6ceb, 0xbef9_a3f7, 0xc671_78f2],
];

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
