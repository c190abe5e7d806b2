//! A core that has been opened: its TLS identity, its keys and its sessions.

use alloc::{collections::BTreeMap, sync::Arc};
use core::sync::atomic::{AtomicU64, Ordering};

use prost::Message;
use rustls::{ServerConfig, pki_types::CertificateDer};
use sealstore_authority::{PublicKey, report_data};
use sealstore_proto::{
    internal::{Attest, Attested, Open, Progress, Rpc, Step},
    v1::Claims,
};
use spin::Mutex;

use crate::{
    ErrorCode, Result,
    custody::Custody,
    host::Host,
    require,
    session::{self, Session},
    settings::Settings,
    store::Opening,
    upkeep::Upkeep,
};

pub(crate) struct Instance {
    pub(crate) host: Host,
    pub(crate) custody: Custody,
    pub(crate) tls: Arc<ServerConfig>,
    pub(crate) upkeep: Upkeep,
    certificate: CertificateDer<'static>,
    sessions: Mutex<BTreeMap<u64, Arc<dyn Session>>>,
    max_sessions: usize,
    next_session: AtomicU64,
}

impl Instance {
    pub(crate) fn open(host: Host, open: &Open) -> Result<Self> {
        let settings = Settings::try_from(open.settings.unwrap_or_default())?;
        let (certificate, tls) = session::new_tls_identity()?;
        let expected_owner = PublicKey::try_from(open.expected_owner.as_ref()).ok();
        Ok(Self {
            max_sessions: settings.max_sessions,
            custody: Custody::open(host.clone(), settings, Opening::from(open), expected_owner)?,
            // From a random start, so that a session of a lost enclave is not taken for a new one.
            next_session: AtomicU64::new(u64::from_le_bytes(host.random()?)),
            sessions: Mutex::default(),
            upkeep: Upkeep::default(),
            host,
            tls,
            certificate,
        })
    }

    pub(crate) fn attest(&self, request: Attest) -> Result<Attested> {
        require(request.nonce.len() == 32, ErrorCode::BadRequest)?;
        let (state, key_header) = self.custody.describe();
        let certificate = self.certificate.to_vec().into();
        let emptied_generations =
            self.custody.store().map_or(0, |store| store.log.emptied_generations(&store.keys()));
        let (nonce, state) = (request.nonce, state.into());
        let claims =
            Claims { nonce, certificate, key_header, state, emptied_generations }.encode_to_vec();
        let report = self.host.platform().report(&request.target, &report_data(&claims));
        Ok(Attested {
            claims: claims.into(),
            report: report.map_err(|_| ErrorCode::Internal)?.into(),
        })
    }

    pub(crate) fn begin(&self, rpc: Rpc) -> Result<u64> {
        let (session, id) =
            (session::begin(self, rpc)?, self.next_session.fetch_add(1, Ordering::Relaxed));
        let mut sessions = self.sessions.lock();
        require(sessions.len() < self.max_sessions, ErrorCode::TooManySessions)?;
        sessions.insert(id, session);
        Ok(id)
    }

    pub(crate) fn step(&self, step: Step) -> Result<Progress> {
        let session =
            self.sessions.lock().get(&step.session).cloned().ok_or(ErrorCode::Restarted)?;
        let progress = session.step(self, step);
        Ok(Progress { gate_version: self.custody.gate_version(), ..progress })
    }

    pub(crate) fn end(&self, id: u64) {
        let session = self.sessions.lock().remove(&id);
        if let Some(session) = session {
            session.end(self);
        }
    }
}
