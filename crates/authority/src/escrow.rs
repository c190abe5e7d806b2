//! The sending half of HPKE (RFC 9180) in base mode, with X25519, HKDF-SHA256 and AES-256-GCM.
//!
//! It is written on ring because the `hpke` crate's ciphers probe the CPU, which an enclave may
//! not do. The owner opens an escrow with that crate, and does so before signing any header.

use alloc::vec::Vec;

use ring::{aead, agreement, hmac, rand::SystemRandom};
use sealstore_proto::v1;
use zeroize::Zeroizing;

use crate::{Invalid, OwnerChain};

const KEM_SUITE: &[u8] = b"KEM\x00\x20";
const SUITE: &[u8] = b"HPKE\x00\x20\x00\x01\x00\x02";

/// HPKE's `info` for the escrows of a store. It names the owners, so that a removed key cannot
/// put a later escrow into a header of its own and have an owner unlock with it.
pub fn info(owners: &OwnerChain) -> Vec<u8> {
    [&b"sealstore escrow v1"[..], owners.digest().as_bytes()].concat()
}

/// Encrypts `secret` so that only the holder of `recipient`'s private half reads it.
pub fn encrypt(recipient: &[u8; 32], info: &[u8], secret: &[u8]) -> Result<v1::Escrow, Invalid> {
    try_encrypt(recipient, info, secret).map_err(|_| Invalid("an escrow key is unusable"))
}

fn try_encrypt(
    recipient: &[u8; 32],
    info: &[u8],
    plaintext: &[u8],
) -> Result<v1::Escrow, ring::error::Unspecified> {
    let ephemeral =
        agreement::EphemeralPrivateKey::generate(&agreement::X25519, &SystemRandom::new())?;
    let encapsulated = ephemeral.compute_public_key()?.as_ref().to_vec();
    let peer = agreement::UnparsedPublicKey::new(&agreement::X25519, recipient);
    let prk =
        agreement::agree_ephemeral(ephemeral, &peer, |dh| extract(KEM_SUITE, b"", b"eae_prk", dh))?;
    let kem_context = [&encapsulated[..], recipient].concat();
    let shared = expand(KEM_SUITE, &prk, b"shared_secret", &kem_context, 32);

    let psk_id_hash = extract(SUITE, b"", b"psk_id_hash", b"");
    let context = [&[0][..], &psk_id_hash, &extract(SUITE, b"", b"info_hash", info)].concat();
    let secret = extract(SUITE, &shared, b"secret", b"");
    let key =
        aead::UnboundKey::new(&aead::AES_256_GCM, &expand(SUITE, &secret, b"key", &context, 32))?;
    let nonce = expand(SUITE, &secret, b"base_nonce", &context, 12);

    let mut ciphertext = Vec::with_capacity(plaintext.len() + aead::MAX_TAG_LEN);
    ciphertext.extend_from_slice(plaintext);
    let nonce = aead::Nonce::try_assume_unique_for_key(&nonce)?;
    let cipher = aead::LessSafeKey::new(key);
    cipher.seal_in_place_append_tag(nonce, aead::Aad::empty(), &mut ciphertext)?;
    Ok(v1::Escrow { encapsulated_key: encapsulated.into(), ciphertext: ciphertext.into() })
}

/// The RFC's LabeledExtract.
fn extract(suite: &[u8], salt: &[u8], label: &[u8], input: &[u8]) -> Zeroizing<Vec<u8>> {
    mac(salt, &[b"HPKE-v1", suite, label, input])
}

/// The RFC's LabeledExpand, for at most one block.
fn expand(suite: &[u8], prk: &[u8], label: &[u8], info: &[u8], length: u8) -> Zeroizing<Vec<u8>> {
    let mut block = mac(prk, &[&[0, length], b"HPKE-v1", suite, label, info, &[1]]);
    block.truncate(length.into());
    block
}

fn mac(key: &[u8], parts: &[&[u8]]) -> Zeroizing<Vec<u8>> {
    let mut context = hmac::Context::with_key(&hmac::Key::new(hmac::HMAC_SHA256, key));
    parts.iter().for_each(|part| context.update(part));
    Zeroizing::new(context.sign().as_ref().to_vec())
}
