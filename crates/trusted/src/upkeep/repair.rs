//! What every repair does once it knows which chunks cannot be read: it records them as lost, brings
//! back what it can, and marks the snapshots that stay damaged.

use sealstore_proto::{internal::LossChange, v1::UpkeepStage};

use super::{
    audit::Verdicts,
    keeper::Keeper,
    ledger::{Flag, Scan},
    pace::READ_EFFORT,
};
use crate::{
    ErrorCode, Result,
    container::{MAX_DELTA_DEPTH, Record},
    ids::Run,
    log::{Change, Moment},
    read::unless_damaged,
    suspects::Suspicion,
};

/// Uploads and reads go on beside a repair, and each round takes in what they have added.
const MAX_ROUNDS: usize = 8;
/// Missing files get the undo period to come back, and at least this long.
const MIN_WAIT_SECONDS: u64 = 24 * 3600;

impl Keeper {
    /// Deals with the suspects, and dismisses them. The caller has dealt with what `examined` says
    /// of records and of everything. The inner error is a lack of room, which leaves all damage
    /// recorded.
    pub(super) async fn repair(&mut self, examined: &Suspicion) -> Result<Result<()>> {
        let mut done = Suspicion { containers: Default::default(), healable: false, ..*examined };
        let mut has_news = examined.has_damage();
        if examined.lost_end && !self.store.log.keeps_strays() && self.has_lost_end().await? {
            self.append(Change { keeps_strays: Some(true), ..Default::default() })?;
        }
        for _ in 0..MAX_ROUNDS {
            // Before the log, so that each entry that could build on these is seen.
            let mut suspects = self.store.suspicion().containers.clone();
            self.catch_up().await?;
            suspects.retain(|&id| done.containers.insert(id));
            if suspects.is_empty() && !has_news {
                break;
            }
            self.inspect_suspects(suspects).await?;
            self.spread_losses().await?;
            self.record_losses().await?;
            has_news = false;
        }
        // Healing looks for lost tables' chunks in the snapshots that are marked.
        self.audit(Verdicts::Record).await?;
        let salvaged = self.salvage().await;
        if salvaged == Err(ErrorCode::DiskFull) {
            self.give_up_rewriting().await?;
        } else {
            salvaged?;
        }
        self.update_losses().await?;
        // A snapshot may have been copied from one that was yet to be marked.
        for _ in 0..MAX_ROUNDS {
            if !self.audit(Verdicts::Record).await? {
                self.store.dismiss(&done);
                return Ok(salvaged);
            }
        }
        Err(ErrorCode::Conflict)
    }

    /// Flags the deltas that cannot be read because their bases cannot.
    async fn spread_losses(&mut self) -> Result<()> {
        let mut has_news = self.count_lost().await? > 0;
        for _ in 0..MAX_DELTA_DEPTH {
            let mut scan = Scan::default();
            if !core::mem::take(&mut has_news) {
                break;
            }
            while let Some(containers) = self.ledger.containers(&mut scan, |each| each.sound > 0)? {
                for (id, container) in containers {
                    let table = unless_damaged(self.table(id, &container))?.flatten();
                    let records = table.as_deref().map(|table| table.records()).unwrap_or_default();
                    for record in records {
                        if self.has_bad_base(record)?
                            && self.is_in_force(id, record)?
                            && !self.ledger.mark(record.row.id)?.has(Flag::Unreadable)
                        {
                            has_news |= self.ledger.set(record.row.id, Flag::Unreadable)?;
                        }
                    }
                    self.pace.spend(READ_EFFORT + 256 * records.len()).await;
                }
            }
        }
        Ok(())
    }

    fn has_bad_base(&self, record: &Record) -> Result<bool> {
        for id in record.row.encoding.base().into_iter().flat_map(Run::ids) {
            let is_readable = self.ledger.with(id, |mark| !mark.has(Flag::Unreadable))?;
            if is_readable != Some(true) || self.ledger.is_lost(id)? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    async fn record_losses(&mut self) -> Result<()> {
        let has_lost_links = core::mem::take(&mut self.has_lost_links);
        let losses = if has_lost_links { LossChange::LinksLost } else { LossChange::None };
        let mut page = 0;
        while let Some(moved) = self
            .as_lost(&mut page, |mark, home| mark.has(Flag::Unreadable) && !home.is_lost)
            .await?
        {
            self.append(Change { moved, losses, ..Default::default() })?;
        }
        self.catch_up().await
    }

    /// Also moves sound chunks out of damaged containers, whose parity is spent.
    async fn salvage(&mut self) -> Result<()> {
        self.heal().await?;
        self.pace.begin(UpkeepStage::Sweeping, self.totals.containers).await;
        self.sweep(100, |container| container.is_damaged).await
    }

    pub(super) async fn count_lost(&mut self) -> Result<u64> {
        let mut count = 0;
        for page in 0..self.ledger.pages() {
            let lost =
                self.ledger.chunks(page, |mark, home| mark.has(Flag::Unreadable) || home.is_lost);
            count += lost?.len() as u64;
            self.pace.spend(READ_EFFORT / 8).await;
        }
        Ok(count)
    }

    /// Has the log say whether any chunk is still lost.
    pub(super) async fn update_losses(&mut self) -> Result<()> {
        let losses = match (self.count_lost().await?, self.store.log.lost_chunks()) {
            (0, Some(_)) => LossChange::Ended,
            (1.., None) => LossChange::GivenUp,
            _ => return Ok(()),
        };
        self.append(Change { losses, ..Default::default() }).map(drop)
    }

    /// Whether someone may yet put back files that the store has lost. Collecting now would free all
    /// that only those files lead to.
    pub(super) fn waits_for_losses(&self) -> bool {
        let (log, now) = (&self.store.log, self.store.moment_at(self.pace.now));
        let since = log.lost_chunks().and_then(|losses| losses.links_lost_at);
        let seconds = log.policy().undo_seconds().max(MIN_WAIT_SECONDS);
        since.is_some_and(|since| Moment::from(&since).after(seconds, now) > now.reading)
    }
}
