//! Has the host read objects whole, and reports those that are damaged: here all but containers.

pub(crate) mod containers;

use alloc::{format, vec, vec::Vec};

use prost::Message;
use sealstore_format::{ObjectId, Result};
use sealstore_keys::sealing;
use sealstore_log::{Log, store_header};
use sealstore_proto::{
    internal::{Health, Inspection, ObjectKind, StoredHeader},
    v1::{ObjectState, UpkeepStage},
};

use crate::progress::{READ_EFFORT, Reporter};

const LISTED_AT_ONCE: u32 = 4096;

/// An object, its health, and how many of its bytes were read.
type Finding = (ObjectKind, ObjectId, Health, u64);

/// Counts an object, and names it unless it is sound.
async fn report(progress: &mut Reporter, (kind, id, health, bytes): Finding) {
    let state = match health {
        Health::Sound => None,
        Health::Mendable => Some(ObjectState::Mendable),
        Health::Mended => Some(ObjectState::Mended),
        Health::Damaged => Some(ObjectState::Damaged),
        Health::Missing => Some(ObjectState::Missing),
    };
    progress.note(|found| {
        found.checked_objects += 1;
        found.checked_bytes = found.checked_bytes.saturating_add(bytes);
        found.mendable_objects += u64::from(health == Health::Mendable);
        found.mended_objects += u64::from(health == Health::Mended);
        found.damaged_objects += u64::from(matches!(health, Health::Damaged | Health::Missing));
    });
    if let Some(state) = state {
        let id = u128::from_be_bytes(id.0);
        let name = match kind {
            ObjectKind::KeyHeader => format!("key header {id:08x}"),
            ObjectKind::SealedKeys => format!("sealed keys {id:032x}"),
            ObjectKind::LogEntry => format!("log entry {id:08x}"),
            ObjectKind::Checkpoint => format!("checkpoint {id:08x}"),
            ObjectKind::Stripe => format!("stripe {id:032x}"),
            ObjectKind::Container | ObjectKind::Unspecified => format!("container {id:032x}"),
        };
        progress.tell_object(name, state).await;
    }
    progress.finish_item(READ_EFFORT).await;
}

/// Inspects all that is in force, other than containers. Returns whether the log has a gap.
pub(crate) async fn inspect_records(log: &Log, progress: &mut Reporter) -> Result<bool> {
    let (repairs, entries) = (!progress.is_dry_run, log.base().max(1)..=log.head().sequence);
    progress.begin(UpkeepStage::ReadingObjects, entries.clone().count() as u64).await;
    let mut has_gap = false;
    for id in entries.map(ObjectId::numbered) {
        let found = log.host.inspect(ObjectKind::LogEntry, id, repairs)?;
        if matches!(found.health(), Health::Damaged | Health::Missing) {
            has_gap = true;
            log.suspects.add_records();
        }
        report(progress, (ObjectKind::LogEntry, id, found.health(), found.bytes_read)).await;
    }
    for finding in inspect_keys(log, repairs)? {
        report(progress, finding).await;
    }
    for kind in [ObjectKind::Checkpoint, ObjectKind::Stripe] {
        let mut below = None;
        while let Some(ids) = log.host.next_listed(kind, &mut below, LISTED_AT_ONCE)? {
            for id in ids {
                if let Some(finding) = inspect_dispensable(log, kind, id, repairs)? {
                    report(progress, finding).await;
                }
            }
        }
    }
    Ok(has_gap)
}

/// Inspects an object that can be made again. It may have been superseded since it was listed, so
/// it is no loss if it is missing.
fn inspect_dispensable(
    log: &Log,
    kind: ObjectKind,
    id: ObjectId,
    repairs: bool,
) -> Result<Option<Finding>> {
    let found = log.host.inspect(kind, id, repairs)?;
    let health = match found.health() {
        Health::Missing => return Ok(None),
        Health::Damaged if !repairs => Health::Mendable,
        Health::Damaged => log.host.remove(kind, [id]).map(|()| Health::Mended)?,
        health => health,
    };
    Ok(Some((kind, id, health, found.bytes_read)))
}

fn inspect_keys(log: &Log, repairs: bool) -> Result<Vec<Finding>> {
    // The writer keeps a rotation from replacing the keys meanwhile.
    let _writer = log.writer();
    let keys = log.keys();
    let header = &keys.header;
    let (kind, id) = (ObjectKind::KeyHeader, ObjectId::numbered(header.body().serial));
    let found = log.host.inspect(kind, id, repairs)?;
    let stored = found.part.clone().and_then(|part| StoredHeader::decode(part.payload).ok());
    let is_in_force = stored.is_some_and(|stored| stored.header == header.encoded());
    let mut health = judged(&found, is_in_force);
    let is_lost = matches!(health, Health::Damaged | Health::Missing);
    if is_lost && repairs {
        log.host.remove(kind, [id])?;
        store_header(&log.host, &keys, log.anchor())?;
        health = Health::Mended;
    } else if is_lost {
        log.suspects.add_records();
    }
    let mut all = vec![(kind, id, health, found.bytes_read)];
    for id in sealing::sealed_for(&log.host, header.body().serial)? {
        all.extend(inspect_dispensable(log, ObjectKind::SealedKeys, id, repairs)?);
    }
    // Without sealed keys, the next start would need the owner.
    if !log.is_read_only() && sealing::unseal(&log.host, header)?.is_none() {
        let health = match repairs {
            true => sealing::seal(&log.host, &keys).map(|()| Health::Mended)?,
            false => Health::Mendable,
        };
        all.push((ObjectKind::SealedKeys, id, health, 0));
    }
    Ok(all)
}

/// The host's verdict, unless it has passed what is not authentic.
fn judged(found: &Inspection, is_authentic: bool) -> Health {
    if is_authentic || found.health() == Health::Missing { found.health() } else { Health::Damaged }
}
