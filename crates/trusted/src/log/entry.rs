//! Log entries as objects.

use alloc::{vec, vec::Vec};

use bytes::Bytes;
use prost::Message;
use sealstore_authority::Digest;
use sealstore_proto::internal::{
    LogEntry, NewObject, ObjectKind, Part, Placement, ShelfChange, StoredEntry,
};

use super::outline::outline;
use crate::{
    ErrorCode, Result,
    host::Host,
    ids::ObjectId,
    keys::{Generation, Keys, Token},
    read::unless_damaged,
    require,
};

/// An entry of the log, and with it all that came before. Sequence 0 is the empty log.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Position {
    pub(crate) sequence: u64,
    pub(crate) digest: Digest,
}

impl Position {
    /// The empty log, whose digest is the store's id.
    pub(crate) fn origin(keys: &Keys) -> Self {
        Self { sequence: 0, digest: (*keys.header.store().as_bytes()).into() }
    }

    /// Seals this as the place where the log ended when the header of `keys` was adopted.
    pub(crate) fn seal_as_anchor(&self, host: &Host, keys: &Keys) -> Result<Bytes> {
        keys.seal_token(
            host,
            Token::Anchor,
            &[keys.header.digest().as_bytes().as_slice(), &self.encode()].concat(),
        )
    }

    pub(super) fn open_anchor(keys: &Keys, anchor: &[u8]) -> Result<Self> {
        let opened = keys.open_token(Token::Anchor, anchor)?;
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

    pub(super) fn new(sequence: u64, digest: &[u8]) -> Result<Self> {
        Ok(Self { sequence, digest: digest.try_into().map_err(|_| ErrorCode::Damaged)? })
    }
}

pub(crate) struct Entry {
    pub(crate) position: Position,
    pub(crate) generation: Generation,
    pub(crate) body: LogEntry,
}

impl Entry {
    /// What it restates for a reader that started at `base`.
    pub(crate) fn restated(&self, base: u64) -> impl Iterator<Item = &Placement> {
        self.body.restatement.iter().filter(move |it| it.base == base).flat_map(|it| &it.placements)
    }

    /// All that it places, for a reader that started at `base`.
    pub(crate) fn placements(&self, base: u64) -> impl Iterator<Item = &Placement> {
        self.body.added.iter().chain(&self.body.moved).chain(self.restated(base))
    }

    /// Whether it says that chunks are lost, or snapshots damaged.
    pub(super) fn records_losses(&self) -> bool {
        let mut changes = self.body.shelf_changes.iter().cloned().flat_map(ShelfChange::decode);
        self.body.moved.iter().any(|each| each.is_lost)
            || changes.next().is_some_and(|change| !change.damaged.is_empty())
    }

    pub(crate) fn previous(&self) -> Result<Position> {
        Position::new(self.position.sequence.saturating_sub(1), &self.body.previous)
    }

    pub(crate) fn skipped(&self) -> Result<Position> {
        let sequence = self.position.sequence;
        Position::new(sequence & sequence.saturating_sub(1), &self.body.skip)
    }
}

pub(super) fn seal(
    host: &Host,
    keys: &Keys,
    sequence: u64,
    body: LogEntry,
) -> Result<(Entry, NewObject)> {
    let object = keys.seal_object(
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
pub(super) fn read(host: &Host, keys: &Keys, sequence: u64) -> Result<Entry> {
    let id = ObjectId::numbered(sequence);
    let part = host.read_whole(ObjectKind::LogEntry, id)?;
    let stored = StoredEntry::decode(part.payload.clone()).map_err(|_| ErrorCode::Damaged)?;
    let sealed = Part { payload: stored.ciphertext.clone(), ..part.clone() };
    let body = LogEntry::decode(keys.open_object(ObjectKind::LogEntry, id, &sealed)?)
        .map_err(|_| ErrorCode::Damaged)?;
    // Byte for byte, so that an entry has one digest and the host can change none of it.
    let expected = StoredEntry { outline: outline(&body), ..stored };
    require(expected.encode_to_vec() == part.payload, ErrorCode::Damaged)?;
    let position = position(sequence, part.key_generation, &part.salt, &part.payload);
    Ok(Entry { position, generation: Generation(part.key_generation), body })
}

/// The number of the last entry that the host admits to.
pub(super) fn last_sequence(host: &Host) -> Result<u64> {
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
pub(super) fn newest_readable(host: &Host, keys: &Keys, last: u64) -> Result<Option<Entry>> {
    // Only entries that can be read show how long the log is, so the host cannot make it endless.
    const MAX_LOST_AT_END: usize = 1024;
    let mut ends = (1..=last).rev().take(MAX_LOST_AT_END);
    ends.find_map(|sequence| unless_damaged(read(host, keys, sequence)).transpose()).transpose()
}
