//! Puts an address that answers first, when the server's name has several.

use std::{
    collections::BTreeMap,
    net::{IpAddr, SocketAddr},
    sync::{Arc, Mutex, PoisonError},
    time::{Duration, Instant},
};

use futures_util::future::select_ok;
use object_store::client::{DnsFuture, DnsResolver};
use tokio::net::{TcpStream, lookup_host};

/// How long each address has before the next is tried beside it.
const HEAD_START: Duration = Duration::from_millis(250);
/// After this the HTTP client is left to try the addresses in turn, and to report what fails.
const RACE_TIMEOUT: Duration = Duration::from_secs(2);
/// How long the winner of a race is used without another.
const WINNER_LIFE: Duration = Duration::from_secs(10);

/// The HTTP client tries addresses one after another, so a dead one would cost it seconds at each
/// new connection.
#[derive(Clone, Debug)]
pub(super) struct Resolver {
    /// The server's name and port. Other names, such as a proxy's, are only looked up.
    server: (String, u16),
    winners: Arc<Mutex<BTreeMap<String, (IpAddr, Instant)>>>,
}

impl Resolver {
    pub(super) fn new(host: &str, port: u16) -> Self {
        Self { server: (host.into(), port), winners: Arc::default() }
    }

    async fn order(&self, host: String, mut addresses: Vec<SocketAddr>) -> Vec<IpAddr> {
        fastrand::shuffle(&mut addresses);
        if addresses.len() > 1 && host.ends_with(&self.server.0) {
            let winners = || self.winners.lock().unwrap_or_else(PoisonError::into_inner);
            let known = winners().get(&host).filter(|it| it.1.elapsed() < WINNER_LIFE).copied();
            let winner = match known {
                Some((winner, _)) => Some(winner),
                None => race(&addresses).await.inspect(|&winner| {
                    winners().insert(host, (winner, Instant::now()));
                }),
            };
            addresses.sort_by_key(|address| Some(address.ip()) != winner);
        }
        addresses.iter().map(SocketAddr::ip).collect()
    }
}

impl DnsResolver for Resolver {
    fn resolve(&self, host: &str) -> DnsFuture {
        let (resolver, host) = (self.clone(), host.to_owned());
        Box::pin(async move {
            let addresses = lookup_host((host.as_str(), resolver.server.1)).await?.collect();
            Ok(resolver.order(host, addresses).await)
        })
    }
}

/// The first of `addresses` to take a connection.
async fn race(addresses: &[SocketAddr]) -> Option<IpAddr> {
    let attempts = (0..).zip(addresses).map(|(position, &address)| {
        Box::pin(async move {
            tokio::time::sleep(HEAD_START * position).await;
            TcpStream::connect(address).await.map(|_| address.ip())
        })
    });
    Some(tokio::time::timeout(RACE_TIMEOUT, select_ok(attempts)).await.ok()?.ok()?.0)
}

#[cfg(test)]
mod tests {
    use tokio::net::TcpListener;

    use super::*;

    #[tokio::test]
    async fn the_address_that_answers_comes_first_and_none_is_dropped() {
        let live = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let live_address = live.local_addr().unwrap();
        // Bound but not listening, so that it refuses and nobody else can have it.
        let dead = tokio::net::TcpSocket::new_v4().unwrap();
        dead.bind("127.0.0.2:0".parse().unwrap()).unwrap();
        let addresses = [dead.local_addr().unwrap(), live_address];
        let resolver = Resolver::new("s3.test", live_address.port());
        for _ in 0..8 {
            let ordered = resolver.order("s3.test".into(), addresses.into()).await;
            assert_eq!(ordered, [addresses[1].ip(), addresses[0].ip()]);
        }
    }
}
