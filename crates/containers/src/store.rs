//! A store, opened.

mod bucket;
mod pin;
mod redundancy;
mod seat;
mod watch;

use std::{
    fmt, io,
    path::{self, Path, PathBuf},
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, AtomicU64, Ordering},
    },
};

use parking_lot::Mutex;

pub use self::bucket::BucketAccess;
use self::{bucket::InBucket, pin::Pins, seat::Seat, watch::Watch};
use crate::{
    Catalog, Error, Health, ObjectKind, Objects, OpenError, StoreOptions, TagIndex,
    environment::{Environment, FileSystem, RealEnvironment, TemporaryFolder},
    files::{AtPath, if_present},
    folder::{self, INDEX_FOLDER, Lock},
    replica,
    scratch::Scratch,
    scrub::{ScrubCounts, Scrubber},
    storage::{KIND_FOLDERS, LocalStorage, Reserve},
};

const CATALOG_FOLDER: &str = "catalog";

/// The lengths of a store's files. Folders and the rounding to blocks are not counted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Usage {
    /// Objects, with their envelopes.
    pub object_bytes: u64,
    /// The caches under `index/`.
    pub index_bytes: u64,
}

/// The objects and caches in one folder, or the objects in a bucket and their local caches.
pub struct Store {
    pub(crate) environment: Arc<dyn Environment>,
    dir: PathBuf,
    /// The device and inode that `dir` had at the opening.
    inode: Option<(u64, u64)>,
    objects: Objects,
    bucket: Option<InBucket>,
    caches: Option<(Catalog, TagIndex)>,
    claim: Mutex<Option<Claim>>,
    closed: AtomicBool,
    pins: Pins,
    watch: Watch,
    /// As in [`StoreOptions`].
    striped_above: u64,
    /// Only a store that is locked has one to keep.
    pub(crate) reserve: Option<Reserve>,
    pub(crate) scratch: Mutex<Scratch>,
    /// Held while a table of counts is open.
    pub(crate) counting: Mutex<()>,
    pub(crate) container_bytes_read: AtomicU64,
    pub(crate) scrubber: Mutex<Scrubber>,
    pub(crate) scrub_counts: Mutex<ScrubCounts>,
}

/// What keeps others out of the caches, until it is dropped.
enum Claim {
    Locked { _lock: Lock },
    Seated { _seat: Seat },
    Private { _folder: TemporaryFolder },
}

impl Store {
    /// Makes a store in a folder that is missing or empty, and opens it.
    ///
    /// A store that holds no object yet counts as empty, so an interrupted creation can be redone.
    pub fn create(dir: &Path, options: &StoreOptions) -> Result<Self, OpenError> {
        let dir = path::absolute(dir).at(dir)?;
        let (environment, files) = (&*options.environment, options.environment.files());
        folder::check_vacant(environment, &dir)?;
        folder::create_durably(&*files, &dir)?;
        let lock = Lock::take(&*options.environment, &dir, options.is_brief)?;
        // Another process may have made a store here before the lock was ours.
        folder::check_vacant(environment, &dir)?;
        let index = dir.join(INDEX_FOLDER);
        if_present(files.remove_tree(&index))?;
        Self::open_locked(dir, lock, options)
    }

    /// Opens a store for reading and writing, and locks it against a second such opening.
    pub fn open(dir: &Path, options: &StoreOptions) -> Result<Self, OpenError> {
        let dir = recognised(&*options.environment, dir)?;
        let lock = Lock::take(&*options.environment, &dir, options.is_brief)?;
        Self::open_locked(dir, lock, options)
    }

    /// Whether `dir` is a store, of any version.
    pub fn exists(dir: &Path) -> bool {
        matches!(recognised(&RealEnvironment, dir), Ok(_) | Err(OpenError::NewerFormat(_)))
    }

    /// Opens only the objects, with no lock and no clean-up, so it works beside a running daemon.
    pub fn open_objects(dir: &Path) -> Result<Self, OpenError> {
        let options = &StoreOptions::default();
        let dir = recognised(&*options.environment, dir)?;
        let storage = replica::below_ceiling(Arc::new(LocalStorage::new(&dir)));
        let objects = Objects::new(storage.map_err(OpenError::Copy)?, options);
        Ok(Self::new(dir, objects, None, None))
    }

    /// Opens a store without locking it or writing under `dir`, so it works beside a writer. The
    /// catalog is a private copy of the store's, or else empty. The tag index is empty.
    pub fn open_read_only(dir: &Path, options: &StoreOptions) -> Result<Self, OpenError> {
        let dir = recognised(&*options.environment, dir)?;
        let storage = replica::below_ceiling(Arc::new(
            LocalStorage::read_only(&dir).on(options.environment.files()),
        ));
        let objects = Objects::new(storage.map_err(OpenError::Copy)?, options);
        check_listings(&objects)?;
        let catalog = Catalog::open_copy(&dir.join(INDEX_FOLDER).join(CATALOG_FOLDER), options);
        let mut store = Self::new(dir, objects, Some((catalog, TagIndex::unsaved(options))), None);
        store.keep_spare_notes(options.spare_notes.as_deref());
        Ok(store)
    }

