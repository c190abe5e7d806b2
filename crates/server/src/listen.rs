//! Serves a daemon on the network.

use std::{io, sync::Arc, time::Duration};

use futures_util::FutureExt;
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
};

const MAX_STREAMS: u32 = 256;
/// Every stream is read at once, so these hold only what is on its way. Credit bounds the rest.
const STREAM_WINDOW: u32 = 8 << 20;
const CONNECTION_WINDOW: u32 = 32 << 20;
const MAX_FRAME_BYTES: u32 = 64 << 10;
const PING_INTERVAL: Duration = Duration::from_secs(30);
const PING_TIMEOUT: Duration = Duration::from_secs(90);
/// How long running sessions may go on once the daemon is told to stop.
const GRACE: Duration = Duration::from_secs(5);

impl Daemon {
    /// Serves, with upkeep on its schedule and scrubbing, until `stop` resolves. Then it gives
    /// running sessions five seconds, and closes the store.
    pub async fn serve(
        &self,
        listener: TcpListener,
        stop: impl Future<Output = ()>,
    ) -> Result<(), DaemonError> {
        let tls = gate::tls_config(self.shared.core.gate()).map_err(io::Error::other)?;
        let (reporter, health) = tonic_health::server::health_reporter();
        let reflection = || {
            tonic_reflection::server::Builder::configure()
                .register_encoded_file_descriptor_set(SERVICE_DESCRIPTORS)
                .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
        };
        let v1 = reflection().build_v1().map_err(io::Error::other)?;
        let v1alpha = reflection().build_v1alpha().map_err(io::Error::other)?;
        let (stop, shared) = (stop.shared(), || self.shared.clone());
        let server = Server::builder()
            .max_concurrent_streams(MAX_STREAMS)
            .initial_stream_window_size(STREAM_WINDOW)
            .initial_connection_window_size(CONNECTION_WINDOW)
            .max_frame_size(MAX_FRAME_BYTES)
            .http2_keepalive_interval(Some(PING_INTERVAL.min(self.shared.limits.idle_timeout / 4)))
            .http2_keepalive_timeout(Some(PING_TIMEOUT))
            .add_service(Admitting(
                SealstoreServer::new(Service(self.clone()))
                    .max_decoding_message_size(MAX_TUNNEL_BYTES + 16),
                shared(),
            ))
            .add_service(Admitting(health.max_decoding_message_size(MAX_CALL_BYTES), shared()))
            .add_service(Admitting(v1.max_decoding_message_size(MAX_CALL_BYTES), shared()))
            .add_service(Admitting(v1alpha.max_decoding_message_size(MAX_CALL_BYTES), shared()))
            .serve_with_incoming_shutdown(
                connections(listener, Arc::new(tls).into(), shared()),
                stop.clone(),
            );
        let served = tokio::select! {
            biased;
            () = self.report_health(reporter) => Ok(()),
            () = self.keep_schedule() => Ok(()),
            () = self.keep_healing() => Ok(()),
            served = server => served.map_err(io::Error::other),
            () = stop.then(|()| sleep(GRACE)) => Ok(()),
        };
        self.store().hurry();
        self.close().await?;
        Ok(served?)
    }

    async fn report_health(&self, reporter: HealthReporter) {
        let mut gate = self.shared.core.gate();
        loop {
            let is_ready = matches!(self.readiness(), Readiness::Ready { .. });
            for service in ["", SERVICE_NAME] {
                let status =
                    if is_ready { ServingStatus::Serving } else { ServingStatus::NotServing };
                reporter.set_service_status(service, status).await;
            }
            if gate.changed().await.is_err() {
                return;
            }
        }
    }
}
