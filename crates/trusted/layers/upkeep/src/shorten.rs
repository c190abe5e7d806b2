//! Shortens the log: restates what is still true, and deletes the entries before that.

use alloc::vec::Vec;
use core::mem;

use sealstore_format::{ErrorCode, ObjectId, Result, TenantId, placement, require};
use sealstore_log::{
    Change, History, ListScan, PAGE_PREFIXES, Position, TRAIL_PAGE_BYTES, UNKNOWN_PREFIX,
    has_many_amendments,
};
use sealstore_proto::{
    internal::{ObjectKind, Placement, Restatement},
    v1::UpkeepStage,
};

use crate::{
    ledger::Scan,
    log_usage::LogUsage,
    losses::as_lost,
    progress::READ_EFFORT,
    restate_list::NewList,
    run::{Purpose, RunState, Tables, records_of},
};

/// An index that is being rebuilt should take no more from one entry than uploads give it.
const RESTATED_CHUNKS: usize = 16 << 10;
const RESTATED_CONTAINERS: usize = 1024;
const REMOVED_AT_ONCE: u32 = 1024;

/// Shortens the log if that pays, if a list needs room for amendments, or if it `erases` and the
/// log still describes purged snapshots.
pub(crate) async fn shorten_log(run: &mut RunState, erases: bool) -> Result<()> {
    if run.progress.is_dry_run {
        return Ok(());
    }
    if run.lists.iter().any(has_many_amendments)
        || run.log_usage.is_worth_shortening(&run.cx.log, run.lists.len(), erases)
    {
        run.progress.begin(UpkeepStage::ShorteningLog, run.cx.log.totals().containers).await;
        restate(run).await?;
    }
    remove_entries(run).await
}

/// Until its last entry, nothing that this appends changes what the log says.
async fn restate(run: &mut RunState) -> Result<()> {
    let begun = begin_restating(run)?;
    // Entries from a fork of the log would leave containers out of the restatement.
    require(History(&run.cx.log).entry_after(run.position)?.position == begun, ErrorCode::Damaged)?;
    let base = begun.sequence;
    // This tells a later run that the entries from here on change nothing, should this one be stopped.
    run.bookmark.shortening = Some(begun);
    run.save();
    read_prefixes(run).await?;
    for tenant in run.cx.log.totals_and_lists().2.into_iter().map(|head| head.tenant) {
        restate_list(run, TenantId::try_from(&tenant)?).await?;
    }
    end_restating(run, base).await?;
    run.log_usage = LogUsage::since(base);
    run.catch_up().await?;
    run.save();
    Ok(())
}

/// Reads the entries that are about to go once more, since the ledger has no room for their digests.
async fn read_prefixes(run: &mut RunState) -> Result<()> {
    let mut position = History(&run.cx.log).start()?;
    while position.sequence < run.position.sequence {
        position = History(&run.cx.log).entry_after(position)?.position;
        run.log_usage.prefixes.extend(position.prefix());
        run.progress.spend(READ_EFFORT).await;
    }
    require(position == run.position, ErrorCode::Damaged)
}

/// Appends the entry that is to become the base, and reads the log up to it.
pub(crate) fn begin_restating(run: &mut RunState) -> Result<Position> {
    let base = run.append(Change { summarises: true, ..Default::default() })?;
    while run.position.sequence + 1 < base.sequence {
        run.read_entry()?;
    }
    Ok(base)
}

/// Restates all but the lists, and then makes `base` the base.
pub(crate) async fn end_restating(run: &mut RunState, base: u64) -> Result<()> {
    restate_places(run, base).await?;
    let trail = restate_trail(run, base)?;
    if run.purpose != Purpose::Rebuild {
        // If the host's last inventory is from before the base, its next has to start from nothing.
        run.cx.log.look_before_deleting();
    }
    run.append(Change { base: Some((base, trail)), ..Default::default() })?;
    run.cx.log.writer().checkpoint().ok();
    Ok(())
}

