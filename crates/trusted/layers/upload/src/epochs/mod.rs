//! The privacy schemes that work in epochs, and count how often each chunk is sent. They give a
//! chunk another label once its epoch or its count runs out. docs/reference/privacy.md says what that hides.

mod epoch;
mod overflow;
mod saved;

use alloc::{sync::Arc, vec::Vec};

use sealstore_authority::privacy::Scheme;
use sealstore_counting::CopyId;
use sealstore_format::{ErrorCode, Fingerprint, RealmId, Result, TagDomain};
use sealstore_log::{Log, Tenant};
use sealstore_write::Space;
use spin::Mutex;

use self::epoch::Epoch;
use crate::frequency::FrequentChunks;

/// The present epoch of a store.
pub struct Epochs {
    log: Arc<Log>,
    /// Held while a batch is counted, and taken before the log's writer.
    present: Mutex<Option<Epoch>>,
    /// The most frequent chunks of this epoch, or of all time under a scheme without epochs.
    pub(crate) frequent: Mutex<FrequentChunks>,
}

impl Epochs {
    pub(crate) fn new(log: Arc<Log>, frequent_chunks: usize) -> Self {
        let frequent = Mutex::new(FrequentChunks::new(frequent_chunks));
        Self { log, present: Mutex::new(None), frequent }
    }

    /// Counts a batch of chunks that `tenant` has sent, and says where they go and as which copies.
    pub(crate) fn place_chunks(
        &self,
        tenant: Tenant,
        fingerprints: &[Fingerprint],
        now: i64,
    ) -> Result<(Space, Vec<CopyId>)> {
        let firsts = || alloc::vec![CopyId::default(); fingerprints.len()];
        let by_itself = |scheme| Some((Space::without_epochs(scheme, tenant)?, firsts()));
        if let Some(placed) = by_itself(self.log.policy().privacy.scheme) {
            return Ok(placed);
        }
        let mut epoch = self.log.host.wait_for(&self.present);
        // The policy is read again, so that a batch that has waited brings no old scheme back.
        let scheme = self.log.policy().privacy.scheme;
        if let Some(placed) = by_itself(scheme) {
            return Ok(placed);
        }
        let (realm, copies) = self.count_in(&mut epoch, scheme, fingerprints, now)?;
        let tags = if copies.is_some() { TagDomain::Counted } else { TagDomain::Apart };
        Ok((Space::within(tenant.domain, realm, tags), copies.unwrap_or_else(firsts)))
    }

    /// Returns the epoch that the batch belongs to, and the copies if the scheme has any.
    fn count_in(
        &self,
        present: &mut Option<Epoch>,
        scheme: Scheme,
        fingerprints: &[Fingerprint],
        now: i64,
    ) -> Result<(RealmId, Option<Vec<CopyId>>)> {
        let keys = self.log.keys();
        let known = match present.take() {
            None => self.take_saved_epoch(&keys, scheme)?,
            known => known,
        };
        let host = &self.log.host;
        if let Some(mut epoch) = known.filter(|it| it.takes(&keys, scheme, fingerprints.len(), now))
            && let Ok(copies) = epoch.count(host, &keys, fingerprints)
        {
            return Ok((present.insert(epoch).realm, copies));
        }
        // The last epoch's most frequent chunks would keep this one's out.
        host.wait_for(&self.frequent).clear();
        let mut epoch = Epoch::begin(host, &keys, scheme, now)?;
        // Only the host's table can fail a new epoch.
        let copies = epoch.count(host, &keys, fingerprints).or(Err(ErrorCode::StorageFailed))?;
        Ok((present.insert(epoch).realm, copies))
    }

    /// Counts a batch under `scheme`, whatever the policy says.
    pub fn count(
        &self,
        scheme: Scheme,
        fingerprints: &[Fingerprint],
        now: i64,
    ) -> Result<(RealmId, Option<Vec<CopyId>>)> {
        self.count_in(&mut self.log.host.wait_for(&self.present), scheme, fingerprints, now)
    }
}
