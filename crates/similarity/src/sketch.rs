//! Sketches, their stored form, and the choice of method.

use crate::hash::mix;
use crate::{finesse, odess};

/// A shorter chunk has too few windows to describe, and too little to gain from a delta.
const MIN_CHUNK_LEN: usize = 256;

const FEATURE_BYTES: usize = 5;

/// How features are drawn from a chunk. Sketches of different methods do not match each other.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Method {
    /// After "Odess: Speeding up Resemblance Detection for Redundancy Elimination by Fast
    /// Content-Defined Sampling". Finds shared content wherever it lies in the chunk.
    #[default]
    Odess,
    /// After "Finesse: Fine-Grained Feature Locality based Fast Resemblance Detection for
    /// Post-Deduplication Delta Compression", with a Gear hash. Needs shared content to stay in
    /// about the same place.
    Finesse,
}

impl Method {
    /// Sketches `chunk`. `None` if it is under 256 bytes or has no features, like a run of zeros.
    pub fn sketch(self, chunk: &[u8]) -> Option<Sketch> {
        if chunk.len() < MIN_CHUNK_LEN {
            return None;
        }
        match self {
            Self::Odess => odess::groups(chunk).map(|groups| Sketch::of(1, &groups)),
            Self::Finesse => finesse::groups(chunk).map(|groups| Sketch::of(2, &groups)),
        }
    }
}

/// A 40-bit hash of a group of features.
///
/// It covers the method and the group's number too, so all super-features can share one map.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct SuperFeature([u8; FEATURE_BYTES]);

impl SuperFeature {
    /// The hash, as stored.
    pub fn to_bytes(self) -> [u8; 5] {
        self.0
    }
}

/// The super-features of one chunk. The more of them two chunks share, the closer they are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Sketch([[u8; FEATURE_BYTES]; Sketch::FEATURES]);

impl Sketch {
    /// The number of super-features.
    pub const FEATURES: usize = 3;

    /// The size of the stored form.
    pub const BYTES: usize = Self::FEATURES * FEATURE_BYTES;

    fn of<const N: usize>(method: u64, groups: &[[u32; N]; Self::FEATURES]) -> Self {
        Self(core::array::from_fn(|group| {
            let seed = mix(method << 32 | group as u64);
            let hash = groups[group].iter().fold(seed, |hash, &one| mix(hash ^ u64::from(one)));
            let [low @ .., _, _, _] = hash.to_le_bytes();
            low
        }))
    }

    /// The super-features, each to be looked up on its own.
    pub fn features(&self) -> [SuperFeature; Self::FEATURES] {
        self.0.map(SuperFeature)
    }

    /// The stored form: the super-features in order.
    pub fn to_bytes(self) -> [u8; Self::BYTES] {
        core::array::from_fn(|index| self.0.as_flattened()[index])
    }

    /// Reads the stored form. Any bytes are a sketch.
    pub fn from_bytes(bytes: [u8; Self::BYTES]) -> Self {
        let (features, _) = bytes.as_chunks();
        Self(core::array::from_fn(|index| features[index]))
    }
}
