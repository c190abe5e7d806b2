//! The outer TLS, which ends in the host and only keeps strangers out.

use std::{
    collections::HashMap,
    fmt,
    net::{IpAddr, SocketAddr},
    num::NonZeroU64,
    sync::Arc,
};

use rustls::{
    ServerConfig,
    server::{ClientHello, NoServerSessionStorage, ResolvesServerCert},
    sign::CertifiedKey,
};
use sealstore_authority::{Invalid, KeyId, PublicKey, SigningKey, certificate, tls};
use sealstore_proto::{
    internal::{self, Rpc},
    v1::{Provers, StoreState},
};
use tokio::sync::watch;

const LOOPBACK: [&str; 3] = ["localhost", "127.0.0.1", "::1"];

/// Those who share one set of limits: a tenant's identities, or a key that has no tenant.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Party {
    /// The daemon itself, and clients in its process.
    Host,
    Key(PublicKey),
    /// At a key server, which knows no keys.
    Network(IpAddr),
}

/// Who the server is to its clients.
pub(crate) enum Front {
    /// Its certificate is under the store's gate, and it admits the keys that the core lists.
    Store { extra_hosts: Vec<String> },
    /// Clients pin this key, and it admits anyone.
    KeyServer(SigningKey),
}

impl Party {
    pub(crate) fn is_remote(self) -> bool {
        self != Self::Host
    }

    #[cfg(test)]
    pub(crate) fn some() -> [Self; 3] {
        [(); 3].map(|()| Self::Key(SigningKey::generate().unwrap().public()))
    }
}

/// Who is at the far end of a connection.
#[derive(Clone, Copy)]
pub(crate) struct Peer {
    pub(crate) party: Party,
    pub(crate) key: KeyId,
    pub(crate) address: SocketAddr,
}

/// What the core last said about the store and about who may connect.
pub(crate) struct Gate {
    pub(crate) version: u64,
    pub(crate) state: StoreState,
    pub(crate) is_shielded: bool,
    pub(crate) provers: Option<Provers>,
    admitted: HashMap<PublicKey, Party>,
    admits_anyone: bool,
    /// Bytes a second.
    pub(crate) rates: HashMap<(Party, Rpc), NonZeroU64>,
    credentials: Arc<CertifiedKey>,
}

impl Gate {
    /// A tenant stays the party that it was in the `earlier` gate, whose connections live on.
    pub(crate) fn new(
        gate: &internal::Gate,
        front: &Front,
        earlier: Option<&Self>,
    ) -> Result<Self, Invalid> {
        let (mut admitted, mut rates) = (HashMap::new(), HashMap::new());
        for group in &gate.admitted {
            let keys = group.keys.iter().map(|key| PublicKey::try_from(&key[..]));
            let keys: Vec<_> = keys.collect::<Result<_, _>>()?;
            let known = keys.iter().find_map(|key| earlier?.admitted.get(key).copied());
            let party = known.or(keys.first().copied().map(Party::Key)).unwrap_or(Party::Host);
            admitted.extend(keys.into_iter().map(|key| (key, party)));
            for (rpc, rate) in
                [(Rpc::Upload, group.upload_rate), (Rpc::Download, group.download_rate)]
            {
                rates.extend(NonZeroU64::new(rate).map(|rate| ((party, rpc), rate)));
            }
        }
        Ok(Self {
            version: gate.version,
            state: gate.state(),
            is_shielded: gate.shielded,
            provers: gate.provers.clone(),
            admitted,
            admits_anyone: matches!(front, Front::KeyServer(_)),
            rates,
            credentials: front.credentials(gate)?,
        })
    }

    pub(crate) fn party(&self, key: &PublicKey, network: IpAddr) -> Option<Party> {
        self.admitted.get(key).copied().or(self.admits_anyone.then_some(Party::Network(network)))
    }

    fn admits(&self, key: &PublicKey) -> bool {
        self.admits_anyone || self.admitted.contains_key(key)
    }
}

impl Front {
    fn credentials(&self, gate: &internal::Gate) -> Result<Arc<CertifiedKey>, Invalid> {
        let extra_hosts = match self {
            Self::Store { extra_hosts } => extra_hosts,
            Self::KeyServer(key) => return tls::certified_key(certificate::key_server(key)?, key),
        };
        let key = match &gate.tls_key[..] {
            [] => SigningKey::generate()?,
            named => SigningKey::from_pkcs8(named)?,
        };
        let certificate = if gate.state() == StoreState::Ready {
            let named = gate.hosts.iter().chain(extra_hosts).cloned();
            let hosts: Vec<_> = LOOPBACK.map(String::from).into_iter().chain(named).collect();
            certificate::daemon(&key.public(), &hosts, &SigningKey::from_pkcs8(&gate.key)?)?
        } else {
            certificate::waiting(&key)?
        };
        tls::certified_key(certificate, &key)
    }
}

/// Each handshake goes by the gate of its moment, so a new identity needs no restart.
pub(crate) fn tls_config(gate: watch::Receiver<Gate>) -> Result<ServerConfig, rustls::Error> {
    let credentials = Arc::new(Credentials(gate.clone()));
    let admits = move |key: &PublicKey| gate.borrow().admits(key);
    let mut config = ServerConfig::builder_with_provider(tls::provider())
        .with_protocol_versions(&[&rustls::version::TLS13])?
        .with_client_cert_verifier(Arc::new(tls::AdmitKeys(admits)))
        .with_cert_resolver(credentials);
    config.alpn_protocols = vec![b"h2".to_vec()];
    // A resumed session would skip the check, and let a revoked key in.
    config.send_tls13_tickets = 0;
    config.session_storage = Arc::new(NoServerSessionStorage {});
    Ok(config)
}

struct Credentials(watch::Receiver<Gate>);

impl ResolvesServerCert for Credentials {
    fn resolve(&self, _: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        Some(self.0.borrow().credentials.clone())
    }
}

impl fmt::Debug for Credentials {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Credentials")
    }
}
