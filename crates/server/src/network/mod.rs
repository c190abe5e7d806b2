//! Serves a daemon or a key server on the network.
//!
//! A request passes `accept`, which does the outer TLS, then `admit`, which limits streams, and
//! then `grpc`. None of them can read the inner TLS, so none decides what a client may do.

mod accept;
mod admit;
mod connection_limits;
mod grpc;
mod outer_tls;

use std::{io, sync::Arc, time::Duration};

use sealstore_common::tunnel::MAX_TUNNEL_BYTES;
use sealstore_proto::{SERVICE_DESCRIPTORS, v1::sealstore_server::SERVICE_NAME};
use tokio::{net::TcpListener, sync::watch, time::sleep};
use tonic::transport::Server;
use tonic_health::{ServingStatus, server::HealthReporter};

pub(crate) use self::grpc::GrpcService;
use self::{
    accept::{Handshaker, connections},
    admit::{LimitStreams, MAX_CALL_BYTES},
    connection_limits::ConnectionLimits,
};
use crate::{host_view::HostView, settings::Settings, shutdown::Shutdown};

const MAX_STREAMS: u32 = 256;
/// These windows can be large, because every stream is read as it arrives and they hold only what
/// is in flight. A session's credit bounds what waits in the daemon.
const STREAM_WINDOW: u32 = 32 << 20;
const CONNECTION_WINDOW: u32 = 32 << 20;
/// A whole `Tunnel` message with its framing, since a sender makes a system call for each frame.
const MAX_FRAME_BYTES: u32 = MAX_TUNNEL_BYTES as u32 + 32;
const PING_INTERVAL: Duration = Duration::from_secs(30);
const PING_TIMEOUT: Duration = Duration::from_secs(90);

pub(crate) struct GrpcServer {
    service: GrpcService,
    view: watch::Receiver<HostView>,
    shutdown: Shutdown,
    limits: Arc<ConnectionLimits>,
    grace: Duration,
}

impl GrpcServer {
    pub(crate) fn new(
        service: GrpcService,
        view: watch::Receiver<HostView>,
        shutdown: Shutdown,
        settings: &Settings,
    ) -> Self {
        let limits = Arc::new(ConnectionLimits::new(settings));
        Self { service, view, shutdown, limits, grace: settings.shutdown_grace }
    }

    /// Serves until `stop` resolves and the sessions or their grace period have ended.
    pub(crate) async fn serve(
        &self,
        listener: TcpListener,
        stop: impl Future<Output = ()>,
    ) -> io::Result<()> {
        let tls = outer_tls::server_config(self.view.clone()).map_err(io::Error::other)?;
        let handshaker = Handshaker {
            tls: Arc::new(tls).into(),
            view: self.view.clone(),
            limits: self.limits.clone(),
            traffic: self.service.tunnels.traffic().clone(),
        };
        let (reporter, health) = tonic_health::server::health_reporter();
        let reflection = || {
            tonic_reflection::server::Builder::configure()
                .register_encoded_file_descriptor_set(SERVICE_DESCRIPTORS)
                .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
        };
        let v1 = reflection().build_v1().map_err(io::Error::other)?;
        let v1alpha = reflection().build_v1alpha().map_err(io::Error::other)?;
        let limits = || self.limits.clone();
        let server = Server::builder()
            .max_concurrent_streams(MAX_STREAMS)
            .initial_stream_window_size(STREAM_WINDOW)
            .initial_connection_window_size(CONNECTION_WINDOW)
            .max_frame_size(MAX_FRAME_BYTES)
            .http2_keepalive_interval(Some(PING_INTERVAL.min(self.limits.idle_timeout / 4)))
            .http2_keepalive_timeout(Some(PING_TIMEOUT))
            .add_service(LimitStreams(self.service.clone(), limits()))
            .add_service(LimitStreams(health.max_decoding_message_size(MAX_CALL_BYTES), limits()))
            .add_service(LimitStreams(v1.max_decoding_message_size(MAX_CALL_BYTES), limits()))
            .add_service(LimitStreams(v1alpha.max_decoding_message_size(MAX_CALL_BYTES), limits()))
            .serve_with_incoming_shutdown(
                connections(listener, handshaker),
                self.shutdown.draining(),
            );
        let until_grace_ends = async {
            tokio::select! {
                biased;
                () = stop => {}
                () = self.report_health(&reporter) => {}
            }
            self.drain(&reporter).await;
        };
        tokio::select! {
            biased;
            () = until_grace_ends => Ok(()),
            () = self.shutdown.stopping() => Ok(()),
            served = server => served.map_err(io::Error::other),
        }
    }

    /// Stops taking clients, and resolves when the grace period is over.
    async fn drain(&self, reporter: &HealthReporter) {
        self.shutdown.begin_draining();
        set_health(reporter, false).await;
        let (sessions, grace) = (self.service.tunnels.traffic().open_sessions(), self.grace);
        tracing::info!(sessions, grace_seconds = grace.as_secs(), "stopping");
        sleep(grace).await;
    }

    async fn report_health(&self, reporter: &HealthReporter) {
        let mut view = self.view.clone();
        loop {
            let is_ready = view.borrow_and_update().is_ready();
            set_health(reporter, is_ready).await;
            if view.changed().await.is_err() {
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
