//! The way to the trusted core: a link to the host, attestation over it, and inner sessions.

pub(crate) mod attest;
mod credit;
mod dial;
pub(crate) mod link;
pub(crate) mod memory;
mod race;
pub(crate) mod session;
mod verify;

use std::sync::{Arc, Mutex, Once};

use rustls::{pki_types::CertificateDer, sign::CertifiedKey};
use sealstore_authority::{
    KeyHeader, PublicKey, SigningKey,
    encryption::{needs_credentials, read_key_generation},
    policy::LOCAL_TENANT,
    tls,
};
use sealstore_proto::internal::Rpc;

use self::{attest::Attested, link::Link, memory::Memory, session::Session};
use crate::{
    ClockSkew, ConnectOptions, Error, OwnerKey, Result,
    encryption::{
        credential::{Credential, Subject},
        masked::Position,
        read_keys::TenantKeys,
        secrets::RootSecret,
        statement::{KnownSnapshots, Notary},
    },
    identity::Pin,
};

/// What a key header is judged against.
pub(crate) enum Anchor {
    Pin(Pin),
    Owner(OwnerKey),
}

pub(crate) struct Connection {
    pub(crate) link: Link,
    pub(crate) options: ConnectOptions,
    anchor: Anchor,
    pub(crate) key: PublicKey,
    pub(crate) signing_key: SigningKey,
    pub(crate) credentials: Arc<CertifiedKey>,
    pub(crate) memory: Arc<Memory>,
    /// Speculative channels that no upload uses now.
    pub(crate) idle_channels: Mutex<Vec<Position>>,
    pub(crate) known_snapshots: Arc<KnownSnapshots>,
    clock_warning: Once,
}

impl Connection {
    pub(crate) fn new(
        link: Link,
        key: &SigningKey,
        anchor: Anchor,
        options: ConnectOptions,
    ) -> Result<Self> {
        let credentials = tls::client_credentials(key)?;
        let (folder, afresh) = (options.memory_folder.clone(), options.accept_rollback);
        let memory = Memory::new(folder, link.place(), link.is_embedded(), afresh);
        Ok(Self {
            link,
            options,
            anchor,
            key: key.public(),
            signing_key: key.clone(),
            credentials,
            memory: Arc::new(memory),
            idle_channels: Mutex::default(),
            known_snapshots: Arc::default(),
            clock_warning: Once::new(),
        })
    }

    pub(crate) fn tenant(&self) -> &str {
        match &self.anchor {
            Anchor::Pin(pin) => &pin.tenant,
            Anchor::Owner(_) if self.options.tenant.is_empty() => LOCAL_TENANT,
            Anchor::Owner(_) => &self.options.tenant,
        }
    }

    /// What `session` signs and checks snapshots with, if the store is client-encrypted.
    pub(crate) fn notary(
        &self,
        header: KeyHeader,
        session: &Session,
        rpc: Rpc,
    ) -> Result<Option<Notary>> {
        let Some(encryption) = header.client_encryption() else { return Ok(None) };
        session.id_seed()?;
        let tenant = self.tenant().to_owned();
        let pin = match &self.anchor {
            Anchor::Pin(pin) => pin,
            Anchor::Owner(key) => {
                let root = RootSecret::open(key, &header)?.ok_or(Error::NotClientEncrypted)?;
                let keys = root.tenant_keys(encryption, &tenant);
                return Ok(Some(Notary { header, tenant, keys }));
            }
        };
        let first = pin.read_key.clone().ok_or(Error::NoReadKey)?;
        let (signed, subject) =
            (&session.welcome().credential, Subject::new(pin.store, &tenant, &self.key));
        let credential = signed.as_ref().and_then(|it| Credential::verify(it, &header, &subject));
        // Or the daemon could have it encrypt to a key that a revoked reader or a removed owner has.
        let is_current = credential.as_ref().is_some_and(|it| {
            it.is_by_present_owner && it.body.read_key_generation >= read_key_generation(encryption)
        });
        if rpc == Rpc::Upload && !is_current && needs_credentials(encryption) {
            return Err(Error::KeysOutdated);
        }
        let keys = match credential.filter(|_| is_current || rpc != Rpc::Upload) {
            Some(it) => {
                TenantKeys { credential: signed.clone(), ..it.open(&self.signing_key, first)? }
            }
            None => TenantKeys::first(first),
        };
        Ok(Some(Notary { header, tenant, keys }))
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
        if rpc == Rpc::Upload && self.options.allow_stale && self.memory.is_set_aside() {
            return Err(Error::RolledBack);
        }
        let named = &self.options.tenant;
        let tenant = match &self.anchor {
            // The policy must not have moved it to a tenant whose readers lack its key.
            Anchor::Pin(pin) if pin.read_key.is_some() => Some(&pin.tenant)
                .filter(|&own| named.is_empty() || own == named)
                .ok_or(Error::MissingRight)?,
            _ => named,
        };
        let (certificate, credentials) = (core.certificate().clone(), self.credentials.clone());
        let mut session =
            start_session(&self.link, rpc, certificate, credentials, self.memory.clone()).await?;
        session.greet(tenant.clone()).await?;
        // A backup with a doubtful date is better than none, so this stops nothing.
        if let Some(skew) = session.welcome().now.and_then(ClockSkew::of) {
            self.clock_warning.call_once(|| {
                tracing::warn!("{skew}; the server dates the snapshots, so set the wrong one right")
            });
        }
        Ok(session)
    }

    /// Fails, unless the caller may go on with a store that is behind what this client has seen.
    pub(crate) fn on_rollback(&self) -> Result<()> {
        if self.options.allow_stale {
            if self.memory.set_aside() {
                tracing::warn!("this copy of the store lags, so newer backups may be missing");
            }
            return Ok(());
        }
        // The user of an embedded daemon is its operator too, so there a warning is enough.
        if !self.link.is_embedded() {
            return Err(Error::RolledBack);
        }
        tracing::warn!(
            "THE STORE HAS GONE BACK to an older state than this client has seen, or is a copy that lags, so newer backups are missing; if you only mean to read a copy, pass --allow-stale; if the store has only lost files of its log, `sealstore repair` brings them back; if you have put it back from a copy, run `sealstore accept-rollback`"
        );
        // Reading a copy does not make it the store.
        if self.link.is_own_reader() || self.link.is_rescue() {
            self.memory.set_aside();
        } else {
            self.memory.forget();
        }
        Ok(())
    }

    /// Records that the store at this place is client-encrypted, if the anchor does not pin that.
    pub(crate) fn remember_mode(&self, header: &KeyHeader) -> Result<()> {
        if header.client_encryption().is_none()
            || self.link.is_embedded()
            || matches!(self.anchor, Anchor::Pin(_))
        {
            return Ok(());
        }
        let unrecorded = |(folder, error)| Error::ModeUnrecorded { folder, error: Arc::new(error) };
        self.memory.set_client_encrypted().map_err(unrecorded)
    }
}

/// Starts a session with the core that has this attested certificate.
pub(crate) async fn start_session(
    link: &Link,
    rpc: Rpc,
    core: CertificateDer<'static>,
    credentials: Arc<CertifiedKey>,
    memory: Arc<Memory>,
) -> Result<Session> {
    Session::start(link, rpc, verify::inner_config(core, credentials)?, memory).await
}
