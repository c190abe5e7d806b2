//! The erasure code of both envelopes and stripes: any lost shards, up to as many as the parity
//! has, follow from the others.
//!
//! All shards have one even length. A single parity shard is the XOR of the data, so a command
//! that writes only small objects need not compute the 8 MiB of tables for Reed-Solomon.

use std::ops::Range;

use reed_solomon_simd::{ReedSolomonDecoder, ReedSolomonEncoder};

use crate::Error;

/// Longer shards are coded a column at a time, which bounds the coder's own memory.
const COLUMN_BYTES: usize = 64 << 10;

/// Computes `count` parity shards.
pub(crate) fn encode(data: &[&[u8]], count: usize) -> Result<Vec<Vec<u8>>, Error> {
    if count <= 1 {
        return Ok((0..count).map(|_| xor(data.iter().copied())).collect());
    }
    let mut parity = vec![Vec::new(); count];
    let encoded = columns(data.first().map_or(0, |shard| shard.len())).try_for_each(|column| {
        let mut encoder = ReedSolomonEncoder::new(data.len(), count, column.len())?;
        data.iter().try_for_each(|shard| encoder.add_original_shard(&shard[column.clone()]))?;
        for (shard, piece) in parity.iter_mut().zip(encoder.encode()?.recovery_iter()) {
            shard.extend_from_slice(piece);
        }
        Ok::<_, reed_solomon_simd::Error>(())
    });
    encoded.map(|()| parity).map_err(|_| Error::BadRequest("the shards cannot be given parity"))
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
    for column in columns(length) {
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

fn columns(length: usize) -> impl Iterator<Item = Range<usize>> {
    (0..length).step_by(COLUMN_BYTES).map(move |start| start..length.min(start + COLUMN_BYTES))
}

fn xor<'a>(mut shards: impl Iterator<Item = &'a [u8]>) -> Vec<u8> {
    let mut sum = shards.next().unwrap_or_default().to_vec();
    for shard in shards {
        sum.iter_mut().zip(shard).for_each(|(sum, byte)| *sum ^= byte);
    }
    sum
}
