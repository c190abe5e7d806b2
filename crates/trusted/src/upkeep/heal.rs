//! Lost chunks: how the log records them, and how they are stored again under their old ids.

use alloc::{collections::BTreeMap, sync::Arc, vec::Vec};
use core::mem;

use sealstore_proto::{internal::Placement, v1::UpkeepStage};

use super::{
    keeper::Keeper,
    ledger::{Container, Flag, Mark, Scan},
    pace::READ_EFFORT,
};
use crate::{
    ErrorCode, Result,
    container::{Encoding, MAX_DELTA_DEPTH, Record, Row},
    directory::{self, Home},
    ids::{ChunkId, ObjectId, Run},
    privacy::Label,
    read::{Chains, Table, unless_damaged},
};

const RECORDED_AT_ONCE: usize = 1 << 15;
/// What one search brings back may be the twin of another lost chunk, or a node that leads to some.
const MAX_SEARCHES: usize = 8;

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

    /// The twin of a lost chunk may be about to go with its own snapshot.
    pub(super) async fn heal_before_collecting(&mut self) -> Result<()> {
        if self.pace.is_dry_run {
            return Ok(());
        }
        match self.heal().await {
            Err(ErrorCode::DiskFull) => self.give_up_rewriting().await?,
            healed => return healed,
        }
        for page in 0..self.ledger.pages() {
            for id in self.ledger.chunks(page, |_, home| home.is_lost)? {
                self.ledger.relative(id)?.map(|twin| self.keep(twin.into())).transpose()?;
            }
            self.pace.spend(READ_EFFORT / 8).await;
        }
        Ok(())
    }

    /// Searches again after each success, up to [`MAX_SEARCHES`] times. The rules that follow would
    /// forget a snapshot whose healing was left to the next run.
    pub(super) async fn heal(&mut self) -> Result<()> {
        let mut searched = 0;
        for _ in 0..MAX_SEARCHES {
            let after = mem::replace(&mut searched, self.position.sequence);
            let mut has_healed = self.find_twins(after).await? && self.heal_by_recipes().await?;
            // A delta is healed in the round after its base.
            for _ in 0..=MAX_DELTA_DEPTH {
                if !self.heal_round().await? {
                    break;
                }
                has_healed = true;
            }
            if !has_healed {
                break;
            }
        }
        Ok(())
    }

    /// The rewriter has been given the chunk `id` again.
    pub(super) fn note_healed(&self, id: ChunkId) -> Result<()> {
        self.pace.note(|found| found.healed_chunks += 1);
        self.ledger.with(id, |mark| mark.clear(Flag::Unreadable)).map(drop)
    }

    /// The chunks that are lost in a container, unless its table is too.
    fn lost_in(&self, container: ObjectId) -> Result<Vec<Arc<Record>>> {
        let (table, mut lost) = (unless_damaged(self.reader().table(container))?, Vec::new());
        for record in table.as_deref().map(Table::records).unwrap_or_default() {
            let is_lost =
                self.ledger.home(record.row.id)? == Some(Home { container, is_lost: true });
            lost.extend(is_lost.then(|| Arc::new(record.clone())));
        }
        Ok(lost)
    }

    /// Gives each lost chunk a sound one with its label as its relative, if the containers added
    /// `after` that entry have one. It reads the tables, since what gc may drop must not rest on an
    /// index. Returns whether a recipe node or a table is lost, for which twins are not enough.
    async fn find_twins(&mut self, after: u64) -> Result<bool> {
        let (mut scan, mut lost, mut needs_recipes) = (Scan::default(), Vec::new(), false);
        while let Some(containers) = self.ledger.containers(&mut scan, |each| each.lost > 0)? {
            for (id, _) in containers {
                let is_tableless = unless_damaged(self.reader().table(id))?.is_none();
                self.ledger.change(id, |container| container.is_tableless = is_tableless)?;
                let records = self.lost_in(id)?;
                let has_node = records.iter().any(|it| it.row.encoding == Encoding::Node);
                needs_recipes |= is_tableless || has_node;
                lost.extend(records.iter().map(|it| (it.label(), it.row.id)));
                if size_of_val(lost.as_slice()) >= self.store.settings.upkeep_bytes / 8 {
                    self.match_twins(mem::take(&mut lost), after).await?;
                }
                self.pace.spend(READ_EFFORT).await;
            }
        }
        if !lost.is_empty() {
            self.match_twins(lost, after).await?;
        }
        Ok(needs_recipes)
    }

    async fn match_twins(&mut self, mut lost: Vec<(Label, ChunkId)>, after: u64) -> Result<()> {
        self.pace.begin(UpkeepStage::Healing, self.totals.containers).await;
        lost.sort_unstable();
        let mut scan = Scan::default();
        let is_unsearched = |each: &Container| each.sound > 0 && each.sequence > after;
        while let Some(containers) = self.ledger.containers(&mut scan, is_unsearched)? {
            for (id, container) in containers {
                let Some(table) = self.table(id, &container)? else { continue };
                for twin in table.records() {
                    let label = twin.label();
                    let first = lost.partition_point(|each| each.0 < label);
                    let same = lost.iter().skip(first).take_while(|each| each.0 == label);
                    for &(_, chunk) in same {
                        if self.is_in_force(id, twin)? {
                            self.ledger.set_relative(chunk, twin.row.id)?;
                        }
                    }
                }
                self.pace.advance(1);
                self.pace.spend(READ_EFFORT + 256 * table.records().len()).await;
            }
        }
        Ok(())
    }

    /// Returns whether it has healed any.
    async fn heal_round(&mut self) -> Result<bool> {
        let (mut scan, mut has_healed) = (Scan::default(), false);
        while let Some(containers) = self.ledger.containers(&mut scan, |each| each.lost > 0)? {
            self.pace.begin(UpkeepStage::Healing, containers.len() as u64).await;
            for (id, _) in containers {
                for record in self.lost_in(id)? {
                    if unless_damaged(self.heal_chunk(&record))?.is_some() {
                        self.note_healed(record.row.id)?;
                        has_healed = true;
                    }
                    self.commit_if_full().await?;
                    self.pace.spend(record.row.length as usize).await;
                }
                self.pace.advance(1);
            }
        }
        self.commit().await.map(|()| has_healed)
    }

    fn heal_chunk(&mut self, record: &Arc<Record>) -> Result<()> {
        let (reader, lane) = (self.reader(), record.frame.lane);
        let mut bases = record.row.encoding.base().into_iter().flat_map(Run::ids);
        let has_bases = bases.all(|id| reader.is_sound(id) == Ok(true));
        // Its base has been healed, or its file has been put back. Nothing has kept the base from
        // growing deeper meanwhile.
        if has_bases
            && Chains::default().depth(reader, record).is_ok_and(|depth| depth <= MAX_DELTA_DEPTH)
            && reader.verified(record).is_ok()
        {
            return self.copy(record, lane.tier);
        }
        let content = match self.ledger.relative(record.row.id)? {
            Some(twin) => reader.verified(&*reader.record(twin)?)?,
            None if has_bases => reader.healing().verified(record)?,
            None => return Err(ErrorCode::Damaged),
        };
        let is_node = record.row.encoding == Encoding::Node;
        let encoding = if is_node { Encoding::Node } else { Encoding::Whole };
        self.rewriter.add(&self.store, lane, Row { encoding, ..record.row.clone() }, &content)
    }
}
