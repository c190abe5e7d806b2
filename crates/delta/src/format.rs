//! The pieces of the format that the encoder and the decoder share.

use alloc::vec::Vec;

/// The size of the cursor's first position. Fixed, so that trimming the base keeps the length.
pub(crate) const HEADER_LEN: usize = 3;

/// How far into a base the header can point.
pub(crate) const MAX_BASE_LEN: usize = 1 << (8 * HEADER_LEN);

pub(crate) const KIND_BITS: u32 = 2;
pub(crate) const PATCH: u64 = 0;
pub(crate) const REPLACE: u64 = 1;
pub(crate) const JUMP: u64 = 2;

/// The most bytes in a number: 63 bits, so that reading one cannot overflow.
const MAX_NUMBER_LEN: usize = 9;

pub(crate) fn put_number(out: &mut Vec<u8>, mut number: u64) {
    while number >= 0x80 {
        out.push(number as u8 | 0x80);
        number >>= 7;
    }
    out.push(number as u8);
}

/// `None` if the number is cut short or too long.
pub(crate) fn take_number(input: &mut &[u8]) -> Option<u64> {
    let mut number = 0;
    for index in 0..MAX_NUMBER_LEN {
        let byte = *input.split_off_first()?;
        number |= u64::from(byte & 0x7f) << (7 * index);
        if byte < 0x80 {
            return Some(number);
        }
    }
    None
}

pub(crate) fn zigzag(distance: i64) -> u64 {
    ((distance << 1) ^ (distance >> 63)) as u64
}

pub(crate) fn unzigzag(number: u64) -> i64 {
    (number >> 1) as i64 ^ -((number & 1) as i64)
}

/// Appends `new - old`. Borrowing makes the result the same for any two equally distant addresses.
pub(crate) fn put_difference(out: &mut Vec<u8>, new: &[u8], old: &[u8]) {
    let mut borrow = 0;
    out.extend(new.iter().zip(old).map(|(&new, &old)| {
        let difference = i32::from(new) - i32::from(old) + borrow;
        borrow = difference >> 8;
        difference as u8
    }));
}

/// Adds `difference` to `old`, undoing [`put_difference`].
pub(crate) fn add_difference(old: &mut [u8], difference: &[u8]) {
    let mut carry = 0;
    for (byte, &difference) in old.iter_mut().zip(difference) {
        let sum = u32::from(*byte) + u32::from(difference) + carry;
        (*byte, carry) = (sum as u8, sum >> 8);
    }
}
