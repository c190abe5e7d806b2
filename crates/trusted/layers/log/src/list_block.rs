//! One block of a list's index: a few bytes about each of up to 256 consecutive records.
//!
//! A block follows from the digest of its last record alone, and so is never out of date.

use alloc::{sync::Arc, vec::Vec};

use bytes::Bytes;
use sealstore_authority::Digest;
use sealstore_format::{LruBudget, Parser, Result, SnapshotId, WireWriter};
use sealstore_proto::{internal::ListRecord, limits::MIN_ID_DIGITS};

use crate::job_name::JobName;

/// Blocks end at the multiples of this, and at the head of the list.
pub(crate) const BLOCK_RECORDS: u64 = 1 << u8::BITS;

/// The start of a record's digest. To forge a record takes a second preimage of it.
pub(crate) type ShortDigest = [u8; 16];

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
    /// Which of the block's records has added it.
    pub(crate) offset: u8,
}

#[derive(Clone, Default)]
pub(crate) struct Block {
    /// The digest of the record before its first.
    pub(crate) previous: Bytes,
    /// Those of its records, the earliest first.
    pub(crate) digests: Vec<ShortDigest>,
    /// The snapshots that they add, in the same order.
    pub(crate) rows: Vec<IndexRow>,
    /// Each id that a record adds or changes, with that record's offset. It is sorted.
    mentions: Vec<(SearchKey, u8)>,
}

impl Block {
    /// The block of one record, which has this `offset` in its block and this digest.
    pub(crate) fn of(record: &ListRecord, offset: u8, digest: &[u8]) -> Self {
        let row = record.added.as_ref().and_then(|added| {
            let snapshot = added.snapshot.as_ref()?;
            Some(IndexRow {
                id: SearchKey::of_id(&snapshot.id),
                name: SearchKey::of_name(&snapshot.name),
                job: SearchKey::of_job(&JobName::of_snapshot(snapshot)),
                time: snapshot.time,
                is_imported: snapshot.imported,
                is_incomplete: snapshot.incomplete,
                is_partial: added.partial,
                offset,
            })
        });
        let ListRecord { purged, damaged, healed, retired, recurring, .. } = record;
        let changed = ([purged, damaged, healed, retired, recurring].into_iter().flatten())
            .chain(record.forgotten.iter().chain(&record.unforgotten).map(|it| &it.id))
            .chain(record.tags.iter().flat_map(|change| &change.snapshots))
            .chain(record.pin.iter().flat_map(|change| &change.snapshots));
        let keys = changed.map(|id| SearchKey::of_id(id)).chain(row.map(|row| row.id));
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

    /// The offsets of the records that may add or change a snapshot with this id, the latest first.
    pub(crate) fn mentions_of(&self, id: SearchKey) -> impl Iterator<Item = u8> {
        let end = self.mentions.partition_point(|(key, _)| *key <= id);
        let up_to = self.mentions.get(..end).unwrap_or_default().iter().rev();
        up_to.map_while(move |&(key, offset)| (key == id).then_some(offset))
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
            out.bytes(&[row.is_imported, row.is_incomplete, row.is_partial].map(u8::from));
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
