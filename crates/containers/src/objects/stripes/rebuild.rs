//! Gets a lost container back from the rest of its stripe.

use std::{collections::HashMap, sync::Arc};

use parking_lot::Mutex;

use super::{
    files::StripeFiles,
    format::{self, Description, STRIPES, Stripe},
    members::Members,
    setting::Setting,
    tombstones::Tombstones,
};
use crate::{
    Error, ObjectId, ObjectName, Striping, envelope::Restored, erasure, objects::files::ObjectFiles,
};

const MAX_REMEMBERED: usize = 4096;

type StripesByMember = HashMap<ObjectId, Vec<Stripe>>;

pub(super) struct Rebuilder {
    objects: Arc<ObjectFiles>,
    files: Arc<StripeFiles>,
    setting: Arc<Setting>,
    tombstones: Arc<Tombstones>,
    members: Arc<Members>,
    /// The stripes that were found to name each container, since a search reads every stripe's
    /// tail. It stays locked throughout a rebuild, because each takes the memory of a whole stripe.
    known: Mutex<StripesByMember>,
}

impl Rebuilder {
    pub(super) fn new(
        objects: Arc<ObjectFiles>,
        files: Arc<StripeFiles>,
        setting: Arc<Setting>,
        tombstones: Arc<Tombstones>,
        members: Arc<Members>,
    ) -> Self {
        Self { objects, files, setting, tombstones, members, known: Mutex::default() }
    }

    /// The container, unless it was removed on purpose or no stripe has enough left.
    pub(super) fn rebuild(&self, id: ObjectId) -> Result<Option<Restored>, Error> {
        // Tombstones are read first. They outlast their stripes, so if there is none, no stripe
        // that is found afterwards names a removed container.
        if self.setting.get()? == Striping::Off || self.tombstones.load()?.has(id) {
            return Ok(None);
        }
        let mut known = self.known.lock();
        let stripes = match known.get(&id) {
            Some(stripes) => stripes.clone(),
            None => self.search(id)?,
        };
        remember(&mut known, id, stripes.clone());
        for stripe in stripes {
            if let Some(description) = self.files.describe(&stripe)?
                && let Some(rebuilt) = self.rebuild_from(id, stripe, &description)?
            {
                return Ok(Some(rebuilt));
            }
        }
        Ok(None)
    }

    /// Saves the next rebuild of a container from searching for its stripe.
    pub(super) fn remember_stripe(&self, id: ObjectId, stripe: Stripe) {
        remember(&mut self.known.lock(), id, vec![stripe]);
    }

    /// Makes the next rebuild of a container search all stripes.
    pub(super) fn forget(&self, id: ObjectId) {
        self.known.lock().remove(&id);
    }

    /// Call this after a stripe has been written or deleted.
    pub(super) fn forget_all(&self) {
        self.known.lock().clear();
    }

    fn search(&self, id: ObjectId) -> Result<Vec<Stripe>, Error> {
        let mut found = Vec::new();
        for stripe in self.members.stripes_of_settled(id) {
            found.extend(self.files.find(stripe)?);
        }
        if !found.is_empty() {
            return Ok(found);
        }
        for stripe in self.files.stripes_in(STRIPES) {
            let stripe = stripe?;
            if self.files.describe(&stripe)?.is_some_and(|it| it.members.contains(&id)) {
                found.push(stripe);
            }
        }
        Ok(found)
    }

    fn rebuild_from(
        &self,
        id: ObjectId,
        stripe: Stripe,
        description: &Description,
    ) -> Result<Option<Restored>, Error> {
        let mut parity = vec![None; description.parity()];
        for (number, id) in stripe.parity().filter(|(number, _)| *number < description.parity()) {
            parity[number] = self.files.read_shard(id, description)?;
        }
        let Some(length) = parity.iter().flatten().map(|shard| shard.len()).next() else {
            return Ok(None);
        };
        let mut data = Vec::new();
        for &member in &description.members {
            let loaded =
                (member != id).then(|| self.objects.load_whole(ObjectName::container(member)));
            data.push(loaded.transpose()?.flatten().map(|member| format::shard(&member, length)));
        }
        let data: Vec<_> = data.iter().map(Option::as_deref).collect();
        let parity: Vec<_> = parity.iter().map(Option::as_deref).collect();
        let mut rebuilt = erasure::decode(&data, &parity).unwrap_or_default().into_iter();
        let shard = rebuilt.find(|(number, _)| description.members[*number] == id);
        // The header that comes out must name this container, and match the payload's checksum.
        Ok(shard
            .and_then(|(_, shard)| Restored::from_shard(ObjectName::container(id), shard.into())))
    }
}

fn remember(known: &mut StripesByMember, id: ObjectId, stripes: Vec<Stripe>) {
    if known.len() >= MAX_REMEMBERED {
        known.clear();
    }
    known.insert(id, stripes);
}
