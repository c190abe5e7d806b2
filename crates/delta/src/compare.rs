//! Compares byte strings a word at a time.

/// How many leading bytes are equal.
#[inline]
pub(crate) fn common_prefix(left: &[u8], right: &[u8]) -> usize {
    let mut len = 0;
    for (left, right) in left.as_chunks::<16>().0.iter().zip(right.as_chunks::<16>().0) {
        let difference = u128::from_le_bytes(*left) ^ u128::from_le_bytes(*right);
        if difference != 0 {
            return len + difference.trailing_zeros() as usize / 8;
        }
        len += 16;
    }
    len + left[len..].iter().zip(&right[len..]).take_while(|(left, right)| left == right).count()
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
