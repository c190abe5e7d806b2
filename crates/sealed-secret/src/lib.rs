//! Seals a secret to an enclave, for the key server and the proof enclave.
//!
//! It never stores what it seals. A store's keyring is sealed by `sealstore-keys`.

#![no_std]
#![forbid(unsafe_code)]

use bytes::Bytes;
use prost::Message;
use sealstore_boundary::Host;
use sealstore_format::Result;
use sealstore_keys::Cipher;
use sealstore_proto::internal::{Sealed, SealedKeys};
use zeroize::Zeroizing;

/// Seals `secret`, so that only this code on this machine can open it, and only for `purpose`.
pub fn seal(host: &Host, purpose: &[u8], secret: &[u8]) -> Result<Bytes> {
    let key = host.sealing_key(None)?;
    let salt = host.random::<32>()?;
    let ciphertext = Cipher::derive(&key.secret, &salt, &[purpose])?.encrypt_secret(secret)?;
    let sealed = Some(SealedKeys { key_request: key.request.into(), ciphertext });
    Ok(Sealed { sealed, salt: Bytes::copy_from_slice(&salt) }.encode_to_vec().into())
}

/// What this code on this machine has sealed for `purpose`. It is wiped when dropped.
pub fn unseal(host: &Host, purpose: &[u8], sealed: Bytes) -> Option<Bytes> {
    let Sealed { sealed, salt } = Sealed::decode(sealed).ok()?;
    let SealedKeys { key_request, ciphertext } = sealed?;
    let key = host.sealing_key(Some(&key_request)).ok()?;
    let secret =
        Cipher::derive(&key.secret, &salt, &[purpose]).ok()?.decrypt_to_vec(0, &ciphertext);
    Some(Bytes::from_owner(Zeroizing::new(secret.ok()?)))
}

/// Whether [`seal`] made this under an older security version of the processor.
pub fn is_outdated(host: &Host, sealed: Bytes) -> bool {
    let sealed = Sealed::decode(sealed).ok().and_then(|outer| outer.sealed);
    let key = sealed.and_then(|sealed| host.sealing_key(Some(&sealed.key_request)).ok());
    key.is_some_and(|key| key.is_outdated)
}
