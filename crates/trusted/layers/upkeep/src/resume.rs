//! Begins a run of `gc` or `optimize`: takes the saved ledger up, or makes one in a full pass.
//!
//! Both come to the same steps. A full pass starts with an empty ledger, and so finds every
//! container and every snapshot to be new. It saves as it goes, and the next run goes on from there.

use alloc::{boxed::Box, collections::BTreeSet, sync::Arc, vec::Vec};
use core::mem;

use sealstore_format::{ErrorCode, Result, require};
use sealstore_log::{History, SnapshotInfo};
use sealstore_proto::{internal::ListHead, v1::UpkeepStage};

use crate::{
    context::UpkeepContext,
    heal::heal_before_collecting,
    ledger::{Bookmark, FullPass, Ledger, STALE, Saved, Sizes, WRONG},
    log_usage::LogUsage,
    progress::{READ_EFFORT, Reporter},
    run::{Phase, Purpose, RunState, hold_roots, most_containers, release_roots, survey},
    walk::SnapshotWalk,
};

const FULL_PASS_SECONDS: u64 = 90 * 24 * 3600;

/// The ledger that a run begins with.
pub(crate) enum Start {
    Saved(Box<Saved>),
    /// A new one, which takes the place of any that is saved.
    Afresh,
    /// A new one for this run only.
    Unkept,
}

impl Start {
    /// The ledger of earlier runs, which is yet to be brought up to the log.
    pub(crate) fn ledger(&self) -> Option<&Ledger> {
        if let Self::Saved(saved) = self { Some(&saved.ledger) } else { None }
    }
}

/// Runs `task` with the saved ledger, and afresh if there is none or it proves to be of no use.
pub(crate) async fn with_saved_ledger<F: Future<Output = Result<()>>>(
    cx: Arc<UpkeepContext>,
    progress: Reporter,
    task: impl Fn(Arc<UpkeepContext>, Reporter, Start) -> F,
) -> Result<()> {
    // Healing has to search the whole store anyway, and what is lost cannot be counted.
    if cx.log.lost_chunks().is_some() {
        return task(cx, progress, Start::Unkept).await;
    }
    if let Some(saved) = load(&cx, progress.is_dry_run) {
        let before = *progress.report();
        let outcome = task(cx.clone(), progress.clone(), Start::Saved(saved.into())).await;
        match outcome {
            Err(STALE | WRONG) => {}
            // Nothing is known to be damaged, so the ledger may be what is wrong.
            Err(ErrorCode::Damaged) if !cx.log.suspects.current().has_damage() => {}
            ended => return ended,
        }
        cx.pins.release();
        if progress.is_dry_run {
            *progress.report() = before;
        }
        progress.report().ledger_was_wrong |= outcome == Err(WRONG);
    }
    match task(cx.clone(), progress.clone(), Start::Afresh).await {
        // The host's file has not given back what this very run wrote.
        Err(STALE) if !progress.is_dry_run => cx.pins.release(),
        ended => return ended,
    }
    task(cx, progress, Start::Unkept).await
}

fn load(cx: &UpkeepContext, is_dry_run: bool) -> Option<Saved> {
    let mut saved = Ledger::load(&cx.log, cx.ledger_bytes(), !is_dry_run).ok()?;
    if saved
        .bookmark
        .shortening
        .is_some_and(|it| it.sequence == cx.log.base() && it.sequence > saved.log_usage.base)
    {
        saved.log_usage = LogUsage::since(cx.log.base());
    }
    let (head, totals, lists) = cx.log.totals_and_lists();
    let fits = saved.log_usage.base == cx.log.base()
        && saved.position.sequence <= head.sequence
        && !saved.ledger.is_outgrown_by(sizes(totals.containers, &lists));
    fits.then_some(saved)
}

fn sizes(containers: u64, lists: &[ListHead]) -> Sizes {
    // Forgotten and partial snapshots have roots too, and only the lengths of the lists count those.
    let records: u64 = lists.iter().map(|list| list.records.saturating_sub(list.first)).sum();
    let roots = count_snapshots(lists).max(records / 2);
    Sizes { containers, segments: 0, roots, tenants: lists.len() as u64 }
}

fn count_snapshots(lists: &[ListHead]) -> u64 {
    lists.iter().map(|list| list.snapshots + list.volumes.len() as u64).sum()
}

