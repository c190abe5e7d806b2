//! The repair that the store gives itself: it looks only at the suspects, and at what builds on them.

use alloc::sync::Arc;

use super::{
    audit::{Audience, Verdicts},
    inspect,
    keeper::Keeper,
    pace::Pace,
};
use crate::{ErrorCode, Result, recipe::Sample, store::Store, suspects::Suspicion};

/// Each attempt may meet damage that the one before knew nothing of.
const ATTEMPTS: usize = 4;

/// Deals with all that is suspected, if anything is.
pub(super) async fn mend(store: Arc<Store>, pace: Pace) -> Result<()> {
    let mut mended = Ok(());
    for _ in 0..ATTEMPTS {
        let suspicion = store.look_for_damage(true);
        if *suspicion == Suspicion::default() {
            break;
        }
        mended = mend_once(&store, pace.quiet(), &suspicion).await;
        if !matches!(mended, Ok(()) | Err(ErrorCode::Damaged)) {
            break;
        }
    }
    mended
}

/// Runs `task` once the suspects are dealt with, and again if it meets more damage. Otherwise
/// retention would take a damaged snapshot for a good one, and upkeep would stop at the damage.
pub(super) async fn before<F: Future<Output = Result<()>>>(
    store: Arc<Store>,
    pace: Pace,
    task: impl Fn(Arc<Store>, Pace) -> F,
) -> Result<()> {
    if pace.is_dry_run {
        return task(store, pace).await;
    }
    store.look_before_deleting();
    // Healing comes first too, or a rule could forget a snapshot that this very run makes whole.
    if store.log.lost_chunks().is_some() {
        store.suspect(&Suspicion { healable: true, ..Default::default() });
    }
    for _ in 0..ATTEMPTS {
        match mend(store.clone(), pace.clone()).await {
            // The task may be what makes room.
            Ok(()) | Err(ErrorCode::DiskFull) => {}
            Err(error) => return Err(error),
        }
        match task(store.clone(), pace.clone()).await {
            Err(ErrorCode::Damaged) if store.suspicion().has_damage() => {}
            ended => return ended,
        }
    }
    Err(ErrorCode::Damaged)
}

async fn mend_once(store: &Arc<Store>, mut pace: Pace, suspicion: &Suspicion) -> Result<()> {
    // First, so that a backup which arrives meanwhile asks for another run.
    store.dismiss(&Suspicion { healable: suspicion.healable, ..Default::default() });
    if !suspicion.has_damage() && store.log.lost_chunks().is_none() {
        return Ok(());
    }
    let has_gap = suspicion.records && inspect::inspect_records(store, &mut pace).await?;
    let mut keeper = Keeper::open_whole(store.clone(), pace, has_gap).await?;
    if suspicion.everything {
        keeper.inspect_containers(Sample::new(&store.host, 1.0)?).await?;
    }
    let salvaged = keeper.repair(suspicion).await?;
    keeper.pace.note(|found| (found.checked_snapshots, found.damaged_snapshots) = (0, 0));
    keeper.audit(Verdicts::Tell(Audience::Nobody)).await.and(salvaged)
}
