//! Encrypts chunks under keys that are derived from their content, and decrypts them.

use std::collections::HashMap;

use bytes::Bytes;
use ring::aead::{self, Aad, LessSafeKey, Nonce, UnboundKey};
use sealstore_authority::{Digest, Secret, escrow};
use sealstore_proto::{
    limits::{ENCRYPTION_BYTES, ENVELOPE_BYTES, MAX_CHUNK_BYTES, WRAPPED_KEY_BYTES},
    v1,
};
use zeroize::Zeroizing;
use zstd_safe::{CCtx, DCtx};

use crate::{
    Error, Result,
    keys::{escrow_key::EscrowKey, read_keys::TenantKeys},
    random::random_bytes,
};

/// The longest plaintext that still makes one chunk.
pub(crate) const MAX_PLAIN_BYTES: usize = MAX_CHUNK_BYTES - ENCRYPTION_BYTES;
const ENVELOPE_INFO: &[u8] = b"sealstore key recipe v1";
// A message starts with one of these bytes, which names its codec.
const UNCOMPRESSED: u8 = 0;
const ZSTD: u8 = 1;
const ZSTD_LEVEL: i32 = 3;
/// This bit is set in the number of each chunk that is written for a signed snapshot. The number is
/// the nonce of the chunk's wrapped key, so a server cannot clear the bit unnoticed.
const SIGNED: u16 = 1 << 15;
const MAX_KEPT_ENVELOPES: usize = 1024;

/// A codec byte followed by a chunk, which may be compressed. The key is derived from these bytes
/// and not from the plain chunk, so one key never encrypts two different messages, even if clients
/// have different versions of zstd.
pub(crate) struct ChunkMessage {
    bytes: Vec<u8>,
    plain_length: u32,
}

pub(crate) struct EncryptedChunk {
    pub(crate) ciphertext: Bytes,
    pub(crate) plain_length: u32,
    pub(crate) wrapped_key: [u8; WRAPPED_KEY_BYTES],
    pub(crate) tag: Digest,
}

/// What decrypting a chunk has shown, besides its content.
pub(crate) struct Decrypted {
    /// The chunk's tag in the hash tree, or `None` if an agent that did not sign snapshots wrote
    /// it.
    pub(crate) tag: Option<Digest>,
}

/// Computes the tag that stands for a chunk in a hash tree.
///
/// It covers the digest, because AES-GCM's own tag does not fix the content against someone who has
/// the key. It covers the two keys, so that others cannot use it to test guesses at the content.
fn tag_of(key: &[u8], wrapped_key: &[u8], digest: &Digest) -> Digest {
    Digest::of(&[b"sealstore chunk tag v1", key, wrapped_key, digest.as_bytes()])
}

impl ChunkMessage {
    pub(crate) fn new(chunk: &[u8]) -> Self {
        let mut bytes = Vec::with_capacity(chunk.len() + ENCRYPTION_BYTES);
        bytes.push(UNCOMPRESSED);
        bytes.extend_from_slice(chunk);
        Self { bytes, plain_length: chunk.len() as u32 }
    }

    /// Compresses the messages, except those that would not get shorter.
    pub(crate) fn compress_all(messages: &mut [Self]) {
        let Some(mut context) = CCtx::try_create() else { return };
        let mut packed = vec![0; zstd_safe::compress_bound(MAX_PLAIN_BYTES)];
        for Self { bytes, plain_length } in messages {
            let length = context.compress(packed.as_mut_slice(), &bytes[1..], ZSTD_LEVEL);
            if let Some(length) = length.ok().filter(|&length| length < *plain_length as usize) {
                bytes.splice(.., [ZSTD].into_iter().chain(packed[..length].iter().copied()));
            }
        }
    }

    pub(crate) fn digest(&self) -> Digest {
        Digest::of(&[&self.bytes])
    }
}

/// The request for the key of the message with this digest. The key also depends on the digest
/// itself, which the service never sees. So even an unshielded service has to guess a chunk to read
/// it.
pub(crate) fn key_request(digest: &Digest) -> Digest {
    Digest::of(&[b"sealstore key request v1", digest.as_bytes()])
}

