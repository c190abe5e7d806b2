//! A store in a bucket, with its caches in a local folder.

use std::{
    io,
    path::{Path, PathBuf},
    sync::Arc,
    time::Instant,
};

use parking_lot::Mutex;

use super::{Claim, Store, open_caches, redundancy, seat::Seat, watch::Watch};
use crate::{
    Bucket, Error, NewObject, ObjectKind, Objects, OpenError, Storage, StoreOptions, Takeover,
    environment::TemporaryFolder,
    fence::Fence,
    folder::INDEX_FOLDER,
    objects::FrameCache,
    replica,
    storage::{self, ReadOnly},
};

/// How many openings of one bucket keep their caches on one machine. More readers get passing ones.
const SEATS: usize = 4;
/// A daemon rests this many times as long as a copy of the catalog took.
const COPY_REST: u32 = 50;

/// What a bucket is opened for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum BucketAccess {
    /// To be its one writer.
    Write,
    /// Likewise, and an empty prefix will do.
    WriteOrCreate,
    /// To read it beside any writer, changing nothing in it.
    Read,
    /// To reach its objects with no claim and no caches, as [`Store::open_objects`] does.
    Objects,
}

pub(super) struct InBucket {
    pub(super) storage: Arc<dyn Storage>,
    pub(super) fence: Option<Arc<Fence>>,
    /// The newest checkpoint, if the catalog's copy is older.
    uncopied: Mutex<Option<u64>>,
    /// Held while the catalog is copied. It has the earliest time for the next copy.
    copying: Mutex<Option<Instant>>,
}

impl Store {
    /// Opens the store in a bucket. Its caches go in a subfolder of `cache`, which can be deleted
    /// whenever the store is closed.
    ///
    /// To write, it may wait for another writer, as [`BucketOptions::takeover`](crate::BucketOptions::takeover) says.
    pub fn open_bucket(
        bucket: &Bucket,
        access: BucketAccess,
        cache: &Path,
        options: &StoreOptions,
    ) -> Result<Self, OpenError> {
        let environment = &options.environment;
        let (shown, cache) = (bucket.to_string(), cache.join(bucket.cache_name()));
        let storage = match access {
            BucketAccess::WriteOrCreate => bucket.connect_to_create()?,
            _ => bucket.connect()?,
        };
        let holds_a_store = || {
            Ok::<_, OpenError>(
                access == BucketAccess::WriteOrCreate
                    || storage::holds_a_store(&**environment, &*storage)?,
            )
        };
        let visible = || match access {
            BucketAccess::Read | BucketAccess::Objects => replica::below_ceiling(storage.clone()),
            BucketAccess::Write | BucketAccess::WriteOrCreate => Ok(storage.clone()),
        };
        let (visible, holds_a_store) = environment.both(storage.width(), visible, holds_a_store);
        if !holds_a_store? {
            return Err(OpenError::NotAStore(shown.into()));
        }
        let visible = visible.map_err(OpenError::Copy)?;
        let (dir, claim, fence) = match access {
            BucketAccess::Objects => {
                let objects = Objects::new(visible, options);
                return Ok(Self::new(PathBuf::new(), objects, None, None).in_bucket(storage, None));
            }
            BucketAccess::Read => match Seat::take(&**environment, &cache, "reader", SEATS) {
                Ok(Some(seat)) => (seat.folder.clone(), Claim::Seated { _seat: seat }, None),
                Ok(None) | Err(_) => {
                    let folder = TemporaryFolder::create(environment.files())?;
                    (folder.path.clone(), Claim::Private { _folder: folder }, None)
                }
            },
            BucketAccess::Write | BucketAccess::WriteOrCreate => {
                let (is_brief, options) = (options.is_brief, &options.bucket);
                let displaces = matches!(options.takeover, Takeover::Standby | Takeover::Now);
                let seat = Seat::take(
                    &**environment,
                    &cache,
                    "writer",
                    if displaces { SEATS } else { 1 },
                )?;
                let seat = seat.ok_or_else(|| Fence::refusal(&**environment, &*storage, &shown))?;
                let fence = replica::take_bucket(
                    environment,
                    &storage,
                    &shown,
                    seat.id(&**environment),
                    is_brief,
                    *options,
                )?;
                (seat.folder.clone(), Claim::Seated { _seat: seat }, Some(fence))
            }
        };
        let guarded: Arc<dyn Storage> = match &fence {
            Some(fence) => fence.clone(),
            None => Arc::new(ReadOnly(visible)),
        };
        let frames =
            FrameCache::open(environment.files(), &dir.join("frames"), options.bucket.cache_size)?;
        let objects = Objects::new(guarded, options).far_away(frames);
        let caches = open_caches(&dir.join(INDEX_FOLDER), options)?;
        let store = Self::new(dir, objects, Some(caches), Some(claim)).in_bucket(storage, fence);
        let width = store.objects.width();
        let read_ahead = || {
            environment.both(width, || store.objects.read_for_opening(), || store.fill_catalog())
        };
        let (resumed, _) = environment.both(width, || store.resume(options), read_ahead);
        resumed?;
        Ok(store)
    }

