//! The owner's root secret, and what is derived from it.

use sealstore_authority::{Digest, KeyHeader, OwnerChain, Secret, escrow, renewal::RenewalSecret};
use sealstore_proto::v1;

use crate::{Error, OwnerKey, Result, escrow_key::EscrowKey, owner::random_bytes};

/// Only owners have it. The key header holds it for each of them.
pub(crate) struct RootSecret(Secret);

/// What a tenant's key recipes are encrypted to. An owner can derive it, so they are encrypted to
/// the owner too.
#[derive(Clone)]
pub(crate) struct ReadKey {
    /// X25519.
    pub(crate) public: Digest,
    /// Absent in an identity that may not read.
    pub(crate) seed: Option<Secret>,
}

impl RootSecret {
    pub(crate) fn generate() -> Result<Self> {
        Ok(Self(random_bytes()?.into()))
    }

    /// Nothing if the store is not client-encrypted.
    pub(crate) fn open(key: &OwnerKey, header: &KeyHeader) -> Result<Option<Self>> {
        let Some(encryption) = header.client_encryption() else { return Ok(None) };
        let own = encryption.escrows.get(key.place_among(header.owners())?);
        let opened = own.and_then(|own| key.escrow_key().open(own, &info(header.owners())));
        let root = opened.and_then(|bytes| bytes.as_slice().try_into().ok()).map(Self);
        root.map(Some).ok_or_else(|| Error::protocol("the escrow does not hold the root secret"))
    }

    pub(crate) fn escrows(&self, owners: &OwnerChain) -> Result<Vec<v1::Escrow>> {
        let seal = |to| Ok(escrow::seal(to, &info(owners), self.0.as_bytes())?);
        owners.keys().iter().map(|key| seal(&key.escrow)).collect()
    }

    pub(crate) fn read_key(&self, tenant: &str) -> ReadKey {
        ReadKey::from_seed(self.0.derive(&[b"sealstore read key v1", tenant.as_bytes()]))
    }

    /// For a key server, or else for the daemon. A key server's are of no use against another service,
    /// nor against itself once it is shielded.
    pub(crate) fn key_secrets(&self, server: Option<&v1::KeyServer>) -> v1::KeySecrets {
        let is_shielded = server.is_some_and(|server| server.enclave_policy.is_some());
        let host = server.map_or(&[][..], |server| &server.host_key);
        let sub_secret = self.0.derive(&[b"sealstore sub-secret v1", &[is_shielded.into()], host]);
        let renewal_secret =
            RenewalSecret(self.0.derive(&[b"sealstore renewal secret v1"])).shared_with(server).0;
        v1::KeySecrets {
            sub_secret: (&sub_secret).into(),
            renewal_secret: (&renewal_secret).into(),
        }
    }
}

impl ReadKey {
    pub(crate) fn from_seed(seed: Secret) -> Self {
        Self { public: EscrowKey::from_seed(seed.as_bytes()).public.into(), seed: Some(seed) }
    }

    pub(crate) fn public_half(self) -> Self {
        Self { seed: None, ..self }
    }
}

fn info(owners: &OwnerChain) -> Vec<u8> {
    [&b"sealstore root secret v1"[..], owners.digest().as_bytes()].concat()
}
