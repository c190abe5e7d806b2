//! A restore point, and how it is encoded.

use std::{
    ops::RangeInclusive,
    time::{Duration, SystemTime},
};

use sealstore_authority::Digest;

use crate::{ObjectKind, encoding::Fields};

/// A state of a store, of which a copy holds all that is needed to restore from it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct RestorePoint {
    /// Points are numbered from 1. A state that replication has not committed has 0.
    pub number: u64,
    nanoseconds: u64,
    /// The store's id.
    pub store: Digest,
    /// The serial number of the key header. It is 0 until the first update of a copy has ended.
    pub header: u64,
    /// The digest of the key header's payload.
    pub header_digest: Digest,
    /// The first log entry that a reader needs.
    pub base: u64,
    /// The last log entry.
    pub head: u64,
    /// The digest of the last log entry.
    pub head_digest: Digest,
}

impl RestorePoint {
    /// The empty state that comes before every other state of a store.
    pub fn origin(store: Digest) -> Self {
        let (number, nanoseconds, header, base, head) = Default::default();
        let (header_digest, head_digest) = (store, store);
        Self { number, nanoseconds, store, header, header_digest, base, head, head_digest }
    }

    /// The same state, as the point `number` that is committed at `time`.
    #[must_use]
    pub fn committed_as(self, number: u64, time: SystemTime) -> Self {
        let since = time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
        Self { number, nanoseconds: since.as_nanos().try_into().unwrap_or(u64::MAX), ..self }
    }

    /// When the copy began to show it, by the clock of the machine that copied.
    pub fn time(&self) -> SystemTime {
        SystemTime::UNIX_EPOCH + Duration::from_nanos(self.nanoseconds)
    }

    /// The number of its last log entry.
    pub fn log_entry(&self) -> u64 {
        self.head
    }

    /// Whether both have the same key header and the same log.
    pub fn has_state_of(&self, other: &Self) -> bool {
        (self.header_digest, self.head_digest) == (other.header_digest, other.head_digest)
    }

    /// The log entries that it needs.
    pub fn entries(&self) -> RangeInclusive<u64> {
        self.base.max(1)..=self.head
    }

    /// The greatest id of a kind that belongs to this point. Only the kinds of which a store uses
    /// the newest have such a limit, since other objects count only if a log entry names them.
    pub(crate) fn limit(&self, kind: ObjectKind) -> Option<u128> {
        match kind.original() {
            ObjectKind::Replica => Some(self.number.into()),
            ObjectKind::KeyHeader => Some(self.header.into()),
            ObjectKind::LogEntry | ObjectKind::Checkpoint => Some(self.head.into()),
            _ => None,
        }
    }

    pub(super) fn encode(&self) -> Vec<u8> {
        let numbers = [self.number, self.nanoseconds, self.header, self.base, self.head];
        let digests = [self.store, self.header_digest, self.head_digest];
        let digests = digests.into_iter().flat_map(|digest| *digest.as_bytes());
        numbers.into_iter().flat_map(u64::to_le_bytes).chain(digests).collect()
    }

    pub(super) fn decode(mut fields: Fields) -> Option<Self> {
        Some(Self {
            number: fields.u64()?,
            nanoseconds: fields.u64()?,
            header: fields.u64()?,
            base: fields.u64()?,
            head: fields.u64()?,
            store: fields.array()?.into(),
            header_digest: fields.array()?.into(),
            head_digest: fields.array()?.into(),
        })
    }
}
