//! Reads the tables of many containers, several at once.

use alloc::{collections::VecDeque, sync::Arc, vec, vec::Vec};

use hashbrown::HashMap;
use sealstore_format::{ObjectId, Result};
use sealstore_read::Table;

use super::RunState;
use crate::{ledger::Container, side_work::SideTask};

const TABLES_AT_ONCE: usize = 16;
/// So many reads of tables are set aside for other threads.
const READS_AHEAD: usize = 8;

type Batch = Vec<(ObjectId, Container)>;
type Next = (ObjectId, Container, Option<Arc<Table>>);
type Found = HashMap<ObjectId, Arc<Table>>;

/// Gives the tables of some containers in turn, and reads ahead of that.
pub(crate) struct Tables {
    unread: vec::IntoIter<(ObjectId, Container)>,
    reads: VecDeque<(Batch, SideTask<Found>)>,
    batch: vec::IntoIter<(ObjectId, Container)>,
    found: Found,
}

impl Tables {
    pub(crate) fn of(containers: Batch) -> Self {
        let (reads, batch, found) = Default::default();
        Self { unread: containers.into_iter(), reads, batch, found }
    }

    /// The next container, with its table as [`RunState::table`] would give it.
    pub(crate) fn next(&mut self, run: &RunState) -> Result<Option<Next>> {
        if self.batch.as_slice().is_empty() {
            while self.reads.len() < READS_AHEAD && !self.unread.as_slice().is_empty() {
                let batch = Vec::from_iter(self.unread.by_ref().take(TABLES_AT_ONCE));
                let read = read_tables(run, &batch);
                self.reads.push_back((batch, read));
            }
            let Some((batch, read)) = self.reads.pop_front() else { return Ok(None) };
            self.found = run.cx.side_work.finish(&run.cx.log.host, read)?;
            self.batch = batch.into_iter();
        }
        let Some((id, container)) = self.batch.next() else { return Ok(None) };
        let table =
            self.found.remove(&id).map_or_else(|| run.table(id, &container), |it| Ok(Some(it)))?;
        Ok(Some((id, container, table)))
    }
}

fn read_tables(run: &RunState, batch: &Batch) -> SideTask<Found> {
    // A run with a cache of its own must not see what the shared one has, so it reads none ahead.
    let ids = batch.iter().map(|(id, _)| *id).filter(|_| run.own_cache.is_none());
    let (chunks, ids) = (run.cx.chunks.clone(), Vec::from_iter(ids));
    run.cx.side_work.add(move || {
        let mut tables = Found::new();
        chunks.reader().visit_tables(ids, |id, table| _ = tables.insert(id, table.clone()))?;
        Ok(tables)
    })
}
