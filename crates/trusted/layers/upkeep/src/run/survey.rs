//! Reads the table of each new container once, to learn what its deltas build on.

use sealstore_format::{ObjectId, Result, Tier};
use sealstore_read::Table;

use super::{RunState, Tables, chains::link, stored_bytes};
use crate::{
    ledger::{Queue, Scan},
    progress::READ_EFFORT,
};

/// Each commit of a volume makes a container, which may hold a single block.
const TINY_CONTAINER_BYTES: u64 = 128 << 10;

pub(crate) async fn survey(run: &mut RunState) -> Result<()> {
    let mut scan = Scan::of(Queue::Unsurveyed);
    while let Some(mut containers) = run.ledger.containers(&mut scan, |it| !it.is_surveyed)? {
        // Deltas are newer than their bases, so this way few heights have to be passed down later.
        containers.reverse();
        let mut tables = Tables::of(containers);
        while let Some((id, _, table)) = tables.next(run)? {
            let chunks = table.map(|table| take_in(run, id, &table)).transpose()?;
            run.ledger.change(id, |it| it.is_surveyed = true)?;
            run.finish_item(READ_EFFORT + 256 * chunks.unwrap_or(0)).await;
        }
    }
    run.prune(Queue::Unsurveyed).await
}

/// Returns how many chunks the table has.
fn take_in(run: &RunState, id: ObjectId, table: &Table) -> Result<usize> {
    for record in table.records() {
        // A lost delta is left out, since its base may have grown deeper while it was out of sight.
        if let Some(base) = record.row.encoding.base()
            && run.is_in_force(id, record)?
        {
            link(run, record.row.id, base)?;
        }
    }
    let has_blocks = table.records().iter().any(|it| it.frame.class.tier == Tier::Blocks);
    if has_blocks && stored_bytes(&table.totals()) < TINY_CONTAINER_BYTES {
        run.ledger.note_tiny(id)?;
    }
    Ok(table.records().len())
}
