//! Optimizing: the newest snapshots come to lie in order and whole, and older ones become deltas
//! against them. That is the backward delta compression of "ShieldReduce: Fine-Grained Shielded
//! Data Reduction".
//!
//! The ledger says which chunks have come into the newest snapshots or left them since the last
//! run, and a run looks only at those and their neighbours.

mod gain;
mod rebase;
mod unsettled;

use alloc::{sync::Arc, vec::Vec};
use core::mem;

use hashbrown::HashSet;
use sealstore_format::{
    ChunkId, Encoding, Link, MAX_DELTA_DEPTH, Result, Row, Run, TenantId, Tier,
};
use sealstore_log::ListScan;
use sealstore_proto::v1::{StoreTotals, UpkeepStage};
use sealstore_read::Record;

use self::{
    gain::{WORTHWHILE_SHARE, is_scattered, may_shrink},
    rebase::{keep_newest_bases, rebase_older},
    unsettled::{Step, UnsettledWalk},
};
use crate::{
    context::UpkeepContext,
    encode::Reencoder,
    ledger::{Container, DEFAULT_MAX_WASTE_PERCENT, Flag, Ledger, Mark, Queue, Scan, TenantState},
    lists::sum_up_lists,
    progress::{READ_EFFORT, Reporter},
    resume::{Start, resume},
    run::{Purpose, RunState, stored_bytes, weight},
    sweep::sweep,
};

/// How many consecutive chunks of a snapshot, a *window*, are judged together: about 16 MiB.
const WINDOW_CHUNKS: usize = 1024;
/// Copies that were replaced are swept up whenever they come to this, or a 16th of the store.
const MIN_SWEPT_BYTES: u64 = 256 << 20;

/// One run of optimizing.
pub(crate) struct Optimizer {
    run: RunState,
    encoder: Reencoder,
    window: Vec<Run>,
    /// The recipe nodes that are settled once the window is.
    finished_nodes: Vec<ChunkId>,
    /// The size at which it stops.
    target_bytes: u64,
    /// What the copies that it has replaced weigh.
    replaced_bytes: u64,
    /// What `replaced_bytes` was at the last sweep.
    swept_at: u64,
    /// What it has written only to sweep.
    swept_bytes: u64,
}

/// Whether a chunk is where it is going to stay, and is newer than those that are yet to be reached.
fn is_newer(mark: Mark) -> bool {
    mark.has(Flag::Settled) && (mark.is_newest() || mark.has(Flag::Reached))
}

/// Only what is newer may be a base, or what must stay as it is anyway.
fn is_eligible(mark: Mark) -> bool {
    is_newer(mark) || mark.has(Flag::NewestBase)
}

impl Optimizer {
    pub(crate) async fn run(
        cx: Arc<UpkeepContext>,
        progress: Reporter,
        start: Start,
        target: f64,
        is_full: bool,
    ) -> Result<()> {
        let mut run = resume(cx, progress, Purpose::Optimize, start, is_full).await?;
        sum_up_lists(&mut run, &HashSet::new()).await?;
        run.progress.begin(UpkeepStage::Encoding, run.totals.chunks).await;
        let target_bytes = (stored_bytes(&run.totals) as f64 * target) as u64;
        let encoder = Reencoder::new(run.cx.memory_bytes, is_eligible);
        let (window, finished_nodes, replaced_bytes, swept_at, swept_bytes) = Default::default();
        let mut optimizer = Self {
            run,
            encoder,
            window,
            finished_nodes,
            target_bytes,
            replaced_bytes,
            swept_at,
            swept_bytes,
        };
        let is_complete = optimizer.encode_all().await?;

        let Optimizer { mut run, .. } = optimizer;
        run.progress.begin(UpkeepStage::Sweeping, run.totals.containers).await;
        let keys = run.cx.log.keys();
        let must_go = |it: &Container| keys.is_exposed_and_replaced(it.generation);
        sweep(&mut run, DEFAULT_MAX_WASTE_PERCENT, must_go).await?;
        let deferred_bytes = if is_complete { run.totals.deferred_bytes } else { 0 };
        run.finish(StoreTotals { deferred_bytes, ..Default::default() })
    }

    /// Returns whether it came to the end before it came to its target.
    async fn encode_all(&mut self) -> Result<bool> {
        if !self.walk_changes(Tier::Newest).await? {
            return Ok(false);
        }
        let run = &mut self.run;
        run.prune(Queue::Outdated).await?;
        keep_newest_bases(run).await?;
        // If nothing newest was rewritten, no base is about to become a delta.
        if self.replaced_bytes > 0 {
            self.replaced_bytes += rebase_older(run, &mut self.encoder).await?;
        }
        if !(self.walk_changes(Tier::Older).await? && self.settle_the_rest().await?) {
            return Ok(false);
        }
        for head in &self.run.lists {
            let tenant = TenantId::try_from(&head.tenant)?;
            let state = self.run.ledger.tenant(tenant)?;
            if !is_optimized(&state) {
                let (optimized_records, optimized_newest) = (state.records, state.newest.clone());
                let state = TenantState { optimized_records, optimized_newest, ..state };
                self.run.ledger.set_tenant(tenant, state)?;
            }
        }
        Ok(true)
    }

