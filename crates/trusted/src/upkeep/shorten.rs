//! Shortens the log: restates what is still true, and deletes the entries before that.

use alloc::{vec, vec::Vec};
use core::mem;

use prost::Message;
use sealstore_proto::{
    internal::{ObjectKind, Placement, Restatement, ShelfChange, ShelfHead},
    v1::UpkeepStage,
};

use super::{
    keeper::{Keeper, Purpose},
    ledger::Scan,
    pace::READ_EFFORT,
};
use crate::{
    ErrorCode, Result, directory,
    host::object_name,
    ids::{ObjectId, TenantId},
    keys::Generation,
    log::{
        Change, Entry, PAGE_PRINTS, Position, ShelfScan, Shelved, TRAIL_PAGE_BYTES, UNKNOWN_PRINT,
    },
    read::Table,
    store::Store,
};

/// An entry is a file, and takes a block at least.
const ENTRY_BYTES: u64 = 4096;
/// Roughly what restating takes for each, beyond a snapshot's description.
const SNAPSHOT_BYTES: u64 = 150;
const CONTAINER_BYTES: u64 = 100;
const CHUNK_BYTES: u64 = 2;
/// A log that is no longer than this is left alone.
const MIN_LOG_BYTES: u64 = 64 * ENTRY_BYTES;
/// A shelf is restated in one entry, which has to fit in a message.
const MAX_SHELF_BYTES: usize = 24 << 20;
const SHELF_ATTEMPTS: usize = 8;
/// So that an index that is being rebuilt takes no more from one entry than uploads give it.
const RESTATED_CHUNKS: usize = 16 << 10;
const RESTATED_CONTAINERS: usize = 1024;
const REMOVED_AT_ONCE: u32 = 1024;

/// What a run has seen of the log since its base.
pub(super) struct Past {
    pub(super) base: u64,
    /// The prints of its entries, for the trail.
    pub(super) prints: Vec<u8>,
    bytes: u64,
    /// What restating the snapshots would take.
    snapshot_bytes: u64,
    has_purges: bool,
    oldest_generation: Option<Generation>,
}

impl Past {
    pub(super) fn new(store: &Store) -> Self {
        let (prints, bytes, snapshot_bytes, has_purges, oldest_generation) = Default::default();
        Self {
            base: store.log.base(),
            prints,
            bytes,
            snapshot_bytes,
            has_purges,
            oldest_generation,
        }
    }

    pub(super) fn add(&mut self, entry: &Entry) {
        self.prints.extend(entry.position.print());
        self.bytes += ENTRY_BYTES.max(entry.body.encoded_len() as u64);
        self.oldest_generation.get_or_insert(entry.generation);
        let first = entry.body.shelf_changes.first().cloned();
        self.has_purges |= first
            .and_then(|it| ShelfChange::decode(it).ok())
            .is_some_and(|it| !it.purged.is_empty());
    }

    pub(super) fn keep(&mut self, shelved: &Shelved) {
        self.snapshot_bytes += SNAPSHOT_BYTES + shelved.snapshot.encoded_len() as u64;
    }
}

impl Keeper {
    /// Does so if that halves the log, takes it out from under an exposed key, or if it `erases`
    /// and the log still describes purged snapshots.
    pub(super) async fn shorten_log(&mut self, erases: bool) -> Result<()> {
        if self.pace.is_dry_run {
            return Ok(());
        }
        let (Past { bytes, snapshot_bytes, has_purges, oldest_generation, .. }, keys) =
            (&self.past, self.store.keys());
        let totals = self.store.log.totals();
        let restated_bytes = snapshot_bytes
            + totals.containers * CONTAINER_BYTES
            + totals.chunks * CHUNK_BYTES
            + self.store.trail().len().saturating_sub(1) as u64 * TRAIL_PAGE_BYTES as u64
            + self.shelves.len() as u64 * ENTRY_BYTES;
        let is_exposed = oldest_generation.is_some_and(|oldest| keys.is_outlived(oldest));
        if *bytes > 2 * restated_bytes + MIN_LOG_BYTES || is_exposed || (erases && *has_purges) {
            self.pace.begin(UpkeepStage::ShorteningLog, totals.containers).await;
            self.restate().await?;
        }
        self.remove_entries().await
    }

    /// Until its last entry, nothing that this appends changes what the log says.
    async fn restate(&mut self) -> Result<()> {
        let base = self.begin_restating()?;
        for head in self.store.log.moment().2 {
            if !self.restate_shelf(TenantId::try_from(&head.tenant)?).await? {
                return Ok(());
            }
        }
        self.end_restating(base).await
    }

    /// Appends the entry that is to become the base, and returns its number.
    pub(super) fn begin_restating(&mut self) -> Result<u64> {
        let base = self.append(Change { summarises: true, ..Default::default() })?.sequence;
        while self.position.sequence + 1 < base {
            self.read_entry()?;
        }
        Ok(base)
    }

    /// Restates all but the shelves, and then makes `base` the base.
    pub(super) async fn end_restating(&mut self, base: u64) -> Result<()> {
        self.restate_places(base).await?;
        let trail = self.restate_trail(base)?;
        self.append(Change { base: Some((base, trail)), ..Default::default() })?;
        self.store.writer().checkpoint().ok();
        Ok(())
    }

