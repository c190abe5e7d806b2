//! Brings the host's caches up to the log. Building them from nothing is the same work.

use alloc::{collections::BTreeMap, vec::Vec};
use core::sync::atomic::Ordering;

use bytes::Bytes;
use prost::Message;
use sealstore_proto::internal::{
    CatalogRecord, ContainerTags, LogEntry, ShelfChange, UpdateCatalog, UpdateIndex,
};

use super::{
    entry::{Entry, Position},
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
const INDEXED_AT_ONCE: usize = 32;
const TABLES_AT_ONCE: usize = 64;
/// An index that lacks no more entries than this is never left for later.
const NEAR_ENTRIES: u64 = 2;

/// How far a cache has followed the log, and from which base.
#[derive(Clone, Copy)]
pub(crate) struct Cursor {
    pub(crate) position: Position,
    base: u64,
}

impl Cursor {
    fn encode(&self) -> Vec<u8> {
        [self.base.to_be_bytes().as_slice(), &self.position.encode()].concat()
    }

    pub(crate) fn decode(bytes: &[u8]) -> Option<Self> {
        let (base, position) = bytes.split_first_chunk()?;
        Some(Self { base: u64::from_be_bytes(*base), position: Position::decode(position)? })
    }
}

impl Writer<'_> {
    /// Brings the catalog up to the log, and the index some way. Returns whether the index has
    /// further to go. An index that fails is no error, since it merely finds fewer duplicates.
    pub(crate) fn follow(&self) -> Result<bool> {
        self.follow_with(false)
    }

    /// Likewise, but passes over an index that is far behind if the host will ask for that later.
    pub(super) fn follow_briefly(&self) -> Result<bool> {
        self.follow_with(self.store.indexes_later)
    }

    fn follow_with(&self, leaves_far_index: bool) -> Result<bool> {
        self.store.log.suspect_caches();
        let cursors = self.store.host.cursors()?;
        let followed = Cursor::decode(&cursors.catalog).map_or(0, |it| it.position.sequence);
        if followed > self.store.log.head().sequence && !self.store.is_behind_writer() {
            self.store.suspect_end();
        }
        match self.follow_catalog(self.in_this_log(&cursors.catalog)) {
            Err(ErrorCode::StaleCatalog) => self.follow_catalog(None),
            followed => followed,
        }?;
        // Tags change with the key generation, so the index's cursor starts with that.
        let generation = self.store.keys().newest().0.to_be_bytes();
        let index =
            cursors.index.strip_prefix(&generation).and_then(|cursor| self.in_this_log(cursor));
        let indexed = index.map_or(0, |cursor| cursor.position.sequence);
        if leaves_far_index && indexed + NEAR_ENTRIES < self.store.log.head().sequence {
            return Ok(false);
        }
        let is_behind = if self.store.is_read_only { Ok(false) } else { self.follow_index(index) };
        self.store.log.caches_lag.store(is_behind != Ok(false), Ordering::Relaxed);
        Ok(is_behind == Ok(true))
    }

    /// Whether the catalog has every entry of the log.
    pub(crate) fn has_followed(&self) -> bool {
        self.store.directory.followed() == self.store.log.head().sequence
    }

    /// Empties the catalog and fills it from the log.
    pub(crate) fn rebuild_catalog(&self) -> Result<()> {
        self.follow_catalog(None).inspect_err(|_| self.store.log.suspect_caches())
    }

    /// Empties the index, which [`Writer::follow`] then fills.
    pub(crate) fn clear_index(&self) -> Result<()> {
        self.store.host.update_index(UpdateIndex { clear: true, ..Default::default() })
    }

    /// Writes all shelves again, over what is there, so that readers can go on meanwhile. The
    /// catalog must have followed the log.
    pub(super) fn refill_shelves(&self) -> Result<()> {
        let cursor = self.store.host.cursors()?.catalog;
        for entry in self.entries_after(None).1 {
            let (records, cursor) = (self.shelf_records(&entry?.body)?, cursor.clone());
            self.store.host.update_catalog(UpdateCatalog {
                cursor,
                records,
                ..Default::default()
            })?;
        }
        Ok(())
    }

    pub(super) fn shelf_records(&self, entry: &LogEntry) -> Result<Vec<CatalogRecord>> {
        let (host, keys) = (&self.store.host, self.store.keys());
        let record = |encoded: &Bytes| {
            let change = ShelfChange::decode(encoded.clone()).map_err(|_| ErrorCode::Damaged)?;
            Ok(CatalogRecord {
                shelf: keys.shelf_tag(TenantId::try_from(&change.tenant)?),
                place: change.place,
                record: keys.seal_token(host, Token::CatalogRecord, encoded)?,
                is_first: change.restarts,
            })
        };
        entry.shelf_changes.iter().map(record).collect()
    }

    fn in_this_log(&self, cursor: &[u8]) -> Option<Cursor> {
        let cursor =
            Cursor::decode(cursor).filter(|it| it.position.sequence >= self.store.log.base())?;
        self.store.log_contains(cursor.position).ok()?.then_some(cursor)
    }

    /// The base that a cache counts from, and the entries that it lacks.
    fn entries_after(
        &self,
        done: Option<Cursor>,
    ) -> (u64, impl ExactSizeIterator<Item = Result<Entry>>) {
        let (store, base) = (self.store, self.store.log.base());
        let (base, after) =
            done.map_or((base, base.saturating_sub(1)), |it| (it.base, it.position.sequence));
        let befores = after as usize..store.log.head().sequence as usize;
        (base, befores.map(move |before| store.entry(before as u64 + 1)))
    }

    fn follow_catalog(&self, done: Option<Cursor>) -> Result<()> {
        let host = &self.store.host;
        if done.is_none() {
            // If the log has a gap, the catalog may be all that is left of the lost entries.
            if self.store.suspicion().records || !host.cursors()?.catalog.is_empty() {
                self.entries_after(None).1.try_for_each(|entry| entry.map(drop))?;
            }
            // So that readers refuse the catalog until it is whole again.
            self.store.directory.advance(self.store.log.head().sequence);
            host.update_catalog(UpdateCatalog { clear: true, ..Default::default() })?;
        }
        let (base, entries) = self.entries_after(done);
        for entry in entries {
            let entry = entry?;
            host.update_catalog(UpdateCatalog {
                clear: false,
                cursor: Cursor { position: entry.position, base }.encode().into(),
                records: self.shelf_records(&entry.body)?,
                segments: self.store.directory_update(&entry, base)?,
            })?;
        }
        self.store.directory.set_followed(self.store.log.head().sequence);
        self.store.directory.is_rebuilt.fetch_or(done.is_none(), Ordering::SeqCst);
        Ok(())
    }

    fn follow_index(&self, done: Option<Cursor>) -> Result<bool> {
        let (host, keys) = (&self.store.host, self.store.keys());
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
        let mut tags = BTreeMap::new();
        Reader::new(self.store).visit_tables(all, |id, table| {
            tags.insert(id, index::tags(&keys, table));
        })?;
        for (position, ids) in batch {
            // In order, since the index keeps the last container for each tag.
            let tags = |id: ObjectId| {
                Some(ContainerTags { container: id.into(), tags: tags.get(&id)?.clone() })
            };
            let containers = ids.into_iter().filter_map(tags).collect();
            let cursor = Cursor { position, base }.encode();
            let cursor = [keys.newest().0.to_be_bytes().as_slice(), &cursor].concat().into();
            host.update_index(UpdateIndex { clear: false, cursor, containers })?;
        }
        Ok(entries.len() > 0)
    }
}
