//! The secrets of a store: what is sealed to the machine and escrowed to the owner.

use alloc::{vec, vec::Vec};

use bytes::Bytes;
use prost::Message;
use sealstore_authority::SigningKey;
use sealstore_proto::{internal, v1};
use zeroize::Zeroizing;

use super::Generation;
use crate::{ErrorCode, Result, host::Host, require};

/// The fields are slices of the encoding, which is wiped when the last clone is dropped.
#[derive(Clone)]
pub(crate) struct Keyring {
    encoded: Bytes,
    fields: internal::Keyring,
}

impl Keyring {
    pub(crate) fn generate(host: &Host, key_secrets: Option<v1::KeySecrets>) -> Result<Self> {
        let gate = SigningKey::generate().map_err(|_| ErrorCode::Internal)?;
        let fields = internal::Keyring {
            generations: vec![random_key(host)?],
            gate_key: wiped(gate.pkcs8().to_vec()),
            key_secrets,
        };
        Self::decode(fields.encode_to_vec())
    }

    pub(crate) fn decode(encoded: Vec<u8>) -> Result<Self> {
        let encoded = wiped(encoded);
        let fields = internal::Keyring::decode(encoded.clone()).map_err(|_| ErrorCode::WrongKey)?;
        require(fields.generations.iter().all(|key| key.len() == 32), ErrorCode::WrongKey)?;
        Ok(Self { encoded, fields })
    }

    pub(crate) fn with_new_generation(&self, host: &Host) -> Result<Self> {
        let mut fields = self.fields.clone();
        fields.generations.push(random_key(host)?);
        Self::decode(fields.encode_to_vec())
    }

    pub(crate) fn encoded(&self) -> &[u8] {
        &self.encoded
    }

    pub(crate) fn newest(&self) -> Generation {
        Generation(self.fields.generations.len() as u32)
    }

    /// The one secret that the host is given, for the TLS that only keeps strangers out.
    pub(crate) fn gate_key(&self) -> &Bytes {
        &self.fields.gate_key
    }

    pub(super) fn key_secrets(&self) -> Option<&v1::KeySecrets> {
        self.fields.key_secrets.as_ref()
    }

    pub(super) fn key(&self, generation: Generation) -> Result<&[u8]> {
        let key = self.fields.generations.get((generation.0 as usize).wrapping_sub(1));
        key.map(AsRef::as_ref).ok_or(ErrorCode::Damaged)
    }
}

fn random_key(host: &Host) -> Result<Bytes> {
    let mut key = Zeroizing::new(vec![0; 32]);
    host.platform().fill_random(&mut key).map_err(|_| ErrorCode::Internal)?;
    Ok(Bytes::from_owner(key))
}

fn wiped(secret: Vec<u8>) -> Bytes {
    Bytes::from_owner(Zeroizing::new(secret))
}
