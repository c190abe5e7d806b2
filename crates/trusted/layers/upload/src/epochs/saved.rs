//! Carries the epoch over a clean stop, and over nothing else.
//!
//! The counts go to the host, encrypted under a fresh salt, and then the log records that salt.
//! Before they are used again, the log records that they are taken. So a crash leaves none to go
//! back to.

use alloc::vec::Vec;

use bytes::Bytes;
use sealstore_authority::privacy::{self, Scheme};
use sealstore_counting::Counter;
use sealstore_format::{ErrorCode, Generation, RealmId, Result, TAG_BYTES, require};
use sealstore_keys::Keys;
use sealstore_log::Change;
use sealstore_proto::internal::{CountTable, SavedEpoch, WriteCounts};

use super::{Epochs, epoch::Epoch};

/// The last page is filled up, so the host learns the number of counts only roughly.
const PAGE_BYTES: usize = 64 << 10;
const PAGES_PER_CALL: usize = 16;
const APPEND_ATTEMPTS: usize = 3;

impl Epochs {
    /// Saves the epoch, if this core has counted anything. It may go on counting afterwards.
    pub fn save(&self) -> Result<()> {
        let mut present = self.log.host.wait_for(&self.present);
        let Some(epoch) = present.take() else { return Ok(()) };
        let (keys, salt) = (self.log.keys(), self.log.host.random::<32>()?);
        if epoch.generation != keys.newest() {
            return Ok(());
        }
        let counts = epoch.counter.map(Counter::save).unwrap_or_default();
        let pages = self.write_pages(&keys, epoch.realm, &salt, &counts)?;
        // The table is synced, since one that is half written would break the scheme's bound. One
        // that is lost in a power cut only costs space.
        let (table, clear) = (CountTable::Overflow.into(), !epoch.has_overflow);
        let sync = WriteCounts { table, clear, sync: true, ..Default::default() };
        self.log.host.write_counts(sync)?;
        let saved = SavedEpoch {
            realm: epoch.realm.into(),
            scheme: privacy::to_wire(&epoch.scheme.into()),
            key_generation: epoch.generation.0,
            began: epoch.began,
            chunks: epoch.chunks,
            has_overflow: epoch.has_overflow,
            salt: Bytes::copy_from_slice(&salt),
            pages,
        };
        self.log.writer().append(record(saved))
    }

    fn write_pages(&self, keys: &Keys, realm: RealmId, salt: &[u8], counts: &[u8]) -> Result<u32> {
        let (cipher, mut pages) = (keys.counts_cipher(CountTable::Saved, realm, salt)?, 0);
        let table = CountTable::Saved.into();
        let mut write = WriteCounts { table, clear: true, ..Default::default() };
        for bytes in counts.chunks(PAGE_BYTES) {
            if write.slots.len() == PAGES_PER_CALL {
                let next = WriteCounts { table, ..Default::default() };
                self.log.host.write_counts(core::mem::replace(&mut write, next))?;
            }
            let mut page = Vec::with_capacity(PAGE_BYTES + TAG_BYTES);
            page.extend_from_slice(bytes);
            page.resize(PAGE_BYTES, 0);
            write.slots.push(pages.into());
            write.values.push(cipher.encrypt(pages, page)?);
            pages += 1;
        }
        self.log.host.write_counts(WriteCounts { sync: true, ..write }).map(|()| pages)
    }

    /// The epoch that the last clean stop left, unless anything is wrong with it.
    pub(crate) fn take_saved_epoch(&self, keys: &Keys, scheme: Scheme) -> Result<Option<Epoch>> {
        for _ in 0..APPEND_ATTEMPTS {
            let writer = self.log.writer();
            let Some(saved) = self.log.saved_epoch() else { return Ok(None) };
            match writer.append(record(SavedEpoch::default())) {
                Err(ErrorCode::Conflict) => continue,
                taken => taken?,
            }
            drop(writer);
            return Ok(self.load_epoch(keys, scheme, &saved).ok());
        }
        Err(ErrorCode::Conflict)
    }

    fn load_epoch(&self, keys: &Keys, scheme: Scheme, saved: &SavedEpoch) -> Result<Epoch> {
        let realm = RealmId::try_from(&saved.realm)?;
        let generation = Generation(saved.key_generation);
        let is_current = saved.scheme == privacy::to_wire(&scheme.into());
        require(is_current && generation == keys.newest(), ErrorCode::Conflict)?;
        let cipher = keys.counts_cipher(CountTable::Saved, realm, &saved.salt)?;
        let mut counts = Vec::new();
        for first in (0..saved.pages).step_by(PAGES_PER_CALL) {
            let pages = (first..saved.pages).take(PAGES_PER_CALL);
            let slots = pages.clone().map(Into::into).collect();
            for (page, stored) in pages.zip(self.log.host.read_counts(CountTable::Saved, slots)?) {
                counts.extend_from_slice(&cipher.decrypt(page, &stored)?);
            }
        }
        let counter = match scheme {
            Scheme::Counted { method, counters } => {
                Some(Counter::load(method, counters as usize, &counts).ok_or(ErrorCode::Damaged)?)
            }
            _ => None,
        };
        let SavedEpoch { began, chunks, has_overflow, .. } = *saved;
        Ok(Epoch { realm, scheme, generation, began, chunks, counter, has_overflow })
    }
}

fn record(epoch: SavedEpoch) -> Change {
    Change { epoch: Some(epoch), leaves_reserve: true, ..Default::default() }
}
