//! The repair that the store gives itself: it looks only at the suspects, and at what builds on them.

use alloc::sync::Arc;

use sealstore_format::{ErrorCode, Result};
use sealstore_log::Suspicion;
use sealstore_read::Sample;

use crate::{
    context::UpkeepContext,
    inspect::{self, containers::inspect_containers},
    pace::Pace,
    repair::{Repairer, open_for_repair},
    verdicts::{Audience, Verdicts, audit},
};

/// Each attempt may meet damage that the one before knew nothing of.
const ATTEMPTS: usize = 4;

/// Deals with all that is suspected, if anything is.
pub(crate) async fn mend(cx: Arc<UpkeepContext>, pace: Pace) -> Result<()> {
    let mut mended = Ok(());
    for _ in 0..ATTEMPTS {
        let suspicion = cx.log.look_for_damage(true);
        if *suspicion == Suspicion::default() {
            break;
        }
        mended = mend_once(&cx, pace.quiet(), &suspicion).await;
        if !matches!(mended, Ok(()) | Err(ErrorCode::Damaged)) {
            break;
        }
    }
    mended
}

/// Runs `task` once the suspects are dealt with, and again if it meets more damage. Otherwise
/// retention would take a damaged snapshot for a good one, and upkeep would stop at the damage.
pub(crate) async fn before<F: Future<Output = Result<()>>>(
    cx: Arc<UpkeepContext>,
    pace: Pace,
    task: impl Fn(Arc<UpkeepContext>, Pace) -> F,
) -> Result<()> {
    if pace.is_dry_run {
        return task(cx, pace).await;
    }
    cx.log.look_before_deleting();
    // Healing comes first too, or a rule could forget a snapshot that this very run makes whole.
    if cx.log.lost_chunks().is_some() {
        cx.log.suspects.add(&Suspicion { healable: true, ..Default::default() });
    }
    for _ in 0..ATTEMPTS {
        match mend(cx.clone(), pace.clone()).await {
            // The task may be what makes room.
            Ok(()) | Err(ErrorCode::DiskFull) => {}
            Err(error) => return Err(error),
        }
        match task(cx.clone(), pace.clone()).await {
            Err(ErrorCode::Damaged) if cx.log.suspects.current().has_damage() => {}
            ended => return ended,
        }
    }
    Err(ErrorCode::Damaged)
}

async fn mend_once(cx: &Arc<UpkeepContext>, mut pace: Pace, suspicion: &Suspicion) -> Result<()> {
    // First, so that a backup which arrives meanwhile asks for another run.
    cx.log.suspects.dismiss(&Suspicion { healable: suspicion.healable, ..Default::default() });
    if !suspicion.has_damage() && cx.log.lost_chunks().is_none() {
        return Ok(());
    }
    let has_gap = suspicion.records && inspect::inspect_records(&cx.log, &mut pace).await?;
    let mut run = open_for_repair(cx.clone(), pace, has_gap).await?;
    if suspicion.everything {
        inspect_containers(&mut run, Sample::new(&cx.log.host, 1.0)?).await?;
    }
    let salvaged = Repairer::run(&mut run, suspicion).await?;
    run.pace.note(|found| (found.checked_snapshots, found.damaged_snapshots) = (0, 0));
    audit(&mut run, Verdicts::Tell(Audience::Nobody)).await.and(salvaged)
}
