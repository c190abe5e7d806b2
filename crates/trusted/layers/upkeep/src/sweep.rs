//! Empties wasteful containers, by copying out the chunks that are still in force.

use alloc::{sync::Arc, vec::Vec};

use sealstore_format::{ObjectId, Result};
use sealstore_proto::v1::StoreTotals;

use crate::{
    ledger::{Container, DEFAULT_MAX_WASTE_PERCENT, Flag, Queue, Scan},
    progress::READ_EFFORT,
    run::{Purpose, RunState, stored_bytes, weight},
};

/// Tiny containers are merged once there are so many.
const MERGED_AT_ONCE: usize = 32;

/// Rewrites each container of which more than this share is dead, or that `must_go`.
pub(crate) async fn sweep(
    run: &mut RunState,
    max_waste_percent: u32,
    must_go: impl Fn(&Container) -> bool + Sync,
) -> Result<()> {
    run.commit().await?;
    // Those that hold nothing go first, since that takes no room.
    if !run.progress.is_dry_run {
        sweep_once(run, Scan::of(Queue::Wasteful), None, &|_| false).await?;
    }
    // The queue has only those that the usual limit may have come to apply to.
    let looks_at_all = max_waste_percent < DEFAULT_MAX_WASTE_PERCENT
        || !run.purpose.counts()
        || (run.purpose == Purpose::Optimize && run.cx.log.has_exposed_containers());
    let scan = if looks_at_all { Scan::default() } else { Scan::of(Queue::Wasteful) };
    sweep_once(run, scan, Some(max_waste_percent), &must_go).await?;
    run.prune(Queue::Wasteful).await
}

/// Merges the containers that the commits of volumes leave, of a few blocks each.
pub(crate) async fn merge_tiny(run: &mut RunState) -> Result<()> {
    let (mut scan, is_tiny) = (Scan::of(Queue::Tiny), |it: &Container| it.is_tiny && it.lost == 0);
    // Merging frees nothing at first, so it can wait for a disk that has room.
    while !run.progress.is_dry_run
        && let Some(tiny) = run.ledger.containers(&mut scan, is_tiny)?
        && tiny.len() >= MERGED_AT_ONCE
        && !run.cx.log.host.is_disk_full()
    {
        for (id, container) in tiny {
            empty(run, id, container, |_, _| true).await?;
            run.commit_if_full().await?;
        }
        run.commit().await?;
    }
    run.prune(Queue::Tiny).await
}

/// Without a limit on waste, it takes only the containers that hold nothing.
async fn sweep_once(
    run: &mut RunState,
    mut scan: Scan,
    max_waste_percent: Option<u32>,
    must_go: &(impl Fn(&Container) -> bool + Sync),
) -> Result<()> {
    let may_be_due = |each: &Container| match max_waste_percent {
        None => each.sound == 0,
        Some(percent) => each.may_waste_over(percent),
    };
    // One with lost chunks has to stay for its table, so copying out of it frees nothing.
    let wanted = |each: &Container| (may_be_due(each) && each.lost == 0) || must_go(each);
    while let Some((id, container)) = run.ledger.next_container(&mut scan, wanted)? {
        let is_due = |dead: u64, all: u64| match max_waste_percent {
            Some(percent) => dead * 100 > all * u64::from(percent) || must_go(&container),
            None => dead == all,
        };
        empty(run, id, container, is_due).await?;
        run.commit_if_full().await?;
    }
    run.commit().await
}

async fn empty(
    run: &mut RunState,
    id: ObjectId,
    container: Container,
    is_due: impl Fn(u64, u64) -> bool,
) -> Result<()> {
    let Some(table) = run.table(id, &container)? else {
        // What else it added to the totals is not known any more.
        if container.lost == 0 && !run.progress.is_dry_run {
            let totals = StoreTotals { containers: 1, ..Default::default() };
            run.rewriter.retire(container.name(id), &totals);
        }
        return Ok(());
    };
    let (mut kept, mut dead, mut all) = (Vec::new(), 0, 0);
    for record in table.records() {
        all += weight(record);
        if run.is_in_force(id, record)? && !run.ledger.mark(record.row.id)?.has(Flag::Dropped) {
            kept.push(Arc::new(record.clone()));
        } else {
            dead += weight(record);
        }
    }
    run.progress.finish_item(READ_EFFORT).await;
    if !is_due(dead, all) {
        let percent = (dead * 100).div_ceil(all.max(1)) as u8;
        return run.ledger.change(id, |it| it.waste_percent = Some(percent)).map(drop);
    }
    if run.progress.is_dry_run {
        let mut report = run.progress.report();
        let bytes = stored_bytes(&table.totals());
        report.written_bytes +=
            (u128::from(bytes) * u128::from(all - dead) / u128::from(all.max(1))) as u64;
        report.removed_bytes += bytes;
        report.removed_containers += 1;
        return Ok(());
    }
    let _read_ahead = run.fetch_ahead(&kept)?;
    for record in kept {
        run.copy(&record, record.frame.class.tier)?;
        run.progress.spend(record.row.encoded_length as usize).await;
    }
    if container.lost == 0 {
        run.rewriter.retire(container.name(id), &table.totals());
    }
    Ok(())
}
