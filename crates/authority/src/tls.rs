//! The parts of a rustls configuration that all of sealstore's TLS endpoints share.

use alloc::{sync::Arc, vec, vec::Vec};
use core::fmt;

use rustls::{
    CertificateError, CipherSuite, DigitallySignedStruct, DistinguishedName, Error, NamedGroup,
    PeerIncompatible, SignatureScheme,
    client::danger::HandshakeSignatureValid,
    crypto::CryptoProvider,
    pki_types::{CertificateDer, PrivatePkcs8KeyDer, UnixTime},
    server::danger::{ClientCertVerified, ClientCertVerifier},
    sign::CertifiedKey,
};

use crate::{Invalid, PublicKey, SigningKey, certificate};

/// The one signature scheme that sealstore's keys use.
pub const SCHEME: SignatureScheme = SignatureScheme::ECDSA_NISTP256_SHA256;

/// rustls's cryptography on ring, which also runs in an enclave.
pub fn provider() -> Arc<CryptoProvider> {
    #[allow(deprecated)]
    let mut provider = rustls::crypto::ring::default_provider();
    // Servers would insist on P-384, which is far slower. The keys that sign are P-256 anyway.
    provider.kx_groups.retain(|group| group.name() != NamedGroup::secp384r1);
    // The quickest, and as strong as those curves. Each byte passes through two sessions.
    provider.cipher_suites.sort_by_key(|it| it.suite() != CipherSuite::TLS13_AES_128_GCM_SHA256);
    Arc::new(provider)
}

/// A key with its certificate, as rustls presents them.
pub fn certified_key(
    certificate: CertificateDer<'static>,
    key: &SigningKey,
) -> Result<Arc<CertifiedKey>, Invalid> {
    let pkcs8 = PrivatePkcs8KeyDer::from(key.pkcs8().to_vec());
    let key = provider().key_provider.load_private_key(pkcs8.into());
    let key = key.map_err(|_| Invalid("TLS cannot use the private key"))?;
    Ok(Arc::new(CertifiedKey::new(vec![certificate], key)))
}

/// Checks that the peer of a TLS 1.3 handshake holds the key of `certificate`.
pub fn verify_handshake(
    message: &[u8],
    certificate: &CertificateDer<'_>,
    signature: &DigitallySignedStruct,
) -> Result<HandshakeSignatureValid, Error> {
    let algorithms = provider().signature_verification_algorithms;
    rustls::crypto::verify_tls13_signature(message, certificate, signature, &algorithms)
}

/// The answer to a TLS 1.2 handshake.
pub fn refuse_tls12<T>() -> Result<T, Error> {
    Err(PeerIncompatible::Tls12NotOfferedOrEnabled.into())
}

/// Admits a client that holds a key for which the function returns true. The rest of the
/// client's certificate is ignored.
pub struct AdmitKeys<F>(pub F);

impl<F> fmt::Debug for AdmitKeys<F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("AdmitKeys")
    }
}

impl<F: Fn(&PublicKey) -> bool + Send + Sync> ClientCertVerifier for AdmitKeys<F> {
    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        presented: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        match certificate::public_key(presented) {
            Ok(key) if self.0(&key) => Ok(ClientCertVerified::assertion()),
            _ => Err(CertificateError::ApplicationVerificationFailure.into()),
        }
    }

    fn verify_tls12_signature(
        &self,
        _: &[u8],
        _: &CertificateDer<'_>,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        refuse_tls12()
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        presented: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_handshake(message, presented, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        vec![SCHEME]
    }
}
