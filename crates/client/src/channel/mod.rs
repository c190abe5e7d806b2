//! The way to the trusted core: a link to the host, attestation over it, and inner sessions.

pub(crate) mod attest;
mod credit;
mod dial;
pub(crate) mod link;
mod memory;
pub(crate) mod session;
mod verify;

use std::sync::Arc;

use rustls::sign::CertifiedKey;
use sealstore_authority::{PublicKey, SigningKey, certificate, policy::LOCAL_TENANT, tls};
use sealstore_proto::internal::Rpc;

use self::{attest::Attested, link::Link, memory::Memory, session::Session};
use crate::{ConnectOptions, Error, Result, identity::Pin};

/// What a key header is judged against.
pub(crate) enum Anchor {
    Pin(Pin),
    Owner(PublicKey),
}

pub(crate) struct Connection {
    pub(crate) link: Link,
    pub(crate) options: ConnectOptions,
    anchor: Anchor,
    credentials: Arc<CertifiedKey>,
    memory: Arc<Memory>,
}

impl Connection {
    pub(crate) fn new(
        link: Link,
        key: &SigningKey,
        anchor: Anchor,
        options: ConnectOptions,
    ) -> Result<Self> {
        let credentials = tls::certified_key(certificate::client(key)?, key)?;
        let memory =
            Memory::new(options.memory_folder.clone(), link.place(), options.accept_rollback);
        Ok(Self { link, options, anchor, credentials, memory: Arc::new(memory) })
    }

    pub(crate) fn tenant(&self) -> &str {
        match &self.anchor {
            Anchor::Pin(pin) => &pin.tenant,
            Anchor::Owner(_) if self.options.tenant.is_empty() => LOCAL_TENANT,
            Anchor::Owner(_) => &self.options.tenant,
        }
    }

    /// Attests a ready store and starts a session with it.
    pub(crate) async fn session(&self, rpc: Rpc) -> Result<Session> {
        self.session_with(&self.attest_ready().await?.0, rpc).await
    }

    pub(crate) async fn session_with(&self, core: &Attested, rpc: Rpc) -> Result<Session> {
        match self.greet(core, rpc).await {
            Err(Error::RolledBack) => {
                self.on_rollback()?;
                self.greet(core, rpc).await
            }
            greeted => greeted,
        }
    }

    async fn greet(&self, core: &Attested, rpc: Rpc) -> Result<Session> {
        let config = verify::inner_config(core.certificate().clone(), self.credentials.clone())?;
        let mut session = Session::start(&self.link, rpc, config, self.memory.clone()).await?;
        session.greet(self.options.tenant.clone()).await?;
        Ok(session)
    }

    /// The user of an embedded daemon is its operator too, so there a warning is enough.
    pub(crate) fn on_rollback(&self) -> Result<()> {
        if !self.link.is_embedded() {
            return Err(Error::RolledBack);
        }
        tracing::warn!(
            "THE STORE HAS GONE BACK to an older state than was last seen here, so newer backups are gone"
        );
        self.memory.forget();
        Ok(())
    }
}