/// A run whose ledger has the counts of all that the log has. It makes a full pass if there is no
/// saved ledger, if one is due, or if it `is_full` by request.
pub(crate) async fn resume(
    cx: Arc<UpkeepContext>,
    progress: Reporter,
    purpose: Purpose,
    start: Start,
    is_full: bool,
) -> Result<RunState> {
    let mut run = RunState::new(cx, progress, purpose)?;
    let (now, mut expected_sum) = (run.cx.log.moment_at(run.progress.now).time, None);
    let keeps = !run.progress.is_dry_run && !matches!(start, Start::Unkept);
    if let Start::Saved(saved) = start {
        let Bookmark { full_pass, full_pass_time, .. } = saved.bookmark;
        Saved {
            ledger: run.ledger,
            position: run.position,
            log_usage: run.log_usage,
            bookmark: run.bookmark,
        } = *saved;
        run.phase = Phase::Unproven;
        let brought_up = bring_up(&mut run).await;
        brought_up.map_err(|error| if error == ErrorCode::Damaged { STALE } else { error })?;
        let segments = Sizes { segments: run.ledger.segment_count(), ..Default::default() };
        let is_due = !run.progress.is_dry_run
            && (now.abs_diff(full_pass_time) >= FULL_PASS_SECONDS
                || run.ledger.is_outgrown_by(segments));
        if full_pass.is_some() || !(is_full || is_due) {
            run.phase = Phase::Counting;
            return Ok(run);
        }
        expected_sum = Some(sum(&mut run).await?);
    }
    let full_pass = Some(FullPass { target: run.position, expected_sum });
    run.bookmark = Bookmark { full_pass, full_pass_time: now, ..Default::default() };
    begin_full_pass(&mut run, keeps).await?;
    bring_up(&mut run).await.map(|()| run)
}

/// Gives the run an empty ledger at the log's base, with the roots that the lists have now.
async fn begin_full_pass(run: &mut RunState, keeps: bool) -> Result<()> {
    let (log, budget) = (run.cx.log.clone(), run.cx.ledger_bytes());
    let sizes = sizes(most_containers(&log, run.position, &run.totals), &run.lists);
    let sizes = Sizes { segments: run.ledger.segment_count(), ..sizes };
    run.ledger = match keeps {
        true => Ledger::replacing_saved(&log, sizes, budget),
        false => Ledger::new(&log, sizes, budget),
    };
    (run.phase, run.log_usage) = (Phase::Counting, LogUsage::since(log.base()));
    run.position = History(&log).start()?;
    let (mut snapshots, mut order, mut empty) = (SnapshotWalk::new(&run.lists), 0, BTreeSet::new());
    while let Some((_, info)) = snapshots.next(&log)? {
        if !info.is_volume() {
            run.add_snapshot(&info, order, empty.contains(&info.id.0))?;
            empty.extend(info.root.is_none().then_some(info.id.0));
        }
        order += 1;
        run.progress.spend(READ_EFFORT / 32).await;
    }
    keep_volumes(run)
}

/// Ends the full pass if one is under way, and then takes in all that the log has gained.
async fn bring_up(run: &mut RunState) -> Result<()> {
    let target = run.bookmark.full_pass.map(|pass| pass.target);
    if let Some(FullPass { target, expected_sum }) = run.bookmark.full_pass {
        run.progress.report().was_full_pass = true;
        run.read_log(target).await?;
        if run.ledger.has_lost_chunks() {
            // Healing writes to the log, which must not rest on a ledger that is yet to be proven.
            require(run.phase != Phase::Unproven, STALE)?;
            run.ledger.stop_keeping();
            if run.purpose == Purpose::Collect {
                heal_before_collecting(run).await?;
            }
        }
        count(run).await?;
        if let Some(expected) = expected_sum.filter(|_| run.position == target) {
            let is_wrong = sum(run).await? != expected;
            run.progress.report().ledger_was_wrong |= is_wrong;
        }
        run.bookmark.full_pass = None;
        run.save();
    }
    if !run.progress.is_dry_run {
        run.cx.log.settle()?;
    }
    let head;
    (head, run.totals, run.lists) = run.cx.log.totals_and_lists();
    // A full pass has the volumes of its target, so nothing is left to do if that is the head.
    if target == Some(head) {
        return require(run.position == head, ErrorCode::Damaged);
    }
    run.read_log(head).await?;
    keep_volumes(run)?;
    count(run).await
}

/// Makes the volumes in the run's lists the only roots that are no snapshot's.
fn keep_volumes(run: &mut RunState) -> Result<()> {
    let (earlier, mut keys) = (mem::take(&mut run.bookmark.loose_roots), BTreeSet::new());
    let volumes = run.lists.iter().flat_map(|list| list.volumes.clone());
    for info in volumes.map(SnapshotInfo::new).collect::<Result<Vec<_>>>()? {
        keys.extend(info.root.map(|root| run.add_loose(root, info.snapshot.damaged)).transpose()?);
    }
    earlier.difference(&keys).try_for_each(|&key| run.ledger.roots.purge(key))
}

async fn count(run: &mut RunState) -> Result<()> {
    run.progress.begin(UpkeepStage::Marking, count_snapshots(&run.lists)).await;
    hold_roots(run, true).await?;
    release_roots(run).await?;
    run.progress.begin(UpkeepStage::Surveying, run.totals.containers).await;
    survey(run).await
}

async fn sum(run: &mut RunState) -> Result<u128> {
    let (mut page, mut sum) = (0, 0u128);
    while let Some(part) = run.ledger.sum_of_page(page)? {
        (page, sum) = (page + 1, sum.wrapping_add(part));
        run.progress.spend(READ_EFFORT).await;
    }
    Ok(sum)
}
