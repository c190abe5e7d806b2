//! The objects of the kind `Stripe`. The first byte of an id tells a parity object from a
//! tombstone or the setting, so that each can be listed alone.

use std::ops::RangeInclusive;

use crate::{
    NewObject, ObjectId, ObjectKind, ObjectName, Striping,
    encoding::Fields,
    envelope::{HEADER_BYTES, Restored},
};

pub(super) type Ids = RangeInclusive<u128>;

pub(super) const SETTING: u128 = 0;
/// Lists of containers that were removed on purpose.
pub(super) const TOMBSTONES: Ids = 0x01 << 120..=(0x02 << 120) - 1;
/// The parity of stripes that are still being filled.
pub(super) const SHORT_STRIPES: Ids = 0x02 << 120..=(0x03 << 120) - 1;
pub(super) const FULL_STRIPES: Ids = 0x10 << 120..=u128::MAX;
pub(super) const STRIPES: Ids = *SHORT_STRIPES.start()..=u128::MAX;
/// The last byte of a parity object's id is the number of its shard.
pub(super) const SHARD_MASK: u128 = 0xff;

pub(super) fn name(id: u128) -> ObjectName {
    ObjectName { kind: ObjectKind::Stripe, id: ObjectId(id) }
}

pub(super) fn object<'a>(id: u128, payload: &'a [&'a [u8]], tail: usize) -> NewObject<'a> {
    NewObject { name: name(id), key_generation: 0, salt: [0; 32], payload, tail: tail as u32 }
}

/// The bytes of a container that parity is computed over: its header, its payload, and zeros up to
/// `length`.
pub(super) fn shard(member: &Restored, length: usize) -> Vec<u8> {
    let mut shard = Vec::with_capacity(length);
    shard.extend(member.header.encode());
    shard.extend_from_slice(&member.payload);
    shard.resize(length, 0);
    shard
}

/// The length of the shards of a stripe whose longest payload is `longest`.
pub(super) fn shard_length(longest: usize) -> usize {
    (HEADER_BYTES + longest).next_multiple_of(64)
}

/// A stripe, as a listing shows it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Stripe {
    /// The id of its first parity object.
    pub(super) id: u128,
    /// It has a bit for the number of each parity object that is there.
    pub(super) shards: u8,
}

impl Stripe {
    pub(super) fn is_short(self) -> bool {
        SHORT_STRIPES.contains(&self.id)
    }

    /// The id of the stripe that is left when `removed` are taken out of this one. It is the same
    /// whether they go at once or in turns. The shifts leave the first byte, which tells a short
    /// stripe, and the last, which numbers the shards.
    pub(super) fn successor(self, removed: &[ObjectId]) -> u128 {
        let sum = removed.iter().fold(0, |sum, id| sum ^ id.0);
        self.id ^ (sum << 16 >> 8)
    }

    /// The number and the id of each parity object that is there.
    pub(super) fn parity(self) -> impl Iterator<Item = (usize, u128)> {
        let shards = (0..8).filter(move |number| self.shards >> number & 1 == 1);
        shards.map(move |number| (number, self.id + number as u128))
    }
}

/// The tail of each of a stripe's parity objects.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Description {
    /// The setting that it was made under.
    pub(super) striping: Striping,
    pub(super) members: Vec<ObjectId>,
}

impl Description {
    pub(super) fn parity(&self) -> usize {
        self.striping.parity()
    }

    pub(super) fn encode(&self) -> Vec<u8> {
        let members = self.members.iter().flat_map(|id| id.0.to_be_bytes());
        self.striping.encode().into_iter().chain(members).collect()
    }

    pub(super) fn decode(bytes: &[u8]) -> Option<Self> {
        let mut fields = Fields(bytes);
        let setting: [u8; 2] = fields.array()?;
        let members = decode_ids(fields.0).collect::<Vec<_>>();
        let is_right = (1..=setting[0].into()).contains(&members.len());
        Some(Self { striping: Striping::decode(&setting)?, members }).filter(|_| is_right)
    }
}

pub(super) fn decode_ids(bytes: &[u8]) -> impl Iterator<Item = ObjectId> {
    bytes.as_chunks().0.iter().map(|id| ObjectId(u128::from_be_bytes(*id)))
}
