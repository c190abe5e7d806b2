//! The certificates of clients and hosts. An enclave makes none of these.

use rustls::pki_types::CertificateDer;
pub use sealstore_authority::certificate::{CORE_NAME, public_key};
use sealstore_authority::{
    PublicKey, SigningKey,
    certificate::{Certificate, OUTER_CA_NAME, alternative_names, issue, self_signed},
};

const WAITING_NAME: &str = "sealstore daemon that waits for its owner";

/// The self-signed certificate of an identity or an owner. Only its key means anything.
pub fn client(key: &SigningKey) -> Certificate {
    self_signed("sealstore client", key, Vec::new())
}

/// A daemon's certificate for `hosts`, under the outer CA's.
pub fn daemon(key: &PublicKey, hosts: &[String], outer_ca: &SigningKey) -> Certificate {
    issue(("sealstore daemon", key), (OUTER_CA_NAME, outer_ca), vec![alternative_names(hosts)?])
}

/// The certificate of a daemon whose store is blank or locked, so that it has no key for the outer CA.
pub fn waiting(key: &SigningKey) -> Certificate {
    self_signed(WAITING_NAME, key, Vec::new())
}

/// The certificate of a key server's host. Clients pin its key.
pub fn key_server(key: &SigningKey) -> Certificate {
    self_signed("sealstore key server", key, Vec::new())
}

/// Whether `certificate` says that it comes from [`waiting`]. Good only for wording an error.
pub fn claims_to_wait(certificate: &CertificateDer<'_>) -> bool {
    webpki::EndEntityCert::try_from(certificate)
        .is_ok_and(|parsed| parsed.subject().ends_with(WAITING_NAME.as_bytes()))
}

#[cfg(test)]
mod tests {
    use core::time::Duration;

    use rustls::{RootCertStore, client, pki_types::UnixTime, server::ParsedCertificate};

    use super::*;
    use crate::tls;

    #[test]
    fn a_daemon_is_trusted_at_any_date() {
        let [ca_key, key] = [(); 2].map(|()| SigningKey::generate().unwrap());
        let mut roots = RootCertStore::empty();
        roots.add(sealstore_authority::certificate::outer_ca(&ca_key).unwrap()).unwrap();
        let issued = daemon(&key.public(), &["backup.example".into()], &ca_key).unwrap();
        let parsed = ParsedCertificate::try_from(&issued).unwrap();
        let algorithms = tls::provider().signature_verification_algorithms.all;
        for years in [0, 81, 8000] {
            let now = UnixTime::since_unix_epoch(Duration::from_secs(years * 365 * 86_400));
            client::verify_server_cert_signed_by_trust_anchor(
                &parsed,
                &roots,
                &[],
                now,
                algorithms,
            )
            .unwrap();
        }
    }
}