    fn open_locked(dir: PathBuf, lock: Lock, options: &StoreOptions) -> Result<Self, OpenError> {
        check_listings(&Objects::new(
            LocalStorage::read_only(&dir).on(options.environment.files()),
            options,
        ))?;
        let files = options.environment.files();
        let storage =
            LocalStorage::new(&dir).on(options.object_disk.clone().unwrap_or(files.clone()));
        if let Err(error) = storage.take_over() {
            tracing::warn!(%error, "cannot settle what an interrupted write may have left");
        }
        replica::lift_ceiling(&storage).map_err(OpenError::Copy)?;
        let index = dir.join(INDEX_FOLDER);
        if files.is_file(&index) {
            files.remove_if_present(&index)?;
        }
        let caches = open_caches(&index, options)?;
        let reserve = storage.reserve(options.environment.clone());
        let objects = Objects::new(storage, options);
        redundancy::resume(&objects, &index, options.striping)?;
        let mut store = Self::new(dir, objects, Some(caches), Some(Claim::Locked { _lock: lock }));
        store.striped_above = options.striped_above;
        store.reserve = Some(reserve);
        store.keep_spare_notes(options.spare_notes.as_deref());
        Ok(store)
    }

    fn new(
        dir: PathBuf,
        objects: Objects,
        caches: Option<(Catalog, TagIndex)>,
        claim: Option<Claim>,
    ) -> Self {
        let (closed, scratch, container_bytes_read) = Default::default();
        let files = objects.environment.files();
        Self {
            environment: objects.environment.clone(),
            counting: Mutex::default(),
            scrubber: Mutex::default(),
            scrub_counts: Mutex::default(),
            watch: Watch::new(Arc::new(LocalStorage::new(&dir).on(files.clone()))),
            striped_above: u64::MAX,
            inode: inode_of(&*files, &dir),
            dir,
            objects,
            bucket: None,
            caches,
            claim: Mutex::new(claim),
            closed,
            pins: Pins::default(),
            reserve: None,
            scratch,
            container_bytes_read,
        }
    }

    /// The store's objects.
    pub fn objects(&self) -> &Objects {
        &self.objects
    }

    /// The catalog, unless the store was opened with [`open_objects`](Self::open_objects).
    pub fn catalog(&self) -> Result<&Catalog, Error> {
        self.caches.as_ref().map(|(catalog, _)| catalog).ok_or(NO_CACHES)
    }

    /// The tag index, unless the store was opened with [`open_objects`](Self::open_objects).
    pub fn tags(&self) -> Result<&TagIndex, Error> {
        self.caches.as_ref().map(|(_, tags)| tags).ok_or(NO_CACHES)
    }

    /// The bytes of containers that [`serve`](Self::serve) has handed out.
    pub fn container_bytes_read(&self) -> u64 {
        self.container_bytes_read.load(Ordering::Relaxed)
    }

    /// Measures the store. This visits every file.
    pub fn usage(&self) -> io::Result<Usage> {
        let length = |folder| self.files().total_length(&self.dir.join(folder));
        let mut usage = Usage { object_bytes: 0, index_bytes: length(INDEX_FOLDER)? };
        let sizes: Vec<_> = match &self.bucket {
            Some(InBucket { storage, .. }) => {
                self.environment
                    .try_map(storage.width(), ObjectKind::ALL, |&kind| storage.total_size(kind))?
            }
            None => KIND_FOLDERS.into_iter().map(length).collect::<io::Result<_>>()?,
        };
        usage.object_bytes = sizes.into_iter().fold(0, u64::saturating_add);
        Ok(usage)
    }

    /// Returns once the catalog and the folder have answered. It fails if the folder is gone or
    /// cannot be read, and asks a bucket nothing.
    pub fn probe(&self) -> Result<(), Error> {
        self.catalog().map(Catalog::cursor).ok();
        self.check_folder()?;
        if self.bucket.is_none() {
            let empty = || {
                Err(io::Error::other("it is empty; check that its disk is mounted")).at(&self.dir)
            };
            self.files().metadata(&self.dir)?;
            self.files().list(&self.dir)?.next().unwrap_or_else(empty)?;
        }
        Ok(())
    }