async fn restate_list(run: &mut RunState, tenant: TenantId) -> Result<()> {
    let head = run.cx.log.list(tenant);
    let (mut scan, mut list) = (ListScan::at(tenant, &head), NewList::new(&run.cx.log, tenant));
    while scan.remaining() > 0 {
        scan.next_page(&run.cx.log)?.iter().try_for_each(|info| list.add_earlier(info))?;
        run.progress.spend(READ_EFFORT).await;
    }
    list.replace(run, &head).await
}

async fn restate_places(run: &mut RunState, base: u64) -> Result<()> {
    let of = |placements| Restatement { base, placements, ..Default::default() };
    let (mut scan, mut placements, mut chunks) = (Scan::default(), Vec::new(), 0);
    while let Some(containers) = run.ledger.containers(&mut scan, |_| true)? {
        let mut tables = Tables::of(containers);
        while let Some((id, container, table)) = tables.next(run)? {
            let (records, mut ids) = (records_of(&table), Vec::new());
            for record in records {
                ids.extend(run.is_in_force(id, record)?.then_some(record.row.id));
            }
            chunks += records.len();
            let placed = placement(Some(container.name(id)), ids);
            placements.push(Placement { has_waste: container.has_waste, ..placed });
            if chunks >= RESTATED_CHUNKS || placements.len() >= RESTATED_CONTAINERS {
                append_restatement(run, of(mem::take(&mut placements)))?;
                chunks = 0;
            }
            run.progress.finish_item(READ_EFFORT + 256 * records.len()).await;
        }
    }
    append_restatement(run, of(placements))?;
    let mut page = 0;
    while let Some(lost) = as_lost(run, &mut page, |_, home| home.is_lost).await? {
        append_restatement(run, of(lost))?;
    }
    Ok(())
}

fn append_restatement(run: &RunState, restatement: Restatement) -> Result<Position> {
    run.append(Change { restatement: Some(restatement), ..Default::default() })
}

fn restate_trail(run: &mut RunState, base: u64) -> Result<Vec<Position>> {
    let of = |trail_page| Restatement { base, trail_page, ..Default::default() };
    let (mut prefixes, mut pages) = (Vec::new(), Vec::new());
    let (cx, base_before) = (run.cx.clone(), run.log_usage.base);
    let is_rebuild = run.purpose == Purpose::Rebuild;
    let mut trail = History(&cx.log).trail().into_iter();
    let earlier = (1..base_before).step_by(PAGE_PREFIXES).map(|first| {
        match trail.next().map_or(Err(ErrorCode::Damaged), |at| History(&cx.log).trail_page(at)) {
            // The page was in a lost entry. A client whose last visit the core does not remember
            // either is told of a rollback.
            Err(ErrorCode::Damaged) if is_rebuild => Ok((first..base_before)
                .take(PAGE_PREFIXES)
                .flat_map(|sequence| cx.log.remembered_prefix(sequence).unwrap_or(UNKNOWN_PREFIX))
                .collect()),
            page => page,
        }
    });
    for more in earlier.chain([Ok(mem::take(&mut run.log_usage.prefixes).into())]) {
        prefixes.extend(more?);
        while prefixes.len() > TRAIL_PAGE_BYTES {
            let trail_page = prefixes.drain(..TRAIL_PAGE_BYTES).collect();
            pages.push(append_restatement(run, of(trail_page))?);
        }
    }
    pages.push(append_restatement(run, of(prefixes.into()))?);
    Ok(pages)
}

/// Removes the entries before the base, also those that an earlier run has left.
pub(crate) async fn remove_entries(run: &mut RunState) -> Result<()> {
    let (host, kind) = (&run.cx.log.host, ObjectKind::LogEntry);
    let mut below = Some(ObjectId::numbered(run.cx.log.base()));
    while let Some(ids) = host.next_listed(kind, &mut below, REMOVED_AT_ONCE)? {
        host.remove(kind, ids)?;
        run.progress.spend(usize::MAX).await;
    }
    Ok(())
}
