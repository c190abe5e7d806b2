//! The objects of the kind `Stripe`. An id's first byte tells what each is, so that each sort can
//! be listed alone.

use std::{iter, ops::RangeInclusive};

use super::Striping;
use crate::{
    Error, NewObject, ObjectId, ObjectKind, ObjectName, Objects, Span,
    encoding::Fields,
    envelope::{HEADER_BYTES, Restored},
    erasure,
};

pub(super) type Ids = RangeInclusive<u128>;

pub(super) const SETTING: u128 = 0;
/// Lists of containers that were removed on purpose.
pub(super) const NOTES: Ids = 0x01 << 120..=(0x02 << 120) - 1;
/// The parity of stripes with fewer containers than the setting says.
pub(super) const SHORT_STRIPES: Ids = 0x02 << 120..=(0x03 << 120) - 1;
const FULL_STRIPES: Ids = 0x10 << 120..=u128::MAX;
pub(super) const STRIPES: Ids = *SHORT_STRIPES.start()..=u128::MAX;
/// The last byte of a parity object's id is its place in its stripe.
const PLACE_MASK: u128 = 0xff;
const LISTED_AT_ONCE: usize = 1 << 16;

pub(super) fn name(id: u128) -> ObjectName {
    ObjectName { kind: ObjectKind::Stripe, id: ObjectId(id) }
}

pub(super) fn container(id: ObjectId) -> ObjectName {
    ObjectName { kind: ObjectKind::Container, id }
}

pub(super) fn object<'a>(id: u128, payload: &'a [&'a [u8]], tail: usize) -> NewObject<'a> {
    NewObject { name: name(id), key_generation: 0, salt: [0; 32], payload, tail: tail as u32 }
}

/// What a container is coded as: its header, its payload, and zeros up to `length`.
pub(super) fn shard(member: &Restored, length: usize) -> Vec<u8> {
    let mut shard = Vec::with_capacity(length);
    shard.extend(member.header.encode());
    shard.extend_from_slice(&member.payload);
    shard.resize(length, 0);
    shard
}

/// A stripe, as a listing shows it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Stripe {
    /// The id of its first parity object.
    pub(super) id: u128,
    /// A bit for the place of each parity object that is there.
    places: u8,
}

impl Stripe {
    /// The place and the id of each parity object that is there.
    pub(super) fn parity(self) -> impl Iterator<Item = (usize, u128)> {
        let places = (0..8).filter(move |place| self.places >> place & 1 == 1);
        places.map(move |place| (place, self.id + place as u128))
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
        self.striping.encode()[1].into()
    }

    pub(super) fn encode(&self) -> Vec<u8> {
        let members = self.members.iter().flat_map(|id| id.0.to_be_bytes());
        self.striping.encode().into_iter().chain(members).collect()
    }

    fn decode(bytes: &[u8]) -> Option<Self> {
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

impl Objects {
    /// The ids in a range, greatest first.
    pub(super) fn ids_in(&self, ids: Ids) -> impl Iterator<Item = Result<u128, Error>> {
        let mut next_page = Some(ids.end().checked_add(1).map(ObjectId));
        let mut page = Vec::<ObjectId>::new().into_iter();
        iter::from_fn(move || {
            if page.len() == 0 {
                let listed = match self.list(ObjectKind::Stripe, next_page.take()?, LISTED_AT_ONCE)
                {
                    Ok(listed) => listed,
                    Err(error) => return Some(Err(error)),
                };
                next_page = listed.get(LISTED_AT_ONCE - 1).map(|&last| Some(last));
                page = listed.into_iter();
            }
            page.next().map(|id| id.0).filter(|id| ids.contains(id)).map(Ok)
        })
        .fuse()
    }

    pub(super) fn stripes_in(&self, ids: Ids) -> impl Iterator<Item = Result<Stripe, Error>> {
        let mut ids = self.ids_in(ids).peekable();
        let bit = |id: u128| 1u8.checked_shl((id & PLACE_MASK) as u32).unwrap_or(0);
        iter::from_fn(move || {
            Some(ids.next()?.map(|last| {
                let mut stripe = Stripe { id: last & !PLACE_MASK, places: bit(last) };
                let is_its = |id: &u128| id & !PLACE_MASK == last & !PLACE_MASK;
                while let Some(Ok(id)) = ids.next_if(|id| id.as_ref().is_ok_and(is_its)) {
                    stripe.places |= bit(id);
                }
                stripe
            }))
        })
    }

    /// What the first of a stripe's parity objects that can be read says of it.
    pub(super) fn describe(&self, stripe: &Stripe) -> Result<Option<Description>, Error> {
        for (_, id) in stripe.parity() {
            match self.read(name(id), Span::Tail).map(|tail| Description::decode(&tail.payload)) {
                Ok(Some(description)) => return Ok(Some(description)),
                Err(error) if !error.is_loss() => return Err(error),
                _ => {}
            }
        }
        Ok(None)
    }

    /// Stores the parity of `members`. A crash leaves a stripe that lacks some, and is made anew.
    pub(super) fn write_stripe(
        &self,
        striping: Striping,
        members: Vec<Restored>,
    ) -> Result<(), Error> {
        let ids = members.iter().map(|member| member.header.name.id).collect();
        let description = Description { striping, members: ids };
        let is_short = members.len() < striping.encode()[0].into();
        let first =
            self.environment.generator().u128(if is_short { SHORT_STRIPES } else { FULL_STRIPES })
                & !PLACE_MASK;
        let longest = members.iter().map(|member| member.payload.len()).max().unwrap_or(0);
        let length = (HEADER_BYTES + longest).next_multiple_of(64);
        let shards: Vec<_> = members.into_iter().map(|member| shard(&member, length)).collect();
        let shards: Vec<_> = shards.iter().map(Vec::as_slice).collect();
        let tail = description.encode();
        for (place, parity) in erasure::encode(&shards, description.parity())?.iter().enumerate() {
            self.create(&object(first + place as u128, &[parity, &tail], tail.len()))?;
        }
        Ok(())
    }

    /// Deletes a stripe for good.
    ///
    /// A power cut may undo a removal, and a stripe that came back after its notes had gone would
    /// take removed containers for lost. So each object is emptied first, which is durable.
    pub(super) fn discard_stripe(&self, stripe: Stripe) -> Result<(), Error> {
        for (_, id) in stripe.parity() {
            match self.overwrite(&object(id, &[], 0)) {
                Ok(()) | Err(Error::DiskFull(_)) => self.remove(name(id))?,
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    pub(super) fn discard_all_stripes(&self) -> Result<(), Error> {
        self.stripes_in(STRIPES).try_for_each(|stripe| self.discard_stripe(stripe?))?;
        let noted = self.finished_removals()?;
        self.delete_noted(&noted, |_| true)?;
        self.drop_notes(&noted)
    }
}
