//! Accepts connections, within limits that keep silent and greedy peers from crowding others out.

use std::{
    collections::{HashMap, VecDeque},
    fmt::Display,
    io,
    net::{IpAddr, Ipv6Addr, SocketAddr},
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    task::{Context, Poll},
    time::Duration,
};

use futures_util::{Stream, stream};
use sealstore_authority::certificate;
use sealstore_common::tunnel::{TLS_BUFFER_BYTES, TOO_MANY_CONNECTIONS};
use tokio::{
    io::{AsyncRead, AsyncWrite, AsyncWriteExt, ReadBuf},
    net::{TcpListener, TcpStream},
    sync::watch,
    task::{AbortHandle, JoinSet},
    time::{Instant, Sleep, sleep, timeout},
};
use tokio_rustls::{TlsAcceptor, server::TlsStream};
use tonic::transport::server::Connected;

use super::connection_limits::ConnectionLimits;
use crate::{
    fairness::{RemotePeer, Share},
    host_view::HostView,
    reader_rest::ReaderRest,
    traffic::Traffic,
};

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);

/// How many connections have been let in.
static CONNECTIONS: AtomicU64 = AtomicU64::new(0);

/// A connection that has passed the outer TLS handshake. It fails once its peer has been silent for
/// too long, which never happens to a peer that answers pings.
pub(super) struct AcceptedConnection {
    stream: TlsStream<TcpStream>,
    peer: RemotePeer,
    idle_timeout: Duration,
    deadline: Pin<Box<Sleep>>,
    _share: Share,
}

/// Does the outer TLS handshake with one client, and decides whether to let it in.
#[derive(Clone)]
pub(super) struct Handshaker {
    pub(super) tls: TlsAcceptor,
    pub(super) view: watch::Receiver<HostView>,
    pub(super) limits: Arc<ConnectionLimits>,
    pub(super) traffic: Arc<Traffic>,
    pub(super) rest: Arc<ReaderRest>,
}

struct Acceptor {
    listener: TcpListener,
    handshaker: Handshaker,
    handshakes: JoinSet<Option<AcceptedConnection>>,
    /// The handshakes in progress, oldest first, each with its peer's network.
    unfinished: VecDeque<(IpAddr, AbortHandle)>,
}

/// Yields the connections that are let in. Handshakes run concurrently, so that a silent peer
/// delays nobody else.
pub(super) fn connections(
    listener: TcpListener,
    handshaker: Handshaker,
) -> impl Stream<Item = io::Result<AcceptedConnection>> {
    let (handshakes, unfinished) = Default::default();
    let acceptor = Acceptor { listener, handshaker, handshakes, unfinished };
    stream::unfold(acceptor, async |mut acceptor| Some((Ok(acceptor.next().await), acceptor)))
}

impl Acceptor {
    async fn next(&mut self) -> AcceptedConnection {
        loop {
            tokio::select! {
                biased;
                Some(done) = self.handshakes.join_next() => {
                    if let Ok(Some(connection)) = done {
                        return connection;
                    }
                }
                accepted = self.listener.accept() => match accepted {
                    Ok((tcp, peer)) => self.start(tcp, peer),
                    Err(error) => {
                        // The process has most likely run out of file descriptors, and gets some
                        // back as connections close.
                        tracing::warn!("cannot accept a connection: {error}");
                        self.drop_a_handshake();
                        sleep(Duration::from_millis(200)).await;
                    }
                },
            }
        }
    }

    fn start(&mut self, tcp: TcpStream, peer: SocketAddr) {
        self.unfinished.retain(|(_, task)| !task.is_finished());
        if self.unfinished.len() >= self.handshaker.limits.handshakes {
            self.drop_a_handshake();
        }
        let handshake = self.handshaker.clone().handshake(tcp, peer);
        let task =
            self.handshakes.spawn(async { timeout(HANDSHAKE_TIMEOUT, handshake).await.ok()? });
        self.unfinished.push_back((network(peer.ip()), task));
    }

    /// Aborts the oldest handshake of the network that has the most, so that a flood from one
    /// network mainly hurts that network.
    fn drop_a_handshake(&mut self) {
        let mut counts = HashMap::<IpAddr, usize>::new();
        self.unfinished.iter().for_each(|(network, _)| *counts.entry(*network).or_default() += 1);
        let most = counts.values().max();
        let place = self.unfinished.iter().position(|(network, _)| counts.get(network) == most);
        if let Some((_, task)) = place.and_then(|place| self.unfinished.remove(place)) {
            task.abort();
        }
    }
}