    /// Returns false for a shelf that is too long, or never holds still.
    async fn restate_shelf(&mut self, tenant: TenantId) -> Result<bool> {
        let (mut records, mut bytes, mut read) = (Vec::new(), 0, None::<ShelfHead>);
        for _ in 0..SHELF_ATTEMPTS {
            let mut head = self.store.log.shelf(tenant);
            // If snapshots were only added, those are all that there is to read.
            match read.filter(|read| read.edits == head.edits) {
                Some(read) => head.first = read.records,
                None => (records, bytes) = (Vec::new(), 0),
            }
            let (mut scan, known) = (ShelfScan::from(tenant, &head), records.len());
            while scan.remaining() > 0 {
                for record in scan.next_page(&self.store)?.iter().map(Shelved::restated) {
                    bytes += record.encoded_len();
                    records.push(record);
                }
                if bytes > MAX_SHELF_BYTES {
                    return Ok(false);
                }
                if known == 0 {
                    self.pace.spend(READ_EFFORT).await;
                }
            }
            records.get_mut(known..).unwrap_or_default().reverse();
            let writer = self.store.writer();
            if self.store.log.shelf(tenant).records == head.records {
                records.insert(0, ShelfChange { restarts: true, ..Default::default() });
                return writer
                    .append(Change { shelf: Some((tenant, records)), ..Default::default() })
                    .map(|()| true);
            }
            read = Some(head);
        }
        Ok(false)
    }

    async fn restate_places(&mut self, base: u64) -> Result<()> {
        let (mut scan, mut placements, mut chunks) = (Scan::default(), Vec::new(), 0);
        while let Some(containers) = self.ledger.containers(&mut scan, |_| true)? {
            for (id, container) in containers {
                let (table, mut ids) = (self.table(id, &container)?, Vec::new());
                let records = table.as_deref().map(Table::records).unwrap_or_default();
                for record in records {
                    ids.extend(self.is_in_force(id, record)?.then_some(record.row.id));
                }
                chunks += records.len();
                placements.push(Placement {
                    has_waste: container.has_waste,
                    ..directory::placement(Some(container.name(id)), ids)
                });
                if chunks >= RESTATED_CHUNKS || placements.len() >= RESTATED_CONTAINERS {
                    self.restate_some(base, mem::take(&mut placements))?;
                    chunks = 0;
                }
                self.pace.advance(1);
                self.pace.spend(READ_EFFORT + 256 * records.len()).await;
            }
        }
        self.restate_some(base, placements)?;
        let mut page = 0;
        while let Some(lost) = self.as_lost(&mut page, |_, home| home.is_lost).await? {
            self.restate_some(base, lost)?;
        }
        Ok(())
    }

    fn restate_some(&self, base: u64, placements: Vec<Placement>) -> Result<()> {
        self.append_restatement(Restatement { base, placements, ..Default::default() }).map(drop)
    }

    fn restate_trail(&mut self, base: u64) -> Result<Vec<Position>> {
        let (mut prints, mut pages) = (Vec::new(), Vec::new());
        let (store, base_before) = (self.store.clone(), self.past.base);
        let (is_rebuild, mut trail) = (self.purpose == Purpose::Rebuild, store.trail().into_iter());
        let earlier = (1..base_before).step_by(PAGE_PRINTS).map(|first| {
            match trail.next().map_or(Err(ErrorCode::Damaged), |at| store.trail_page(at)) {
                // The page was in a lost entry. A client whose last visit the core does not remember
                // either is told of a rollback.
                Err(ErrorCode::Damaged) if is_rebuild => Ok((first..base_before)
                    .take(PAGE_PRINTS)
                    .flat_map(|sequence| {
                        store.log.remembered_print(sequence).unwrap_or(UNKNOWN_PRINT)
                    })
                    .collect()),
                page => page,
            }
        });
        for more in earlier.chain([Ok(mem::take(&mut self.past.prints).into())]) {
            prints.extend(more?);
            while prints.len() > TRAIL_PAGE_BYTES {
                let trail_page = prints.drain(..TRAIL_PAGE_BYTES).collect();
                pages.push(self.append_restatement(Restatement {
                    base,
                    trail_page,
                    placements: vec![],
                })?);
            }
        }
        pages.push(self.append_restatement(Restatement {
            base,
            trail_page: prints.into(),
            placements: vec![],
        })?);
        Ok(pages)
    }

    fn append_restatement(&self, restatement: Restatement) -> Result<Position> {
        self.append(Change { restatement: Some(restatement), ..Default::default() })
    }

    /// Also what an earlier run was stopped from removing.
    pub(super) async fn remove_entries(&mut self) -> Result<()> {
        let (host, kind) = (&self.store.host, ObjectKind::LogEntry);
        let mut below = Some(ObjectId::numbered(self.store.log.base()));
        while let Some(ids) = host.next_listed(kind, &mut below, REMOVED_AT_ONCE)? {
            host.remove(ids.into_iter().map(|id| object_name(kind, id)).collect())?;
            self.pace.spend(usize::MAX).await;
        }
        Ok(())
    }
}
