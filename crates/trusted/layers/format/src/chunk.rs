//! What a table says of a chunk, and of the frame that holds it.

use sealstore_counting::CopyId;
use sealstore_similarity::{Sketch, SuperFeature};

use crate::{
    ids::{ChunkId, DomainId, Fingerprint, Generation, Run},
    label::TagDomain,
};

/// The length of the authentication tag that AES-GCM appends.
pub const TAG_BYTES: usize = 16;

/// The plaintext in a frame of [`Tier::Blocks`].
pub const BLOCKS_FRAME_BYTES: usize = 32 << 10;

/// The most deltas between a chunk and whole chunks.
pub const MAX_DELTA_DEPTH: u8 = 8;

/// The most frames that a delta may need when it is made, its own included.
pub const MAX_FRAMES_NEEDED: usize = 32;

/// The most chunks in the base of a delta.
pub(crate) const MAX_BASE_CHUNKS: u32 = 4;

/// How a chunk's bytes lie in its frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Encoding {
    /// Content, as it is.
    Whole,
    /// A node of a recipe, as it is.
    Node,
    /// A delta against other chunks.
    Delta {
        /// The chunks that are joined to make the base.
        base: Run,
    },
}

impl Encoding {
    /// The chunks that a delta is made against.
    pub fn base(self) -> Option<Run> {
        if let Self::Delta { base } = self { Some(base) } else { None }
    }
}

/// A row of a chunk table.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Row {
    /// The chunk's name.
    pub id: ChunkId,
    /// The hash of its content.
    pub fingerprint: Fingerprint,
    /// Which stored copy of that content it is. It is 0 unless references are counted.
    pub copy: CopyId,
    /// The length of its content.
    pub length: u32,
    /// Whether it is stored whole or as a delta.
    pub encoding: Encoding,
    /// The bytes that it takes in its frame, before compression.
    pub encoded_length: u32,
    /// What finds it as a base for similar chunks, if it may be one.
    pub sketch: Option<Sketch>,
}

impl Row {
    /// The super-features of its sketch, if it has one.
    pub fn features(&self) -> impl Iterator<Item = SuperFeature> + use<> {
        self.sketch.into_iter().flat_map(|sketch| sketch.features())
    }
}

/// Who laid a frame out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Tier {
    /// An upload.
    Fresh = 0,
    /// Upkeep, in the order of a newest snapshot.
    Newest = 1,
    /// Upkeep, for older snapshots.
    Older = 2,
    /// A volume, in frames so small that one block is quick to read. Upkeep keeps them so.
    Blocks = 3,
}

/// What all chunks of a frame have in common.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct FrameClass {
    /// Who laid the frame out.
    pub tier: Tier,
    /// Whose chunks they are.
    pub domain: DomainId,
    /// Among which chunks they are deduplicated.
    pub tags: TagDomain,
    /// The key generation under which they were first stored. Moving them under a later one does
    /// not undo an exposure.
    pub origin: Generation,
}
