//! Keeps the parts of a bucket's containers that were used lately, in sparse files.
//!
//! Each sector has its own checksum, so a hole, a torn write or a bad block is just a miss. Nothing
//! is synced, and no failure of the disk fails a read.

use std::{
    io,
    ops::Range,
    path::{Path, PathBuf},
    sync::Arc,
};

use lru::LruCache;
use parking_lot::Mutex;

use crate::{
    ObjectId,
    environment::{FileSystem, Metadata, OpenMode},
};

/// What a file costs besides its blocks, which also bounds the number of files.
const FILE_BYTES: u64 = 4096;

pub(crate) struct FrameCache {
    files: Arc<dyn FileSystem>,
    folder: PathBuf,
    pub(super) budget: u64,
    state: Mutex<State>,
}

struct State {
    files: LruCache<ObjectId, Cached>,
    bytes: u64,
}

#[derive(Clone, Copy, Default)]
struct Cached {
    bytes: u64,
    has_missed: bool,
    is_whole: bool,
}

impl FrameCache {
    /// Takes over what an earlier process left in `folder`.
    pub(crate) fn open(files: Arc<dyn FileSystem>, folder: &Path, budget: u64) -> io::Result<Self> {
        files.create_folders(folder)?;
        let mut found = Vec::new();
        for entry in files.list(folder)?.flatten() {
            let id = u128::from_str_radix(&entry.name, 16).ok();
            found.extend(id.zip(files.link_metadata(&folder.join(entry.name)).ok()));
        }
        found.sort_by_key(|(_, file)| file.modified);
        let state = Mutex::new(State { files: LruCache::unbounded(), bytes: 0 });
        let cache = Self { files, folder: folder.into(), budget, state };
        for (id, file) in found {
            cache.count(&mut cache.state.lock(), ObjectId(id), &file);
        }
        Ok(cache)
    }

    /// Reads a range, which the caller must verify, since it may have holes or damage.
    pub(super) fn read(&self, id: ObjectId, range: &Range<usize>) -> Option<Vec<u8>> {
        self.state.lock().files.get(&id)?;
        let mut bytes = vec![0; range.len()];
        self.files
            .open(&self.path(id), OpenMode::Read)
            .ok()?
            .read_exact_at(&mut bytes, range.start as u64)
            .ok()?;
        Some(bytes)
    }

    pub(super) fn write(&self, id: ObjectId, offset: usize, bytes: &[u8]) {
        if bytes.len() as u64 > self.budget {
            return;
        }
        // The lock is held during the write, so that no file is left out of the count.
        let mut state = self.state.lock();
        let file = self.files.open(&self.path(id), OpenMode::Create);
        match file.and_then(|file| file.write_all_at(bytes, offset as u64).and(file.metadata())) {
            Ok(file) => self.count(&mut state, id, &file),
            Err(_) => self.evict(&mut state, id),
        }
    }

    /// Notes that frames of a container were not cached, and says whether that happened before.
    pub(super) fn note_miss(&self, id: ObjectId) -> bool {
        let mut state = self.state.lock();
        state
            .files
            .get_mut(&id)
            .is_some_and(|cached| std::mem::replace(&mut cached.has_missed, true))
    }

    /// Whether all of a container has been fetched since the cache was opened.
    pub(super) fn is_whole(&self, id: ObjectId) -> bool {
        self.state.lock().files.get(&id).is_some_and(|cached| cached.is_whole)
    }

    pub(super) fn note_whole(&self, id: ObjectId) {
        self.state.lock().files.get_mut(&id).into_iter().for_each(|cached| cached.is_whole = true);
    }

    pub(super) fn forget(&self, id: ObjectId) {
        let mut state = self.state.lock();
        if state.files.contains(&id) {
            self.evict(&mut state, id);
        }
    }

    pub(super) fn clear(&self) {
        self.shrink(&mut self.state.lock(), 0);
    }

    fn path(&self, id: ObjectId) -> PathBuf {
        self.folder.join(format!("{:032x}", id.0))
    }

    fn count(&self, state: &mut State, id: ObjectId, file: &Metadata) {
        let bytes = file.allocated + FILE_BYTES;
        let cached = state.files.get_or_insert_mut(id, Cached::default);
        state.bytes = state.bytes + bytes - std::mem::replace(&mut cached.bytes, bytes);
        self.shrink(state, self.budget);
    }

    fn shrink(&self, state: &mut State, budget: u64) {
        while state.bytes > budget
            && let Some((&id, _)) = state.files.peek_lru()
        {
            self.evict(state, id);
        }
    }

    fn evict(&self, state: &mut State, id: ObjectId) {
        state.bytes -= state.files.pop(&id).map_or(0, |cached| cached.bytes);
        self.files.remove_file(&self.path(id)).ok();
    }
}
