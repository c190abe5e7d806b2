//! The catalog: each tenant's snapshot list, and the directory of where each segment's chunks are.
//!
//! The trusted core encrypts every record and can rebuild all of them from the log. So a failure of
//! the key-value store costs time, but never a backup.

mod checksum;
mod copy;
mod database;
mod layers;
mod sum;
mod table;

use std::{
    mem,
    path::{Path, PathBuf},
};

use bytes::Bytes;
use parking_lot::{Mutex, RwLock};

use self::{
    database::{Databases, length_of},
    layers::{Layers, Mismatch, entries_of},
    table::{Table, key_after},
};
use crate::{
    Error, SegmentId, SnapshotListId, StoreOptions, environment::Changes, sorted::SortedMap,
};

// All keys share one tree, so that one batch can change them together.
const CURSOR_KEY: &[u8] = b"c";
const RECORD_PREFIX: &[u8] = b"r";
const SEGMENT_PREFIX: &[u8] = b"s";
/// The least key after all records and segments.
const END_KEY: &[u8] = b"t";
/// Files no larger than this are not worth shrinking.
const MIN_SHRUNK_BYTES: u64 = 128 << 10;
/// The upper layer moves down once it has this share of the catalog's memory.
const RECENT_SHARE: usize = 32;
/// Opening reads all of the upper layer, so shrinking moves it down if it has more than this.
const SMALL_RECENT_BYTES: usize = 16 << 10;
/// sled takes kilobytes of memory for each change in a batch, so a longer one goes past it.
const MAX_BATCH: usize = 8 << 10;
/// The lower layer's folder, in that of the catalog.
const OLDER_FOLDER: &str = "runs";

/// A record, and where it goes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CatalogRecord {
    /// The snapshot list that it belongs to.
    pub list: SnapshotListId,
    /// Its position in that list. It replaces any record there.
    pub position: u64,
    /// Its encrypted bytes.
    pub record: Bytes,
    /// Whether to remove the list's records before it.
    pub is_first: bool,
}

/// What the directory says of a segment.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SegmentRecord {
    /// The segment.
    pub segment: SegmentId,
    /// Encrypted bytes that say where its chunks are. With none, the segment is forgotten.
    pub record: Bytes,
}

/// Changes that are made together or not at all.
#[derive(Clone, Debug, Default)]
pub struct CatalogUpdate {
    /// Whether to empty the catalog first.
    pub clear: bool,
    /// How far the catalog has then followed the log, in the caller's own encoding.
    pub cursor: Bytes,
    /// Records to put.
    pub records: Vec<CatalogRecord>,
    /// Segments to add, change or forget.
    pub segments: Vec<SegmentRecord>,
}

/// A cache of snapshot lists, and of a record for each segment.
///
/// No call hangs, whatever sled does. Once sled has failed, the cursor is empty and every other
/// call fails, until an update that clears the catalog, or the next opening.
///
/// While its folder cannot be used, it is kept in memory. When it outgrows
/// [`StoreOptions::catalog_memory`] there, it moves to a temporary folder, if that has room.
pub struct Catalog {
    /// It is absent if the folder belongs to another process.
    dir: Option<PathBuf>,
    databases: Databases,
    layers: RwLock<Layers>,
    /// It stays locked throughout a long merge of the lower layer, so that no other begins.
    merging: Mutex<()>,
}

impl Catalog {
    /// Opens the catalog that owns the folder `dir`. A missing or damaged one starts empty, and
    /// all else in the folder is then deleted.
    pub fn open(dir: &Path, options: &StoreOptions) -> Result<Self, Error> {
        let databases =
            Databases { environment: options.environment.clone(), memory: options.catalog_memory };
        let open = |_| {
            databases.open(dir).or_else(|error| {
                if options.environment.files().exists(dir) {
                    tracing::info!(dir = %dir.display(), %error, "the catalog will be rebuilt");
                }
                databases.create(dir)
            })
        };
        let opened = databases.check_room(dir).map_err(Error::from).and_then(open);
        let opened = opened.or_else(|cause| {
            warn_of_fallback(&cause);
            databases.open_copy(dir)
        });
        let table = opened.map_or_else(|_| Table::in_memory(), Table::OnDisk);
        Ok(Self::over(table, dir, true, databases))
    }

