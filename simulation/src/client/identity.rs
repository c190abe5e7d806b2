//! Who a client is, and the last state of the log that it has seen.

use std::{
    cell::RefCell,
    sync::{Arc, LazyLock},
};

use bytes::Bytes;
use rustls::{
    ClientConfig, ClientConnection, RootCertStore,
    client::Resumption,
    sign::{CertifiedKey, SingleCertAndKey},
};
use sealstore_authority::{SigningKey, certificate, tls};
use sealstore_common::tls::client_credentials;

use crate::world::tasks::fail;

pub(crate) const TENANTS: usize = 3;

/// The tenants' keys and then the owner's. They are random, since nothing depends on their bytes.
static KEYS: LazyLock<[(SigningKey, Arc<CertifiedKey>); TENANTS + 1]> = LazyLock::new(|| {
    std::array::from_fn(|_| {
        let key = SigningKey::generate().unwrap_or_else(|error| fail!("no key: {error}"));
        let credentials = client_credentials(&key).unwrap_or_else(|error| fail!("no key: {error}"));
        (key, credentials)
    })
});

pub(crate) struct Identity {
    place: usize,
    /// Each session presents it, so the core itself reports a log that has gone back.
    pub(super) witness: RefCell<Option<Bytes>>,
}

impl Identity {
    pub(crate) fn owner() -> Self {
        Self::tenant(TENANTS)
    }

    pub(crate) fn tenant(place: usize) -> Self {
        Self { place, witness: RefCell::default() }
    }

    pub(super) fn key(&self) -> &'static SigningKey {
        &KEYS[self.place].0
    }

    /// Begins a handshake with the core that has this certificate.
    pub(super) fn connect(&self, core: &[u8]) -> Result<ClientConnection, rustls::Error> {
        let mut roots = RootCertStore::empty();
        roots.add(core.into())?;
        let credentials = SingleCertAndKey::from(KEYS[self.place].1.clone());
        let mut config = ClientConfig::builder_with_provider(tls::provider())
            .with_protocol_versions(&[&rustls::version::TLS13])?
            .with_root_certificates(roots)
            .with_client_cert_resolver(Arc::new(credentials));
        config.resumption = Resumption::disabled();
        let name =
            certificate::CORE_NAME.try_into().unwrap_or_else(|_| fail!("the core has no name"));
        let mut connection = ClientConnection::new(Arc::new(config), name)?;
        connection.set_buffer_limit(None);
        Ok(connection)
    }
}
