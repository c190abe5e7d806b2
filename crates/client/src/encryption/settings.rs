//! What the owner sets for a client-encrypted store.

use std::{num::NonZeroU32, time::Duration};

use sealstore_authority::exposure::newly_refused;
use sealstore_proto::v1::{self, Exposure};

use crate::{Digest, EnclavePolicy, Error, Result};

/// The settings of a client-encrypted store. Its operator can read them.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Encryption {
    /// Where the keys of chunks are derived; `None` for in the daemon.
    pub key_server: Option<KeyServer>,
    /// The time between renewals, in whole seconds. A key server may go on serving a revoked
    /// identity for that long, and up to a minute more.
    pub renewal_period: Duration,
    /// The keys that each tenant is given a second, and so the guesses at chunks that it can make.
    pub keys_per_second: NonZeroU32,
    /// Gives a chunk another key after so many requests, which hides how often it recurs and
    /// stores it again.
    pub uses_per_key: Option<NonZeroU32>,
    /// Compresses each chunk first. Its length then tells the daemon something of its content.
    pub compresses: bool,
    /// The proof enclaves that may skip chunks which other tenants have stored.
    pub provers: Option<Provers>,
}

/// A key service on a host of its own.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct KeyServer {
    /// `https://HOST:PORT`, as clients reach it.
    pub url: String,
    /// The digest of its TLS key, which it prints when it starts.
    pub host_key: Digest,
    /// The enclaves that may hold its secrets. With none it is unshielded.
    pub enclave_policy: Option<EnclavePolicy>,
}

/// The proof enclaves whose proofs a daemon accepts.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Provers {
    /// The policy that they must meet.
    pub enclave_policy: EnclavePolicy,
    /// Accepts simulated enclaves, for tests. Any tenant can then forge proofs, and so learn which
    /// chunks are stored.
    pub allows_simulator: bool,
}

impl Default for Encryption {
    fn default() -> Self {
        Self {
            key_server: None,
            renewal_period: Duration::from_secs(3600),
            keys_per_second: NonZeroU32::MIN.saturating_add(49_999),
            uses_per_key: None,
            compresses: false,
            provers: None,
        }
    }
}

impl Encryption {
    pub(crate) fn from_wire(wire: &v1::ClientEncryption) -> Result<Self> {
        let provers = |wire: &v1::Provers| {
            let enclave_policy =
                policy(wire.enclave_policy.as_ref())?.ok_or_else(Error::unexpected_reply)?;
            Ok::<_, Error>(Provers { enclave_policy, allows_simulator: wire.allows_simulator })
        };
        Ok(Self {
            key_server: wire.key_server.as_ref().map(KeyServer::from_wire).transpose()?,
            renewal_period: Duration::from_secs(wire.renewal.unwrap_or_default().period_seconds),
            keys_per_second: NonZeroU32::new(wire.keys_per_second)
                .ok_or_else(Error::unexpected_reply)?,
            uses_per_key: NonZeroU32::new(wire.uses_per_key),
            compresses: wire.compresses,
            provers: wire.provers.as_ref().map(provers).transpose()?,
        })
    }

    /// Returns `present` with these settings applied. Its other fields stay as they are.
    pub(crate) fn to_wire(&self, present: &v1::ClientEncryption) -> v1::ClientEncryption {
        let period_seconds = self.renewal_period.as_secs();
        let key_server = self.key_server.as_ref().map(KeyServer::to_wire);
        let exposes = present.key_server.iter().any(|old| is_exposed(old, key_server.as_ref()));
        v1::ClientEncryption {
            key_server,
            key_server_exposures: present.key_server_exposures.saturating_add(exposes.into()),
            renewal: Some(v1::Renewal { period_seconds, ..Default::default() }),
            keys_per_second: self.keys_per_second.get(),
            uses_per_key: self.uses_per_key.map_or(0, NonZeroU32::get),
            compresses: self.compresses,
            provers: self.provers.as_ref().map(|provers| v1::Provers {
                enclave_policy: Some((&provers.enclave_policy).into()),
                allows_simulator: provers.allows_simulator,
            }),
            ..present.clone()
        }
    }
}

impl KeyServer {
    /// An unshielded key server. Set `enclave_policy` to make it shielded.
    pub fn new(url: impl Into<String>, host_key: Digest) -> Self {
        Self { url: url.into(), host_key, enclave_policy: None }
    }

    pub(crate) fn from_wire(wire: &v1::KeyServer) -> Result<Self> {
        let host_key = wire.host_key.as_ref().try_into().map_err(Error::protocol)?;
        Ok(Self {
            url: wire.url.clone(),
            host_key,
            enclave_policy: policy(wire.enclave_policy.as_ref())?,
        })
    }

    pub(crate) fn to_wire(&self) -> v1::KeyServer {
        v1::KeyServer {
            url: self.url.clone(),
            host_key: self.host_key.as_bytes().to_vec().into(),
            enclave_policy: self.enclave_policy.as_ref().map(Into::into),
        }
    }
}

impl Provers {
    /// The proof enclaves that `enclave_policy` accepts, on real hardware only.
    pub fn new(enclave_policy: EnclavePolicy) -> Self {
        Self { enclave_policy, allows_simulator: false }
    }
}

/// Whether the secrets of `old` must never be used again once `new` takes its place.
fn is_exposed(old: &v1::KeyServer, new: Option<&v1::KeyServer>) -> bool {
    let Some(accepted) = &old.enclave_policy else { return false };
    // A shielded server that is replaced counts as exposed. It could come back later under a
    // stricter policy, and by then the old policy would be gone and could not be compared.
    let same = new.filter(|new| new.host_key == old.host_key);
    let Some(next) = same.and_then(|new| new.enclave_policy.as_ref()) else { return true };
    // An upgrade or a move to another machine keeps the secrets, because new ones would cause every
    // chunk to be stored again.
    newly_refused(accepted, next)
        .any(|it| matches!(it, Exposure::RaisedSecurityVersion | Exposure::StricterTcb))
}

fn policy(wire: Option<&v1::EnclavePolicy>) -> Result<Option<EnclavePolicy>> {
    wire.map(EnclavePolicy::try_from).transpose().map_err(Error::protocol)
}
