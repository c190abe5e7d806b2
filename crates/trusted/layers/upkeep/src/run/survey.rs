//! Reads the table of each new container once, to learn what its deltas build on.

use alloc::{collections::VecDeque, sync::Arc, vec::Vec};

use hashbrown::HashMap;
use sealstore_format::{ObjectId, Result, Tier};
use sealstore_read::Table;

use super::{RunState, chains::link, stored_bytes};
use crate::{
    ledger::{Container, Queue, Scan},
    progress::READ_EFFORT,
    side_work::SideTask,
};

const TABLES_AT_ONCE: usize = 16;
/// So many reads of tables are set aside for other threads.
const READS_AHEAD: usize = 8;
/// Each commit of a volume makes a container, which may hold a single block.
const TINY_CONTAINER_BYTES: u64 = 128 << 10;

type Tables = HashMap<ObjectId, Arc<Table>>;

pub(crate) async fn survey(run: &mut RunState) -> Result<()> {
    let mut scan = Scan::of(Queue::Unsurveyed);
    while let Some(containers) = run.ledger.containers(&mut scan, |it| !it.is_surveyed)? {
        // Deltas are newer than their bases, so this way few heights have to be passed down later.
        let (mut unread, mut reads) = (containers.rchunks(TABLES_AT_ONCE), VecDeque::new());
        loop {
            let more = unread.by_ref().take(READS_AHEAD - reads.len());
            reads.extend(more.map(|batch| (batch, read_tables(run, batch))));
            let Some((batch, read)) = reads.pop_front() else { break };
            let mut tables = run.cx.side_work.finish(&run.cx.log.host, read)?;
            for (id, container) in batch.iter().rev() {
                let table = tables
                    .remove(id)
                    .map_or_else(|| run.table(*id, container), |it| Ok(Some(it)))?;
                let chunks = table.map(|table| take_in(run, *id, &table)).transpose()?;
                run.ledger.change(*id, |it| it.is_surveyed = true)?;
                run.finish_item(READ_EFFORT + 256 * chunks.unwrap_or(0)).await;
            }
        }
    }
    run.prune(Queue::Unsurveyed).await
}

fn read_tables(run: &RunState, batch: &[(ObjectId, Container)]) -> SideTask<Tables> {
    let (chunks, ids) = (run.cx.chunks.clone(), Vec::from_iter(batch.iter().map(|(id, _)| *id)));
    run.cx.side_work.add(move || {
        let mut tables = Tables::new();
        chunks.reader().visit_tables(ids, |id, table| _ = tables.insert(id, table.clone()))?;
        Ok(tables)
    })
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
