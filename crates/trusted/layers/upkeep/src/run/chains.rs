//! Keeps track of what builds on what: from each delta down to its base, and back up.

use alloc::{sync::Arc, vec, vec::Vec};

use sealstore_format::{ChunkId, Result, Run, SegmentId, Tier, unless_damaged};
use sealstore_read::Record;

use super::RunState;
use crate::{
    ledger::{Flag, Mark, Queue, STALE, Scan},
    progress::READ_EFFORT,
};

/// What a chunk builds on. For a lost one that may be unknown, or gone.
pub(crate) fn base_of(run: &RunState, id: ChunkId) -> Result<Option<Run>> {
    let base = run.reader().record(id).map(|record| record.row.encoding.base());
    if !run.ledger.is_lost(id)? {
        return base;
    }
    let base = unless_damaged(base)?.flatten();
    for part in base.into_iter().flat_map(Run::ids) {
        if run.ledger.home(part)?.is_none() {
            return Ok(None);
        }
    }
    Ok(base)
}

/// Counts the delta `id` among the dependants of `base`, unless it is counted already. A chain that
/// is too long, or a cycle, is an error.
pub(crate) fn link(run: &RunState, id: ChunkId, base: Run) -> Result<()> {
    if !run.ledger.set(id, Flag::Linked)? {
        return Ok(());
    }
    run.ledger.count_builder(base, id.segment, 1)?;
    move_dependant(run, base, 0, run.ledger.mark(id)?.height + 1)
}

/// Takes that back, if the chunk is a delta that is counted.
pub(crate) fn unlink(run: &RunState, id: ChunkId) -> Result<()> {
    let Some(mark) = run.ledger.find(id)?.filter(|it| it.has(Flag::Linked)) else { return Ok(()) };
    let record = run.reader().record(id)?;
    let base = record.row.encoding.base().ok_or(STALE)?;
    run.ledger.with(id, |mark| mark.clear(Flag::Linked))?;
    run.ledger.count_builder(base, id.segment, -1)?;
    if record.frame.class.tier != Tier::Older {
        // The base may have been left as it was only for this delta's sake.
        base.ids().try_for_each(|part| run.ledger.unsettle(part))?;
    }
    move_dependant(run, base, mark.height + 1, 0)
}

/// Passes a change of height down a chain. Heights only grow on the way, so their limit ends it.
fn move_dependant(run: &RunState, base: Run, from: u8, to: u8) -> Result<()> {
    for id in base.ids() {
        if let Some((before, height)) = run.ledger.move_dependant(id, from, to)?
            && before.has(Flag::Linked)
            && before.height != height
        {
            move_dependant(run, base_of(run, id)?.ok_or(STALE)?, before.height + 1, height + 1)?;
        }
    }
    Ok(())
}

/// Flags `chunks` and all that they build on. Those that the log does not have yet are passed over,
/// since their bases are pinned too.
pub(crate) fn flag_with_bases(run: &RunState, chunks: Run, flag: Flag) -> Result<()> {
    let mut flagged = Vec::new();
    for id in chunks.ids() {
        flagged.extend(run.ledger.try_set(id, flag)?.then_some(id));
    }
    while let Some(id) = flagged.pop() {
        for part in base_of(run, id)?.into_iter().flat_map(Run::ids) {
            flagged.extend(run.ledger.set(part, flag)?.then_some(part));
        }
    }
    Ok(())
}

/// Finds the deltas that build on certain chunks, a segment at a time and the newest first.
pub(crate) struct Dependants {
    is_base: fn(Mark) -> bool,
    scan: Scan,
    segments: vec::IntoIter<SegmentId>,
}

impl Dependants {
    /// Looks for those of the chunks on the pages of `queue` that have such a mark.
    pub(crate) async fn of(
        run: &mut RunState,
        queue: Queue,
        is_base: fn(Mark) -> bool,
    ) -> Result<Self> {
        let mut scan = Scan::of(queue);
        while let Some(page) = run.ledger.next_page(&mut scan) {
            run.ledger.want_builders(page, is_base)?;
            run.progress.spend(READ_EFFORT / 8).await;
        }
        Ok(Self { is_base, scan: Scan::of(Queue::Wanted), segments: Default::default() })
    }

    /// Those in the next segment that are `wanted`, which may be none.
    pub(crate) async fn next(
        &mut self,
        run: &mut RunState,
        wanted: fn(Mark) -> bool,
    ) -> Result<Option<Vec<Arc<Record>>>> {
        if self.segments.as_slice().is_empty() {
            self.segments = run.ledger.take_wanted(&mut self.scan)?.unwrap_or_default().into_iter();
        }
        let Some(segment) = self.segments.next() else {
            return run.prune(Queue::Wanted).await.map(|()| None);
        };
        let ids =
            run.ledger.chunks_of(segment, |mark, _| mark.has(Flag::Linked) && wanted(mark))?;
        let (runs, mut found) = (Vec::from_iter(ids.into_iter().map(Run::from)), Vec::new());
        for record in run.reader().records(&runs)? {
            if builds_on(run, &record, self.is_base)? {
                found.push(record);
            }
        }
        run.progress.spend(READ_EFFORT + 256 * runs.len()).await;
        Ok(Some(found))
    }
}

/// Whether a part of the record's base has such a mark.
fn builds_on(run: &RunState, record: &Record, is_base: fn(Mark) -> bool) -> Result<bool> {
    for part in record.row.encoding.base().into_iter().flat_map(Run::ids) {
        if run.ledger.find(part)?.is_some_and(is_base) {
            return Ok(true);
        }
    }
    Ok(false)
}
