//! A core that has been opened: its TLS identity, its keys and its sessions.

use alloc::sync::Arc;

use rustls::{ServerConfig, pki_types::CertificateDer};
use sealstore_authority::PublicKey;
use sealstore_proto::{
    internal::{Attest, Attested, Open, Progress, Rpc, Step},
    v1::Claims,
};

use crate::{
    Result,
    custody::Custody,
    host::Host,
    key_service::KeyService,
    session::{self, Session, Sessions},
    settings::Settings,
    store::Opening,
    upkeep::Upkeep,
};

pub(crate) struct Instance {
    pub(crate) host: Host,
    pub(crate) custody: Custody,
    pub(crate) tls: Arc<ServerConfig>,
    pub(crate) upkeep: Upkeep,
    pub(crate) key_service: KeyService,
    certificate: CertificateDer<'static>,
    sessions: Sessions<dyn Session>,
}

impl Instance {
    pub(crate) fn open(host: Host, open: &Open) -> Result<Self> {
        let host = host.with_machine_key(&open.machine_key);
        let settings = Settings::try_from(open.settings.unwrap_or_default())?;
        let (certificate, tls) = session::new_tls_identity()?;
        let expected_owner = PublicKey::try_from(open.expected_owner.as_ref()).ok();
        Ok(Self {
            sessions: Sessions::new(&host, settings.max_sessions)?,
            custody: Custody::open(host.clone(), settings, Opening::from(open), expected_owner)?,
            key_service: KeyService::new(host.clone()),
            upkeep: Upkeep::default(),
            host,
            tls,
            certificate,
        })
    }

    pub(crate) fn attest(&self, request: Attest) -> Result<Attested> {
        let (nonce, certificate) = (request.nonce.clone(), self.certificate.to_vec().into());
        let claims = self.custody.describe(Claims { nonce, certificate, ..Default::default() })?;
        let attested = self.host.attest(request, claims)?;
        Ok(Attested { gate_version: Some(self.custody.gate_version()), ..attested })
    }

    pub(crate) fn begin(&self, rpc: Rpc) -> Result<u64> {
        self.sessions.add(session::begin(self, rpc)?)
    }

    pub(crate) fn step(&self, step: Step) -> Result<Progress> {
        let progress = self.sessions.get(step.session)?.step(self, step);
        Ok(Progress { gate_version: self.custody.gate_version(), ..progress })
    }

    pub(crate) fn end(&self, id: u64) {
        if let Some(session) = self.sessions.remove(id) {
            session.end(self);
        }
    }
}
