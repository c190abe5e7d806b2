//! Follows a log that another core writes.

use alloc::sync::Arc;

use sealstore_format::{ErrorCode, Result, require};
use sealstore_keys::{newest_header, sealing};

use super::Writer;
use crate::{
    entry,
    log::{Condition, Log},
    state::LogState,
};

impl Writer<'_> {
    /// Reads what the writer has added. [`ErrorCode::Locked`] means that it has changed to keys
    /// which this machine cannot unseal.
    pub fn refresh(&self) -> Result<()> {
        if self.log.is_broken() {
            self.read_log_anew().and_then(|()| self.follow())?;
            self.log.set_condition(Condition::Whole);
        }
        let mut refreshed = Ok(());
        // The writer may shorten the log meanwhile, but hardly twice.
        for _ in 0..2 {
            refreshed = match self.apply_new_entries() {
                Err(ErrorCode::Damaged) => self.read_log_anew(),
                applied => applied,
            };
            if refreshed.is_ok() && self.log.directory.caches_lag() {
                refreshed = self.follow().map(drop);
            }
            if refreshed != Err(ErrorCode::Damaged) {
                break;
            }
        }
        refreshed
    }

    /// Fails if the new entries do not simply go on from the head, under the same key header.
    fn apply_new_entries(&self) -> Result<()> {
        let (log @ Log { host, .. }, keys) = (self.log, self.log.keys());
        let (head, last) = (log.head().sequence, entry::last_sequence(host)?);
        if last <= head {
            return Ok(());
        }
        let newest = entry::read(host, &keys, last)?.body;
        // Below the base, an entry may be from a writer that has lost its lease.
        let goes_on = newest.base <= head + 1 && newest.header_serial <= keys.header.body().serial;
        require(goes_on, ErrorCode::Damaged)?;
        log.directory.suspect_caches();
        (head + 1..=last)
            .try_for_each(|sequence| self.apply(&keys, &entry::read(host, &keys, sequence)?))
    }

    /// Reads the key header and the log as opening the store does, but lets sessions go on.
    fn read_log_anew(&self) -> Result<()> {
        let (log @ Log { host, .. }, mut keys) = (self.log, self.log.keys());
        let (header, anchor) = newest_header(host)?.ok_or(ErrorCode::Damaged)?;
        require(header.store() == keys.header.store(), ErrorCode::Damaged)?;
        if header.body().serial > keys.header.body().serial {
            keys = Arc::new(sealing::unseal(host, &header)?.ok_or(ErrorCode::Locked)?.keys);
        }
        let state = LogState::load(host, &keys, &anchor)?;
        let sequence = state.head().sequence;
        require(sequence >= log.head().sequence, ErrorCode::RolledBack)?;
        *log.keys.lock() = keys;
        *log.state.lock() = state;
        log.directory.advance(sequence);
        log.directory.suspect_caches();
        Ok(())
    }
}
