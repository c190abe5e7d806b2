//! Heals lost chunks: finds their content again in later backups, and stores it under the old ids.
//!
//! A lost chunk is *unidentified* if its table is lost too, so that nothing says what it held.

mod adopt;
mod recognise;
mod renumber;

use alloc::{sync::Arc, vec::Vec};
use core::mem;

use sealstore_format::{
    ChunkId, Encoding, ErrorCode, Home, Label, MAX_DELTA_DEPTH, ObjectId, Result, Row, Run,
    unless_damaged,
};
use sealstore_proto::v1::UpkeepStage;
use sealstore_read::{Chains, Record};

use self::{adopt::note_healed, recognise::heal_by_recipes};
use crate::{
    ledger::{Container, Scan},
    progress::READ_EFFORT,
    run::{RunState, records_of},
};

/// What one search brings back may lead to more lost chunks, or be the duplicate of another.
const MAX_SEARCHES: usize = 8;

/// Heals first, since a lost chunk's duplicate may be about to go with its own snapshot.
pub(crate) async fn heal_before_collecting(run: &mut RunState) -> Result<()> {
    if run.progress.is_dry_run {
        return Ok(());
    }
    match heal(run).await {
        Err(ErrorCode::DiskFull) => run.give_up_rewriting().await?,
        healed => return healed,
    }
    for page in 0..run.ledger.pages() {
        for id in run.ledger.chunks(page, |_, home| home.is_lost)? {
            run.ledger.relative(id)?.map(|duplicate| run.keep(duplicate.into())).transpose()?;
        }
        run.progress.spend(READ_EFFORT / 8).await;
    }
    Ok(())
}

/// Searches again after each success, up to [`MAX_SEARCHES`] times. The rules that follow would
/// forget a snapshot whose healing was left to the next run.
pub(crate) async fn heal(run: &mut RunState) -> Result<()> {
    let mut searched = 0;
    for _ in 0..MAX_SEARCHES {
        let after = mem::replace(&mut searched, run.position.sequence);
        let mut has_healed = find_duplicates(run, after).await? && heal_by_recipes(run).await?;
        // A delta is healed in the round after its base.
        for _ in 0..=MAX_DELTA_DEPTH {
            if !heal_round(run).await? {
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

/// The chunks that are lost in a container, unless its table is too.
fn lost_in(run: &RunState, container: ObjectId) -> Result<Vec<Arc<Record>>> {
    let mut lost = Vec::new();
    for record in records_of(&run.readable_table(container)?) {
        let is_lost = run.ledger.home(record.row.id)? == Some(Home { container, is_lost: true });
        lost.extend(is_lost.then(|| Arc::new(record.clone())));
    }
    Ok(lost)
}

/// Gives each lost chunk a sound one with its label as its relative, if the containers added
/// `after` that entry have one. It reads the tables, since what gc may drop must not rest on an
/// index. Returns whether a recipe node or a table is lost, for which duplicates are not enough.
async fn find_duplicates(run: &mut RunState, after: u64) -> Result<bool> {
    let (mut scan, mut lost, mut needs_recipes) = (Scan::default(), Vec::new(), false);
    while let Some((id, _)) = run.ledger.next_container(&mut scan, |each| each.lost > 0)? {
        let is_tableless = run.readable_table(id)?.is_none();
        run.ledger.change(id, |container| container.is_tableless = is_tableless)?;
        let records = lost_in(run, id)?;
        let has_node = records.iter().any(|it| it.row.encoding == Encoding::Node);
        needs_recipes |= is_tableless || has_node;
        lost.extend(records.iter().map(|it| (it.label(), it.row.id)));
        if size_of_val(lost.as_slice()) >= run.cx.memory_bytes / 8 {
            match_duplicates(run, mem::take(&mut lost), after).await?;
        }
        run.progress.spend(READ_EFFORT).await;
    }
    if !lost.is_empty() {
        match_duplicates(run, lost, after).await?;
    }
    Ok(needs_recipes)
}

async fn match_duplicates(
    run: &mut RunState,
    mut lost: Vec<(Label, ChunkId)>,
    after: u64,
) -> Result<()> {
    run.progress.begin(UpkeepStage::Healing, run.totals.containers).await;
    lost.sort_unstable();
    let mut scan = Scan::default();
    let is_unsearched = |each: &Container| each.sound > 0 && each.sequence > after;
    while let Some((id, container)) = run.ledger.next_container(&mut scan, is_unsearched)? {
        let Some(table) = run.table(id, &container)? else { continue };
        for duplicate in table.records() {
            let label = duplicate.label();
            let first = lost.partition_point(|each| each.0 < label);
            let same = lost.iter().skip(first).take_while(|each| each.0 == label);
            for &(_, chunk) in same {
                if run.is_in_force(id, duplicate)? {
                    run.ledger.set_relative(chunk, duplicate.row.id)?;
                }
            }
        }
        run.progress.finish_item(READ_EFFORT + 256 * table.records().len()).await;
    }
    Ok(())
}

/// Tries once to heal each lost chunk. Returns whether it has healed any.
async fn heal_round(run: &mut RunState) -> Result<bool> {
    let (mut scan, mut has_healed) = (Scan::default(), false);
    while let Some(containers) = run.ledger.containers(&mut scan, |each| each.lost > 0)? {
        run.progress.begin(UpkeepStage::Healing, containers.len() as u64).await;
        for (id, _) in containers {
            for record in lost_in(run, id)? {
                if unless_damaged(heal_chunk(run, &record))?.is_some() {
                    note_healed(run, record.row.id)?;
                    has_healed = true;
                }
                run.commit_if_full().await?;
                run.progress.spend(record.row.length as usize).await;
            }
            run.progress.advance(1);
        }
    }
    run.commit().await.map(|()| has_healed)
}

fn heal_chunk(run: &mut RunState, record: &Arc<Record>) -> Result<()> {
    let (reader, class) = (run.reader(), record.frame.class);
    let mut bases = record.row.encoding.base().into_iter().flat_map(Run::ids);
    let has_bases = bases.all(|id| reader.is_sound(id) == Ok(true));
    // Its base has been healed, or its file has been put back. Nothing has kept the base from
    // growing deeper meanwhile.
    if has_bases
        && Chains::default().depth(reader, record).is_ok_and(|depth| depth <= MAX_DELTA_DEPTH)
        && reader.verified(record).is_ok()
    {
        return run.copy(record, class.tier);
    }
    let content = match run.ledger.relative(record.row.id)? {
        Some(duplicate) => reader.verified(&*reader.record(duplicate)?)?,
        None if has_bases => reader.healing().verified(record)?,
        None => return Err(ErrorCode::Damaged),
    };
    let is_node = record.row.encoding == Encoding::Node;
    let encoding = if is_node { Encoding::Node } else { Encoding::Whole };
    run.rewriter.add(&run.cx, class, Row { encoding, ..record.row.clone() }, &content)
}
