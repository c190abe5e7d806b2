//! Brings the host's two caches up to the log: the *catalog*, which holds the directory and the
//! snapshot lists, and the tag *index*. Building them from nothing is the same work.

use alloc::vec::Vec;
use core::sync::atomic::Ordering;

use bytes::Bytes;
use sealstore_format::{ErrorCode, ObjectId, Result};
use sealstore_proto::internal::{ContainerTags, LogEntry, UpdateCatalog, UpdateIndex};

use super::Writer;
use crate::{
    directory::CacheCursor, entry::Entry, history::History, snapshots::index::catalog_records,
};

/// The index is rebuilt in small batches, so that the log's writer is never held for long.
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

    /// Like [`Writer::follow`], but skips an index that is far behind if the host will ask later.
    pub(crate) fn follow_briefly(&self) -> Result<bool> {
        self.follow_with(self.log.options.indexes_later)
    }

    fn follow_with(&self, may_skip_index: bool) -> Result<bool> {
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
        if may_skip_index && indexed + NEAR_ENTRIES < self.log.head().sequence {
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
            self.put_list_records(cursor.clone(), &entry?.body)?;
        }
        Ok(())
    }

    /// Writes the list records of `entry` to the catalog, whose cursor stays at `cursor`.
    pub(crate) fn put_list_records(&self, cursor: Bytes, entry: &LogEntry) -> Result<()> {
        let records = catalog_records(self.log, entry)?;
        self.log.host.update_catalog(UpdateCatalog { cursor, records, ..Default::default() })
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
            // This makes readers refuse the catalog until it is whole again.
            self.log.directory.advance(self.log.head().sequence);
            host.update_catalog(UpdateCatalog { clear: true, ..Default::default() })?;
        }
        let (base, entries) = self.entries_after(done);
        for entry in entries {
            let entry = entry?;
            host.update_catalog(UpdateCatalog {
                clear: false,
                cursor: CacheCursor { position: entry.position, base }.encode().into(),
                records: catalog_records(self.log, &entry.body)?,
                segments: self.log.directory.records_after(&entry, base)?,
            })?;
        }
        self.log.directory.set_followed(self.log.head().sequence, done.is_none());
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
            // The containers stay in order, since the index keeps the last one for each tag.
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
