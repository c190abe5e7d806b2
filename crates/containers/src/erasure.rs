//! The erasure code of both envelopes and stripes: any lost shards, up to as many as the parity
//! has, follow from the others.
//!
//! All shards have one even length. A single parity shard is the XOR of the data, so a command
//! that writes only small objects need not compute the 8 MiB of tables for Reed-Solomon.

use std::ops::Range;

use reed_solomon_simd::{ReedSolomonDecoder, ReedSolomonEncoder};

use crate::Error;

/// Shards are encoded a column at a time, of about so many bytes in all, which fit in the CPU's cache.
const ENCODED_BYTES: usize = 256 << 10;
/// The code works on blocks of 64 bytes, so the parity is the same for any multiple of that.
const WIDTH_STEP: usize = 256;
/// Decoding takes long to set up, so its columns are wider. This bounds its memory.
const DECODED_WIDTH: usize = 64 << 10;

/// Computes `count` parity shards.
pub(crate) fn encode(data: &[&[u8]], count: usize) -> Result<Vec<Vec<u8>>, Error> {
    if count <= 1 {
        return Ok((0..count).map(|_| xor(data.iter().copied())).collect());
    }
    reed_solomon(data, count).map_err(|_| Error::BadRequest("the shards cannot be given parity"))
}

fn reed_solomon(data: &[&[u8]], count: usize) -> Result<Vec<Vec<u8>>, reed_solomon_simd::Error> {
    let length = data.first().map_or(0, |shard| shard.len());
    let mut parity: Vec<_> = (0..count).map(|_| Vec::with_capacity(length)).collect();
    let mut encoder = ReedSolomonEncoder::new(data.len(), count, WIDTH_STEP)?;
    for column in columns(length, (ENCODED_BYTES / data.len()).max(1).next_multiple_of(WIDTH_STEP))
    {
        encoder.reset(data.len(), count, column.len())?;
        data.iter().try_for_each(|shard| encoder.add_original_shard(&shard[column.clone()]))?;
        for (shard, piece) in parity.iter_mut().zip(encoder.encode()?.recovery_iter()) {
            shard.extend_from_slice(piece);
        }
    }
    Ok(parity)
}

/// The data shards that are missing, each with its position, unless too few shards are left.
pub(crate) fn decode(
    data: &[Option<&[u8]>],
    parity: &[Option<&[u8]>],
) -> Option<Vec<(usize, Vec<u8>)>> {
    let missing = (0..data.len()).filter(|&position| data[position].is_none());
    let mut rebuilt: Vec<_> = missing.map(|position| (position, Vec::new())).collect();
    if rebuilt.is_empty() {
        return Some(rebuilt);
    }
    let present = || data.iter().chain(parity).flatten().copied();
    let length = present().next()?.len();
    if present().count() < data.len() || present().any(|shard| shard.len() != length) {
        return None;
    }
    if parity.len() == 1 {
        return Some(vec![(rebuilt[0].0, xor(present()))]);
    }
    for column in columns(length, DECODED_WIDTH) {
        let mut decoder = ReedSolomonDecoder::new(data.len(), parity.len(), column.len()).ok()?;
        for (position, shard) in data.iter().chain(parity).enumerate() {
            let Some(shard) = shard.map(|shard| &shard[column.clone()]) else { continue };
            match position.checked_sub(data.len()) {
                None => decoder.add_original_shard(position, shard).ok()?,
                Some(position) => decoder.add_recovery_shard(position, shard).ok()?,
            }
        }
        let decoded = decoder.decode().ok()?;
        for (position, shard) in &mut rebuilt {
            shard.extend_from_slice(decoded.restored_original(*position)?);
        }
    }
    Some(rebuilt)
}

fn columns(length: usize, width: usize) -> impl Iterator<Item = Range<usize>> {
    (0..length).step_by(width).map(move |start| start..length.min(start + width))
}

fn xor<'a>(mut shards: impl Iterator<Item = &'a [u8]>) -> Vec<u8> {
    let mut sum = shards.next().unwrap_or_default().to_vec();
    shards.for_each(|shard| xor_into(&mut sum, shard));
    sum
}

/// Adds a shard to a single parity shard, or takes it out again.
pub(crate) fn xor_into(sum: &mut [u8], shard: &[u8]) {
    sum.iter_mut().zip(shard).for_each(|(sum, byte)| *sum ^= byte);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_parity_does_not_depend_on_the_columns() {
        for (shards, count, length) in
            [(1030, 20, 4088), (100, 2, 4088), (3, 2, 300_010), (4, 3, 2)]
        {
            let byte = |at: usize| (at.wrapping_mul(at) >> 7) as u8;
            let bytes: Vec<u8> = (0..shards * length).map(byte).collect();
            let data: Vec<_> = bytes.chunks(length).collect();
            let at_once = reed_solomon_simd::encode(shards, count, &data).unwrap();
            assert!(encode(&data, count).unwrap() == at_once, "{shards} shards");
        }
    }
}
