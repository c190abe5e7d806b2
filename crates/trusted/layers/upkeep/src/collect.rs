//! Garbage collection: mark, fold away dead bases, drop, and sweep.

use alloc::{sync::Arc, vec, vec::Vec};
use core::mem;

use hashbrown::HashSet;
use sealstore_format::{
    ChunkId, ErrorCode, MAX_DELTA_DEPTH, Result, Run, SnapshotId, TenantId, placement,
};
use sealstore_log::Change;
use sealstore_proto::{
    internal::LossChange,
    v1::{Collect, StoreTotals, UpkeepStage},
};

use crate::{
    context::UpkeepContext,
    encode::Encoder,
    expire::Expiry,
    heal::heal_before_collecting,
    ledger::{Flag, Mark},
    losses::{update_losses, waits_for_losses},
    orphans::{has_lost_end, remove_orphans},
    pace::{Pace, READ_EFFORT},
    run::{Purpose, UpkeepRun},
    shorten::shorten_log,
    sweep::{DEFAULT_MAX_WASTE_PERCENT, sweep},
    verdicts::{Verdicts, audit},
    walk::{Recipe, Snapshots},
};

const FOLDED_AT_ONCE: usize = 512;
const MAX_DROPPED_AT_ONCE: usize = 1 << 15;

fn is_live(mark: Mark) -> bool {
    mark.has(Flag::Live)
}

/// One run of garbage collection.
pub(crate) struct Collector {
    run: UpkeepRun,
    /// The snapshots that a dry run takes for purged.
    pretended: HashSet<SnapshotId>,
}

impl Collector {
    pub(crate) async fn run(
        cx: Arc<UpkeepContext>,
        mut pace: Pace,
        task: Collect,
        only: Option<TenantId>,
        now: i64,
    ) -> Result<()> {
        let pretended = Expiry::new(&cx, &mut pace, now, task.now).run(only).await?;
        let mut this = Self { run: UpkeepRun::open(cx, pace, Purpose::Collect).await?, pretended };
        heal_before_collecting(&mut this.run).await?;
        let (kept_bytes, has_damaged) = this.mark().await?;
        if has_damaged && !this.run.pace.is_dry_run {
            // The ledger knows nothing of damage that a check has marked and no repair has recorded.
            if !this.run.cx.log.suspects.current().has_containers() {
                audit(&mut this.run, Verdicts::Clear).await?;
            }
            update_losses(&mut this.run).await?;
        }
        if has_damaged && waits_for_losses(&this.run) {
            if !task.gives_up_lost {
                this.run.pace.report().waits_for_losses = true;
                return this.run.finish(StoreTotals::default());
            }
            // In the log, so that later runs do not wait either.
            if !this.run.pace.is_dry_run {
                this.run.append(Change { losses: LossChange::GivenUp, ..Default::default() })?;
            }
        }
        let folds = this.run.survey().await?;
        if has_lost_end(&mut this.run).await? {
            this.run.pace.report().waits_for_losses = true;
        } else {
            remove_orphans(&mut this.run).await?;
        }
        let folded = if folds > 0 { this.fold(folds).await } else { Ok(()) };
        match folded {
            // Folding needs room, which the rest of this run may make for the next.
            Err(ErrorCode::DiskFull) => {
                this.run.give_up_rewriting().await?;
                this.keep_unfolded(true).await?
            }
            folded => folded?,
        }
        this.drop_dead().await?;
        this.run.pace.begin(UpkeepStage::Sweeping, this.run.totals.containers).await;
        sweep(&mut this.run, task.max_waste_percent.unwrap_or(DEFAULT_MAX_WASTE_PERCENT), |_| {
            false
        })
        .await?;
        if this.run.cx.log.lost_chunks().is_some() && !this.run.pace.is_dry_run {
            update_losses(&mut this.run).await?;
        }
        shorten_log(&mut this.run, task.max_waste_percent == Some(0)).await?;
        let received_bytes = this.run.totals.received_bytes.saturating_sub(kept_bytes);
        this.run.finish(StoreTotals { received_bytes, ..Default::default() }).and(folded)
    }

    /// Flags all that snapshots refer to, and returns their length and whether any is damaged.
    async fn mark(&mut self) -> Result<(u64, bool)> {
        self.run.pace.begin(UpkeepStage::Marking, self.run.snapshot_count()).await;
        let (mut snapshots, mut kept_bytes) = (Snapshots::new(&self.run.lists), 0u64);
        let mut has_damaged = false;
        self.run.pace.report().held_snapshots = 0;
        while let Some((_, info)) = snapshots.next(&self.run.cx.log)? {
            if self.pretended.contains(&info.id) {
                continue;
            }
            let mut recipe = Recipe::of(&info);
            while let Some(ids) = self.run.next_node(&mut recipe, Flag::Marked)? {
                ids.into_iter().try_for_each(|id| self.run.ledger.set(id, Flag::Live).map(drop))?;
                self.run.pace.spend(READ_EFFORT).await;
            }
            self.run.log_usage.keep(&info);
            has_damaged |= info.snapshot.damaged;
            if !info.is_partial {
                kept_bytes = kept_bytes.saturating_add(info.snapshot.length);
            }
            self.run.pace.report().held_snapshots += u64::from(info.forgotten_at.is_some());
            self.run.pace.advance(1);
            self.run.pace.spend(READ_EFFORT / 32).await;
        }
        Ok((kept_bytes, has_damaged))
    }

