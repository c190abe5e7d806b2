//! Which store a daemon opens, and how.

use std::{
    path::{self, Path, PathBuf},
    sync::Arc,
};

use sealstore_authority::PublicKey;
use sealstore_containers::{
    OpenError, Store, StoreOptions,
    storage::disk::{Disk, RealDisk},
};
use sealstore_ecall::{Backend, Host, InProcess};

use crate::{DaemonError, Settings, home};

type MakeBackend = Box<dyn FnOnce(Arc<dyn Host>) -> Arc<dyn Backend> + Send>;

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
}

/// Which store a daemon opens, and how.
#[must_use]
pub struct DaemonOptions {
    pub(crate) store: PathBuf,
    home: PathBuf,
    pub(crate) settings: Settings,
    pub(crate) mode: Mode,
    pub(crate) owner: Option<PublicKey>,
    backend: Option<MakeBackend>,
    disk: Arc<dyn Disk>,
}

impl DaemonOptions {
    /// The store in the folder `store`. An unshielded daemon keeps its sealing key in `home`.
    pub fn new(store: impl Into<PathBuf>, home: impl Into<PathBuf>) -> Self {
        let (settings, mode) = Default::default();
        Self {
            store: store.into(),
            home: home.into(),
            settings,
            mode,
            owner: None,
            backend: None,
            disk: Arc::new(RealDisk),
        }
    }

    /// Sets the settings.
    pub fn settings(mut self, settings: Settings) -> Self {
        self.settings = settings;
        self
    }

    /// Sets what the store is opened for.
    pub fn mode(mut self, mode: Mode) -> Self {
        self.mode = mode;
        self
    }

    /// Creates the store if there is none, blank, for the holder of this owner key to set up.
    pub fn create(mut self, owner: PublicKey) -> Self {
        self.owner = Some(owner);
        self
    }

    /// Lets sealstore's own tests stand on both sides of the boundary.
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
        if resolved(&self.home).starts_with(resolved(&self.store)) {
            return Err(DaemonError::HomeInStore(self.home.clone()));
        }
        if !may_create && !Store::exists(&self.store) {
            return Err(OpenError::NotAStore(self.store.clone()).into());
        }
        Ok(())
    }

    pub(crate) fn open_store(&self) -> Result<Store, OpenError> {
        let mut options = StoreOptions::default();
        options.index_memory = self.settings.index_memory.as_u64() as usize;
        options.disk = self.disk.clone();
        options.parity_percent = self.settings.parity_percent;
        options.striping = self.settings.striping;
        match self.mode {
            Mode::Normal if self.owner.is_some() && !Store::exists(&self.store) => {
                Store::create(&self.store, &options)
            }
            Mode::Normal => Store::open(&self.store, &options),
            Mode::Prepare => Store::open_objects(&self.store),
            Mode::Rescue => Store::open_read_only(&self.store, &options),
        }
    }

    pub(crate) fn start_backend(
        &mut self,
        host: Arc<dyn Host>,
    ) -> Result<Arc<dyn Backend>, DaemonError> {
        Ok(match (self.backend.take(), &self.settings.enclave) {
            (Some(make), _) => make(host),
            (None, _) if self.mode == Mode::Rescue => {
                Arc::new(InProcess::new(host, home::passing_key()?))
            }
            #[cfg(feature = "sgx")]
            (None, Some(enclave)) => Arc::new(sealstore_ecall::Sgx::load(enclave, host)?),
            #[cfg(not(feature = "sgx"))]
            (None, Some(_)) => return Err(DaemonError::NoSgx),
            (None, None) => Arc::new(InProcess::new(host, home::machine_key(&self.home)?)),
        })
    }
}

/// The absolute path with links followed, as far as it exists.
pub(crate) fn resolved(path: &Path) -> PathBuf {
    let path = path::absolute(path).unwrap_or_else(|_| path.into());
    let resolve =
        |known: &Path| Some(known.canonicalize().ok()?.join(path.strip_prefix(known).ok()?));
    path.ancestors().find_map(resolve).unwrap_or_else(|| path.clone()).components().collect()
}
