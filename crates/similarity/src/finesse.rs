//! The greatest window hash in each of a chunk's equal parts, grouped by rank.

use crate::Sketch;
use crate::hash::{WINDOW, roll};

/// The chunk is this many regions, and each gives one feature to every super-feature.
const REGIONS: usize = 3;
const PARTS: usize = REGIONS * Sketch::FEATURES;

/// The features of each super-feature, or `None` if all parts look alike, as in a run of one byte.
pub(crate) fn groups(chunk: &[u8]) -> Option<[[u32; REGIONS]; Sketch::FEATURES]> {
    let (head, body) = chunk.split_at_checked(WINDOW)?;
    let mut hash = head.iter().copied().fold(0, roll);
    let mut regions = [[0; Sketch::FEATURES]; REGIONS];
    let parts = body.chunks(body.len().div_ceil(PARTS).max(1));
    for (greatest, part) in regions.as_flattened_mut().iter_mut().zip(parts) {
        *greatest = part.iter().fold(0, |greatest, &byte| {
            hash = roll(hash, byte);
            hash.max(greatest)
        });
    }
    if regions.as_flattened().iter().all(|&feature| feature == regions[0][0]) {
        return None;
    }
    // Ranking keeps a feature in its group when content shifts into the next part.
    for region in &mut regions {
        region.sort_unstable();
    }
    Some(core::array::from_fn(|rank| regions.map(|region| region[rank])))
}
