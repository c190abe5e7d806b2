//! Keeps backward chains from growing with every run.
//!
//! When a former newest chunk becomes a delta, all that builds on it gets one deeper, and at the
//! limit it has to stay whole. So its dependants first move on to the new newest chunks, where that
//! costs little.

use alloc::{sync::Arc, vec::Vec};

use sealstore_format::{MAX_DELTA_DEPTH, Result, Run, Tier};
use sealstore_read::Record;

use super::is_eligible;
use crate::{
    encode::Reencoder,
    ledger::{Container, Scan},
    progress::READ_EFFORT,
    run::{RunState, weight},
};

/// Chains that are lower than this may as well grow.
const MIN_HEIGHT: u8 = 2;

/// Gives older deltas new bases where that pays. Returns what the replaced copies weigh.
pub(crate) async fn rebase_older(run: &mut RunState, encoder: &mut Reencoder) -> Result<u64> {
    run.commit().await?;
    let (mut scan, mut replaced_bytes, began) = (Scan::default(), 0, run.position.sequence);
    let wanted = |each: &Container| each.sequence <= began && each.sound > 0;
    while let Some((id, _)) = run.ledger.next_container(&mut scan, wanted)? {
        let (table, mut due, mut limits) = (run.reader().table(id)?, Vec::new(), Vec::new());
        for record in table.records().iter().filter(|it| it.frame.class.tier == Tier::Older) {
            if run.is_in_force(id, record)?
                && let Some(limit) = longest_worthwhile(run, record)?
            {
                due.push(Arc::new(record.clone()));
                limits.push(limit);
            }
        }
        run.progress.spend(READ_EFFORT + 256 * table.records().len()).await;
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
    run.commit().await?;
    if replaced_bytes > 0 {
        // The heights are surveyed anew, since one never falls while its chunk has any dependant.
        run.change_all_marks(|mark| (mark.height, mark.dependants) = (0, 0)).await?;
        run.survey().await?;
    }
    Ok(replaced_bytes)
}

/// How long a delta may become to get off a base that is about to become a delta itself.
fn longest_worthwhile(run: &RunState, record: &Record) -> Result<Option<usize>> {
    let (mut height, row) = (0, &record.row);
    for id in row.encoding.base().into_iter().flat_map(Run::ids) {
        if !is_eligible(run.ledger.mark(id)?)
            && run.reader().record(id)?.frame.class.tier != Tier::Older
        {
            height = run.ledger.mark(row.id)?.height + 1;
        }
    }
    // The nearer the limit, the likelier it is that the base would otherwise stay whole.
    let allowance = row.length >> (3 + MAX_DELTA_DEPTH.saturating_sub(height));
    Ok((height >= MIN_HEIGHT).then_some((row.encoded_length + allowance) as usize))
}
