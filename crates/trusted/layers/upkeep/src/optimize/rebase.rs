//! Sees to the deltas whose bases have left the newest snapshots, before those become deltas too.
//!
//! When that happens, all that builds on such a base gets one deeper, and at the limit the base has
//! to stay whole. So its dependants first move on to the new newest chunks, where that costs little.

use alloc::vec::Vec;

use sealstore_format::{MAX_DELTA_DEPTH, Result, Run, Tier};
use sealstore_read::Record;

use crate::{
    encode::Reencoder,
    ledger::{Flag, Mark, Queue},
    run::{Dependants, RunState, weight},
};

/// Chains that are lower than this may as well grow.
const MIN_HEIGHT: u8 = 2;

fn is_to_move(mark: Mark) -> bool {
    mark.is_outdated() && !mark.has(Flag::NewestBase)
}

/// Flags the outdated chunks that must stay as they are, since a newest snapshot builds on them.
pub(super) async fn keep_newest_bases(run: &mut RunState) -> Result<()> {
    let mut dependants = Dependants::of(run, Queue::Outdated, is_to_move).await?;
    let has_stayed = |mark: Mark| mark.is_live() && mark.has(Flag::Settled);
    while let Some(mut deltas) = dependants.next(run, has_stayed).await? {
        // A settled delta outside the older tier is a newest chunk, or itself the base of one.
        deltas.retain(|delta| {
            delta.frame.class.tier != Tier::Older
                || run.ledger.mark(delta.row.id).is_ok_and(Mark::is_newest)
        });
        for record in run.reader().with_bases(&deltas)? {
            run.ledger.set(record.row.id, Flag::NewestBase)?;
        }
    }
    Ok(())
}

/// Gives older deltas new bases where that pays. Returns what the replaced copies weigh.
pub(super) async fn rebase_older(run: &mut RunState, encoder: &mut Reencoder) -> Result<u64> {
    run.commit().await?;
    let is_high = |mark: Mark| is_to_move(mark) && mark.height >= MIN_HEIGHT;
    let mut dependants = Dependants::of(run, Queue::Outdated, is_high).await?;
    let (mut replaced_bytes, has_dependants) = (0, |mark: Mark| mark.height + 1 >= MIN_HEIGHT);
    while let Some(deltas) = dependants.next(run, has_dependants).await? {
        let (mut due, mut limits) = (Vec::new(), Vec::new());
        for record in deltas.into_iter().filter(|it| it.frame.class.tier == Tier::Older) {
            if let Some(limit) = longest_worthwhile(run, &record)? {
                due.push(record);
                limits.push(limit);
            }
        }
        let _read_ahead = if due.is_empty() { None } else { Some(run.reserve(&due).await?) };
        for (record, limit) in due.into_iter().zip(limits) {
            if encoder.rebase(run, &record, limit)? {
                replaced_bytes += weight(&record);
                run.progress.report().rewritten_chunks += 1;
            }
            run.progress.spend(record.row.length as usize).await;
        }
        run.commit_if_full().await?;
    }
    run.commit().await.map(|()| replaced_bytes)
}

/// How long a delta may become to get off a base that is about to become a delta itself.
fn longest_worthwhile(run: &RunState, record: &Record) -> Result<Option<usize>> {
    let (mut height, row) = (0, &record.row);
    for id in row.encoding.base().into_iter().flat_map(Run::ids) {
        if is_to_move(run.ledger.mark(id)?)
            && run.reader().record(id)?.frame.class.tier != Tier::Older
        {
            height = run.ledger.mark(row.id)?.height + 1;
        }
    }
    // The nearer the limit, the likelier it is that the base would otherwise stay whole.
    let allowance = row.length >> (3 + MAX_DELTA_DEPTH.saturating_sub(height));
    Ok((height >= MIN_HEIGHT).then_some((row.encoded_length + allowance) as usize))
}
