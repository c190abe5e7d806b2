//! Tells from a sample that a frame is not worth compressing.

/// Each block is judged, so that a header between two pictures still gets compressed.
const BLOCK_BYTES: usize = SAMPLES * STRIDE;
const SAMPLES: usize = 128;
/// A prime, so that the samples do not all fall in one column of a table.
const STRIDE: usize = 31;
/// In noise, a block's samples have 31.75 equal pairs on average, give or take 5.6.
const MAX_PAIRS: usize = 72;
/// At this mean, coding each byte by its frequency would save about 2%.
const MAX_MEAN_PAIRS: usize = 35;
const MIN_BLOCKS: usize = 16;

/// Whether all byte values are about equally likely everywhere. Repeats go unseen, but the long
/// ones have been taken out as duplicates and deltas.
pub(crate) fn is_noise(frame: &[u8]) -> bool {
    let (blocks, mut total) = (frame.as_chunks::<BLOCK_BYTES>().0, 0);
    for block in blocks {
        let (mut counts, mut pairs) = ([0_u8; 256], 0);
        for &byte in block.iter().step_by(STRIDE) {
            if let Some(count) = counts.get_mut(usize::from(byte)) {
                pairs += usize::from(*count);
                *count += 1;
            }
        }
        if pairs > MAX_PAIRS {
            return false;
        }
        total += pairs;
    }
    blocks.len() >= MIN_BLOCKS && total <= blocks.len() * MAX_MEAN_PAIRS
}

#[cfg(test)]
mod tests {
    use alloc::vec::Vec;

    use sealstore_authority::Digest;

    use super::*;

    fn noise(seed: u32) -> Vec<u8> {
        let block = |at: u32| *Digest::of(&[&seed.to_le_bytes(), &at.to_le_bytes()]).as_bytes();
        (0..8192).flat_map(block).collect()
    }

    #[test]
    fn only_what_would_not_shrink_is_noise() {
        for mut frame in (0..8).map(noise) {
            assert!(is_noise(&frame));
            assert!(!is_noise(&frame.iter().map(|byte| byte % 200).collect::<Vec<_>>()));
            frame.iter_mut().skip(99_500).take(512).for_each(|byte| *byte = 0);
            assert!(!is_noise(&frame));
        }
        assert!(!is_noise(&[0; 1 << 18]) && !is_noise(&[]));
    }
}
