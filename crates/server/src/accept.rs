//! Accepts connections, within limits that keep silent and greedy peers from crowding others out.

use std::{
    collections::{HashMap, VecDeque},
    fmt::Display,
    io,
    net::{IpAddr, Ipv6Addr, SocketAddr},
    pin::Pin,
    sync::{Arc, atomic::Ordering},
    task::{Context, Poll},
    time::Duration,
};

use futures_util::{Stream, stream};
use sealstore_authority::certificate;
use sealstore_proto::limits::{TLS_BUFFER_BYTES, TOO_MANY_CONNECTIONS};
use tokio::{
    io::{AsyncRead, AsyncWrite, AsyncWriteExt, ReadBuf},
    net::{TcpListener, TcpStream},
    task::{AbortHandle, JoinSet},
    time::{Instant, Sleep, sleep, timeout},
};
use tokio_rustls::{TlsAcceptor, server::TlsStream};
use tonic::transport::server::Connected;

use crate::{gate::Peer, pool::Share, shared::Shared};

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);

/// A connection that has passed the gate. It fails once its peer has been silent for too long,
/// which one that answers pings never is.
pub(crate) struct Connection {
    stream: TlsStream<TcpStream>,
    peer: Peer,
    idle_timeout: Duration,
    deadline: Pin<Box<Sleep>>,
    _share: Share,
}

struct Acceptor {
    listener: TcpListener,
    tls: TlsAcceptor,
    shared: Arc<Shared>,
    handshakes: JoinSet<Option<Connection>>,
    /// The oldest first.
    unfinished: VecDeque<(IpAddr, AbortHandle)>,
}

/// The connections that passed the gate. Handshakes overlap, so a silent peer holds nobody up.
pub(crate) fn connections(
    listener: TcpListener,
    tls: TlsAcceptor,
    shared: Arc<Shared>,
) -> impl Stream<Item = io::Result<Connection>> {
    let (handshakes, unfinished) = Default::default();
    let acceptor = Acceptor { listener, tls, shared, handshakes, unfinished };
    stream::unfold(acceptor, async |mut acceptor| Some((Ok(acceptor.next().await), acceptor)))
}

impl Acceptor {
    async fn next(&mut self) -> Connection {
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
                        // Out of descriptors, most likely, which passes when connections close.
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
        if self.unfinished.len() >= self.shared.limits.handshakes {
            self.drop_a_handshake();
        }
        let handshake = handshake(self.shared.clone(), self.tls.clone(), tcp, peer);
        let task =
            self.handshakes.spawn(async { timeout(HANDSHAKE_TIMEOUT, handshake).await.ok()? });
        self.unfinished.push_back((network(peer.ip()), task));
    }

    /// The oldest of the network that has most.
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

/// One machine can have a whole /64.
fn network(address: IpAddr) -> IpAddr {
    match address.to_canonical() {
        IpAddr::V6(address) => Ipv6Addr::from_bits(address.to_bits() >> 64 << 64).into(),
        address => address,
    }
}

async fn handshake(
    shared: Arc<Shared>,
    tls: TlsAcceptor,
    tcp: TcpStream,
    peer: SocketAddr,
) -> Option<Connection> {
    tcp.set_nodelay(true).ok()?;
    let mut stream = match tls.accept(tcp).into_fallible().await {
        Ok(stream) => stream,
        Err((error, tcp)) => {
            if error.kind() == io::ErrorKind::InvalidData {
                refuse(&shared, peer, &error);
            }
            return hang_up(tcp).await;
        }
    };
    let key = certificate::public_key(stream.get_ref().1.peer_certificates()?.first()?).ok()?;
    let party = shared.core.gate().borrow().party(&key, network(peer.ip()))?;
    let Some(_share) = shared.limits.connections.take_one(party) else {
        refuse(&shared, peer, &"its tenant has too many connections");
        stream.write_all(TOO_MANY_CONNECTIONS).await.ok()?;
        return hang_up(stream).await;
    };
    stream.get_mut().1.set_buffer_limit(Some(TLS_BUFFER_BYTES));
    let idle_timeout = shared.limits.idle_timeout;
    Some(Connection {
        stream,
        peer: Peer { party, key: key.id(), address: peer },
        idle_timeout,
        deadline: Box::pin(sleep(idle_timeout)),
        _share,
    })
}

fn refuse(shared: &Shared, address: SocketAddr, reason: &dyn Display) {
    shared.traffic.refused_connections.fetch_add(1, Ordering::Relaxed);
    tracing::info!(%address, %reason, "refused a connection");
}

/// Closing with unread bytes would reset the connection, and lose the words that say why.
async fn hang_up(mut stream: impl AsyncRead + AsyncWrite + Unpin) -> Option<Connection> {
    stream.shutdown().await.ok()?;
    tokio::io::copy(&mut stream, &mut tokio::io::sink()).await.ok();
    None
}

impl Connected for Connection {
    type ConnectInfo = Peer;

    fn connect_info(&self) -> Peer {
        self.peer
    }
}

impl Connection {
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

impl AsyncRead for Connection {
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

impl AsyncWrite for Connection {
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
