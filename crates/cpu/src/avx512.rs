//! Moves words into and out of AVX-512's vectors, for kernels that give each lane its own message.

use core::arch::x86_64::*;

/// How many words of 32 bits a vector has.
pub const LANES: usize = 16;

/// A vector of these words, the first in the lowest lane.
#[inline]
pub fn vector(words: [u32; LANES]) -> __m512i {
    #[allow(unsafe_code)]
    // SAFETY: both types are 64 bytes, of which any pattern is valid.
    unsafe {
        core::mem::transmute(words)
    }
}

/// The words of a vector, from the lowest lane up.
#[inline]
pub fn words(vector: __m512i) -> [u32; LANES] {
    #[allow(unsafe_code)]
    // SAFETY: both types are 64 bytes, of which any pattern is valid.
    unsafe {
        core::mem::transmute(vector)
    }
}

/// Reads a block of little-endian words for each lane. Vector `n` of the result has word `n` of
/// every block.
///
/// # Safety
///
/// The processor must have [`Feature::Avx512`](crate::Feature::Avx512).
#[inline]
#[target_feature(enable = "avx512f")]
pub fn transposed(blocks: [&[u8; 64]; LANES]) -> [__m512i; LANES] {
    let mut rows = [_mm512_setzero_si512(); LANES];
    for (row, block) in rows.iter_mut().zip(blocks) {
        #[allow(unsafe_code)]
        // SAFETY: the block has the 64 bytes that are read, and they need no alignment.
        let loaded = unsafe { _mm512_loadu_si512(block.as_ptr().cast()) };
        *row = loaded;
    }
    // Each pass rotates the eight bits that say where a word is, four for its row and four for its
    // lane, by one. So four passes exchange rows and lanes.
    interleaved(interleaved(interleaved(interleaved(rows))))
}

/// Row `n` and row `n + 8` take turns to fill rows `2n` and `2n + 1`.
#[inline]
#[target_feature(enable = "avx512f")]
fn interleaved(rows: [__m512i; LANES]) -> [__m512i; LANES] {
    let low = vector([0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23]);
    let (high, mut out) = (_mm512_add_epi32(low, vector([8; LANES])), rows);
    for n in 0..LANES / 2 {
        out[2 * n] = _mm512_permutex2var_epi32(rows[n], low, rows[n + LANES / 2]);
        out[2 * n + 1] = _mm512_permutex2var_epi32(rows[n], high, rows[n + LANES / 2]);
    }
    out
}
