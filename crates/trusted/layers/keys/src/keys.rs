//! A store's keys, and all that is derived from them.

use alloc::{sync::Arc, vec, vec::Vec};

use bytes::Bytes;
use ring::hmac;
use sealstore_authority::{KeyHeader, keyring_digest};
use sealstore_boundary::{Host, object_name};
use sealstore_counting::ChunkKey;
use sealstore_format::{
    DomainId, ErrorCode, Fingerprint, Generation, Label, ObjectId, RealmId, Result, TagDomain,
    TenantId, require,
};
use sealstore_proto::internal::{CountTable, NewObject, ObjectKind, Part};
use sealstore_similarity::SuperFeature;

use crate::{
    cipher::{self, Cipher},
    keyring::Keyring,
    service_secrets::{ServiceSecrets, global_secret, renewal_secret},
};

/// Something that the core encrypts apart from any object.
#[derive(Clone, Copy)]
pub enum Token {
    /// Where the log ended when a key header was adopted.
    Anchor,
    /// An item of a snapshot list, in the host's catalog.
    CatalogRecord,
    /// A block of a snapshot list's index, in the host's catalog.
    ListBlock,
    /// Where a segment's chunks lie, in the host's catalog.
    SegmentRecord,
    /// A page of upkeep's working data, or of its ledger.
    ScratchPage,
    /// What leads to the pages of upkeep's ledger, and holds their digests.
    LedgerRoot,
    /// A position in the log, which a client keeps to detect a rollback.
    Witness,
    /// The verdict that a proof enclave is believed.
    Warrant,
}

/// A key header with the keyring that belongs to it.
pub struct Keys {
    /// The owner's signed header.
    pub header: KeyHeader,
    /// The secrets that the header names by their digest.
    pub keyring: Keyring,
    /// The secrets of the key service, in a client-encrypted store.
    pub service_secrets: Option<Arc<ServiceSecrets>>,
    tag_key: hmac::Key,
    list_key: hmac::Key,
}

impl Keys {
    /// Checks that `keyring` belongs to `header`, and derives the rest.
    pub fn new(header: KeyHeader, keyring: Keyring) -> Result<Self> {
        let is_its_own = header.body().keyring_digest
            == keyring_digest(keyring.encoded()).as_bytes().as_slice()
            && header.body().generations.len() == keyring.newest().0 as usize;
        require(is_its_own, ErrorCode::WrongKey)?;
        // Tags follow the newest key, or whoever learned an old one could test guesses against them.
        let tag_key = cipher::mac_key(keyring.key(keyring.newest())?, b"sealstore tags v1")?;
        let list_key = cipher::mac_key(keyring.key(Generation(1))?, b"sealstore shelves v1")?;
        let mut keys = Self { header, keyring, service_secrets: None, tag_key, list_key };
        keys.service_secrets = keys.derive_service_secrets()?.map(Arc::new);
        Ok(keys)
    }

    /// The daemon's own part of the global secret is the oldest key that nobody else may know.
    fn derive_service_secrets(&self) -> Result<Option<ServiceSecrets>> {
        let Some(encryption) = self.header.client_encryption() else { return Ok(None) };
        let secrets = self.keyring.key_secrets().ok_or(ErrorCode::WrongKey)?;
        let mut generations = (1..=self.newest().0).map(Generation);
        let own = generations.find(|&it| !self.is_exposed(it)).unwrap_or(Generation(1));
        let global = global_secret(&secrets.sub_secret, self.keyring.key(own)?)?;
        let renewal =
            renewal_secret(&secrets.renewal_secret)?.shared_with(encryption.key_server.as_ref());
        ServiceSecrets::new(encryption, global.as_bytes(), renewal).map(Some)
    }

    /// The generation under which all new data is encrypted.
    pub fn newest(&self) -> Generation {
        self.keyring.newest()
    }

