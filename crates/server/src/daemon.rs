//! A running daemon.

use std::{
    fmt,
    path::Path,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    time::Duration,
};

use bytes::Bytes;
use futures_util::{FutureExt, StreamExt, TryStreamExt, stream};
use prost::Message;
use sealstore_authority::Digest;
use sealstore_containers::Store;
use sealstore_ecall::{BackendKind, Host};
use sealstore_proto::{
    internal::{Open, OpenMode, Rpc},
    v1::{AttestReply, AttestRequest, Claims, ErrorCode, StoreState},
};
use tokio::sync::{mpsc, watch};
use tonic::Status;

use crate::{
    ByteSize, DaemonError, DaemonOptions, Location, Mode, Schedule, ScrubCounts,
    admit::Admission,
    audit::AuditLog,
    core::{self, Core},
    error::status,
    gate::Party,
    limits::Limits,
    rates::Rates,
    traffic::{Meter, Traffic},
    tunnel::{self, Messages},
    workers::Workers,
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
}

pub(crate) struct Shared {
    pub(crate) core: Arc<Core>,
    pub(crate) limits: Limits,
    pub(crate) threads: usize,
    pub(crate) schedule: Option<Schedule>,
    pub(crate) upkeep_share: u8,
    pub(crate) scrub_budget: Option<ByteSize>,
    pub(crate) shutdown_grace: Duration,
    pub(crate) audit: Arc<AuditLog>,
    pub(crate) traffic: Traffic,
    pub(crate) rates: Rates,
    /// It takes no more clients, and lets those that it has go on.
    pub(crate) is_leaving: watch::Sender<bool>,
    /// Each session and ECall holds a receiver, so this also knows when the last has ended.
    pub(crate) is_stopping: watch::Sender<bool>,
    workers: Workers,
    host: Arc<StoreHost>,
    location: Location,
    mode: Mode,
}

