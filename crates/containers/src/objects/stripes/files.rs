//! Lists, describes, writes and deletes stripes.

use std::{iter, sync::Arc};

use bytes::Bytes;

use super::format::{
    Description, FULL_STRIPES, Ids, SHARD_MASK, SHORT_STRIPES, Stripe, name, object,
};
use crate::{
    Error, ObjectId, ObjectKind, Span,
    environment::Environment,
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

    /// The shard in a parity object, if that is whole and has this description.
    pub(super) fn read_shard(
        &self,
        id: u128,
        description: &Description,
    ) -> Result<Option<Bytes>, Error> {
        let (loaded, tail) = (self.objects.load_whole(name(id))?, description.encode());
        Ok(loaded.and_then(|it| Some(it.payload.slice_ref(it.payload.strip_suffix(&tail[..])?))))
    }

    /// An id for a stripe that is still being filled, or for one that is not.
    pub(super) fn new_stripe_id(&self, is_short: bool) -> u128 {
        self.new_id(if is_short { SHORT_STRIPES } else { FULL_STRIPES }) & !SHARD_MASK
    }

    /// Stores the stripe `id`. A crash may leave only part of it, which a scan replaces.
    pub(super) fn write(
        &self,
        id: u128,
        description: &Description,
        parity: &[Vec<u8>],
    ) -> Result<(), Error> {
        let tail = description.encode();
        (id..).zip(parity).try_for_each(|(id, shard)| {
            self.objects.create(&object(id, &[shard, &tail], tail.len()))
        })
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
