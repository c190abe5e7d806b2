//! The outer TLS, which ends in the host and only keeps strangers out.

use std::{collections::HashSet, fmt, sync::Arc};

use rustls::{
    ServerConfig,
    server::{ClientHello, NoServerSessionStorage, ResolvesServerCert},
    sign::CertifiedKey,
};
use sealstore_authority::{Invalid, PublicKey, SigningKey, certificate, tls};
use sealstore_proto::{internal, v1::StoreState};
use tokio::sync::watch;

const LOOPBACK: [&str; 3] = ["localhost", "127.0.0.1", "::1"];

/// What the core last said about the store and about who may connect.
pub(crate) struct Gate {
    pub(crate) version: u64,
    pub(crate) state: StoreState,
    pub(crate) is_shielded: bool,
    admitted: HashSet<PublicKey>,
    credentials: Arc<CertifiedKey>,
}

impl Gate {
    pub(crate) fn new(gate: &internal::Gate, extra_hosts: &[String]) -> Result<Self, Invalid> {
        let key = SigningKey::generate()?;
        let certificate = if gate.state() == StoreState::Ready {
            let hosts = LOOPBACK
                .map(String::from)
                .into_iter()
                .chain(gate.hosts.iter().chain(extra_hosts).cloned());
            certificate::daemon(
                &key.public(),
                &hosts.collect::<Vec<_>>(),
                &SigningKey::from_pkcs8(&gate.key)?,
            )?
        } else {
            certificate::waiting(&key)?
        };
        Ok(Self {
            version: gate.version,
            state: gate.state(),
            is_shielded: gate.shielded,
            admitted: gate
                .admitted_keys
                .iter()
                .map(|key| PublicKey::try_from(&key[..]))
                .collect::<Result<_, _>>()?,
            credentials: tls::certified_key(certificate, &key)?,
        })
    }
}

/// Each handshake goes by the gate of its moment, so a new identity needs no restart.
pub(crate) fn tls_config(gate: watch::Receiver<Gate>) -> Result<ServerConfig, rustls::Error> {
    let credentials = Arc::new(Credentials(gate.clone()));
    let admits = move |key: &PublicKey| gate.borrow().admitted.contains(key);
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