/// Groups IPv6 addresses by their /64 prefix, since one machine can have all of those.
fn network(address: IpAddr) -> IpAddr {
    match address.to_canonical() {
        IpAddr::V6(address) => Ipv6Addr::from_bits(address.to_bits() >> 64 << 64).into(),
        address => address,
    }
}

impl Handshaker {
    async fn handshake(self, tcp: TcpStream, peer: SocketAddr) -> Option<AcceptedConnection> {
        tcp.set_nodelay(true).ok()?;
        // The handshake needs the latest identities. A load balancer that only tests the port sends
        // nothing, and so wakes nobody.
        if tcp.peek(&mut [0]).await.ok()? > 0 {
            self.rest.end().await;
        }
        let mut stream = match self.tls.accept(tcp).into_fallible().await {
            Ok(stream) => stream,
            Err((error, tcp)) => {
                if error.kind() == io::ErrorKind::InvalidData {
                    self.refuse(peer, &error);
                }
                return hang_up(tcp).await;
            }
        };
        let key = certificate::public_key(stream.get_ref().1.peer_certificates()?.first()?).ok()?;
        let party = self.view.borrow().party(&key, network(peer.ip()))?;
        let Some(_share) = self.limits.connections.take_one(party) else {
            self.refuse(peer, &"its tenant has too many connections");
            stream.write_all(TOO_MANY_CONNECTIONS).await.ok()?;
            return hang_up(stream).await;
        };
        stream.get_mut().1.set_buffer_limit(Some(TLS_BUFFER_BYTES));
        let idle_timeout = self.limits.idle_timeout;
        Some(AcceptedConnection {
            stream,
            peer: RemotePeer {
                party,
                key,
                address: peer,
                connection: CONNECTIONS.fetch_add(1, Ordering::Relaxed),
            },
            idle_timeout,
            deadline: Box::pin(sleep(idle_timeout)),
            _share,
        })
    }

    fn refuse(&self, address: SocketAddr, reason: &dyn Display) {
        self.traffic.refused_connections.fetch_add(1, Ordering::Relaxed);
        tracing::info!(%address, %reason, "refused a connection");
    }
}

/// Closes a refused connection and reads it to its end. Closing with unread bytes would reset it,
/// and the client would lose the reason for the refusal.
async fn hang_up(mut stream: impl AsyncRead + AsyncWrite + Unpin) -> Option<AcceptedConnection> {
    stream.shutdown().await.ok()?;
    tokio::io::copy(&mut stream, &mut tokio::io::sink()).await.ok();
    None
}

impl Connected for AcceptedConnection {
    type ConnectInfo = RemotePeer;

    fn connect_info(&self) -> RemotePeer {
        self.peer
    }
}

impl AcceptedConnection {
    fn unless_idle<T>(
        &mut self,
        context: &mut Context<'_>,
        operation: impl FnOnce(Pin<&mut TlsStream<TcpStream>>, &mut Context<'_>) -> Poll<io::Result<T>>,
    ) -> Poll<io::Result<T>> {
        match operation(Pin::new(&mut self.stream), context) {
            Poll::Pending => {
                self.deadline.as_mut().poll(context).map(|()| Err(io::ErrorKind::TimedOut.into()))
            }
            done => done,
        }
    }
}

impl AsyncRead for AcceptedConnection {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let read = self.unless_idle(context, |stream, context| stream.poll_read(context, buffer));
        if let Poll::Ready(Ok(())) = read {
            let deadline = Instant::now() + self.idle_timeout;
            self.deadline.as_mut().reset(deadline);
        }
        read
    }
}

impl AsyncWrite for AcceptedConnection {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.unless_idle(context, |stream, context| stream.poll_write(context, bytes))
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        slices: &[io::IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.unless_idle(context, |stream, context| stream.poll_write_vectored(context, slices))
    }

    fn is_write_vectored(&self) -> bool {
        self.stream.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.unless_idle(context, |stream, context| stream.poll_flush(context))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.unless_idle(context, |stream, context| stream.poll_shutdown(context))
    }
}
