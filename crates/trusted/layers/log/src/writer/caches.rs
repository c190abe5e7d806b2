//! Brings the host's caches up to the log. Building them from nothing is the same work.

use alloc::vec::Vec;
use core::sync::atomic::Ordering;

use bytes::Bytes;
use prost::Message;
use sealstore_format::{ErrorCode, ObjectId, Result, TenantId};
use sealstore_keys::Token;
use sealstore_proto::internal::{
    CatalogRecord, ContainerTags, ListRecord, LogEntry, UpdateCatalog, UpdateIndex,
};

use super::Writer;
use crate::{directory::CacheCursor, entry::Entry, history::History};

/// So that rebuilding the index does not hold the log's writer for long at a time.
const INDEXED_AT_ONCE: usize = 32;
const TABLES_AT_ONCE: usize = 64;
/// An index that lacks no more entries than this is never left for later.
const NEAR_ENTRIES: u64 = 2;

impl Writer<'_> {
    /// Brings the catalog up to the log, and the index some way. Returns whether the index has
    /// further to go. An index that fails is no error, since it merely finds fewer duplicates.
    pub fn follow(&self) -> Result<bool> {
        self.follow_with(false)
    }

    /// Likewise, but passes over an index that is far behind if the host will ask for that later.
    pub(crate) fn follow_briefly(&self) -> Result<bool> {
        self.follow_with(self.log.options.indexes_later)
    }

    fn follow_with(&self, leaves_far_index: bool) -> Result<bool> {
        self.log.directory.suspect_caches();
        let cursors = self.log.host.cursors()?;
        let followed = CacheCursor::decode(&cursors.catalog).map_or(0, |it| it.position.sequence);
        if followed > self.log.head().sequence && !self.log.is_behind_writer() {
            self.log.suspects.add_lost_end();
        }
        match self.follow_catalog(self.in_this_log(&cursors.catalog)) {
            Err(ErrorCode::StaleCatalog) => self.follow_catalog(None),
            followed => followed,
        }?;
        // Tags change with the key generation, so the index's cursor starts with that.
        let generation = self.log.keys().newest().0.to_be_bytes();
        let index =
            cursors.index.strip_prefix(&generation).and_then(|cursor| self.in_this_log(cursor));
        let indexed = index.map_or(0, |cursor| cursor.position.sequence);
        if leaves_far_index && indexed + NEAR_ENTRIES < self.log.head().sequence {
            return Ok(false);
        }
        let is_behind = if self.log.is_read_only() { Ok(false) } else { self.follow_index(index) };
        self.log.directory.caches_lag.store(is_behind != Ok(false), Ordering::Relaxed);
        Ok(is_behind == Ok(true))
    }

    /// Whether the catalog has every entry of the log.
    pub fn has_followed(&self) -> bool {
        self.log.directory.followed() == self.log.head().sequence
    }

    /// Empties the catalog and fills it from the log.
    pub fn rebuild_catalog(&self) -> Result<()> {
        self.follow_catalog(None).inspect_err(|_| self.log.directory.suspect_caches())
    }

    /// Empties the index, which [`Writer::follow`] then fills.
    pub fn clear_index(&self) -> Result<()> {
        self.log.host.update_index(UpdateIndex { clear: true, ..Default::default() })
    }

    /// Writes all lists again, over what is there, so that readers can go on meanwhile. The
    /// catalog must have followed the log.
    pub(crate) fn refill_lists(&self) -> Result<()> {
        let cursor = self.log.host.cursors()?.catalog;
        for entry in self.entries_after(None).1 {
            let (records, cursor) = (self.catalog_records(&entry?.body)?, cursor.clone());
            self.log.host.update_catalog(UpdateCatalog {
                cursor,
                records,
                ..Default::default()
            })?;
        }
        Ok(())
    }

    pub(crate) fn catalog_records(&self, entry: &LogEntry) -> Result<Vec<CatalogRecord>> {
        let (host, keys) = (&self.log.host, self.log.keys());
        let record = |encoded: &Bytes| {
            let change = ListRecord::decode(encoded.clone()).map_err(|_| ErrorCode::Damaged)?;
            Ok(CatalogRecord {
                shelf: keys.list_tag(TenantId::try_from(&change.tenant)?),
                place: change.place,
                record: keys.encrypt_token(host, Token::CatalogRecord, encoded)?,
                is_first: change.restarts,
            })
        };
        entry.list_records.iter().map(record).collect()
    }

    fn in_this_log(&self, cursor: &[u8]) -> Option<CacheCursor> {
        let cursor =
            CacheCursor::decode(cursor).filter(|it| it.position.sequence >= self.log.base())?;
        History(self.log).contains(cursor.position).ok()?.then_some(cursor)
    }

    /// The base that a cache counts from, and the entries that it lacks.
    fn entries_after(
        &self,
        done: Option<CacheCursor>,
    ) -> (u64, impl ExactSizeIterator<Item = Result<Entry>>) {
        let (log, base) = (self.log, self.log.base());
        let (base, after) =
            done.map_or((base, base.saturating_sub(1)), |it| (it.base, it.position.sequence));
        let befores = after as usize..log.head().sequence as usize;
        (base, befores.map(move |before| History(log).entry(before as u64 + 1)))
    }

    fn follow_catalog(&self, done: Option<CacheCursor>) -> Result<()> {
        let host = &self.log.host;
        if done.is_none() {
            // If the log has a gap, the catalog may be all that is left of the lost entries.
            if self.log.suspects.current().records || !host.cursors()?.catalog.is_empty() {
                self.entries_after(None).1.try_for_each(|entry| entry.map(drop))?;
            }
            // So that readers refuse the catalog until it is whole again.
            self.log.directory.advance(self.log.head().sequence);
            host.update_catalog(UpdateCatalog { clear: true, ..Default::default() })?;
        }
        let (base, entries) = self.entries_after(done);
        for entry in entries {
            let entry = entry?;
            host.update_catalog(UpdateCatalog {
                clear: false,
                cursor: CacheCursor { position: entry.position, base }.encode().into(),
                records: self.catalog_records(&entry.body)?,
                segments: self.log.directory.records_after(&self.log.keys(), &entry, base)?,
            })?;
        }
        self.log.directory.set_followed(self.log.head().sequence);
        self.log.directory.is_rebuilt.fetch_or(done.is_none(), Ordering::SeqCst);
        Ok(())
    }

    fn follow_index(&self, done: Option<CacheCursor>) -> Result<bool> {
        let (host, keys) = (&self.log.host, self.log.keys());
        if done.is_none() {
            self.clear_index()?;
        }
        let (base, mut entries) = self.entries_after(done);
        let (mut batch, mut all) = (Vec::new(), Vec::new());
        while batch.len() < INDEXED_AT_ONCE
            && all.len() < TABLES_AT_ONCE
            && let Some(entry) = entries.next().transpose()?
        {
            let sound = entry.placements(base).filter(|each| !each.is_lost);
            let ids = sound.flat_map(|each| &each.container).map(|name| (&name.id).try_into());
            let ids: Vec<ObjectId> = ids.collect::<Result<_>>()?;
            all.extend_from_slice(&ids);
            batch.push((entry.position, ids));
        }
        let tags = self.log.tags.tags(&keys, all)?;
        for (position, ids) in batch {
            // In order, since the index keeps the last container for each tag.
            let tags = |id: ObjectId| {
                Some(ContainerTags { container: id.into(), tags: tags.get(&id)?.clone() })
            };
            let containers = ids.into_iter().filter_map(tags).collect();
            let cursor = CacheCursor { position, base }.encode();
            let cursor = [keys.newest().0.to_be_bytes().as_slice(), &cursor].concat().into();
            host.update_index(UpdateIndex { clear: false, cursor, containers })?;
        }
        Ok(entries.len() > 0)
    }
}
