//! Optimizing: the newest snapshots come to lie in order and whole, and older ones become deltas
//! against them. That is the backward delta compression of "ShieldReduce: Fine-Grained Shielded
//! Data Reduction".

mod rebase;

use alloc::{sync::Arc, vec::Vec};
use core::mem;

use hashbrown::{HashMap, HashSet};
use sealstore_format::{Codec, Encoding, Result, Row, Run, TenantId, Tier};
use sealstore_log::ListScan;
use sealstore_proto::v1::{StoreTotals, UpkeepStage};
use sealstore_read::Record;

use self::rebase::rebase_older;
use crate::{
    context::UpkeepContext,
    encode::Reencoder,
    ledger::{Container, Flag, Ledger, Mark},
    progress::{READ_EFFORT, Reporter},
    run::{Purpose, RunState, stored_bytes, weight},
    sweep::{DEFAULT_MAX_WASTE_PERCENT, sweep},
    walk::{RecipeWalk, SnapshotWalk},
};

/// How many consecutive chunks of a snapshot, a *window*, are judged together: about 16 MiB.
const WINDOW_CHUNKS: usize = 1024;
/// A window of a newest snapshot is laid out anew once one in this many bytes is out of place.
const MISPLACED_SHARE: u64 = 8;
/// A frame is in place if one in this many of its bytes, and of the bytes among them, is wanted.
const DENSITY: u64 = 4;
const MIN_RAW_FRAME_BYTES: u32 = 128 << 10;
/// Only so many of a tenant's latest names are looked at for series.
const MAX_NAMES: usize = 1 << 16;
/// Copies that were replaced are swept up whenever they come to this, or a 16th of the store.
const MIN_SWEPT_BYTES: u64 = 256 << 20;

/// One run of optimizing.
pub(crate) struct Optimizer {
    run: RunState,
    encoder: Reencoder,
    /// The size at which it stops.
    target_bytes: u64,
    /// What the copies that it has replaced weigh.
    replaced_bytes: u64,
    /// What `replaced_bytes` was at the last sweep.
    swept_at: u64,
    /// What it has written only to sweep.
    swept_bytes: u64,
}

type Name = [u8; 32];

/// Only what is newer may be a base, or what must stay as it is anyway.
fn is_eligible(mark: Mark) -> bool {
    mark.has(Flag::Settled) || mark.has(Flag::NewestBase)
}

impl Optimizer {
    pub(crate) async fn run(cx: Arc<UpkeepContext>, progress: Reporter, target: f64) -> Result<()> {
        let mut run = RunState::open(cx, progress, Purpose::Optimize).await?;
        run.survey().await?;
        run.progress.begin(UpkeepStage::Encoding, run.totals.chunks).await;
        let target_bytes = (stored_bytes(&run.totals) as f64 * target) as u64;
        let encoder = Reencoder::new(run.cx.memory_bytes, is_eligible);
        let mut optimizer =
            Self { run, encoder, target_bytes, replaced_bytes: 0, swept_at: 0, swept_bytes: 0 };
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
        if !self.walk(Tier::Newest).await? {
            return Ok(false);
        }
        let run = &mut self.run;
        let done = run.progress.report().stage_done;
        // If nothing newest was rewritten, no base is about to become a delta.
        if self.replaced_bytes > 0 {
            self.replaced_bytes += rebase_older(run, &mut self.encoder).await?;
            run.progress.begin(UpkeepStage::Encoding, run.totals.chunks).await;
            run.progress.advance(done);
        }
        self.walk(Tier::Older).await
    }

    /// Goes through the chunks that the snapshots of `tier` are the newest to hold. Returns
    /// whether it came to the end before it came to its target.
    async fn walk(&mut self, tier: Tier) -> Result<bool> {
        let (mut snapshots, mut window) = (SnapshotWalk::new(&self.run.lists), Vec::new());
        let (mut last_tenant, mut series) = (None, HashSet::new());
        while let Some((tenant, info)) = snapshots.next(&self.run.cx.log)? {
            if last_tenant.replace(tenant) != Some(tenant) {
                series = self.series_of(tenant).await?;
            }
            let is_newest =
                info.is_volume() || (info.is_listed() && series.remove(&info.name_digest()));
            let mut recipe = RecipeWalk::of(&info);
            while is_newest == (tier == Tier::Newest)
                && let Some(ids) = self.run.next_node(&mut recipe, Flag::Entered)?
            {
                if self.has_reached_target() {
                    return Ok(false);
                }
                for id in ids.into_iter().skip(1) {
                    let ledger = &self.run.ledger;
                    if ledger.set(id, Flag::Reached)? && !ledger.is_lost(id)? {
                        window.push(Run::from(id));
                    }
                }
                if window.len() >= WINDOW_CHUNKS {
                    self.settle(mem::take(&mut window), tier).await?;
                }
                self.run.progress.spend(READ_EFFORT).await;
            }
            self.run.progress.spend(READ_EFFORT / 32).await;
        }
        self.settle(window, tier).await.map(|()| true)
    }