    fn in_bucket(mut self, storage: Arc<dyn Storage>, fence: Option<Arc<Fence>>) -> Self {
        let (uncopied, copying) = Default::default();
        self.watch = Watch::new(storage.clone());
        self.bucket = Some(InBucket { storage, fence, uncopied, copying });
        self
    }

    fn resume(&self, options: &StoreOptions) -> io::Result<()> {
        let Some(fence) = self.fence() else { return Ok(()) };
        if !fence.is_settled() {
            redundancy::complete_spares(&self.objects);
        }
        // Another machine may have written since this one marked the stripes complete.
        redundancy::apply_striping(&self.objects, options.striping)?;
        Ok(self.objects.striping().map(drop)?)
    }

    fn fill_catalog(&self) {
        if let Ok(catalog) = self.catalog()
            && catalog.cursor().is_empty()
            && let Err(error) = catalog.load_copy(&self.objects)
        {
            tracing::info!(%error, "cannot use the bucket's copy of the catalog; reading the log");
        }
    }

    pub(crate) fn fence(&self) -> Option<&Fence> {
        self.bucket.as_ref()?.fence.as_deref()
    }

    /// Says that the process is stopping. If the bucket's server then answers nothing for three
    /// seconds, every call fails from there on, which is as safe as a crash.
    pub fn begin_stopping(&self) {
        self.bucket.iter().for_each(|bucket| bucket.storage.begin_stopping());
    }

    /// Whether this opening has lost the right to write to its bucket, for good.
    pub fn is_fenced(&self) -> bool {
        !self.is_closed() && self.fence().is_some_and(Fence::is_fenced)
    }

    /// Whether this opening writes to a bucket, and has not reached it for longer than its lease.
    pub fn is_cut_off(&self) -> bool {
        self.fence().is_some_and(Fence::is_cut_off)
    }

    /// Whether an earlier writer's log entry may still land. The trusted core must then append one
    /// of its own before it relies on where the log ends.
    pub fn is_log_unsettled(&self) -> bool {
        self.fence().is_some_and(|fence| !fence.is_settled())
    }

    /// Stores one of the trusted core's objects.
    pub(crate) fn create_object(&self, object: &NewObject) -> Result<(), Error> {
        let create = || self.objects.create(object);
        match (object.name.kind, &self.bucket) {
            (ObjectKind::LogEntry, Some(InBucket { fence: Some(fence), .. })) => {
                fence.append(create)
            }
            (ObjectKind::Checkpoint, Some(bucket)) => {
                create().inspect(|()| *bucket.uncopied.lock() = Some(object.name.id.0 as u64))
            }
            _ => create(),
        }
    }

    /// Renews the bucket's copy of the catalog, if there is a newer checkpoint. Call it every few
    /// seconds while the store is served.
    pub fn tend_catalog_copy(&self) -> Result<(), Error> {
        self.check_writer()?;
        self.copy_catalog(false)
    }

    fn copy_catalog(&self, is_last_chance: bool) -> Result<(), Error> {
        let Some(bucket) = &self.bucket else { return Ok(()) };
        let (mut next, start) = (bucket.copying.lock(), self.environment.now());
        if next.is_some_and(|at| at > start) && !is_last_chance {
            return Ok(());
        }
        let Some(sequence) = bucket.uncopied.lock().take() else { return Ok(()) };
        let saved = self.catalog()?.save_copy(&self.objects, sequence);
        *next = Some(self.environment.now() + self.environment.since(start) * COPY_REST);
        saved.inspect_err(|_| _ = bucket.uncopied.lock().get_or_insert(sequence))
    }

    pub(super) fn leave_bucket(&self) {
        let Some(fence) = self.fence().filter(|fence| !fence.is_fenced()) else { return };
        if let Err(error) = self.copy_catalog(true) {
            tracing::warn!(%error, "cannot copy the catalog to the bucket");
        }
        if let Err(error) = fence.release() {
            tracing::warn!(%error, "cannot release the bucket, so another machine has to wait");
        }
    }
}
