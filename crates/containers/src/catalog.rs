//! Each tenant's records and the segment directory, cached in sled.

mod copy;
mod database;
mod seal;
mod tally;

use std::path::{Path, PathBuf};

use bytes::Bytes;
use parking_lot::RwLock;

use self::{database::Database, tally::Changes};
use crate::{Error, SegmentId, ShelfId, StoreOptions, files};

// All keys share one tree, so that one batch can change them together.
const CURSOR_KEY: &[u8] = b"c";
const RECORD_PREFIX: &[u8] = b"r";
const SEGMENT_PREFIX: &[u8] = b"s";
/// Files no larger than this are not worth shrinking, and more content than this is not copied.
const MIN_SHRUNK_BYTES: u64 = 128 << 10;
const MAX_COPIED_BYTES: u64 = 32 << 20;

/// A record, and where it goes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CatalogRecord {
    /// Whose it is.
    pub shelf: ShelfId,
    /// Its position on the shelf. It replaces any record there.
    pub place: u64,
    /// Its sealed bytes.
    pub record: Bytes,
    /// Whether the shelf's records before it are to go.
    pub is_first: bool,
}

/// What the directory says of a segment.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SegmentRecord {
    /// The segment.
    pub segment: SegmentId,
    /// Sealed bytes that say where its chunks are. With none, the segment is forgotten.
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
    /// Segments to place.
    pub segments: Vec<SegmentRecord>,
}

/// A cache of shelves of records, and of a record for each segment.
///
/// Once sled has failed, the cursor is empty and every other call fails, until an update that
/// clears the catalog, or the next opening.
pub struct Catalog {
    dir: PathBuf,
    memory: usize,
    state: RwLock<State>,
}

enum State {
    Open(Database),
    /// Clearing failed, and may be tried again.
    Lost,
    Closed,
}

impl Catalog {
    /// Opens the catalog that owns the folder `dir`. A missing or damaged one starts empty, and
    /// all else in the folder is then deleted.
    ///
    /// If `dir` cannot be written or its disk is nearly full, a temporary folder stands in for it.
    pub fn open(dir: &Path, options: &StoreOptions) -> Result<Self, Error> {
        let memory = options.catalog_memory;
        let database = Database::open(dir, memory)?;
        Ok(Self { dir: dir.to_owned(), memory, state: RwLock::new(State::Open(database)) })
    }

    /// The cursor of the last update, or nothing if the catalog has to be built.
    pub fn cursor(&self) -> Bytes {
        let cursor = self.state.read().with(|tree| tree.get(CURSOR_KEY));
        cursor.ok().flatten().map(Bytes::from_owner).unwrap_or_default()
    }

    /// Up to `limit` of a shelf's records in order, from the place `first` on.
    pub fn records(&self, shelf: ShelfId, first: u64, limit: usize) -> Result<Vec<Bytes>, Error> {
        let keys = record_key(shelf, first)..=record_key(shelf, u64::MAX);
        self.state.read().with(|tree| {
            let records = tree.range(keys).values().take(limit);
            records.map(|record| record.map(Bytes::from_owner)).collect()
        })
    }

    /// The cursor, and the records of `segments` as of that cursor; empty for an unknown segment.
    pub fn directory(&self, segments: &[SegmentId]) -> Result<(Bytes, Vec<Bytes>), Error> {
        self.state.read().with(|tree| {
            let get = |key: &[u8]| Ok(tree.get(key)?.map(Bytes::from_owner).unwrap_or_default());
            let records = segments.iter().map(|&segment| get(&segment_key(segment)));
            Ok((get(CURSOR_KEY)?, records.collect::<sled::Result<_>>()?))
        })
    }

    /// Applies an update. A crash may undo the latest updates, each as a whole.
    pub fn update(&self, update: &CatalogUpdate) -> Result<(), Error> {
        let mut changes = Changes::new();
        for record in &update.records {
            if record.is_first && !update.clear {
                let earlier = record_key(record.shelf, 0)..record_key(record.shelf, record.place);
                self.state.read().with(|tree| {
                    let mut keys = tree.range(earlier).keys();
                    keys.try_for_each(|key| key.map(|key| drop(changes.insert(key.to_vec(), None))))
                })?;
            }
            changes.insert(record_key(record.shelf, record.place), Some(record.record.clone()));
        }
        for SegmentRecord { segment, record } in &update.segments {
            changes.insert(segment_key(*segment), (!record.is_empty()).then(|| record.clone()));
        }
        changes.insert(CURSOR_KEY.into(), Some(update.cursor.clone()));

        let mut state = self.state.write();
        if update.clear {
            self.empty(&mut state)?;
        }
        state.database()?.apply(changes)
    }

    /// Reads every record, and says whether all is well. If not, the catalog has failed.
    pub(crate) fn verify(&self) -> bool {
        loop {
            match self.state.read().database().and_then(Database::audit) {
                Ok(false) => {}
                audited => return audited.is_ok(),
            }
        }
    }

    /// Writes the catalog anew if its files are mostly waste, since sled seldom gives space back.
    /// Other calls wait meanwhile.
    pub fn shrink(&self) -> Result<(), Error> {
        let mut state = self.state.write();
        let on_disk = files::total_length(&self.dir)?;
        let mut room = (on_disk.saturating_sub(MIN_SHRUNK_BYTES) / 4).min(MAX_COPIED_BYTES);
        let entries = state.with(|tree| {
            let mut entries = Vec::new();
            for entry in tree {
                let (key, value) = entry?;
                let Some(left) = room.checked_sub((key.len() + value.len()) as u64) else {
                    return Ok(None);
                };
                entries.push((key, value));
                room = left;
            }
            Ok(Some(entries))
        })?;
        let Some(mut entries) = entries else { return Ok(()) };
        // The cursor comes last, so that a catalog that a crash has cut short has none.
        entries.sort_by_key(|(key, _)| key == CURSOR_KEY);
        self.empty(&mut state)?;
        state.with(|tree| {
            entries.into_iter().try_for_each(|(key, value)| tree.insert(key, value).map(drop))
        })
    }

    fn empty(&self, state: &mut State) -> Result<(), Error> {
        if !matches!(state, State::Closed) {
            if let State::Open(old) = std::mem::replace(state, State::Lost) {
                old.abandon();
            }
            *state = State::Open(Database::create(&self.dir, self.memory)?);
        }
        Ok(())
    }

    /// Writes the catalog out. Dropping does the same. Later calls fail.
    pub fn close(&self) -> Result<(), Error> {
        let mut state = self.state.write();
        match std::mem::replace(&mut *state, State::Closed) {
            State::Open(database) => database.close(),
            State::Lost | State::Closed => Ok(()),
        }
    }
}

impl State {
    fn with<T>(&self, call: impl FnOnce(&sled::Tree) -> sled::Result<T>) -> Result<T, Error> {
        self.database()?.with(call)
    }

    fn database(&self) -> Result<&Database, Error> {
        match self {
            Self::Open(database) => Ok(database),
            Self::Lost => Err(database::FAILED),
            Self::Closed => Err(Error::closed()),
        }
    }
}

impl Drop for Catalog {
    fn drop(&mut self) {
        if let Err(error) = self.close() {
            tracing::warn!(%error, "cannot write the catalog out");
        }
    }
}

fn record_key(shelf: ShelfId, place: u64) -> Vec<u8> {
    [RECORD_PREFIX, &shelf.0, &place.to_be_bytes()].concat()
}

fn segment_key(segment: SegmentId) -> Vec<u8> {
    [SEGMENT_PREFIX, &segment.0].concat()
}
