//! The present epoch and its counts. Whenever those are in doubt a new epoch begins, whose random
//! realm gives every chunk new tags.

use alloc::vec::Vec;

use sealstore_authority::privacy::Scheme;
use sealstore_boundary::Host;
use sealstore_counting::{CopyId, Counter, Spent};
use sealstore_format::{Fingerprint, Generation, RealmId, Result};
use sealstore_keys::Keys;

use super::overflow::Overflow;

pub(crate) struct Epoch {
    pub(crate) realm: RealmId,
    pub(crate) scheme: Scheme,
    /// The key under which its chunks are hashed for counting.
    pub(crate) generation: Generation,
    /// When it began, by the host's clock.
    pub(crate) began: i64,
    pub(crate) chunks: u64,
    pub(crate) counter: Option<Counter>,
    /// The host's table is this epoch's, and no earlier one's.
    pub(crate) has_overflow: bool,
}

impl Epoch {
    pub(crate) fn begin(host: &Host, keys: &Keys, scheme: Scheme, now: i64) -> Result<Self> {
        let counter = match scheme {
            Scheme::Counted { method, counters } => Some(Counter::new(method, counters as usize)),
            _ => None,
        };
        let (realm, generation) = (RealmId(host.random()?), keys.newest());
        Ok(Self { realm, scheme, generation, began: now, chunks: 0, counter, has_overflow: false })
    }

    /// Whether a batch of `more` chunks still belongs to this epoch.
    pub(crate) fn takes(&self, keys: &Keys, scheme: Scheme, more: usize, now: i64) -> bool {
        let has_room = match scheme {
            Scheme::Epoch { chunks, time } => {
                chunks.is_none_or(|most| self.chunks.saturating_add(more as u64) <= most)
                    && time.is_none_or(|most| now.abs_diff(self.began) < most.as_secs())
            }
            _ => true,
        };
        has_room && self.scheme == scheme && self.generation == keys.newest()
    }

    pub(crate) fn count(
        &mut self,
        host: &Host,
        keys: &Keys,
        fingerprints: &[Fingerprint],
    ) -> Result<Option<Vec<CopyId>>, Spent> {
        self.chunks = self.chunks.saturating_add(fingerprints.len() as u64);
        let Some(counter) = &mut self.counter else { return Ok(None) };
        let key = |fingerprint: &Fingerprint| {
            let key = keys.count_key(self.realm, fingerprint);
            #[cfg(feature = "probe")]
            host.probe.counted(fingerprint, key.0);
            key
        };
        let chunks: Vec<_> = fingerprints.iter().map(key).collect();
        let (realm, is_begun) = (self.realm, &mut self.has_overflow);
        let mut overflow = Overflow { host, keys, realm, is_begun, randoms: Vec::new() };
        counter.count(&chunks, &mut overflow).map(Some)
    }
}