    /// Fails if the store's folder is another by now. After its disk is unmounted, all would seem
    /// lost, and a repair or a backup would write into the bare mount point.
    pub(crate) fn check_folder(&self) -> Result<(), Error> {
        if self.bucket.is_none() && inode_of(&*self.files(), &self.dir) != self.inode {
            let cause = "it is not the folder that was opened; check that its disk is mounted";
            Err(io::Error::other(cause)).at(&self.dir)?;
        }
        Ok(())
    }

    /// Fails as a full disk would while uploads are refused for lack of room.
    pub(crate) fn check_room(&self) -> Result<(), Error> {
        match (&self.reserve, &self.bucket) {
            (Some(reserve), _) => Ok(reserve.check()?),
            (None, None) => Ok(LocalStorage::read_only(&self.dir)
                .on(self.files())
                .reserve(self.environment.clone())
                .check()?),
            (None, Some(_)) => Ok(()),
        }
    }

    /// While this is upgraded and held, log entries may use the last room on a full disk. It is
    /// kept for garbage collection, since nothing else makes room.
    pub fn last_room(&self) -> Weak<()> {
        self.reserve.as_ref().map_or_else(Weak::new, Reserve::last_room)
    }

    /// Verifies the caches and the format marker. With `mends`, the marker is written again, and a
    /// damaged cache is given up: its cursor is empty until an update clears it. The stripes are
    /// then brought up to date too.
    pub fn inspect_caches(&self, mends: bool) -> Result<Health, Error> {
        if mends {
            self.survey_stripes();
        }
        let are_sound = self.catalog()?.verify() & self.tags()?.verify(mends);
        let mut is_mended = mends;
        let has_marker =
            self.bucket.is_some() || folder::has_sound_marker(&*self.files(), &self.dir);
        if mends && !has_marker {
            is_mended = match &mut *self.claim.lock() {
                Some(Claim::Locked { _lock: lock }) => {
                    lock.mend_marker(&*self.files(), &self.dir).is_ok()
                }
                _ => false,
            };
        }
        Ok(match (are_sound && has_marker, is_mended) {
            (true, _) => Health::Sound,
            (false, true) => Health::Mended,
            (false, false) => Health::Mendable,
        })
    }

    /// Puts new containers in stripes, writes the caches out and gives up the lock;
    /// [`serve`](Self::serve) fails from then on.
    ///
    /// Dropping does the same. An error loses no object: the caches are only behind.
    pub fn close(&self) -> io::Result<()> {
        let mut claim = self.claim.lock();
        if !self.closed.swap(true, Ordering::SeqCst) && self.is_writer() {
            if !self.fence().is_some_and(|fence| fence.is_fenced()) {
                self.remove_postponed().ok();
                self.finish_redundancy();
            }
            self.leave_bucket();
        }
        self.release_pins();
        let closed = match &self.caches {
            Some((catalog, tags)) => catalog.close().and(tags.close()),
            None => Ok(()),
        };
        *claim = None;
        Ok(closed?)
    }

    pub(crate) fn files(&self) -> Arc<dyn FileSystem> {
        self.environment.files()
    }

    pub(crate) fn index_folder(&self) -> PathBuf {
        self.dir.join(INDEX_FOLDER)
    }

    fn is_writer(&self) -> bool {
        self.reserve.is_some() || self.fence().is_some()
    }

    pub(crate) fn is_closed(&self) -> bool {
        self.closed.load(Ordering::SeqCst)
    }
}

const NO_CACHES: Error = Error::BadRequest("the store was opened without its caches");

fn recognised(environment: &dyn Environment, dir: &Path) -> Result<PathBuf, OpenError> {
    let dir = path::absolute(dir).at(dir)?;
    folder::recognise(environment, &dir)?;
    Ok(dir)
}

/// The trusted core would fail as well, but only with a code.
fn check_listings(objects: &Objects) -> Result<(), OpenError> {
    let kinds = [ObjectKind::KeyHeader, ObjectKind::LogEntry];
    kinds
        .into_iter()
        .try_for_each(|kind| objects.list(kind, None, 1).map(drop))
        .map_err(OpenError::Unlisted)
}

fn open_caches(folder: &Path, options: &StoreOptions) -> io::Result<(Catalog, TagIndex)> {
    Ok((Catalog::open(&folder.join(CATALOG_FOLDER), options)?, TagIndex::open(folder, options)))
}

impl Drop for Store {
    fn drop(&mut self) {
        if let Err(error) = self.close() {
            tracing::warn!(%error, "cannot write the store's caches out");
        }
    }
}

impl fmt::Debug for Store {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Store").field("dir", &self.dir).finish_non_exhaustive()
    }
}

fn inode_of(files: &dyn FileSystem, dir: &Path) -> Option<(u64, u64)> {
    files.metadata(dir).ok().map(|found| found.identity)
}
