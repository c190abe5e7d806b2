//! Works out where each chunk lies, when the log no longer says so of all of them.

use alloc::{collections::BTreeMap, sync::Arc, vec, vec::Vec};

use hashbrown::HashSet;
use sealstore_format::{
    ChunkId, Generation, Home, MAX_DELTA_DEPTH, ObjectId, Result, SegmentId, add_totals, placement,
    unless_damaged,
};
use sealstore_log::Counts;
use sealstore_proto::{
    internal::{ContainerName, Placement},
    v1::{StoreTotals, UpkeepStage},
};
use sealstore_read::{Chains, Record};

use crate::{
    inspect::containers::TABLELESS_AT_ONCE,
    ledger::{Flag, Scan},
    losses::{as_lost, give_up_contents},
    orphans::Orphans,
    progress::READ_EFFORT,
    run::{RunState, records_of},
};

const SEGMENTS_AT_ONCE: usize = 256;

/// A catalog that has followed the whole log knows where chunks lie. For entries that no catalog
/// has seen, it `asks_tables`.
pub(crate) async fn find_places(
    run: &mut RunState,
    has_catalog: bool,
    asks_tables: bool,
) -> Result<()> {
    let mut orphans = Orphans::find(run).await?;
    run.progress.begin(UpkeepStage::Indexing, if asks_tables { orphans.count } else { 0 }).await;
    if has_catalog {
        place_by_catalog(run).await?;
    }
    if asks_tables {
        place_by_tables(run, &mut orphans).await?;
    }
    flag_broken_chains(run).await?;
    give_up_what_is_gone(run).await?;
    recount(run).await
}

async fn place_by_catalog(run: &mut RunState) -> Result<()> {
    // All segments are taken, since a container may be missing along with its entry.
    let mut after = None;
    while let Some(segments) = run.cx.log.host.next_segments(&mut after)? {
        for batch in segments.chunks(SEGMENTS_AT_ONCE) {
            let tables = take_from_catalog(run, batch)?;
            run.progress.spend(READ_EFFORT * (tables + batch.len() / 16)).await;
        }
    }
    Ok(())
}

/// Moves chunks as the catalog says. It drops none on its word, and leaves that to gc. Returns how
/// many tables it has read.
fn take_from_catalog(run: &RunState, segments: &[SegmentId]) -> Result<usize> {
    let (mut cached, mut tables) = (BTreeMap::new(), 0);
    run.cx.log.directory.load(segments, |id, places| _ = cached.insert(id, places))?;
    for &segment in segments {
        let known = run.ledger.places(segment)?;
        let Some(right) = cached.remove(&segment) else { continue };
        let mut moves = BTreeMap::<_, Vec<_>>::new();
        for ordinal in 0..right.span() {
            if let Some(home) = right.of(ordinal).filter(|&it| known.of(ordinal) != Some(it)) {
                moves.entry(home).or_default().push(ChunkId { segment, ordinal });
            }
        }
        for (Home { container, is_lost }, ids) in moves {
            // The ledger keeps the generation of a container that it has.
            let is_new = run.ledger.container(container)?.is_none();
            let table = if is_new { run.readable_table(container)? } else { None };
            tables += usize::from(is_new);
            let mut frames = records_of(&table).iter().filter_map(|it| it.frame.place());
            let generation = frames.next().map(|place| place.generation);
            let name = name_of(container, generation.unwrap_or(run.cx.log.keys().newest()));
            place(run, Placement { is_lost, ..placement(Some(name), ids) })?;
        }
    }
    Ok(tables)
}

/// An orphan container may be what a crash left, with deltas against bases that are gone. So a
/// copy is taken only of a chunk that cannot be decoded as it is, and only if the copy can.
async fn place_by_tables(run: &mut RunState, orphans: &mut Orphans) -> Result<()> {
    // A delta is placed in the round after its base.
    for _ in 0..=MAX_DELTA_DEPTH {
        let mut has_placed = false;
        while let Some(id) = orphans.next()? {
            let Some(table) = run.readable_table(id)? else { continue };
            for record in table.records() {
                let present = unless_damaged(run.reader().record(record.row.id))?;
                if !has_chain(run, present)? && has_chain(run, Some(Arc::new(record.clone())))? {
                    let name = record.frame.place().map(|it| name_of(id, it.generation));
                    place(run, placement(name, vec![record.row.id]))?;
                    has_placed = true;
                }
            }
            run.progress.finish_item(READ_EFFORT + 1024 * table.records().len()).await;
        }
        if !has_placed {
            break;
        }
    }
    Ok(())
}