/// Encrypts each message under a key that is derived from its digest and the key service's answer.
/// Also returns the envelope, which holds the key that wraps those keys, encrypted to `read_key`.
pub(crate) fn encrypt_all(
    messages: impl Iterator<Item = (ChunkMessage, Digest)>,
    answers: &[u8],
    read_key: &Digest,
) -> Result<(Bytes, Vec<EncryptedChunk>)> {
    let wrapping = Secret::from(random_bytes()?);
    let envelope = escrow::encrypt(read_key.as_bytes(), ENVELOPE_INFO, wrapping.as_bytes())?;
    let (wrapping, mut encrypted) = (cipher(wrapping.as_bytes())?, Vec::new());
    for (((mut message, digest), &answer), place) in
        messages.zip(answers.as_chunks().0).zip(SIGNED..=u16::MAX)
    {
        let key = Secret::from(answer).derive(&[b"sealstore chunk key v1", digest.as_bytes()]);
        let outcome = cipher(key.as_bytes())?.seal_in_place_append_tag(
            nonce(0),
            Aad::empty(),
            &mut message.bytes,
        );
        outcome.map_err(Error::invalid)?;

        let mut wrapped_key = [0; WRAPPED_KEY_BYTES];
        wrapped_key[..2].copy_from_slice(&place.to_be_bytes());
        wrapped_key[2..34].copy_from_slice(key.as_bytes());
        let tag = wrapping.seal_in_place_separate_tag(
            nonce(place),
            Aad::empty(),
            &mut wrapped_key[2..34],
        );
        wrapped_key[34..].copy_from_slice(tag.map_err(Error::invalid)?.as_ref());
        let (ChunkMessage { bytes, plain_length }, tag) =
            (message, tag_of(key.as_bytes(), &wrapped_key, &digest));
        encrypted.push(EncryptedChunk { ciphertext: bytes.into(), plain_length, wrapped_key, tag });
    }
    Ok(([envelope.encapsulated_key, envelope.ciphertext].concat().into(), encrypted))
}

/// Decrypts the chunks of a download.
pub(crate) struct Decryptor {
    /// The read keys that have been derived so far, with the most recently successful one first.
    keys: Vec<EscrowKey>,
    /// The seeds of the other read keys. Deriving a key is slow, so it is done only when needed.
    untried: Box<dyn Iterator<Item = Secret> + Send + Sync>,
    /// The wrapping key in each envelope, or `None` if no read key decrypts that envelope.
    envelopes: HashMap<Vec<u8>, Option<LessSafeKey>>,
    zstd: Option<DCtx<'static>>,
}

impl Decryptor {
    pub(crate) fn new(keys: &TenantKeys) -> Result<Self> {
        let untried = Box::new(keys.seeds()?);
        Ok(Self { keys: Vec::new(), untried, envelopes: HashMap::new(), zstd: None })
    }

    /// Whether one of the tenant's agents wrapped this key before snapshots were signed.
    pub(crate) fn is_unsigned(&mut self, part: &v1::SealedPart) -> bool {
        self.unwrap_key(part).is_some_and(|(_, is_signed)| !is_signed)
    }

    /// Appends the plaintext of `part` to `out`, unless anything about it fails authentication.
    pub(crate) fn decrypt(
        &mut self,
        part: &v1::SealedPart,
        out: &mut Vec<u8>,
    ) -> Option<Decrypted> {
        let (key, is_signed) = self.unwrap_key(part)?;
        let mut message = part.ciphertext.to_vec();
        let message = cipher(key.as_bytes())
            .ok()?
            .open_in_place(nonce(0), Aad::empty(), &mut message)
            .ok()?;
        let tag = is_signed.then(|| tag_of(key.as_bytes(), &part.key, &Digest::of(&[message])));
        let mut unpacked = Vec::new();
        let plain = match message.split_first()? {
            (&UNCOMPRESSED, plain) => plain,
            (&ZSTD, packed) => {
                unpacked.resize(MAX_PLAIN_BYTES, 0);
                self.zstd = self.zstd.take().or_else(DCtx::try_create);
                let length =
                    self.zstd.as_mut()?.decompress(unpacked.as_mut_slice(), packed).ok()?;
                unpacked.get(..length)?
            }
            _ => return None,
        };
        out.extend_from_slice(plain.get(part.offset as usize..)?.get(..part.length as usize)?);
        Some(Decrypted { tag })
    }

