//! BLAKE3's tree on AVX-512, with a node in each lane.

use core::arch::x86_64::*;
use core::array::from_fn;

use sealstore_cpu::Feature;
use sealstore_cpu::avx512::{LANES, transposed, vector, words};

const BLOCK_BYTES: usize = 64;
/// BLAKE3's specification calls a leaf a chunk.
const LEAF_BYTES: usize = 1024;
/// The most groups of 16 leaves. The `blake3` crate is as quick with a longer message.
const MAX_GROUPS: usize = 4;
/// Up to this length, too few lanes would be busy to gain on the `blake3` crate.
const SHORT_BYTES: usize = 2 * LEAF_BYTES;

/// The same words as SHA-256 starts from.
const IV: [u32; 8] = [
    0x6a09_e667,
    0xbb67_ae85,
    0x3c6e_f372,
    0xa54f_f53a,
    0x510e_527f,
    0x9b05_688c,
    0x1f83_d9ab,
    0x5be0_cd19,
];
/// Where each word of a round's message was in the round before.
const PERMUTATION: [usize; 16] = [2, 6, 3, 10, 7, 0, 4, 13, 1, 11, 12, 5, 9, 14, 15, 8];

// The flags that say what a block is.
const LEAF_START: usize = 1;
const LEAF_END: usize = 2;
const PARENT: usize = 4;
const ROOT: usize = 8;

/// The chaining values of 16 nodes. Vector `n` has word `n` of each.
type Nodes = [__m512i; 8];

/// The digest of `message`, if the processor has the instructions and they would save time.
pub(crate) fn hash(message: &[u8]) -> Option<[u8; 32]> {
    let lengths = SHORT_BYTES + 1..=MAX_GROUPS * LANES * LEAF_BYTES;
    #[allow(unsafe_code)]
    // SAFETY: it is only called if the processor has these instructions.
    (lengths.contains(&message.len()) && Feature::Avx512.is_present())
        .then(|| unsafe { root(message) })
}

/// Joins neighbours, a level at a time. That gives the specification's tree, in which each left
/// subtree is complete.
#[target_feature(enable = "avx512f")]
fn root(message: &[u8]) -> [u8; 32] {
    let mut groups = [initial(); MAX_GROUPS];
    for (number, bytes) in message.chunks(LANES * LEAF_BYTES).enumerate() {
        groups[number] = leaves(bytes, number * LANES);
    }
    let mut count = message.len().div_ceil(LEAF_BYTES);
    while count > 1 {
        let flags = if count == 2 { PARENT | ROOT } else { PARENT };
        for number in 0..count.div_ceil(2 * LANES) {
            let pairs = (count / 2 - number * LANES).min(LANES);
            groups[number] = parents(&groups[2 * number], &groups[2 * number + 1], pairs, flags);
        }
        count = count.div_ceil(2);
    }
    let digest = groups[0].map(|word| words(word)[0].to_le_bytes());
    from_fn(|at| digest[at / 4][at % 4])
}

/// Hashes up to 16 leaves, of which the first is leaf number `first` of its message.
#[target_feature(enable = "avx512f")]
fn leaves(bytes: &[u8], first: usize) -> Nodes {
    let (whole, rest) = bytes.as_chunks::<LEAF_BYTES>();
    let mut padded = [0; LEAF_BYTES];
    padded[..rest.len()].copy_from_slice(rest);
    let lanes: [_; LANES] = from_fn(|lane| whole.get(lane).unwrap_or(&padded));
    let counters = vector(from_fn(|lane| (first + lane) as u32));
    let lengths = from_fn(|lane| bytes.len().saturating_sub(lane * LEAF_BYTES).min(LEAF_BYTES));
    let (lengths, mut nodes) = (vector(lengths.map(|length| length as u32)), initial());
    for number in 0..bytes.len().min(LEAF_BYTES).div_ceil(BLOCK_BYTES) {
        let block = transposed(from_fn(|lane| &lanes[lane].as_chunks().0[number]));
        let left = _mm512_sub_epi32(lengths, all(number * BLOCK_BYTES));
        let start = all(if number == 0 { LEAF_START } else { 0 });
        let is_last = _mm512_cmple_epi32_mask(left, all(BLOCK_BYTES));
        let flags = _mm512_mask_or_epi32(start, is_last, start, all(LEAF_END));
        let next =
            compress(nodes, block, counters, _mm512_min_epi32(left, all(BLOCK_BYTES)), flags);
        // A leaf that has ended keeps its value.
        nodes = blend(_mm512_cmpgt_epi32_mask(left, all(0)), next, nodes);
    }
    nodes
}

