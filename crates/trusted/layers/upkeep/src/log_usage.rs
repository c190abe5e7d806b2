//! Measures the log, to tell whether shortening it would pay.

use alloc::vec::Vec;

use prost::Message;
use sealstore_format::{Generation, Parser, Result, WireWriter};
use sealstore_log::{Entry, History, Log, TRAIL_PAGE_BYTES};
use sealstore_proto::internal::ListRecord;

/// An entry is a file, and takes a block at least.
const ENTRY_BYTES: u64 = 4096;
/// Roughly what restating takes for a container and for a chunk.
const CONTAINER_BYTES: u64 = 100;
const CHUNK_BYTES: u64 = 2;
/// A log that is no longer than this is left alone.
const MIN_LOG_BYTES: u64 = 64 * ENTRY_BYTES;

/// What upkeep has seen of the log since its base.
#[derive(Default)]
pub(crate) struct LogUsage {
    pub(crate) base: u64,
    /// The digest prefixes of its entries, for the trail. They are there only while it is restated.
    pub(crate) prefixes: Vec<u8>,
    bytes: u64,
    /// What restating the snapshots would take.
    pub(crate) snapshot_bytes: u64,
    has_purges: bool,
    oldest_generation: Option<Generation>,
}

impl LogUsage {
    pub(crate) fn since(base: u64) -> Self {
        Self { base, ..Default::default() }
    }

    pub(crate) fn add(&mut self, entry: &Entry) {
        self.bytes += ENTRY_BYTES.max(entry.body.encoded_len() as u64);
        self.oldest_generation.get_or_insert(entry.generation);
        let first = entry.body.list_records.first().cloned().map(ListRecord::decode);
        self.has_purges |= matches!(first, Some(Ok(record)) if !record.purged.is_empty());
    }

    /// Writes what the next run needs of it.
    pub(crate) fn write(&self, out: &mut WireWriter) {
        out.number(self.base);
        out.number(self.bytes);
        out.number(self.has_purges);
        out.number(self.oldest_generation.map_or(0, |oldest| oldest.0));
    }

    pub(crate) fn parse(parser: &mut Parser<'_>) -> Result<Self> {
        Ok(Self {
            base: parser.number(u64::MAX)?,
            bytes: parser.number(u64::MAX)?,
            has_purges: parser.flag()?,
            oldest_generation: Some(Generation(parser.number(u32::MAX)?)).filter(|it| it.0 > 0),
            ..Default::default()
        })
    }

    /// Whether restating a log with so many snapshot `lists` would halve it, or take it out from
    /// under an exposed key, or remove purged snapshots from it when the run `erases`.
    pub(crate) fn is_worth_shortening(&self, log: &Log, lists: usize, erases: bool) -> bool {
        let (totals, keys) = (log.totals(), log.keys());
        let restated_bytes = self.snapshot_bytes
            + totals.containers * CONTAINER_BYTES
            + totals.chunks * CHUNK_BYTES
            + History(log).trail().len().saturating_sub(1) as u64 * TRAIL_PAGE_BYTES as u64
            + lists as u64 * ENTRY_BYTES;
        self.bytes > 2 * restated_bytes + MIN_LOG_BYTES
            || self.oldest_generation.is_some_and(|oldest| keys.is_exposed_and_replaced(oldest))
            || (erases && self.has_purges)
    }
}
