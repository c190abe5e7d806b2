//! What every repair does once it knows which chunks cannot be read: it records them as lost, brings
//! back what it can, and marks the snapshots that stay damaged.

use alloc::sync::Arc;

use sealstore_format::{ErrorCode, MAX_DELTA_DEPTH, Result, Run, unless_damaged};
use sealstore_log::{Change, Condition, Suspicion};
use sealstore_proto::{internal::LossChange, v1::UpkeepStage};
use sealstore_read::Record;

use crate::{
    context::UpkeepContext,
    heal::heal,
    inspect::containers::inspect_suspects,
    ledger::{Flag, Scan},
    losses::{as_lost, count_lost, update_losses},
    orphans::has_lost_end,
    pace::{Pace, READ_EFFORT},
    rebuild::LogRebuilder,
    run::{Purpose, UpkeepRun},
    sweep::sweep,
    verdicts::{Verdicts, audit},
};

/// Uploads and reads go on beside a repair, and each round takes in what they have added.
const MAX_ROUNDS: usize = 8;

/// The repair within a run.
pub(crate) struct Repairer<'a> {
    run: &'a mut UpkeepRun,
}

impl<'a> Repairer<'a> {
    /// Deals with the suspects, and dismisses them. The caller has dealt with what `examined` says
    /// of records and of everything. The inner error is a lack of room, which leaves all damage
    /// recorded.
    pub(crate) async fn run(run: &'a mut UpkeepRun, examined: &Suspicion) -> Result<Result<()>> {
        let mut this = Self { run };
        let mut done = Suspicion { containers: Default::default(), healable: false, ..*examined };
        let mut has_news = examined.has_damage();
        if examined.lost_end && !this.run.cx.log.keeps_orphans() && has_lost_end(this.run).await? {
            this.run.append(Change { keeps_orphans: Some(true), ..Default::default() })?;
        }
        for _ in 0..MAX_ROUNDS {
            // Before the log, so that each entry that could build on these is seen.
            let mut suspects = this.run.cx.log.suspects.current().containers.clone();
            this.run.catch_up().await?;
            suspects.retain(|&id| done.containers.insert(id));
            if suspects.is_empty() && !has_news {
                break;
            }
            inspect_suspects(this.run, suspects).await?;
            this.spread_losses().await?;
            this.record_losses().await?;
            has_news = false;
        }
        // Healing looks for lost tables' chunks in the snapshots that are marked.
        audit(this.run, Verdicts::Record).await?;
        let salvaged = this.salvage().await;
        if salvaged == Err(ErrorCode::DiskFull) {
            this.run.give_up_rewriting().await?;
        } else {
            salvaged?;
        }
        update_losses(this.run).await?;
        // A snapshot may have been copied from one that was yet to be marked.
        for _ in 0..MAX_ROUNDS {
            if !audit(this.run, Verdicts::Record).await? {
                this.run.cx.log.suspects.dismiss(&done);
                return Ok(salvaged);
            }
        }
        Err(ErrorCode::Conflict)
    }

    /// Flags the deltas that cannot be read because their bases cannot.
    async fn spread_losses(&mut self) -> Result<()> {
        let mut has_news = count_lost(self.run).await? > 0;
        for _ in 0..MAX_DELTA_DEPTH {
            let mut scan = Scan::default();
            if !core::mem::take(&mut has_news) {
                break;
            }
            while let Some((id, container)) =
                self.run.ledger.next_container(&mut scan, |each| each.sound > 0)?
            {
                let table = unless_damaged(self.run.table(id, &container))?.flatten();
                let records = table.as_deref().map(|table| table.records()).unwrap_or_default();
                for record in records {
                    if self.has_bad_base(record)?
                        && self.run.is_in_force(id, record)?
                        && !self.run.ledger.mark(record.row.id)?.has(Flag::Unreadable)
                    {
                        has_news |= self.run.ledger.set(record.row.id, Flag::Unreadable)?;
                    }
                }
                self.run.pace.spend(READ_EFFORT + 256 * records.len()).await;
            }
        }
        Ok(())
    }

    fn has_bad_base(&self, record: &Record) -> Result<bool> {
        for id in record.row.encoding.base().into_iter().flat_map(Run::ids) {
            let is_readable = self.run.ledger.with(id, |mark| !mark.has(Flag::Unreadable))?;
            if is_readable != Some(true) || self.run.ledger.is_lost(id)? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    async fn record_losses(&mut self) -> Result<()> {
        let has_lost_links = core::mem::take(&mut self.run.has_lost_links);
        let losses = if has_lost_links { LossChange::LinksLost } else { LossChange::None };
        let mut page = 0;
        while let Some(moved) =
            as_lost(self.run, &mut page, |mark, home| mark.has(Flag::Unreadable) && !home.is_lost)
                .await?
        {
            self.run.append(Change { moved, losses, ..Default::default() })?;
        }
        self.run.catch_up().await
    }

    /// Also moves sound chunks out of damaged containers, whose parity is spent.
    async fn salvage(&mut self) -> Result<()> {
        heal(self.run).await?;
        self.run.pace.begin(UpkeepStage::Sweeping, self.run.totals.containers).await;
        sweep(self.run, 100, |container| container.is_damaged).await
    }
}

/// Opens for a repair. If the log has lost entries, it writes the log anew first.
pub(crate) async fn open_for_repair(
    cx: Arc<UpkeepContext>,
    pace: Pace,
    has_gap: bool,
) -> Result<UpkeepRun> {
    if !has_gap
        && !cx.log.is_broken()
        && let Some(mut run) =
            unless_damaged(UpkeepRun::open(cx.clone(), pace.clone(), Purpose::Check).await)?
    {
        // Someone may have put the lost entries back.
        cx.log.set_condition(Condition::Whole);
        if !pace.is_for_owner || !has_lost_end(&mut run).await? {
            return Ok(run);
        }
    }
    LogRebuilder::run(cx.clone(), pace.clone()).await?;
    UpkeepRun::open(cx, pace, Purpose::Check).await
}
