//! The way from a command to its store, embedded or remote.

use std::{
    mem,
    path::Path,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use anyhow::{Result, bail};
use backon::{ExponentialBuilder, Retryable};
use sealstore_agent::Retry;
use sealstore_client::{Client, ConnectOptions, Error, Owner, ProofEnclave};
use sealstore_server::{
    BackendKind, Daemon, DaemonError, DaemonOptions, Location, Mode, Readiness, Takeover,
};
use tokio::{
    runtime::Handle,
    sync::{Mutex, OnceCell},
    task::spawn_blocking,
};

use crate::{
    credentials::{self, KeyFile},
    exit::usage,
    interrupt,
    options::{Options, Place},
    output::{Printer, log, progress},
    places,
};

/// An interrupted opening that takes longer is abandoned, which is as safe as a crash.
const OPENING_GRACE: Duration = Duration::from_secs(2);

/// As many as [`Retry::default`] makes.
const DEFAULT_RETRIES: u32 = 6;
const CONNECT_BACKOFF: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_millis(500))
    .with_max_delay(Duration::from_secs(64));

/// What a command needs of a store that it may share with other processes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Need {
    /// It takes no lock and changes nothing, so it neither waits nor holds anyone up.
    Reading,
    /// Only to add this machine's sealed keys.
    Sealing,
    /// To be the writer if that is to be had at once, and otherwise only to read.
    Checking,
    Writing,
    /// Writing, with the whole deduplication index.
    Reducing,
    /// Likewise, and it sends data.
    Storing,
    /// Likewise, and it does not end by itself, so no other writer should wait for it.
    Serving,
}

pub(crate) struct Context {
    need: Need,
    pub options: Options,
    pub print: Printer,
    key: OnceCell<KeyFile>,
    /// A daemon is to be waited for even if nothing takes the first connection.
    is_address_known: AtomicBool,
    /// Held here, so that it is closed however the command ends. It is locked while it opens.
    daemon: Arc<Mutex<Option<Daemon>>>,
}

impl Context {
    pub(crate) fn new(options: Options, need: Need) -> Self {
        let print = Printer { is_json: options.json };
        Self {
            need,
            options,
            print,
            key: OnceCell::new(),
            is_address_known: false.into(),
            daemon: Arc::default(),
        }
    }

    pub(crate) async fn owner_key(&self) -> Result<&KeyFile> {
        self.key.get_or_try_init(|| KeyFile::of_owner(&self.options)).await
    }

    /// Acts for a tenant, with its identity or with the owner's key.
    pub(crate) async fn client(&self) -> Result<Client> {
        let client = match (self.options.place()?, credentials::identity(&self.options)?) {
            (Place::Server(url), Some(identity)) => {
                let options = self.connect_options(self.options.tenant.as_deref())?;
                self.with_retries(async || Client::connect(url, &identity, options.clone()).await)
                    .await?
            }
            (Place::Server(url), None) => {
                let options = self.connect_options(self.options.tenant.as_deref())?;
                let key = &self.owner_key().await?.key;
                let owner = async || Owner::connect(url, key.clone(), options.clone()).await;
                self.with_retries(async || owner().await?.client().await).await?
            }
            _ => self.connect(self.options.tenant.as_deref()).await?.client().await?,
        };
        if let Some(option) = self.options.for_client_encryption
            && client.attest().await?.store.encryption.is_none()
        {
            return Err(usage(format!("--{option} is for a client-encrypted store; leave it out")));
        }
        Ok(client)
    }

    /// Likewise, but waits for a daemon that is known to belong at the address and is not there,
    /// so that a restore outlasts one that has died just before it began.
    pub(crate) async fn client_for_restore(&self) -> Result<Client> {
        if let Place::Server(url) = self.options.place()? {
            let is_known = places::known(&self.options).has_server(url);
            self.is_address_known.store(is_known, Ordering::Relaxed);
        }
        self.client().await
    }

    /// Acts for a tenant that the daemon has named, which to an identity can only be its own.
    pub(crate) async fn client_of(&self, tenant: &str) -> Result<Client> {
        match credentials::identity(&self.options)? {
            Some(_) => self.client().await,
            None => Ok(self.connect(Some(tenant)).await?.client().await?),
        }
    }

    pub(crate) async fn owner(&self) -> Result<Owner> {
        self.connect(None).await
    }

    /// Acts as the owner even where the daemon can never be given the store's keys.
    pub(crate) async fn owner_of_any_store(&self) -> Result<Owner> {
        self.connect_unchecked(None).await
    }

