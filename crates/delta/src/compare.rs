//! Compares byte strings many bytes at a time.

const BLOCK: usize = 32;

/// How many leading bytes are equal.
#[inline]
pub(crate) fn common_prefix(left: &[u8], right: &[u8]) -> usize {
    let mut len = 0;
    for (left, right) in left.as_chunks().0.iter().zip(right.as_chunks().0) {
        if let Some(at) = first_difference(left, right) {
            return len + at;
        }
        len += BLOCK;
    }
    len + left[len..].iter().zip(&right[len..]).take_while(|(left, right)| left == right).count()
}

#[inline(always)]
fn first_difference(left: &[u8; BLOCK], right: &[u8; BLOCK]) -> Option<usize> {
    let equal = equal_bytes(left, right);
    (equal != u32::MAX).then(|| equal.trailing_ones() as usize)
}

/// Bit `n` is set if the bytes at `n` are equal.
#[inline(always)]
pub(crate) fn equal_bytes(left: &[u8; BLOCK], right: &[u8; BLOCK]) -> u32 {
    #[cfg(all(target_arch = "x86_64", target_feature = "sse2"))]
    #[allow(unsafe_code)]
    // SAFETY: the target has SSE2, as the line above makes sure.
    return unsafe { equal_bytes_sse2(left, right) };
    #[cfg(not(all(target_arch = "x86_64", target_feature = "sse2")))]
    equal_bytes_scalar(left, right)
}

#[cfg_attr(all(target_arch = "x86_64", target_feature = "sse2", not(test)), expect(dead_code))]
fn equal_bytes_scalar(left: &[u8; BLOCK], right: &[u8; BLOCK]) -> u32 {
    (0..BLOCK).fold(0, |bits, at| bits | u32::from(left[at] == right[at]) << at)
}

/// Every x86-64 processor has SSE2, so there is nothing to ask it.
#[cfg(all(target_arch = "x86_64", target_feature = "sse2"))]
#[inline]
#[target_feature(enable = "sse2")]
fn equal_bytes_sse2(left: &[u8; BLOCK], right: &[u8; BLOCK]) -> u32 {
    use core::arch::x86_64::{_mm_cmpeq_epi8, _mm_movemask_epi8, _mm_set_epi64x};

    let load = |bytes: &[u8; BLOCK], half: usize| {
        let bytes = i128::from_le_bytes(bytes.as_chunks().0[half]);
        _mm_set_epi64x((bytes >> 64) as i64, bytes as i64)
    };
    let equal =
        |half| _mm_movemask_epi8(_mm_cmpeq_epi8(load(left, half), load(right, half))) as u32;
    equal(0) | equal(1) << 16
}

/// How many trailing bytes are equal.
#[inline]
pub(crate) fn common_suffix(left: &[u8], right: &[u8]) -> usize {
    let mut len = 0;
    for (left, right) in
        left.as_rchunks::<8>().1.iter().rev().zip(right.as_rchunks::<8>().1.iter().rev())
    {
        let difference = u64::from_le_bytes(*left) ^ u64::from_le_bytes(*right);
        if difference != 0 {
            return len + difference.leading_zeros() as usize / 8;
        }
        len += 8;
    }
    let pairs = left.iter().rev().zip(right.iter().rev()).skip(len);
    len + pairs.take_while(|(left, right)| left == right).count()
}

/// The `N` bytes from `at`, if there are that many.
#[inline(always)]
pub(crate) fn window<const N: usize>(bytes: &[u8], at: usize) -> Option<&[u8; N]> {
    bytes.get(at..)?.first_chunk()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn vectors_and_scalar_code_find_the_same_first_difference() {
        let left: [u8; BLOCK] = core::array::from_fn(|at| at as u8 * 7);
        assert_eq!(first_difference(&left, &left), None);
        for (first, later) in (0..BLOCK).flat_map(|at| (at..BLOCK).map(move |to| (at, to))) {
            let mut right = left;
            (right[later], right[first]) = (!left[later], left[first] ^ 1 << (later % 8));
            assert_eq!(first_difference(&left, &right), Some(first));
            assert_eq!(equal_bytes(&left, &right), equal_bytes_scalar(&left, &right));
        }
    }
}
