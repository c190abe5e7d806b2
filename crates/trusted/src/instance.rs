//! A core that has been opened: its TLS identity, its keys, and the services that sessions use.

use alloc::sync::Arc;

use rustls::{ServerConfig, pki_types::CertificateDer};
use sealstore_authority::PublicKey;
use sealstore_boundary::{HAS_PLAIN_SESSIONS, Host, new_tls_identity};
use sealstore_format::Result;
use sealstore_keys::KeyService;
use sealstore_proto::{
    internal::{Attest, Attested, Open},
    v1::Claims,
};

use crate::{key_manager::KeyManager, settings::Settings};

pub(crate) struct Instance {
    pub(crate) host: Host,
    pub(crate) key_manager: KeyManager,
    pub(crate) tls: Arc<ServerConfig>,

    pub(crate) key_service: KeyService,
    certificate: CertificateDer<'static>,
}

impl Instance {
    pub(crate) fn open(host: Host, open: &Open, settings: Settings) -> Result<Self> {
        let host = host.with_machine_key(&open.machine_key);

        let (certificate, tls) = new_tls_identity()?;
        let expected_owner = PublicKey::try_from(open.expected_owner.as_ref()).ok();
        Ok(Self {
            key_manager: KeyManager::open(host.clone(), settings, expected_owner)?,
            key_service: KeyService::new(host.clone()),

            host,
            tls,
            certificate,
        })
    }

    pub(crate) fn attest(&self, request: Attest) -> Result<Attested> {
        let (nonce, certificate) = (request.nonce.clone(), self.certificate.to_vec().into());
        let claims = Claims {
            nonce,
            certificate,
            has_plain_sessions: HAS_PLAIN_SESSIONS,
            ..Default::default()
        };
        let claims = self.key_manager.describe(claims)?;
        let attested = self.host.attest(request, claims)?;
        Ok(Attested { view_version: Some(self.key_manager.view_version()), ..attested })
    }
}