    /// The embedded daemon, once it is open.
    pub(crate) async fn daemon(&self) -> Option<Daemon> {
        self.daemon.lock().await.clone()
    }

    /// Opens the store, and makes it and the owner's key if they are missing.
    pub(crate) async fn open_or_create(&self, store: &Location) -> Result<Daemon> {
        if self.options.open_unshielded {
            return Err(usage("--open-unshielded only reads; leave it out to change the store"));
        }
        let options = self.daemon_options(store);
        check(&options, true)?;
        self.check_enclave()?;
        credentials::identity(&self.options)?;
        // A bucket is asked only if the answer matters.
        let has_key = self.options.owner_key.is_some() || self.options.home_key().exists();
        let asked = store.clone();
        let has_store = async || spawn_blocking(move || asked.has_store()).await;
        if !(has_key && store.folder().is_none() || has_store().await??) {
            credentials::ensure_owner_key(&self.options)?;
        }
        self.open(options.create(self.owner_key().await?.key.public_key())).await
    }

    pub(crate) fn daemon_options(&self, store: &Location) -> DaemonOptions {
        let given = &self.options;
        let mode = match self.need {
            _ if given.open_unshielded => Mode::Rescue,
            Need::Reading => Mode::ReadOnly,
            Need::Sealing if store.folder().is_none() || may_be_copy(store) => Mode::Prepare,
            _ => Mode::Normal,
        };
        let options = DaemonOptions::new(store.clone(), &given.home)
            .settings(given.settings.clone())
            .mode(mode)
            .brief(self.need != Need::Serving)
            .wait_while(|| !interrupt::has_come())
            .takeover(if given.takes_over { Takeover::Now } else { Takeover::IfAbandoned })
            .index_later(!matches!(self.need, Need::Reducing | Need::Storing | Need::Serving));
        given.cache_dir.iter().fold(options, DaemonOptions::cache_in)
    }

    /// Starts the embedded daemon, unless it runs.
    pub(crate) async fn open(&self, options: DaemonOptions) -> Result<Daemon> {
        self.open_by(|| Daemon::open(options)).await
    }

    /// A check is the store's writer if it can be, so that it also verifies the store's caches.
    async fn open_to_check(&self, store: &Location) -> Result<Daemon> {
        let writing = self.daemon_options(store).wait_while(|| false).takeover(Takeover::Never);
        let reading = self.daemon_options(store).mode(Mode::ReadOnly).pin_objects(true);
        let (store, runtime) = (store.clone(), Handle::current());
        self.open_by(move || {
            match (!may_be_copy(&store)).then(|| Daemon::open(writing)) {
                Some(Ok(daemon)) if daemon.readiness() != Readiness::Locked => return Ok(daemon),
                Some(Ok(locked)) => runtime.block_on(locked.close())?,
                // If the store cannot be read either, the next error says why.
                Some(Err(_)) | None => {}
            }
            Daemon::open(reading)
        })
        .await
    }

    async fn open_by(
        &self,
        open: impl FnOnce() -> Result<Daemon, DaemonError> + Send + 'static,
    ) -> Result<Daemon> {
        let mut slot = self.daemon.clone().lock_owned().await;
        if let Some(daemon) = &*slot {
            return Ok(daemon.clone());
        }
        self.check_enclave()?;
        let open = move || {
            let daemon = slot.insert(open()?).clone();
            let stopping = daemon.clone();
            tokio::spawn(async move {
                interrupt::wait().await;
                stopping.begin_stopping();
            });
            Ok::<_, DaemonError>(daemon)
        };
        let daemon = spawn_blocking(open).await??;
        if daemon.readiness() != Readiness::Blank {
            self.remember_place();
        }
        Ok(daemon)
    }

    /// Notes that a store is at `--store`, so that no new one is made there by mistake.
    pub(crate) fn remember_place(&self) {
        if let Some(store) = self.options.store() {
            places::known(&self.options).add(store, None);
        }
    }

    /// Comes first, so that a mistyped enclave leaves no new store or key behind.
    fn check_enclave(&self) -> Result<()> {
        if let Some(file) = &self.options.settings.enclave
            && !self.options.open_unshielded
        {
            sealstore_ecall::measure(file)?;
            if !cfg!(feature = "sgx") {
                return Err(DaemonError::NoSgx.into());
            }
        }
        Ok(())
    }

    pub(crate) fn retry(&self) -> Retry {
        self.options.retries.map_or_else(Retry::default, Retry::times)
    }

