//! One block of a list's index: a few bytes about each of up to 256 consecutive records.
//!
//! A block follows from the digest of its last record alone, and so is never out of date.

use alloc::{sync::Arc, vec::Vec};

use bytes::Bytes;
use sealstore_authority::Digest;
use sealstore_format::{ErrorCode, LruBudget, Parser, Result, SnapshotId, WireWriter};
use sealstore_proto::{internal::ListRecord, limits::MIN_ID_DIGITS};

use crate::{job_name::JobName, list_head::is_replacement};

/// Blocks end at the multiples of this, and at the head of the list.
pub(crate) const BLOCK_RECORDS: u64 = 1 << u8::BITS;

/// The start of a record's digest. To forge a record takes a second preimage of it.
pub(crate) type ShortDigest = [u8; 16];

/// What it takes to read a single record, and to prove it.
#[derive(Clone, Copy)]
pub(crate) struct Address {
    pub(crate) place: u64,
    pub(crate) digest: ShortDigest,
}

/// The blocks that were used last, by the digest of their last record.
pub(crate) type BlockCache = LruBudget<Bytes, Arc<Block>>;

/// Four bytes that stand for an id, a name or a job. Others may have the same.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SearchKey(u32);

impl SearchKey {
    /// The key of every id that starts like `id`.
    pub fn of_id(id: &[u8]) -> Self {
        Self(u32::from_be_bytes(id.first_chunk().copied().unwrap_or_default()))
    }

    /// The key of every id whose hex digits start with `text`, unless that is too short or no id.
    pub fn of_id_prefix(text: &str) -> Option<Self> {
        let digits = text.get(..MIN_ID_DIGITS)?;
        let is_hex = text.bytes().all(|digit| digit.is_ascii_hexdigit());
        u32::from_str_radix(digits, 16).ok().filter(|_| is_hex).map(Self)
    }

    /// The key of a snapshot's name.
    pub fn of_name(name: &str) -> Self {
        Self::of_id(Digest::of(&[name.as_bytes()]).as_bytes())
    }

    /// The key of a job.
    pub fn of_job(job: &JobName) -> Self {
        Self::of_id(&job.digest())
    }

    pub(crate) fn least_id(self) -> SnapshotId {
        SnapshotId((u128::from(self.0) << 96).to_be_bytes())
    }
}

/// What the index has of a snapshot. No later record changes any of it.
#[derive(Clone, Copy)]
pub struct IndexRow {
    /// The key of its id.
    pub id: SearchKey,
    /// The key of its name.
    pub name: SearchKey,
    /// The key of its job.
    pub job: SearchKey,
    /// Its time.
    pub time: i64,
    /// It was imported.
    pub is_imported: bool,
    /// Its backup has left something out.
    pub is_incomplete: bool,
    /// It is an unlisted part of an upload.
    pub is_partial: bool,
    /// It is listed in the place of an earlier one, whose name and time it has.
    pub is_replacement: bool,
    /// Which of the block's records has added it.
    pub(crate) offset: u8,
}

impl IndexRow {
    /// The row of the snapshot that `record` adds, at this `offset` in its block.
    pub(crate) fn of(record: &ListRecord, offset: u8) -> Option<Self> {
        let added = record.added.as_ref()?;
        let snapshot = added.snapshot.as_ref()?;
        Some(Self {
            id: SearchKey::of_id(&snapshot.id),
            name: SearchKey::of_name(&snapshot.name),
            job: SearchKey::of_job(&JobName::of_snapshot(snapshot)),
            time: snapshot.time,
            is_imported: snapshot.imported,
            is_incomplete: snapshot.incomplete,
            is_partial: added.partial,
            is_replacement: is_replacement(record),
            offset,
        })
    }
}

#[derive(Clone, Default)]
pub(crate) struct Block {
    /// The digest of the record before its first.
    pub(crate) previous: Bytes,
    /// Those of its records, the earliest first.
    pub(crate) digests: Vec<ShortDigest>,
    /// The snapshots that they add, in the same order.
    pub(crate) rows: Vec<IndexRow>,
    /// Each id that a record changes and does not add, with that record's offset.
    pub(crate) mentions: Vec<(SearchKey, u8)>,
}

