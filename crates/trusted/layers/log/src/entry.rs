//! Log entries as stored objects, and the positions that link them into a hash chain.
//!
//! An entry holds the digest of the one before it, and a *skip link*: the digest of the entry whose
//! number is its own without the lowest set bit. A key header's *anchor* is the position at which
//! the log ended when that header was adopted.

use alloc::{vec, vec::Vec};

use bytes::Bytes;
use prost::Message;
use sealstore_authority::Digest;
use sealstore_boundary::{Host, object_name};
use sealstore_format::{ErrorCode, Generation, ObjectId, Result, require, unless_damaged};
use sealstore_keys::{Keys, Token};
use sealstore_proto::internal::{
    ListRecord, LogEntry, NewObject, ObjectKind, Part, Placement, StoredEntry, StoredHeader,
};

use crate::outline::outline;

/// So few bytes do, since only the core makes entries: a host cannot search for a collision.
const PREFIX_BYTES: usize = 6;
/// How many digest prefixes one page of the trail holds.
pub const PAGE_PREFIXES: usize = 1 << 16;
/// The length of a full page of the trail.
pub const TRAIL_PAGE_BYTES: usize = PAGE_PREFIXES * PREFIX_BYTES;
/// Stands for the prefix of an entry that nothing proves.
pub const UNKNOWN_PREFIX: DigestPrefix = [0; PREFIX_BYTES];
/// The start of an entry's digest.
pub(crate) type DigestPrefix = [u8; PREFIX_BYTES];

/// The digest prefix of `digest`.
pub fn prefix_of(digest: &Digest) -> DigestPrefix {
    digest.prefix()
}

/// An entry of the log, and with it all that came before. Sequence 0 is the empty log.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Position {
    /// The entry's number.
    pub sequence: u64,
    /// The digest of the entry as it is stored.
    pub digest: Digest,
}

impl Position {
    /// The empty log, whose digest is the store's id.
    pub fn origin(keys: &Keys) -> Self {
        Self { sequence: 0, digest: (*keys.header.store().as_bytes()).into() }
    }

    pub(crate) fn decrypt_anchor(keys: &Keys, anchor: &[u8]) -> Result<Self> {
        let plaintext = keys.decrypt_token(Token::Anchor, anchor)?;
        let position = plaintext.strip_prefix(keys.header.digest().as_bytes());
        position.and_then(Self::decode).ok_or(ErrorCode::Damaged)
    }

    pub(crate) fn encode(&self) -> Vec<u8> {
        [self.sequence.to_be_bytes().as_slice(), self.digest.as_bytes()].concat()
    }

    pub(crate) fn decode(bytes: &[u8]) -> Option<Self> {
        let (sequence, digest) = bytes.split_first_chunk()?;
        Some(Self { sequence: u64::from_be_bytes(*sequence), digest: digest.try_into().ok()? })
    }

    pub(crate) fn new(sequence: u64, digest: &[u8]) -> Result<Self> {
        Ok(Self { sequence, digest: digest.try_into().map_err(|_| ErrorCode::Damaged)? })
    }

    /// The entry's digest prefix, which is all that the trail keeps of it.
    pub fn prefix(&self) -> DigestPrefix {
        prefix_of(&self.digest)
    }
}

/// A decrypted log entry.
pub struct Entry {
    /// Its number and digest.
    pub position: Position,
    /// The generation of the key that encrypted it.
    pub generation: Generation,
    /// What it records.
    pub body: LogEntry,
}

impl Entry {
    /// The placements that it repeats from deleted entries, for a reader that started at `base`.
    pub(crate) fn restated(&self, base: u64) -> impl Iterator<Item = &Placement> {
        self.body.restatement.iter().filter(move |it| it.base == base).flat_map(|it| &it.placements)
    }

    /// All that it places, for a reader that started at `base`.
    pub fn placements(&self, base: u64) -> impl Iterator<Item = &Placement> {
        self.body.added.iter().chain(&self.body.moved).chain(self.restated(base))
    }

    /// Whether it says that chunks are lost, or snapshots damaged.
    pub(crate) fn records_losses(&self) -> bool {
        let mut changes = self.body.list_records.iter().cloned().flat_map(ListRecord::decode);
        self.body.moved.iter().any(|each| each.is_lost)
            || changes.next().is_some_and(|change| !change.damaged.is_empty())
    }

