//! Where the blocks of a list's index come from: from memory, from the catalog, or from the records.
//!
//! The catalog holds each full block, encrypted under the newest key together with the digest of its
//! last record. The head names that digest for the last block, and each block for the one before.
//! So the host can withhold a block, which costs time, but it cannot pass off another.

use alloc::{sync::Arc, vec, vec::Vec};
use core::ops::Range;

use bytes::Bytes;
use prost::Message;
use sealstore_format::{ErrorCode, Parser, Result, TenantId, WireWriter};
use sealstore_keys::Token;
use sealstore_proto::internal::{
    CatalogRecord, ListHead, ListRecord, LogEntry, Staging, UpdateCatalog,
};

use super::chain::{Chain, mending_catalog};
use crate::{
    list_block::{BLOCK_RECORDS, Block, IndexRow},
    list_links::era_of,
    log::Log,
};

/// Goes through the blocks of a list, the latest first.
pub(super) struct Blocks {
    tenant: TenantId,
    /// The places of the records whose blocks are still to come.
    unread: Range<u64>,
    /// The digest of the last of those records.
    digest: Bytes,
}

impl Blocks {
    pub(super) fn at(tenant: TenantId, head: &ListHead) -> Self {
        Self { tenant, unread: head.first..head.records, digest: head.digest.clone() }
    }

    /// The next block, and the place of its first record. The caller must not have the writer.
    pub(super) fn next(&mut self, log: &Log) -> Result<Option<(u64, Arc<Block>)>> {
        if self.unread.is_empty() {
            return Ok(None);
        }
        let block = match self.known(log) {
            Some(block) => block,
            None => {
                let made = mending_catalog(log, self.tenant, self.unread.start, || self.make(log))?;
                // Storing it only saves time, so a reader does not wait for the writer.
                if let Some(_writing) = self.is_full().then(|| log.writing.try_lock()).flatten() {
                    self.store(log, &made).ok();
                }
                made
            }
        };
        Ok(Some((self.pass(&block), block)))
    }

    /// The place of the next block's first record.
    fn start(&self) -> u64 {
        (self.number() * BLOCK_RECORDS).max(self.unread.start)
    }

    fn number(&self) -> u64 {
        self.unread.end.saturating_sub(1) / BLOCK_RECORDS
    }

    fn is_full(&self) -> bool {
        self.unread.end.is_multiple_of(BLOCK_RECORDS)
    }

    /// Moves on past the next block, and returns the place of its first record.
    fn pass(&mut self, block: &Block) -> u64 {
        (self.unread.end, self.digest) = (self.start(), block.previous.clone());
        self.unread.end
    }

    fn known(&self, log: &Log) -> Option<Arc<Block>> {
        let stored = || {
            let keys = log.keys();
            let found = log.host.read_catalog(keys.list_index_tag(self.tenant), self.number(), 1);
            let plaintext = keys.decrypt_token(Token::ListBlock, found.ok()?.first()?).ok()?;
            let block = Block::parse(&mut Parser::new(plaintext.strip_suffix(&*self.digest)?));
            Some(self.remember(log, block.ok()?))
        };
        log.list_blocks.get(&self.digest).or_else(|| self.is_full().then(stored)?)
    }