    pub(crate) async fn close(self) -> Result<()> {
        let slot = tokio::time::timeout(OPENING_GRACE, self.daemon.lock()).await;
        if let Some(daemon) = slot.ok().and_then(|mut slot| slot.take()) {
            daemon.close().await?;
        }
        Ok(())
    }

    async fn connect(&self, tenant: Option<&str>) -> Result<Owner> {
        let owner = self.connect_unchecked(tenant).await?;
        if let Some(daemon) = self.daemon().await
            && daemon.readiness() == Readiness::Locked
            && daemon.backend() != BackendKind::Hardware
            && owner.verify_key().await?.enclave_policy.is_some()
        {
            bail!(
                "the store is shielded; pass --enclave FILE on SGX hardware, or --open-unshielded to read it on a machine that you trust"
            );
        }
        Ok(owner)
    }

    async fn connect_unchecked(&self, tenant: Option<&str>) -> Result<Owner> {
        let options = self.connect_options(tenant)?;
        match self.options.place()? {
            Place::Server(url) => {
                let key = &self.owner_key().await?.key;
                self.with_retries(async || Owner::connect(url, key.clone(), options.clone()).await)
                    .await
            }
            Place::Store(store) => {
                // A wrong folder is the likelier slip, so it is reported before a missing key.
                let daemon_options = self.daemon_options(store);
                check(&daemon_options, false)?;
                let key = self.owner_key().await?.key.clone();
                let is_told_how = self.options.open_unshielded || self.options.takes_over;
                let daemon = match self.need {
                    Need::Checking if !is_told_how => self.open_to_check(store).await?,
                    _ => self.open(daemon_options).await?,
                };
                let owner = Owner::in_process(daemon, key, options).await?;
                if self.options.open_unshielded {
                    log::note(
                        "The store is open unshielded, for reading: this machine sees its keys.",
                    );
                }
                Ok(owner)
            }
        }
    }

    fn connect_options(&self, tenant: Option<&str>) -> Result<ConnectOptions> {
        let given = &self.options;
        let mut options = ConnectOptions::default()
            .remember_in(given.home.join("seen"))
            .allow_unshielded(given.allow_unshielded)
            .speculative_keys(given.speculative_keys)
            .allow_stale(given.allow_stale)
            .accept_rollback(given.accept_rollback);
        if let Some(tenant) = tenant {
            options = options.tenant(tenant);
        }
        if let Some(rate) = given.limit_upload {
            options = options.limit_upload(rate.0);
        }
        if let Some(key) = given.daemon_key {
            options = options.daemon_key(key);
        }
        // A restore must not depend on it.
        let sends_data = matches!(self.need, Need::Storing | Need::Serving);
        if let Some(file) = given.proof_enclave.as_ref().filter(|_| sends_data) {
            options = options.proof_enclave(load_proof_enclave(file)?);
        }
        Ok(options)
    }

    /// An address where no daemon takes the connection is retried only on request, so that a
    /// mistyped one fails at once. Once a daemon has been there, it is waited for as at any time.
    async fn with_retries<T>(&self, connect: impl AsyncFn() -> Result<T, Error>) -> Result<T> {
        // Keys may come to live there, so it is made private before the client makes it at all.
        sealstore_server::create_home(&self.options.home).ok();
        let mut may_be_mistyped =
            self.options.retries.is_none() && !self.is_address_known.load(Ordering::Relaxed);
        let deserves_retry = |error: &Error| {
            let looks_mistyped = mem::take(&mut may_be_mistyped) && error.is_unconnected();
            error.is_transient() && !looks_mistyped
        };
        let retries = self.options.retries.unwrap_or(DEFAULT_RETRIES);
        let attempts = (|| connect()).retry(CONNECT_BACKOFF.with_max_times(retries as usize));
        Ok(attempts
            .when(deserves_retry)
            .notify(|error, delay| progress::retrying(error, delay))
            .await?)
    }
}

/// Opening a copy for writing may promote it, so in doubt it is only read.
fn may_be_copy(store: &Location) -> bool {
    store.is_copy().unwrap_or(true)
}

/// Refuses what opening the store would refuse at once.
pub(crate) fn check(options: &DaemonOptions, may_create: bool) -> Result<()> {
    options.check(may_create).map_err(|error| match error {
        DaemonError::Setting(problem) => usage(problem),
        other => other.into(),
    })
}

#[cfg(feature = "sgx")]
fn load_proof_enclave(file: &Path) -> Result<ProofEnclave> {
    Ok(ProofEnclave::load(file)?)
}

#[cfg(not(feature = "sgx"))]
fn load_proof_enclave(_: &Path) -> Result<ProofEnclave> {
    Err(DaemonError::NoSgx.into())
}
