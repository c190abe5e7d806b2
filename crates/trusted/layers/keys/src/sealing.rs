//! Keeps the keyring on the host's disk, where only this code on this machine can open it.

use alloc::{vec, vec::Vec};

use bytes::Bytes;
use prost::Message;
use sealstore_authority::KeyHeader;
use sealstore_boundary::{Host, SealingKey, object_name};
use sealstore_format::{ErrorCode, ObjectId, Result};
use sealstore_proto::internal::{NewObject, ObjectKind, Part, SealedKeys};

use crate::{cipher::Cipher, keyring::Keyring, keys::Keys};

/// Several machines and enclaves may each have sealed the same keys.
const MAX_SEALED: u32 = 256;

/// Stores the keyring, sealed to this code on this machine.
pub fn seal(host: &Host, keys: &Keys) -> Result<()> {
    let key = host.sealing_key(None)?;
    let salt = host.random::<32>()?;
    let ciphertext = cipher(&key, &salt, &keys.header)?.encrypt_secret(keys.keyring.encoded())?;
    let sealed = SealedKeys { key_request: key.request.into(), ciphertext };
    // The header's serial leads the id, so that a listing shows which header each belongs to.
    let id = u128::from(keys.header.body().serial) << 64
        | u128::from(u64::from_be_bytes(host.random()?));
    host.create(vec![NewObject {
        name: Some(object_name(ObjectKind::SealedKeys, ObjectId(id.to_be_bytes()))),
        salt: Bytes::copy_from_slice(&salt),
        payload: vec![sealed.encode_to_vec().into()],
        ..Default::default()
    }])
}

/// A store's keys, as they were found sealed.
pub struct Unsealed {
    /// The keyring with its header.
    pub keys: Keys,
    /// They were sealed under an older security version of the processor.
    pub is_outdated: bool,
}

/// The keys of `header`, if this code on this machine has sealed them.
pub fn unseal(host: &Host, header: &KeyHeader) -> Result<Option<Unsealed>> {
    let mut none = Ok(None);
    for id in host.newest(ObjectKind::SealedKeys, MAX_SEALED)? {
        let part = host.read_whole(ObjectKind::SealedKeys, id);
        // A read that may work next time must not leave the store locked, waiting for its owner.
        if matches!(part, Err(ErrorCode::StorageFailed)) {
            none = Err(ErrorCode::StorageFailed);
        }
        if let Some((keyring, key)) = part.ok().and_then(|part| open(host, header, part))
            && let Ok(keys) = Keys::new(header.clone(), keyring)
        {
            return Ok(Some(Unsealed { keys, is_outdated: key.is_outdated }));
        }
    }
    none
}

/// Seals `keys` to the processor as it is now, and removes what its older microcode could open.
pub fn seal_again(host: &Host, keys: &Keys) -> Result<()> {
    let mut outdated = host.newest(ObjectKind::SealedKeys, MAX_SEALED)?;
    outdated.retain(|&id| {
        let part = host.read_whole(ObjectKind::SealedKeys, id).ok();
        part.and_then(|it| open(host, &keys.header, it)).is_some_and(|(_, key)| key.is_outdated)
    });
    seal(host, keys)?;
    host.remove(ObjectKind::SealedKeys, outdated)
}

fn open(host: &Host, header: &KeyHeader, part: Part) -> Option<(Keyring, SealingKey)> {
    let sealed = SealedKeys::decode(part.payload).ok()?;
    let key = host.sealing_key(Some(&sealed.key_request)).ok()?;
    let keyring =
        cipher(&key, &part.salt, header).ok()?.decrypt_to_vec(0, &sealed.ciphertext).ok()?;
    Some((Keyring::decode(keyring).ok()?, key))
}

/// Removes what was sealed for earlier headers.
pub fn remove_before(host: &Host, serial: u64) -> Result<()> {
    let ids = host.newest(ObjectKind::SealedKeys, MAX_SEALED)?.into_iter();
    host.remove(ObjectKind::SealedKeys, ids.filter(|&id| serial_of(id) < serial))
}

/// What was sealed for the header with this serial.
pub fn sealed_for(host: &Host, serial: u64) -> Result<Vec<ObjectId>> {
    let ids = host.newest(ObjectKind::SealedKeys, MAX_SEALED)?.into_iter();
    Ok(ids.filter(|&id| serial_of(id) == serial).collect())
}

fn serial_of(id: ObjectId) -> u64 {
    (u128::from_be_bytes(id.0) >> 64) as u64
}

/// The cipher is bound to the owners too, so that a header with other owners cannot claim the keys.
fn cipher(key: &SealingKey, salt: &[u8], header: &KeyHeader) -> Result<Cipher> {
    let (store, owners) = (header.store(), header.owners().digest());
    let purpose: [&[u8]; 3] = [b"sealstore sealed keys v1", store.as_bytes(), owners.as_bytes()];
    Cipher::derive(&key.secret, salt, &purpose)
}
