//! Which store a daemon opens, and how.

use std::{path::PathBuf, sync::Arc};

use bytes::Bytes;
use sealstore_attestation::Verifier;
use sealstore_authority::PublicKey;
use sealstore_containers::{
    BucketAccess, Location, OpenError, Store, StoreOptions, Takeover,
    environment::disk::{Disk, RealDisk},
};
use sealstore_ecall::{Backend, BackendKind, Host, InProcess, Role};

use crate::{
    backend::{MakeBackend, start_backend},
    error::DaemonError,
    home,
    settings::Settings,
    writer_wait,
};

/// What a daemon opens its store for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Mode {
    /// To serve it.
    #[default]
    Normal,
    /// To have the owner seal its keys to a new enclave, while another daemon still serves it.
    Prepare,
    /// To read it with the owner's key, in this process, changing nothing.
    Rescue,
    /// To serve reads beside its writer, following what that adds, and changing nothing.
    ReadOnly,
}

/// Which store a daemon opens, and how.
#[must_use]
pub struct DaemonOptions {
    pub(crate) store: Location,
    home: PathBuf,
    cache: Option<PathBuf>,
    takeover: Takeover,
    is_brief: bool,
    keep_waiting: Option<Box<dyn Fn() -> bool + Send>>,
    is_stopping: Box<dyn Fn() -> bool + Send>,
    pub(crate) pins_objects: bool,
    indexes_later: bool,
    pub(crate) settings: Settings,
    pub(crate) mode: Mode,
    pub(crate) owner: Option<PublicKey>,
    pub(crate) verifier: Verifier,
    backend: Option<MakeBackend>,
    disk: Arc<dyn Disk>,
}

impl DaemonOptions {
    /// The store in a folder or a bucket. An unshielded daemon keeps its sealing key in `home`.
    pub fn new(store: impl Into<Location>, home: impl Into<PathBuf>) -> Self {
        let store = store.into();
        let is_bucket = store.folder().is_none();
        Self {
            store,
            home: home.into(),
            cache: None,
            takeover: Takeover::default(),
            is_brief: false,
            keep_waiting: None,
            is_stopping: Box::new(|| false),
            pins_objects: false,
            indexes_later: false,
            settings: if is_bucket { Settings::for_bucket() } else { Settings::default() },
            mode: Mode::default(),
            owner: None,
            verifier: Verifier::default(),
            backend: None,
            disk: Arc::new(RealDisk),
        }
    }

    /// Replaces the default settings.
    pub fn settings(mut self, settings: Settings) -> Self {
        self.settings = settings;
        self
    }

    /// Sets what the store is opened for.
    pub fn mode(mut self, mode: Mode) -> Self {
        self.mode = mode;
        self
    }

    /// Keeps a bucket's caches under this folder, instead of under `cache` in the home folder.
    pub fn cache_in(mut self, folder: impl Into<PathBuf>) -> Self {
        self.cache = Some(folder.into());
        self
    }

    /// Sets what to do if a bucket has a writer.
    pub fn takeover(mut self, takeover: Takeover) -> Self {
        self.takeover = takeover;
        self
    }

    /// Says that this opening ends by itself, as a backup does and a server does not. Other writers
    /// can then [wait](Self::wait_while) for it.
    pub fn brief(mut self, is_brief: bool) -> Self {
        self.is_brief = is_brief;
        self
    }

    /// Waits for a [brief](Self::brief) writer that has the store, and logs a warning that says so.
    /// It asks `keep_waiting` about twice a second, and fails once that returns false. It also fails
    /// once a writer in this same process has had the store for ten seconds.
    pub fn wait_while(mut self, keep_waiting: impl Fn() -> bool + Send + 'static) -> Self {
        self.keep_waiting = Some(Box::new(keep_waiting));
        self
    }

    /// Once `is_stopping` returns true, opening no longer waits for a bucket's writer, does not take
    /// the bucket over, and fails. It is asked several times a second.
    pub fn stop_when(mut self, is_stopping: impl Fn() -> bool + Send + 'static) -> Self {
        self.is_stopping = Box::new(is_stopping);
        self
    }

    /// Has a folder's writer put its deletions off while this [`Mode::ReadOnly`] daemon is open,
    /// so that a check finds all that the log named when it began.
    pub fn pin_objects(mut self, pins: bool) -> Self {
        self.pins_objects = pins;
        self
    }

    /// Opens the store without waiting for the deduplication index, which then catches up while
    /// the daemon [serves](crate::Daemon::serve). Uploads find fewer duplicates until it has. A
    /// [brief](Self::brief) opening of a folder waits all the same, since it never serves.
    pub fn index_later(mut self, later: bool) -> Self {
        self.indexes_later = later;
        self
    }

    /// Creates the store if there is none, blank, for the holder of this owner key to set up.
    pub fn create(mut self, owner: PublicKey) -> Self {
        self.owner = Some(owner);
        self
    }

