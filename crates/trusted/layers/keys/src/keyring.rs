//! The secrets of a store: what is sealed to the machine and escrowed to the owner.

use alloc::{vec, vec::Vec};

use bytes::Bytes;
use prost::Message;
use sealstore_authority::SigningKey;
use sealstore_boundary::Host;
use sealstore_format::{ErrorCode, Generation, Result, require};
use sealstore_proto::{internal, v1};
use zeroize::Zeroizing;

/// A store's secrets. Its fields are slices of its encoding, which is wiped with the last clone.
#[derive(Clone)]
pub struct Keyring {
    encoded: Bytes,
    fields: internal::Keyring,
}

impl Keyring {
    pub(crate) fn generate(
        host: &Host,
        key_secrets: Option<v1::KeySecrets>,
        has_public_cuts: bool,
    ) -> Result<Self> {
        // The clients of a client-encrypted store get theirs from the owner, and no server has it.
        let has_seed = !has_public_cuts && key_secrets.is_none();
        let fields = internal::Keyring {
            generations: vec![random_key(host)?],
            outer_ca_key: signing_key()?,
            tls_key: signing_key()?,
            core_key: signing_key()?,
            chunking_seed: if has_seed { random_key(host)? } else { Bytes::new() },
            key_secrets,
        };
        Self::decode(fields.encode_to_vec())
    }

    /// Reads a keyring that was unsealed, or taken from an escrow.
    pub fn decode(encoded: Vec<u8>) -> Result<Self> {
        let encoded = wiped(encoded);
        let fields = internal::Keyring::decode(encoded.clone()).map_err(|_| ErrorCode::WrongKey)?;
        require(fields.generations.iter().all(|key| key.len() == 32), ErrorCode::WrongKey)?;
        Ok(Self { encoded, fields })
    }

    pub(crate) fn with_new_generation(&self, host: &Host) -> Result<Self> {
        let mut fields = self.fields.clone();
        fields.generations.push(random_key(host)?);
        Self::with_new_daemon_keys(fields)
    }

    /// This keyring, with the daemon's keys added if it is from before they existed.
    pub(crate) fn with_daemon_keys(&self) -> Result<Self> {
        match self.fields.core_key.is_empty() {
            true => Self::with_new_daemon_keys(self.fields.clone()),
            false => Ok(self.clone()),
        }
    }

    pub(crate) fn with_key_secrets(&self, secrets: v1::KeySecrets) -> Result<Self> {
        let fields = internal::Keyring { key_secrets: Some(secrets), ..self.fields.clone() };
        Self::decode(fields.encode_to_vec())
    }

    /// Replaces the daemon's keys, so that whoever knew an earlier keyring cannot pose as the daemon.
    fn with_new_daemon_keys(fields: internal::Keyring) -> Result<Self> {
        let (tls_key, core_key) = (signing_key()?, signing_key()?);
        Self::decode(internal::Keyring { tls_key, core_key, ..fields }.encode_to_vec())
    }

    /// The bytes that are sealed and escrowed.
    pub fn encoded(&self) -> &[u8] {
        &self.encoded
    }

    pub(crate) fn newest(&self) -> Generation {
        Generation(self.fields.generations.len() as u32)
    }

    /// The key of the outer TLS's CA. The host is given it, since that TLS only keeps strangers out.
    pub fn outer_ca_key(&self) -> &Bytes {
        &self.fields.outer_ca_key
    }

    /// The daemon's key in the outer TLS, which the host is given too.
    pub fn tls_key(&self) -> &Bytes {
        &self.fields.tls_key
    }

    /// The key with which a ready core signs its claims. An old keyring has none.
    pub fn core_key(&self) -> Option<SigningKey> {
        SigningKey::from_pkcs8(&self.fields.core_key).ok()
    }

    /// The secret that decides where clients cut chunks. It is empty if the core does not hold one.
    pub fn chunking_seed(&self) -> &Bytes {
        &self.fields.chunking_seed
    }

    pub(crate) fn key_secrets(&self) -> Option<&v1::KeySecrets> {
        self.fields.key_secrets.as_ref()
    }

    pub(crate) fn key(&self, generation: Generation) -> Result<&[u8]> {
        let key = self.fields.generations.get((generation.0 as usize).wrapping_sub(1));
        key.map(AsRef::as_ref).ok_or(ErrorCode::Damaged)
    }
}

fn random_key(host: &Host) -> Result<Bytes> {
    let mut key = Zeroizing::new(vec![0; 32]);
    host.fill_random(&mut key)?;
    Ok(Bytes::from_owner(key))
}

fn signing_key() -> Result<Bytes> {
    Ok(wiped(SigningKey::generate().map_err(|_| ErrorCode::Internal)?.pkcs8().to_vec()))
}

fn wiped(secret: Vec<u8>) -> Bytes {
    Bytes::from_owner(Zeroizing::new(secret))
}
