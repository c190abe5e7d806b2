//! The parts of a rustls configuration that clients and hosts use.

use std::sync::Arc;

use rustls::sign::CertifiedKey;
pub use sealstore_authority::tls::{
    SCHEME, certified_key, provider, refuse_tls12, verify_handshake,
};
use sealstore_authority::{Invalid, SigningKey};

use crate::certificate;

/// What a client that holds `key` presents, in either session.
pub fn client_credentials(key: &SigningKey) -> Result<Arc<CertifiedKey>, Invalid> {
    certified_key(certificate::client(key)?, key)
}