impl Block {
    /// The block of one record, which has this `offset` in its block and this digest.
    pub(crate) fn of(record: &ListRecord, offset: u8, digest: &[u8]) -> Self {
        let added = record.added.as_ref().and_then(|added| added.snapshot.as_ref());
        let row = IndexRow::of(record, offset);
        let ListRecord { purged, damaged, healed, retired, recurring, .. } = record;
        let changed = ([purged, damaged, healed, retired, recurring].into_iter().flatten())
            .chain(record.forgotten.iter().chain(&record.unforgotten).map(|it| &it.id))
            .chain(record.tags.iter().flat_map(|change| &change.snapshots))
            .chain(record.pin.iter().flat_map(|change| &change.snapshots))
            .chain(added.filter(|_| is_replacement(record)).map(|it| &it.replaces));
        let others = changed.filter(|id| added.is_none_or(|added| added.id != **id));
        let keys = others.map(|id| SearchKey::of_id(id));
        Self {
            previous: Bytes::copy_from_slice(&record.previous),
            digests: digest.first_chunk().copied().into_iter().collect(),
            mentions: keys.map(|key| (key, offset)).collect(),
            rows: row.into_iter().collect(),
        }
    }

    /// Joins consecutive parts of one block, which come the latest first.
    pub(crate) fn join(parts: Vec<Self>) -> Self {
        let mut parts = parts.into_iter().rev();
        let mut block = parts.next().unwrap_or_default();
        for part in parts {
            block.digests.extend(part.digests);
            block.rows.extend(part.rows);
            block.mentions.extend(part.mentions);
        }
        block.mentions.sort_unstable();
        block.mentions.dedup();
        block
    }

    /// The address of the record at `offset`, if the block's first is at `start`.
    pub(crate) fn address(&self, start: u64, offset: u8) -> Result<Address> {
        let digest = *self.digests.get(usize::from(offset)).ok_or(ErrorCode::Damaged)?;
        Ok(Address { place: start + u64::from(offset), digest })
    }

    /// The memory that it takes.
    pub(crate) fn bytes(&self) -> usize {
        size_of::<Self>()
            + self.digests.capacity() * size_of::<ShortDigest>()
            + self.rows.capacity() * size_of::<IndexRow>()
            + self.mentions.capacity() * size_of::<(SearchKey, u8)>()
    }

    /// Its length tells only how many snapshots it adds and changes, as the records' lengths do.
    pub(crate) fn write(&self, out: &mut WireWriter) {
        out.count(self.previous.len());
        out.bytes(&self.previous);
        out.count(self.digests.len());
        out.bytes(self.digests.as_flattened());
        out.count(self.rows.len());
        for row in &self.rows {
            [row.id, row.name, row.job].iter().for_each(|key| out.bytes(&key.0.to_be_bytes()));
            out.bytes(&row.time.to_be_bytes());
            let flags = [row.is_imported, row.is_incomplete, row.is_partial, row.is_replacement];
            out.bytes(&flags.map(u8::from));
            out.bytes(&[row.offset]);
        }
        out.count(self.mentions.len());
        for (key, offset) in &self.mentions {
            out.bytes(&key.0.to_be_bytes());
            out.bytes(&[*offset]);
        }
    }

    pub(crate) fn parse(parser: &mut Parser<'_>) -> Result<Self> {
        let key = |parser: &mut Parser<'_>| parser.bytes().map(u32::from_be_bytes).map(SearchKey);
        let byte = |parser: &mut Parser<'_>| parser.bytes().map(u8::from_be_bytes);
        let row = |parser: &mut Parser<'_>| {
            Ok(IndexRow {
                id: key(parser)?,
                name: key(parser)?,
                job: key(parser)?,
                time: i64::from_be_bytes(parser.bytes()?),
                is_imported: byte(parser)? != 0,
                is_incomplete: byte(parser)? != 0,
                is_partial: byte(parser)? != 0,
                is_replacement: byte(parser)? != 0,
                offset: byte(parser)?,
            })
        };
        Ok(Self {
            previous: counted(parser, byte)?.into(),
            digests: counted(parser, |parser| parser.bytes())?,
            rows: counted(parser, row)?,
            mentions: counted(parser, |parser| Ok((key(parser)?, byte(parser)?)))?,
        })
    }
}

/// Reads a count, and so many items.
fn counted<T>(
    parser: &mut Parser<'_>,
    item: impl Fn(&mut Parser<'_>) -> Result<T>,
) -> Result<Vec<T>> {
    (0..parser.number(usize::MAX)?).map(|_| item(parser)).collect()
}
