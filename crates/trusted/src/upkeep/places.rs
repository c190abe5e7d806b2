//! Works out where each chunk lies, when the log no longer says so of all of them.

use alloc::{collections::BTreeMap, sync::Arc, vec, vec::Vec};

use hashbrown::HashSet;
use sealstore_proto::{
    internal::{ContainerName, Placement},
    v1::{StoreTotals, UpkeepStage},
};

use super::{
    keeper::Keeper,
    ledger::{Flag, Scan},
    pace::READ_EFFORT,
};
use crate::{
    Result,
    container::{MAX_DELTA_DEPTH, Record},
    directory::{self, Home, Places},
    ids::{ChunkId, ObjectId, SegmentId},
    keys::Generation,
    log::{Counts, add_totals},
    read::{Chains, unless_damaged},
};

impl Keeper {
    /// A catalog that has followed the whole log knows where chunks lie. For entries that no catalog
    /// has seen, it `asks_tables`.
    pub(super) async fn find_places(&mut self, has_catalog: bool, asks_tables: bool) -> Result<()> {
        let strays = self.stray_containers().await?;
        self.pace.begin(UpkeepStage::Indexing, strays.len() as u64).await;
        if has_catalog {
            self.place_by_catalog(&strays).await?;
        }
        if asks_tables {
            self.place_by_tables(&strays).await?;
        }
        self.flag_broken_chains().await?;
        self.give_up_what_is_gone().await?;
        self.recount().await
    }

    async fn place_by_catalog(&mut self, strays: &[ObjectId]) -> Result<()> {
        let mut generations = BTreeMap::new();
        for &id in strays {
            let table = unless_damaged(self.reader().table(id))?;
            for record in table.iter().flat_map(|table| table.records()) {
                generations.extend(record.frame.place().map(|place| (id, place.generation)));
            }
            self.pace.advance(1);
            self.pace.spend(READ_EFFORT).await;
        }
        // Not only those of the strays, since a container may be missing along with its entry.
        let mut after = None;
        while let Some(segments) = self.store.host.next_segments(&mut after)? {
            self.take_from_catalog(&segments, &generations)?;
            self.pace.spend(READ_EFFORT * segments.len() / 16).await;
        }
        Ok(())
    }

    /// It drops no chunk on the catalog's word. Garbage collection drops those that nothing needs.
    fn take_from_catalog(
        &self,
        segments: &[SegmentId],
        generations: &BTreeMap<ObjectId, Generation>,
    ) -> Result<()> {
        let mut cached = BTreeMap::new();
        self.store.load_places(segments, |id, places| _ = cached.insert(id, places))?;
        for &segment in segments {
            let (known, right) = (self.ledger.places(segment)?, cached.remove(&segment));
            let right: Arc<Places> = right.unwrap_or_default();
            let mut moves = BTreeMap::<_, Vec<_>>::new();
            for ordinal in 0..right.span() {
                if let Some(home) = right.of(ordinal).filter(|&it| known.of(ordinal) != Some(it)) {
                    moves.entry(home).or_default().push(ChunkId { segment, ordinal });
                }
            }
            for (Home { container, is_lost }, ids) in moves {
                // The ledger keeps the generation of a container that it has.
                let generation = generations.get(&container).copied();
                let name = name_of(container, generation.unwrap_or(self.store.keys().newest()));
                self.place(Placement { is_lost, ..directory::placement(Some(name), ids) })?;
            }
        }
        Ok(())
    }

    /// A stray container may be what a crash left, with deltas against bases that are gone. So a
    /// copy is taken only of a chunk that cannot be decoded as it is, and only if the copy can.
    async fn place_by_tables(&mut self, strays: &[ObjectId]) -> Result<()> {
        // A delta is placed in the round after its base.
        for _ in 0..=MAX_DELTA_DEPTH {
            let mut has_placed = false;
            for &id in strays {
                let Some(table) = unless_damaged(self.reader().table(id))? else { continue };
                for record in table.records() {
                    let present = unless_damaged(self.reader().record(record.row.id))?;
                    if !self.has_chain(present)?
                        && self.has_chain(Some(Arc::new(record.clone())))?
                    {
                        let name = record.frame.place().map(|it| name_of(id, it.generation));
                        self.place(directory::placement(name, vec![record.row.id]))?;
                        has_placed = true;
                    }
                }
                self.pace.advance(1);
                self.pace.spend(READ_EFFORT + 1024 * table.records().len()).await;
            }
            if !has_placed {
                break;
            }
        }
        Ok(())
    }

