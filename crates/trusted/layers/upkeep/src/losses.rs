//! Chunks that cannot be read: how the log records them, and how long gc waits for them.

use alloc::{collections::BTreeMap, vec::Vec};

use hashbrown::HashSet;
use sealstore_format::{ErrorCode, Home, ObjectId, Result, placement};
use sealstore_log::{Change, Moment};
use sealstore_proto::internal::{LossChange, Placement};

use crate::{
    ledger::{Flag, Mark},
    progress::READ_EFFORT,
    run::RunState,
};

const RECORDED_AT_ONCE: usize = 1 << 15;

/// Missing files get the undo period to come back, and at least this long.
const MIN_WAIT_SECONDS: u64 = 24 * 3600;

/// Placements that declare the next `wanted` chunks, from `page` on, lost where they lie.
pub(crate) async fn as_lost(
    run: &mut RunState,
    page: &mut u32,
    wanted: fn(Mark, Home) -> bool,
) -> Result<Option<Vec<Placement>>> {
    let (mut by_container, mut count) = (BTreeMap::<_, Vec<_>>::new(), 0);
    while *page < run.ledger.pages() && count < RECORDED_AT_ONCE {
        for id in run.ledger.chunks(*page, wanted)? {
            let home = run.ledger.home(id)?.ok_or(ErrorCode::Internal)?;
            by_container.entry(home.container).or_default().push(id);
            count += 1;
        }
        *page += 1;
        run.progress.spend(READ_EFFORT / 8).await;
    }
    let place = |(id, chunks)| {
        let name = run.ledger.container(id)?.ok_or(ErrorCode::Internal)?.name(id);
        Ok(Placement { is_lost: true, ..placement(Some(name), chunks) })
    };
    (count > 0).then(|| by_container.into_iter().map(place).collect()).transpose()
}

/// Flags all chunks of these containers as unreadable.
pub(crate) async fn give_up_contents(
    run: &mut RunState,
    containers: &mut HashSet<ObjectId>,
) -> Result<()> {
    for page in (0..run.ledger.pages()).filter(|_| !containers.is_empty()) {
        for id in run.ledger.chunks(page, |_, home| containers.contains(&home.container))? {
            run.ledger.set(id, Flag::Unreadable)?;
        }
        run.progress.spend(READ_EFFORT).await;
    }
    containers.clear();
    Ok(())
}

pub(crate) async fn count_lost(run: &mut RunState) -> Result<u64> {
    let mut count = 0;
    for page in 0..run.ledger.pages() {
        let lost = run.ledger.chunks(page, |mark, home| mark.has(Flag::Unreadable) || home.is_lost);
        count += lost?.len() as u64;
        run.progress.spend(READ_EFFORT / 8).await;
    }
    Ok(count)
}

/// Has the log say whether any chunk is still lost.
pub(crate) async fn update_losses(run: &mut RunState) -> Result<()> {
    let losses = match (count_lost(run).await?, run.cx.log.lost_chunks()) {
        (0, Some(_)) => LossChange::Ended,
        (1.., None) => LossChange::GivenUp,
        _ => return Ok(()),
    };
    run.append(Change { losses, ..Default::default() }).map(drop)
}

/// Whether someone may yet put back files that the store has lost. Collecting now would free all
/// that only those files lead to.
pub(crate) fn waits_for_losses(run: &RunState) -> bool {
    let (log, now) = (&run.cx.log, run.cx.log.moment_at(run.progress.now));
    let since = log.lost_chunks().and_then(|losses| losses.links_lost_at);
    let seconds = log.policy().undo_seconds().max(MIN_WAIT_SECONDS);
    since.is_some_and(|since| Moment::from(&since).after(seconds, now) > now.reading)
}
