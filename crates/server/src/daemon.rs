//! A running daemon.

use std::{
    fmt,
    path::Path,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, AtomicU64, Ordering},
    },
};

use bytes::Bytes;
use futures_util::{FutureExt, StreamExt};
use prost::Message;
use sealstore_authority::Digest;
use sealstore_containers::Store;
use sealstore_ecall::{BackendKind, Host};
use sealstore_proto::{
    internal::{Open, OpenMode, Rpc, core_request::Call},
    v1::{
        AttestReply, AttestRequest, Claims, ErrorCode, KeysReply, MaskedRequest, StoreState,
        Warrant,
    },
};
use tonic::Status;

use crate::{
    ByteSize, DaemonError, DaemonOptions, Location, Mode, ScrubCounts,
    audit::AuditLog,
    core::Core,
    gate::{Front, Party},
    mending::Mending,
    shared::Shared,
    tunnel::Messages,
    waiting::Turn,
};

/// Whether a daemon can serve its store.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Readiness {
    /// The owner has yet to set the store up.
    Blank,
    /// The keys are sealed to another machine or enclave, until the owner recovers the store.
    Locked,
    /// It can.
    Ready {
        /// Whether the owner's policy accepts only attested enclaves.
        shielded: bool,
    },
}

/// What the core has done since it started.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counters {
    /// The chunks that uploads sent.
    pub chunks: u64,
    /// The duplicates found among the most frequent chunks, inside the core.
    pub first_phase_duplicates: u64,
    /// The duplicates found through the host's index.
    pub second_phase_duplicates: u64,
    /// What the container cache holds now.
    pub cache_size: ByteSize,
    /// The calls into the core.
    pub ecalls: u64,
    /// The core's calls to the host.
    pub ocalls: u64,
    /// What those read from containers.
    pub container_reads: ByteSize,
    /// What the scrubber has verified, mended and found beyond mending.
    pub scrub: ScrubCounts,
}

/// The lengths of a store's files.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct DiskUsage {
    /// Containers, the log and the keys.
    pub objects: ByteSize,
    /// The caches that can be rebuilt from them.
    pub indexes: ByteSize,
}

/// A store with its trusted core. Clones share them.
#[derive(Clone)]
pub struct Daemon {
    pub(crate) shared: Arc<Shared>,
    host: Arc<StoreHost>,
    location: Arc<Location>,
    mode: Mode,
    pub(crate) is_stalled: Arc<AtomicBool>,
    pub(crate) mending: Arc<Mending>,
}

struct StoreHost {
    store: Store,
    calls: AtomicU64,
    /// Present while this is the store's writer.
    turn: Mutex<Option<Turn>>,
}

impl Host for StoreHost {
    fn call(&self, request: Vec<u8>) -> Vec<u8> {
        self.calls.fetch_add(1, Ordering::Relaxed);
        self.store.serve(request)
    }
}

impl Daemon {
    /// Whether `folder` is a store.
    pub fn store_exists(folder: &Path) -> bool {
        Store::exists(folder)
    }

    /// Opens the store and starts its core. This blocks, for long if the indexes must be rebuilt,
    /// or it waits for another writer.
    pub fn open(mut options: DaemonOptions) -> Result<Self, DaemonError> {
        options.check(options.owner.is_some())?;
        let audit = Arc::new(AuditLog::open(options.settings.audit_log.as_deref())?);
        let store = options.open_store()?;
        let turn = Mutex::new((options.mode == Mode::Normal).then(|| Turn::begin(&options.store)));
        let host = Arc::new(StoreHost { store, calls: AtomicU64::new(0), turn });
        if options.pins_objects && options.mode == Mode::ReadOnly {
            host.store.pin_objects();
        }
        let backend = options.start_backend(host.clone())?;
        let machine_key = options.added_key(backend.kind())?;
        let DaemonOptions {
            settings, mode, owner, store: location, indexes_later, verifier, ..
        } = options;
        let open = Open {
            settings: Some(settings.for_core()),
            mode: match mode {
                Mode::Normal => OpenMode::Normal,
                Mode::Prepare => OpenMode::Prepare,
                Mode::Rescue => OpenMode::Rescue,
                Mode::ReadOnly => OpenMode::ReadOnly,
            }
            .into(),
            expected_owner: owner
                .map(|key| Bytes::copy_from_slice(key.as_bytes()))
                .unwrap_or_default(),
            settles_log: host.store.is_log_unsettled(),
            indexes_later,
            is_far: location.folder().is_none(),
            machine_key,
        };
        let front = Front::Store { extra_hosts: settings.hosts.clone() };
        let core = Core::open(backend, Call::Open(open), front, audit.clone());
        let mut core = core.map_err(DaemonError::from_code)?;
        core.last_room = host.store.last_room();
        let shared = Shared::new(core, &settings, audit, verifier)?;
        let location = Arc::new(location.resolved());
        Ok(Self {
            shared,
            host,
            location,
            mode,
            is_stalled: Arc::default(),
            mending: Arc::default(),
        })
    }