    /// Whether a stored delta of one origin may have a base of another.
    ///
    /// Whoever knows an exposed key can forge chunks under it. A forged delta could copy from a
    /// secret base, and a forged base would show in the size of a secret delta.
    pub fn may_build_on(&self, delta: Generation, base: Generation) -> bool {
        base <= delta && self.is_exposed(base) == self.is_exposed(delta)
    }

    /// Whether a delta that is made now may have that base: nobody may know the base's key who
    /// does not know the delta's. In an unshielded store both are exposed, but not to the same parties.
    pub fn may_newly_build_on(&self, delta: Generation, base: Generation) -> bool {
        base <= delta && self.exposures(base) == self.exposures(delta)
    }

    pub(crate) fn is_exposed(&self, generation: Generation) -> bool {
        !self.exposures(generation).is_empty()
    }

    fn exposures(&self, generation: Generation) -> &[i32] {
        let listed = self.header.body().generations.get((generation.0 as usize).wrapping_sub(1));
        listed.map_or(&[], |listed| &listed.exposures)
    }

    /// Whether a generation is exposed, and another has taken its place.
    pub fn is_exposed_and_replaced(&self, generation: Generation) -> bool {
        generation < self.newest() && self.is_exposed(generation)
    }

    /// What stands for a chunk in the host's index, unless it is untagged.
    pub fn chunk_tag(&self, label: &Label) -> Option<u64> {
        match label.tags {
            TagDomain::Store => Some(tag_of(&self.mac(&[b"c", &label.fingerprint.0]))),
            TagDomain::Apart(_) | TagDomain::Counted(_) => Some(tag_of(&self.alias(label).0)),
            TagDomain::Untagged => None,
        }
    }

    /// 32 bytes that stand for all of a label. They stay inside the core.
    pub fn alias(&self, label: &Label) -> Fingerprint {
        let (TagDomain::Apart(realm) | TagDomain::Counted(realm)) = label.tags else {
            return label.fingerprint;
        };
        Fingerprint(self.mac(&[b"r", &realm.0, &label.copy.0.to_be_bytes(), &label.fingerprint.0]))
    }

    /// What a chunk's references are counted under, in one epoch.
    pub fn count_key(&self, realm: RealmId, fingerprint: &Fingerprint) -> ChunkKey {
        let mac = self.mac(&[b"n", &realm.0, &fingerprint.0]);
        ChunkKey(u64::from_be_bytes(mac.first_chunk().copied().unwrap_or_default()))
    }

    /// The cipher for counts of an epoch of the newest generation.
    pub fn counts_cipher(&self, table: CountTable, realm: RealmId, salt: &[u8]) -> Result<Cipher> {
        let purpose: [&[u8]; 3] = [b"sealstore counts v1", &[table as u8], &realm.0];
        Cipher::derive(self.keyring.key(self.newest())?, salt, &purpose)
    }

    /// What stands for a super-feature in the host's index. It differs in each domain.
    pub fn feature_tag(&self, domain: DomainId, feature: SuperFeature) -> u64 {
        tag_of(&self.mac(&[b"f", &domain.0, &feature.to_bytes()]))
    }

    /// What stands for a tenant's snapshot list in the host's catalog.
    pub fn list_tag(&self, tenant: TenantId) -> Bytes {
        hmac::sign(&self.list_key, &tenant.0).as_ref().iter().copied().take(16).collect()
    }

    /// What stands for the index of that list.
    pub fn list_index_tag(&self, tenant: TenantId) -> Bytes {
        hmac::sign(&self.list_key, &tenant.0).as_ref().iter().copied().skip(16).collect()
    }

    /// An empty object under the newest generation and a fresh salt, with its cipher.
    pub fn new_object(
        &self,
        host: &Host,
        kind: ObjectKind,
        id: ObjectId,
    ) -> Result<(NewObject, Cipher)> {
        let salt = host.random::<32>()?;
        let object = NewObject {
            name: Some(object_name(kind, id)),
            key_generation: self.newest().0,
            salt: Bytes::copy_from_slice(&salt),
            ..Default::default()
        };
        Ok((object, self.cipher(kind, id, self.newest(), &salt)?))
    }

