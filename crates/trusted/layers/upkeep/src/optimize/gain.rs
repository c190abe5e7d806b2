//! Says where rewriting would gain space or the speed of a restore. Nothing else is rewritten.

use alloc::sync::Arc;

use hashbrown::HashMap;
use sealstore_format::{Encoding, Tier};
use sealstore_read::{Frame, Record};

/// A window is laid out anew as a whole once one in this many of its bytes would gain by that.
pub(super) const WORTHWHILE_SHARE: u64 = 8;
/// A frame is in place if one in this many of its bytes, and of the bytes among them, is wanted.
const DENSITY: u64 = 4;
/// Shorter frames are slow to read where there are many.
const MIN_FRAME_BYTES: u32 = 128 << 10;
const FEW_FRAMES: usize = 4;
/// Compressing harder gains next to nothing if an upload has saved less than one byte in so many.
const RAW_SHARE: u32 = 32;

/// Whether compressing a frame harder is likely to make it smaller.
pub(super) fn may_shrink(frame: &Frame) -> bool {
    let has_shrunk = frame.place().is_some_and(|it| {
        it.stored_length.saturating_sub(it.padding) < it.length - it.length / RAW_SHARE
    });
    has_shrunk && frame.class.tier == Tier::Fresh
}

/// Whether enough of these consecutive chunks of a snapshot lie badly for moving them all to pay.
pub(super) fn is_scattered(records: &[Arc<Record>]) -> bool {
    // No frame can hold two epochs, so each is judged as if the others were not between.
    let (mut frames, mut ends) = (HashMap::new(), HashMap::<_, u64>::new());
    for record in records {
        let so_far = ends.entry(record.frame.class.tags).or_default();
        let (start, end) = (*so_far, *so_far + u64::from(record.row.length));
        *so_far = end;
        let used = frames.entry(record.frame.serial).or_insert((record, start..end, 0, 0));
        used.1.end = end;
        used.2 += end - start;
        used.3 += u64::from(record.row.encoded_length);
    }
    let are_few = frames.len() <= FEW_FRAMES;
    let misplaced = frames.into_values().filter(|(first, span, bytes, encoded_bytes)| {
        let Some(place) = first.frame.place() else { return false };
        let is_quick = are_few || place.length >= MIN_FRAME_BYTES;
        let is_whole = first.row.encoding == Encoding::Whole;
        let is_dense = *encoded_bytes * DENSITY >= place.length.into()
            && *bytes * DENSITY >= span.end - span.start;
        let end = ends.get(&first.frame.class.tags).copied().unwrap_or_default();
        match first.frame.class.tier {
            // Deltas within a snapshot are few and small, so their frames span far.
            Tier::Newest => is_whole && !is_dense && span.start > 0 && span.end < end,
            Tier::Fresh | Tier::Older => {
                !(is_whole && is_dense && is_quick) || may_shrink(&first.frame)
            }
            Tier::Blocks => false,
        }
    });
    misplaced.map(|(_, _, bytes, _)| bytes).sum::<u64>() * WORTHWHILE_SHARE > ends.values().sum()
}
