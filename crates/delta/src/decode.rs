//! Rebuilds a target from untrusted bytes.

use alloc::vec::Vec;
use core::ops::Range;

use crate::format::{self, HEADER_LEN, JUMP, KIND_BITS, PATCH, REPLACE};

/// Why a delta could not be applied.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum DecodeError {
    /// The bytes are cut short or are not a delta.
    #[error("the delta is malformed")]
    Malformed,
    /// The delta refers to bytes that the base does not have.
    #[error("the delta reaches outside its base")]
    OutsideBase,
    /// The delta yields more or fewer bytes than expected.
    #[error("the delta does not yield the expected length")]
    WrongLength,
}

/// Appends to `out` the `target_len` bytes that `delta` makes of `base`.
///
/// `out` grows only as bytes are produced, and never by more than `target_len`.
///
/// # Errors
///
/// If `delta` is malformed or does not fit `base` and `target_len`. `out` is then as it was.
pub fn decode(
    base: &[u8],
    delta: &[u8],
    target_len: usize,
    out: &mut Vec<u8>,
) -> Result<(), DecodeError> {
    decode_from_parts(&[base], delta, target_len, out)
}

/// Like [`decode`], for a base that is a few parts, which need not be joined first.
///
/// # Errors
///
/// Those of [`decode`].
pub fn decode_from_parts(
    base: &[&[u8]],
    delta: &[u8],
    target_len: usize,
    out: &mut Vec<u8>,
) -> Result<(), DecodeError> {
    let start = out.len();
    let base_len = base.iter().fold(0, |len: usize, part| len.saturating_add(part.len()));
    // Nearly always the whole target, yet a false `target_len` cannot exhaust memory.
    out.reserve(target_len.min(base_len.saturating_add(delta.len())));
    apply(base, base_len, delta, target_len, out).inspect_err(|_| out.truncate(start))
}

fn apply(
    base: &[&[u8]],
    base_len: usize,
    delta: &[u8],
    mut missing: usize,
    out: &mut Vec<u8>,
) -> Result<(), DecodeError> {
    let (&[low, middle, high], mut steps) =
        delta.split_first_chunk::<HEADER_LEN>().ok_or(DecodeError::Malformed)?;
    let mut cursor = u32::from_le_bytes([low, middle, high, 0]) as usize;

    while !steps.is_empty() {
        let head = number(&mut steps)?;
        let count = deduct(&mut missing, head >> KIND_BITS)?;
        let bytes = steps.split_off(..count).ok_or(DecodeError::Malformed)?;
        match head & ((1 << KIND_BITS) - 1) {
            PATCH => {
                let start = out.len();
                copy(base, advance(base_len, &mut cursor, count)?, out);
                format::add_difference(&mut out[start..], bytes);
            }
            REPLACE => {
                advance(base_len, &mut cursor, count)?;
                out.extend_from_slice(bytes);
            }
            JUMP => {
                cursor = isize::try_from(format::unzigzag(number(&mut steps)?))
                    .ok()
                    .and_then(|distance| cursor.checked_add_signed(distance))
                    .ok_or(DecodeError::OutsideBase)?;
                out.extend_from_slice(bytes);
            }
            _ => return Err(DecodeError::Malformed),
        }
        let copied = deduct(&mut missing, number(&mut steps)?)?;
        copy(base, advance(base_len, &mut cursor, copied)?, out);
    }
    if missing == 0 { Ok(()) } else { Err(DecodeError::WrongLength) }
}

fn number(steps: &mut &[u8]) -> Result<u64, DecodeError> {
    format::take_number(steps).ok_or(DecodeError::Malformed)
}

/// Counts `len` bytes against those that the target still lacks.
fn deduct(missing: &mut usize, len: u64) -> Result<usize, DecodeError> {
    let len = usize::try_from(len).map_err(|_| DecodeError::WrongLength)?;
    *missing = missing.checked_sub(len).ok_or(DecodeError::WrongLength)?;
    Ok(len)
}

/// Moves the cursor over `len` bytes of the base, and returns where they are.
fn advance(base_len: usize, cursor: &mut usize, len: usize) -> Result<Range<usize>, DecodeError> {
    let end = cursor.checked_add(len).filter(|&end| end <= base_len);
    let range = *cursor..end.ok_or(DecodeError::OutsideBase)?;
    *cursor = range.end;
    Ok(range)
}

fn copy(base: &[&[u8]], Range { mut start, mut end }: Range<usize>, out: &mut Vec<u8>) {
    for part in base {
        if start < part.len() {
            out.extend_from_slice(&part[start..end.min(part.len())]);
        }
        if end <= part.len() {
            return;
        }
        (start, end) = (start.saturating_sub(part.len()), end - part.len());
    }
}