    /// The cipher of a stored object, bound to the name that it was asked for by.
    pub fn cipher(
        &self,
        kind: ObjectKind,
        id: ObjectId,
        generation: Generation,
        salt: &[u8],
    ) -> Result<Cipher> {
        let purpose: [&[u8]; 3] = [b"sealstore object v1", &[kind as u8], &id.0];
        Cipher::derive(self.keyring.key(generation)?, salt, &purpose)
    }

    /// A new object whose payload is `plaintext`, encrypted as one part.
    pub fn encrypt_object(
        &self,
        host: &Host,
        kind: ObjectKind,
        id: ObjectId,
        plaintext: Vec<u8>,
    ) -> Result<NewObject> {
        let (object, cipher) = self.new_object(host, kind, id)?;
        Ok(NewObject { payload: vec![cipher.encrypt(0, plaintext)?], ..object })
    }

    /// Decrypts what [`Keys::encrypt_object`] made under this name.
    pub fn decrypt_object(&self, kind: ObjectKind, id: ObjectId, part: &Part) -> Result<Bytes> {
        self.cipher(kind, id, Generation(part.key_generation), &part.salt)?
            .decrypt(0, &part.payload)
    }

    /// Encrypts a token under the newest generation and a fresh salt, which both go before it.
    pub fn encrypt_token(&self, host: &Host, token: Token, plaintext: &[u8]) -> Result<Bytes> {
        let salt = host.random::<32>()?;
        let encrypted =
            self.token_cipher(token, self.newest(), &salt)?.encrypt(0, plaintext.to_vec())?;
        Ok([self.newest().0.to_be_bytes().as_slice(), &salt, &encrypted].concat().into())
    }

    /// Decrypts a token of this kind. One that nothing else vouches for must be of the newest generation.
    pub fn decrypt_token(&self, token: Token, encrypted: &[u8]) -> Result<Bytes> {
        let (generation, rest) = encrypted.split_first_chunk().ok_or(ErrorCode::Damaged)?;
        let is_newest = *generation == self.newest().0.to_be_bytes();
        let stands_alone =
            matches!(token, Token::Anchor | Token::Warrant | Token::ListBlock | Token::LedgerRoot);
        require(is_newest || !stands_alone, ErrorCode::Damaged)?;
        let (salt, ciphertext) = rest.split_first_chunk().ok_or(ErrorCode::Damaged)?;
        self.token_cipher(token, Generation(u32::from_be_bytes(*generation)), salt)?
            .decrypt(0, ciphertext)
    }

    fn token_cipher(
        &self,
        token: Token,
        generation: Generation,
        salt: &[u8; 32],
    ) -> Result<Cipher> {
        let purpose: &[u8] = match token {
            Token::Anchor => b"sealstore anchor v1",
            Token::CatalogRecord => b"sealstore catalog record v1",
            Token::ListBlock => b"sealstore list block v1",
            Token::SegmentRecord => b"sealstore segment record v1",
            Token::ScratchPage => b"sealstore scratch page v1",
            Token::LedgerRoot => b"sealstore ledger root v1",
            Token::Witness => b"sealstore witness v1",
            Token::Warrant => b"sealstore warrant v1",
        };
        Cipher::derive(self.keyring.key(generation)?, salt, &[purpose])
    }

    fn mac(&self, parts: &[&[u8]]) -> [u8; 32] {
        let mut context = hmac::Context::with_key(&self.tag_key);
        parts.iter().for_each(|part| context.update(part));
        context.sign().as_ref().try_into().unwrap_or_default()
    }
}

/// The 48 bits of a MAC that stand for a fingerprint or a feature in the host's index.
fn tag_of(mac: &[u8; 32]) -> u64 {
    mac.iter().take(6).fold(0, |tag, &byte| tag << 8 | u64::from(byte))
}