    /// Encodes anew each live chunk that builds on a dead one, in the order of the snapshots.
    async fn fold(&mut self, count: u64) -> Result<()> {
        self.run.pace.begin(UpkeepStage::Encoding, count).await;
        let (mut snapshots, mut encoder) =
            (Snapshots::new(&self.run.lists), Encoder::new(&self.run.cx));
        let mut batch = Vec::new();
        while let Some((_, info)) = snapshots.next(&self.run.cx.log)? {
            let mut recipe = Recipe::of(&info);
            while !self.pretended.contains(&info.id)
                && let Some(ids) = self.run.next_node(&mut recipe, Flag::Entered)?
            {
                for id in ids {
                    let is_due =
                        |mark: &mut Mark| mark.has(Flag::ToFold) && mark.set(Flag::Reached);
                    if self.run.ledger.with(id, is_due)? == Some(true)
                        && !self.run.ledger.is_lost(id)?
                    {
                        batch.push(Run::from(id));
                    }
                }
                if batch.len() >= FOLDED_AT_ONCE {
                    self.fold_batch(&mut encoder, mem::take(&mut batch)).await?;
                }
                self.run.pace.spend(READ_EFFORT).await;
            }
        }
        self.fold_batch(&mut encoder, batch).await?;
        self.run.commit().await?;
        // Only lost chunks should be left, but what is dropped next must not rest on that.
        self.keep_unfolded(false).await
    }

    /// Keeps the bases of the chunks that have not been folded. After a failure that may be any.
    async fn keep_unfolded(&mut self, has_failed: bool) -> Result<()> {
        for page in 0..self.run.ledger.pages() {
            let may_be_left =
                |mark: Mark, _| mark.has(Flag::ToFold) && (has_failed || !mark.has(Flag::Settled));
            let left = self.run.ledger.chunks(page, may_be_left)?;
            left.into_iter().try_for_each(|id| self.run.keep_base(id))?;
            self.run.pace.spend(READ_EFFORT / 32).await;
        }
        Ok(())
    }

    async fn fold_batch(&mut self, encoder: &mut Encoder, batch: Vec<Run>) -> Result<()> {
        let records = self.run.reader().records(&batch)?;
        let mut _read_ahead = None;
        if !self.run.pace.is_dry_run {
            _read_ahead = Some(self.run.reserve(&records).await?);
            encoder.look_up(&self.run.cx, &records);
        }
        for record in records {
            if self.run.pace.is_dry_run {
                // It is taken to become whole, and to compress as the store does.
                let StoreTotals { after_compression_bytes, after_delta_bytes, .. } =
                    self.run.totals;
                let growth = f64::from(record.row.length.saturating_sub(record.row.encoded_length));
                let share = after_compression_bytes as f64 / after_delta_bytes.max(1) as f64;
                self.run.pace.report().written_bytes += (growth * share) as u64;
                self.run.ledger.set(record.row.id, Flag::Settled)?;
            } else {
                encoder.encode(&mut self.run, &record, record.frame.class.tier, is_live)?;
                self.run.pace.spend(record.row.length as usize).await;
            }
            self.run.pace.report().rewritten_chunks += 1;
            self.run.pace.advance(1);
        }
        self.run.commit_if_full().await
    }

    /// Drops deltas no later than their bases, so that all that exists can always be read.
    async fn drop_dead(&mut self) -> Result<()> {
        let rounds = u64::from(MAX_DELTA_DEPTH + 1) * u64::from(self.run.ledger.pages());
        self.run.pace.begin(UpkeepStage::Dropping, rounds).await;
        let (mut batch, enough) =
            (Vec::new(), MAX_DROPPED_AT_ONCE.min(self.run.cx.memory_bytes / 256));
        for height in 0..=MAX_DELTA_DEPTH {
            for page in 0..self.run.ledger.pages() {
                batch.extend(
                    self.run
                        .ledger
                        .chunks(page, |mark, _| !is_live(mark) && mark.height == height)?,
                );
                if batch.len() >= enough {
                    self.drop_batch(mem::take(&mut batch)).await?;
                }
                self.run.pace.advance(1);
                self.run.pace.spend(READ_EFFORT / 8).await;
            }
        }
        self.drop_batch(batch).await
    }

    async fn drop_batch(&mut self, batch: Vec<ChunkId>) -> Result<()> {
        if !self.run.pace.is_dry_run {
            self.run.cx.pins.reserve(batch.iter().copied(), true);
        }
        self.run.catch_up().await?;
        let mut dead = Vec::new();
        for id in batch {
            dead.extend((!is_live(self.run.ledger.mark(id)?)).then_some(id));
        }
        self.run.pace.report().dropped_chunks += dead.len() as u64;
        // The last chance for an upload to come between, which must be harmless.
        self.run.pace.spend(usize::MAX).await;
        if !dead.is_empty() && !self.run.pace.is_dry_run {
            self.run.append(Change { moved: vec![placement(None, dead)], ..Default::default() })?;
        }
        self.run.commit().await
    }
}
