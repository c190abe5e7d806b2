//! Connects to a key server, and attests it.

use std::{sync::Arc, time::SystemTime};

use rustls::sign::CertifiedKey;
use sealstore_authority::{KeyHeader, StoreId, report_data};
use sealstore_proto::{internal::Rpc, v1};

use crate::{
    ConnectOptions, Error, KeyServer, Proof, Result,
    seen::SeenState,
    transport::{
        link::{FreshClaims, Link},
        session::{Protection, Session},
    },
};

/// A key server whose evidence meets the owner's policy.
pub(crate) struct AttestedKeyServer {
    pub(super) link: Link,
    pub(crate) proof: Proof,
    claims: v1::Claims,
    credentials: Arc<CertifiedKey>,
}

impl AttestedKeyServer {
    pub(crate) async fn attest(
        credentials: Arc<CertifiedKey>,
        options: &ConnectOptions,
        server: &v1::KeyServer,
    ) -> Result<Self> {
        let KeyServer { url, host_key, enclave_policy } = KeyServer::from_wire(server)?;
        require_allowed(options, enclave_policy.is_some())?;
        let link = Link::key_server(&url, host_key, credentials.clone())?;
        let FreshClaims { claims, reply, .. } =
            link.fresh_claims().await.map_err(Error::at_key_server)?;
        let (evidence, data) = (reply.evidence.unwrap_or_default(), report_data(&reply.claims));
        let proof =
            options.verifier.verify(&evidence, &data, enclave_policy.as_ref(), SystemTime::now());
        let proof = proof.map_err(|error| Error::KeyServerAttestation(Arc::new(error)))?;
        Ok(Self { link, proof, claims, credentials })
    }

    /// The store whose secrets it has, if any.
    pub(crate) fn store(&self) -> Option<StoreId> {
        KeyHeader::verify(self.claims.key_header.clone()).ok().map(|header| header.store())
    }

    /// Checks that the owner of `store` has provisioned it, with the secrets for the present
    /// settings.
    pub(super) fn check_serves(&self, store: &KeyHeader) -> Result<()> {
        let secrets_for = |header: &KeyHeader| {
            let encryption = header.client_encryption()?;
            let server = encryption.key_server.as_ref()?;
            // Each new part of the root secret changes the secret from which passes are made, so
            // both headers must have the same number of parts.
            let root_parts = encryption.read_key_generations.len().max(1);
            Some((
                header.store(),
                root_parts,
                server.host_key.clone(),
                server.enclave_policy.is_some(),
                encryption.key_server_exposures,
            ))
        };
        let own = KeyHeader::verify(self.claims.key_header.clone()).ok();
        let own = own.filter(|own| store.owners().continues(&own.owners().digest()));
        own.filter(|own| secrets_for(own) == secrets_for(store))
            .map(drop)
            .ok_or(Error::KeyServerUnready)
    }

    pub(crate) async fn session(&self) -> Result<Session> {
        let (core, credentials) =
            (self.claims.certificate.to_vec().into(), self.credentials.clone());
        let seen_state = Arc::new(SeenState::default());
        let mut session =
            Session::start(&self.link, Rpc::Keys, Protection::Tls(core, credentials), seen_state)
                .await?;
        session.greet(String::new()).await?;
        Ok(session)
    }
}

pub(crate) fn require_allowed(options: &ConnectOptions, is_shielded: bool) -> Result<()> {
    (is_shielded || options.allow_unshielded).then_some(()).ok_or(Error::KeyServerUnshielded)
}