    /// Opens a private copy of the catalog in `dir`, which another process may have open. Where
    /// there is none to use, it starts empty. Nothing in `dir` is changed.
    pub(crate) fn open_copy(dir: &Path, options: &StoreOptions) -> Self {
        let databases =
            Databases { environment: options.environment.clone(), memory: options.catalog_memory };
        let copy = databases
            .open_copy(dir)
            .inspect_err(|error| tracing::debug!(%error, "cannot use the store's catalog"));
        let table = copy.map_or_else(|_| Table::in_memory(), Table::OnDisk);
        Self::over(table, dir, false, databases)
    }

    /// Puts `recent` over the lower layer in `dir`, and keeps as much of them as fits together.
    fn over(recent: Table, dir: &Path, owns_dir: bool, databases: Databases) -> Self {
        let older = SortedMap::open(databases.environment.clone(), &dir.join(OLDER_FOLDER));
        let layers = RwLock::new(Layers { recent, older, recent_bytes: 0 });
        let dir = owns_dir.then(|| dir.to_owned());
        let catalog = Self { dir, databases, layers, merging: Mutex::default() };
        let mut layers = catalog.layers.write();
        match layers.mismatch() {
            Some(Mismatch::OlderIsStale) => catalog.empty_older(&mut layers),
            // If this fails, the cursor is empty and the catalog gets rebuilt.
            Some(Mismatch::RecentIsStale) => _ = catalog.restart_recent(&mut layers),
            None => {}
        }
        if owns_dir {
            layers.older.remove_strays().ok();
            layers.measure_recent(catalog.most_recent_bytes());
        }
        drop(layers);
        catalog
    }

    /// The cursor of the last update, or nothing if the catalog has to be built.
    pub fn cursor(&self) -> Bytes {
        self.layers.read().cursor().unwrap_or_default()
    }

    /// Up to `limit` of a list's records in order, from the position `first` on.
    pub fn records(
        &self,
        list: SnapshotListId,
        first: u64,
        limit: usize,
    ) -> Result<Vec<Bytes>, Error> {
        let keys = record_key(list, first)..key_after(&record_key(list, u64::MAX));
        self.layers.read().scan(keys, limit).map(|entry| Ok(entry?.1)).collect()
    }

    /// The cursor, and the records of `segments` as of that cursor; empty for an unknown segment.
    pub fn directory(&self, segments: &[SegmentId]) -> Result<(Bytes, Vec<Bytes>), Error> {
        let keys = segments.iter().copied().map(segment_key).chain([CURSOR_KEY.into()]);
        let mut records = self.layers.read().get(keys.collect())?;
        Ok((records.pop().unwrap_or_default(), records))
    }

    /// The segments that have a record, in order, from the one `after` on.
    pub(crate) fn segments(
        &self,
        after: Option<SegmentId>,
        limit: usize,
    ) -> Result<Vec<Bytes>, Error> {
        let first = after.map_or_else(|| SEGMENT_PREFIX.into(), |id| key_after(&segment_key(id)));
        let keys = first..key_after(&segment_key(SegmentId([u8::MAX; 16])));
        let id = |key: Vec<u8>| Bytes::from(key).slice(SEGMENT_PREFIX.len()..);
        self.layers.read().scan(keys, limit).map(|entry| Ok(id(entry?.0))).collect()
    }

    /// Applies an update. A crash may undo the latest updates, each as a whole.
    pub fn update(&self, update: &CatalogUpdate) -> Result<(), Error> {
        let mut changes = Changes::new();
        for record in &update.records {
            if record.is_first && !update.clear {
                let earlier = record_key(record.list, 0)..record_key(record.list, record.position);
                for entry in self.layers.read().scan(earlier, usize::MAX) {
                    changes.insert(entry?.0, None);
                }
            }
            changes.insert(record_key(record.list, record.position), Some(record.record.clone()));
        }
        for SegmentRecord { segment, record } in &update.segments {
            changes.insert(segment_key(*segment), (!record.is_empty()).then(|| record.clone()));
        }
        changes.insert(CURSOR_KEY.into(), Some(update.cursor.clone()));

        let mut layers = self.layers.write();
        if update.clear {
            self.empty(&mut layers);
        }
        self.apply(&mut layers, changes)
    }

