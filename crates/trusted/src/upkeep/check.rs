//! Checking the store, and unless that is to change nothing, repairing it. docs/damage.md has the
//! reasoning.

use alloc::sync::Arc;

use sealstore_proto::{
    internal::Health,
    v1::{StoreTotals, UpkeepStage},
};

use super::{
    audit::{Audience, Verdicts},
    inspect,
    keeper::{Keeper, Purpose},
    ledger::Flag,
    pace::{Pace, READ_EFFORT},
};
use crate::{ErrorCode, Result, log::Change, recipe::Sample, store::Store};

const MAX_AUDITS: usize = 8;

pub(super) async fn check(
    store: Arc<Store>,
    mut pace: Pace,
    share: f64,
    audience: Audience,
) -> Result<()> {
    let (sample, repairs) = (Sample::new(&store.host, share)?, !pace.is_dry_run);
    // First, so that a log that cannot be read has had its damage named.
    inspect::inspect_records(&store, &mut pace).await?;
    let mut keeper = Keeper::open(store, pace, Purpose::Check).await?;
    keeper.check_indexes().await?;
    keeper.pace.begin(UpkeepStage::ReadingObjects, keeper.totals.containers).await;
    keeper.inspect_containers(0, sample).await?;
    let salvaged = if repairs { keeper.repair(sample).await? } else { Ok(()) };
    let lost_chunks = keeper.count_lost().await?;
    keeper.pace.note(|found| found.lost_chunks = lost_chunks);
    keeper.audit(Verdicts::Tell(audience)).await?;
    keeper.finish(StoreTotals::default()).and(salvaged)
}

impl Keeper {
    /// The inner error is a lack of room, which leaves all damage recorded.
    async fn repair(&mut self, sample: Sample) -> Result<Result<()>> {
        // An upload fails if a loss was recorded while it ran. What it published before that is
        // looked at in the next round.
        loop {
            let inspected = self.position.sequence;
            if !self.record_losses().await? {
                break;
            }
            self.catch_up().await?;
            self.inspect_containers(inspected, sample).await?;
        }
        let salvaged = self.salvage().await;
        if salvaged == Err(ErrorCode::DiskFull) {
            self.give_up_rewriting().await?;
        } else {
            salvaged?;
        }
        // Likewise a snapshot may have been copied from one that was yet to be marked.
        for _ in 0..MAX_AUDITS {
            if !self.audit(Verdicts::Record).await? {
                return Ok(salvaged);
            }
        }
        Err(ErrorCode::Conflict)
    }

    /// Also moves sound chunks out of damaged containers, whose parity is spent.
    async fn salvage(&mut self) -> Result<()> {
        self.heal().await?;
        self.pace.begin(UpkeepStage::Sweeping, self.totals.containers).await;
        self.sweep(100, |container| container.is_damaged).await
    }

    /// Returns whether there were any that the log did not have.
    async fn record_losses(&mut self) -> Result<bool> {
        let (mut page, mut has_any) = (0, false);
        while let Some(moved) = self
            .as_lost(&mut page, |mark, home| mark.has(Flag::Unreadable) && !home.is_lost)
            .await?
        {
            self.append(Change { moved, ..Default::default() })?;
            has_any = true;
        }
        Ok(has_any)
    }

    async fn count_lost(&mut self) -> Result<u64> {
        let mut count = 0;
        for page in 0..self.ledger.pages() {
            let lost =
                self.ledger.chunks(page, |mark, home| mark.has(Flag::Unreadable) || home.is_lost);
            count += lost?.len() as u64;
            self.pace.spend(READ_EFFORT / 8).await;
        }
        Ok(count)
    }

    async fn check_indexes(&mut self) -> Result<()> {
        let (store, repairs) = (self.store.clone(), !self.pace.is_dry_run);
        self.pace.begin(UpkeepStage::Indexing, self.ledger.pages().into()).await;
        let are_files_sound = store.host.inspect_caches(false)?.health() == Health::Sound;
        if repairs && !are_files_sound {
            store.host.inspect_caches(true)?;
        }
        store.writer().follow()?;
        let is_true = self.is_directory_true().await?;
        self.pace.note(|found| found.index_was_damaged = !(are_files_sound && is_true));
        if repairs && !is_true {
            store.writer().rebuild_catalog()?;
        }
        if repairs {
            // Nothing short of building it anew shows that the index lacks no tag.
            store.writer().clear_index()?;
            // A host could report the same cursor for ever.
            for _ in 0..=self.position.sequence {
                if !store.writer().follow()? {
                    break;
                }
                self.pace.spend(usize::MAX).await;
            }
        }
        Ok(())
    }

    /// Whether the host's catalog says of every chunk what the log does. Shelves need no such
    /// check, since reading one proves it or has it rewritten.
    async fn is_directory_true(&mut self) -> Result<bool> {
        for page in 0..self.ledger.pages() {
            let (ids, mut agreeing) = (self.ledger.segments(page)?, 0);
            let loaded = self.store.load_places(&ids, |id, cached| {
                let agrees = self.ledger.places(id).is_ok_and(|places| places.agrees_with(&cached));
                agreeing += usize::from(agrees);
            });
            if loaded.is_err() || agreeing < ids.len() {
                return Ok(false);
            }
            self.pace.advance(1);
            self.pace.spend(READ_EFFORT).await;
        }
        Ok(true)
    }
}