    /// The names whose newest snapshot is likely to be restored and built on: that of the latest,
    /// and those that recur. A name that is used once is taken to hold a date or a version.
    async fn series_of(&mut self, tenant: TenantId) -> Result<HashSet<Name>> {
        let mut scan = ListScan::new(&self.run.cx.log, tenant);
        let (mut seen, mut series) = (HashSet::new(), HashSet::new());
        while scan.remaining() > 0 && seen.len() < MAX_NAMES {
            let page = scan.next_page(&self.run.cx.log)?;
            for info in page.iter().filter(|it| !it.is_partial && !it.is_replaced) {
                if !seen.insert(info.name_digest()) || (series.is_empty() && info.is_listed()) {
                    series.insert(info.name_digest());
                }
            }
            self.run.progress.spend(READ_EFFORT).await;
        }
        Ok(series)
    }

    fn has_reached_target(&self) -> bool {
        let RunState { progress, rewriter, totals, .. } = &self.run;
        let written = progress.report().written_bytes - self.swept_bytes + rewriter.bytes();
        let size = (stored_bytes(totals) + written).saturating_sub(self.replaced_bytes);
        self.target_bytes > 0 && !progress.is_dry_run && size <= self.target_bytes
    }

    async fn settle(&mut self, window: Vec<Run>, tier: Tier) -> Result<()> {
        let records = self.run.reader().records(&window)?;
        let moves_all = tier == Tier::Newest && is_scattered(&records);
        let (mut moving, mut staying) = (Vec::new(), Vec::new());
        for record in &records {
            let moves = record.frame.class.tier != Tier::Blocks
                && (moves_all || (tier == Tier::Older && self.is_due(record)?));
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
            let _read_ahead = self.run.reserve(&moving).await?;
            let wanted = if tier == Tier::Older { moving.as_slice() } else { &[] };
            self.encoder.look_up(&self.run.cx.chunks, wanted);
            for record in moving {
                self.rewrite(&record, tier)?;
                self.run.progress.spend(record.row.length as usize).await;
            }
            self.commit_if_due().await?;
        }
        self.run.progress.advance(records.len() as u64);
        self.run.progress.spend(records.len() * 1024).await;
        Ok(())
    }

    /// Whether a chunk that only older snapshots hold has yet to be encoded as such.
    fn is_due(&self, record: &Record) -> Result<bool> {
        let (ledger, Record { row, frame, .. }) = (&self.run.ledger, record);
        let has_new_relative =
            row.encoding == Encoding::Whole && ledger.relative(row.id)?.is_some();
        Ok((frame.class.tier != Tier::Older || has_new_relative)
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
            Encoding::Delta { base } => are_settled(&self.run.ledger, base)?,
        };
        if !is_known_best {
            return self.encoder.encode(&mut self.run, record, tier);
        }
        // A delta within its own snapshot is far longer than one against the next version of it.
        let Row { length, encoded_length, encoding, .. } = record.row;
        let may_shrink =
            tier == Tier::Older && encoding != Encoding::Node && encoded_length > length / 64;
        let limit = (encoded_length - encoded_length / 8) as usize;
        if !(may_shrink && self.encoder.rebase(&mut self.run, record, limit)?) {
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

fn are_settled(ledger: &Ledger, chunks: Run) -> Result<bool> {
    chunks.ids().try_fold(true, |so_far, id| Ok(so_far && ledger.mark(id)?.has(Flag::Settled)))
}

/// Whether enough of these consecutive chunks of a snapshot lie badly for moving them all to pay.
fn is_scattered(records: &[Arc<Record>]) -> bool {
    // No frame can hold two epochs, so each is judged as if the others were not between.
    let (mut frames, mut ends) = (HashMap::new(), HashMap::<_, u64>::new());
    for record in records {
        let so_far = ends.entry(record.frame.class.tags).or_default();
        let (start, end) = (*so_far, *so_far + u64::from(record.row.length));
        *so_far = end;
        let used = frames.entry(record.frame.serial).or_insert((record, start..end, 0, 0));
        used.1.end = end;
        used.2 += end - start;
        used.3 += u64::from(record.row.encoded_length);
    }
    let misplaced = frames.into_values().filter(|(first, span, bytes, encoded_bytes)| {
        let Some(place) = first.frame.place() else { return false };
        // Compressing harder would gain nothing.
        let is_raw = place.codec == Codec::None && place.length >= MIN_RAW_FRAME_BYTES;
        let is_whole = first.row.encoding == Encoding::Whole;
        let is_dense = *encoded_bytes * DENSITY >= place.length.into()
            && *bytes * DENSITY >= span.end - span.start;
        let end = ends.get(&first.frame.class.tags).copied().unwrap_or_default();
        match first.frame.class.tier {
            // Deltas within a snapshot are few and small, so their frames span far.
            Tier::Newest => is_whole && !is_dense && span.start > 0 && span.end < end,
            Tier::Fresh => !(is_whole && is_raw && is_dense),
            Tier::Older => true,
            Tier::Blocks => false,
        }
    });
    misplaced.map(|(_, _, bytes, _)| bytes).sum::<u64>() * MISPLACED_SHARE > ends.values().sum()
}
