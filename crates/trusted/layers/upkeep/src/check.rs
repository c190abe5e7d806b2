//! Checking the store, and unless that is to change nothing, repairing it. docs/damage.md has the
//! reasoning.

use alloc::sync::Arc;

use sealstore_format::{ErrorCode, Result, require};
use sealstore_log::Suspicion;
use sealstore_proto::{
    internal::Health,
    v1::{StoreTotals, UpkeepStage},
};
use sealstore_read::Sample;

use crate::{
    context::UpkeepContext,
    inspect::{self, containers::inspect_containers},
    losses::count_lost,
    orphans::{LOST_END, has_lost_end},
    pace::{Pace, READ_EFFORT},
    repair::{Repairer, open_for_repair},
    run::{Purpose, UpkeepRun},
    verdicts::{Audience, Verdicts, audit},
};

/// One check of the whole store.
pub(crate) struct Checker {
    run: UpkeepRun,
}

impl Checker {
    /// A run that changes nothing else `marks` the snapshots that it finds damaged all the same, so that
    /// no listing calls them complete.
    pub(crate) async fn run(
        cx: Arc<UpkeepContext>,
        mut pace: Pace,
        share: f64,
        audience: Audience,
        marks: bool,
    ) -> Result<()> {
        let (sample, repairs) = (Sample::new(&cx.log.host, share)?, !pace.is_dry_run);
        // Without a census now, the next one would take the files that this repair deals with for news.
        let suspicion =
            if repairs { cx.log.look_before_deleting() } else { cx.log.look_for_damage(false) };
        // First, so that a log that cannot be read has had its damage named.
        let has_gap = inspect::inspect_records(&cx.log, &mut pace).await?;
        // A step that fails sends nothing.
        pace.spend(usize::MAX).await;
        let run = if repairs {
            open_for_repair(cx, pace, has_gap).await?
        } else {
            require(!has_gap && !cx.log.is_broken(), ErrorCode::LogDamaged)?;
            UpkeepRun::open(cx, pace, Purpose::Check).await?
        };
        let mut this = Self { run };
        let is_end_lost = has_lost_end(&mut this.run).await?;
        if is_end_lost {
            this.run.pace.note(|found| found.damaged_objects += 1);
            this.run.pace.tell_missing(LOST_END.into()).await;
        }
        let is_policy_outdated = this.run.cx.log.is_policy_outdated();
        this.run.pace.note(|found| found.is_policy_outdated = is_policy_outdated);
        this.check_indexes().await?;
        this.run.pace.begin(UpkeepStage::ReadingObjects, this.run.totals.containers).await;
        inspect_containers(&mut this.run, sample).await?;
        // What was suspected before all records and containers were read has been looked at.
        let everything = suspicion.everything && share >= 1.0;
        let examined = Suspicion { everything, records: true, ..(*suspicion).clone() };
        let salvaged =
            if repairs { Repairer::run(&mut this.run, &examined).await? } else { Ok(()) };
        let lost_chunks = count_lost(&mut this.run).await?;
        this.run.pace.note(|found| found.lost_chunks = lost_chunks);
        audit(&mut this.run, Verdicts::Tell(audience)).await?;
        if marks {
            // The suspects stay noted, so the next repair does whatever this cannot.
            this.settle_check(examined).await.ok();
        }
        this.run.finish(StoreTotals::default()).and(salvaged)
    }

    async fn settle_check(&mut self, examined: Suspicion) -> Result<()> {
        let found = self.run.pace.report().findings.unwrap_or_default();
        let is_clean = [found.mendable_objects, found.damaged_objects, found.lost_chunks] == [0; 3];
        let has_seen_all = examined.everything || !self.run.cx.log.suspects.current().everything;
        if is_clean && has_seen_all {
            audit(&mut self.run, Verdicts::Clear).await?;
            self.run.cx.log.suspects.dismiss(&Suspicion { healable: false, ..examined });
        } else if found.damaged_snapshots > 0 {
            audit(&mut self.run, Verdicts::Mark).await?;
        }
        Ok(())
    }

    async fn check_indexes(&mut self) -> Result<()> {
        let (cx, repairs) = (self.run.cx.clone(), !self.run.pace.is_dry_run);
        self.run.pace.begin(UpkeepStage::Indexing, self.run.ledger.pages().into()).await;
        let are_files_sound = cx.log.host.inspect_caches(false)?.health() == Health::Sound;
        if repairs && !are_files_sound {
            cx.log.host.inspect_caches(true)?;
        }
        cx.log.writer().follow()?;
        let is_true = self.is_directory_true().await?;
        self.run.pace.note(|found| found.index_was_damaged = !(are_files_sound && is_true));
        if repairs && !is_true {
            cx.log.writer().rebuild_catalog()?;
        }
        if repairs {
            // Nothing short of building it anew shows that the index lacks no tag.
            cx.log.writer().clear_index()?;
            // A host could report the same cursor for ever.
            for _ in 0..=self.run.position.sequence {
                if !cx.log.writer().follow()? {
                    break;
                }
                self.run.pace.spend(usize::MAX).await;
            }
        }
        Ok(())
    }

    /// Whether the host's catalog says of every chunk what the log does. Shelves need no such
    /// check, since reading one proves it or has it rewritten.
    async fn is_directory_true(&mut self) -> Result<bool> {
        for page in 0..self.run.ledger.pages() {
            let (ids, mut agreeing) = (self.run.ledger.segments(page)?, 0);
            let loaded = self.run.cx.log.directory.load(&ids, |id, cached| {
                let agrees =
                    self.run.ledger.places(id).is_ok_and(|places| places.agrees_with(&cached));
                agreeing += usize::from(agrees);
            });
            if loaded.is_err() || agreeing < ids.len() {
                return Ok(false);
            }
            self.run.pace.advance(1);
            self.run.pace.spend(READ_EFFORT).await;
        }
        Ok(true)
    }
}
