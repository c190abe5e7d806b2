//! Brings the host's caches up to the log. Building them from nothing is the same work.

use alloc::vec::Vec;
use core::sync::atomic::Ordering;

use prost::Message;
use sealstore_proto::internal::{
    CatalogRecord, ContainerTags, LogEntry, ShelfChange, UpdateCatalog, UpdateIndex,
};

use super::{
    entry::{self, Entry, Position},
    writer::Writer,
};
use crate::{
    ErrorCode, Result,
    ids::{ObjectId, TenantId},
    index,
    keys::Token,
    read::Reader,
};

/// So that rebuilding the index does not hold the log's writer for long at a time.
const INDEXED_AT_ONCE: u64 = 32;

impl Writer<'_> {
    /// Brings the catalog up to the log, and the index some way. Returns whether the index has
    /// further to go. An index that fails is no error, since it merely finds fewer duplicates.
    pub(crate) fn follow(&self) -> Result<bool> {
        self.store.log.suspect_caches();
        let cursors = self.store.host.cursors()?;
        match self.follow_catalog(self.in_this_log(&cursors.catalog)) {
            Err(ErrorCode::StaleCatalog) => self.follow_catalog(None),
            followed => followed,
        }?;
        // Tags change with the key generation, so the index's cursor starts with that.
        let generation = self.store.keys().newest().0.to_be_bytes();
        let index =
            cursors.index.strip_prefix(&generation).and_then(|cursor| self.in_this_log(cursor));
        let is_behind = if self.store.is_read_only { Ok(false) } else { self.follow_index(index) };
        self.store.log.caches_lag.store(is_behind != Ok(false), Ordering::Relaxed);
        Ok(is_behind == Ok(true))
    }

    /// Writes all shelves again, over what is there, so that readers can go on meanwhile. The
    /// catalog must have followed the log.
    pub(super) fn refill_shelves(&self) -> Result<()> {
        let cursor = bytes::Bytes::from(self.store.log.head().encode());
        for entry in self.entries_after(None) {
            let (records, cursor) = (self.shelf_records(&entry?.body)?, cursor.clone());
            self.store.host.update_catalog(UpdateCatalog {
                cursor,
                records,
                ..Default::default()
            })?;
        }
        Ok(())
    }

    fn shelf_records(&self, entry: &LogEntry) -> Result<Vec<CatalogRecord>> {
        let (host, keys, encoded) = (&self.store.host, self.store.keys(), &entry.shelf_change);
        if encoded.is_empty() {
            return Ok(Vec::new());
        }
        let change = ShelfChange::decode(encoded.clone()).map_err(|_| ErrorCode::Damaged)?;
        Ok(alloc::vec![CatalogRecord {
            shelf: keys.shelf_tag(TenantId::try_from(&change.tenant)?),
            place: change.place,
            record: keys.seal_token(host, Token::CatalogRecord, encoded)?,
        }])
    }

    fn in_this_log(&self, cursor: &[u8]) -> Option<u64> {
        let position = Position::decode(cursor)?;
        self.store.log_contains(position).ok()?.then_some(position.sequence)
    }

    fn entries_after(&self, sequence: Option<u64>) -> impl Iterator<Item = Result<Entry>> {
        let (store, keys) = (self.store, self.store.keys());
        (sequence.unwrap_or(0)..store.log.head().sequence)
            .map(move |before| entry::read(&store.host, &keys, before + 1))
    }

    fn follow_catalog(&self, done: Option<u64>) -> Result<()> {
        let host = &self.store.host;
        if done.is_none() {
            host.update_catalog(UpdateCatalog { clear: true, ..Default::default() })?;
        }
        for entry in self.entries_after(done) {
            let Entry { position, body, .. } = entry?;
            host.update_catalog(UpdateCatalog {
                clear: false,
                cursor: position.encode().into(),
                records: self.shelf_records(&body)?,
                segments: self.store.directory_update(&body)?,
            })?;
        }
        Ok(())
    }

    fn follow_index(&self, done: Option<u64>) -> Result<bool> {
        let (host, keys) = (&self.store.host, self.store.keys());
        if done.is_none() {
            host.update_index(UpdateIndex { clear: true, ..Default::default() })?;
        }
        for entry in self.entries_after(done).take(INDEXED_AT_ONCE as usize) {
            let Entry { position, body, .. } = entry?;
            let mut containers = Vec::new();
            // One by one and in order, since the index keeps the last container for each tag.
            for name in body.added.iter().chain(&body.moved).flat_map(|each| &each.container) {
                Reader::new(self.store).visit_tables(
                    [ObjectId::try_from(&name.id)?],
                    |id, table| {
                        let tags = index::tags(&keys, table);
                        containers.push(ContainerTags { container: id.into(), tags });
                    },
                )?;
            }
            let cursor =
                [keys.newest().0.to_be_bytes().as_slice(), &position.encode()].concat().into();
            host.update_index(UpdateIndex { clear: false, cursor, containers })?;
        }
        Ok(self.store.log.head().sequence - done.unwrap_or(0) > INDEXED_AT_ONCE)
    }
}
