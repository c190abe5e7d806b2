//! Reads chunks back: tables, then frames, then deltas.

mod cache;
mod frames;
mod segment;

use alloc::{sync::Arc, vec::Vec};

use bytes::Bytes;
use hashbrown::HashMap;

pub(crate) use self::{cache::Cache, segment::Segment};
use crate::{
    ErrorCode, Result,
    container::{Encoding, Record, read_table},
    ids::{ChunkId, Fingerprint, Run, SegmentId},
    require,
    store::Store,
};

const TABLES_PER_CALL: usize = 16;

/// The records of an upload's own recent segments, by ordinal, which the host may not know yet.
pub(crate) type OwnSegments = HashMap<SegmentId, Vec<Arc<Record>>>;

#[derive(Clone, Copy)]
pub(crate) struct Reader<'a> {
    store: &'a Store,
    own: Option<&'a OwnSegments>,
}

impl<'a> Reader<'a> {
    pub(crate) fn new(store: &'a Store) -> Self {
        Self { store, own: None }
    }

    pub(crate) fn with_own(store: &'a Store, own: &'a OwnSegments) -> Self {
        Self { store, own: Some(own) }
    }

    /// Calls `visit` once with each of these segments that can be read, fetching in batches.
    pub(crate) fn visit_segments(
        self,
        ids: impl IntoIterator<Item = SegmentId>,
        mut visit: impl FnMut(SegmentId, &Arc<Segment>),
    ) -> Result<()> {
        let mut ids: Vec<_> = ids.into_iter().collect();
        ids.sort_unstable();
        ids.dedup();
        let cache = &self.store.cache.segments;
        ids.retain(|id| cache.get(id).map(|segment| visit(*id, &segment)).is_none());
        for batch in ids.chunks(TABLES_PER_CALL) {
            let keys = self.store.keys();
            let found = self
                .store
                .host
                .read_segments(batch)
                .inspect_err(|_| self.store.log.suspect_caches())?;
            for (&id, tails) in batch.iter().zip(found) {
                // A table that fails authentication is as good as missing.
                let tables = tails.parts.iter().filter_map(|tail| read_table(&keys, id, tail).ok());
                let segment = Segment::new(tables.flatten().collect());
                if !segment.records().is_empty() {
                    let bytes = segment.bytes();
                    visit(id, &cache.insert(id, Arc::new(segment), bytes));
                }
            }
        }
        Ok(())
    }

    /// The record of a chunk that may not exist.
    pub(crate) fn find(self, id: ChunkId) -> Result<Option<Arc<Record>>> {
        if let Some(records) = self.own.and_then(|own| own.get(&id.segment)) {
            return Ok(records.get(id.ordinal as usize).cloned());
        }
        if let Some(segment) = self.store.cache.segments.get(&id.segment) {
            return Ok(segment.get(id.ordinal).cloned());
        }
        let mut found = None;
        self.visit_segments([id.segment], |_, segment| found = segment.get(id.ordinal).cloned())?;
        Ok(found)
    }

    pub(crate) fn record(self, id: ChunkId) -> Result<Arc<Record>> {
        self.find(id)?.ok_or(ErrorCode::Damaged)
    }

    /// The records of all these runs, in order.
    pub(crate) fn records(self, runs: &[Run]) -> Result<Vec<Arc<Record>>> {
        let is_stored = |id: &SegmentId| !self.own.is_some_and(|own| own.contains_key(id));
        self.visit_segments(runs.iter().map(|run| run.first.segment).filter(is_stored), |_, _| {})?;
        runs.iter().flat_map(|run| run.ids()).map(|id| self.record(id)).collect()
    }

    /// A chunk's bytes, checked against its fingerprint.
    pub(crate) fn verified(self, record: &Record) -> Result<Bytes> {
        let content = self.content(record)?;
        require(Fingerprint::of(&content) == record.row.fingerprint, ErrorCode::Damaged)?;
        Ok(content)
    }

    /// A chunk's bytes, from authenticated frames.
    pub(crate) fn content(self, record: &Record) -> Result<Bytes> {
        let Encoding::Delta { base, depth } = record.row.encoding else {
            return self.encoded(record);
        };
        if let Some(content) = self.store.cache.chunks.get(&(record.frame.serial, record.offset)) {
            return Ok(content);
        }
        let (keys, mut parts) = (self.store.keys(), Vec::new());
        for id in base.ids() {
            let part = self.record(id)?;
            // Depths fall along every chain, so none can be a cycle.
            require(part.row.encoding.depth() < depth, ErrorCode::Damaged)?;
            require(
                keys.may_build_on(record.frame.generation, part.frame.generation),
                ErrorCode::Damaged,
            )?;
            parts.push(self.base_content(&part)?);
        }
        let base = if let [only] = parts.as_slice() { only.clone() } else { parts.concat().into() };
        let mut content = Vec::with_capacity(record.row.length as usize);
        sealstore_delta::decode(
            &base,
            &self.encoded(record)?,
            record.row.length as usize,
            &mut content,
        )
        .map_err(|_| ErrorCode::Damaged)?;
        Ok(content.into())
    }

    /// Like [`Reader::content`], and keeps a decoded delta for the next chunk that builds on it.
    pub(crate) fn base_content(self, record: &Record) -> Result<Bytes> {
        let content = self.content(record)?;
        if record.row.encoding.depth() > 0 {
            self.store.cache.chunks.insert(
                (record.frame.serial, record.offset),
                content.clone(),
                content.len(),
            );
        }
        Ok(content)
    }

    /// `records` and all that they build on, each once.
    pub(crate) fn with_bases(self, records: &[Arc<Record>]) -> Result<Vec<Arc<Record>>> {
        let mut seen: hashbrown::HashSet<ChunkId> =
            records.iter().map(|record| record.row.id).collect();
        let (mut all, mut level) = (Vec::new(), records.to_vec());
        for _ in 0..=crate::container::MAX_DELTA_DEPTH {
            let runs: Vec<Run> =
                level.iter().filter_map(|record| record.row.encoding.base()).collect();
            all.append(&mut level);
            if runs.is_empty() {
                return Ok(all);
            }
            level = self.records(&runs)?;
            level.retain(|record| seen.insert(record.row.id));
        }
        Err(ErrorCode::Damaged)
    }
}
