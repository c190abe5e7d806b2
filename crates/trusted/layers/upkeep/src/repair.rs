//! What every repair does once it knows which chunks cannot be read: it records them as lost,
//! brings back what it can, and marks the snapshots that stay damaged.

use alloc::sync::Arc;
use core::mem;

use sealstore_format::{ErrorCode, Home, MAX_DELTA_DEPTH, Result, Run, unless_damaged};
use sealstore_log::{Change, Condition, Suspicion};
use sealstore_proto::{internal::LossChange, v1::UpkeepStage};
use sealstore_read::Record;

use crate::{
    context::UpkeepContext,
    heal::heal,
    inspect::containers::inspect_suspects,
    ledger::{Flag, Ledger, Mark, Scan},
    losses::{as_lost, count_lost, update_losses},
    orphans::has_lost_end,
    progress::{READ_EFFORT, Reporter},
    rebuild::rebuild_log,
    run::{Purpose, RunState, records_of},
    sweep::sweep,
    verdicts::{Verdicts, check_snapshots},
};

/// Uploads and reads go on beside a repair, and each round takes in what they have added.
const MAX_ROUNDS: usize = 8;

/// The repair within a run.
pub(crate) struct Repairer<'a> {
    run: &'a mut RunState,
    /// The suspects that it has dealt with.
    done: Suspicion,
}

impl<'a> Repairer<'a> {
    /// Deals with the suspects, and dismisses them. The caller has dealt with what `examined` says
    /// of records and of everything. The inner error is a lack of room, which leaves all damage
    /// recorded.
    pub(crate) async fn run(run: &'a mut RunState, examined: &Suspicion) -> Result<Result<()>> {
        if examined.lost_end && !run.cx.log.keeps_orphans() && has_lost_end(run).await? {
            run.append(Change { keeps_orphans: Some(true), ..Default::default() })?;
        }
        let done = Suspicion { containers: Default::default(), healable: false, ..*examined };
        let mut repairer = Self { run, done };
        repairer.record_damage(examined.has_damage()).await?;
        let Self { run, done } = repairer;
        // Healing looks for lost tables' chunks in the snapshots that are marked.
        check_snapshots(run, Verdicts::Record).await?;
        let salvaged = salvage(run).await;
        match salvaged {
            Err(ErrorCode::DiskFull) => run.give_up_rewriting().await?,
            salvaged => salvaged?,
        }
        update_losses(run).await?;
        // A snapshot may have been copied from one that was yet to be marked.
        for _ in 0..MAX_ROUNDS {
            if !check_snapshots(run, Verdicts::Record).await? {
                run.cx.log.suspects.dismiss(&done);
                return Ok(salvaged);
            }
        }
        Err(ErrorCode::Conflict)
    }

    /// Inspects the suspects and has the log record what they have lost, until no new ones come.
    async fn record_damage(&mut self, mut has_news: bool) -> Result<()> {
        for _ in 0..MAX_ROUNDS {
            // They are read before the log, so that each entry that could build on them is seen.
            let mut suspects = self.run.cx.log.suspects.current().containers.clone();
            self.run.catch_up().await?;
            suspects.retain(|&id| self.done.containers.insert(id));
            if !mem::take(&mut has_news) && suspects.is_empty() {
                break;
            }
            inspect_suspects(self.run, suspects).await?;
            spread_losses(self.run).await?;
            record_losses(self.run).await?;
        }
        Ok(())
    }
}

/// Flags the deltas that cannot be read because their bases cannot.
async fn spread_losses(run: &mut RunState) -> Result<()> {
    let mut has_news = count_lost(run).await? > 0;
    for _ in 0..MAX_DELTA_DEPTH {
        if !mem::take(&mut has_news) {
            break;
        }
        let mut scan = Scan::default();
        while let Some((id, container)) = run.ledger.next_container(&mut scan, |it| it.sound > 0)? {
            let table = unless_damaged(run.table(id, &container))?.flatten();
            for record in records_of(&table) {
                if has_bad_base(&run.ledger, record)? && run.is_in_force(id, record)? {
                    has_news |= run.ledger.set(record.row.id, Flag::Unreadable)?;
                }
            }
            run.progress.spend(READ_EFFORT + 256 * records_of(&table).len()).await;
        }
    }
    Ok(())
}

fn has_bad_base(ledger: &Ledger, record: &Record) -> Result<bool> {
    for id in record.row.encoding.base().into_iter().flat_map(Run::ids) {
        let is_readable = ledger.with(id, |mark| !mark.has(Flag::Unreadable))?;
        if is_readable != Some(true) || ledger.is_lost(id)? {
            return Ok(true);
        }
    }
    Ok(false)
}

async fn record_losses(run: &mut RunState) -> Result<()> {
    let has_lost_links = mem::take(&mut run.has_lost_links);
    let losses = if has_lost_links { LossChange::LinksLost } else { LossChange::None };
    let is_newly_lost = |mark: Mark, home: Home| mark.has(Flag::Unreadable) && !home.is_lost;
    let mut page = 0;
    while let Some(moved) = as_lost(run, &mut page, is_newly_lost).await? {
        run.append(Change { moved, losses, ..Default::default() })?;
    }
    run.catch_up().await.map(drop)
}

/// Heals what it can, and moves sound chunks out of damaged containers, whose parity is spent.
async fn salvage(run: &mut RunState) -> Result<()> {
    heal(run).await?;
    run.progress.begin(UpkeepStage::Sweeping, run.totals.containers).await;
    sweep(run, 100, |container| container.is_damaged).await
}

/// Opens for a repair. If the log has lost entries, it writes the log anew first.
pub(crate) async fn open_for_repair(
    cx: Arc<UpkeepContext>,
    progress: Reporter,
    has_gap: bool,
) -> Result<RunState> {
    if !has_gap
        && !cx.log.is_broken()
        && let Some(mut run) =
            unless_damaged(RunState::open(cx.clone(), progress.clone(), Purpose::Check).await)?
    {
        // Someone may have put the lost entries back.
        cx.log.set_condition(Condition::Whole);
        if !progress.is_for_owner || !has_lost_end(&mut run).await? {
            return Ok(run);
        }
    }
    rebuild_log(cx.clone(), progress.clone()).await?;
    RunState::open(cx, progress, Purpose::Check).await
}
