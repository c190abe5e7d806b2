//! SHA-256's compression function on AVX-512, for 16 messages in step.

use core::arch::x86_64::*;
use core::array::from_fn;

use sealstore_cpu::Feature;
use sealstore_cpu::avx512::{LANES, transposed, vector, words};

use crate::standard::{Block, ROUND_CONSTANTS, State};

// The truth tables of functions of three bits, as the ternary logic instruction takes them.
const XOR: i32 = 0x96;
const CHOICE: i32 = 0xca;
const MAJORITY: i32 = 0xe8;

/// The proof that the processor has the instructions.
#[derive(Clone, Copy)]
pub(crate) struct Kernel(());

impl Kernel {
    pub(crate) fn new() -> Option<Self> {
        Feature::Avx512.is_present().then_some(Self(()))
    }

    /// Each state after its blocks. All lanes must have equally many.
    pub(crate) fn compress(
        self,
        states: [State; LANES],
        blocks: [&[Block]; LANES],
    ) -> [State; LANES] {
        #[allow(unsafe_code)]
        // SAFETY: a `Kernel` is only made where the processor has these instructions.
        unsafe {
            compress(states, blocks)
        }
    }
}

#[target_feature(enable = "avx512f")]
fn compress(states: [State; LANES], blocks: [&[Block]; LANES]) -> [State; LANES] {
    let mut state = by_word(states);
    for number in 0..blocks.iter().map(|blocks| blocks.len()).min().unwrap_or(0) {
        let before: [__m512i; 8] = state;
        let mut schedule = transposed(nth_of_each(blocks, number));
        for word in &mut schedule {
            *word = bytes_reversed(*word);
        }
        // Only without a loop do the words stay in registers.
        macro_rules! rows {
            ($($row:literal)*) => { $(four_rounds::<$row>(&mut state, &mut schedule);)* };
        }
        rows!(0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15);
        for (word, before) in state.iter_mut().zip(before) {
            *word = _mm512_add_epi32(*word, before);
        }
    }
    by_lane(state)
}

// These three stand apart from `compress`, because a closure in there would take on its target
// features, and the compiler may then fail to inline it.

#[inline]
fn nth_of_each(blocks: [&[Block]; LANES], number: usize) -> [&Block; LANES] {
    from_fn(|lane| &blocks[lane][number])
}

fn by_word(states: [State; LANES]) -> [__m512i; 8] {
    from_fn(|word| vector(states.map(|state| state[word])))
}

fn by_lane(state: [__m512i; 8]) -> [State; LANES] {
    let state = state.map(words);
    from_fn(|lane| state.map(|word| word[lane]))
}

/// `schedule` has the 16 words that the next rounds need, each at its round's number modulo 16.
#[inline]
#[target_feature(enable = "avx512f")]
fn four_rounds<const ROW: usize>(state: &mut [__m512i; 8], schedule: &mut [__m512i; 16]) {
    let add = |a, b| _mm512_add_epi32(a, b);
    for (round, constant) in (4 * ROW..).zip(ROUND_CONSTANTS[ROW]) {
        let ([a, b, c, d, e, f, g, h], word) = (*state, |ahead| schedule[(round + ahead) % 16]);
        let input = add(h, add(word(0), _mm512_set1_epi32(constant as i32)));
        let choice = _mm512_ternarylogic_epi32::<CHOICE>(e, f, g);
        let first = add(add(input, choice), big_sigma::<6, 11, 25>(e));
        let second = add(_mm512_ternarylogic_epi32::<MAJORITY>(a, b, c), big_sigma::<2, 13, 22>(a));
        *state = [add(first, second), a, b, c, add(d, first), e, f, g];
        let sigmas = add(small_sigma::<7, 18, 3>(word(1)), small_sigma::<17, 19, 10>(word(14)));
        schedule[round % 16] = add(add(word(0), word(9)), sigmas);
    }
}

#[inline]
#[target_feature(enable = "avx512f")]
fn bytes_reversed(word: __m512i) -> __m512i {
    let (even, odd) = (_mm512_rol_epi32::<8>(word), _mm512_ror_epi32::<8>(word));
    _mm512_ternarylogic_epi32::<CHOICE>(_mm512_set1_epi32(0x00ff_00ff), even, odd)
}

/// The standard's Σ: three rotations.
#[inline]
#[target_feature(enable = "avx512f")]
fn big_sigma<const A: i32, const B: i32, const C: i32>(x: __m512i) -> __m512i {
    let (a, b, c) = (_mm512_ror_epi32::<A>(x), _mm512_ror_epi32::<B>(x), _mm512_ror_epi32::<C>(x));
    _mm512_ternarylogic_epi32::<XOR>(a, b, c)
}

/// The standard's σ: two rotations and a shift.
#[inline]
#[target_feature(enable = "avx512f")]
fn small_sigma<const A: i32, const B: i32, const C: u32>(x: __m512i) -> __m512i {
    let (a, b, c) = (_mm512_ror_epi32::<A>(x), _mm512_ror_epi32::<B>(x), _mm512_srli_epi32::<C>(x));
    _mm512_ternarylogic_epi32::<XOR>(a, b, c)
}