/// A lost entry may have dropped a delta, and a later one its base.
async fn flag_broken_chains(run: &mut RunState) -> Result<()> {
    let mut scan = Scan::default();
    while let Some((id, _)) = run.ledger.next_container(&mut scan, |each| each.sound > 0)? {
        let Some(table) = run.readable_table(id)? else { continue };
        for record in table.records().iter().filter(|it| it.row.encoding.base().is_some()) {
            if run.is_in_force(id, record)? && !has_chain(run, Some(Arc::new(record.clone())))? {
                run.ledger.set(record.row.id, Flag::Unreadable)?;
            }
        }
        run.progress.spend(READ_EFFORT + 1024 * table.records().len()).await;
    }
    Ok(())
}

/// Whether the tables lead from a chunk to whole ones, within the limit on depth.
fn has_chain(run: &RunState, record: Option<Arc<Record>>) -> Result<bool> {
    let Some(record) = record else { return Ok(false) };
    let depth = unless_damaged(Chains::default().depth(run.reader(), &record))?;
    Ok(depth.is_some_and(|depth| depth <= MAX_DELTA_DEPTH))
}

/// Has the ledger say that what cannot be found is lost, or else was never needed.
async fn give_up_what_is_gone(run: &mut RunState) -> Result<()> {
    let (mut scan, mut tableless) = (Scan::default(), HashSet::new());
    while let Some((id, container)) = run.ledger.next_container(&mut scan, |_| true)? {
        let placed = (container.sound + container.lost) as usize;
        match run.readable_table(id)? {
            Some(table) if table.records().len() > placed => {
                run.ledger.change(id, |container| container.has_waste = true)?;
            }
            Some(_) => {}
            None if placed == 0 => run.ledger.retire(id)?,
            None => {
                // A loss that is on record already must not make gc wait anew.
                run.has_lost_links |= container.sound > 0;
                tableless.insert(id);
            }
        }
        if tableless.len() >= TABLELESS_AT_ONCE {
            give_up_contents(run, &mut tableless).await?;
        }
        run.progress.spend(READ_EFFORT).await;
    }
    give_up_contents(run, &mut tableless).await?;
    for page in 0..run.ledger.pages() {
        // A lost entry has dropped them, since one that is left has retired their container.
        let is_retired = |_, home: Home| matches!(run.ledger.container(home.container), Ok(None));
        place(run, placement(None, run.ledger.chunks(page, is_retired)?))?;
        run.progress.spend(READ_EFFORT / 8).await;
    }
    let mut page = 0;
    while let Some(lost) = as_lost(run, &mut page, |mark, _| mark.has(Flag::Unreadable)).await? {
        lost.into_iter().try_for_each(|placement| place(run, placement))?;
    }
    Ok(())
}

/// Makes the log's totals those of the ledger's containers.
async fn recount(run: &mut RunState) -> Result<()> {
    let (head, claimed) = run.cx.log.counts();
    while run.position.sequence < head.sequence {
        run.read_entry()?;
    }
    let StoreTotals { received_bytes, deferred_bytes, .. } = claimed.totals;
    let mut found = Counts {
        totals: StoreTotals { received_bytes, deferred_bytes, ..Default::default() },
        containers: vec![0; run.cx.log.keys().newest().0 as usize],
    };
    let mut scan = Scan::default();
    while let Some((id, container)) = run.ledger.next_container(&mut scan, |_| true)? {
        let bare = StoreTotals { containers: 1, ..Default::default() };
        let table = run.readable_table(id)?;
        add_totals(&mut found.totals, &table.map_or(bare, |table| table.totals()));
        let place = (container.generation.0 as usize).wrapping_sub(1);
        found.containers.get_mut(place).into_iter().for_each(|count| *count += 1);
        run.progress.spend(READ_EFFORT).await;
    }
    run.cx.log.correct(&claimed, &found);
    Ok(())
}

fn place(run: &RunState, placement: Placement) -> Result<()> {
    run.ledger.place(&[&placement], run.position.sequence)
}

fn name_of(id: ObjectId, generation: Generation) -> ContainerName {
    ContainerName { id: id.into(), key_generation: generation.0 }
}
