//! A trusted core with the threads and limits around it: all that a daemon and a key server share.

use std::{io, sync::Arc, time::Duration};

use futures_util::{FutureExt, StreamExt, TryStreamExt, stream};
use sealstore_attestation::Verifier;
use sealstore_proto::{
    internal::Rpc,
    v1::{AttestReply, AttestRequest, ErrorCode, KeysReply, MaskedRequest, StoreState, keys_reply},
};
use tokio::sync::{mpsc, watch};
use tonic::Status;

use crate::{
    ByteSize, DaemonError, Readiness, Schedule, Settings,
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

pub(crate) struct Shared {
    pub(crate) core: Arc<Core>,
    pub(crate) limits: Limits,
    pub(crate) threads: usize,
    pub(crate) schedule: Option<Schedule>,
    pub(crate) upkeep_share: u8,
    pub(crate) scrub_budget: Option<ByteSize>,
    pub(crate) repairs_itself: bool,
    pub(crate) shutdown_grace: Duration,
    pub(crate) audit: Arc<AuditLog>,
    pub(crate) traffic: Traffic,
    pub(crate) rates: Rates,
    /// It takes no more clients, and lets those that it has go on.
    pub(crate) is_leaving: watch::Sender<bool>,
    /// Each session and ECall holds a receiver, so this also knows when the last has ended.
    pub(crate) is_stopping: watch::Sender<bool>,
    pub(crate) workers: Workers,
    precomputes_masks: bool,
    /// Judges the evidence of proof enclaves.
    pub(crate) verifier: Verifier,
}

impl Shared {
    pub(crate) fn new(
        core: Core,
        settings: &Settings,
        audit: Arc<AuditLog>,
        verifier: Verifier,
    ) -> io::Result<Arc<Self>> {
        Ok(Arc::new(Self {
            core: Arc::new(core),
            limits: Limits::new(settings),
            threads: settings.threads,
            schedule: settings.upkeep_schedule,
            upkeep_share: settings.upkeep_share_percent,
            scrub_budget: settings.scrub_budget,
            repairs_itself: settings.repairs_itself,
            shutdown_grace: settings.shutdown_grace,
            audit,
            traffic: Traffic::default(),
            rates: Rates::default(),
            is_leaving: watch::Sender::new(false),
            is_stopping: watch::Sender::new(false),
            workers: Workers::start(settings.threads)?,
            precomputes_masks: settings.precomputes_masks,
            verifier,
        }))
    }

    pub(crate) fn readiness(&self) -> Readiness {
        let gate = self.core.gate();
        let gate = gate.borrow();
        match gate.state {
            StoreState::Ready => Readiness::Ready { shielded: gate.is_shielded },
            StoreState::Locked => Readiness::Locked,
            StoreState::Blank | StoreState::Unspecified => Readiness::Blank,
        }
    }

    pub(crate) fn stop_now(&self) {
        self.is_leaving.send_replace(true);
        self.is_stopping.send_replace(true);
    }

    /// Ends all sessions, and has the core save its counts.
    pub(crate) async fn close(&self) {
        self.stop_now();
        self.is_stopping.closed().await;
        if let Err(code) = self.on_worker(Core::close).await
            && code != ErrorCode::Restarted
        {
            tracing::warn!(
                "cannot save the counts of chunks ({}); the next start begins a new epoch",
                DaemonError::from_code(code)
            );
        }
    }

    fn require_running(&self) -> Result<(), Status> {
        if *self.is_stopping.borrow() {
            return Err(Status::unavailable("the daemon has stopped"));
        }
        Ok(())
    }

    pub(crate) async fn attest_for(
        &self,
        party: Party,
        request: AttestRequest,
    ) -> Result<AttestReply, Status> {
        self.require_running()?;
        let (core, slot) = (self.core.clone(), self.limits.attestations.slot(party).await);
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

    pub(crate) async fn masked_keys_for(
        &self,
        party: Party,
        request: MaskedRequest,
    ) -> Result<KeysReply, Status> {
        self.require_running()?;
        let reply = self.on_worker_for(party, |core| core.derive_masked(request)).await;
        if self.precomputes_masks
            && matches!(reply, Ok(KeysReply { kind: Some(keys_reply::Kind::Keys(_)) }))
        {
            // It is queued already, and runs while the client works on the keys.
            drop(self.on_worker_for(party, Core::precompute));
        }
        reply.map_err(status)
    }

    pub(crate) fn tunnel_for(
        self: &Arc<Self>,
        admission: Option<Admission>,
        rpc: Rpc,
        input: Messages,
    ) -> Messages {
        let (shared, running) = (self.clone(), self.is_stopping.subscribe());
        let (output, mut replies) = mpsc::channel(1);
        let meter = Meter::start(shared.clone(), admission.as_ref().map(|it| it.peer), rpc);
        let (inward, outward) = (meter.clone(), meter.clone());
        let input = input.inspect_ok(move |message| inward.received(message.tls.len())).boxed();
        let last_room = (rpc == Rpc::Maintain).then(|| self.core.last_room.upgrade());
        let session = tokio::spawn(async move {
            let _held = (running, admission, last_room);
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

    /// Queues `call` at once, and resolves to its result.
    pub(crate) fn on_worker<T: Send + 'static, F>(
        &self,
        call: F,
    ) -> impl Future<Output = core::Result<T>> + use<T, F>
    where
        F: FnOnce(&Core) -> core::Result<T> + Send + 'static,
    {
        self.on_worker_for(Party::Host, call)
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
