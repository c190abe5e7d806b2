//! Containers that the log does not name. A crash leaves such orphans, and so does a log that has
//! lost its last entries.

use alloc::vec::Vec;
use core::mem;

use hashbrown::HashSet;
use sealstore_format::{Encoding, ObjectId, Result};
use sealstore_log::Change;
use sealstore_proto::internal::ObjectKind;

use crate::{
    progress::READ_EFFORT,
    run::{RunState, records_of},
    stack::{Stack, StackUse},
};

const LISTED_AT_ONCE: u32 = 1 << 16;
/// A usual run looks at so many containers, and at as many more for as long as it finds orphans.
/// Ids are random, so the orphans that it leaves are about one in this many at most.
const SAMPLED: u32 = 256;

/// What a check calls the entries that were the log's last.
pub(crate) const LOST_END: &str = "the end of the log";

/// The containers that neither an entry that is left nor a running upload knows. Where the log is
/// lost, those are all that the store has.
pub(crate) struct Orphans {
    unseen: Stack,
    seen: Stack,
    pub(crate) count: u64,
}

impl Orphans {
    pub(crate) async fn find(run: &mut RunState) -> Result<Self> {
        let [unseen, seen] =
            [StackUse::Orphans, StackUse::SeenOrphans].map(|it| Stack::new(&run.cx.log, it));
        let (mut below, mut orphans) = (None, Self { unseen, seen, count: 0 });
        while let Some(batch) = next_orphans(run, &mut below, LISTED_AT_ONCE).await? {
            batch.iter().try_for_each(|id| orphans.unseen.push(&id.0))?;
            orphans.count += batch.len() as u64;
        }
        Ok(orphans)
    }

    /// The next one. After the last it returns nothing once, and then begins another pass.
    pub(crate) fn next(&mut self) -> Result<Option<ObjectId>> {
        let Some(id) = self.unseen.pop()? else {
            mem::swap(&mut self.unseen, &mut self.seen);
            return Ok(None);
        };
        self.seen.push(&id)?;
        ObjectId::try_from(&id).map(Some)
    }
}

/// The orphans among the next containers that the host lists.
async fn next_orphans(
    run: &mut RunState,
    below: &mut Option<ObjectId>,
    count: u32,
) -> Result<Option<Vec<ObjectId>>> {
    let listed = run.cx.log.host.next_listed(ObjectKind::Container, below, count)?;
    let Some(listed) = listed else { return Ok(None) };
    run.cx.pins.rewind();
    let announced = HashSet::<_>::from_iter(run.catch_up().await?);
    let mut orphans = Vec::new();
    for id in listed.into_iter().filter(|id| !announced.contains(id)) {
        orphans.extend(run.ledger.container(id)?.is_none().then_some(id));
    }
    Ok(Some(orphans))
}

/// Deletes what crashes left behind: containers that neither the log nor an upload knows. The
/// listing only says where to look. It covers all in a full pass, or if it `is_thorough`.
pub(crate) async fn remove_orphans(run: &mut RunState, is_thorough: bool) -> Result<()> {
    let is_small = run.totals.containers < SAMPLED.into();
    let lists_all = is_thorough || is_small || !run.bookmark.has_listed_all;
    let count = if lists_all { LISTED_AT_ONCE } else { SAMPLED };
    let mut below = run.bookmark.listed_below.take().filter(|_| !lists_all);
    while let Some(orphans) = next_orphans(run, &mut below, count).await? {
        if orphans.is_empty() && !lists_all {
            run.bookmark.listed_below = below;
            break;
        }
        // An entry of its own proves that the log is durable, and that no other writer has it.
        if !orphans.is_empty() && !run.progress.is_dry_run {
            run.append(Change::default())?;
        }
        for batch in orphans.chunks(256) {
            run.remove(batch)?;
            run.progress.spend(batch.len() * READ_EFFORT).await;
        }
    }
    run.bookmark.has_listed_all = true;
    Ok(())
}

/// Whether the log was longer once, and containers that it does not name hold recipes. If the
/// whole store has gone back, there are none.
pub(crate) async fn has_lost_end(run: &mut RunState) -> Result<bool> {
    if run.cx.log.keeps_orphans() || !run.cx.log.suspects.current().lost_end {
        return Ok(run.cx.log.keeps_orphans());
    }
    let mut orphans = Orphans::find(run).await?;
    while let Some(id) = orphans.next()? {
        if records_of(&run.readable_table(id)?).iter().any(|it| it.row.encoding == Encoding::Node) {
            return Ok(true);
        }
        run.progress.spend(READ_EFFORT).await;
    }
    Ok(false)
}
