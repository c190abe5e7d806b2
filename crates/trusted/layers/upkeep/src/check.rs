//! Checking the store, and unless that is to change nothing, repairing it. docs/internals/upkeep.md has the
//! reasoning.

use alloc::sync::Arc;

use sealstore_format::{ErrorCode, Result, require};
use sealstore_log::Suspicion;
use sealstore_proto::{
    internal::Health,
    v1::{ObjectState, StoreTotals, UpkeepStage},
};
use sealstore_read::Sample;

use crate::{
    context::UpkeepContext,
    inspect::{self, containers::inspect_containers},
    losses::count_lost,
    orphans::{LOST_END, has_lost_end},
    progress::{READ_EFFORT, Reporter},
    repair::{Repairer, open_for_repair},
    run::{Purpose, RunState},
    verdicts::{Audience, Verdicts, check_snapshots},
};

/// One check of the whole store. Unless its progress is that of a dry run, it also repairs.
pub(crate) struct Checker {
    /// The share of the containers that it reads whole.
    pub(crate) share: f64,
    pub(crate) audience: Audience,
    /// Though it repairs nothing, it marks damaged snapshots, so that none is listed as complete.
    pub(crate) marks_damage: bool,
}

impl Checker {
    pub(crate) async fn run(self, cx: Arc<UpkeepContext>, mut progress: Reporter) -> Result<()> {
        let Self { share, audience, marks_damage } = self;
        let (sample, repairs) = (Sample::new(&cx.log.host, share)?, !progress.is_dry_run);
        // A repair has missing files looked for now, or the next look would report them again.
        let suspicion =
            if repairs { cx.log.look_before_deleting() } else { cx.log.look_for_damage(false) };
        // This comes first, so that damage is named even if it keeps the log from being read.
        let has_gap = inspect::inspect_records(&cx.log, &mut progress).await?;
        // A step that fails sends nothing, so the step that holds those names ends here.
        progress.spend(usize::MAX).await;
        let mut run = if repairs {
            open_for_repair(cx, progress, has_gap).await?
        } else {
            require(!has_gap && !cx.log.is_broken(), ErrorCode::LogDamaged)?;
            RunState::open(cx, progress, Purpose::Check).await?
        };
        if has_lost_end(&mut run).await? {
            run.progress.note(|found| found.damaged_objects += 1);
            run.progress.tell_object(LOST_END.into(), ObjectState::Missing).await;
        }
        let is_policy_outdated = run.cx.log.is_policy_outdated();
        run.progress.note(|found| found.is_policy_outdated = is_policy_outdated);
        check_indexes(&mut run).await?;
        run.progress.begin(UpkeepStage::ReadingObjects, run.totals.containers).await;
        inspect_containers(&mut run, sample).await?;
        // What was suspected before all records and containers were read has been looked at.
        let everything = suspicion.everything && share >= 1.0;
        let examined = Suspicion { everything, records: true, ..(*suspicion).clone() };
        let salvaged = if repairs { Repairer::run(&mut run, &examined).await? } else { Ok(()) };
        let lost_chunks = count_lost(&mut run).await?;
        run.progress.note(|found| found.lost_chunks = lost_chunks);
        check_snapshots(&mut run, Verdicts::Tell(audience)).await?;
        if marks_damage {
            // The suspects stay noted, so the next repair does whatever this cannot.
            update_marks(&mut run, examined).await.ok();
        }
        run.finish(StoreTotals::default()).and(salvaged)
    }
}

/// Has the log say which snapshots the check has found damaged, or whole again.
async fn update_marks(run: &mut RunState, examined: Suspicion) -> Result<()> {
    let found = run.progress.report().findings.unwrap_or_default();
    let is_clean = [found.mendable_objects, found.damaged_objects, found.lost_chunks] == [0; 3];
    let has_seen_all = examined.everything || !run.cx.log.suspects.current().everything;
    if is_clean && has_seen_all {
        check_snapshots(run, Verdicts::Clear).await?;
        run.cx.log.suspects.dismiss(&Suspicion { healable: false, ..examined });
    } else if found.damaged_snapshots > 0 {
        check_snapshots(run, Verdicts::Mark).await?;
    }
    Ok(())
}

async fn check_indexes(run: &mut RunState) -> Result<()> {
    let (cx, repairs) = (run.cx.clone(), !run.progress.is_dry_run);
    run.progress.begin(UpkeepStage::Indexing, run.ledger.pages().into()).await;
    let are_files_sound = cx.log.host.inspect_caches(false)?.health() == Health::Sound;
    if repairs && !are_files_sound {
        cx.log.host.inspect_caches(true)?;
    }
    cx.log.writer().follow()?;
    let is_true = is_directory_true(run).await?;
    run.progress.note(|found| found.index_was_damaged = !(are_files_sound && is_true));
    if repairs && !is_true {
        cx.log.writer().rebuild_catalog()?;
    }
    if repairs {
        // Nothing short of building it anew shows that the index lacks no tag.
        cx.log.writer().clear_index()?;
        // The loop is bounded, since a host could report the same position for ever.
        for _ in 0..=run.position.sequence {
            if !cx.log.writer().follow()? {
                break;
            }
            run.progress.spend(usize::MAX).await;
        }
    }
    Ok(())
}

/// Whether the host's catalog says of every chunk what the log does. Snapshot lists need no
/// such check, since reading one either proves it or has it rewritten.
async fn is_directory_true(run: &mut RunState) -> Result<bool> {
    for page in 0..run.ledger.pages() {
        let (ids, mut agreeing) = (run.ledger.segments(page)?, 0);
        let loaded = run.cx.log.directory.load(&ids, |id, cached| {
            let agrees = run.ledger.places(id).is_ok_and(|places| places.agrees_with(&cached));
            agreeing += usize::from(agrees);
        });
        if loaded.is_err() || agreeing < ids.len() {
            return Ok(false);
        }
        run.progress.finish_item(READ_EFFORT).await;
    }
    Ok(true)
}
