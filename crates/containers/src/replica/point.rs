//! Restore points, and the objects of the kind `Replica` that hold them.

use std::{
    ops::RangeInclusive,
    time::{Duration, SystemTime},
};

use sealstore_authority::Digest;

use super::{Result, side::Side};
use crate::{
    Error, NewObject, ObjectId, ObjectKind, ObjectName, Storage,
    encoding::Fields,
    envelope::{self, Header, MAX_FILE_BYTES, Restored},
};

/// The id of the ceiling. Ids from 1 are the numbers of points.
pub(super) const CEILING: u64 = 0;
/// The id of the mark that a writer has had the copy since. It makes any ceiling void.
pub(super) const OPENED: u64 = u64::MAX;

/// A state of a store that a copy holds whole.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RestorePoint {
    /// From 1; 0 for a state that no run has made.
    pub(super) number: u64,
    pub(super) nanoseconds: u64,
    pub(super) store: Digest,
    /// The key header's serial; 0 until the first run has ended.
    pub(super) header: u64,
    pub(super) header_digest: Digest,
    pub(super) base: u64,
    pub(super) head: u64,
    pub(super) head_digest: Digest,
}

impl RestorePoint {
    /// When the copy began to show it, by the clock of the machine that copied.
    pub fn time(&self) -> SystemTime {
        SystemTime::UNIX_EPOCH + Duration::from_nanos(self.nanoseconds)
    }

    /// The number of its last log entry.
    pub fn log_entry(&self) -> u64 {
        self.head
    }

    /// What comes before every state of a store.
    pub(super) fn origin(store: Digest) -> Self {
        let (number, nanoseconds, header, base, head) = Default::default();
        let (header_digest, head_digest) = (store, store);
        Self { number, nanoseconds, store, header, header_digest, base, head, head_digest }
    }

    pub(super) fn numbered_at(self, now: SystemTime, number: u64) -> Self {
        let since = now.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
        Self { number, nanoseconds: since.as_nanos().try_into().unwrap_or(u64::MAX), ..self }
    }

    pub(super) fn has_state_of(&self, other: &Self) -> bool {
        (self.header_digest, self.head_digest) == (other.header_digest, other.head_digest)
    }

    /// The log entries that it needs.
    pub(super) fn entries(&self) -> RangeInclusive<u64> {
        self.base.max(1)..=self.head
    }

    fn encode(&self) -> Vec<u8> {
        let numbers = [self.number, self.nanoseconds, self.header, self.base, self.head];
        let digests = [self.store, self.header_digest, self.head_digest];
        let digests = digests.into_iter().flat_map(|digest| *digest.as_bytes());
        numbers.into_iter().flat_map(u64::to_le_bytes).chain(digests).collect()
    }

    fn decode(mut fields: Fields) -> Option<Self> {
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

    /// One that is lost counts as absent: the store's own chain of digests judges what is left.
    pub(super) fn read(storage: &dyn Storage, id: u64) -> Result<Option<Self>, Error> {
        let name = numbered(ObjectKind::Replica, id);
        let file = storage.read(name, 0, MAX_FILE_BYTES);
        match file.and_then(|file| Restored::from_file(name, &file)) {
            Ok(object) => Ok(Self::decode(Fields(&object.payload)).filter(|_| object.is_whole())),
            Err(error) if error.is_loss() => Ok(None),
            Err(error) => Err(error),
        }
    }

    pub(super) fn ceiling(storage: &dyn Storage) -> Result<Option<Self>, Error> {
        let ceiling = Self::read(storage, CEILING)?;
        // Afterwards, since a writer makes the mark before it writes anything else.
        match storage.size(numbered(ObjectKind::Replica, OPENED)) {
            Err(Error::NotFound) if ceiling.is_none() => Self::newest(storage),
            Err(Error::NotFound) => Ok(ceiling),
            found => found.map(|_| None),
        }
    }

    /// Stands in for a ceiling that is lost.
    fn newest(storage: &dyn Storage) -> Result<Option<Self>, Error> {
        let mut below = ObjectId(OPENED.into());
        while let Some(id) = storage.list(ObjectKind::Replica, Some(below), 1)?.pop() {
            if let Some(point) = Self::read(storage, id.0 as u64)? {
                return Ok(Some(point));
            }
            below = id;
        }
        Ok(None)
    }

    /// Whether the copy has later points than this one, which only rewinding leads to.
    pub(super) fn is_rewound_to(&self, storage: &dyn Storage) -> Result<bool, Error> {
        let newest = storage.list(ObjectKind::Replica, Some(ObjectId(OPENED.into())), 1)?;
        Ok(newest.first().is_some_and(|id| id.0 > self.number.into()))
    }

    pub(super) fn write(&self, storage: &dyn Storage, id: u64) -> Result<(), Error> {
        let (name, payload) = (numbered(ObjectKind::Replica, id), [&self.encode()[..]]);
        let object =
            NewObject { name, key_generation: 0, salt: [0; 32], payload: &payload, tail: 0 };
        storage.replace(name, &[&envelope::encode(&Header::new(&object, 1)?, &payload)?])
    }
}

pub(super) fn numbered(kind: ObjectKind, number: u64) -> ObjectName {
    ObjectName { kind, id: ObjectId(number.into()) }
}

impl Side {
    pub(super) fn ceiling(&self) -> Result<Option<RestorePoint>> {
        self.own(RestorePoint::ceiling(self.storage()))
    }

    pub(super) fn set_ceiling(&self, point: &RestorePoint) -> Result<()> {
        self.own(point.write(self.storage(), CEILING))?;
        self.own(self.storage().remove(numbered(ObjectKind::Replica, OPENED)))?;
        self.own(self.storage().settle(ObjectKind::Replica))
    }

    /// Makes the copy show a point whose objects are all durable. In this order, no crash makes it
    /// look rewound.
    pub(super) fn commit(&self, point: &RestorePoint) -> Result<()> {
        self.own(point.write(self.storage(), CEILING))?;
        self.keep(point)
    }

    /// Makes sure that a point outlasts the ceiling that shows it.
    pub(super) fn keep(&self, point: &RestorePoint) -> Result<()> {
        let kept = || self.own(RestorePoint::read(self.storage(), point.number));
        if point.number == 0 || kept()? == Some(*point) {
            return Ok(());
        }
        self.own(point.write(self.storage(), point.number))
    }

    pub(super) fn last_point(&self) -> Result<Option<RestorePoint>> {
        match self.newest(ObjectKind::Replica)? {
            CEILING => Ok(None),
            number => self.own(RestorePoint::read(self.storage(), number)),
        }
    }

    /// Oldest first.
    pub(super) fn points(&self) -> Result<Vec<RestorePoint>> {
        let ids = self.list(ObjectKind::Replica, Some(ObjectId(OPENED.into())), usize::MAX)?;
        let numbers = ids.into_iter().rev().map(|id| id.0 as u64).filter(|&id| id != CEILING);
        let read = |number| self.own(RestorePoint::read(self.storage(), number)).transpose();
        numbers.filter_map(read).collect()
    }
}
