//! A running daemon. This file puts the crate's parts together, and is their public face.

use std::{
    convert::Infallible,
    fmt,
    path::Path,
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use bytes::Bytes;
use bytesize::ByteSize;
use futures_util::{FutureExt, StreamExt, future::OptionFuture};
use prost::Message;
use sealstore_authority::Digest;
use sealstore_authority::PublicKey;
use sealstore_containers::{Location, ScrubCounts, Store};
use sealstore_ecall::BackendKind;
use sealstore_proto::{
    internal::{Open, OpenMode, Rpc, core_request::Call},
    v1::{AttestReply, AttestRequest, Claims, ErrorCode, KeysReply, MaskedRequest, Warrant},
};
use tokio::net::TcpListener;
use tonic::{
    Status,
    body::Body,
    codegen::{
        Service,
        http::{Request, Response},
    },
    server::NamedService,
    service::Routes,
};

use crate::{
    audit_log::AuditLog,
    background::{self, AutoRepair, StallProbe},
    bucket_watch::BucketWatch,
    ecalls::Ecalls,
    error::DaemonError,
    fairness::Party,
    host_view::{Readiness, TlsRole},
    network::{Backups, GrpcServer, GrpcService},
    options::{DaemonOptions, Mode},
    runner::CoreRunner,
    schedule::Schedule,
    store_host::StoreHost,
    tunnel::{Messages, SessionRequest, Tunnels},
    unary::UnaryRpcs,
    writer_wait::OwnWriter,
};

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
    /// The bytes that the core has read from containers.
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
    location: Arc<Location>,
    mode: Mode,
    server: Arc<GrpcServer>,
    unary: Arc<UnaryRpcs>,
    upkeep_schedule: Option<Schedule>,
    scrub_budget: Option<ByteSize>,
    scrub_period: Option<Duration>,
    indexes_later: bool,
    /// This is set for as long as the daemon is the store's writer.
    writer: Arc<Mutex<Option<OwnWriter>>>,
    // The monitor reads its figures from these.
    pub(crate) tunnels: Arc<Tunnels>,
    pub(crate) repair: Arc<AutoRepair>,
    pub(crate) probe: Arc<StallProbe>,
    pub(crate) core: CoreRunner,
    pub(crate) host: Arc<StoreHost>,
    pub(crate) store: Arc<Store>,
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
        let audit = AuditLog::open(options.settings.audit_log.as_deref())?;
        let store = Arc::new(options.open_store()?);
        let writer = (options.mode == Mode::Normal).then(|| OwnWriter::begin(&options.store));
        let host = Arc::new(StoreHost::new(store.clone()));
        if options.pins_objects && options.mode == Mode::ReadOnly {
            store.pin_objects();
        }
        let backend = options.start_backend(host.clone())?;
        let machine_key = options.extra_sealing_key(backend.kind())?;
        let indexes_later = options.indexes_later();
        let DaemonOptions { settings, mode, owner, store: location, verifier, .. } = options;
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
            settles_log: store.is_log_unsettled(),
            indexes_later,
            is_remote: location.folder().is_none(),
            machine_key,
        };
        let role = TlsRole::Store { extra_hosts: settings.hosts.clone() };
        let (bucket, start) = (BucketWatch::of(&store, &location), Instant::now());
        let ecalls = Ecalls::open(backend, Call::Open(open), role, audit).map_err(|code| {
            let of_bucket = bucket.as_ref().and_then(|bucket| bucket.open_error(code, start));
            of_bucket.unwrap_or_else(|| DaemonError::from_code(code))
        })?;
        let ecalls = ecalls.with_disk_reserve(store.last_room()).with_bucket(bucket);
        let core = CoreRunner::start(ecalls, settings.threads)?;
        let (view, shutdown) = (core.ecalls().watch_view(), core.shutdown().clone());

        let tunnels = Arc::new(Tunnels::new(core.clone(), &settings));
        let unary = Arc::new(UnaryRpcs::new(core.clone(), verifier, settings.precomputes_masks));
        let repair = Arc::new(AutoRepair::new(
            store.clone(),
            tunnels.throttle().clone(),
            view.clone(),
            shutdown.clone(),
            settings.repairs_itself && mode == Mode::Normal,
        ));
        let service = GrpcService {
            tunnels: tunnels.clone(),
            unary: unary.clone(),
            repair: Some(repair.clone()),
            idle_timeout: settings.idle_timeout,
        };
        Ok(Self {
            location: Arc::new(location.resolved()),
            mode,
            server: Arc::new(GrpcServer::new(service, view, shutdown, &settings)),
            unary,
            upkeep_schedule: settings.upkeep_schedule,
            scrub_budget: settings.scrub_budget,
            scrub_period: settings.scrub_period,
            indexes_later,
            writer: Arc::new(Mutex::new(writer)),
            tunnels,
            repair,
            probe: Arc::default(),
            core,
            host,
            store,
        })
    }

    /// Serves, with upkeep on its schedule and scrubbing, until `stop` resolves. Then it ends
    /// those two, takes no more clients, gives running sessions the
    /// [grace period](crate::Settings::shutdown_grace), and closes the store.
    pub async fn serve(
        &self,
        listener: TcpListener,
        stop: impl Future<Output = ()>,
    ) -> Result<(), DaemonError> {
        self.serve_all(listener, None, stop).await
    }

    /// Like [`Daemon::serve`], with `service` as `sealstore.v1.Backups` on the same port. The crate
    /// `sealstore-backups` has that service, and its `descriptors` for reflection.
    ///
    /// Only the calls of identities reach it, each with a [`VouchedIdentity`](crate::VouchedIdentity),
    /// and only while the store is neither shielded nor client-encrypted and its core runs in this
    /// process. The daemon limits how many run at once.
    pub async fn serve_with_backups<S>(
        &self,
        listener: TcpListener,
        service: S,
        descriptors: &'static [u8],
        stop: impl Future<Output = ()>,
    ) -> Result<(), DaemonError>
    where
        S: Service<Request<Body>, Response = Response<Body>, Error = Infallible>,
        S: NamedService + Clone + Send + Sync + 'static,
        S::Future: Send + 'static,
    {
        let (routes, backend) = (Routes::new(service).prepare(), self.backend());
        self.serve_all(listener, Some(Backups { routes, descriptors, backend }), stop).await
    }

    async fn serve_all(
        &self,
        listener: TcpListener,
        backups: Option<Backups>,
        stop: impl Future<Output = ()>,
    ) -> Result<(), DaemonError> {
        let work_until_stopped = async {
            tokio::select! {
                biased;
                () = stop => {}
                () = self.run_background_tasks() => {}
            }
            self.begin_stopping();
        };
        let served = tokio::select! {
            biased;
            () = background::wait_until_fenced(&self.store), if self.writes_to_bucket() => Ok(()),
            served = self.server.serve(listener, backups, work_until_stopped) => served,
        };
        let is_fenced = self.store.is_fenced();
        self.begin_stopping();
        self.store.hurry();
        self.close().await?;
        if is_fenced { Err(DaemonError::Fenced) } else { Ok(served?) }
    }

    /// Runs the tasks that this daemon's mode calls for. It never resolves.
    async fn run_background_tasks(&self) {
        let Self { core, store, .. } = self;
        let (writes, writes_to_bucket) = (self.mode == Mode::Normal, self.writes_to_bucket());
        let follows =
            self.mode == Mode::ReadOnly || writes_to_bucket || (writes && self.indexes_later);
        let upkeep = self.upkeep_schedule.filter(|_| writes).map(|schedule| {
            let view = core.ecalls().watch_view();
            background::run_scheduled_upkeep(schedule, self.tunnels.throttle(), view)
        });
        let scrub_budget = self.scrub_budget.filter(|_| writes);
        tokio::join!(
            OptionFuture::from(upkeep),
            OptionFuture::from(scrub_budget.map(|budget| background::scrub(
                store,
                budget,
                self.scrub_period
            ))),
            OptionFuture::from(writes.then(|| background::keep_stripes(store))),
            OptionFuture::from(writes.then(|| self.repair.run())),
            OptionFuture::from(follows.then(|| background::follow_log(core))),
            OptionFuture::from(writes_to_bucket.then(|| background::keep_catalog_copy(store))),
            self.probe.run(core.workers(), store),
        );
    }

    fn writes_to_bucket(&self) -> bool {
        self.mode == Mode::Normal && self.location.folder().is_none()
    }

    /// Where the store is. A folder's path is absolute.
    pub fn location(&self) -> &Location {
        &self.location
    }

    /// What the store was opened for.
    pub fn mode(&self) -> Mode {
        self.mode
    }

    /// Where the core runs.
    pub fn backend(&self) -> BackendKind {
        self.core.ecalls().backend().kind()
    }

    /// Whether the daemon can serve its store.
    pub fn readiness(&self) -> Readiness {
        self.core.ecalls().view().readiness()
    }

    /// Resolves once the owner has given the core its keys, which in [`Mode::Prepare`] is all
    /// that there is to wait for.
    pub async fn unlocked(&self) {
        let mut view = self.core.ecalls().watch_view();
        view.wait_for(|view| view.is_ready() || view.version > 0).await.ok();
    }

    /// The digest of the core's certificate, by which a remote owner can recognise an unshielded
    /// daemon that is blank or locked. It is new at each start.
    pub async fn daemon_key(&self) -> Result<Digest, DaemonError> {
        let attested =
            self.core.run(Party::Host, |core| core.attest(vec![0; 32].into(), Bytes::new())).await;
        let claims = attested
            .map_err(ErrorCode::from)
            .and_then(|attested| Claims::decode(attested.claims).map_err(|_| ErrorCode::Internal));
        Ok(Digest::of(&[&claims.map_err(DaemonError::from_code)?.certificate]))
    }

    /// What the core has done since it started.
    pub async fn counters(&self) -> Result<Counters, DaemonError> {
        let counters =
            self.core.run(Party::Host, Ecalls::counters).await.map_err(DaemonError::from_code)?;
        Ok(Counters {
            chunks: counters.chunks,
            first_phase_duplicates: counters.first_phase_duplicates,
            second_phase_duplicates: counters.second_phase_duplicates,
            cache_size: ByteSize(counters.cache_bytes),
            ecalls: self.core.ecalls().count(),
            ocalls: self.host.count(),
            container_reads: ByteSize(self.store.container_bytes_read()),
            scrub: self.store.scrub_counts(),
        })
    }

    /// Ends all sessions now, and with that [`Daemon::serve`], without its grace period.
    pub fn stop_now(&self) {
        self.core.shutdown().stop_now();
    }

    /// Says that the process is stopping, so that a bucket which hangs cannot hold that up. If its
    /// server answers nothing for three seconds from now on, all work on the store fails.
    pub fn begin_stopping(&self) {
        self.store.begin_stopping();
    }

    /// Measures the store. This blocks, and visits every file.
    pub fn disk_usage(&self) -> Result<DiskUsage, DaemonError> {
        let usage = self.store.usage()?;
        Ok(DiskUsage {
            objects: ByteSize(usage.object_bytes),
            indexes: ByteSize(usage.index_bytes),
        })
    }

    /// Ends all sessions, writes the counts and the indexes out and releases the store.
    pub async fn close(&self) -> Result<(), DaemonError> {
        self.repair.heal_after_embedded_backups().await;
        self.core.close().await;
        let store = self.store.clone();
        if let Ok(Err(error)) = self.core.workers().run(Party::Host, move || store.close()).await {
            tracing::warn!(
                "cannot write the indexes out ({error}); the next start rebuilds what is missing"
            );
        }
        self.writer.lock().map(|mut writer| writer.take()).ok();
        Ok(())
    }

    /// The `Attest` RPC, for sealstore's own client.
    #[doc(hidden)]
    pub async fn attest(&self, request: AttestRequest) -> Result<AttestReply, Status> {
        // An embedded reader has no background task to follow the log, and its client may already
        // have seen the writer's newer keys.
        if self.mode == Mode::ReadOnly && self.location.folder().is_some() {
            self.core.run(Party::Host, Ecalls::follow_log).await.ok();
        }
        self.unary.attest(Party::Host, request).await
    }

    /// The `MaskedKeys` RPC, for sealstore's own client.
    #[doc(hidden)]
    pub async fn masked_keys(&self, request: MaskedRequest) -> Result<KeysReply, Status> {
        self.unary.masked_keys(Party::Host, request).await
    }

    /// The `Vouch` RPC, for sealstore's own client.
    #[doc(hidden)]
    pub async fn vouch(&self, attested: AttestReply) -> Result<Warrant, Status> {
        self.unary.vouch(Party::Host, attested).await
    }

    /// Any of the streaming RPCs, for sealstore's own client. With a `plain_client` the session has no
    /// inner TLS, and acts for that key without any proof.
    #[doc(hidden)]
    pub fn tunnel(&self, rpc: Rpc, plain_client: Option<PublicKey>, input: Messages) -> Messages {
        let (repair, tunnels) = (self.repair.clone(), self.tunnels.clone());
        let replies = async move {
            repair.repair_before_embedded_session(rpc).await;
            tunnels.open(
                None,
                SessionRequest { rpc, plain_client, takes_long_messages: false, is_vouched: false },
                input,
            )
        };
        replies.flatten_stream().boxed()
    }
}

impl fmt::Debug for Daemon {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Daemon").field("location", self.location()).finish_non_exhaustive()
    }
}
