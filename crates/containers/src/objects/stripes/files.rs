//! Lists, describes, writes and deletes stripes.

use std::{iter, sync::Arc};

use super::format::{
    Description, FULL_STRIPES, Ids, SHARD_MASK, SHORT_STRIPES, Stripe, name, object, shard,
};
use crate::{
    Error, ObjectId, ObjectKind, Span, Striping,
    envelope::{HEADER_BYTES, Restored},
    environment::Environment,
    erasure,
    objects::{files::ObjectFiles, mender::Mender},
};

/// Pages start short and grow, since many callers want only the first stripe.
const FIRST_PAGE: usize = 64;
const LISTED_AT_ONCE: usize = 1 << 16;

pub(super) struct StripeFiles {
    environment: Arc<dyn Environment>,
    objects: Arc<ObjectFiles>,
    mender: Arc<Mender>,
}

impl StripeFiles {
    pub(super) fn new(
        environment: Arc<dyn Environment>,
        objects: Arc<ObjectFiles>,
        mender: Arc<Mender>,
    ) -> Self {
        Self { environment, objects, mender }
    }

    /// A random id in a range.
    pub(super) fn new_id(&self, ids: Ids) -> u128 {
        self.environment.generator().u128(ids)
    }

    /// The ids in a range, greatest first.
    pub(super) fn ids_in(&self, ids: Ids) -> impl Iterator<Item = Result<u128, Error>> {
        let mut next_page = Some(ids.end().checked_add(1).map(ObjectId));
        let mut limit = FIRST_PAGE;
        let mut page = Vec::<ObjectId>::new().into_iter();
        iter::from_fn(move || {
            if page.len() == 0 {
                let listed = match self.objects.list(ObjectKind::Stripe, next_page.take()?, limit) {
                    Ok(listed) => listed,
                    Err(error) => return Some(Err(error)),
                };
                next_page = listed.get(limit - 1).map(|&last| Some(last));
                limit = (8 * limit).min(LISTED_AT_ONCE);
                page = listed.into_iter();
            }
            page.next().map(|id| id.0).filter(|id| ids.contains(id)).map(Ok)
        })
        .fuse()
    }

    pub(super) fn stripes_in(&self, ids: Ids) -> impl Iterator<Item = Result<Stripe, Error>> {
        let mut ids = self.ids_in(ids).peekable();
        let bit = |id: u128| 1u8.checked_shl((id & SHARD_MASK) as u32).unwrap_or(0);
        iter::from_fn(move || {
            Some(ids.next()?.map(|last| {
                let mut stripe = Stripe { id: last & !SHARD_MASK, shards: bit(last) };
                let is_its = |id: &u128| id & !SHARD_MASK == last & !SHARD_MASK;
                while let Some(Ok(id)) = ids.next_if(|id| id.as_ref().is_ok_and(is_its)) {
                    stripe.shards |= bit(id);
                }
                stripe
            }))
        })
    }

    /// The stripe with this id, if any of its parity objects is there.
    pub(super) fn find(&self, id: u128) -> Result<Option<Stripe>, Error> {
        let mut shards = 0;
        for (number, parity) in (Stripe { id, shards: u8::MAX }).parity() {
            shards |= u8::from(self.objects.size(name(parity))?.is_some()) << number;
        }
        Ok((shards != 0).then_some(Stripe { id, shards }))
    }

    /// Reads a stripe's description from the first of its parity objects that can be read.
    pub(super) fn describe(&self, stripe: &Stripe) -> Result<Option<Description>, Error> {
        for (_, id) in stripe.parity() {
            // A parity object is in no stripe itself, so only its own parity can heal it.
            let tail = self.mender.read(name(id), Span::Tail, &|_| Ok(None));
            match tail.map(|tail| Description::decode(&tail.payload)) {
                Ok(Some(description)) => return Ok(Some(description)),
                Err(error) if !error.is_loss() => return Err(error),
                _ => {}
            }
        }
        Ok(None)
    }

    /// Stores the parity of `members`, and returns the stripe's id. A crash
    /// may leave only part of it, which a scan replaces.
    pub(super) fn write(&self, striping: Striping, members: Vec<Restored>) -> Result<u128, Error> {
        let ids = members.iter().map(|member| member.name().id).collect();
        let description = Description { striping, members: ids };
        let is_short = members.len() < striping.containers();
        let first = self.new_id(if is_short { SHORT_STRIPES } else { FULL_STRIPES }) & !SHARD_MASK;
        let longest = members.iter().map(|member| member.payload.len()).max().unwrap_or(0);
        let length = (HEADER_BYTES + longest).next_multiple_of(64);
        let shards: Vec<_> = members.into_iter().map(|member| shard(&member, length)).collect();
        let shards: Vec<_> = shards.iter().map(Vec::as_slice).collect();
        let tail = description.encode();
        for (number, parity) in erasure::encode(&shards, description.parity())?.iter().enumerate() {
            self.objects.create(&object(first + number as u128, &[parity, &tail], tail.len()))?;
        }
        Ok(first)
    }

    /// Deletes a stripe for good.
    ///
    /// A power cut may undo a removal, and a stripe that came back after its tombstones had gone
    /// would take removed containers for lost. So each object is emptied first, which is durable.
    pub(super) fn discard(&self, stripe: Stripe) -> Result<(), Error> {
        for (_, id) in stripe.parity() {
            match self.objects.overwrite(&object(id, &[], 0)) {
                Ok(()) | Err(Error::DiskFull(_)) => self.objects.remove(name(id))?,
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }
}
