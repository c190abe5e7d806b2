//! Serves a daemon or a key server on the network.

use std::{
    io,
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use sealstore_proto::{
    SERVICE_DESCRIPTORS,
    limits::MAX_TUNNEL_BYTES,
    v1::sealstore_server::{SERVICE_NAME, SealstoreServer},
};
use tokio::{net::TcpListener, time::sleep};
use tonic::transport::Server;
use tonic_health::{ServingStatus, server::HealthReporter};

use crate::{
    Daemon, DaemonError, Readiness,
    accept::connections,
    admit::{Admitting, MAX_CALL_BYTES},
    gate,
    grpc::Service,
    shared::Shared,
    traffic::RPCS,
};

const MAX_STREAMS: u32 = 256;
/// Every stream is read at once, so these hold only what is on its way. Credit bounds the rest.
const STREAM_WINDOW: u32 = 32 << 20;
const CONNECTION_WINDOW: u32 = 32 << 20;
const MAX_FRAME_BYTES: u32 = MAX_TUNNEL_BYTES as u32;
const PING_INTERVAL: Duration = Duration::from_secs(30);
const PING_TIMEOUT: Duration = Duration::from_secs(90);

impl Daemon {
    /// Serves, with upkeep on its schedule and scrubbing, until `stop` resolves. Then it ends
    /// those two, takes no more clients, gives running sessions the
    /// [grace period](crate::Settings::shutdown_grace), and closes the store.
    pub async fn serve(
        &self,
        listener: TcpListener,
        stop: impl Future<Output = ()>,
    ) -> Result<(), DaemonError> {
        let duties = async {
            tokio::select! {
                biased;
                () = stop => {}
                () = self.keep_schedule() => {}
                () = self.keep_healing() => {}
                () = self.keep_following() => {}
                () = self.keep_probing() => {}
            }
            self.begin_stopping();
        };
        let served = tokio::select! {
            biased;
            () = self.fenced() => Ok(()),
            served = self.shared.listen(listener, Some(self.clone()), duties) => served,
        };
        let is_fenced = self.store().is_fenced();
        self.begin_stopping();
        self.store().hurry();
        self.close().await?;
        if is_fenced { Err(DaemonError::Fenced) } else { Ok(served?) }
    }
}

impl Shared {
    /// Serves until `stop` resolves and the sessions or their grace period have ended.
    pub(crate) async fn listen(
        self: &Arc<Self>,
        listener: TcpListener,
        daemon: Option<Daemon>,
        stop: impl Future<Output = ()>,
    ) -> io::Result<()> {
        let tls = gate::tls_config(self.core.gate()).map_err(io::Error::other)?;
        let (reporter, health) = tonic_health::server::health_reporter();
        let reflection = || {
            tonic_reflection::server::Builder::configure()
                .register_encoded_file_descriptor_set(SERVICE_DESCRIPTORS)
                .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
        };
        let v1 = reflection().build_v1().map_err(io::Error::other)?;
        let v1alpha = reflection().build_v1alpha().map_err(io::Error::other)?;
        let shared = || self.clone();
        let server = Server::builder()
            .max_concurrent_streams(MAX_STREAMS)
            .initial_stream_window_size(STREAM_WINDOW)
            .initial_connection_window_size(CONNECTION_WINDOW)
            .max_frame_size(MAX_FRAME_BYTES)
            .http2_keepalive_interval(Some(PING_INTERVAL.min(self.limits.idle_timeout / 4)))
            .http2_keepalive_timeout(Some(PING_TIMEOUT))
            .add_service(Admitting(
                SealstoreServer::new(Service(self.clone(), daemon))
                    .max_decoding_message_size(MAX_TUNNEL_BYTES + 16),
                shared(),
            ))
            .add_service(Admitting(health.max_decoding_message_size(MAX_CALL_BYTES), shared()))
            .add_service(Admitting(v1.max_decoding_message_size(MAX_CALL_BYTES), shared()))
            .add_service(Admitting(v1alpha.max_decoding_message_size(MAX_CALL_BYTES), shared()))
            .serve_with_incoming_shutdown(
                connections(listener, Arc::new(tls).into(), shared()),
                self.leaving(),
            );
        let life = async {
            tokio::select! {
                biased;
                () = stop => {}
                () = self.report_health(&reporter) => {}
            }
            self.leave(&reporter).await;
        };
        tokio::select! {
            biased;
            () = life => Ok(()),
            () = self.stopping() => Ok(()),
            served = server => served.map_err(io::Error::other),
        }
    }

    /// Resolves when the grace period is over.
    async fn leave(&self, reporter: &HealthReporter) {
        self.is_leaving.send_replace(true);
        set_health(reporter, false).await;
        let open = |rpc| self.traffic.of(rpc).open.load(Ordering::Relaxed);
        let (sessions, grace) = (RPCS.map(open).iter().sum::<u64>(), self.shutdown_grace);
        tracing::info!(sessions, grace_seconds = grace.as_secs(), "stopping");
        sleep(grace).await;
    }

    async fn report_health(&self, reporter: &HealthReporter) {
        let mut gate = self.core.gate();
        loop {
            set_health(reporter, matches!(self.readiness(), Readiness::Ready { .. })).await;
            if gate.changed().await.is_err() {
                return;
            }
        }
    }
}

async fn set_health(reporter: &HealthReporter, is_ready: bool) {
    let status = if is_ready { ServingStatus::Serving } else { ServingStatus::NotServing };
    for service in ["", SERVICE_NAME] {
        reporter.set_service_status(service, status).await;
    }
}