    /// Reads every record, and says whether all is well. If not, the catalog has failed.
    pub(crate) fn verify(&self) -> bool {
        loop {
            match self.layers.read().recent.verify_some() {
                Ok(false) => {}
                Ok(true) => break,
                Err(_) => return false,
            }
        }
        let older = self.layers.read().older.clone();
        older.verify().is_ok()
    }

    /// Gives back the space of what has been removed or replaced, and returns the catalog to its
    /// folder if it had left that. Other calls wait only while the latest changes are written anew.
    pub fn shrink(&self) -> Result<(), Error> {
        let Some(dir) =
            self.dir.as_ref().filter(|_| !self.databases.environment.has_stuck_key_value())
        else {
            return Ok(());
        };
        let _merging = self.merging.lock();
        let mut layers = self.layers.write();
        self.shrink_recent(&mut layers, dir)?;
        let older = layers.older.clone();
        drop(layers);
        let merged = older.merge(u64::MAX)?;
        let mut layers = self.layers.write();
        match layers.recent {
            Table::Closed => Err(Error::closed()),
            _ => Ok(layers.older.adopt(merged)?),
        }
    }

    /// Writes the catalog out. Dropping does the same. Later calls fail.
    pub fn close(&self) -> Result<(), Error> {
        let mut layers = self.layers.write();
        if layers.older.is_damaged() {
            self.empty(&mut layers);
        }
        match mem::replace(&mut layers.recent, Table::Closed) {
            Table::OnDisk(database) => database.close(),
            Table::Memory(_) | Table::Closed => Ok(()),
        }
    }

    /// sled seldom gives space back, so its files are written anew once they are mostly waste.
    fn shrink_recent(&self, layers: &mut Layers, dir: &Path) -> Result<(), Error> {
        match &layers.recent {
            Table::Closed => return Err(Error::closed()),
            Table::OnDisk(database) if !database.is_temporary() => {}
            Table::OnDisk(_) | Table::Memory(_) => {
                if self.databases.check_room(dir).is_ok() {
                    move_into(&mut layers.recent, Table::OnDisk(self.databases.create(dir)?))?;
                }
                return Ok(());
            }
        }
        if !layers.older.note().is_empty() || layers.recent_bytes > SMALL_RECENT_BYTES {
            return if layers.recent_bytes > 0 { self.move_down(layers) } else { Ok(()) };
        }
        let mut room = self.size_on_disk().saturating_sub(MIN_SHRUNK_BYTES) / 4;
        room = room.min(self.databases.memory as u64);
        let (mut entries, cursor) = (Vec::new(), layers.cursor()?);
        for entry in layers.content() {
            let (key, value) = entry?;
            let Some(left) = room.checked_sub((key.len() + value.len()) as u64) else {
                return Ok(());
            };
            entries.push(Ok((key, value)));
            room = left;
        }
        if room == 0 {
            return Ok(());
        }
        self.empty_recent(&mut layers.recent);
        layers.recent.fill(entries.into_iter(), cursor)
    }

    fn move_down(&self, layers: &mut Layers) -> Result<(), Error> {
        self.move_down_with(layers, &Changes::new()).map(drop)
    }

    /// Moves the upper layer into the lower one, together with `changes`, and says whether it did.
    /// If the disk cannot take it, it stays where it is.
    fn move_down_with(&self, layers: &mut Layers, changes: &Changes) -> Result<bool, Error> {
        layers.recent_bytes = 0;
        if self.dir.as_ref().is_none_or(|dir| self.databases.check_room(dir).is_err()) {
            return Ok(false);
        }
        if let Err(error) = layers.copy_down(changes, self.databases.environment.random()) {
            tracing::debug!(%error, "the catalog's latest changes stay where they are");
            return Ok(false);
        }
        if let Some(_merging) = self.merging.try_lock() {
            layers.older.merge_briefly();
        }
        self.restart_recent(layers).map(|()| true)
    }

