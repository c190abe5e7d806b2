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
    #[cfg(all(target_arch = "x86_64", target_feature = "sse2"))]
    #[allow(unsafe_code)]
    // SAFETY: the target has SSE2, as the line above makes sure.
    return unsafe { first_difference_sse2(left, right) };
    #[cfg(not(all(target_arch = "x86_64", target_feature = "sse2")))]
    first_difference_scalar(left, right)
}

#[cfg_attr(all(target_arch = "x86_64", target_feature = "sse2", not(test)), expect(dead_code))]
fn first_difference_scalar(left: &[u8; BLOCK], right: &[u8; BLOCK]) -> Option<usize> {
    let pairs = left.as_chunks().0.iter().zip(right.as_chunks().0);
    pairs.enumerate().find_map(|(word, (left, right))| {
        let difference = u64::from_le_bytes(*left) ^ u64::from_le_bytes(*right);
        (difference != 0).then(|| word * 8 + difference.trailing_zeros() as usize / 8)
    })
}

/// Every x86-64 processor has SSE2, so there is nothing to ask it.
#[cfg(all(target_arch = "x86_64", target_feature = "sse2"))]
#[inline]
#[target_feature(enable = "sse2")]
fn first_difference_sse2(left: &[u8; BLOCK], right: &[u8; BLOCK]) -> Option<usize> {
    use core::arch::x86_64::{_mm_cmpeq_epi8, _mm_movemask_epi8, _mm_set_epi64x};

    let load = |bytes: &[u8; BLOCK], half: usize| {
        let bytes = i128::from_le_bytes(bytes.as_chunks().0[half]);
        _mm_set_epi64x((bytes >> 64) as i64, bytes as i64)
    };
    let equal =
        |half| _mm_movemask_epi8(_mm_cmpeq_epi8(load(left, half), load(right, half))) as u32;
    let equal = equal(0) | equal(1) << 16;
    (equal != u32::MAX).then(|| equal.trailing_ones() as usize)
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
        for find in [first_difference, first_difference_scalar] {
            assert_eq!(find(&left, &left), None);
            for (first, later) in (0..BLOCK).flat_map(|at| (at..BLOCK).map(move |to| (at, to))) {
                let mut right = left;
                (right[later], right[first]) = (!left[later], left[first] ^ 1 << (later % 8));
                assert_eq!(find(&left, &right), Some(first));
            }
        }
    }
}
