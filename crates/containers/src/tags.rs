//! The tag index: which container last recorded each keyed tag.
//!
//! New tags gather in a memtable, which is written out as an immutable sorted run. A background
//! task merges runs, and a manifest names those that make up the index.

mod format;
mod kept;
mod manifest;
mod memtable;
mod merge;
mod run;
mod runs;
mod search;
mod writer;

use std::{mem, path::Path, sync::Arc};

use bytes::Bytes;
use parking_lot::{Mutex, RwLock};

pub(crate) use self::kept::Existing;
use self::{memtable::Memtable, merge::Merger, runs::Runs};
use crate::{Error, ObjectId, StoreOptions, Tag};

/// Bounds how much of the log is replayed after a crash, when updates bring few tags.
const MAX_UNSAVED_UPDATES: u32 = 4096;

/// The tags that a container records.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ContainerTags {
    /// The container.
    pub container: ObjectId,
    /// Its tags, in any order.
    pub tags: Vec<Tag>,
}

/// A cache that maps each tag to the last container to record it, in bounded memory.
///
/// After a crash it may be back at an earlier cursor, but holds everything up to that cursor.
pub struct TagIndex {
    memtable: RwLock<Memtable>,
    runs: Arc<Runs>,
    /// It stays locked throughout each change. Look-ups never take it.
    progress: Mutex<Progress>,
    memtable_budget: usize,
    resident_budget: usize,
}

#[derive(Default)]
struct Progress {
    cursor: Bytes,
    unsaved_updates: u32,
    /// The cursor of an update that failed. Until that is repeated the index has a gap, so its
    /// own cursor must stay before it.
    failed_update: Option<Bytes>,
    merger: Merger,
    closed: bool,
}

impl TagIndex {
    /// Opens the index in `dir`, whose files are those named `tags.*`. A missing or damaged one
    /// starts empty. The caller keeps other processes out.
    pub fn open(dir: &Path, options: &StoreOptions) -> Self {
        let (runs, cursor) = Runs::open(options.environment.clone(), dir);
        Self::over(runs, cursor, options)
    }

    /// An empty index with no files, for a reader, which never looks for duplicates.
    pub(crate) fn unsaved(options: &StoreOptions) -> Self {
        Self::over(Runs::without_folder(options.environment.clone()), Bytes::new(), options)
    }

    fn over(runs: Runs, cursor: Bytes, options: &StoreOptions) -> Self {
        let memtable_budget = options.index_memory / 4;
        Self {
            memtable: RwLock::default(),
            runs: Arc::new(runs),
            progress: Mutex::new(Progress { cursor, ..Progress::default() }),
            memtable_budget,
            resident_budget: options.index_memory - memtable_budget,
        }
    }

    /// The cursor up to which the index is complete. Once damage has been found it is empty, until
    /// the index is cleared or opened again.
    pub fn cursor(&self) -> Bytes {
        let progress = self.progress.lock();
        if self.runs.is_damaged() { Bytes::new() } else { progress.cursor.clone() }
    }

    /// For each tag, the last container to record it. What cannot be read is a miss.
    pub fn find(&self, tags: &[Tag]) -> Vec<Option<ObjectId>> {
        // The memtable is read first, and emptied only once its run is listed, so no tag is missed.
        let mut found = self.memtable.read().find(tags);
        let mut pending: Vec<usize> = (0..tags.len()).filter(|&at| found[at].is_none()).collect();
        let mut room = self.resident_budget;
        for run in self.runs.current().iter().rev() {
            let was_damaged = run.is_damaged();
            let mut searcher = run.searcher(pending.len(), &mut room);
            let asked = mem::take(&mut pending).into_iter().map(|at| (at, tags[at]));
            searcher.find_all(asked, |at, answer| match answer {
                Ok(None) => pending.push(at),
                Ok(hit) => found[at] = hit,
                // The tag counts as a miss, since an older run might give an outdated answer.
                Err(error) => run.mark_damaged(&error),
            });
            if run.is_damaged() && !was_damaged {
                self.runs.record_damage();
            }
        }
        found
    }