    /// Where the store is. A folder's path is absolute.
    pub fn location(&self) -> &Location {
        &self.location
    }

    pub(crate) fn store(&self) -> &Store {
        &self.host.store
    }

    /// What the store was opened for.
    pub fn mode(&self) -> Mode {
        self.mode
    }

    /// Where the core runs.
    pub fn backend(&self) -> BackendKind {
        self.shared.core.kind()
    }

    /// Whether the daemon can serve its store.
    pub fn readiness(&self) -> Readiness {
        self.shared.readiness()
    }

    /// Resolves once the owner has given the core its keys, which in [`Mode::Prepare`] is all
    /// that there is to wait for.
    pub async fn unlocked(&self) {
        self.shared
            .core
            .gate()
            .wait_for(|gate| gate.state == StoreState::Ready || gate.version > 0)
            .await
            .ok();
    }

    /// The digest of the core's certificate, by which an owner far away can know an unshielded
    /// daemon that is blank or locked. It is new at each start.
    pub async fn daemon_key(&self) -> Result<Digest, DaemonError> {
        let attested =
            self.shared.on_worker(|core| core.attest(vec![0; 32].into(), Bytes::new())).await;
        let claims = attested
            .and_then(|attested| Claims::decode(attested.claims).map_err(|_| ErrorCode::Internal));
        Ok(Digest::of(&[&claims.map_err(DaemonError::from_code)?.certificate]))
    }

    /// What the core has done since it started.
    pub async fn counters(&self) -> Result<Counters, DaemonError> {
        let counters =
            self.shared.on_worker(Core::counters).await.map_err(DaemonError::from_code)?;
        Ok(Counters {
            chunks: counters.chunks,
            first_phase_duplicates: counters.first_phase_duplicates,
            second_phase_duplicates: counters.second_phase_duplicates,
            cache_size: ByteSize(counters.cache_bytes),
            ecalls: self.shared.core.calls.load(Ordering::Relaxed),
            ocalls: self.ocalls(),
            container_reads: ByteSize(self.host.store.container_bytes_read()),
            scrub: self.store().scrub_counts(),
        })
    }

    pub(crate) fn ocalls(&self) -> u64 {
        self.host.calls.load(Ordering::Relaxed)
    }

    pub(crate) fn is_leaving(&self) -> bool {
        *self.shared.is_leaving.borrow()
    }

    /// Ends all sessions now, and with that [`Daemon::serve`], without its grace period.
    pub fn stop_now(&self) {
        self.shared.stop_now();
    }

    /// Says that the process is stopping, so that a bucket which hangs cannot hold that up. If its
    /// server answers nothing for three seconds from now on, all work on the store fails.
    pub fn begin_stopping(&self) {
        self.store().begin_stopping();
    }

    /// Measures the store. This blocks, and visits every file.
    pub fn disk_usage(&self) -> Result<DiskUsage, DaemonError> {
        let usage = self.host.store.usage()?;
        Ok(DiskUsage {
            objects: ByteSize(usage.object_bytes),
            indexes: ByteSize(usage.index_bytes),
        })
    }

    /// Ends all sessions, writes the counts and the indexes out and releases the store.
    pub async fn close(&self) -> Result<(), DaemonError> {
        self.mend_after_backups().await;
        self.shared.close().await;
        let host = self.host.clone();
        if let Ok(Err(error)) =
            self.shared.workers.run(Party::Host, move || host.store.close()).await
        {
            tracing::warn!(
                "cannot write the indexes out ({error}); the next start rebuilds what is missing"
            );
        }
        self.host.turn.lock().map(|mut turn| turn.take()).ok();
        Ok(())
    }

    /// The `Attest` RPC, for sealstore's own client.
    #[doc(hidden)]
    pub async fn attest(&self, request: AttestRequest) -> Result<AttestReply, Status> {
        // Nothing else follows the writer here, and the client may have seen its newer keys.
        if self.mode == Mode::ReadOnly && self.location.folder().is_some() {
            self.shared.on_worker(Core::follow).await.ok();
        }
        self.shared.attest_for(Party::Host, request).await
    }

    /// The `MaskedKeys` RPC, likewise.
    #[doc(hidden)]
    pub async fn masked_keys(&self, request: MaskedRequest) -> Result<KeysReply, Status> {
        self.shared.masked_keys_for(Party::Host, request).await
    }

    /// The `Vouch` RPC, likewise.
    #[doc(hidden)]
    pub async fn vouch(&self, attested: AttestReply) -> Result<Warrant, Status> {
        self.shared.vouch_for(Party::Host, attested).await
    }

    /// Any of the streaming RPCs, for sealstore's own client.
    #[doc(hidden)]
    pub fn tunnel(&self, rpc: Rpc, input: Messages) -> Messages {
        let daemon = self.clone();
        let replies = async move {
            daemon.mend_before(rpc).await;
            daemon.shared.tunnel_for(None, rpc, input)
        };
        replies.flatten_stream().boxed()
    }
}

impl fmt::Debug for Daemon {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Daemon").field("location", self.location()).finish_non_exhaustive()
    }
}
