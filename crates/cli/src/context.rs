//! Connects a command to its store, through an embedded daemon or a remote one.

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
    exit::usage,
    interrupt,
    key_files::{self, OwnerKeyFile},
    missing_store,
    options::{Options, StoreOrServer},
    output::{Printer, logging, progress},
};

/// After a signal, a store that is still opening gets this long to finish. Abandoning it is as safe
/// as a crash.
const OPENING_GRACE: Duration = Duration::from_secs(2);

/// This matches [`Retry::default`], so connecting is retried as often as a transfer.
const DEFAULT_RETRIES: u32 = 6;
const CONNECT_BACKOFF: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_millis(500))
    .with_max_delay(Duration::from_secs(64));

/// What a command needs of a store that it may share with other processes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum StoreNeed {
    /// It only reads. It takes no lock, so it neither waits for a writer nor delays one.
    Reading,
    /// It only adds the keys that are sealed to this machine.
    Sealing,
    /// It is the writer if the store is free, and otherwise only reads.
    Checking,
    Writing,
    /// It writes, and needs the whole deduplication index.
    Reducing,
    /// It needs what `Reducing` does, and also uploads data.
    Storing,
    /// It needs what `Storing` does, and runs until it is stopped, so no other writer should wait
    /// for it.
    Serving,
}

pub(crate) struct CommandContext {
    need: StoreNeed,
    pub options: Options,
    pub print: Printer,
    key: OnceCell<OwnerKeyFile>,
    /// A daemon has been reached at this address before, so even a refused first connection is
    /// retried.
    is_address_known: AtomicBool,
    /// The embedded daemon is kept here so that it is closed however the command ends. The mutex is
    /// locked while it opens.
    daemon: Arc<Mutex<Option<Daemon>>>,
}

impl CommandContext {
    pub(crate) fn new(options: Options, need: StoreNeed) -> Self {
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

    pub(crate) async fn owner_key(&self) -> Result<&OwnerKeyFile> {
        self.key.get_or_try_init(|| OwnerKeyFile::of_owner(&self.options)).await
    }

    /// Acts for a tenant, with its identity or with the owner's key.
    pub(crate) async fn client(&self) -> Result<Client> {
        let client = match (self.options.place()?, key_files::identity(&self.options)?) {
            (StoreOrServer::Server(url), Some(identity)) => {
                let options = self.connect_options(self.options.tenant.as_deref())?;
                self.with_retries(async || Client::connect(url, &identity, options.clone()).await)
                    .await?
            }
            (StoreOrServer::Server(url), None) => {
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

    /// Like [`Self::client`], but it waits for a daemon that has been reached at this address
    /// before. That way a restore survives a daemon that died just before it began.
    pub(crate) async fn client_for_restore(&self) -> Result<Client> {
        if let StoreOrServer::Server(url) = self.options.place()? {
            let is_known = missing_store::known(&self.options).has_server(url);
            self.is_address_known.store(is_known, Ordering::Relaxed);
        }
        self.client().await
    }

    /// Acts for a tenant whose name came from the daemon. An identity is only ever told its own
    /// tenant, so it connects as usual.
    pub(crate) async fn client_of(&self, tenant: &str) -> Result<Client> {
        match key_files::identity(&self.options)? {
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
        key_files::identity(&self.options)?;
        // Asking a bucket costs a request, so that is skipped if the owner's key exists anyway.
        let has_key = self.options.owner_key.is_some() || self.options.home_key().exists();
        let asked = store.clone();
        let has_store = async || spawn_blocking(move || asked.has_store()).await;
        if !(has_key && store.folder().is_none() || has_store().await??) {
            key_files::ensure_owner_key(&self.options)?;
        }
        self.open(options.create(self.owner_key().await?.key.public_key())).await
    }

    pub(crate) fn daemon_options(&self, store: &Location) -> DaemonOptions {
        let given = &self.options;
        let mode = match self.need {
            _ if given.open_unshielded => Mode::Rescue,
            StoreNeed::Reading => Mode::ReadOnly,
            StoreNeed::Sealing if store.folder().is_none() || may_be_copy(store) => Mode::Prepare,
            _ => Mode::Normal,
        };
        let options = DaemonOptions::new(store.clone(), &given.home)
            .settings(given.settings.clone())
            .mode(mode)
            .brief(self.need != StoreNeed::Serving)
            .wait_while(|| !interrupt::was_received())
            .stop_when(interrupt::was_received)
            .takeover(if given.takes_over { Takeover::Now } else { Takeover::IfAbandoned })
            .index_later(!matches!(
                self.need,
                StoreNeed::Reducing | StoreNeed::Storing | StoreNeed::Serving
            ));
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
            missing_store::known(&self.options).add(store, None);
        }
    }

    /// Call this before creating anything, so that a mistyped enclave leaves no new store or key
    /// behind.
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

    pub(crate) async fn close(&self) -> Result<()> {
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
            StoreOrServer::Server(url) => {
                let key = &self.owner_key().await?.key;
                self.with_retries(async || Owner::connect(url, key.clone(), options.clone()).await)
                    .await
            }
            StoreOrServer::Store(store) => {
                // A wrong folder is the likelier slip, so it is reported before a missing key.
                let daemon_options = self.daemon_options(store);
                check(&daemon_options, false)?;
                let key = self.owner_key().await?.key.clone();
                let is_told_how = self.options.open_unshielded || self.options.takes_over;
                let daemon = match self.need {
                    StoreNeed::Checking if !is_told_how => self.open_to_check(store).await?,
                    _ => self.open(daemon_options).await?,
                };
                let owner = Owner::in_process(daemon, key, options).await?;
                if self.options.open_unshielded {
                    logging::note(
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
        // The proof enclave is only loaded for uploads, so that a restore works without it.
        let sends_data = matches!(self.need, StoreNeed::Storing | StoreNeed::Serving);
        if let Some(file) = given.proof_enclave.as_ref().filter(|_| sends_data) {
            options = options.proof_enclave(load_proof_enclave(file)?);
        }
        Ok(options)
    }

    /// Retries `connect` after transient failures. If nothing accepts the very first connection,
    /// the address may be mistyped, so that fails at once unless `--retries` is given or the
    /// address is known.
    async fn with_retries<T>(&self, connect: impl AsyncFn() -> Result<T, Error>) -> Result<T> {
        // Keys may be stored in the home folder later, so it is created as private before the
        // client can create it with the default mode.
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

/// Opening a replica for writing may turn it into a store of its own, so in doubt it is only read.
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
