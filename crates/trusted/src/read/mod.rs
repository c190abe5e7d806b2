//! Reads chunks back: the directory, then tables, then frames, then deltas.

mod cache;
mod chains;
mod frames;
mod table;

use alloc::{sync::Arc, vec::Vec};

use sealstore_proto::internal::Part;

pub(crate) use self::{
    cache::{Budgeted, Cache, MIN_CACHE_BYTES},
    chains::Chains,
    frames::ReadAhead,
    table::Table,
};
use crate::{
    ErrorCode, Result,
    container::{Record, Tier, read_table},
    directory::{Home, Places, Version},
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

    /// Whether it has the places of all segments, from the log itself.
    fn has_all_places(&self) -> bool {
        false
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Reader<'a> {
    store: &'a Store,
    overlay: Option<&'a dyn Overlay>,
    cache: &'a Cache,
    heals: bool,
}

impl<'a> Reader<'a> {
    pub(crate) fn new(store: &'a Store) -> Self {
        Self { store, overlay: None, cache: &store.cache, heals: false }
    }

    pub(crate) fn with(store: &'a Store, overlay: &'a dyn Overlay) -> Self {
        Self { overlay: Some(overlay), ..Self::new(store) }
    }

    /// Passes the store's cache by, which may hold what the disk no longer does.
    pub(crate) fn through(self, cache: &'a Cache) -> Self {
        Self { cache, ..self }
    }

    /// Where a chunk cannot be read, takes another with the same label. Not for whoever
    /// would go on to build on the chunk.
    pub(crate) fn healing(self) -> Self {
        Self { heals: true, ..self }
    }

    pub(crate) fn store(self) -> &'a Store {
        self.store
    }

    /// Whether it goes by the host's catalog, which may lack a chunk that exists.
    pub(crate) fn uses_catalog(self) -> bool {
        !self.overlay.is_some_and(Overlay::has_all_places)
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
        let (mut ids, cache) = (distinct(ids), &self.cache.tables);
        ids.retain(|id| cache.get(id).map(|table| visit(*id, &table)).is_none());
        if self.store.is_far
            && let Some(later @ [_, ..]) = ids.get(TABLES_PER_CALL..)
        {
            self.store.host.prefetch(&[], later).ok();
        }
        for batch in ids.chunks(TABLES_PER_CALL) {
            for (&id, tail) in batch.iter().zip(self.store.host.read_tables(batch)?) {
                // A table that fails authentication is as good as missing.
                if let Ok(table) = self.open_table(id, &tail) {
                    visit(id, &table);
                }
            }
        }
        Ok(())
    }

    /// The table in a container's `tail`, which is then in the cache.
    pub(crate) fn open_table(self, id: ObjectId, tail: &Part) -> Result<Arc<Table>> {
        let table = Table::new(read_table(&self.store.keys(), id, tail)?, tail.payload.len());
        let bytes = table.bytes();
        Ok(self.cache.tables.insert(id, Arc::new(table), bytes))
    }

    pub(crate) fn table(self, id: ObjectId) -> Result<Arc<Table>> {
        let mut found = self.cache.tables.get(&id);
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

    /// Where a chunk lies, if it exists and the log knows it.
    pub(crate) fn home(self, id: ChunkId) -> Result<Option<Home>> {
        let mut found = self.known_places(id.segment)?;
        if found.is_none() {
            self.store.load_places(&[id.segment], |_, places| found = Some(places))?;
        }
        Ok(found.and_then(|places| places.of(id.ordinal)))
    }

    /// Whether a chunk exists and is not known to be lost.
    pub(crate) fn is_sound(self, id: ChunkId) -> Result<bool> {
        Ok(self.own(id).is_some() || self.home(id)?.is_some_and(|home| !home.is_lost))
    }

    fn own(self, id: ChunkId) -> Option<Arc<Record>> {
        self.overlay?.record(id)
    }

    /// The record of a chunk that may not exist.
    pub(crate) fn find(self, id: ChunkId) -> Result<Option<Arc<Record>>> {
        if let Some(own) = self.own(id) {
            return Ok(Some(own));
        }
        let Some(Home { container, .. }) = self.home(id)? else { return Ok(None) };
        let table = self.table(container).inspect_err(|&error| self.blame(id, container, error))?;
        Ok(table.starting_at(id).first().cloned().map(Arc::new))
    }

    /// Makes a container a suspect if a chunk could not be read from it. That is no news if the
    /// chunk has moved meanwhile, or is known to be lost.
    fn blame(self, id: ChunkId, container: ObjectId, error: ErrorCode) {
        if error == ErrorCode::Damaged
            && self.home(id) == Ok(Some(Home { container, is_lost: false }))
        {
            self.store.suspect_container(container);
        }
    }

    fn blame_record(self, record: &Record, error: ErrorCode) {
        if let Some(place) = record.frame.place() {
            self.blame(record.row.id, place.container, error);
        }
    }

    /// The chunk that is likely to follow this one in a snapshot. Upkeep lays a newest snapshot out
    /// in its order, which after many edits is no longer that of its ids.
    pub(crate) fn follower(self, id: ChunkId) -> ChunkId {
        let laid_out = || {
            let home = self.home(id).ok().flatten().filter(|_| self.own(id).is_none())?;
            let table = self.table(home.container).ok()?;
            let [own, next, ..] = table.starting_at(id) else { return None };
            (own.frame.lane.tier == Tier::Newest).then_some(next.row.id)
        };
        laid_out().unwrap_or(id.next())
    }

    pub(crate) fn record(self, id: ChunkId) -> Result<Arc<Record>> {
        self.find(id)?.ok_or(ErrorCode::Damaged)
    }

    /// The records of all these runs, in order.
    pub(crate) fn records(self, runs: &[Run]) -> Result<Vec<Arc<Record>>> {
        self.find_all(runs)?.into_iter().map(|record| record.ok_or(ErrorCode::Damaged)).collect()
    }

    /// Likewise, with none for a chunk that does not exist or whose table cannot be read.
    pub(crate) fn find_all(self, runs: &[Run]) -> Result<Vec<Option<Arc<Record>>>> {
        self.load_places(runs.iter().filter(|run| run.count > 0).map(|run| run.first.segment))?;
        let (mut records, mut wanted) = (Vec::new(), Vec::new());
        for id in runs.iter().flat_map(|run| run.ids()) {
            let own = self.own(id);
            if own.is_none() {
                wanted.extend(self.home(id)?.map(|home| (home.container, id, records.len())));
            }
            records.push(own);
        }
        wanted.sort_unstable_by_key(|(container, ..)| *container);
        self.visit_tables(wanted.iter().map(|(container, ..)| *container), |container, table| {
            let rest = wanted.iter().skip(wanted.partition_point(|each| each.0 < container));
            for &(_, id, place) in rest.take_while(|each| each.0 == container) {
                if let Some(record) = records.get_mut(place) {
                    *record = table.starting_at(id).first().cloned().map(Arc::new);
                }
            }
        })?;
        for (container, id, place) in wanted {
            if records.get(place).is_some_and(Option::is_none) {
                self.blame(id, container, ErrorCode::Damaged);
            }
        }
        Ok(records)
    }
}

/// Turns damage into an absence, and leaves any other failure one.
pub(crate) fn unless_damaged<T>(read: Result<T>) -> Result<Option<T>> {
    match read {
        Err(ErrorCode::Damaged) => Ok(None),
        read => read.map(Some),
    }
}

fn distinct<T: Ord>(items: impl IntoIterator<Item = T>) -> Vec<T> {
    let mut items: Vec<_> = items.into_iter().collect();
    items.sort_unstable();
    items.dedup();
    items
}