    /// Records the tags of `containers`, oldest first, and moves the cursor.
    ///
    /// If this fails, the cursor stays where it was until the same update succeeds.
    pub fn add(&self, containers: &[ContainerTags], cursor: &[u8]) -> Result<(), Error> {
        let mut progress = self.progress.lock();
        if progress.closed {
            return Err(Error::closed());
        }
        if let Err(error) = self.insert(&mut progress, containers) {
            progress.failed_update.get_or_insert_with(|| Bytes::copy_from_slice(cursor));
            return Err(error);
        }
        progress.failed_update.take_if(|failed| *failed == cursor);
        if progress.failed_update.is_none() {
            progress.cursor = Bytes::copy_from_slice(cursor);
        }
        progress.unsaved_updates = progress.unsaved_updates.saturating_add(1);
        Ok(())
    }

    /// Drops the tags of containers that are not `existing`, if enough are gone to be worth it.
    /// Look-ups and updates go on meanwhile.
    pub fn prune(
        &self,
        existing: impl FnOnce() -> Result<Vec<ObjectId>, Error>,
    ) -> Result<(), Error> {
        self.prune_against(|| {
            let mut ids = existing()?;
            ids.sort_unstable_by(|one, other| other.cmp(one));
            Ok(ids)
        })
    }

    /// Like [`prune`](Self::prune), without the ids of all containers in memory.
    pub(crate) fn prune_against<E: Existing>(
        &self,
        existing: impl FnOnce() -> Result<E, Error>,
    ) -> Result<(), Error> {
        let mut progress = self.progress.lock();
        if progress.closed || !self.runs.has_folder() {
            return Err(Error::closed());
        }
        self.save(&mut progress)?;
        let pruning = progress.merger.begin_pruning(&self.runs);
        drop(progress);
        // The runs are fixed before the containers are listed, so the list lacks none that they
        // name.
        let pruned = pruning.run(&self.runs, &existing()?);
        let mut progress = self.progress.lock();
        if !progress.closed {
            progress.merger.wake(&self.runs);
        }
        pruned
    }

    /// Reads every file, and says whether all is well. If not, and if it `gives_up`, the cursor is
    /// empty until the index is cleared.
    pub(crate) fn verify(&self, gives_up: bool) -> bool {
        let mut is_sound = !self.runs.has_folder() || self.runs.verify_manifest(gives_up);
        for run in self.runs.current() {
            if let Err(error) = run.verify() {
                is_sound = false;
                if gives_up {
                    run.mark_damaged(&error);
                    self.runs.record_damage();
                }
            }
        }
        is_sound && !self.runs.is_damaged()
    }

    /// Empties the index.
    pub fn clear(&self) -> Result<(), Error> {
        let mut progress = self.progress.lock();
        if progress.closed {
            return Err(Error::closed());
        }
        progress.merger.cancel();
        *progress = Progress::default();
        *self.memtable.write() = Memtable::default();
        Ok(if self.runs.has_folder() { self.runs.clear() } else { Ok(()) }?)
    }

    /// Writes the index out. Dropping does the same. Later changes fail.
    pub fn close(&self) -> Result<(), Error> {
        let mut progress = self.progress.lock();
        let unsaved = !mem::replace(&mut progress.closed, true) && progress.unsaved_updates > 0;
        let saved = if unsaved { self.save(&mut progress) } else { Ok(()) };
        progress.merger.finish(&self.runs);
        saved
    }

    fn insert(&self, progress: &mut Progress, containers: &[ContainerTags]) -> Result<(), Error> {
        if progress.unsaved_updates >= MAX_UNSAVED_UPDATES {
            self.save(progress)?;
        }
        for ContainerTags { container, tags } in containers {
            // Tags go in a slice at a time, so that a huge container can neither exceed the budget
            // nor hold up a look-up.
            for tags in tags.chunks(4096) {
                if self.memtable.read().bytes() > self.memtable_budget {
                    // This saves under the previous cursor. It does no harm that the index then
                    // holds more than its cursor promises.
                    self.save(progress)?;
                }
                self.memtable.write().insert(*container, tags);
            }
        }
        Ok(())
    }

    fn save(&self, progress: &mut Progress) -> Result<(), Error> {
        if self.runs.has_folder() {
            let run = self.memtable.read().write_run(&self.runs)?;
            self.runs.push(run, progress.cursor.clone())?;
        }
        *self.memtable.write() = Memtable::default();
        progress.unsaved_updates = 0;
        progress.merger.wake(&self.runs);
        Ok(())
    }
}

impl Drop for TagIndex {
    fn drop(&mut self) {
        if let Err(error) = self.close() {
            tracing::warn!(%error, "cannot write the tag index out");
        }
    }
}
