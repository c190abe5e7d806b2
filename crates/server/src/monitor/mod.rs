//! The plain HTTP port for Prometheus and for probes.

mod exposition;
mod metrics;

use std::{
    collections::VecDeque,
    convert::Infallible,
    fmt,
    sync::{Arc, OnceLock},
    time::Duration,
};

use hyper::{
    Method, Request, Response, StatusCode, body::Incoming, header, server::conn::http1,
    service::service_fn,
};
use hyper_util::rt::TokioIo;
use sealstore_containers::copies::RecentCopies;
use tokio::{
    net::{TcpListener, TcpStream},
    sync::Mutex,
    task::JoinSet,
    time::{sleep, timeout},
};

use self::exposition::Exposition;
use crate::{clock::unix_time, daemon::Daemon, host_view::Readiness};

/// Beyond this many connections the oldest is closed, so that silent peers cannot make a probe
/// fail.
const MAX_CONNECTIONS: usize = 64;
const CONNECTION_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_REQUEST_BYTES: usize = 16 << 10;

/// Serves `/metrics`, `/healthz` and `/readyz`. It is apart from the daemon, so that it can answer
/// while that is still opening its store. Clones share what they watch.
#[derive(Clone)]
pub struct Monitor {
    daemon: Arc<OnceLock<Daemon>>,
    started: i64,
    /// Held while the core is asked, so that a flood of scrapes cannot fill its queue.
    asking: Arc<Mutex<()>>,
    copies: Arc<Mutex<RecentCopies>>,
}

impl Default for Monitor {
    fn default() -> Self {
        let (daemon, asking, copies) = Default::default();
        Self { daemon, started: unix_time(), asking, copies }
    }
}

impl Monitor {
    /// Reports on `daemon` from now on. Only the first call counts.
    pub fn watch(&self, daemon: &Daemon) {
        self.daemon.get_or_init(|| daemon.clone());
    }

    /// Answers on `listener`, without authentication, until this future is dropped.
    pub async fn serve(self, listener: TcpListener) {
        let (mut tasks, mut open) = (JoinSet::new(), VecDeque::new());
        loop {
            let Ok((stream, _)) = listener.accept().await else {
                // The process has most likely run out of file descriptors. The daemon's own port
                // logs that.
                sleep(Duration::from_millis(200)).await;
                continue;
            };
            while tasks.try_join_next().is_some() {}
            open.push_back(tasks.spawn(self.clone().serve_one(stream)));
            open.retain(|task| !task.is_finished());
            open.drain(..open.len().saturating_sub(MAX_CONNECTIONS)).for_each(|task| task.abort());
        }
    }

    async fn serve_one(self, stream: TcpStream) {
        let service = service_fn(|request| {
            let monitor = self.clone();
            async move { Ok::<_, Infallible>(monitor.answer(request).await) }
        });
        let connection = http1::Builder::new()
            .keep_alive(false)
            .half_close(true)
            .max_buf_size(MAX_REQUEST_BYTES)
            .serve_connection(TokioIo::new(stream), service);
        timeout(CONNECTION_TIMEOUT, connection).await.ok();
    }

    async fn answer(&self, request: Request<Incoming>) -> Response<String> {
        let mut kind = "text/plain; charset=utf-8";
        let (status, body) = match request.uri().path() {
            _ if ![Method::GET, Method::HEAD].contains(request.method()) => {
                (StatusCode::METHOD_NOT_ALLOWED, "use GET\n".into())
            }
            "/metrics" => {
                kind = Exposition::CONTENT_TYPE;
                (StatusCode::OK, self.metrics().await)
            }
            "/healthz" => (StatusCode::OK, "alive\n".into()),
            "/readyz" => match self.why_not_ready() {
                None => (StatusCode::OK, "ready\n".into()),
                Some(why) => (StatusCode::SERVICE_UNAVAILABLE, format!("{why}\n")),
            },
            _ => (StatusCode::NOT_FOUND, "try /metrics, /healthz or /readyz\n".into()),
        };
        let mut response = Response::new(body);
        *response.status_mut() = status;
        response.headers_mut().insert(header::CONTENT_TYPE, header::HeaderValue::from_static(kind));
        response
    }

    /// Why clients should not be sent here, or `None` if the daemon is ready.
    fn why_not_ready(&self) -> Option<&'static str> {
        let Some(daemon) = self.daemon.get() else { return Some("starting") };
        match daemon.readiness() {
            _ if daemon.core.shutdown().is_draining() => Some("stopping"),
            _ if daemon.store.is_cut_off() => Some("cut off"),
            _ if daemon.probe.is_stalled() => Some("stalled"),
            _ if daemon.repair.needs_owner() => Some("log damaged"),
            Readiness::Blank => Some("blank"),
            Readiness::Locked => Some("locked"),
            Readiness::Ready { .. } => None,
        }
    }

    async fn metrics(&self) -> String {
        let mut out = Exposition::default();
        let version = env!("CARGO_PKG_VERSION");
        out.family("build_info", "The daemon's version.").with(&[("version", version)], 1);
        out.family("start_time_seconds", "When the daemon started.").only(self.started);
        out.family("ready", "Whether it takes clients.").only(self.why_not_ready().is_none());
        if let Some(daemon) = self.daemon.get() {
            metrics::write_host(&mut out, daemon.core.ecalls(), &daemon.host, &daemon.store);
            metrics::write_sessions(&mut out, daemon.tunnels.traffic());
            metrics::write_copies(&mut out, daemon.store.clone(), self.copies.clone()).await;
            metrics::write_core(&mut out, &daemon.core, self.asking.clone()).await;
        }
        out.into()
    }
}

impl fmt::Debug for Monitor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Monitor").field("daemon", &self.daemon.get()).finish_non_exhaustive()
    }
}
