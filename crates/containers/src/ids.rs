//! The names of things.

use std::fmt;

/// What an object holds. The numbers are stored in envelopes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[non_exhaustive]
pub enum ObjectKind {
    /// The store's keys, wrapped for its owner.
    KeyHeader = 1,
    /// The store's keys, sealed to one machine.
    SealedKeys = 2,
    /// An entry of the log. Ids count up.
    LogEntry = 3,
    /// A summary of the log up to an entry.
    Checkpoint = 4,
    /// Chunks and their table. Ids are random.
    Container = 5,
    /// Parity across several containers. Ids are random.
    Stripe = 6,
    /// A second copy of the key header with the same id.
    SpareKeyHeader = 7,
    /// A second copy of the sealed keys with the same id.
    SpareSealedKeys = 8,
    /// A second copy of the log entry with the same id.
    SpareLogEntry = 9,
    /// A record of the lease to write to a bucket. Ids count up.
    Lease = 10,
    /// Part of a copy of the catalog, in a bucket.
    CatalogCopy = 11,
    /// In a copy of a store: its restore points, and which of them it shows.
    Replica = 12,
    /// An empty file whose name says where damage was met.
    Suspect = 13,
    /// A note that replication leaves, such as when a copy was last brought up to date.
    CopyNote = 14,
}

impl ObjectKind {
    /// Every kind that makes up a store. Notes of suspects and of copies do not, nor a bucket's
    /// leases and its copy of the catalog.
    pub const ALL: &[Self] = &[
        Self::KeyHeader,
        Self::SealedKeys,
        Self::LogEntry,
        Self::Checkpoint,
        Self::Container,
        Self::Stripe,
        Self::SpareKeyHeader,
        Self::SpareSealedKeys,
        Self::SpareLogEntry,
        Self::Replica,
    ];

    /// The kind that holds the second copies of this one, if it has any.
    pub fn spare(self) -> Option<Self> {
        match self {
            Self::KeyHeader => Some(Self::SpareKeyHeader),
            Self::SealedKeys => Some(Self::SpareSealedKeys),
            Self::LogEntry => Some(Self::SpareLogEntry),
            _ => None,
        }
    }

    /// The kind that a spare is a copy of. Any other kind is its own.
    pub fn original(self) -> Self {
        Self::ALL.iter().copied().find(|kind| kind.spare() == Some(self)).unwrap_or(self)
    }

    /// The kind that the trusted core means by a number. It cannot name spares.
    pub(crate) fn from_number(number: i32) -> Option<Self> {
        let mut kinds = Self::ALL.iter().copied().chain([Self::CopyNote]);
        kinds.find(|kind| *kind as i32 == number && kind.original() == *kind)
    }
}

/// Tells an object from the others of its kind.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct ObjectId(pub u128);

/// The full name of an object.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct ObjectName {
    /// What it holds.
    pub kind: ObjectKind,
    /// Which one it is.
    pub id: ObjectId,
}

impl ObjectName {
    /// The name of a container.
    pub fn container(id: ObjectId) -> Self {
        Self { kind: ObjectKind::Container, id }
    }

    /// The name of an object of a kind whose ids count up, such as a log entry.
    pub fn numbered(kind: ObjectKind, number: u64) -> Self {
        Self { kind, id: ObjectId(number.into()) }
    }

    /// The name of its second file, if its kind has one.
    pub fn spare(self) -> Option<Self> {
        Some(Self { kind: self.kind.spare()?, ..self })
    }
}

impl fmt::Display for ObjectName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} {:x}", self.kind, self.id.0)
    }
}

/// The prefix that the ids of a group of chunks share.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct SegmentId(pub [u8; 16]);

/// A keyed tag that stands for one tenant's snapshot list in the catalog.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct SnapshotListId(pub [u8; 16]);

/// 48 bits of a keyed hash of a fingerprint or a sketch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Tag(u64);

impl Tag {
    pub(crate) const BITS: u32 = 48;

    /// Keeps the low 48 bits of `hash`.
    pub const fn new(hash: u64) -> Self {
        Self(hash & ((1 << Self::BITS) - 1))
    }

    pub(crate) const fn bits(self) -> u64 {
        self.0
    }
}
