//! The names of things inside a store.

use alloc::vec::Vec;

use bytes::Bytes;
use sealstore_authority::Digest;

use crate::{ErrorCode, Result};

macro_rules! random_id {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
        pub struct $name(pub [u8; 16]);

        impl TryFrom<&Bytes> for $name {
            type Error = ErrorCode;

            fn try_from(bytes: &Bytes) -> Result<Self> {
                bytes.as_ref().try_into().map(Self).map_err(|_| ErrorCode::Damaged)
            }
        }

        impl From<$name> for Bytes {
            fn from(id: $name) -> Self {
                Self::copy_from_slice(&id.0)
            }
        }
    };
}

random_id!(
    /// The random prefix that the ids of up to [`MAX_SEGMENT_CHUNKS`] consecutive new chunks share.
    SegmentId
);
random_id!(
    /// Names a stored object among those of its kind.
    ObjectId
);
random_id!(
    /// Names a tenant for good.
    TenantId
);
random_id!(
    /// A tenant or a sharing group: the chunks that may be delta-compressed against each other.
    DomainId
);
random_id!(
    /// An epoch or a tenant, whose chunks have tags of their own.
    RealmId
);
random_id!(
    /// Names a snapshot.
    SnapshotId
);

/// The most chunks whose ids share a [`SegmentId`].
pub const MAX_SEGMENT_CHUNKS: u32 = 4096;

impl ObjectId {
    /// The id of an object that is named by a serial number, as a log entry is.
    pub fn numbered(number: u64) -> Self {
        Self(u128::from(number).to_be_bytes())
    }

    /// The inverse of [`ObjectId::numbered`].
    pub fn number(self) -> Result<u64> {
        u128::from_be_bytes(self.0).try_into().map_err(|_| ErrorCode::Damaged)
    }
}

/// Names a chunk wherever it is stored and however it is encoded.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct ChunkId {
    /// The prefix that it shares with the chunks that were stored beside it.
    pub segment: SegmentId,
    /// Its number within that segment.
    pub ordinal: u32,
}

impl ChunkId {
    /// The following id in the same segment.
    pub fn next(self) -> Self {
        Self { ordinal: self.ordinal.saturating_add(1), ..self }
    }

    /// The preceding id in the same segment.
    pub fn previous(self) -> Option<Self> {
        Some(Self { ordinal: self.ordinal.checked_sub(1)?, ..self })
    }
}

/// Chunks with consecutive ids.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Run {
    /// The id of the first.
    pub first: ChunkId,
    /// How many there are.
    pub count: u32,
}

impl From<ChunkId> for Run {
    fn from(first: ChunkId) -> Self {
        Self { first, count: 1 }
    }
}

impl Run {
    /// The id of each, in order.
    pub fn ids(self) -> impl Iterator<Item = ChunkId> {
        (self.first.ordinal..self.end().ordinal)
            .map(move |ordinal| ChunkId { ordinal, ..self.first })
    }

    /// The id after the last.
    pub fn end(self) -> ChunkId {
        ChunkId { ordinal: self.first.ordinal.saturating_add(self.count), ..self.first }
    }
}

/// SHA-256 of a chunk. It never leaves the core except encrypted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Fingerprint(pub [u8; 32]);

impl Fingerprint {
    /// Hashes `chunk`.
    pub fn of(chunk: &[u8]) -> Self {
        Self(*Digest::of(&[chunk]).as_bytes())
    }

    /// Hashes each of `chunks`, which takes about half as long as one by one.
    pub fn of_each(chunks: &[&[u8]]) -> Vec<Self> {
        sealstore_sha256::hash_all(chunks).into_iter().map(Self).collect()
    }

    /// The fingerprint as independent uniform numbers.
    pub fn words(&self) -> impl Iterator<Item = u32> {
        self.0.as_chunks().0.iter().map(|&word| u32::from_le_bytes(word))
    }
}

/// The number of one independently random key, from 1.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Generation(pub u32);
