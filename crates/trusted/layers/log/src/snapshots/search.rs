//! Finds snapshots through a list's index, and reads only the records that concern them.
//!
//! Where that would take too much reading or memory, the search goes on as a scan. So it never costs
//! more than a few scans.

use alloc::{
    boxed::Box,
    collections::{BTreeSet, VecDeque},
    sync::Arc,
    vec::{self, Vec},
};

use sealstore_format::{ErrorCode, Result, SnapshotId, TenantId};
use sealstore_proto::internal::{ListHead, ListRecord};

use super::{
    chain::{Chain, mending_catalog},
    family::{FamilyReader, ids_of},
    fold::ListFold,
    index::Blocks,
    info::SnapshotInfo,
};
use crate::{
    list_block::{Block, IndexRow, SearchKey},
    log::Log,
};

/// Yields some of a tenant's snapshots, in the order and the state that a
/// [`ListScan`](super::scan::ListScan) gives them. The caller must not have the log's writer.
pub struct ListSearch<'a> {
    log: &'a Log,
    state: SearchState,
}

impl<'a> ListSearch<'a> {
    /// Searches the snapshot list as it is now.
    pub fn new(log: &'a Log, tenant: TenantId) -> Self {
        Self::at(log, tenant, &log.list(tenant))
    }

    /// Searches the snapshot list as it was when `head` was its head.
    pub fn at(log: &'a Log, tenant: TenantId, head: &ListHead) -> Self {
        Self { log, state: SearchState::at(log, tenant, head) }
    }

    /// The next snapshot whose row `is_wanted`. An original and its replacements come together if
    /// one of them is wanted. Others may come too, so the caller has to look at what it gets. Each
    /// row is shown once, in the order of the records, so it may be shown well before its snapshot
    /// is due.
    ///
    /// It fails with `Conflict` if the list has been rewritten meanwhile.
    pub fn next(
        &mut self,
        is_wanted: impl FnMut(&IndexRow) -> bool,
    ) -> Result<Option<SnapshotInfo>> {
        self.state.next(self.log, is_wanted)
    }
}

/// How far a search has got.
pub struct SearchState {
    /// Absent once the scan has taken over.
    lookup: Option<Box<Lookup>>,
    scan: Scan,
    found: Found,
}

impl SearchState {
    /// The start of a search of the list as it was when `head` was its head.
    pub fn at(log: &Log, tenant: TenantId, head: &ListHead) -> Self {
        let (blocks, families) = (Blocks::at(tenant, head), FamilyReader::at(log, tenant, head));
        let lookup = Lookup { blocks, start: 0, block: Arc::default(), rows_left: 0, families };
        let scan = Scan {
            tenant,
            first: head.first,
            chain: Chain::since(tenant, head, head.first),
            page: Vec::new().into_iter(),
            fold: ListFold::default(),
            due: None,
        };
        Self { lookup: Some(lookup.into()), scan, found: Found::default() }
    }

    /// Like [`ListSearch::next`], for a search that outlives its borrow of the log.
    pub fn next(
        &mut self,
        log: &Log,
        mut is_wanted: impl FnMut(&IndexRow) -> bool,
    ) -> Result<Option<SnapshotInfo>> {
        while self.found.ready.is_empty() {
            let step = match &mut self.lookup {
                Some(lookup) => lookup.step(log, &mut self.found, &mut is_wanted)?,
                None => self.scan.step(log, &mut self.found, &mut is_wanted)?,
            };
            match step {
                Step::GoesOn => {}
                Step::NeedsScan { due } => (self.lookup, self.scan.due) = (None, due),
                Step::Ended => break,
            }
        }
        Ok(self.found.ready.pop_front())
    }
}

enum Step {
    GoesOn,
    /// The index cannot give the wanted snapshot that the record at this place adds.
    NeedsScan {
        due: Option<u64>,
    },
    Ended,
}

#[derive(Default)]
struct Found {
    ready: VecDeque<SnapshotInfo>,
    /// A replacement is listed beside its original, so it has to wait for that.
    awaited: BTreeSet<SnapshotId>,
}

impl Found {
    fn awaits(&self, key: SearchKey) -> bool {
        !self.awaited.is_empty()
            && (self.awaited.range(key.least_id()..).next())
                .is_some_and(|id| SearchKey::of_id(&id.0) == key)
    }

    /// Notes that the snapshot which `record` adds is wanted, and so is any that it replaces.
    fn want(&mut self, record: &ListRecord) -> Result<()> {
        let (id, replaced) = ids_of(record)?.ok_or(ErrorCode::Damaged)?;
        self.awaited.remove(&id);
        self.awaited.extend(replaced);
        Ok(())
    }
}

/// The way through the index.
struct Lookup {
    blocks: Blocks,
    /// The place of the first record of `block`.
    start: u64,
    block: Arc<Block>,
    /// How many of its rows are still to be looked at.
    rows_left: usize,
    families: FamilyReader,
}

impl Lookup {
    fn step(
        &mut self,
        log: &Log,
        found: &mut Found,
        mut is_wanted: impl FnMut(&IndexRow) -> bool,
    ) -> Result<Step> {
        for row in self.block.rows.get(..self.rows_left).unwrap_or_default().iter().rev() {
            self.rows_left -= 1;
            self.families.changes.pass(row.id);
            if !is_wanted(row) && !found.awaits(row.id) {
                continue;
            }
            let address = self.block.address(self.start, row.offset)?;
            let needs_scan = Step::NeedsScan { due: Some(address.place) };
            let Some(record) = self.families.record(log, address)? else { return Ok(needs_scan) };
            found.want(&record)?;
            if !row.is_replacement {
                let Some(family) = self.families.family(log, record)? else {
                    return Ok(needs_scan);
                };
                found.ready = family;
            }
            return Ok(Step::GoesOn);
        }
        let Some((start, block)) = self.blocks.next(log)? else {
            // Only a scan finds the replacements whose original is lost.
            let is_done = found.awaited.is_empty();
            return Ok(if is_done { Step::Ended } else { Step::NeedsScan { due: None } });
        };
        self.families.changes.add(start, &block)?;
        (self.start, self.rows_left, self.block) = (start, block.rows.len(), block);
        Ok(Step::GoesOn)
    }
}

/// The way through all the records, from the head on.
struct Scan {
    tenant: TenantId,
    first: u64,
    chain: Chain,
    page: vec::IntoIter<ListRecord>,
    fold: ListFold,
    /// The place of the row at which the index was given up, unless it has shown them all.
    due: Option<u64>,
}

impl Scan {
    fn step(
        &mut self,
        log: &Log,
        found: &mut Found,
        mut is_wanted: impl FnMut(&IndexRow) -> bool,
    ) -> Result<Step> {
        if let Some(record) = self.page.next() {
            let place = Some(record.place);
            let is_taken = place == self.due
                || (place < self.due
                    && IndexRow::of(&record, 0)
                        .is_some_and(|row| is_wanted(&row) || found.awaits(row.id)));
            if is_taken {
                found.want(&record)?;
            }
            self.fold.take(record)?;
            found.ready.extend(self.fold.ready.drain(..).filter(|_| is_taken));
        } else if self.chain.remaining() > 0 {
            let page = mending_catalog(log, self.tenant, self.first, || self.chain.next_page(log))?;
            self.page = page.into_iter();
        } else {
            self.fold.finish();
            found.ready.append(&mut self.fold.ready);
            return Ok(Step::Ended);
        }
        Ok(Step::GoesOn)
    }
}
