//! The key header: the public, owner-signed root of a store.

use bytes::Bytes;
use prost::Message;
use ring::digest;
use sealstore_proto::v1;

use crate::{Context, Digest, Invalid, OwnerChain, StoreId, certificate, encryption, require};

const MAX_HOSTS: usize = 64;

/// A key header that its own owners signed. Whether they are the right owners is for the caller
/// to judge, against a pin or its own key.
#[derive(Clone, Debug)]
pub struct KeyHeader {
    encoded: Bytes,
    digest: Digest,
    body: v1::KeyHeader,
    owners: OwnerChain,
}

impl KeyHeader {
    /// Decodes a `Signed` and checks the owner chain and the signature.
    pub fn verify(encoded: Bytes) -> Result<Self, Invalid> {
        let malformed = |_| Invalid("the key header is malformed");
        let signed = v1::Signed::decode(encoded.clone()).map_err(malformed)?;
        let body = v1::KeyHeader::decode(signed.body.clone()).map_err(malformed)?;
        let owners = OwnerChain::verify(&body.owners)?;
        owners.check_signed(Context::KeyHeader, &signed)?;
        require(!body.generations.is_empty(), "the key header has no key generation")?;
        require(body.escrows.len() == owners.keys().len(), "an owner key has no escrow")?;
        Self::check_hosts(&body.hosts)?;
        body.client_encryption.iter().try_for_each(|it| encryption::check(it, &owners))?;
        Ok(Self { encoded, digest: Digest::of(&[&signed.body]), body, owners })
    }

    /// Checks that a certificate can cover these names and addresses.
    pub fn check_hosts(hosts: &[alloc::string::String]) -> Result<(), Invalid> {
        require(hosts.len() <= MAX_HOSTS, "a store has at most 64 host names")?;
        hosts.iter().try_for_each(|host| certificate::alternative_name(host).map(drop))
    }

    /// The header as it is stored and sent.
    pub fn encoded(&self) -> &Bytes {
        &self.encoded
    }

    /// The digest of what the owner signed, which tells two headers with one serial apart.
    pub fn digest(&self) -> Digest {
        self.digest
    }

    /// What the owner signed.
    pub fn body(&self) -> &v1::KeyHeader {
        &self.body
    }

    /// The store's owners.
    pub fn owners(&self) -> &OwnerChain {
        &self.owners
    }

    /// The store's id.
    pub fn store(&self) -> StoreId {
        self.owners.store()
    }

    /// Whether only an attested enclave may serve the store.
    pub fn is_shielded(&self) -> bool {
        self.body.enclave_policy.is_some()
    }

    /// What a ready core signs with the header's core key. It ties the certificate that the core
    /// presents in sessions to the store's keys, which evidence alone does not.
    pub fn core_statement(&self, claims: &v1::Claims) -> alloc::vec::Vec<u8> {
        [&claims.nonce[..], self.digest.as_bytes(), &claims.certificate].concat()
    }

    /// How clients encrypt, if they do.
    pub fn client_encryption(&self) -> Option<&v1::ClientEncryption> {
        self.body.client_encryption.as_ref()
    }
}

/// What a key header says of the encoded keyring that belongs to it.
pub fn keyring_digest(keyring: &[u8]) -> Digest {
    Digest::of(&[b"sealstore keyring v1", keyring])
}

/// The report data with which evidence binds the core's encoded claims.
pub fn report_data(claims: &[u8]) -> [u8; 64] {
    let mut context = digest::Context::new(&digest::SHA512);
    context.update(b"sealstore claims v1");
    context.update(claims);
    let mut data = [0; 64];
    data.copy_from_slice(context.finish().as_ref());
    data
}
