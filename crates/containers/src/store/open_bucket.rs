//! Opens a store in a bucket, with its caches in a local folder.

mod failures;

use std::{
    io,
    path::{Path, PathBuf},
    sync::Arc,
    time::Instant,
};

use self::failures::WatchedBucket;
use super::{Opened, Store};
use crate::{
    Bucket, ObjectKind, Objects, OpenError, Storage, StoreOptions, Takeover,
    access::{Access, Guard},
    cache_slot::CacheSlot,
    commit_marker::{RestorePoints, committed_view},
    environment::{Environment, TemporaryFolder},
    indexes::Indexes,
    lease::{Applicant, Lease},
    objects::FrameCache,
    storage::{self, INDEX_FOLDER, ReadOnly},
};

/// This many readers of one bucket keep their caches on one machine. Any more get temporary ones.
const CACHE_SLOTS: usize = 4;

/// What a bucket is opened for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum BucketAccess {
    /// To be its one writer.
    Write,
    /// To be its one writer, even if it holds no store yet.
    WriteOrCreate,
    /// To read it beside any writer, changing nothing in it.
    Read,
    /// To reach its objects with no lease and no caches, as [`Store::open_objects`] does.
    Objects,
}

impl Store {
    /// Opens the store in a bucket. Its caches go in a subfolder of `cache`, which can be deleted
    /// whenever the store is closed.
    ///
    /// To write, it may wait for another writer, as [`Takeover`] describes.
    pub fn open_bucket(
        bucket: &Bucket,
        access: BucketAccess,
        cache: &Path,
        options: &StoreOptions,
    ) -> Result<Self, OpenError> {
        Self::open_bucket_unless(bucket, access, cache, options, &|| false)
    }

    /// Like [`Store::open_bucket`], but once `is_stopping` returns true, it waits no longer and does
    /// not take the bucket over. It then fails with [`OpenError::Stopping`].
    pub fn open_bucket_unless(
        bucket: &Bucket,
        access: BucketAccess,
        cache: &Path,
        options: &StoreOptions,
        is_stopping: &dyn Fn() -> bool,
    ) -> Result<Self, OpenError> {
        let (environment, cache) = (&options.environment, cache.join(bucket.cache_name()));
        let (watched, visible) = connect(environment, bucket, access)?;
        let (last_failure, storage) = (watched.last_failure.clone(), watched as Arc<dyn Storage>);
        // Only a bucket that is or was a copy has a view of its own.
        let follows_log = access == BucketAccess::Read
            && (Arc::ptr_eq(&storage, &visible)
                || !RestorePoints(&*storage).is_copy().map_err(OpenError::from_copy)?);
        let (dir, guard, lease) = match access {
            BucketAccess::Objects => (PathBuf::new(), None, None),
            BucketAccess::Read => {
                let (dir, guard) = reader_folder(&**environment, &cache)?;
                (dir, Some(guard), None)
            }
            BucketAccess::Write | BucketAccess::WriteOrCreate => {
                let applicant =
                    Applicant { environment, storage: &storage, url: &bucket.to_string() };
                let (slot, lease) = become_writer(&applicant, &cache, options, is_stopping)?;
                (slot.folder.clone(), Some(Guard::CacheSlot { _slot: slot }), Some(lease))
            }
        };
        let (objects, indexes) = if access == BucketAccess::Objects {
            (Objects::with_cache(visible, None, options), Indexes::default())
        } else {
            let guarded: Arc<dyn Storage> = match &lease {
                Some(lease) => lease.clone(),
                None => Arc::new(ReadOnly(visible)),
            };
            let frames = FrameCache::open(
                environment.files(),
                &dir.join("frames"),
                options.bucket.cache_size,
            )?;
            (
                Objects::with_cache(guarded, Some(frames), options),
                Indexes::open(&dir.join(INDEX_FOLDER), options)?,
            )
        };
        let access = Access::to_bucket(environment.clone(), dir, guard, lease.is_some());
        let opened = Opened {
            access,
            storage,
            objects,
            indexes,
            reserve: None,
            lease,
            fallback_notes: None,
        };
        let store = Self::assemble(opened, options);
        if let Some(remote) = store.objects.reader().remote() {
            remote.last_failure.get_or_init(|| last_failure);
            if follows_log {
                remote.follow_log();
            }
        }
        store.warm_up(options).map_err(|error| match error.kind() {
            io::ErrorKind::NotConnected => OpenError::from_bucket(error.into()),
            _ => error.into(),
        })?;
        Ok(store)
    }

