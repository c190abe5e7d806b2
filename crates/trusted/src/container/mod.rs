//! Containers: compressed, encrypted frames of chunks, and then an encrypted table of them.

mod codec;
mod frame;
#[cfg(any(fuzzing, clippy))]
pub(crate) mod fuzzing;
mod noise;
mod table;
mod write;

use alloc::sync::Arc;

use sealstore_counting::CopyId;
use sealstore_similarity::Sketch;

pub(crate) use self::{
    codec::{Codec, Codecs},
    frame::{Body, Frame, FrameSerial, Lane, Place, Tier},
    table::read_table,
    write::{Draft, FrameRecords, Written, count_frame, write_containers},
};
use crate::{
    ids::{ChunkId, Fingerprint, Run},
    privacy::Label,
};

/// The plaintext in a frame of [`Tier::Blocks`].
pub(crate) const BLOCKS_FRAME_BYTES: usize = 32 << 10;
/// The most deltas between a chunk and whole chunks.
pub(crate) const MAX_DELTA_DEPTH: u8 = 8;
/// The most frames that a delta may need when it is made, its own included.
pub(crate) const MAX_FRAMES_NEEDED: usize = 32;
/// The most chunks in the base of a delta.
pub(crate) const MAX_BASE_CHUNKS: u32 = 4;

/// The number under which a container's table is encrypted; its frames count up from 0.
const TABLE_PART: u32 = u32::MAX;

/// How a chunk's bytes lie in its frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Encoding {
    /// Content, as it is.
    Whole,
    /// A node of a recipe, as it is.
    Node,
    /// A delta against the chunks of `base`, joined.
    Delta { base: Run },
}

impl Encoding {
    pub(crate) fn base(self) -> Option<Run> {
        if let Self::Delta { base } = self { Some(base) } else { None }
    }
}

/// A row of a chunk table.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Row {
    pub(crate) id: ChunkId,
    pub(crate) fingerprint: Fingerprint,
    pub(crate) copy: CopyId,
    pub(crate) length: u32,
    pub(crate) encoding: Encoding,
    pub(crate) encoded_length: u32,
    pub(crate) sketch: Option<Sketch>,
}

/// A chunk, and where to find it.
#[derive(Clone)]
pub(crate) struct Record {
    pub(crate) row: Row,
    pub(crate) frame: Arc<Frame>,
    pub(crate) offset: u32,
}

impl Record {
    pub(crate) fn label(&self) -> Label {
        Label { fingerprint: self.row.fingerprint, tags: self.frame.lane.tags, copy: self.row.copy }
    }
}
