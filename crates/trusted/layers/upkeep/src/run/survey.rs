//! Follows what builds on what: deltas down to their bases, and recipes down to their chunks.

use alloc::{vec, vec::Vec};

use sealstore_format::{
    ChunkId, ErrorCode, MAX_DELTA_DEPTH, Node, ObjectId, Result, Run, require, unless_damaged,
};
use sealstore_proto::v1::UpkeepStage;
use sealstore_read::{Record, read_node};

use super::RunState;
use crate::{
    ledger::{Flag, Scan},
    progress::READ_EFFORT,
    walk::RecipeWalk,
};

const TABLES_AHEAD: usize = 16;

impl RunState {
    /// Counts what builds on each chunk. Flags the deltas to fold, and returns their number.
    pub(crate) async fn survey(&mut self) -> Result<u64> {
        self.progress.begin(UpkeepStage::Surveying, self.totals.containers).await;
        let (mut scan, mut folds) = (Scan::default(), 0);
        while let Some(containers) = self.ledger.containers(&mut scan, |_| true)? {
            for batch in containers.rchunks(TABLES_AHEAD) {
                self.reader().visit_tables(batch.iter().map(|(id, _)| *id), |_, _| {})?;
                for (id, container) in batch.iter().rev() {
                    let Some(table) = self.table(*id, container)? else { continue };
                    for record in table.records() {
                        folds += u64::from(self.survey_chunk(*id, record)?);
                    }
                    self.progress.finish_item(READ_EFFORT + 256 * table.records().len()).await;
                }
            }
        }
        Ok(folds)
    }

    fn survey_chunk(&self, container: ObjectId, record: &Record) -> Result<bool> {
        let id = record.row.id;
        let Some(base) = record.row.encoding.base() else { return Ok(false) };
        let Some(home) = self.ledger.home(id)? else { return Ok(false) };
        if home.container != container || (home.is_lost && self.base_of(id)?.is_none()) {
            return Ok(false);
        }
        let mark = self.ledger.mark(id)?;
        // A lost delta may have been out of sight while its base grew deeper.
        if !home.is_lost {
            let deepest = self.count_dependant(base, mark.height + 1)?;
            let mut report = self.progress.report();
            report.deepest_chain = report.deepest_chain.max(deepest.into());
        }
        for part in base.ids() {
            if mark.has(Flag::Live) && !self.ledger.mark(part)?.has(Flag::Live) {
                return self.ledger.set(id, Flag::ToFold);
            }
        }
        Ok(false)
    }

    /// What a chunk builds on. For a lost one that may be unknown, or gone.
    pub(crate) fn base_of(&self, id: ChunkId) -> Result<Option<Run>> {
        let base = self.reader().record(id).map(|record| record.row.encoding.base());
        if !self.ledger.is_lost(id)? {
            return base;
        }
        let base = unless_damaged(base)?.flatten();
        for part in base.into_iter().flat_map(Run::ids) {
            if self.ledger.home(part)?.is_none() {
                return Ok(None);
            }
        }
        Ok(base)
    }

    /// Notes a delta against `base` that makes its chunks this high. Returns the greatest height
    /// that follows. A chain that is too long, or a cycle, is an error.
    pub(crate) fn count_dependant(&self, base: Run, height: u8) -> Result<u8> {
        for id in base.ids() {
            self.ledger.with(id, |mark| mark.dependants = mark.dependants.saturating_add(1))?;
        }
        let (mut unraised, mut greatest) = (vec![(base, height)], height);
        while let Some((run, height)) = unraised.pop() {
            greatest = greatest.max(height);
            require(height <= MAX_DELTA_DEPTH, ErrorCode::Damaged)?;
            for id in run.ids() {
                let raise = |old: &mut u8| core::mem::replace(old, height.max(*old)) < height;
                if self.ledger.with(id, |mark| raise(&mut mark.height))? == Some(true) {
                    unraised.extend(self.base_of(id)?.map(|below| (below, height + 1)));
                }
            }
        }
        Ok(greatest)
    }

    /// Notes that a delta no longer builds on `base`.
    pub(crate) fn discount_dependant(&self, base: Run) -> Result<()> {
        for id in base.ids() {
            self.ledger.with(id, |mark| match mark.dependants {
                u8::MAX => {}
                0 | 1 => (mark.dependants, mark.height) = (0, 0),
                _ => mark.dependants -= 1,
            })?;
        }
        Ok(())
    }

    /// Takes the next node of `recipe` that does not have `flag` yet, and flags it, so that a
    /// shared subtree is gone through once. Returns the node itself and, for a leaf, its chunks.
    pub(crate) fn next_node(
        &self,
        recipe: &mut RecipeWalk,
        flag: Flag,
    ) -> Result<Option<Vec<ChunkId>>> {
        let is_damaged = recipe.is_damaged;
        let is_gone = |id| Ok::<_, ErrorCode>(is_damaged && self.ledger.home(id)?.is_none());
        while let Some(link) = recipe.unread.pop() {
            if is_gone(link.id)? || !self.ledger.set(link.id, flag)? {
                continue;
            }
            let mut all = vec![link.id];
            match read_node(self.reader().healing(), &link) {
                Ok(Node::Inner { children }) => recipe.unread.extend(children.into_iter().rev()),
                Ok(Node::Leaf { runs, .. }) => {
                    for id in runs.into_iter().flat_map(Run::ids) {
                        all.extend((!is_gone(id)?).then_some(id));
                    }
                }
                // Only on a repair's word is a node given up, with all that it alone leads to.
                Err(ErrorCode::Damaged) if is_damaged && self.ledger.is_lost(link.id)? => {}
                Err(error) => return Err(error),
            }
            return Ok(Some(all));
        }
        Ok(None)
    }
}
