//! Garbage collection: drops what no snapshot has, folds what builds on that, and sweeps.
//!
//! To *fold* a live delta is to encode it anew without its dead base, so that the base can go.

use alloc::{sync::Arc, vec, vec::Vec};
use core::mem;

use sealstore_format::{ChunkId, ErrorCode, MAX_DELTA_DEPTH, Result, TenantId, placement};
use sealstore_log::Change;
use sealstore_proto::{
    internal::LossChange,
    v1::{Collect, StoreTotals, UpkeepStage},
};
use sealstore_read::Record;

use crate::{
    context::UpkeepContext,
    encode::Reencoder,
    expire::Expiry,
    ledger::{DEFAULT_MAX_WASTE_PERCENT, Flag, Mark, Queue, Scan, TenantState},
    lists::sum_up_lists,
    losses::{update_losses, waits_for_losses},
    orphans::{has_lost_end, remove_orphans},
    progress::{READ_EFFORT, Reporter},
    resume::{Start, resume},
    run::{Dependants, Purpose, RunState, unlink},
    shorten::shorten_log,
    sweep::{merge_tiny, sweep},
    verdicts::{Verdicts, check_snapshots},
};

const FOLDED_AT_ONCE: usize = 512;
const MAX_DROPPED_AT_ONCE: usize = 1 << 15;

/// Whether neither a snapshot nor an upload has a chunk, though a delta may build on it.
fn is_dead(mark: Mark) -> bool {
    !mark.is_live() && !mark.has(Flag::Pinned) && !mark.has(Flag::Dropped)
}

fn can_go(mark: Mark) -> bool {
    is_dead(mark) && mark.height == 0
}

/// One run of garbage collection.
#[derive(Clone, Copy)]
pub(crate) struct Collector {
    pub(crate) task: Collect,
    /// It forgets and purges the snapshots of this tenant only.
    pub(crate) only: Option<TenantId>,
    pub(crate) is_full: bool,
}

impl Collector {
    pub(crate) async fn run(
        self,
        cx: Arc<UpkeepContext>,
        mut progress: Reporter,
        start: Start,
    ) -> Result<()> {
        let Self { task, only, is_full } = self;
        let known = start.ledger().filter(|_| !is_full);
        let expired = Expiry::new(&cx, &mut progress, known, task.now).run(only).await?;
        let run = &mut resume(cx, progress, Purpose::Collect, start, is_full).await?;
        let kept = sum_up_lists(run, &expired.would_purge).await?;
        for (tenant, judgement) in expired.judgements {
            run.ledger
                .set_tenant(tenant, TenantState { judgement, ..run.ledger.tenant(tenant)? })?;
        }
        run.log_usage.snapshot_bytes = kept.restated_bytes;
        run.progress.report().held_snapshots = kept.forgotten_snapshots;
        run.progress.report().held_journals = kept.forgotten_journals;
        if kept.damaged > 0 && must_wait(run, task.gives_up_lost).await? {
            run.progress.report().waits_for_losses = true;
            return run.finish(StoreTotals::default());
        }
        let max_waste_percent = task.max_waste_percent.unwrap_or(DEFAULT_MAX_WASTE_PERCENT);
        if has_lost_end(run).await? {
            run.progress.report().waits_for_losses = true;
        } else {
            remove_orphans(run, max_waste_percent < DEFAULT_MAX_WASTE_PERCENT).await?;
        }
        // Once all else is gone, a dead chunk that is left must be a live one's base.
        drop_dead(run).await?;
        let folded = fold(run).await;
        match folded {
            // Folding needs room, which the rest of this run may make for the next.
            Err(ErrorCode::DiskFull) => run.give_up_rewriting().await?,
            folded => folded?,
        }
        drop_dead(run).await?;
        run.progress.begin(UpkeepStage::Sweeping, run.totals.containers).await;
        sweep(run, max_waste_percent, |_| false).await?;
        merge_tiny(run).await?;
        if run.cx.log.lost_chunks().is_some() && !run.progress.is_dry_run {
            update_losses(run).await?;
        }
        shorten_log(run, max_waste_percent == 0).await?;
        let received_bytes = run.totals.received_bytes.saturating_sub(kept.received_bytes);
        run.finish(StoreTotals { received_bytes, ..Default::default() }).and(folded)
    }
}

/// Looks at the damaged snapshots again, and says whether to wait for files to be put back.
async fn must_wait(run: &mut RunState, gives_up: bool) -> Result<bool> {
    if !run.progress.is_dry_run {
        // The ledger does not know of damage that a check has marked but no repair recorded.
        if !run.cx.log.suspects.current().has_containers() {
            check_snapshots(run, Verdicts::Clear).await?;
        }
        update_losses(run).await?;
    }
    let waits = waits_for_losses(run);
    // The log records this, so that later runs do not wait either.
    if waits && gives_up && !run.progress.is_dry_run {
        run.append(Change { losses: LossChange::GivenUp, ..Default::default() })?;
    }
    Ok(waits && !gives_up)
}