    /// Makes the next block from its records.
    fn make(&self, log: &Log) -> Result<Arc<Block>> {
        let (start, mut parts) = (self.start(), Vec::new());
        let mut chain = Chain::new(self.tenant, start..self.unread.end, self.digest.clone());
        'reading: while chain.remaining() > 0 {
            let mut digest = chain.expected.clone();
            for record in chain.next_page(log)? {
                // The list may have ended here at an earlier search.
                if let Some(earlier) = log.list_blocks.get(&digest) {
                    parts.push(Block::clone(&earlier));
                    break 'reading;
                }
                let offset = record.place.checked_sub(start).and_then(|it| it.try_into().ok());
                parts.push(Block::of(&record, offset.ok_or(ErrorCode::Damaged)?, &digest));
                digest = record.previous;
            }
        }
        Ok(self.remember(log, Block::join(parts)))
    }

    fn remember(&self, log: &Log, block: Block) -> Arc<Block> {
        let bytes = block.bytes();
        log.list_blocks.insert(Bytes::copy_from_slice(&self.digest), Arc::new(block), bytes)
    }

    /// Puts the next block in the catalog. The caller has the writer, so the cursor holds still.
    fn store(&self, log: &Log, block: &Block) -> Result<()> {
        let (host, keys, mut out) = (&log.host, log.keys(), WireWriter::default());
        block.write(&mut out);
        out.bytes(&self.digest);
        let records = vec![CatalogRecord {
            list: keys.list_index_tag(self.tenant),
            place: self.number(),
            record: keys.encrypt_token(host, Token::ListBlock, &out.finish())?,
            is_first: false,
        }];
        let cursor = host.cursors()?.catalog;
        host.update_catalog(UpdateCatalog { cursor, records, ..Default::default() })
    }
}

/// Calls `visit` with each row of a list's index, the latest first, until it returns false. The rows
/// of forgotten and purged snapshots are among them. The caller must not have the writer.
pub fn visit_index(
    log: &Log,
    tenant: TenantId,
    head: &ListHead,
    mut visit: impl FnMut(&IndexRow) -> bool,
) -> Result<()> {
    let mut blocks = Blocks::at(tenant, head);
    while blocks.next(log)?.is_some_and(|(_, block)| block.rows.iter().rev().all(&mut visit)) {}
    Ok(())
}

/// Stores the blocks that the `records` just appended have filled. The caller has the writer.
pub(crate) fn store_filled_blocks(log: &Log, records: &[Bytes]) -> Result<()> {
    let Some(Ok(first)) = records.first().cloned().map(ListRecord::decode) else { return Ok(()) };
    let tenant = TenantId::try_from(&first.tenant)?;
    let list = log.list(tenant);
    let head = list.staged.as_deref().filter(|_| first.staging() != Staging::None).unwrap_or(&list);
    let mut blocks = Blocks::at(tenant, head);
    while !blocks.unread.is_empty()
        && blocks.unread.end / BLOCK_RECORDS > first.place / BLOCK_RECORDS
    {
        let block = blocks.make(log)?;
        if blocks.is_full() {
            blocks.store(log, &block)?;
        }
        blocks.pass(&block);
    }
    Ok(())
}

/// What the catalog has to get for the list records of `entry`.
pub(crate) fn catalog_records(log: &Log, entry: &LogEntry) -> Result<Vec<CatalogRecord>> {
    let (keys, mut all) = (log.keys(), Vec::new());
    // The catalog removes what comes before a record, so an empty one stands in front of what stays.
    let clear_before = |list, place: u64| {
        Some(CatalogRecord {
            list,
            place: place.checked_sub(1)?,
            record: Bytes::new(),
            is_first: true,
        })
    };
    for encoded in &entry.list_records {
        let change = ListRecord::decode(encoded.clone()).map_err(|_| ErrorCode::Damaged)?;
        let (tenant, place) = (TenantId::try_from(&change.tenant)?, change.place);
        let record = keys.encrypt_token(&log.host, Token::CatalogRecord, encoded)?;
        let list = keys.list_tag(tenant);
        if change.staging() == Staging::Ends {
            all.extend(clear_before(list.clone(), era_of(place)));
            all.extend(clear_before(keys.list_index_tag(tenant), era_of(place) / BLOCK_RECORDS));
        } else if change.restarts {
            all.extend(clear_before(keys.list_index_tag(tenant), place / BLOCK_RECORDS));
        }
        all.push(CatalogRecord { list, place, record, is_first: change.restarts });
    }
    Ok(all)
}
