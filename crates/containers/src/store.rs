//! An open store: the one type that a daemon holds. It passes each call on to one of its parts.

mod open_bucket;
mod open_folder;

use std::{
    fmt, io,
    path::Path,
    sync::{Arc, Weak, atomic::Ordering::Relaxed},
    time::SystemTime,
};

use sealstore_proto::internal::FindSuspects;

pub use self::open_bucket::BucketAccess;
use sealstore_proto::Rope;

use crate::{
    Catalog, Error, Health, ObjectKind, Objects, ScrubCounts, ScrubStep, SizeEstimate, Storage,
    StoreOptions, TagIndex, Wanted,
    access::Access,
    bucket_writer::BucketWriter,
    damage::DamageTracker,
    free_space::FreeSpace,
    indexes::Indexes,
    io_errors::AtPath,
    lease::Lease,
    ocall::{CountCalls, IndexCalls, LedgerFiles, ObjectCalls, OcallServer, Scratch},
    pins::Pins,
    redundancy::Redundancy,
    scrub::Scrubber,
    spreading::Spreading,
    storage::{INDEX_FOLDER, KIND_FOLDERS, LocalStorage, Reserve},
};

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
    access: Arc<Access>,
    storage: Arc<dyn Storage>,
    objects: Arc<Objects>,
    indexes: Arc<Indexes>,
    free_space: Arc<FreeSpace>,
    redundancy: Arc<Redundancy>,
    spreading: Arc<Spreading>,
    pins: Arc<Pins>,
    damage: Arc<DamageTracker>,
    scrubber: Scrubber,
    bucket_writer: Option<Arc<BucketWriter>>,
    ocalls: OcallServer,
}

/// What each way of opening a store has to provide.
struct Opened<'a> {
    access: Access,
    /// The folder or the bucket itself, with no lease, commit marker or read-only guard over it.
    storage: Arc<dyn Storage>,
    objects: Objects,
    indexes: Indexes,
    reserve: Option<Reserve>,
    lease: Option<Arc<Lease>>,
    fallback_notes: Option<&'a Path>,
}

impl Store {
    /// Builds a store that writes to no folder.
    fn assemble(opened: Opened, options: &StoreOptions) -> Self {
        Self::assemble_over(opened, None, options)
    }

    /// Builds the parts of a store, each from those before it. Its objects are written to `folder`.
    fn assemble_over(
        opened: Opened,
        folder: Option<Arc<LocalStorage>>,
        options: &StoreOptions,
    ) -> Self {
        let Opened { access, storage, objects, indexes, reserve, lease, fallback_notes } = opened;
        let (access, objects, indexes) = (Arc::new(access), Arc::new(objects), Arc::new(indexes));
        let free_space = Arc::new(FreeSpace::new(access.clone(), objects.clone(), reserve));
        let redundancy = Arc::new(Redundancy {
            access: access.clone(),
            objects: objects.clone(),
            free_space: free_space.clone(),
            striped_above: options.striped_above,
            large_above: options.large_above,
        });
        let spreading = Arc::new(Spreading::new(
            access.clone(),
            free_space.clone(),
            folder,
            options.large_above,
        ));
        let pins = Arc::new(Pins::new(access.clone(), objects.clone()));
        let damage = Arc::new(DamageTracker::new(
            access.clone(),
            objects.clone(),
            storage.clone(),
            fallback_notes,
            options.large_above,
        ));
        let scrubber = Scrubber::new(access.clone(), objects.clone(), damage.clone());
        let bucket_writer = lease.clone().map(|lease| {
            Arc::new(BucketWriter::new(
                access.environment.clone(),
                objects.clone(),
                indexes.clone(),
                lease,
            ))
        });
        let ocalls = OcallServer {
            access: access.clone(),
            objects: ObjectCalls {
                access: access.clone(),
                objects: objects.clone(),
                bucket_writer: bucket_writer.clone(),
                free_space: free_space.clone(),
                pins: pins.clone(),
                damage: damage.clone(),
                container_bytes_read: 0.into(),
                newest_entry: Default::default(),
            },
            indexes: IndexCalls {
                access: access.clone(),
                indexes: indexes.clone(),
                objects: objects.clone(),
                redundancy: redundancy.clone(),
                spreading: spreading.clone(),
            },
            counts: CountCalls::new(access.clone(), free_space.clone()),
            scratch: Scratch::new(access.clone()),
            ledger: LedgerFiles::new(access.clone()),
            damage: damage.clone(),
            free_space: free_space.clone(),
            lease,
        };
        Self {
            access,
            storage,
            objects,
            indexes,
            free_space,
            redundancy,
            spreading,
            pins,
            damage,
            scrubber,
            bucket_writer,
            ocalls,
        }
    }

