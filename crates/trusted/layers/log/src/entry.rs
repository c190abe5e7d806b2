//! Log entries as objects.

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

/// Only the core makes entries, so a host cannot search for one whose digest starts alike.
const PREFIX_BYTES: usize = 6;
pub const PAGE_PREFIXES: usize = 1 << 16;
pub const TRAIL_PAGE_BYTES: usize = PAGE_PREFIXES * PREFIX_BYTES;
/// Stands for the prefix of an entry that nothing proves.
pub const UNKNOWN_PREFIX: DigestPrefix = [0; PREFIX_BYTES];
/// The start of an entry's digest.
pub(crate) type DigestPrefix = [u8; PREFIX_BYTES];
pub fn prefix_of(digest: &Digest) -> DigestPrefix {
    *digest.as_bytes().first_chunk().unwrap_or(&UNKNOWN_PREFIX)
}

/// An entry of the log, and with it all that came before. Sequence 0 is the empty log.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Position {
    pub sequence: u64,
    pub digest: Digest,
}

impl Position {
    /// The empty log, whose digest is the store's id.
    pub fn origin(keys: &Keys) -> Self {
        Self { sequence: 0, digest: (*keys.header.store().as_bytes()).into() }
    }

    /// Seals this as the place where the log ended when the header of `keys` was adopted.
    pub(crate) fn encrypt_as_anchor(&self, host: &Host, keys: &Keys) -> Result<Bytes> {
        keys.encrypt_token(
            host,
            Token::Anchor,
            &[keys.header.digest().as_bytes().as_slice(), &self.encode()].concat(),
        )
    }

    pub(crate) fn decrypt_anchor(keys: &Keys, anchor: &[u8]) -> Result<Self> {
        let opened = keys.decrypt_token(Token::Anchor, anchor)?;
        opened
            .strip_prefix(keys.header.digest().as_bytes())
            .and_then(Self::decode)
            .ok_or(ErrorCode::Damaged)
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

    /// What the trail keeps of an entry.
    pub fn prefix(&self) -> DigestPrefix {
        prefix_of(&self.digest)
    }
}

pub struct Entry {
    pub position: Position,
    pub generation: Generation,
    pub body: LogEntry,
}

impl Entry {
    /// What it restates for a reader that started at `base`.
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

    pub fn previous(&self) -> Result<Position> {
        Position::new(self.position.sequence.saturating_sub(1), &self.body.previous)
    }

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
    let object = keys.encrypt_object(
        host,
        ObjectKind::LogEntry,
        ObjectId::numbered(sequence),
        body.encode_to_vec(),
    )?;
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
    let sealed = Part { payload: stored.ciphertext.clone(), ..part.clone() };
    let body = LogEntry::decode(keys.decrypt_object(ObjectKind::LogEntry, id, &sealed)?)
        .map_err(|_| ErrorCode::Damaged)?;
    // Byte for byte, so that an entry has one digest and the host can change none of it.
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

/// Stores the header of `keys`, which was adopted when the log ended at `log_end`. Returns its anchor.
pub fn store_header(host: &Host, keys: &Keys, log_end: Position) -> Result<Bytes> {
    let stored = StoredHeader {
        header: keys.header.encoded().clone(),
        anchor: log_end.encrypt_as_anchor(host, keys)?,
    };
    let id = ObjectId::numbered(keys.header.body().serial);
    host.create(vec![NewObject {
        name: Some(object_name(ObjectKind::KeyHeader, id)),
        salt: vec![0; 32].into(),
        payload: vec![stored.encode_to_vec().into()],
        ..Default::default()
    }])?;
    Ok(stored.anchor)
}