    fn most_recent_bytes(&self) -> usize {
        self.databases.memory / RECENT_SHARE
    }

    fn restart_recent(&self, layers: &mut Layers) -> Result<(), Error> {
        if entries_of(&layers.recent).next().is_some() {
            self.empty_recent(&mut layers.recent);
        }
        layers.start_recent()
    }

    fn empty(&self, layers: &mut Layers) {
        if !matches!(layers.recent, Table::Closed) {
            self.empty_older(layers);
            self.empty_recent(&mut layers.recent);
            layers.recent_bytes = 0;
        }
    }

    fn empty_older(&self, layers: &mut Layers) {
        match self.dir {
            // Whatever stays behind is still the catalog as of its own cursor.
            Some(_) => _ = layers.older.clear(),
            None => layers.older.forget(),
        }
    }

    fn empty_recent(&self, table: &mut Table) {
        let would_fail_again = match table {
            Table::Closed => return,
            Table::OnDisk(database) => database.has_io_failure(),
            Table::Memory(_) => self.databases.environment.has_stuck_key_value(),
        };
        *table = Table::in_memory();
        if let Some(dir) = self.dir.as_ref().filter(|_| !would_fail_again) {
            match self.databases.create(dir) {
                Ok(database) => *table = Table::OnDisk(database),
                Err(cause) => tracing::debug!(%cause, "the catalog stays out of its folder"),
            }
        }
    }

    fn apply(&self, layers: &mut Layers, changes: Changes) -> Result<(), Error> {
        // The catalog moves off a disk that is filling up, while sled can still be read.
        if let Table::OnDisk(database) = &layers.recent
            && let Err(cause) = database.check_room()
        {
            warn_of_fallback(&cause.into());
            let fallback = self.temporary_table(self.size_on_disk());
            move_into(&mut layers.recent, fallback.unwrap_or_else(Table::in_memory))?;
        }
        let is_long = changes.len() > MAX_BATCH && !matches!(layers.recent, Table::Closed);
        if is_long && self.move_down_with(layers, &changes)? {
            return Ok(());
        }
        layers.apply(changes)?;
        if layers.recent_bytes > self.most_recent_bytes() {
            self.move_down(layers)?;
        }
        let table = &mut layers.recent;
        if let Table::Memory(memory) = table
            && memory.bytes > self.databases.memory.max(2 * memory.bytes_at_failed_move)
        {
            memory.bytes_at_failed_move = memory.bytes;
            let moved = self.temporary_table(memory.bytes as u64).map(|to| move_into(table, to));
            if !matches!(moved, Some(Ok(()))) {
                tracing::warn!("the catalog outgrows its memory, and $TMPDIR cannot take it");
            }
        }
        Ok(())
    }

    fn size_on_disk(&self) -> u64 {
        let files = self.databases.environment.files();
        self.dir.as_ref().and_then(|dir| length_of(&*files, dir).ok()).unwrap_or(0)
    }

    /// An empty table for `bytes`, unless they fit in memory or no temporary folder can take them.
    fn temporary_table(&self, bytes: u64) -> Option<Table> {
        if bytes <= self.databases.memory as u64 || self.databases.environment.has_stuck_key_value()
        {
            return None;
        }
        self.databases.create_temporary(bytes).ok().map(Table::OnDisk)
    }
}

impl Drop for Catalog {
    fn drop(&mut self) {
        if let Err(error) = self.close() {
            tracing::warn!(%error, "cannot write the catalog out");
        }
    }
}

fn warn_of_fallback(cause: &Error) {
    tracing::warn!(%cause, "keeping the catalog outside the store for now");
}

/// Copies `table` into the empty `new`, which then takes its place. A failure changes nothing.
fn move_into(table: &mut Table, mut new: Table) -> Result<(), Error> {
    new.fill(entries_of(table), table.cursor()?)?;
    *table = new;
    Ok(())
}

fn record_key(list: SnapshotListId, position: u64) -> Vec<u8> {
    [RECORD_PREFIX, &list.0, &position.to_be_bytes()].concat()
}

fn segment_key(segment: SegmentId) -> Vec<u8> {
    [SEGMENT_PREFIX, &segment.0].concat()
}