    /// The entry before this one, as this one has it.
    pub fn previous(&self) -> Result<Position> {
        Position::new(self.position.sequence.saturating_sub(1), &self.body.previous)
    }

    /// The entry that its skip link leads to.
    pub fn skipped(&self) -> Result<Position> {
        let sequence = self.position.sequence;
        Position::new(sequence & sequence.saturating_sub(1), &self.body.skip)
    }

    /// The numbers and prefixes of the entries just before this one.
    pub fn recent_prefixes(&self) -> impl Iterator<Item = (u64, DigestPrefix)> {
        let prefixes = self.body.recent_prefixes.as_chunks().0.iter().copied();
        (1..self.position.sequence).rev().zip(prefixes)
    }
}

pub(crate) fn encrypt(
    host: &Host,
    keys: &Keys,
    sequence: u64,
    body: LogEntry,
) -> Result<(Entry, NewObject)> {
    let id = ObjectId::numbered(sequence);
    let object = keys.encrypt_object(host, ObjectKind::LogEntry, id, body.encode_to_vec())?;
    let stored =
        StoredEntry { outline: outline(&body), ciphertext: object.payload.concat().into() };
    let payload = Bytes::from(stored.encode_to_vec());
    let position = position(sequence, object.key_generation, &object.salt, &payload);
    let object = NewObject { payload: vec![payload], ..object };
    Ok((Entry { position, generation: keys.newest(), body }, object))
}

/// An authentic entry with this number. Whether it belongs to this history is not checked here.
pub(crate) fn read(host: &Host, keys: &Keys, sequence: u64) -> Result<Entry> {
    let id = ObjectId::numbered(sequence);
    let part = host.read_whole(ObjectKind::LogEntry, id)?;
    let stored = StoredEntry::decode(part.payload.clone()).map_err(|_| ErrorCode::Damaged)?;
    let encrypted = Part { payload: stored.ciphertext.clone(), ..part.clone() };
    let body = LogEntry::decode(keys.decrypt_object(ObjectKind::LogEntry, id, &encrypted)?)
        .map_err(|_| ErrorCode::Damaged)?;
    // The comparison is exact, so that an entry has one digest and the host can change none of it.
    let expected = StoredEntry { outline: outline(&body), ..stored };
    require(expected.encode_to_vec() == part.payload, ErrorCode::Damaged)?;
    let position = position(sequence, part.key_generation, &part.salt, &part.payload);
    Ok(Entry { position, generation: Generation(part.key_generation), body })
}

/// The number of the last entry that the host admits to.
pub(crate) fn last_sequence(host: &Host) -> Result<u64> {
    host.newest(ObjectKind::LogEntry, 1)?.first().map_or(Ok(0), |id| id.number())
}

/// The digest is of the ciphertext, so it can be public.
fn position(sequence: u64, generation: u32, salt: &[u8], payload: &Bytes) -> Position {
    Position {
        sequence,
        digest: Digest::of(&[&sequence.to_be_bytes(), &generation.to_be_bytes(), salt, payload]),
    }
}

/// The entry `last`, or the latest before it that can be read.
pub(crate) fn newest_readable(host: &Host, keys: &Keys, last: u64) -> Result<Option<Entry>> {
    // Only entries that can be read show how long the log is, so the host cannot make it endless.
    const MAX_LOST_AT_END: usize = 1024;
    let mut ends = (1..=last).rev().take(MAX_LOST_AT_END);
    ends.find_map(|sequence| unless_damaged(read(host, keys, sequence)).transpose()).transpose()
}

/// Stores the header of `keys`, adopted when the log ended at `log_end`, and returns its anchor.
pub fn store_header(host: &Host, keys: &Keys, log_end: Position) -> Result<Bytes> {
    let anchor = [keys.header.digest().as_bytes().as_slice(), &log_end.encode()].concat();
    let anchor = keys.encrypt_token(host, Token::Anchor, &anchor)?;
    let stored = StoredHeader { header: keys.header.encoded().clone(), anchor };
    let id = ObjectId::numbered(keys.header.body().serial);
    host.create(vec![NewObject {
        name: Some(object_name(ObjectKind::KeyHeader, id)),
        salt: vec![0; 32].into(),
        payload: vec![stored.encode_to_vec().into()],
        ..Default::default()
    }])?;
    Ok(stored.anchor)
}