/// The parents of the first `pairs` pairs among the nodes of `low` and then `high`. A last node
/// without a partner follows them unchanged.
#[target_feature(enable = "avx512f")]
fn parents(low: &Nodes, high: &Nodes, pairs: usize, flags: usize) -> Nodes {
    let children = |side: usize| -> Nodes {
        let picks = vector(from_fn(|lane| (2 * lane + side) as u32));
        from_fn(|word| _mm512_permutex2var_epi32(low[word], picks, high[word]))
    };
    let sides = [children(0), children(1)];
    let block = from_fn(|word| sides[word / 8][word % 8]);
    let joined = compress(initial(), block, all(0), all(BLOCK_BYTES), all(flags));
    blend(((1_u32 << pairs) - 1) as __mmask16, joined, sides[0])
}

#[inline]
#[target_feature(enable = "avx512f")]
fn compress(
    nodes: Nodes,
    mut block: [__m512i; 16],
    counters: __m512i,
    lengths: __m512i,
    flags: __m512i,
) -> Nodes {
    let [a, b, c, d, ..] = initial();
    let rest = [a, b, c, d, counters, all(0), lengths, flags];
    let mut state: [_; 16] = from_fn(|word| if word < 8 { nodes[word] } else { rest[word - 8] });
    // Only without a loop do the words stay in registers.
    macro_rules! rounds {
        ($($round:literal)*) => { $(
            if $round > 0 {
                block = from_fn(|word| block[PERMUTATION[word]]);
            }
            mix::<0, 4, 8, 12>(&mut state, block[0], block[1]);
            mix::<1, 5, 9, 13>(&mut state, block[2], block[3]);
            mix::<2, 6, 10, 14>(&mut state, block[4], block[5]);
            mix::<3, 7, 11, 15>(&mut state, block[6], block[7]);
            mix::<0, 5, 10, 15>(&mut state, block[8], block[9]);
            mix::<1, 6, 11, 12>(&mut state, block[10], block[11]);
            mix::<2, 7, 8, 13>(&mut state, block[12], block[13]);
            mix::<3, 4, 9, 14>(&mut state, block[14], block[15]);
        )* };
    }
    rounds!(0 1 2 3 4 5 6);
    from_fn(|word| _mm512_xor_si512(state[word], state[word + 8]))
}

/// The specification's function G.
#[inline]
#[target_feature(enable = "avx512f")]
fn mix<const A: usize, const B: usize, const C: usize, const D: usize>(
    state: &mut [__m512i; 16],
    x: __m512i,
    y: __m512i,
) {
    state[A] = _mm512_add_epi32(_mm512_add_epi32(state[A], x), state[B]);
    state[D] = _mm512_ror_epi32::<16>(_mm512_xor_si512(state[D], state[A]));
    state[C] = _mm512_add_epi32(state[C], state[D]);
    state[B] = _mm512_ror_epi32::<12>(_mm512_xor_si512(state[B], state[C]));
    state[A] = _mm512_add_epi32(_mm512_add_epi32(state[A], y), state[B]);
    state[D] = _mm512_ror_epi32::<8>(_mm512_xor_si512(state[D], state[A]));
    state[C] = _mm512_add_epi32(state[C], state[D]);
    state[B] = _mm512_ror_epi32::<7>(_mm512_xor_si512(state[B], state[C]));
}

/// The lanes of `chosen` that `mask` names, and otherwise those of `others`.
#[inline]
#[target_feature(enable = "avx512f")]
fn blend(mask: __mmask16, chosen: Nodes, others: Nodes) -> Nodes {
    from_fn(|word| _mm512_mask_blend_epi32(mask, others[word], chosen[word]))
}

#[inline]
fn initial() -> Nodes {
    IV.map(|word| vector([word; LANES]))
}

/// `value` in every lane.
#[inline]
fn all(value: usize) -> __m512i {
    vector([value as u32; LANES])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_takes_the_lengths_of_chunks_wherever_the_processor_can() {
        let takes = |length| hash(&vec![0; length]).is_some();
        assert_eq!([2049, 64 << 10].map(takes), [Feature::Avx512.is_present(); 2]);
        assert_eq!([0, 2048, (64 << 10) + 1].map(takes), [false; 3]);
    }
}
