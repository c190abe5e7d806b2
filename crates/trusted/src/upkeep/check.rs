//! Checking the store, and unless that is to change nothing, repairing it. docs/damage.md has the
//! reasoning.

use alloc::sync::Arc;

use sealstore_proto::{
    internal::Health,
    v1::{StoreTotals, UpkeepStage},
};

use super::{
    audit::{Audience, Verdicts},
    inspect,
    keeper::{Keeper, Purpose},
    pace::{Pace, READ_EFFORT},
    roots::LOST_END,
};
use crate::{ErrorCode, Result, recipe::Sample, require, store::Store, suspects::Suspicion};

/// A run that changes nothing else `marks` the snapshots that it finds damaged all the same, so that
/// no listing calls them complete.
pub(super) async fn check(
    store: Arc<Store>,
    mut pace: Pace,
    share: f64,
    audience: Audience,
    marks: bool,
) -> Result<()> {
    let (sample, repairs) = (Sample::new(&store.host, share)?, !pace.is_dry_run);
    // Without a census now, the next one would take the files that this repair deals with for news.
    let suspicion =
        if repairs { store.look_before_deleting() } else { store.look_for_damage(false) };
    // First, so that a log that cannot be read has had its damage named.
    let has_gap = inspect::inspect_records(&store, &mut pace).await?;
    // A step that fails sends nothing.
    pace.spend(usize::MAX).await;
    let mut keeper = if repairs {
        Keeper::open_whole(store, pace, has_gap).await?
    } else {
        require(!has_gap && !store.log.is_broken(), ErrorCode::LogDamaged)?;
        Keeper::open(store, pace, Purpose::Check).await?
    };
    let has_lost_end = keeper.has_lost_end().await?;
    if has_lost_end {
        keeper.pace.note(|found| found.damaged_objects += 1);
        keeper.pace.tell_missing(LOST_END.into()).await;
    }
    let is_policy_outdated = keeper.store.log.is_policy_outdated();
    keeper.pace.note(|found| found.is_policy_outdated = is_policy_outdated);
    keeper.check_indexes().await?;
    keeper.pace.begin(UpkeepStage::ReadingObjects, keeper.totals.containers).await;
    keeper.inspect_containers(sample).await?;
    // What was suspected before all records and containers were read has been looked at.
    let everything = suspicion.everything && share >= 1.0;
    let examined = Suspicion { everything, records: true, ..(*suspicion).clone() };
    let salvaged = if repairs { keeper.repair(&examined).await? } else { Ok(()) };
    let lost_chunks = keeper.count_lost().await?;
    keeper.pace.note(|found| found.lost_chunks = lost_chunks);
    keeper.audit(Verdicts::Tell(audience)).await?;
    if marks {
        // The suspects stay noted, so the next repair does whatever this cannot.
        keeper.settle_check(examined).await.ok();
    }
    keeper.finish(StoreTotals::default()).and(salvaged)
}

impl Keeper {
    async fn settle_check(&mut self, examined: Suspicion) -> Result<()> {
        let found = self.pace.report().findings.unwrap_or_default();
        let is_clean = [found.mendable_objects, found.damaged_objects, found.lost_chunks] == [0; 3];
        let has_seen_all = examined.everything || !self.store.suspicion().everything;
        if is_clean && has_seen_all {
            self.audit(Verdicts::Clear).await?;
            self.store.dismiss(&Suspicion { healable: false, ..examined });
        } else if found.damaged_snapshots > 0 {
            self.audit(Verdicts::Mark).await?;
        }
        Ok(())
    }

    async fn check_indexes(&mut self) -> Result<()> {
        let (store, repairs) = (self.store.clone(), !self.pace.is_dry_run);
        self.pace.begin(UpkeepStage::Indexing, self.ledger.pages().into()).await;
        let are_files_sound = store.host.inspect_caches(false)?.health() == Health::Sound;
        if repairs && !are_files_sound {
            store.host.inspect_caches(true)?;
        }
        store.writer().follow()?;
        let is_true = self.is_directory_true().await?;
        self.pace.note(|found| found.index_was_damaged = !(are_files_sound && is_true));
        if repairs && !is_true {
            store.writer().rebuild_catalog()?;
        }
        if repairs {
            // Nothing short of building it anew shows that the index lacks no tag.
            store.writer().clear_index()?;
            // A host could report the same cursor for ever.
            for _ in 0..=self.position.sequence {
                if !store.writer().follow()? {
                    break;
                }
                self.pace.spend(usize::MAX).await;
            }
        }
        Ok(())
    }

    /// Whether the host's catalog says of every chunk what the log does. Shelves need no such
    /// check, since reading one proves it or has it rewritten.
    async fn is_directory_true(&mut self) -> Result<bool> {
        for page in 0..self.ledger.pages() {
            let (ids, mut agreeing) = (self.ledger.segments(page)?, 0);
            let loaded = self.store.load_places(&ids, |id, cached| {
                let agrees = self.ledger.places(id).is_ok_and(|places| places.agrees_with(&cached));
                agreeing += usize::from(agrees);
            });
            if loaded.is_err() || agreeing < ids.len() {
                return Ok(false);
            }
            self.pace.advance(1);
            self.pace.spend(READ_EFFORT).await;
        }
        Ok(true)
    }
}