    /// The chunk's key, and whether it was written for a signed snapshot.
    fn unwrap_key(&mut self, part: &v1::SealedPart) -> Option<(Secret, bool)> {
        let (place, wrapped) = part.key.split_first_chunk()?;
        let (place, mut wrapped) = (u16::from_be_bytes(*place), Zeroizing::new(wrapped.to_vec()));
        if !self.envelopes.contains_key(part.envelope.as_ref()) {
            if self.envelopes.len() == MAX_KEPT_ENVELOPES {
                self.envelopes.clear();
            }
            let key = self.open_envelope(part.envelope.clone());
            self.envelopes.insert(part.envelope.to_vec(), key);
        }
        let wrapping = self.envelopes.get(part.envelope.as_ref())?.as_ref()?;
        let key = wrapping.open_in_place(nonce(place), Aad::empty(), &mut wrapped).ok()?;
        Some((Secret::try_from(&*key).ok()?, place & SIGNED != 0))
    }

    /// Tries each read key in turn, because an envelope does not say which generation it is for.
    fn open_envelope(&mut self, envelope: Bytes) -> Option<LessSafeKey> {
        let mut ciphertext = Some(envelope).filter(|it| it.len() == ENVELOPE_BYTES)?;
        let escrow = v1::Escrow { encapsulated_key: ciphertext.split_to(32), ciphertext };
        let mut place = 0;
        loop {
            if place == self.keys.len() {
                self.keys.push(EscrowKey::from_seed(self.untried.next()?.as_bytes()));
            }
            if let Some(key) = self.keys[place].open(&escrow, ENVELOPE_INFO) {
                self.keys[..=place].rotate_right(1);
                return cipher(&key).ok();
            }
            place += 1;
        }
    }
}

fn cipher(key: &[u8]) -> Result<LessSafeKey> {
    UnboundKey::new(&aead::AES_256_GCM, key).map(LessSafeKey::new).map_err(Error::invalid)
}

fn nonce(number: u16) -> Nonce {
    let mut nonce = [0; aead::NONCE_LEN];
    nonce[10..].copy_from_slice(&number.to_be_bytes());
    Nonce::assume_unique_for_key(nonce)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::keys::read_keys::ReadKey;

    fn encrypted(chunk: &[u8], compresses: bool, answer: u8, key: &ReadKey) -> v1::SealedPart {
        let mut messages = [ChunkMessage::new(chunk)];
        ChunkMessage::compress_all(&mut messages[..compresses.into()]);
        let digests = [messages[0].digest()];
        let (envelope, encrypted) =
            encrypt_all(messages.into_iter().zip(digests), &[answer; 32], &key.public).unwrap();
        let (ciphertext, key) =
            (encrypted[0].ciphertext.clone(), encrypted[0].wrapped_key.to_vec().into());
        v1::SealedPart { ciphertext, envelope, key, offset: 0, length: chunk.len() as u32 }
    }

    fn decrypted(part: &v1::SealedPart, key: &ReadKey) -> Option<Vec<u8>> {
        let mut out = Vec::new();
        Decryptor::new(&TenantKeys::first(key.clone()))
            .unwrap()
            .decrypt(part, &mut out)
            .map(|_| out)
    }

    #[test]
    fn equal_chunks_give_equal_ciphertext_that_only_its_tenant_opens() {
        let [ours, theirs] = [1, 2].map(|seed| ReadKey::from_seed([seed; 32].into()));
        let chunk = b"again and ".repeat(MAX_PLAIN_BYTES / 10);
        for compresses in [false, true] {
            let part = encrypted(&chunk, compresses, 1, &ours);
            assert_eq!(part.ciphertext.len() < 100, compresses);
            assert_eq!(part.ciphertext, encrypted(&chunk, compresses, 1, &theirs).ciphertext);
            assert_ne!(part.ciphertext, encrypted(&chunk, compresses, 2, &ours).ciphertext);
            assert!(
                decrypted(&part, &ours) == Some(chunk.clone())
                    && decrypted(&part, &theirs).is_none()
            );
        }
    }

    #[test]
    fn nothing_that_was_altered_opens() {
        let key = ReadKey::from_seed([1; 32].into());
        let part = encrypted(b"a chunk", false, 1, &key);
        let fields: [fn(&mut v1::SealedPart) -> &mut Bytes; 3] =
            [|it| &mut it.ciphertext, |it| &mut it.envelope, |it| &mut it.key];
        for field in fields {
            let original = field(&mut part.clone()).to_vec();
            for place in 0..original.len() {
                let mut flipped = original.clone();
                flipped[place] ^= 1;
                for altered in [flipped, original[..place].to_vec()] {
                    let mut part = part.clone();
                    *field(&mut part) = altered.into();
                    assert_eq!(decrypted(&part, &key), None);
                }
            }
        }
        assert_eq!(decrypted(&v1::SealedPart { offset: 1, ..part }, &key), None);
    }
}