struct StoreHost {
    store: Store,
    calls: AtomicU64,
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
    /// or a bucket has another writer.
    pub fn open(mut options: DaemonOptions) -> Result<Self, DaemonError> {
        options.check(options.owner.is_some())?;
        let audit = Arc::new(AuditLog::open(options.settings.audit_log.as_deref())?);
        let host = Arc::new(StoreHost { store: options.open_store()?, calls: AtomicU64::new(0) });
        let backend = options.start_backend(host.clone())?;
        let DaemonOptions { settings, mode, owner, store: location, indexes_later, .. } = options;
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
        };
        let shared = Shared {
            core: Arc::new(
                Core::open(backend, open, settings.hosts.clone(), audit.clone())
                    .map_err(DaemonError::from_code)?,
            ),
            limits: Limits::new(&settings),
            threads: settings.threads,
            schedule: settings.upkeep_schedule,
            upkeep_share: settings.upkeep_share_percent,
            scrub_budget: settings.scrub_budget,
            shutdown_grace: settings.shutdown_grace,
            audit,
            traffic: Traffic::default(),
            rates: Rates::default(),
            is_leaving: watch::Sender::new(false),
            is_stopping: watch::Sender::new(false),
            workers: Workers::start(settings.threads)?,
            host,
            location: location.resolved(),
            mode,
        };
        Ok(Self { shared: Arc::new(shared) })
    }

    /// Where the store is. A folder's path is absolute.
    pub fn location(&self) -> &Location {
        &self.shared.location
    }

    pub(crate) fn store(&self) -> &Store {
        &self.shared.host.store
    }

    /// What the store was opened for.
    pub fn mode(&self) -> Mode {
        self.shared.mode
    }

    /// Where the core runs.
    pub fn backend(&self) -> BackendKind {
        self.shared.core.kind()
    }

    /// Whether the daemon can serve its store.
    pub fn readiness(&self) -> Readiness {
        let gate = self.shared.core.gate();
        let gate = gate.borrow();
        match gate.state {
            StoreState::Ready => Readiness::Ready { shielded: gate.is_shielded },
            StoreState::Locked => Readiness::Locked,
            StoreState::Blank | StoreState::Unspecified => Readiness::Blank,
        }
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
            container_reads: ByteSize(self.shared.host.store.container_bytes_read()),
            scrub: self.store().scrub_counts(),
        })
    }

    pub(crate) fn ocalls(&self) -> u64 {
        self.shared.host.calls.load(Ordering::Relaxed)
    }

    pub(crate) fn is_leaving(&self) -> bool {
        *self.shared.is_leaving.borrow()
    }

    /// Ends all sessions now, and with that [`Daemon::serve`], without its grace period.
    pub fn stop_now(&self) {
        self.shared.is_leaving.send_replace(true);
        self.shared.is_stopping.send_replace(true);
    }

    /// Measures the store. This blocks, and visits every file.
    pub fn disk_usage(&self) -> Result<DiskUsage, DaemonError> {
        let usage = self.shared.host.store.usage()?;
        Ok(DiskUsage {
            objects: ByteSize(usage.object_bytes),
            indexes: ByteSize(usage.index_bytes),
        })
    }

    /// Ends all sessions, writes the counts and the indexes out and releases the store.
    pub async fn close(&self) -> Result<(), DaemonError> {
        self.stop_now();
        self.shared.is_stopping.closed().await;
        if let Err(code) = self.shared.on_worker(Core::close).await
            && code != ErrorCode::Restarted
        {
            tracing::warn!(
                "cannot save the privacy scheme's counts ({}); the next start begins a new epoch",
                DaemonError::from_code(code)
            );
        }
        let host = self.shared.host.clone();
        if let Ok(Err(error)) =
            self.shared.workers.run(Party::HOST, move || host.store.close()).await
        {
            tracing::warn!(
                "cannot write the indexes out ({error}); the next start rebuilds what is missing"
            );
        }
        Ok(())
    }

    /// The `Attest` RPC, for sealstore's own client.
    #[doc(hidden)]
    pub async fn attest(&self, request: AttestRequest) -> Result<AttestReply, Status> {
        self.attest_for(Party::HOST, request).await
    }

    pub(crate) async fn attest_for(
        &self,
        party: Party,
        request: AttestRequest,
    ) -> Result<AttestReply, Status> {
        if *self.shared.is_stopping.borrow() {
            return Err(Status::unavailable("the daemon has stopped"));
        }
        let (core, slot) =
            (self.shared.core.clone(), self.shared.limits.attestations.slot(party).await);
        // Not on a worker, since fetching collateral may wait for the network.
        let attested = tokio::task::spawn_blocking(move || {
            let _slot = slot;
            let no_evidence = |error| {
                tracing::error!("{error}");
                Status::unavailable(format!("the daemon has no evidence: {error}"))
            };
            let target = core.backend.quoting_target().map_err(no_evidence)?;
            let attested = core.attest(request.nonce, target.into()).map_err(status)?;
            let evidence = core.backend.evidence(attested.report.into()).map_err(no_evidence)?;
            Ok(AttestReply { claims: attested.claims, evidence: Some(evidence) })
        });
        attested.await.unwrap_or_else(|_| Err(status(ErrorCode::Internal)))
    }

    /// Any of the streaming RPCs, for sealstore's own client.
    #[doc(hidden)]
    pub fn tunnel(&self, rpc: Rpc, input: Messages) -> Messages {
        self.tunnel_for(None, rpc, input)
    }

    pub(crate) fn tunnel_for(
        &self,
        admission: Option<Admission>,
        rpc: Rpc,
        input: Messages,
    ) -> Messages {
        let (shared, running) = (self.shared.clone(), self.shared.is_stopping.subscribe());
        let (output, mut replies) = mpsc::channel(1);
        let meter = Meter::start(shared.clone(), admission.as_ref().map(|it| it.peer), rpc);
        let (inward, outward) = (meter.clone(), meter.clone());
        let input = input.inspect_ok(move |message| inward.received(message.tls.len())).boxed();
        let session = tokio::spawn(async move {
            let _held = (running, admission);
            let ended = tunnel::run(&shared, meter.party(), rpc, input, &output).await;
            meter.end(&ended);
            ended
        });
        // The status follows the last reply without the session waiting for a slow client.
        let ending = session
            .map(|ended| ended.unwrap_or_else(|_| Err(status(ErrorCode::Internal))).err().map(Err));
        stream::poll_fn(move |context| replies.poll_recv(context))
            .inspect_ok(move |message| outward.sent(message.tls.len()))
            .chain(ending.map(stream::iter).flatten_stream())
            .boxed()
    }
}

impl Shared {
    /// Queues `call` at once, and resolves to its result.
    pub(crate) fn on_worker<T: Send + 'static, F>(
        &self,
        call: F,
    ) -> impl Future<Output = core::Result<T>> + use<T, F>
    where
        F: FnOnce(&Core) -> core::Result<T> + Send + 'static,
    {
        self.on_worker_for(Party::HOST, call)
    }

    pub(crate) fn on_worker_for<T: Send + 'static, F>(
        &self,
        party: Party,
        call: F,
    ) -> impl Future<Output = core::Result<T>> + use<T, F>
    where
        F: FnOnce(&Core) -> core::Result<T> + Send + 'static,
    {
        let (core, running) = (self.core.clone(), self.is_stopping.subscribe());
        let call = move || {
            let _running = running;
            call(&core)
        };
        self.workers.run(party, call).map(|result| result.unwrap_or(Err(ErrorCode::Internal)))
    }

    pub(crate) async fn leaving(&self) {
        self.is_leaving.subscribe().wait_for(|&is_leaving| is_leaving).await.ok();
    }

    pub(crate) async fn stopping(&self) {
        self.is_stopping.subscribe().wait_for(|&is_stopping| is_stopping).await.ok();
    }
}

impl fmt::Debug for Daemon {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Daemon").field("location", self.location()).finish_non_exhaustive()
    }
}
