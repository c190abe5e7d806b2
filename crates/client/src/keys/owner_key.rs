//! The owner's key and its file.

use std::{fmt, path::Path};

use ring::aead;
use sealstore_authority::{
    KeyId, OwnerChain, OwnerPublicKey, PublicKey, SigningKey, escrow, keyring_digest,
};
use sealstore_proto::v1;
use zeroize::Zeroizing;

use super::{
    escrow_key::EscrowKey,
    key_file::{self, Existing, KeyFile},
};
use crate::{Error, Result, random::random_bytes};

const EXPECTED: &str = "a sealstore owner key";
const PLAIN: &str = "SEALSTORE OWNER KEY";
const ENCRYPTED: &str = "SEALSTORE ENCRYPTED OWNER KEY";

/// The key that owns a store: it signs the policy, issues identities and recovers the store.
/// With it and the store's files, anyone reads everything. It is wiped when dropped.
#[derive(Clone)]
pub struct OwnerKey {
    pub(crate) signing: SigningKey,
    escrow_seed: Zeroizing<[u8; 32]>,
}

impl OwnerKey {
    /// The name of the owner's key in sealstore's home folder.
    pub const FILE_NAME: &str = "owner.key";

    /// Makes a new random key.
    pub fn generate() -> Result<Self> {
        Ok(Self { signing: SigningKey::generate()?, escrow_seed: random_bytes()?.into() })
    }

    /// Reads a key file. An encrypted one gives [`Error::Passphrase`] without its passphrase.
    pub fn load(path: impl AsRef<Path>, passphrase: Option<&str>) -> Result<Self> {
        let file = KeyFile::read(path.as_ref(), EXPECTED)?;
        let secret = match file.blocks(ENCRYPTED).pop() {
            Some(encrypted) => decrypt(&encrypted, passphrase.ok_or(Error::Passphrase)?)?,
            None => file.block(PLAIN)?,
        };
        // The check value finds a mistyped or rotted file now, not on the day of a recovery.
        let key = secret.split_first_chunk().and_then(|(seed, pkcs8)| {
            Some(Self { signing: SigningKey::from_pkcs8(pkcs8).ok()?, escrow_seed: (*seed).into() })
        });
        let check: String = file.field("check")?;
        key.filter(|key| key.check_value() == check).ok_or_else(|| file.malformed("it is damaged"))
    }

    /// Writes a new key file that only its user can read. It never replaces a file.
    pub fn save(&self, path: impl AsRef<Path>, passphrase: Option<&str>) -> Result<()> {
        key_file::write(path.as_ref(), &self.to_text(passphrase)?, Existing::Refuse)
    }

    /// Sets, changes or removes the passphrase of a key file.
    pub fn change_passphrase(
        path: impl AsRef<Path>,
        old: Option<&str>,
        new: Option<&str>,
    ) -> Result<()> {
        let text = Self::load(&path, old)?.to_text(new)?;
        // Follow symbolic links. Otherwise the link would be replaced, and its target would still
        // hold the key under the old passphrase.
        let path = path.as_ref().canonicalize().unwrap_or_else(|_| path.as_ref().into());
        key_file::write(&path, &text, Existing::Replace)
    }

    /// The public half of the signing key.
    pub fn public_key(&self) -> PublicKey {
        self.signing.public()
    }

    /// The key's short name.
    pub fn id(&self) -> KeyId {
        self.public_key().id()
    }

    pub(crate) fn public(&self) -> OwnerPublicKey {
        OwnerPublicKey { signing: self.public_key(), escrow: self.escrow_key().public }
    }

    pub(crate) fn escrow_key(&self) -> EscrowKey {
        EscrowKey::from_seed(&self.escrow_seed)
    }

    /// This key's index among `owners`, which is also the index of its escrow in the key header.
    pub(crate) fn index_among(&self, owners: &OwnerChain) -> Result<usize> {
        let own = self.public();
        owners.keys().iter().position(|owner| *owner == own).ok_or(Error::WrongOwnerKey)
    }

