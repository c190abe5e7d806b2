//! The configurations of the outer and the inner TLS, and how each verifies its server.

use std::sync::Arc;

use rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, OtherError, RootCertStore,
    SignatureScheme,
    client::{
        Resumption,
        danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
        verify_server_cert_signed_by_trust_anchor, verify_server_name,
    },
    pki_types::{CertificateDer, ServerName, UnixTime},
    server::ParsedCertificate,
    sign::{CertifiedKey, SingleCertAndKey},
};
use sealstore_authority::{Digest, tls};
use sealstore_common::certificate;

use crate::{Error, Result};

/// What a server's certificate must be for the handshake to succeed.
#[derive(Debug)]
enum ExpectedServer {
    /// The inner session's peer is the certificate that the evidence named.
    Exactly(CertificateDer<'static>),
    /// The host's certificate must chain to the store's CA for the outer TLS.
    IssuedBy(RootCertStore),
    /// A key server's host has the key that the owner has pinned.
    WithKey(Digest),
    /// Any certificate will do. This is for an owner's first contact, which has nothing pinned yet
    /// and verifies the daemon by attestation.
    Unknown,
}

pub(super) fn inner_config(
    core: CertificateDer<'static>,
    credentials: Arc<CertifiedKey>,
) -> Result<ClientConfig> {
    config(ExpectedServer::Exactly(core), credentials)
}

pub(super) fn outer_config(
    outer_ca: Option<&CertificateDer<'_>>,
    credentials: Arc<CertifiedKey>,
) -> Result<ClientConfig> {
    let mut roots = RootCertStore::empty();
    if let Some(outer_ca) = outer_ca {
        let malformed = |_| {
            Error::invalid("the identity's second certificate is malformed; copy the file again")
        };
        roots.add(outer_ca.clone()).map_err(malformed)?;
    }
    let server =
        if roots.is_empty() { ExpectedServer::Unknown } else { ExpectedServer::IssuedBy(roots) };
    grpc_config(server, credentials)
}

pub(super) fn key_server_config(
    host_key: Digest,
    credentials: Arc<CertifiedKey>,
) -> Result<ClientConfig> {
    grpc_config(ExpectedServer::WithKey(host_key), credentials)
}

fn grpc_config(server: ExpectedServer, credentials: Arc<CertifiedKey>) -> Result<ClientConfig> {
    let mut config = config(server, credentials)?;
    config.alpn_protocols = vec![b"h2".to_vec()];
    Ok(config)
}

fn config(server: ExpectedServer, credentials: Arc<CertifiedKey>) -> Result<ClientConfig> {
    let mut config = ClientConfig::builder_with_provider(tls::provider())
        .with_protocol_versions(&[&rustls::version::TLS13])
        .map_err(Error::protocol)?
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(server))
        .with_client_cert_resolver(Arc::new(SingleCertAndKey::from(credentials)));
    config.resumption = Resumption::disabled();
    Ok(config)
}

/// The error that a TLS failure stands for, if it says more than "the connection broke".
pub(super) fn explain(error: &rustls::Error) -> Option<Error> {
    match error {
        rustls::Error::InvalidCertificate(CertificateError::Other(OtherError(ours))) => {
            ours.downcast_ref().cloned()
        }
        rustls::Error::AlertReceived(rustls::AlertDescription::AccessDenied) => {
            Some(Error::UnknownIdentity)
        }
        _ => None,
    }
}

impl ExpectedServer {
    fn check(
        &self,
        presented: &CertificateDer<'_>,
        name: &ServerName<'_>,
        now: UnixTime,
    ) -> Result<()> {
        match self {
            Self::Unknown => Ok(()),
            Self::WithKey(pinned) => match certificate::public_key(presented) {
                Ok(key) if Digest::of(&[key.as_bytes()]) == *pinned => Ok(()),
                _ => Err(Error::invalid(
                    "the key server has another host key than the owner gave; check its address, and the key that it prints when it starts",
                )),
            },
            Self::Exactly(attested) if attested == presented => Ok(()),
            // An honest daemon gets here only by restarting between the two calls.
            Self::Exactly(_) => {
                Err(Error::Unreachable("the core is not the one that was attested".into()))
            }
            Self::IssuedBy(_) if certificate::claims_to_wait(presented) => Err(Error::Locked),
            Self::IssuedBy(roots) => {
                let parsed =
                    ParsedCertificate::try_from(presented).map_err(|_| Error::WrongStore)?;
                let algorithms = tls::provider().signature_verification_algorithms.all;
                verify_server_cert_signed_by_trust_anchor(&parsed, roots, &[], now, algorithms)
                    .map_err(|_| Error::WrongStore)?;
                verify_server_name(&parsed, name)
                    .map_err(|_| Error::WrongHost(name.to_str().into()))
            }
        }
    }
}

impl ServerCertVerifier for ExpectedServer {
    fn verify_server_cert(
        &self,
        presented: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        _: &[u8],
        now: UnixTime,
    ) -> std::result::Result<ServerCertVerified, rustls::Error> {
        match self.check(presented, name, now) {
            Ok(()) => Ok(ServerCertVerified::assertion()),
            Err(error) => Err(CertificateError::Other(OtherError(Arc::new(error))).into()),
        }
    }

    fn verify_tls12_signature(
        &self,
        _: &[u8],
        _: &CertificateDer<'_>,
        _: &DigitallySignedStruct,
    ) -> std::result::Result<HandshakeSignatureValid, rustls::Error> {
        tls::refuse_tls12()
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        presented: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> std::result::Result<HandshakeSignatureValid, rustls::Error> {
        tls::verify_handshake(message, presented, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        vec![tls::SCHEME]
    }
}