    /// Goes through the snapshots that have come into `tier` since the last run, each tenant's
    /// from the newest on. Returns whether it came to the end before it came to its target.
    async fn walk_changes(&mut self, tier: Tier) -> Result<bool> {
        for head in self.run.lists.clone() {
            let tenant = TenantId::try_from(&head.tenant)?;
            let state = self.run.ledger.tenant(tenant)?;
            let is_in_tier =
                |root: &Link| state.newest.contains_key(&root.id) == (tier == Tier::Newest);
            let mut scan = ListScan::since(tenant, &head, state.optimized_records);
            let mut others = Some(state.newest.values().chain(state.optimized_newest.values()));
            while !is_optimized(&state) && others.is_some() {
                let roots: Vec<_> = match scan.remaining() {
                    0 => others.take().into_iter().flatten().copied().collect(),
                    _ => {
                        scan.next_page(&self.run.cx.log)?.iter().filter_map(|it| it.root).collect()
                    }
                };
                for root in roots.into_iter().filter(is_in_tier) {
                    if !self.walk(root, tier).await? {
                        return Ok(false);
                    }
                }
                self.run.progress.spend(READ_EFFORT).await;
            }
        }
        self.settle(tier).await.map(|()| true)
    }

    async fn walk(&mut self, root: Link, tier: Tier) -> Result<bool> {
        let mut walk = UnsettledWalk::new(&self.run, root, tier)?;
        while let Some(step) = walk.next(&self.run)? {
            let is_gap = matches!(step, Step::Gap) && tier == Tier::Newest;
            match step {
                Step::Chunks(_) if self.has_reached_target() => return Ok(false),
                Step::Chunks(ids) => self.reach(ids, tier).await?,
                Step::Finished(node) => self.finished_nodes.push(node),
                Step::Gap => {}
            }
            // Chunks that lie far apart in a snapshot would seem scattered in one window.
            if is_gap || self.window.len().max(self.finished_nodes.len()) >= WINDOW_CHUNKS {
                self.settle(tier).await?;
            }
        }
        Ok(true)
    }

    /// Takes the outdated chunks that no walk has come to, such as those of a snapshot that was
    /// purged, and the bases that no newest chunk needs any more. Each round frees one more of a chain.
    async fn settle_the_rest(&mut self) -> Result<bool> {
        for _ in 0..=MAX_DELTA_DEPTH {
            self.run.prune(Queue::Outdated).await?;
            keep_newest_bases(&mut self.run).await?;
            let mut scan = Scan::of(Queue::Outdated);
            while let Some(segments) =
                self.run.ledger.segments_with(&mut scan, Mark::is_outdated)?
            {
                for segment in segments {
                    if self.has_reached_target() {
                        return Ok(false);
                    }
                    self.reach(self.run.ledger.chunks_of(segment, |_, _| true)?, Tier::Older)
                        .await?;
                    if self.window.len() >= WINDOW_CHUNKS {
                        self.settle(Tier::Older).await?;
                    }
                }
            }
            self.settle(Tier::Older).await?;
        }
        Ok(true)
    }

    /// Adds those of `ids` to the window that are this tier's to judge.
    async fn reach(&mut self, ids: Vec<ChunkId>, tier: Tier) -> Result<()> {
        let ledger = &self.run.ledger;
        for id in ids {
            let is_ours = ledger.find(id)?.is_some_and(|mark| match tier {
                Tier::Newest => !mark.is_laid_out_for_another(),
                _ => mark.is_outdated(),
            });
            if is_ours && ledger.set(id, Flag::Reached)? && !ledger.is_lost(id)? {
                self.window.push(id.into());
            }
        }
        self.run.note_work(READ_EFFORT).await;
        Ok(())
    }

    fn has_reached_target(&self) -> bool {
        let RunState { progress, rewriter, totals, .. } = &self.run;
        let written = progress.report().written_bytes - self.swept_bytes + rewriter.bytes();
        let size = (stored_bytes(totals) + written).saturating_sub(self.replaced_bytes);
        self.target_bytes > 0 && !progress.is_dry_run && size <= self.target_bytes
    }

