//! Reads chunks back: the directory, then tables, then frames, then deltas.

pub(crate) mod chains;
pub(crate) mod frames;

use alloc::{sync::Arc, vec::Vec};

use sealstore_format::{
    ChunkId, ErrorCode, Home, ObjectId, Places, Result, Run, SegmentId, Tier, distinct,
};
use sealstore_log::Version;
use sealstore_proto::internal::Part;

use crate::{chunk_store::ChunkStore, container_cache::Cache, frame::Record, loaded_table::Table};

/// What a writer of chunks knows better than the host does.
pub trait Overlay: Sync {
    /// Its own record of a chunk, which the log may not have yet.
    fn record(&self, id: ChunkId) -> Option<Arc<Record>>;

    /// Where a segment's chunks lie, if the host's catalog is not to be asked.
    fn places(&self, id: SegmentId) -> Result<Option<Arc<Places>>>;

    /// Whether it has the places of all segments, from the log itself.
    fn has_all_places(&self) -> bool {
        false
    }
}

/// A way to read chunks: through which cache, with which overlay, and whether it heals.
#[derive(Clone, Copy)]
pub struct Reader<'a> {
    pub(crate) chunks: &'a ChunkStore,
    overlay: Option<&'a dyn Overlay>,
    cache: &'a Cache,
    heals: bool,
    blames: bool,
}

impl ChunkStore {
    /// A reader that goes by the host's catalog, through the store's cache.
    pub fn reader(&self) -> Reader<'_> {
        Reader {
            chunks: self,
            overlay: None,
            cache: &self.tables.cache,
            heals: false,
            blames: true,
        }
    }
}

impl<'a> Reader<'a> {
    /// Asks `overlay` before the host.
    pub fn with(self, overlay: &'a dyn Overlay) -> Self {
        Self { overlay: Some(overlay), ..self }
    }

    /// Reads through another cache, since the store's may hold what the disk no longer does.
    pub fn through(self, cache: &'a Cache) -> Self {
        Self { cache, ..self }
    }

    /// Reads a duplicate in place of a damaged chunk. Whoever would go on to build on the chunk
    /// must not use this.
    pub fn healing(self) -> Self {
        Self { heals: true, ..self }
    }

    /// Keeps the damage that it meets to itself. News of damage makes running backups start again,
    /// which a read that nothing depends on must not cause.
    pub fn quiet(self) -> Self {
        Self { blames: false, ..self }
    }

    /// Whether it goes by the host's catalog, which may lack a chunk that exists.
    pub(crate) fn uses_catalog(self) -> bool {
        !self.overlay.is_some_and(Overlay::has_all_places)
    }

    /// The directory's present version.
    pub fn version(self) -> Version {
        self.chunks.log.directory.version()
    }

    /// Calls `visit` once with each of these tables that can be read, fetching in batches.
    pub fn visit_tables(
        self,
        ids: impl IntoIterator<Item = ObjectId>,
        visit: impl FnMut(ObjectId, &Arc<Table>),
    ) -> Result<()> {
        self.chunks.tables.visit(&self.chunks.log.keys(), self.cache, ids, visit)
    }

    /// The table in a container's `tail`, which is then in the cache.
    pub fn open_table(self, id: ObjectId, tail: &Part) -> Result<Arc<Table>> {
        self.cache.add_table(&self.chunks.log.keys(), id, tail)
    }

    /// The table of a container.
    pub fn table(self, id: ObjectId) -> Result<Arc<Table>> {
        let mut found = self.cache.tables.get(&id);
        if found.is_none() {
            self.visit_tables([id], |_, table| found = Some(table.clone()))?;
        }
        found.ok_or(ErrorCode::Damaged)
    }

    fn known_places(self, id: SegmentId) -> Result<Option<Arc<Places>>> {
        let own = self.overlay.map(|overlay| overlay.places(id)).transpose()?.flatten();
        Ok(own.or_else(|| self.chunks.log.directory.cached(id)))
    }

    /// Brings the directory's records of these segments into the cache with one call.
    pub fn load_places(self, ids: impl IntoIterator<Item = SegmentId>) -> Result<()> {
        let mut ids = distinct(ids);
        ids.retain(|&id| matches!(self.known_places(id), Ok(None)));
        self.chunks.log.directory.load(&ids, |_, _| {})
    }

    /// Where a chunk lies, if it exists and the log knows it.
    pub fn home(self, id: ChunkId) -> Result<Option<Home>> {
        let mut found = self.known_places(id.segment)?;
        if found.is_none() {
            self.chunks.log.directory.load(&[id.segment], |_, places| found = Some(places))?;
        }
        Ok(found.and_then(|places| places.of(id.ordinal)))
    }

    /// Whether a chunk exists and is not known to be lost.
    pub fn is_sound(self, id: ChunkId) -> Result<bool> {
        Ok(self.own(id).is_some() || self.home(id)?.is_some_and(|home| !home.is_lost))
    }

    fn own(self, id: ChunkId) -> Option<Arc<Record>> {
        self.overlay?.record(id)
    }

    /// The record of a chunk that may not exist.
    pub fn find(self, id: ChunkId) -> Result<Option<Arc<Record>>> {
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
        if self.blames
            && error == ErrorCode::Damaged
            && self.home(id) == Ok(Some(Home { container, is_lost: false }))
        {
            self.chunks.log.suspect_container(container);
        }
    }

    /// The chunk that is likely to follow this one in a snapshot. Upkeep lays a newest snapshot out
    /// in its order, which after many edits is no longer that of its ids.
    pub fn successor(self, id: ChunkId) -> ChunkId {
        let laid_out = || {
            let home = self.home(id).ok().flatten().filter(|_| self.own(id).is_none())?;
            let table = self.table(home.container).ok()?;
            let [own, next, ..] = table.starting_at(id) else { return None };
            (own.frame.class.tier == Tier::Newest).then_some(next.row.id)
        };
        laid_out().unwrap_or(id.next())
    }

    /// The record of a chunk that must exist.
    pub fn record(self, id: ChunkId) -> Result<Arc<Record>> {
        self.find(id)?.ok_or(ErrorCode::Damaged)
    }

    /// The records of all these runs, in order.
    pub fn records(self, runs: &[Run]) -> Result<Vec<Arc<Record>>> {
        self.find_all(runs)?.into_iter().map(|record| record.ok_or(ErrorCode::Damaged)).collect()
    }

    /// Like [`Reader::records`], with `None` for a chunk that is gone or whose table is unreadable.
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
