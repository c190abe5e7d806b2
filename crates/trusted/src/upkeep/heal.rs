//! Lost chunks: how the log records them, and how they are stored again under their old ids.

use alloc::{collections::BTreeMap, sync::Arc, vec::Vec};

use sealstore_proto::{internal::Placement, v1::UpkeepStage};

use super::{
    audit::Verdicts,
    keeper::Keeper,
    ledger::{Flag, Mark, Scan},
    pace::READ_EFFORT,
};
use crate::{
    ErrorCode, Result,
    container::{Encoding, MAX_DELTA_DEPTH, Record, Row},
    directory::{self, Home},
    ids::Run,
    read::{Chains, unless_damaged},
};

const RECORDED_AT_ONCE: usize = 1 << 15;

impl Keeper {
    /// Says of the next `wanted` chunks, from `page` on, that they are lost where they lie.
    pub(super) async fn as_lost(
        &mut self,
        page: &mut u32,
        wanted: fn(Mark, Home) -> bool,
    ) -> Result<Option<Vec<Placement>>> {
        let (mut by_container, mut count) = (BTreeMap::<_, Vec<_>>::new(), 0);
        while *page < self.ledger.pages() && count < RECORDED_AT_ONCE {
            for id in self.ledger.chunks(*page, wanted)? {
                let home = self.ledger.home(id)?.ok_or(ErrorCode::Internal)?;
                by_container.entry(home.container).or_default().push(id);
                count += 1;
            }
            *page += 1;
            self.pace.spend(READ_EFFORT / 8).await;
        }
        let place = |(id, chunks)| {
            let name = self.ledger.container(id)?.ok_or(ErrorCode::Internal)?.name(id);
            Ok(Placement { is_lost: true, ..directory::placement(Some(name), chunks) })
        };
        (count > 0).then(|| by_container.into_iter().map(place).collect()).transpose()
    }

    /// The chunk that stands in for a lost one may be about to go with its own snapshot.
    pub(super) async fn heal_before_collecting(&mut self) -> Result<()> {
        if self.pace.is_dry_run {
            return Ok(());
        }
        match self.heal().await {
            Ok(true) => self.audit(Verdicts::Clear).await.map(drop),
            Err(ErrorCode::DiskFull) => self.give_up_rewriting().await,
            healed => healed.map(drop),
        }
    }

    /// Returns whether it has healed any.
    pub(super) async fn heal(&mut self) -> Result<bool> {
        // A delta is healed in the round after its base.
        for round in 0..=MAX_DELTA_DEPTH {
            if !self.heal_round().await? {
                return Ok(round > 0);
            }
        }
        Ok(true)
    }

    async fn heal_round(&mut self) -> Result<bool> {
        let (mut scan, mut has_healed) = (Scan::default(), false);
        while let Some(containers) = self.ledger.containers(&mut scan, |each| each.lost > 0)? {
            self.pace.begin(UpkeepStage::Healing, containers.len() as u64).await;
            for (container, _) in containers {
                let table = unless_damaged(self.reader().table(container))?;
                for record in table.as_deref().map(|table| table.records()).unwrap_or_default() {
                    let id = record.row.id;
                    if self.ledger.home(id)? != Some(Home { container, is_lost: true }) {
                        continue;
                    }
                    if unless_damaged(self.heal_chunk(record))?.is_some() {
                        self.ledger.with(id, |mark| mark.clear(Flag::Unreadable))?;
                        self.pace.note(|found| found.healed_chunks += 1);
                        has_healed = true;
                    }
                    self.pace.spend(record.row.length as usize).await;
                }
                self.pace.advance(1);
                self.commit_if_full().await?;
            }
        }
        self.commit().await.map(|()| has_healed)
    }

    fn heal_chunk(&mut self, record: &Arc<Record>) -> Result<()> {
        let (reader, lane) = (self.reader(), record.frame.lane);
        let mut bases = record.row.encoding.base().into_iter().flat_map(Run::ids);
        // Its base has been healed, or its file has been put back.
        if bases.all(|id| reader.is_sound(id) == Ok(true))
            && Chains::default().depth(reader, record).is_ok_and(|depth| depth <= MAX_DELTA_DEPTH)
            && reader.verified(record).is_ok()
        {
            return self.copy(record, lane.tier);
        }
        let content = reader.substitute(record)?;
        let is_node = record.row.encoding == Encoding::Node;
        let encoding = if is_node { Encoding::Node } else { Encoding::Whole };
        self.rewriter.add(&self.store, lane, Row { encoding, ..record.row.clone() }, &content)
    }
}
