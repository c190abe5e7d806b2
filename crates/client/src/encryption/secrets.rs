//! The owner's root secret, and what is derived from it.

use sealstore_authority::{
    KeyHeader, OwnerChain, Secret, encryption::read_key_generation, escrow, renewal::RenewalSecret,
};
use sealstore_proto::v1;
use zeroize::Zeroizing;

use crate::{
    Error, OwnerKey, Result,
    keys::read_keys::{CHAIN_LENGTH, ReadKey, ReadKeyChain, TenantKeys},
    random::random_bytes,
};

/// The secret from which read keys and the key service's secrets are derived. Only owners have it.
/// The key header holds a copy that is encrypted to each owner key.
pub(crate) struct RootSecret {
    first: Secret,
    /// A secret is added each time that an owner key is removed or a rollback is accepted, so no
    /// removed key knows the last one.
    later: Vec<Secret>,
}

impl RootSecret {
    pub(crate) fn generate() -> Result<Self> {
        Ok(Self { first: random_bytes()?.into(), later: Vec::new() })
    }

    /// Adds a secret, and has `encryption` name the first generation of read keys under it.
    pub(crate) fn renew(&mut self, encryption: &mut v1::ClientEncryption) -> Result<()> {
        self.later.push(random_bytes()?.into());
        encryption.read_key_generations.resize(self.later.len(), 0);
        encryption.read_key_generations.push(1);
        Ok(())
    }

    /// Decrypts it from `header`. Returns `None` if the store is not client-encrypted.
    pub(crate) fn open(key: &OwnerKey, header: &KeyHeader) -> Result<Option<Self>> {
        let Some(encryption) = header.client_encryption() else { return Ok(None) };
        let own = encryption.escrows.get(key.index_among(header.owners())?);
        let opened = own.and_then(|own| key.escrow_key().open(own, &info(header.owners())));
        let root = opened.and_then(|bytes| {
            let mut all = bytes.as_chunks().0.iter().map(|&secret| Secret::from(secret));
            Some(Self { first: all.next()?, later: all.collect() })
        });
        root.map(Some).ok_or_else(|| Error::protocol("the escrow does not hold the root secret"))
    }

    pub(crate) fn escrows(&self, owners: &OwnerChain) -> Result<Vec<v1::Escrow>> {
        let joined =
            Zeroizing::new(self.all().flat_map(Secret::as_bytes).copied().collect::<Vec<_>>());
        let encrypt_to = |to| Ok(escrow::encrypt(to, &info(owners), &joined)?);
        owners.keys().iter().map(|key| encrypt_to(&key.escrow)).collect()
    }

    /// The tenant's read key of generation 0.
    pub(crate) fn read_key(&self, tenant: &str) -> ReadKey {
        ReadKey::from_seed(self.first.derive(&[b"sealstore read key v1", tenant.as_bytes()]))
    }

    pub(crate) fn tenant_keys(
        &self,
        encryption: &v1::ClientEncryption,
        tenant: &str,
    ) -> TenantKeys {
        let mut keys = TenantKeys::first(self.read_key(tenant));
        for (secret, &count) in self.all().zip(&encryption.read_key_generations) {
            keys.chains.extend((0..count).step_by(CHAIN_LENGTH as usize).map(|before| {
                let purpose = b"sealstore read key chain v1";
                let last = secret.derive(&[purpose, &before.to_be_bytes(), tenant.as_bytes()]);
                ReadKeyChain::ending_in(last, CHAIN_LENGTH.min(count - before))
            }));
        }
        if let Some(seed) = keys.chains.last().and_then(|chain| chain.seeds().next()) {
            keys.newest = ReadKey::from_seed(seed).public;
        }
        keys.generation = read_key_generation(encryption);
        let seed = || self.first.derive(&[b"sealstore chunking seed v1"]);
        keys.chunking_seed = encryption.has_chunking_seed.then(seed);
        keys
    }

    fn all(&self) -> impl Iterator<Item = &Secret> {
        [&self.first].into_iter().chain(&self.later)
    }

    /// The secrets for the key server that `settings` name, or else for the daemon.
    ///
    /// They depend on the server's host key and on whether it is shielded. So secrets that leak
    /// from one server are useless against another, and against the same one once it is shielded.
    pub(crate) fn key_secrets(&self, settings: Option<&v1::ClientEncryption>) -> v1::KeySecrets {
        let server = settings.and_then(|it| it.key_server.as_ref());
        let is_shielded = server.is_some_and(|server| server.enclave_policy.is_some());
        let host = server.map_or(&[][..], |server| &server.host_key);
        // This uses the first root secret, which never changes. A different sub-secret would give
        // every chunk a new key, so that it would be stored again.
        let sub_secret =
            self.first.derive(&[b"sealstore sub-secret v1", &[is_shielded.into()], host]);
        let sub_secret = match server.and(settings).map_or(0, |it| it.key_server_exposures) {
            0 => sub_secret,
            count => self.first.derive(&[
                b"sealstore later sub-secret v1",
                &count.to_be_bytes(),
                sub_secret.as_bytes(),
            ]),
        };
        let newest = self.later.last().unwrap_or(&self.first);
        let renewal_secret =
            RenewalSecret(newest.derive(&[b"sealstore renewal secret v1"])).shared_with(server).0;
        v1::KeySecrets {
            sub_secret: (&sub_secret).into(),
            renewal_secret: (&renewal_secret).into(),
        }
    }
}

fn info(owners: &OwnerChain) -> Vec<u8> {
    [&b"sealstore root secret v1"[..], owners.digest().as_bytes()].concat()
}
