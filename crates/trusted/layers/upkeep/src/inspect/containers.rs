//! Reads containers whole, and finds the chunks that cannot be read.

use alloc::collections::BTreeSet;

use hashbrown::HashSet;
use sealstore_format::{Encoding, ObjectId, Result, unless_damaged};
use sealstore_proto::internal::{Health, ObjectKind, Part};
use sealstore_read::{ReadAhead, Sample};

use super::{judged, report};
use crate::{
    ledger::{Flag, Scan},
    losses::give_up_contents,
    progress::READ_EFFORT,
    run::{RunState, records_of},
};

/// Finding the chunks of containers without their tables takes a pass over the ledger.
pub(crate) const TABLELESS_AT_ONCE: usize = 1 << 16;

/// Inspects the suspects and the containers in `sample`. Of the others it reads only the table.
pub(crate) async fn inspect_containers(run: &mut RunState, sample: Sample) -> Result<()> {
    let (mut scan, mut tableless) = (Scan::default(), HashSet::new());
    let suspicion = run.cx.log.suspects.current();
    while let Some((id, _)) = run.ledger.next_container(&mut scan, |_| true)? {
        let ObjectId([a, b, c, d, ..]) = id;
        let is_sampled = sample.includes(u32::from_be_bytes([a, b, c, d]));
        if is_sampled || suspicion.containers.contains(&id) || run.readable_table(id)?.is_none() {
            tableless.extend((!inspect_container(run, id).await?).then_some(id));
        } else {
            run.progress.finish_item(4 * READ_EFFORT).await;
        }
        if tableless.len() >= TABLELESS_AT_ONCE {
            give_up_contents(run, &mut tableless).await?;
        }
    }
    give_up_contents(run, &mut tableless).await
}

/// Inspects those of `suspects` that are in force, unless this run has inspected them as suspects.
pub(crate) async fn inspect_suspects(
    run: &mut RunState,
    suspects: BTreeSet<ObjectId>,
) -> Result<()> {
    let mut tableless = HashSet::new();
    run.forget_what_was_read();
    for id in suspects {
        if run.ledger.container(id)?.is_some_and(|container| !container.is_inspected) {
            tableless.extend((!inspect_container(run, id).await?).then_some(id));
        }
    }
    give_up_contents(run, &mut tableless).await
}

/// Returns whether its table can be read.
async fn inspect_container(run: &mut RunState, id: ObjectId) -> Result<bool> {
    let was_suspect = run.cx.log.suspects.current().containers.contains(&id);
    let found = run.cx.log.host.inspect(ObjectKind::Container, id, !run.progress.is_dry_run)?;
    let whole = found.part.clone().unwrap_or_default();
    let start = whole.payload.len().saturating_sub(found.tail_length as usize);
    let tail = Part { payload: whole.payload.slice(start..), ..whole.clone() };
    let table = unless_damaged(run.reader().open_table(id, &tail))?;
    let records = records_of(&table);
    let (_frames, mut is_authentic) = (ReadAhead::within(&whole.payload, records), table.is_some());
    for record in records {
        if run.is_in_force(id, record)? {
            if unless_damaged(run.reader().verified(record))?.is_none() {
                run.ledger.set(record.row.id, Flag::Unreadable)?;
                run.has_lost_links |= record.row.encoding == Encoding::Node;
                // If its own bytes can be read, it is one of its bases that has failed.
                is_authentic &= run.reader().encoded(record).is_ok();
            }
            run.progress.spend(record.row.length as usize).await;
        }
    }
    let health = judged(&found, is_authentic);
    let is_damaged = matches!(health, Health::Damaged | Health::Missing);
    let has_sound = run.ledger.change(id, |container| {
        // If it becomes a suspect only later, it may have been damaged since.
        container.is_inspected = was_suspect || is_damaged;
        container.is_damaged = is_damaged;
        container.sound > 0
    })? == Some(true);
    // A container that parity could mend is noted too, so that the automatic repair does it.
    if has_sound && (is_damaged || health == Health::Mendable) {
        run.cx.log.suspect_container(id);
    }
    run.has_lost_links |= has_sound && table.is_none();
    report(&mut run.progress, (ObjectKind::Container, id, health, found.bytes_read)).await;
    Ok(table.is_some())
}
