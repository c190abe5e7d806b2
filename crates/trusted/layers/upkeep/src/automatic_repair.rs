//! The repair that nobody asks for. It looks only at the suspects, and at what builds on them.

use alloc::sync::Arc;

use sealstore_format::{ErrorCode, Result};
use sealstore_log::Suspicion;
use sealstore_read::Sample;

use crate::{
    context::UpkeepContext,
    inspect::{self, containers::inspect_containers},
    progress::Reporter,
    repair::{Repairer, open_for_repair},
    verdicts::{Audience, Verdicts, check_snapshots},
};

/// Each attempt may meet damage that the one before knew nothing of.
const ATTEMPTS: usize = 4;

/// Deals with all that is suspected, if anything is. It begins with an inventory, unless the caller
/// `has_looked` just now.
pub(crate) async fn repair_suspects(
    cx: Arc<UpkeepContext>,
    progress: Reporter,
    has_looked: bool,
) -> Result<()> {
    let mut outcome = Ok(());
    for attempt in 0..ATTEMPTS {
        let suspicion = cx.log.look_for_damage(attempt > 0 || !has_looked);
        if *suspicion == Suspicion::default() {
            break;
        }
        outcome = repair_once(&cx, progress.quiet(), &suspicion).await;
        if !matches!(outcome, Ok(()) | Err(ErrorCode::Damaged)) {
            break;
        }
    }
    outcome
}

/// Runs `task` once the suspects are dealt with, and again if it meets more damage. Otherwise
/// retention would take a damaged snapshot for a good one, and upkeep would stop at the damage.
pub(crate) async fn repair_before<F: Future<Output = Result<()>>>(
    cx: Arc<UpkeepContext>,
    progress: Reporter,
    task: impl Fn(Arc<UpkeepContext>, Reporter) -> F,
) -> Result<()> {
    if progress.is_dry_run {
        return task(cx, progress).await;
    }
    cx.log.look_before_deleting();
    // Healing comes first too, or a rule could forget a snapshot that this very run makes whole.
    if cx.log.lost_chunks().is_some() {
        cx.log.suspects.add(&Suspicion { healable: true, ..Default::default() });
    }
    for attempt in 0..ATTEMPTS {
        match repair_suspects(cx.clone(), progress.clone(), attempt == 0).await {
            // The task may be what makes room.
            Ok(()) | Err(ErrorCode::DiskFull) => {}
            Err(error) => return Err(error),
        }
        match task(cx.clone(), progress.clone()).await {
            Err(ErrorCode::Damaged) if cx.log.suspects.current().has_damage() => {}
            ended => return ended,
        }
    }
    Err(ErrorCode::Damaged)
}

async fn repair_once(
    cx: &Arc<UpkeepContext>,
    mut progress: Reporter,
    suspicion: &Suspicion,
) -> Result<()> {
    // This is dismissed first, so that a backup which arrives meanwhile asks for another run.
    cx.log.suspects.dismiss(&Suspicion { healable: suspicion.healable, ..Default::default() });
    if !suspicion.has_damage() && cx.log.lost_chunks().is_none() {
        return Ok(());
    }
    let has_gap = suspicion.records && inspect::inspect_records(&cx.log, &mut progress).await?;
    let mut run = open_for_repair(cx.clone(), progress, has_gap).await?;
    if suspicion.everything {
        inspect_containers(&mut run, Sample::new(&cx.log.host, 1.0)?).await?;
    }
    let salvaged = Repairer::run(&mut run, suspicion).await?;
    run.progress.note(|found| (found.checked_snapshots, found.damaged_snapshots) = (0, 0));
    check_snapshots(&mut run, Verdicts::Tell(Audience::Nobody)).await.and(salvaged)
}