    /// Answers an encoded `HostRequest` with an encoded `HostReply`.
    ///
    /// It never panics. A reply carries only a code, so the cause of a failure goes to `tracing`.
    pub fn serve(&self, request: Vec<u8>) -> Vec<u8> {
        self.serve_vectored(request.into()).into_vec()
    }

    /// Like [`Store::serve`], with both messages in pieces, so that no payload is copied into one.
    pub fn serve_vectored(&self, request: Rope) -> Rope {
        self.ocalls.serve(request)
    }

    /// The store's objects.
    pub fn objects(&self) -> &Objects {
        &self.objects
    }

    /// The catalog, unless the store was opened with [`open_objects`](Self::open_objects).
    pub fn catalog(&self) -> Result<&Catalog, Error> {
        self.indexes.catalog()
    }

    /// The tag index, unless the store was opened with [`open_objects`](Self::open_objects).
    pub fn tags(&self) -> Result<&TagIndex, Error> {
        self.indexes.tags()
    }

    /// The bytes of containers that [`serve`](Self::serve) has handed out.
    pub fn container_bytes_read(&self) -> u64 {
        self.ocalls.objects.container_bytes_read.load(Relaxed)
    }

    /// Measures the store. This visits every file.
    pub fn usage(&self) -> io::Result<Usage> {
        let Access { environment, files, dir, is_bucket, .. } = &*self.access;
        let length = |folder| files.total_length(&dir.join(folder));
        let index_bytes = length(INDEX_FOLDER)?;
        let sizes: Vec<_> = if *is_bucket {
            environment.try_map(self.storage.width(), ObjectKind::ALL, |&kind| {
                self.storage.total_size(kind)
            })?
        } else {
            KIND_FOLDERS.into_iter().map(length).collect::<io::Result<_>>()?
        };
        Ok(Usage { object_bytes: sizes.into_iter().fold(0, u64::saturating_add), index_bytes })
    }

    /// About how much the store holds. It lists one page of containers, and measures a few.
    pub fn estimate_size(&self) -> Result<SizeEstimate, Error> {
        self.objects.estimate_size()
    }

    /// Returns once the catalog and the folder have answered. It fails if the folder is gone or
    /// cannot be read. It sends no request to a bucket.
    pub fn probe(&self) -> Result<(), Error> {
        self.catalog().map(Catalog::cursor).ok();
        self.access.check_folder()?;
        let Access { files, dir, is_bucket, .. } = &*self.access;
        if !is_bucket && files.list(dir)?.next().transpose()?.is_none() {
            Err(io::Error::other("it is empty; check that its disk is mounted")).at(dir)?;
        }
        Ok(())
    }

    /// While this is upgraded and held, log entries may use the last room on a full disk. That
    /// room is kept for garbage collection, since nothing else can free space.
    pub fn last_room(&self) -> Weak<()> {
        self.free_space.last_room()
    }

    /// Keeps a writer on this machine from deleting containers and log entries, until this store
    /// is closed. The writer does not wait; it deletes them later. In a bucket this does nothing.
    pub fn pin_objects(&self) {
        self.pins.pin();
    }

    /// Verifies the caches and the format marker. With `mends`, the marker is written again, and a
    /// damaged cache is given up: its cursor is empty until an update clears it. The stripes are
    /// then brought up to date too.
    pub fn inspect_caches(&self, mends: bool) -> Result<Health, Error> {
        self.ocalls.indexes.inspect(mends)
    }

    /// Mends what reads had to heal in memory, looks for missing files if that is due, and says
    /// what is left for the trusted core. Call it every few seconds while the store is served.
    pub fn watch(&self) -> Result<Wanted, Error> {
        self.damage.watch()
    }