    /// A lost entry may have dropped a delta, and a later one its base.
    async fn flag_broken_chains(&mut self) -> Result<()> {
        let mut scan = Scan::default();
        while let Some(containers) = self.ledger.containers(&mut scan, |each| each.sound > 0)? {
            for (id, _) in containers {
                let Some(table) = unless_damaged(self.reader().table(id))? else { continue };
                for record in table.records().iter().filter(|it| it.row.encoding.base().is_some()) {
                    if self.is_in_force(id, record)?
                        && !self.has_chain(Some(Arc::new(record.clone())))?
                    {
                        self.ledger.set(record.row.id, Flag::Unreadable)?;
                    }
                }
                self.pace.spend(READ_EFFORT + 1024 * table.records().len()).await;
            }
        }
        Ok(())
    }

    /// Whether the tables lead from a chunk to whole ones, within the limit on depth.
    fn has_chain(&self, record: Option<Arc<Record>>) -> Result<bool> {
        let Some(record) = record else { return Ok(false) };
        let depth = unless_damaged(Chains::default().depth(self.reader(), &record))?;
        Ok(depth.is_some_and(|depth| depth <= MAX_DELTA_DEPTH))
    }

    /// Has the ledger say that what cannot be found is lost, or else was never needed.
    async fn give_up_what_is_gone(&mut self) -> Result<()> {
        let (mut scan, mut tableless) = (Scan::default(), HashSet::new());
        while let Some(containers) = self.ledger.containers(&mut scan, |_| true)? {
            for (id, container) in containers {
                let placed = (container.sound + container.lost) as usize;
                match unless_damaged(self.reader().table(id))? {
                    Some(table) if table.records().len() > placed => {
                        self.ledger.change(id, |container| container.has_waste = true)?;
                    }
                    Some(_) => {}
                    None if placed == 0 => self.ledger.retire(id)?,
                    None => {
                        // A loss that is on record already must not make gc wait anew.
                        self.has_lost_links |= container.sound > 0;
                        tableless.insert(id);
                    }
                }
                self.pace.spend(READ_EFFORT).await;
            }
        }
        self.give_up_contents(&mut tableless).await?;
        for page in 0..self.ledger.pages() {
            // A lost entry has dropped them, since one that is left has retired their container.
            let is_retired =
                |_, home: Home| matches!(self.ledger.container(home.container), Ok(None));
            self.place(directory::placement(None, self.ledger.chunks(page, is_retired)?))?;
            self.pace.spend(READ_EFFORT / 8).await;
        }
        let mut page = 0;
        while let Some(lost) = self.as_lost(&mut page, |mark, _| mark.has(Flag::Unreadable)).await?
        {
            lost.into_iter().try_for_each(|placement| self.place(placement))?;
        }
        Ok(())
    }

    /// Makes the log's totals those of the ledger's containers.
    async fn recount(&mut self) -> Result<()> {
        let (head, claimed) = self.store.log.counts();
        while self.position.sequence < head.sequence {
            self.read_entry()?;
        }
        let StoreTotals { received_bytes, deferred_bytes, .. } = claimed.totals;
        let mut found = Counts {
            totals: StoreTotals { received_bytes, deferred_bytes, ..Default::default() },
            containers: vec![0; self.store.keys().newest().0 as usize],
        };
        let mut scan = Scan::default();
        while let Some(containers) = self.ledger.containers(&mut scan, |_| true)? {
            for (id, container) in containers {
                let bare = StoreTotals { containers: 1, ..Default::default() };
                let table = unless_damaged(self.reader().table(id))?;
                add_totals(&mut found.totals, &table.map_or(bare, |table| table.totals()));
                let place = (container.generation.0 as usize).wrapping_sub(1);
                found.containers.get_mut(place).into_iter().for_each(|count| *count += 1);
                self.pace.spend(READ_EFFORT).await;
            }
        }
        self.store.log.correct(&claimed, &found);
        Ok(())
    }

    fn place(&self, placement: Placement) -> Result<()> {
        self.ledger.place(&[&placement], self.position.sequence)
    }
}

fn name_of(id: ObjectId, generation: Generation) -> ContainerName {
    ContainerName { id: id.into(), key_generation: generation.0 }
}