    /// Judges the window, and rewrites what should move to `tier`.
    async fn settle(&mut self, tier: Tier) -> Result<()> {
        let records = self.run.reader().records(&mem::take(&mut self.window))?;
        let moves = match tier {
            Tier::Newest => alloc::vec![is_scattered(&records); records.len()],
            _ => self.judge_older(&records)?,
        };
        let (mut moving, mut staying) = (Vec::new(), Vec::new());
        for (record, moves) in records.iter().zip(moves) {
            let moves = moves && record.frame.class.tier != Tier::Blocks;
            if moves { &mut moving } else { &mut staying }.push(record.clone());
        }
        if tier == Tier::Newest {
            for record in self.run.reader().with_bases(&staying)? {
                self.run.ledger.set(record.row.id, Flag::NewestBase)?;
            }
        }
        for record in staying {
            self.stay(&record)?;
        }
        self.run.progress.report().rewritten_chunks += moving.len() as u64;
        if !moving.is_empty() && !self.run.progress.is_dry_run {
            for record in &moving {
                self.run.ledger.with(record.row.id, |mark| mark.clear(Flag::Settled))?;
            }
            let _read_ahead = self.run.reserve(&moving).await?;
            for record in moving {
                self.rewrite(&record, tier)?;
                self.run.progress.spend(record.row.length as usize).await;
            }
        }
        for node in mem::take(&mut self.finished_nodes) {
            self.run.ledger.set(node, Flag::Settled)?;
        }
        self.commit_if_due().await?;
        self.run.progress.advance(records.len() as u64);
        self.run.pause(records.len() * 1024).await;
        Ok(())
    }

    /// For each of these chunks that only older snapshots have, whether to encode it as such.
    fn judge_older(&mut self, records: &[Arc<Record>]) -> Result<Vec<bool>> {
        let are_due = records.iter().map(|record| self.is_due(record));
        let are_due: Vec<_> = are_due.collect::<Result<_>>()?;
        let due = || records.iter().zip(&are_due).filter(|(_, is_due)| **is_due).map(|it| it.0);
        self.encoder.look_up(&self.run.cx.chunks, &Vec::from_iter(due().cloned()));
        let (mut gains, mut gaining_bytes) = (Vec::new(), 0);
        for (record, &is_due) in records.iter().zip(&are_due) {
            let would_gain = is_due
                && (record.row.encoding.base().is_some()
                    || may_shrink(&record.frame)
                    || self.encoder.may_find_base(&self.run, record)?);
            gaining_bytes += u64::from(record.row.length) * u64::from(would_gain);
            gains.push(would_gain);
        }
        // Once so many leave a container, a sweep would copy the others anyway.
        let due_bytes: u64 = due().map(|record| u64::from(record.row.length)).sum();
        Ok(if gaining_bytes * WORTHWHILE_SHARE > due_bytes { are_due } else { gains })
    }

    /// Whether a chunk that only older snapshots hold has yet to be encoded as such.
    fn is_due(&self, record: &Record) -> Result<bool> {
        let (ledger, Record { row, frame, .. }) = (&self.run.ledger, record);
        let has_new_relative =
            row.encoding == Encoding::Whole && ledger.relative(row.id)?.is_some();
        Ok((frame.class.tier != Tier::Older || has_new_relative)
            && row.encoding != Encoding::Node
            && !ledger.mark(row.id)?.has(Flag::NewestBase))
    }

    fn stay(&mut self, record: &Record) -> Result<()> {
        self.encoder.remember(record);
        self.run.ledger.set(record.row.id, Flag::Settled).map(drop)
    }

    fn rewrite(&mut self, record: &Record, tier: Tier) -> Result<()> {
        self.replaced_bytes += weight(record);
        let is_known_best = match record.row.encoding {
            Encoding::Node => true,
            Encoding::Whole => tier == Tier::Newest && record.frame.class.tier == tier,
            Encoding::Delta { base } => are_newer(&self.run.ledger, base)?,
        };
        if !is_known_best {
            self.encoder.encode(&mut self.run, record, tier)?;
            return self.run.ledger.set(record.row.id, Flag::Settled).map(drop);
        }
        // A delta within its own snapshot is far longer than one against the next version of it.
        let Row { length, encoded_length, encoding, .. } = record.row;
        let is_long =
            tier == Tier::Older && encoding != Encoding::Node && encoded_length > length / 64;
        let limit = (encoded_length - encoded_length / 8) as usize;
        if !(is_long && self.encoder.rebase(&mut self.run, record, limit)?) {
            self.run.copy(record, tier)?;
        }
        self.stay(record)
    }

    async fn commit_if_due(&mut self) -> Result<()> {
        let run = &mut self.run;
        if !run.rewriter.is_full() {
            return Ok(());
        }
        run.commit().await?;
        let enough = MIN_SWEPT_BYTES.max(stored_bytes(&run.totals) / 16);
        if self.replaced_bytes - self.swept_at > enough {
            let before = *run.progress.report();
            sweep(run, 50, |_| false).await?;
            let mut report = run.progress.report();
            self.swept_bytes += report.written_bytes - before.written_bytes;
            (self.swept_at, report.stage_done) = (self.replaced_bytes, before.stage_done);
        }
        Ok(())
    }
}

fn is_optimized(state: &TenantState) -> bool {
    state.optimized_records == state.records
        && state.optimized_newest.keys().eq(state.newest.keys())
}

fn are_newer(ledger: &Ledger, chunks: Run) -> Result<bool> {
    chunks.ids().try_fold(true, |so_far, id| Ok(so_far && is_newer(ledger.mark(id)?)))
}