    /// Verifies the evidence of proof enclaves against another root certificate than Intel's.
    pub fn verifier(mut self, verifier: Verifier) -> Self {
        self.verifier = verifier;
        self
    }

    /// Lets sealstore's own tests wrap the core, to watch or alter its ECalls and OCalls.
    #[doc(hidden)]
    pub fn backend(
        mut self,
        make: impl FnOnce(Arc<dyn Host>) -> Arc<dyn Backend> + Send + 'static,
    ) -> Self {
        self.backend = Some(Box::new(make));
        self
    }

    /// Lets sealstore's own tests choose the disk under the objects.
    #[doc(hidden)]
    pub fn disk(mut self, disk: Arc<dyn Disk>) -> Self {
        self.disk = disk;
        self
    }

    /// Reports what [`Daemon::open`](crate::Daemon::open) would refuse at once, changing nothing.
    pub fn check(&self, may_create: bool) -> Result<(), DaemonError> {
        self.settings.check()?;
        self.store.check().map_err(OpenError::from)?;
        let Location::Folder(folder) = &self.store else { return Ok(()) };
        if self.store.contains(&Location::Folder(self.home.clone())) {
            return Err(DaemonError::HomeInStore(self.home.clone()));
        }
        if !may_create && !Store::exists(folder) {
            return Err(OpenError::NotAStore(folder.clone()).into());
        }
        Ok(())
    }

    pub(crate) fn indexes_later(&self) -> bool {
        self.indexes_later && !(self.is_brief && self.store.folder().is_some())
    }

    pub(crate) fn open_store(&self) -> Result<Store, OpenError> {
        let keep_waiting = || self.keep_waiting.as_ref().is_some_and(|keep_waiting| keep_waiting());
        writer_wait::open_when_free(&self.store, || self.try_open_store(), keep_waiting)
    }

    fn try_open_store(&self) -> Result<Store, OpenError> {
        let mut options = StoreOptions::default();
        options.is_brief = self.is_brief;
        options.index_memory = self.settings.index_memory.as_u64() as usize;
        options.object_disk = Some(self.disk.clone());
        options.fallback_notes = Some(self.home.join("damage"));
        options.parity_percent = self.settings.parity_percent;
        options.striping = self.settings.striping;
        options.bucket.cache_size = self.settings.bucket_cache.as_u64();
        options.bucket.lease = self.settings.lease;
        options.bucket.takeover = self.takeover;
        match (&self.store, self.mode) {
            (Location::Bucket(bucket), mode) => {
                let access = match mode {
                    Mode::Normal if self.owner.is_some() => BucketAccess::WriteOrCreate,
                    Mode::Normal => BucketAccess::Write,
                    Mode::Prepare => BucketAccess::Objects,
                    Mode::Rescue | Mode::ReadOnly => BucketAccess::Read,
                };
                let cache = self.cache.clone().unwrap_or_else(|| self.home.join("cache"));
                let cache = cache.join("buckets");
                Store::open_bucket_unless(bucket, access, &cache, &options, &self.is_stopping)
            }
            (Location::Folder(folder), Mode::Normal) => match self.owner {
                Some(_) if !Store::exists(folder) => match Store::create(folder, &options) {
                    // Another process has created it in the meantime.
                    Err(OpenError::AlreadyAStore(_)) => Store::open(folder, &options),
                    created => created,
                },
                _ => Store::open(folder, &options),
            },
            (Location::Folder(folder), Mode::Prepare) => Store::open_objects(folder),
            (Location::Folder(folder), Mode::Rescue | Mode::ReadOnly) => {
                Store::open_read_only(folder, &options)
            }
        }
    }

    pub(crate) fn start_backend(
        &mut self,
        host: Arc<dyn Host>,
    ) -> Result<Arc<dyn Backend>, DaemonError> {
        match self.backend.take() {
            Some(make) => Ok(make(host)),
            None if self.mode == Mode::Rescue => {
                Ok(Arc::new(InProcess::new(host, home::ephemeral_key()?)))
            }
            None => match start_backend(
                Role::Store,
                self.settings.enclave.as_deref(),
                &self.home,
                host.clone(),
            ) {
                // A reader must work with a read-only home folder. It then has no sealing key, and
                // the owner's key unlocks the store.
                Err(DaemonError::Home { .. }) if self.mode == Mode::ReadOnly && self.is_brief => {
                    Ok(Arc::new(InProcess::new(host, home::ephemeral_key()?)))
                }
                started => started,
            },
        }
    }

    /// The secret that a core of this kind mixes into its sealing keys, if it needs one.
    pub(crate) fn extra_sealing_key(&self, kind: BackendKind) -> Result<Bytes, DaemonError> {
        match home::extra_sealing_key(kind, &self.home) {
            // A reader can do without, since the owner's key unlocks the store.
            Err(_) if self.mode == Mode::ReadOnly && self.is_brief => Ok(Bytes::new()),
            key => key,
        }
    }
}