    /// How the store's bucket last failed, if it has since `start`.
    ///
    /// [`NotConnected`](io::ErrorKind::NotConnected) means that its server gave no answer for as long
    /// as it was asked, and [`StorageFull`](io::ErrorKind::StorageFull) that its quota is spent.
    pub fn bucket_failure_since(&self, start: Instant) -> Option<io::ErrorKind> {
        let last = *self.objects.reader().remote()?.last_failure.get()?.lock();
        last.filter(|&(time, _)| time >= start).map(|(_, kind)| kind)
    }

    /// Makes the first requests of a new opening at the same time, since each is a round trip.
    fn warm_up(&self, options: &StoreOptions) -> io::Result<()> {
        let Some(remote) = self.objects.reader().remote() else { return Ok(()) };
        if self.lease().is_some() && self.tags().is_ok_and(|tags| tags.cursor().is_empty()) {
            remote.expect_indexing();
        }
        let resume = || {
            let Some(lease) = self.lease() else { return Ok(()) };
            self.redundancy.resume(!lease.is_settled(), options.striping)?;
            Ok(self.objects.striping().map(drop)?)
        };
        let fill_catalog = || {
            if let Ok(catalog) = self.catalog()
                && catalog.cursor().is_empty()
                && let Err(error) = catalog.load_copy(&self.objects)
            {
                tracing::info!(%error, "cannot use the bucket's copy of the catalog; reading the log");
            }
        };
        let (environment, width) = (&options.environment, self.objects.width());
        environment
            .both(width, resume, || environment.both(width, || remote.preload(), fill_catalog))
            .0
    }
}

/// A bucket, and the part of it that may be seen. For a reader, that ends at a copy's commit
/// marker.
type Connected = (Arc<WatchedBucket>, Arc<dyn Storage>);

fn connect(
    environment: &Arc<dyn Environment>,
    bucket: &Bucket,
    access: BucketAccess,
) -> Result<Connected, OpenError> {
    let storage = Arc::new(WatchedBucket::new(environment.clone(), bucket.connect()?));
    let visible = || match access {
        BucketAccess::Read | BucketAccess::Objects => committed_view(storage.clone()),
        BucketAccess::Write | BucketAccess::WriteOrCreate => Ok(storage.clone() as _),
    };
    // A key header nearly always settles the question, with one request.
    let is_usable = || match storage.list(ObjectKind::KeyHeader, None, 1) {
        Err(error) => Err(OpenError::from_bucket(error)),
        Ok(headers) if !headers.is_empty() => Ok(true),
        Ok(_) if access == BucketAccess::WriteOrCreate => bucket.connect_to_create().map(|_| true),
        Ok(_) => storage::holds_a_store(&**environment, &*storage),
    };
    let (visible, is_usable) = environment.both(storage.width(), visible, is_usable);
    if !is_usable? {
        return Err(OpenError::NotAStore(bucket.to_string().into()));
    }
    Ok((storage, visible.map_err(OpenError::from_copy)?))
}

/// A cache slot, or a temporary folder if none is free or the cache folder cannot be written.
fn reader_folder(environment: &dyn Environment, cache: &Path) -> io::Result<(PathBuf, Guard)> {
    if let Ok(Some(slot)) = CacheSlot::take(environment, cache, "reader", CACHE_SLOTS) {
        return Ok((slot.folder.clone(), Guard::CacheSlot { _slot: slot }));
    }
    let folder = TemporaryFolder::create(environment.files())?;
    Ok((folder.path.clone(), Guard::Temporary { _folder: folder }))
}

/// Takes a cache slot and the lease. If the bucket is a copy, it stops being one.
fn become_writer(
    applicant: &Applicant,
    cache: &Path,
    options: &StoreOptions,
    is_stopping: &dyn Fn() -> bool,
) -> Result<(CacheSlot, Arc<Lease>), OpenError> {
    let (environment, mut bucket) = (&**applicant.environment, options.bucket);
    // A writer that may displace another on this machine needs a slot of its own meanwhile.
    let displaces = matches!(bucket.takeover, Takeover::Standby | Takeover::Now);
    let slot =
        CacheSlot::take(environment, cache, "writer", if displaces { CACHE_SLOTS } else { 1 })?;
    let slot = slot.ok_or_else(|| applicant.refusal())?;
    // Fencing assumes that the old writer has at most one log entry in flight. Replication has
    // many, so it is never displaced while it runs.
    if bucket.takeover == Takeover::Now
        && RestorePoints(&**applicant.storage).is_copy().map_err(OpenError::from_copy)?
    {
        bucket.takeover = Takeover::IfAbandoned;
    }
    let lease =
        applicant.acquire_unless(slot.id(environment), options.is_brief, &bucket, is_stopping)?;
    let opened = RestorePoints(&*lease).open_for_writing();
    opened.inspect_err(|_| _ = lease.release()).map_err(OpenError::from_copy)?;
    Ok((slot, lease))
}
