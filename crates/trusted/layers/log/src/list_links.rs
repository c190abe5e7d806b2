//! How the records of a snapshot list are linked.
//!
//! A long list does not fit in one entry, so it is restated as a second chain, the *staged* one,
//! while the list itself goes on. One last record makes the staged chain the list. Each staged chain
//! begins an *era*: a range of places of its own, beyond all that the list has used.

use alloc::{boxed::Box, vec::Vec};

use bytes::Bytes;
use prost::Message;
use sealstore_format::{ErrorCode, Result, TenantId, require};
use sealstore_proto::internal::{ListHead, ListRecord, Staging};

use crate::list_head::apply_record;

const ERA_PLACES: u64 = 1 << 36;

/// The first place of the era that `place` is in.
pub(crate) fn era_of(place: u64) -> u64 {
    place - place % ERA_PLACES
}

/// The place of the next record that has this `staging`, and the digest that it must hold.
fn next_link(head: &ListHead, staging: Staging) -> (u64, Bytes) {
    let staged = head.staged.as_deref().unwrap_or(head);
    match staging {
        Staging::None => (head.records, head.digest.clone()),
        Staging::Begins => {
            (era_of(head.records.max(staged.records)).saturating_add(ERA_PLACES), Bytes::new())
        }
        Staging::GoesOn | Staging::Ends => (staged.records, staged.digest.clone()),
    }
}

/// Encodes `records` as the next links after `head`.
pub(crate) fn link(
    mut head: ListHead,
    tenant: TenantId,
    records: Vec<ListRecord>,
) -> Result<Vec<Bytes>> {
    let link = |record: ListRecord| {
        let (place, previous) = next_link(&head, record.staging());
        let record = ListRecord { tenant: tenant.into(), place, previous, ..record };
        let encoded = Bytes::from(record.encode_to_vec());
        extend(&mut head, record, &encoded, false).map(|()| encoded)
    };
    records.into_iter().map(link).collect()
}

/// Adds a record that was decoded from `encoded`. Past a gap in the log, it takes the record's word
/// for those that are lost.
pub(crate) fn extend(
    head: &mut ListHead,
    record: ListRecord,
    encoded: &[u8],
    is_past_gap: bool,
) -> Result<()> {
    let (staging, place) = (record.staging(), record.place);
    let next = next_link(head, staging);
    let skips = is_past_gap && (next.0.saturating_add(1)..1 << 63).contains(&place);
    require(skips || (place == next.0 && record.previous == next.1), ErrorCode::Damaged)?;
    if staging == Staging::None {
        head.records = place;
        apply_record(head, record, encoded);
        return Ok(());
    }
    let begun = head.staged.take().filter(|staged| staged.first == era_of(place));
    require(begun.is_some() || staging == Staging::Begins || skips, ErrorCode::Damaged)?;
    let mut staged = begun.map_or_else(ListHead::default, |staged| *staged);
    (staged.first, staged.records) = (era_of(place), place);
    apply_record(&mut staged, record, encoded);
    head.tenant = staged.tenant.clone();
    if staging == Staging::Ends {
        // These do not follow from the snapshots that are left, and the list has kept them current.
        let ListHead { edits, last_backup, volumes, refusal, .. } = core::mem::take(head);
        *head = ListHead { edits: edits + 1, last_backup, volumes, refusal, ..staged };
    } else {
        head.staged = Some(Box::new(staged));
    }
    Ok(())
}
