//! The present epoch and its counts. Whenever those are in doubt a new epoch begins, whose random
//! realm gives every chunk new tags.

use alloc::vec::Vec;

use sealstore_authority::privacy::Scheme;
use sealstore_counting::{CopyId, Counter, Spent};

use super::overflow::Overflow;
use crate::{
    Clue, ErrorCode, Result,
    ids::{Fingerprint, RealmId},
    keys::{Generation, Keys},
    store::Store,
};

pub(crate) struct Epoch {
    pub(super) realm: RealmId,
    pub(super) scheme: Scheme,
    /// Its counts go by hashes under this key.
    pub(super) generation: Generation,
    /// By the host's clock.
    pub(super) began: i64,
    pub(super) chunks: u64,
    pub(super) counter: Option<Counter>,
    /// The host's table is this epoch's, and no earlier one's.
    pub(super) has_overflow: bool,
}

impl Epoch {
    fn begin(store: &Store, keys: &Keys, scheme: Scheme, now: i64) -> Result<Self> {
        // The last epoch's favourites would keep this one's out.
        store.host.wait_for(&store.frequent).clear();
        let counter = match scheme {
            Scheme::Counted { method, counters } => Some(Counter::new(method, counters as usize)),
            _ => None,
        };
        let (realm, generation) = (RealmId(store.host.random()?), keys.newest());
        Ok(Self { realm, scheme, generation, began: now, chunks: 0, counter, has_overflow: false })
    }

    fn takes(&self, keys: &Keys, scheme: Scheme, more: usize, now: i64) -> bool {
        let has_room = match scheme {
            Scheme::Epoch { chunks, time } => {
                chunks.is_none_or(|most| self.chunks.saturating_add(more as u64) <= most)
                    && time.is_none_or(|most| now.abs_diff(self.began) < most.as_secs())
            }
            _ => true,
        };
        has_room && self.scheme == scheme && self.generation == keys.newest()
    }

    fn count(
        &mut self,
        store: &Store,
        keys: &Keys,
        fingerprints: &[Fingerprint],
    ) -> core::result::Result<Option<Vec<CopyId>>, Spent> {
        self.chunks = self.chunks.saturating_add(fingerprints.len() as u64);
        let Some(counter) = &mut self.counter else { return Ok(None) };
        let key = |fingerprint: &Fingerprint| {
            let key = keys.count_key(self.realm, fingerprint);
            store.host.platform().reveal(&fingerprint.0, Clue::CountKey(key.0));
            key
        };
        let chunks: Vec<_> = fingerprints.iter().map(key).collect();
        let mut overflow = Overflow::new(&store.host, keys, self.realm, &mut self.has_overflow);
        counter.count(&chunks, &mut overflow).map(Some)
    }
}

impl Store {
    /// Returns the epoch that the batch belongs to, and the copies if the scheme has any.
    pub(crate) fn count(
        &self,
        present: &mut Option<Epoch>,
        scheme: Scheme,
        fingerprints: &[Fingerprint],
        now: i64,
    ) -> Result<(RealmId, Option<Vec<CopyId>>)> {
        let keys = self.keys();
        let known = match present.take() {
            Some(epoch) => Some(epoch),
            None => self.take_saved_epoch(&keys, scheme)?,
        };
        let mut known = known.filter(|epoch| epoch.takes(&keys, scheme, fingerprints.len(), now));
        loop {
            let is_new = known.is_none();
            let mut epoch =
                known.take().map_or_else(|| Epoch::begin(self, &keys, scheme, now), Ok)?;
            match epoch.count(self, &keys, fingerprints) {
                Ok(copies) => return Ok((present.insert(epoch).realm, copies)),
                // Only the host's table can fail a new epoch.
                Err(Spent) if is_new => return Err(ErrorCode::StorageFailed),
                Err(Spent) => {}
            }
        }
    }
}
