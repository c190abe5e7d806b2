//! Containers that the log does not name. A crash leaves such orphans, and so does a log that has
//! lost its last entries.

use alloc::vec::Vec;

use hashbrown::HashSet;
use sealstore_format::{Encoding, ObjectId, Result, unless_damaged};
use sealstore_log::Change;
use sealstore_proto::internal::ObjectKind;

use crate::{pace::READ_EFFORT, run::UpkeepRun};

const LISTED_AT_ONCE: u32 = 1 << 16;

/// What a check calls the entries that were the log's last.
pub(crate) const LOST_END: &str = "the end of the log";

/// The containers that neither an entry that is left nor a running upload knows.
pub(crate) async fn stray_containers(run: &mut UpkeepRun) -> Result<Vec<ObjectId>> {
    let (mut below, mut strays) = (None, Vec::new());
    while let Some(listed) =
        run.cx.log.host.next_listed(ObjectKind::Container, &mut below, LISTED_AT_ONCE)?
    {
        strays.extend(unknown_among(run, listed).await?);
    }
    Ok(strays)
}

/// Those of these containers that neither the ledger nor a running upload knows.
async fn unknown_among(run: &mut UpkeepRun, listed: Vec<ObjectId>) -> Result<Vec<ObjectId>> {
    run.cx.pins.rewind();
    let (announced, mut unknown) =
        (HashSet::<_>::from_iter(run.catch_up_with_pins().await?), Vec::new());
    for id in listed.into_iter().filter(|id| !announced.contains(id)) {
        unknown.extend(run.ledger.container(id)?.is_none().then_some(id));
    }
    Ok(unknown)
}

/// Deletes what crashes left behind: containers that neither the log nor an upload knows. The
/// listing only says where to look.
pub(crate) async fn remove_orphans(run: &mut UpkeepRun) -> Result<()> {
    let mut below = None;
    while let Some(listed) =
        run.cx.log.host.next_listed(ObjectKind::Container, &mut below, LISTED_AT_ONCE)?
    {
        let orphans = unknown_among(run, listed).await?;
        // An entry of its own proves that the log is durable, and that no other writer has it.
        if !orphans.is_empty() && !run.pace.is_dry_run {
            run.append(Change::default())?;
        }
        for batch in orphans.chunks(256) {
            run.remove(batch)?;
            run.pace.spend(batch.len() * READ_EFFORT).await;
        }
    }
    Ok(())
}

/// Whether the log was longer once, and containers that it does not name hold recipes. If the
/// whole store has gone back, there are none.
pub(crate) async fn has_lost_end(run: &mut UpkeepRun) -> Result<bool> {
    if run.cx.log.keeps_orphans() || !run.cx.log.suspects.current().lost_end {
        return Ok(run.cx.log.keeps_orphans());
    }
    for id in stray_containers(run).await? {
        let table = unless_damaged(run.reader().table(id))?;
        if table.iter().flat_map(|it| it.records()).any(|it| it.row.encoding == Encoding::Node) {
            return Ok(true);
        }
        run.pace.spend(READ_EFFORT).await;
    }
    Ok(false)
}
