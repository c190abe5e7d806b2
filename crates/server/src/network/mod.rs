//! Serves a daemon or a key server on the network.
//!
//! A request passes `accept`, which does the outer TLS, then `admit`, which limits streams, and
//! then `grpc`. None of them can read the inner TLS, so none decides what a client may do.
//! A call of the plain service goes to `backups` instead, and comes back as sessions through `vouched`.

mod accept;
mod admit;
mod backups;
mod backups_memory;
mod backups_request;
mod connection_limits;
mod grpc;
mod outer_tls;
mod vouched;

use std::{io, sync::Arc, time::Duration};

use sealstore_common::tunnel::MAX_TUNNEL_BYTES;
use sealstore_proto::{SERVICE_DESCRIPTORS, v1::sealstore_server::SERVICE_NAME};
use tokio::{net::TcpListener, sync::watch, time::sleep};
use tonic::transport::Server;
use tonic_health::{ServingStatus, server::HealthReporter};
use tonic_reflection::server as reflection;

pub use self::vouched::VouchedIdentity;
use self::{
    accept::{Handshaker, connections},
    admit::{LimitStreams, MAX_CALL_BYTES},
    backups::GuardedBackups,
    connection_limits::ConnectionLimits,
};
pub(crate) use self::{backups::Backups, grpc::GrpcService};
use crate::{host_view::HostView, settings::Settings, shutdown::Shutdown};

const MAX_STREAMS: u32 = 256;
/// These windows can be large, because every stream is read as it arrives and they hold only what
/// is in flight. A session's credit bounds what waits in the daemon.
///
/// Only an upload of `Backups` is held back by them, so paused ones can fill their connection's.
/// Room there for each stream would prevent that, but h2 lets tiny frames take memory in proportion
/// to the connection's window. And a smaller window for streams would slow sessions on long links.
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
        backups: Option<Backups>,
        stop: impl Future<Output = ()>,
    ) -> io::Result<()> {
        let tls = outer_tls::server_config(self.view.clone()).map_err(io::Error::other)?;
        let handshaker = Handshaker {
            tls: Arc::new(tls).into(),
            view: self.view.clone(),
            limits: self.limits.clone(),
            traffic: self.service.tunnels.traffic().clone(),
            rest: self.service.tunnels.rest().clone(),
        };
        let (reporter, health) = tonic_health::server::health_reporter();
        let reflection = || {
            let descriptors = [SERVICE_DESCRIPTORS, tonic_health::pb::FILE_DESCRIPTOR_SET];
            // `Backups` is listed even where it is refused, or a tool could not call it to learn why.
            descriptors.into_iter().chain(backups.as_ref().map(|it| it.descriptors)).fold(
                reflection::Builder::configure(),
                reflection::Builder::register_encoded_file_descriptor_set,
            )
        };
        let v1 = reflection().build_v1().map_err(io::Error::other)?;
        let v1alpha = reflection().build_v1alpha().map_err(io::Error::other)?;
        let limits = || self.limits.clone();
        let guarded = backups.as_ref().map(|backups| GuardedBackups {
            routes: backups.routes.clone(),
            sealstore: self.service.clone(),
            view: self.view.clone(),
            backend: backups.backend,
            limits: limits(),
        });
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
            .add_optional_service(guarded.map(|it| LimitStreams(it, limits())))
            .serve_with_incoming_shutdown(
                connections(listener, handshaker),
                self.shutdown.draining(),
            );
        let until_grace_ends = async {
            tokio::select! {
                biased;
                () = stop => {}
                () = self.report_health(&reporter, backups.as_ref()) => {}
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
        set_health(reporter, &["", SERVICE_NAME, backups::SERVICE_NAME], false).await;
        let (sessions, grace) = (self.service.tunnels.traffic().open_sessions(), self.grace);
        tracing::info!(sessions, grace_seconds = grace.as_secs(), "stopping");
        sleep(grace).await;
    }

    async fn report_health(&self, reporter: &HealthReporter, backups: Option<&Backups>) {
        let mut view = self.view.clone();
        loop {
            let is_ready = view.borrow_and_update().is_ready();
            set_health(reporter, &["", SERVICE_NAME], is_ready).await;
            if let Some(backups) = backups {
                let is_offered = backups::refusal(&view.borrow(), backups.backend).is_none();
                set_health(reporter, &[backups::SERVICE_NAME], is_offered).await;
            }
            if view.changed().await.is_err() {
                return;
            }
        }
    }
}

async fn set_health(reporter: &HealthReporter, services: &[&str], is_ready: bool) {
    let status = if is_ready { ServingStatus::Serving } else { ServingStatus::NotServing };
    for service in services {
        reporter.set_service_status(service, status).await;
    }
}
