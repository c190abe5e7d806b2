//! Follows a log that another core writes.

use alloc::sync::Arc;

use super::{Condition, Log, entry, writer::Writer};
use crate::{ErrorCode, Result, custody::newest_header, keys::sealing, require, store::Store};

/// How often a read is tried while the writer's upkeep keeps moving what it needs.
const ATTEMPTS: usize = 16;

impl Writer<'_> {
    /// Reads what the writer has added. [`ErrorCode::Locked`] means that it has changed to keys
    /// which this machine cannot unseal.
    pub(crate) fn refresh(&self) -> Result<()> {
        if self.store.log.is_broken() {
            self.read_log_anew().and_then(|()| self.follow())?;
            self.store.log.set_condition(Condition::Whole);
        }
        let mut refreshed = Ok(());
        // The writer may shorten the log meanwhile, but hardly twice.
        for _ in 0..2 {
            refreshed = match self.apply_new_entries() {
                Err(ErrorCode::Damaged) => self.read_log_anew(),
                applied => applied,
            };
            if refreshed.is_ok() && self.store.log.caches_lag() {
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
        let (Store { host, log, .. }, keys) = (self.store, self.store.keys());
        let (head, last) = (log.head().sequence, entry::last_sequence(host)?);
        if last <= head {
            return Ok(());
        }
        let newest = entry::read(host, &keys, last)?.body;
        // Below the base, a name may hold an entry of a writer that was fenced.
        let goes_on = newest.base <= head + 1 && newest.header_serial <= keys.header.body().serial;
        require(goes_on, ErrorCode::Damaged)?;
        log.suspect_caches();
        (head + 1..=last)
            .try_for_each(|sequence| self.apply(&keys, &entry::read(host, &keys, sequence)?))
    }

    /// As an opening does, but the sessions that are under way go on.
    fn read_log_anew(&self) -> Result<()> {
        let (Store { host, log, directory, .. }, mut keys) = (self.store, self.store.keys());
        let (header, anchor) = newest_header(host)?.ok_or(ErrorCode::Damaged)?;
        require(header.store() == keys.header.store(), ErrorCode::Damaged)?;
        if header.body().serial > keys.header.body().serial {
            keys = Arc::new(sealing::unseal(host, &header)?.ok_or(ErrorCode::Locked)?.keys);
        }
        let state = Log::open(host, &keys, &anchor)?.state.into_inner();
        let sequence = state.head().sequence;
        require(sequence >= log.head().sequence, ErrorCode::RolledBack)?;
        self.store.set_keys(keys);
        *log.state.lock() = state;
        directory.advance(sequence);
        log.suspect_caches();
        Ok(())
    }
}

impl Store {
    /// Whether the log may have entries that this core has not read.
    pub(crate) fn is_behind_writer(&self) -> bool {
        entry::last_sequence(&self.host) != Ok(self.log.head().sequence)
    }

    /// Runs `read`, and again whenever it finds damage and the log then shows that chunks have
    /// moved. Nothing, if the damage has another cause.
    pub(crate) fn behind_writer<T>(
        &self,
        mut read: impl FnMut() -> Result<T>,
    ) -> Result<Option<T>> {
        for _ in 0..ATTEMPTS {
            let version = self.directory.version();
            match read() {
                Err(ErrorCode::Damaged | ErrorCode::StaleCatalog) => self.writer().refresh()?,
                outcome => return outcome.map(Some),
            }
            if self.directory.version() == version {
                break;
            }
        }
        Ok(None)
    }
}
