//! Gets a lost container back from the rest of its stripe.

use std::collections::HashMap;

use super::{
    Striping,
    format::{self, Description, STRIPES, Stripe},
};
use crate::{Error, ObjectId, Objects, envelope::Restored, erasure};

const MAX_REMEMBERED: usize = 4096;

/// The stripes that were found to name each container. Finding them reads every stripe's tail.
pub(super) type Holders = HashMap<ObjectId, Vec<Stripe>>;

fn remember(holders: &mut Holders, id: ObjectId, stripes: Vec<Stripe>) {
    if holders.len() >= MAX_REMEMBERED {
        holders.clear();
    }
    holders.insert(id, stripes);
}

impl Objects {
    /// The container, unless it was removed on purpose or no stripe has enough left.
    pub(crate) fn rebuild_from_stripe(&self, id: ObjectId) -> Result<Option<Restored>, Error> {
        // Notes first: they outlast their stripes, so without one no stale stripe is found.
        if self.striping()? == Striping::Off || self.noted_removals()?.has(id) {
            return Ok(None);
        }
        let mut holders = self.stripes.holders.lock();
        let stripes = match holders.get(&id) {
            Some(stripes) => stripes.clone(),
            None => self.find_holders(id)?,
        };
        remember(&mut holders, id, stripes.clone());
        for stripe in stripes {
            if let Some(description) = self.describe(&stripe)?
                && let Some(rebuilt) = self.rebuild(id, stripe, &description)?
            {
                return Ok(Some(rebuilt));
            }
        }
        Ok(None)
    }

    /// Spares the next rebuild of a container the search for its stripe.
    pub(super) fn note_holder(&self, id: ObjectId, stripe: Stripe) {
        remember(&mut self.stripes.holders.lock(), id, vec![stripe]);
    }

    fn find_holders(&self, id: ObjectId) -> Result<Vec<Stripe>, Error> {
        let mut holders = Vec::new();
        for stripe in self.stripes_in(STRIPES) {
            let stripe = stripe?;
            if self.describe(&stripe)?.is_some_and(|it| it.members.contains(&id)) {
                holders.push(stripe);
            }
        }
        Ok(holders)
    }

    fn rebuild(
        &self,
        id: ObjectId,
        stripe: Stripe,
        description: &Description,
    ) -> Result<Option<Restored>, Error> {
        let (mut parity, tail) = (vec![None; description.parity()], description.encode());
        for (place, id) in stripe.parity().filter(|(place, _)| *place < description.parity()) {
            let payload = self.load_whole(format::name(id))?.map(|object| object.payload);
            parity[place] = payload.and_then(|it| Some(it.slice_ref(it.strip_suffix(&tail[..])?)));
        }
        let Some(length) = parity.iter().flatten().map(|shard| shard.len()).next() else {
            return Ok(None);
        };
        let mut data = Vec::new();
        for &member in &description.members {
            let loaded = (member != id).then(|| self.load_whole(format::container(member)));
            data.push(loaded.transpose()?.flatten().map(|member| format::shard(&member, length)));
        }
        let data: Vec<_> = data.iter().map(Option::as_deref).collect();
        let parity: Vec<_> = parity.iter().map(Option::as_deref).collect();
        let mut rebuilt = erasure::decode(&data, &parity).unwrap_or_default().into_iter();
        let shard = rebuilt.find(|(place, _)| description.members[*place] == id);
        // The header that comes out must name this container, and vouch for the payload.
        Ok(shard.and_then(|(_, shard)| Restored::from_shard(format::container(id), shard.into())))
    }
}
