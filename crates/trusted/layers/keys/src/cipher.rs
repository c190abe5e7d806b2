//! AES-256-GCM under keys that are each derived for one object.

use alloc::vec::Vec;

use bytes::Bytes;
use ring::{aead, hkdf, hmac};
use sealstore_format::{ErrorCode, Result, TAG_BYTES, require};

/// The key of one object. Its salt is fresh, so the numbers of its parts are safe as nonces.
pub struct Cipher(aead::LessSafeKey);

impl Cipher {
    /// Derives the key from `secret` and a 32-byte `salt` with HKDF, for one `purpose`.
    pub fn derive(secret: &[u8], salt: &[u8], purpose: &[&[u8]]) -> Result<Self> {
        require(salt.len() == 32, ErrorCode::Damaged)?;
        let extracted = hkdf::Salt::new(hkdf::HKDF_SHA256, salt).extract(secret);
        let key = extracted.expand(purpose, &aead::AES_256_GCM).map_err(|_| ErrorCode::Internal)?;
        Ok(Self(aead::LessSafeKey::new(key.into())))
    }

    /// Encrypts part number `part`, which must be used once.
    pub fn encrypt(&self, part: u32, mut bytes: Vec<u8>) -> Result<Bytes> {
        bytes.reserve_exact(TAG_BYTES);
        let encrypted =
            self.0.seal_in_place_append_tag(nonce(part), aead::Aad::empty(), &mut bytes);
        encrypted.map_err(|_| ErrorCode::Internal)?;
        Ok(bytes.into())
    }

    /// Encrypts a secret as part 0. The copy has room for the tag, so growing leaves no copy behind.
    pub fn encrypt_secret(&self, secret: &[u8]) -> Result<Bytes> {
        let mut copy = Vec::with_capacity(secret.len() + TAG_BYTES);
        copy.extend_from_slice(secret);
        self.encrypt(0, copy)
    }

    /// Decrypts and authenticates part number `part`.
    pub fn decrypt(&self, part: u32, ciphertext: &[u8]) -> Result<Bytes> {
        self.decrypt_to_vec(part, ciphertext).map(Into::into)
    }

    /// Decrypts a part into a vector, which the caller can wipe.
    pub fn decrypt_to_vec(&self, part: u32, ciphertext: &[u8]) -> Result<Vec<u8>> {
        let mut bytes = ciphertext.to_vec();
        let opened = self.0.open_in_place(nonce(part), aead::Aad::empty(), &mut bytes);
        let length = opened.map_err(|_| ErrorCode::Damaged)?.len();
        bytes.truncate(length);
        Ok(bytes)
    }
}

fn nonce(part: u32) -> aead::Nonce {
    let [a, b, c, d] = part.to_be_bytes();
    aead::Nonce::assume_unique_for_key([0, 0, 0, 0, 0, 0, 0, 0, a, b, c, d])
}

pub(crate) fn mac_key(secret: &[u8], purpose: &[u8]) -> Result<hmac::Key> {
    let extracted = hkdf::Salt::new(hkdf::HKDF_SHA256, &[]).extract(secret);
    extracted.expand(&[purpose], hmac::HMAC_SHA256).map(Into::into).map_err(|_| ErrorCode::Internal)
}