    /// Takes the encoded keyring from the escrow that `header` holds for this key.
    pub(crate) fn open_escrow(
        &self,
        owners: &OwnerChain,
        header: &v1::KeyHeader,
    ) -> Result<Zeroizing<Vec<u8>>> {
        let own = header.escrows.get(self.index_among(owners)?);
        let keyring = own.and_then(|own| self.escrow_key().open(own, &escrow::info(owners)));
        let keyring = keyring
            .filter(|keyring| header.keyring_digest == keyring_digest(keyring).as_bytes()[..]);
        keyring.ok_or_else(|| Error::protocol("the escrow does not hold the store's keys"))
    }

    fn check_value(&self) -> String {
        let public = self.public();
        format!(
            "{:.16}",
            sealstore_authority::Digest::of(&[public.signing.as_bytes(), &public.escrow])
        )
    }

    fn to_text(&self, passphrase: Option<&str>) -> Result<Zeroizing<String>> {
        let secret = Zeroizing::new([&self.escrow_seed[..], self.signing.pkcs8()].concat());
        let block = match passphrase {
            Some("") => return Err(Error::invalid("a passphrase cannot be empty")),
            Some(passphrase) => key_file::block(ENCRYPTED, &encrypt(&secret, passphrase)?),
            None => key_file::block(PLAIN, &secret),
        };
        Ok(Zeroizing::new(format!(
            "# A sealstore owner key. Keep it secret, and keep a copy: nothing else recovers a store.\n\
             id = {}\npublic = {}\ncheck = {}\n{}",
            self.id(),
            self.public_key(),
            self.check_value(),
            *block,
        )))
    }
}

impl fmt::Debug for OwnerKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "OwnerKey({})", self.id())
    }
}

fn encrypt(secret: &[u8], passphrase: &str) -> Result<Vec<u8>> {
    let salt = random_bytes::<16>()?;
    let (key, nonce) = passphrase_key(passphrase, &salt)?;
    let mut ciphertext = Vec::with_capacity(secret.len() + aead::MAX_TAG_LEN);
    ciphertext.extend_from_slice(secret);
    key.seal_in_place_append_tag(nonce, aead::Aad::empty(), &mut ciphertext)
        .map_err(Error::invalid)?;
    Ok([&salt[..], &ciphertext].concat())
}

fn decrypt(encrypted: &[u8], passphrase: &str) -> Result<Zeroizing<Vec<u8>>> {
    let (salt, ciphertext) = encrypted.split_first_chunk().ok_or(Error::Passphrase)?;
    let (key, nonce) = passphrase_key(passphrase, salt)?;
    let mut secret = Zeroizing::new(ciphertext.to_vec());
    let length = key
        .open_in_place(nonce, aead::Aad::empty(), &mut secret)
        .map_err(|_| Error::Passphrase)?
        .len();
    secret.truncate(length);
    Ok(secret)
}

/// Derives a key with Argon2id, at the second setting that RFC 9106 recommends. The salt is new for
/// each file, so the key encrypts only once and its nonce can be fixed.
fn passphrase_key(passphrase: &str, salt: &[u8; 16]) -> Result<(aead::LessSafeKey, aead::Nonce)> {
    let params = argon2::Params::new(64 << 10, 3, 4, None).map_err(Error::invalid)?;
    let mut key = Zeroizing::new([0; 32]);
    argon2::Argon2::new(argon2::Algorithm::Argon2id, argon2::Version::V0x13, params)
        .hash_password_into(passphrase.as_bytes(), salt, &mut *key)
        .map_err(Error::invalid)?;
    let key = aead::UnboundKey::new(&aead::AES_256_GCM, &*key).map_err(Error::invalid)?;
    Ok((aead::LessSafeKey::new(key), aead::Nonce::assume_unique_for_key([0; 12])))
}