    /// Says what the trusted core should do before anything relies on the store being whole.
    pub fn look_for_damage(&self) -> Result<Wanted, Error> {
        self.access.check_writer()?;
        self.damage.find_suspects(FindSuspects { takes_inventory: true, ..Default::default() })?;
        Ok(self.wanted())
    }

    /// Like [`look_for_damage`](Self::look_for_damage), but it reads few containers' headers again.
    pub fn glance_for_damage(&self) -> Result<Wanted, Error> {
        self.access.check_writer()?;
        self.damage.glance().map(|()| self.wanted())
    }

    /// What is already known to be left for the trusted core. It reads nothing, and never waits.
    pub fn wanted(&self) -> Wanted {
        self.damage.wanted()
    }

    /// Whether the only sign of damage is that the log was longer once, as after a rollback.
    pub fn suspects_only_lost_end(&self) -> bool {
        self.damage.suspects_only_lost_end()
    }

    /// Verifies the object that has waited longest, and mends it if need be. What it finds goes
    /// to `tracing` and [`scrub_counts`](Self::scrub_counts), and what it cannot mend is noted for
    /// a repair. The caller sets the pace.
    pub fn scrub(&self, now: SystemTime) -> Result<ScrubStep, Error> {
        self.scrubber.step(now)
    }

    /// What scrubbing has found since the store was opened.
    pub fn scrub_counts(&self) -> ScrubCounts {
        self.scrubber.counts()
    }

    /// Does what is due on the stripes and the removals that were put off, and fans out a folder
    /// that has grown large. Call it every few seconds while the store is served.
    pub fn tend_stripes(&self) -> Result<(), Error> {
        self.access.check_writer()?;
        self.pins.remove_postponed()?;
        self.spreading.fan_out(false, &|| self.objects.stripes().backlog().is_hurried());
        self.redundancy.tend_stripes()
    }

    /// Renews the bucket's copy of the catalog, if there is a newer checkpoint. Call it every few
    /// seconds while the store is served.
    pub fn tend_catalog_copy(&self) -> Result<(), Error> {
        self.access.check_writer()?;
        self.bucket_writer.as_ref().map_or(Ok(()), |writer| writer.tend_catalog_copy())
    }

    /// Whether this store has lost the right to write to its bucket, for good.
    pub fn is_fenced(&self) -> bool {
        !self.access.is_closed() && self.lease().is_some_and(Lease::is_fenced)
    }

    /// Whether this store writes to a bucket, and has not reached it for longer than its lease.
    pub fn is_cut_off(&self) -> bool {
        self.lease().is_some_and(Lease::is_overdue)
    }

    /// Whether a log entry of an earlier writer may still arrive in the bucket. The trusted core
    /// must then append an entry of its own before it relies on where the log ends.
    pub fn is_log_unsettled(&self) -> bool {
        self.lease().is_some_and(|lease| !lease.is_settled())
    }

    /// Ends any long work on the stripes, so that closing is quick. The next writer takes it up.
    pub fn hurry(&self) {
        self.objects.stripes().backlog().hurry();
    }

    /// Says that the process is stopping. If the bucket's server then answers nothing for three
    /// seconds, every call fails from there on, which is as safe as a crash.
    pub fn begin_stopping(&self) {
        self.storage.begin_stopping();
    }

    /// Puts new containers in stripes, writes the caches out and gives up the lock;
    /// [`serve`](Self::serve) fails from then on.
    ///
    /// Dropping does the same. An error loses no object: the caches are only behind.
    pub fn close(&self) -> io::Result<()> {
        self.access.close(|was_open| {
            if was_open && self.access.is_writer && !self.lease().is_some_and(Lease::is_fenced) {
                self.pins.remove_postponed().ok();
                self.spreading.close();
                self.scrubber.close();
                self.redundancy.finish();
                if let Some(writer) = &self.bucket_writer {
                    writer.close();
                }
            }
            self.pins.close();
            Ok(self.indexes.close()?)
        })
    }

    fn lease(&self) -> Option<&Lease> {
        self.bucket_writer.as_ref().map(|writer| &*writer.lease)
    }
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
        f.debug_struct("Store").field("dir", &self.access.dir).finish_non_exhaustive()
    }
}
