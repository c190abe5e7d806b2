//! Garbage collection: mark, fold away dead bases, drop, and sweep.

use alloc::{sync::Arc, vec, vec::Vec};
use core::mem;

use hashbrown::HashSet;
use sealstore_proto::{
    internal::LossChange,
    v1::{Collect, StoreTotals, UpkeepStage},
};

use super::{
    audit::Verdicts,
    encode::Encoder,
    expire::Expiry,
    keeper::{Keeper, Purpose},
    ledger::{Flag, Mark},
    pace::{Pace, READ_EFFORT},
    sweep::DEFAULT_MAX_WASTE_PERCENT,
    walk::{Recipe, Snapshots},
};
use crate::{
    ErrorCode, Result,
    container::MAX_DELTA_DEPTH,
    directory,
    ids::{ChunkId, Run, SnapshotId, TenantId},
    log::Change,
    store::Store,
};

const FOLDED_AT_ONCE: usize = 512;
const MAX_DROPPED_AT_ONCE: usize = 1 << 15;

pub(super) async fn collect(
    store: Arc<Store>,
    mut pace: Pace,
    task: Collect,
    only: Option<TenantId>,
    now: i64,
) -> Result<()> {
    let pretended = Expiry::new(&store, &mut pace, now, task.now).run(only).await?;
    let mut keeper = Keeper::open(store, pace, Purpose::Collect).await?;
    keeper.heal_before_collecting().await?;
    let (kept_bytes, has_damaged) = keeper.mark(&pretended).await?;
    if has_damaged && !keeper.pace.is_dry_run {
        // The ledger knows nothing of damage that a check has marked and no repair has recorded.
        if !keeper.store.suspicion().has_containers() {
            keeper.audit(Verdicts::Clear).await?;
        }
        keeper.update_losses().await?;
    }
    if has_damaged && keeper.waits_for_losses() {
        if !task.gives_up_lost {
            keeper.pace.report().waits_for_losses = true;
            return keeper.finish(StoreTotals::default());
        }
        // In the log, so that later runs do not wait either.
        if !keeper.pace.is_dry_run {
            keeper.append(Change { losses: LossChange::GivenUp, ..Default::default() })?;
        }
    }
    let folds = keeper.survey().await?;
    if keeper.has_lost_end().await? {
        keeper.pace.report().waits_for_losses = true;
    } else {
        keeper.remove_orphans().await?;
    }
    let folded = if folds > 0 { keeper.fold(folds, &pretended).await } else { Ok(()) };
    match folded {
        // Folding needs room, which the rest of this run may make for the next.
        Err(ErrorCode::DiskFull) => {
            keeper.give_up_rewriting().await?;
            keeper.keep_unfolded(true).await?
        }
        folded => folded?,
    }
    keeper.drop_dead().await?;
    keeper.pace.begin(UpkeepStage::Sweeping, keeper.totals.containers).await;
    keeper.sweep(task.max_waste_percent.unwrap_or(DEFAULT_MAX_WASTE_PERCENT), |_| false).await?;
    if keeper.store.log.lost_chunks().is_some() && !keeper.pace.is_dry_run {
        keeper.update_losses().await?;
    }
    keeper.shorten_log(task.max_waste_percent == Some(0)).await?;
    let received_bytes = keeper.totals.received_bytes.saturating_sub(kept_bytes);
    keeper.finish(StoreTotals { received_bytes, ..Default::default() }).and(folded)
}

fn is_live(mark: Mark) -> bool {
    mark.has(Flag::Live)
}

impl Keeper {
    /// Flags all that snapshots refer to, and returns their length and whether any is damaged.
    async fn mark(&mut self, pretended: &HashSet<SnapshotId>) -> Result<(u64, bool)> {
        self.pace.begin(UpkeepStage::Marking, self.snapshot_count()).await;
        let (mut snapshots, mut kept_bytes) = (Snapshots::new(&self.shelves), 0u64);
        let mut has_damaged = false;
        self.pace.report().held_snapshots = 0;
        while let Some((_, shelved)) = snapshots.next(&self.store)? {
            if pretended.contains(&shelved.id) {
                continue;
            }
            let mut recipe = Recipe::of(&shelved);
            while let Some(ids) = self.next_node(&mut recipe, Flag::Marked)? {
                ids.into_iter().try_for_each(|id| self.ledger.set(id, Flag::Live).map(drop))?;
                self.pace.spend(READ_EFFORT).await;
            }
            self.past.keep(&shelved);
            has_damaged |= shelved.snapshot.damaged;
            if !shelved.is_partial {
                kept_bytes = kept_bytes.saturating_add(shelved.snapshot.length);
            }
            self.pace.report().held_snapshots += u64::from(shelved.forgotten_at.is_some());
            self.pace.advance(1);
            self.pace.spend(READ_EFFORT / 32).await;
        }
        Ok((kept_bytes, has_damaged))
    }