/// Encodes anew each live chunk that builds on a dead one, the newest first.
async fn fold(run: &mut RunState) -> Result<()> {
    let mut dependants = Dependants::of(run, Queue::Dead, is_dead).await?;
    if run.ledger.queues.count(Queue::Wanted) == 0 {
        return Ok(());
    }
    run.progress.begin(UpkeepStage::Encoding, run.totals.chunks).await;
    let (mut encoder, mut batch) = (Reencoder::new(run.cx.memory_bytes, Mark::is_live), Vec::new());
    while let Some(deltas) = dependants.next(run, Mark::is_live).await? {
        batch.extend(deltas);
        while batch.len() >= FOLDED_AT_ONCE {
            let rest = batch.split_off(FOLDED_AT_ONCE);
            fold_batch(run, &mut encoder, mem::replace(&mut batch, rest)).await?;
        }
    }
    fold_batch(run, &mut encoder, batch).await?;
    run.commit().await
}

async fn fold_batch(
    run: &mut RunState,
    encoder: &mut Reencoder,
    records: Vec<Arc<Record>>,
) -> Result<()> {
    let mut _read_ahead = None;
    if !run.progress.is_dry_run {
        _read_ahead = Some(run.reserve(&records).await?);
        encoder.look_up(&run.cx.chunks, &records);
    }
    for record in records {
        if run.progress.is_dry_run {
            // The estimate is that it becomes whole, and compresses as the store does.
            let StoreTotals { after_compression_bytes, after_delta_bytes, .. } = run.totals;
            let growth = f64::from(record.row.length.saturating_sub(record.row.encoded_length));
            let share = after_compression_bytes as f64 / after_delta_bytes.max(1) as f64;
            run.progress.report().written_bytes += (growth * share) as u64;
            unlink(run, record.row.id)?;
        } else {
            encoder.encode(run, &record, record.frame.class.tier)?;
            run.progress.spend(record.row.length as usize).await;
        }
        run.progress.report().rewritten_chunks += 1;
        run.progress.advance(1);
    }
    run.commit_if_full().await
}

/// Drops deltas before their bases, so that all that exists can always be read.
async fn drop_dead(run: &mut RunState) -> Result<()> {
    run.prune(Queue::Dead).await?;
    let rounds = u64::from(MAX_DELTA_DEPTH + 1);
    run.progress
        .begin(UpkeepStage::Dropping, rounds * run.ledger.queues.count(Queue::Dead) as u64)
        .await;
    let enough = MAX_DROPPED_AT_ONCE.min(run.cx.memory_bytes / 256);
    for _ in 0..rounds {
        let before = run.progress.report().dropped_chunks;
        let (mut scan, mut batch) = (Scan::of(Queue::Dead), Vec::new());
        while let Some(page) = run.ledger.next_page(&mut scan) {
            batch.extend(run.ledger.chunks(page, |mark, _| can_go(mark))?);
            if batch.len() >= enough {
                drop_batch(run, mem::take(&mut batch)).await?;
            }
            run.progress.finish_item(READ_EFFORT / 8).await;
        }
        drop_batch(run, batch).await?;
        run.prune(Queue::Dead).await?;
        if run.progress.report().dropped_chunks == before {
            break;
        }
    }
    Ok(())
}

async fn drop_batch(run: &mut RunState, batch: Vec<ChunkId>) -> Result<()> {
    if !run.progress.is_dry_run {
        run.cx.pins.reserve(batch.iter().copied(), true);
    }
    run.catch_up().await?;
    let mut dead = Vec::new();
    for id in batch {
        dead.extend(can_go(run.ledger.mark(id)?).then_some(id));
    }
    run.progress.report().dropped_chunks += dead.len() as u64;
    // Ending the step gives an upload a last chance to come between, which must be harmless.
    run.progress.spend(usize::MAX).await;
    if run.progress.is_dry_run {
        return dead.into_iter().try_for_each(|id| pretend_to_drop(run, id));
    }
    if !dead.is_empty() {
        // An older ledger may still have to read these chunks, to take their references back.
        run.save();
        run.append(Change { moved: vec![placement(None, dead)], ..Default::default() })?;
    }
    run.commit().await
}

fn pretend_to_drop(run: &RunState, id: ChunkId) -> Result<()> {
    unlink(run, id)?;
    run.ledger.set(id, Flag::Dropped)?;
    run.ledger.home(id)?.map_or(Ok(()), |home| run.ledger.note_waste(home.container))
}
