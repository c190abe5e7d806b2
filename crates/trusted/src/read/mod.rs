//! Reads chunks back: the directory, then tables, then frames, then deltas.

mod cache;
mod chains;
mod frames;
mod table;

use alloc::{sync::Arc, vec::Vec};

pub(crate) use self::{
    cache::{Budgeted, Cache},
    chains::Chains,
    frames::ReadAhead,
    table::Table,
};
use crate::{
    ErrorCode, Result,
    container::{Record, read_table},
    directory::{Places, Version},
    ids::{ChunkId, ObjectId, Run, SegmentId},
    store::Store,
};

const TABLES_PER_CALL: usize = 16;

/// What a writer of chunks knows better than the host does.
pub(crate) trait Overlay: Sync {
    /// Its own record of a chunk, which the log may not have yet.
    fn record(&self, id: ChunkId) -> Option<Arc<Record>>;

    /// Where a segment's chunks lie, if the host's catalog is not to be asked.
    fn places(&self, id: SegmentId) -> Result<Option<Arc<Places>>>;
}

#[derive(Clone, Copy)]
pub(crate) struct Reader<'a> {
    store: &'a Store,
    overlay: Option<&'a dyn Overlay>,
}

impl<'a> Reader<'a> {
    pub(crate) fn new(store: &'a Store) -> Self {
        Self { store, overlay: None }
    }

    pub(crate) fn with(store: &'a Store, overlay: &'a dyn Overlay) -> Self {
        Self { store, overlay: Some(overlay) }
    }

    pub(crate) fn version(self) -> Version {
        self.store.directory.version()
    }

    /// Calls `visit` once with each of these tables that can be read, fetching in batches.
    pub(crate) fn visit_tables(
        self,
        ids: impl IntoIterator<Item = ObjectId>,
        mut visit: impl FnMut(ObjectId, &Arc<Table>),
    ) -> Result<()> {
        let (mut ids, cache) = (distinct(ids), &self.store.cache.tables);
        ids.retain(|id| cache.get(id).map(|table| visit(*id, &table)).is_none());
        for batch in ids.chunks(TABLES_PER_CALL) {
            let keys = self.store.keys();
            for (&id, tail) in batch.iter().zip(self.store.host.read_tables(batch)?) {
                // A table that fails authentication is as good as missing.
                if let Ok(frames) = read_table(&keys, id, &tail) {
                    let table = Table::new(frames, tail.payload.len());
                    let bytes = table.bytes();
                    visit(id, &cache.insert(id, Arc::new(table), bytes));
                }
            }
        }
        Ok(())
    }

    pub(crate) fn table(self, id: ObjectId) -> Result<Arc<Table>> {
        let mut found = self.store.cache.tables.get(&id);
        if found.is_none() {
            self.visit_tables([id], |_, table| found = Some(table.clone()))?;
        }
        found.ok_or(ErrorCode::Damaged)
    }

    fn known_places(self, id: SegmentId) -> Result<Option<Arc<Places>>> {
        let own = self.overlay.map(|overlay| overlay.places(id)).transpose()?.flatten();
        Ok(own.or_else(|| self.store.directory.cached(id)))
    }

    /// Brings the directory's records of these segments into the cache with one call.
    pub(crate) fn load_places(self, ids: impl IntoIterator<Item = SegmentId>) -> Result<()> {
        let mut ids = distinct(ids);
        ids.retain(|&id| matches!(self.known_places(id), Ok(None)));
        self.store.load_places(&ids, |_, _| {})
    }

    /// The container that holds a chunk, if it exists and the log knows it.
    pub(crate) fn place_of(self, id: ChunkId) -> Result<Option<ObjectId>> {
        let mut found = self.known_places(id.segment)?;
        if found.is_none() {
            self.store.load_places(&[id.segment], |_, places| found = Some(places))?;
        }
        Ok(found.and_then(|places| places.of(id.ordinal)))
    }

    pub(crate) fn exists(self, id: ChunkId) -> Result<bool> {
        Ok(self.own(id).is_some() || self.place_of(id)?.is_some())
    }

    fn own(self, id: ChunkId) -> Option<Arc<Record>> {
        self.overlay?.record(id)
    }

    /// The record of a chunk that may not exist.
    pub(crate) fn find(self, id: ChunkId) -> Result<Option<Arc<Record>>> {
        if let Some(own) = self.own(id) {
            return Ok(Some(own));
        }
        let table = self.place_of(id)?.map(|container| self.table(container)).transpose()?;
        Ok(table.and_then(|table| table.get(id).cloned()))
    }

    pub(crate) fn record(self, id: ChunkId) -> Result<Arc<Record>> {
        self.find(id)?.ok_or(ErrorCode::Damaged)
    }

    /// The records of all these runs, in order.
    pub(crate) fn records(self, runs: &[Run]) -> Result<Vec<Arc<Record>>> {
        self.load_places(runs.iter().map(|run| run.first.segment))?;
        let (mut records, mut wanted) = (Vec::new(), Vec::new());
        for id in runs.iter().flat_map(|run| run.ids()) {
            let own = self.own(id);
            if own.is_none() {
                wanted.push((self.place_of(id)?.ok_or(ErrorCode::Damaged)?, id, records.len()));
            }
            records.push(own);
        }
        wanted.sort_unstable_by_key(|(container, ..)| *container);
        self.visit_tables(wanted.iter().map(|(container, ..)| *container), |container, table| {
            let rest = wanted.iter().skip(wanted.partition_point(|each| each.0 < container));
            for &(_, id, place) in rest.take_while(|each| each.0 == container) {
                if let Some(record) = records.get_mut(place) {
                    *record = table.get(id).cloned();
                }
            }
        })?;
        records.into_iter().map(|record| record.ok_or(ErrorCode::Damaged)).collect()
    }
}

fn distinct<T: Ord>(items: impl IntoIterator<Item = T>) -> Vec<T> {
    let mut items: Vec<_> = items.into_iter().collect();
    items.sort_unstable();
    items.dedup();
    items
}
