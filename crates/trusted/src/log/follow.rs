//! Brings the host's caches up to the log. Building them from nothing is the same work.

use alloc::{vec, vec::Vec};
use core::sync::atomic::Ordering;

use prost::Message;
use sealstore_proto::internal::{
    CatalogRecord, SegmentTags, ShelfChange, UpdateCatalog, UpdateIndex,
};

use super::{
    entry::{self, Entry, Position},
    writer::Writer,
};
use crate::{
    ErrorCode, Result,
    ids::{SegmentId, TenantId},
    keys::{Keys, Token},
    read::{Reader, Segment},
};

/// So that rebuilding the index does not hold the log's writer for long at a time.
const INDEXED_AT_ONCE: u64 = 32;

impl Writer<'_> {
    /// Brings the catalog up to the log, and the index some way. Returns whether the index has
    /// further to go. An index that fails is no error, since it merely finds fewer duplicates.
    pub(super) fn follow(&self) -> Result<bool> {
        self.store.log.suspect_caches();
        let cursors = self.store.host.cursors()?;
        self.follow_catalog(self.in_this_log(&cursors.catalog))?;
        // Tags change with the key generation, so the index's cursor starts with that.
        let generation = self.store.keys().newest().0.to_be_bytes();
        let index =
            cursors.index.strip_prefix(&generation).and_then(|cursor| self.in_this_log(cursor));
        let is_behind = if self.store.is_read_only { Ok(false) } else { self.follow_index(index) };
        self.store.log.caches_lag.store(is_behind != Ok(false), Ordering::Relaxed);
        Ok(is_behind == Ok(true))
    }

    /// Writes the whole catalog again, over what is there, so that readers can go on meanwhile.
    pub(super) fn refill_catalog(&self) -> Result<()> {
        self.store.log.suspect_caches();
        self.follow_catalog(Some(0))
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
        let (host, keys) = (&self.store.host, self.store.keys());
        if done.is_none() {
            host.update_catalog(UpdateCatalog { clear: true, ..Default::default() })?;
        }
        for entry in self.entries_after(done) {
            let Entry { position, body, .. } = entry?;
            let mut records = Vec::new();
            if !body.shelf_change.is_empty() {
                let change = ShelfChange::decode(body.shelf_change.clone())
                    .map_err(|_| ErrorCode::Damaged)?;
                records = vec![CatalogRecord {
                    shelf: keys.shelf_tag(TenantId::try_from(&change.tenant)?),
                    place: change.place,
                    record: keys.seal_token(host, Token::CatalogRecord, &body.shelf_change)?,
                }];
            }
            host.update_catalog(UpdateCatalog {
                clear: false,
                cursor: position.encode().into(),
                records,
                segments: body.segments,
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
            let mut segments = Vec::new();
            // One by one and in order, since the index keeps the last segment for each tag.
            for place in &body.segments {
                Reader::new(self.store).visit_segments(
                    [SegmentId::try_from(&place.segment)?],
                    |id, segment| {
                        segments
                            .push(SegmentTags { segment: id.into(), tags: tags(&keys, segment) });
                    },
                )?;
            }
            let cursor =
                [keys.newest().0.to_be_bytes().as_slice(), &position.encode()].concat().into();
            host.update_index(UpdateIndex { clear: false, cursor, segments })?;
        }
        Ok(self.store.log.head().sequence - done.unwrap_or(0) > INDEXED_AT_ONCE)
    }
}

/// Sorted, so that the host cannot tell which of them belong to one chunk.
fn tags(keys: &Keys, segment: &Segment) -> Vec<u64> {
    let mut tags = Vec::new();
    for record in segment.records() {
        tags.push(keys.fingerprint_tag(&record.row.fingerprint).into());
        let features = record.row.sketch.iter().flat_map(|sketch| sketch.features());
        tags.extend(
            features.map(|feature| u64::from(keys.feature_tag(record.frame.domain, feature))),
        );
    }
    tags.sort_unstable();
    tags.dedup();
    tags
}
