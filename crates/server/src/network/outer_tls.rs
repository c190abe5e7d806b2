//! The outer TLS, which ends in the host. It keeps strangers out, while the inner TLS protects the
//! data. A plain session has only this layer, both to protect it and to prove who its client is.

use std::{fmt, sync::Arc};

use rustls::{
    ServerConfig,
    server::{ClientHello, NoServerSessionStorage, ResolvesServerCert},
    sign::CertifiedKey,
};
use sealstore_authority::{PublicKey, tls};
use tokio::sync::watch;

use crate::host_view::HostView;

/// Each handshake reads the latest `view`, so that a new identity works without a restart.
pub(super) fn server_config(
    view: watch::Receiver<HostView>,
) -> Result<ServerConfig, rustls::Error> {
    let certificate = Arc::new(CurrentCertificate(view.clone()));
    let admits = move |key: &PublicKey| view.borrow().admits(key);
    let mut config = ServerConfig::builder_with_provider(tls::provider())
        .with_protocol_versions(&[&rustls::version::TLS13])?
        .with_client_cert_verifier(Arc::new(tls::AdmitKeys(admits)))
        .with_cert_resolver(certificate);
    config.alpn_protocols = vec![b"h2".to_vec()];
    // A resumed session would skip the check of the client's key, and so let a revoked key in.
    config.send_tls13_tickets = 0;
    config.session_storage = Arc::new(NoServerSessionStorage {});
    Ok(config)
}

struct CurrentCertificate(watch::Receiver<HostView>);

impl ResolvesServerCert for CurrentCertificate {
    fn resolve(&self, _: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        Some(self.0.borrow().certificate.clone())
    }
}

impl fmt::Debug for CurrentCertificate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("CurrentCertificate")
    }
}
