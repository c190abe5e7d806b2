//! The settings that uploads and upkeep both reduce data by.

use sealstore_format::{Codec, Result};
use sealstore_read::{ChunkStore, Frame};
use sealstore_similarity::Method;

/// How new frames and deltas are made.
#[derive(Clone, Copy)]
pub struct Reduction {
    /// What compresses frames.
    pub codec: Codec,
    /// The level for the frames of uploads.
    pub zstd_level: i32,
    /// What finds similar chunks.
    pub sketch: Method,
    /// The plaintext at which an upload closes a frame.
    pub frame_bytes: usize,
    /// The longest chain of deltas that an upload makes.
    pub delta_depth: u8,
}

impl Reduction {
    /// Compresses a closed frame, pads it as the policy says, and returns its new length.
    pub fn pack(&self, chunks: &ChunkStore, frame: &Frame, level: i32) -> Result<usize> {
        let step = chunks.log.policy().privacy.frame_padding.map_or(1, |step| step.get() as usize);
        frame.pack(&chunks.codecs, self.codec, level, step)
    }
}
