//! Frame compression.

use alloc::vec::Vec;

use bytes::Bytes;
use spin::Mutex;
use zstd_safe::{CCtx, CParameter, DCtx, ResetDirective};

use crate::{ErrorCode, Result, noise::is_noise, require};

/// For less than this, zstd's own tables are small enough.
const MIN_TUNED_BYTES: usize = 256 << 10;

/// How a frame is compressed. Tables store these numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Codec {
    /// Not at all.
    None = 0,
    /// As one LZ4 block.
    Lz4 = 1,
    /// As one or more zstd frames.
    Zstd = 2,
}

impl Codec {
    pub(crate) fn from_number(number: u8) -> Result<Self> {
        [Self::None, Self::Lz4, Self::Zstd]
            .get(usize::from(number))
            .copied()
            .ok_or(ErrorCode::NewerFormat)
    }
}

/// zstd's contexts are costly to make, so they are kept: at most one of each for each thread.
#[derive(Default)]
pub struct Codecs {
    /// Each with a buffer to compress into, which so needs no clearing and stays in the CPU's cache.
    compressors: Mutex<Vec<(CCtx<'static>, Vec<u8>)>>,
    decompressors: Mutex<Vec<DCtx<'static>>>,
}

impl Codecs {
    /// Compresses with `codec`, or with none if that saves nothing.
    pub fn compress(&self, codec: Codec, level: i32, plain: Bytes) -> Result<(Codec, Bytes)> {
        let packed = match codec {
            Codec::None => return Ok((codec, plain)),
            _ if is_noise(&plain) => return Ok((Codec::None, plain)),
            Codec::Lz4 => lz4_flex::block::compress(&plain),
            Codec::Zstd => self.zstd(level, &plain, &[plain.len()])?,
        };
        Ok(if_smaller(codec, packed, plain))
    }

    /// Compresses each piece by itself, so that equal pieces do not show in the length. That takes
    /// zstd, since LZ4's blocks cannot be joined.
    pub fn compress_apart(
        &self,
        codec: Codec,
        level: i32,
        plain: Bytes,
        lengths: &[usize],
    ) -> Result<(Codec, Bytes)> {
        if codec == Codec::None || is_noise(&plain) {
            return Ok((Codec::None, plain));
        }
        Ok(if_smaller(Codec::Zstd, self.zstd(level, &plain, lengths)?, plain))
    }

    fn zstd(&self, level: i32, mut plain: &[u8], lengths: &[usize]) -> Result<Vec<u8>> {
        let pooled = self.compressors.lock().pop();
        let new = || Some((CCtx::try_create()?, Vec::new()));
        let (mut context, mut buffer) = pooled.or_else(new).ok_or(ErrorCode::Internal)?;
        let most: usize = lengths.iter().copied().map(zstd_safe::compress_bound).sum();
        buffer.resize(most.max(buffer.len()), 0);
        let end = lengths.iter().try_fold(0, |end, &length| {
            let (piece, room) = (plain.split_off(..length)?, buffer.get_mut(end..)?);
            tune(&mut context, level, length)?;
            Some(end + context.compress2(room, piece).ok()?)
        });
        let packed =
            end.filter(|_| plain.is_empty()).and_then(|end| Some(buffer.get(..end)?.to_vec()));
        self.compressors.lock().push((context, buffer));
        packed.ok_or(ErrorCode::Internal)
    }

    /// Restores a frame, which is damaged unless it yields exactly `length` bytes. It overwrites
    /// `plain`, since a used buffer needs no clearing.
    pub fn decompress(
        &self,
        mut plain: Vec<u8>,
        codec: Codec,
        packed: Bytes,
        length: usize,
    ) -> Result<Bytes> {
        if codec == Codec::None {
            return require(packed.len() == length, ErrorCode::Damaged).map(|()| packed);
        }
        plain.resize(length, 0);
        let written = if codec == Codec::Lz4 {
            lz4_flex::block::decompress_into(&packed, &mut plain).ok()
        } else {
            let pooled = self.decompressors.lock().pop();
            let mut context = pooled.or_else(DCtx::try_create).ok_or(ErrorCode::Internal)?;
            let written = context.decompress(plain.as_mut_slice(), &packed).ok();
            self.decompressors.lock().push(context);
            written
        };
        require(written == Some(length), ErrorCode::Damaged)?;
        Ok(plain.into())
    }
}

/// Sets `context` up for `length` bytes.
///
/// At its default level, zstd's tables for a frame do not fit in a core's own cache beside it. A
/// smaller table of long matches is an eighth quicker, and costs up to 1% in size. That of short
/// matches stays, since text with a large vocabulary would lose 5% without it.
fn tune(context: &mut CCtx<'_>, level: i32, length: usize) -> Option<()> {
    context.reset(ResetDirective::SessionAndParameters).ok()?;
    context.set_parameter(CParameter::CompressionLevel(level)).ok()?;
    if level == zstd_safe::CLEVEL_DEFAULT && length >= MIN_TUNED_BYTES {
        context.set_parameter(CParameter::HashLog(length.ilog2() - 4)).ok()?;
    }
    Some(())
}

fn if_smaller(codec: Codec, mut packed: Vec<u8>, plain: Bytes) -> (Codec, Bytes) {
    if packed.len() >= plain.len() {
        return (Codec::None, plain);
    }
    packed.shrink_to_fit();
    (codec, packed.into())
}

#[cfg(test)]
mod tests {
    use sealstore_authority::Digest;

    use super::*;

    #[test]
    fn the_smaller_table_costs_little_on_text_with_many_words() {
        let random = |seed: usize| *Digest::of(&[&seed.to_le_bytes()]).as_bytes();
        let mut text = Vec::new();
        for [low, high, ..] in (0..40_000).map(random) {
            let [length, letters @ ..] =
                random(usize::from(u16::from_le_bytes([low, high])) % 5000);
            text.extend(letters.iter().take(3 + usize::from(length % 7)).map(|it| b'a' + it % 12));
            text.push(b' ');
        }
        assert!(text.len() >= MIN_TUNED_BYTES);
        let mut packed = alloc::vec![0; text.len()];
        let untuned = zstd_safe::compress(packed.as_mut_slice(), &text, 3).unwrap();
        let (_, tuned) = Codecs::default().compress(Codec::Zstd, 3, text.into()).unwrap();
        assert!(tuned.len() < untuned + untuned / 50, "{} against {untuned}", tuned.len());
    }
}