    /// Encodes anew each live chunk that builds on a dead one, in the order of the snapshots.
    async fn fold(&mut self, count: u64, pretended: &HashSet<SnapshotId>) -> Result<()> {
        self.pace.begin(UpkeepStage::Encoding, count).await;
        let (mut snapshots, mut encoder) =
            (Snapshots::new(&self.shelves), Encoder::new(&self.store));
        let mut batch = Vec::new();
        while let Some((_, shelved)) = snapshots.next(&self.store)? {
            let mut recipe = Recipe::of(&shelved);
            while !pretended.contains(&shelved.id)
                && let Some(ids) = self.next_node(&mut recipe, Flag::Entered)?
            {
                for id in ids {
                    let is_due =
                        |mark: &mut Mark| mark.has(Flag::ToFold) && mark.set(Flag::Reached);
                    if self.ledger.with(id, is_due)? == Some(true) && !self.ledger.is_lost(id)? {
                        batch.push(Run::from(id));
                    }
                }
                if batch.len() >= FOLDED_AT_ONCE {
                    self.fold_batch(&mut encoder, mem::take(&mut batch)).await?;
                }
                self.pace.spend(READ_EFFORT).await;
            }
        }
        self.fold_batch(&mut encoder, batch).await?;
        self.commit().await?;
        // Only lost chunks should be left, but what is dropped next must not rest on that.
        self.keep_unfolded(false).await
    }

    /// Keeps the bases of the chunks that have not been folded. After a failure that may be any.
    async fn keep_unfolded(&mut self, has_failed: bool) -> Result<()> {
        for page in 0..self.ledger.pages() {
            let may_be_left =
                |mark: Mark, _| mark.has(Flag::ToFold) && (has_failed || !mark.has(Flag::Settled));
            let left = self.ledger.chunks(page, may_be_left)?;
            left.into_iter().try_for_each(|id| self.keep_base(id))?;
            self.pace.spend(READ_EFFORT / 32).await;
        }
        Ok(())
    }

    async fn fold_batch(&mut self, encoder: &mut Encoder, batch: Vec<Run>) -> Result<()> {
        let records = self.reader().records(&batch)?;
        let mut _read_ahead = None;
        if !self.pace.is_dry_run {
            _read_ahead = Some(self.reserve(&records).await?);
            encoder.look_up(&self.store, &records);
        }
        for record in records {
            if self.pace.is_dry_run {
                // It is taken to become whole, and to compress as the store does.
                let StoreTotals { after_compression_bytes, after_delta_bytes, .. } = self.totals;
                let growth = f64::from(record.row.length.saturating_sub(record.row.encoded_length));
                let share = after_compression_bytes as f64 / after_delta_bytes.max(1) as f64;
                self.pace.report().written_bytes += (growth * share) as u64;
                self.ledger.set(record.row.id, Flag::Settled)?;
            } else {
                self.encode(encoder, &record, record.frame.lane.tier, is_live)?;
                self.pace.spend(record.row.length as usize).await;
            }
            self.pace.report().rewritten_chunks += 1;
            self.pace.advance(1);
        }
        self.commit_if_full().await
    }

    /// Drops deltas no later than their bases, so that all that exists can always be read.
    async fn drop_dead(&mut self) -> Result<()> {
        let rounds = u64::from(MAX_DELTA_DEPTH + 1) * u64::from(self.ledger.pages());
        self.pace.begin(UpkeepStage::Dropping, rounds).await;
        let (mut batch, enough) =
            (Vec::new(), MAX_DROPPED_AT_ONCE.min(self.store.settings.upkeep_bytes / 256));
        for height in 0..=MAX_DELTA_DEPTH {
            for page in 0..self.ledger.pages() {
                batch.extend(
                    self.ledger.chunks(page, |mark, _| !is_live(mark) && mark.height == height)?,
                );
                if batch.len() >= enough {
                    self.drop_batch(mem::take(&mut batch)).await?;
                }
                self.pace.advance(1);
                self.pace.spend(READ_EFFORT / 8).await;
            }
        }
        self.drop_batch(batch).await
    }

    async fn drop_batch(&mut self, batch: Vec<ChunkId>) -> Result<()> {
        if !self.pace.is_dry_run {
            self.store.barrier.reserve(batch.iter().copied(), true);
        }
        self.catch_up().await?;
        let mut dead = Vec::new();
        for id in batch {
            dead.extend((!is_live(self.ledger.mark(id)?)).then_some(id));
        }
        self.pace.report().dropped_chunks += dead.len() as u64;
        // The last chance for an upload to come between, which must be harmless.
        self.pace.spend(usize::MAX).await;
        if !dead.is_empty() && !self.pace.is_dry_run {
            self.append(Change {
                moved: vec![directory::placement(None, dead)],
                ..Default::default()
            })?;
        }
        self.commit().await
    }
}
