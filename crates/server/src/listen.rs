//! Serves a daemon on the network.

use std::{io, net::SocketAddr, sync::Arc, time::Duration};

use futures_util::{FutureExt, Stream, StreamExt, stream};
use sealstore_proto::{
    SERVICE_DESCRIPTORS,
    limits::MAX_TUNNEL_BYTES,
    v1::sealstore_server::{SERVICE_NAME, SealstoreServer},
};
use tokio::{
    io::AsyncWriteExt,
    net::{TcpListener, TcpStream},
    time::{sleep, timeout},
};
use tokio_rustls::{TlsAcceptor, server::TlsStream};
use tonic::transport::Server;
use tonic_health::{ServingStatus, server::HealthReporter};

use crate::{Daemon, DaemonError, Readiness, gate, grpc::Service};

const MAX_HANDSHAKES: usize = 1024;
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_STREAMS: u32 = 256;
/// What the host may buffer for each upload that has started.
const STREAM_WINDOW: u32 = 2 << 20;
/// No smaller than all its streams' windows, so that queued uploads do not block a running one.
const CONNECTION_WINDOW: u32 = MAX_STREAMS * STREAM_WINDOW;
const MAX_FRAME_BYTES: u32 = 256 << 10;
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
        let stop = stop.shared();
        let server = Server::builder()
            .max_concurrent_streams(MAX_STREAMS)
            .initial_stream_window_size(STREAM_WINDOW)
            .initial_connection_window_size(CONNECTION_WINDOW)
            .max_frame_size(MAX_FRAME_BYTES)
            .http2_keepalive_interval(Some(PING_INTERVAL))
            .http2_keepalive_timeout(Some(PING_TIMEOUT))
            .add_service(
                SealstoreServer::new(Service::new(self.clone()))
                    .max_decoding_message_size(MAX_TUNNEL_BYTES + 16),
            )
            .add_service(health)
            .add_service(reflection().build_v1().map_err(io::Error::other)?)
            .add_service(reflection().build_v1alpha().map_err(io::Error::other)?)
            .serve_with_incoming_shutdown(
                connections(listener, Arc::new(tls).into()),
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

/// The connections that passed the gate. Handshakes overlap, so a silent peer holds nobody up.
fn connections(
    listener: TcpListener,
    tls: TlsAcceptor,
) -> impl Stream<Item = io::Result<TlsStream<TcpStream>>> {
    stream::poll_fn(move |context| listener.poll_accept(context).map(Some))
        .filter_map(async |accepted| match accepted {
            Ok(connection) => Some(connection),
            Err(error) => {
                // Out of descriptors, most likely, which passes when connections close.
                tracing::warn!("cannot accept a connection: {error}");
                sleep(Duration::from_millis(200)).await;
                None
            }
        })
        .map(move |(tcp, peer)| {
            tokio::spawn(timeout(HANDSHAKE_TIMEOUT, handshake(tls.clone(), tcp, peer)))
        })
        .buffer_unordered(MAX_HANDSHAKES)
        .filter_map(async |done| done.ok()?.ok()?.map(Ok))
}

async fn handshake(
    tls: TlsAcceptor,
    tcp: TcpStream,
    peer: SocketAddr,
) -> Option<TlsStream<TcpStream>> {
    tcp.set_nodelay(true).ok()?;
    match tls.accept(tcp).into_fallible().await {
        Ok(stream) => Some(stream),
        Err((error, mut tcp)) => {
            if error.kind() == io::ErrorKind::InvalidData {
                tracing::info!("refused {peer}: {error}");
            }
            // Closing with unread bytes would reset the connection and lose the alert that says why.
            tcp.shutdown().await.ok()?;
            tokio::io::copy(&mut tcp, &mut tokio::io::sink()).await.ok();
            None
        }
    }
}
