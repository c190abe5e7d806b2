//! Opens a store in a folder.

use std::{
    path::{self, Path, PathBuf},
    sync::Arc,
};

use super::{Opened, Store};
use crate::{
    ObjectKind, Objects, OpenError, StoreOptions,
    access::Access,
    commit_marker::{RestorePoints, committed_view},
    environment::RealEnvironment,
    folder::{self, Lock},
    indexes::Indexes,
    io_errors::{AtPath, if_present},
    storage::{INDEX_FOLDER, LocalStorage},
};

impl Store {
    /// Makes a store in a folder that is missing or empty, and opens it.
    ///
    /// A store that holds no object yet counts as empty, so an interrupted creation can be redone.
    pub fn create(dir: &Path, options: &StoreOptions) -> Result<Self, OpenError> {
        let (environment, files) = (&*options.environment, options.environment.files());
        let dir = path::absolute(dir).at(dir)?;
        folder::check_vacant(environment, &dir)?;
        folder::create_durably(&*files, &dir)?;
        let lock = Lock::take(environment, &dir, options.is_brief)?;
        // Another process may have made a store here before the lock was ours.
        folder::check_vacant(environment, &dir)?;
        if_present(files.remove_tree(&dir.join(INDEX_FOLDER)))?;
        Self::open_locked(dir, lock, options)
    }

    /// Opens a store for reading and writing, and locks it against other writers.
    pub fn open(dir: &Path, options: &StoreOptions) -> Result<Self, OpenError> {
        let dir = folder::find(&*options.environment, dir)?;
        let lock = Lock::take(&*options.environment, &dir, options.is_brief)?;
        Self::open_locked(dir, lock, options)
    }

    /// Whether `dir` is a store, of any version.
    pub fn exists(dir: &Path) -> bool {
        folder::has_store(&RealEnvironment, dir)
    }

    /// Opens only the objects, with no lock and no clean-up, so it works beside a running daemon.
    pub fn open_objects(dir: &Path) -> Result<Self, OpenError> {
        let options = &StoreOptions::default();
        let dir = folder::find(&*options.environment, dir)?;
        let storage = committed_view(Arc::new(LocalStorage::new(&dir))).map_err(OpenError::Copy)?;
        let objects = Objects::with_cache(storage, None, options);
        Ok(Self::in_folder(dir, None, objects, Indexes::default(), options))
    }

    /// Opens a store without locking it or writing under `dir`, so it works beside a writer. The
    /// catalog is a private copy of the store's, or else empty. The tag index is empty.
    pub fn open_read_only(dir: &Path, options: &StoreOptions) -> Result<Self, OpenError> {
        let dir = folder::find(&*options.environment, dir)?;
        let storage = LocalStorage::read_only(&dir).on(options.environment.files());
        let storage = committed_view(Arc::new(storage)).map_err(OpenError::Copy)?;
        let objects = Objects::with_cache(storage, None, options);
        check_listings(&objects)?;
        let indexes = Indexes::open_read_only(&dir.join(INDEX_FOLDER), options);
        Ok(Self::in_folder(dir, None, objects, indexes, options))
    }

    fn open_locked(dir: PathBuf, lock: Lock, options: &StoreOptions) -> Result<Self, OpenError> {
        let files = options.environment.files();
        check_listings(&Objects::new(LocalStorage::read_only(&dir).on(files.clone()), options))?;
        let storage =
            LocalStorage::new(&dir).on(options.object_disk.clone().unwrap_or(files.clone()));
        if let Err(error) = storage.take_over() {
            tracing::warn!(%error, "cannot settle what an interrupted write may have left");
        }
        RestorePoints(&storage).open_for_writing().map_err(OpenError::Copy)?;
        let index = dir.join(INDEX_FOLDER);
        if files.is_file(&index) {
            files.remove_if_present(&index)?;
        }
        let indexes = Indexes::open(&index, options)?;
        let storage = Arc::new(storage);
        let writer = Some((lock, storage.clone()));
        let store = Self::in_folder(dir, writer, Objects::new(storage, options), indexes, options);
        store.redundancy.resume(true, options.striping)?;
        Ok(store)
    }

    fn in_folder(
        dir: PathBuf,
        writer: Option<(Lock, Arc<LocalStorage>)>,
        objects: Objects,
        indexes: Indexes,
        options: &StoreOptions,
    ) -> Self {
        let (lock, folder) = writer.unzip();
        let reserve = folder.as_ref().map(|it| it.reserve(options.environment.clone()));
        let opened = Opened {
            storage: Arc::new(LocalStorage::new(&dir).on(options.environment.files())),
            access: Access::to_folder(options.environment.clone(), dir, lock),
            objects,
            indexes,
            reserve,
            lease: None,
            fallback_notes: options.fallback_notes.as_deref(),
        };
        Self::assemble_over(opened, folder, options)
    }
}

/// Fails if the keys or the log cannot be listed. The trusted core would fail on that too, but
/// its error could not name the folder.
fn check_listings(objects: &Objects) -> Result<(), OpenError> {
    let mut kinds = [ObjectKind::KeyHeader, ObjectKind::LogEntry].into_iter();
    kinds.try_for_each(|kind| objects.list(kind, None, 1).map(drop)).map_err(OpenError::Unlisted)
}
