//! Changes the tags and the pins of listed snapshots, which keep their ids.
//!
//! Both decide what gets forgotten, so both take the right to delete.

use alloc::{collections::BTreeMap, vec::Vec};

use bytes::Bytes;
use hashbrown::HashSet;
use sealstore_authority::tags;
use sealstore_format::{ErrorCode, Reason, Result, require};
use sealstore_log::{Change, ListSearch, SearchKey, SnapshotInfo, SnapshotList, check_amendments};
use sealstore_proto::{
    internal::{Action, ListRecord, PinChange, TagChange},
    limits::{MAX_LIST_ITEMS, are_tags},
    v1::{self, Pin, Right},
};

use super::caller::Caller;

/// The distinct sets of tags that one request may lead to take at most this many bytes.
const MAX_TAG_BYTES: usize = 4 << 20;

pub(crate) fn tags(caller: &Caller<'_>, request: &v1::EditTags) -> Result<()> {
    require(are_tags(&request.add) && are_tags(&request.remove), Reason::BadTags)?;
    let decide = |info: &SnapshotInfo| {
        let tags = tags::edited(&info.snapshot.tags, request);
        require(are_tags(&tags), ErrorCode::TooManyTags)?;
        let bytes = tags.iter().map(|tag| size_of_val(tag) + tag.len()).sum();
        Ok((tags != info.snapshot.tags).then_some((tags, bytes)))
    };
    let record = |tags, snapshots| ListRecord {
        tags: Some(TagChange { snapshots, tags }),
        ..Default::default()
    };
    edit(caller, &request.snapshots, Action::Tag, decide, record)
}

pub(crate) fn pins(caller: &Caller<'_>, request: &v1::SetPinned) -> Result<()> {
    let is_owner = caller.access()?.1.is_owner;
    let own = if is_owner { Pin::Owner } else { Pin::Tenant };
    let decide = |info: &SnapshotInfo| {
        let before = info.snapshot.pin();
        let after = match request.pinned {
            true => before.max(own),
            false => info.check_unpin(is_owner).map(|()| Pin::None)?,
        };
        Ok((after != before).then_some((after, 0)))
    };
    let record = |pin: Pin, snapshots| ListRecord {
        pin: Some(PinChange { snapshots, pin: pin.into() }),
        ..Default::default()
    };
    let action = if request.pinned { Action::Pin } else { Action::Unpin };
    edit(caller, &request.snapshots, action, decide, record)
}

/// Changes all of the snapshots `ids`, or none. `decide` gives each one's new value and the memory
/// that this takes, unless it stays as it is. `record` describes those that get one value.
fn edit<T: Ord>(
    caller: &Caller<'_>,
    ids: &[Bytes],
    action: Action,
    decide: impl Fn(&SnapshotInfo) -> Result<Option<(T, usize)>>,
    record: impl Fn(T, Vec<Bytes>) -> ListRecord,
) -> Result<()> {
    require((1..=MAX_LIST_ITEMS).contains(&ids.len()), Reason::BadCount)?;
    let (store, tenant) = caller.tenant_with(&[Right::Delete])?;
    let log = &store.log;
    loop {
        let head = log.list(tenant);
        let groups = match group(ListSearch::at(log, tenant, &head), ids, &decide) {
            Err(ErrorCode::Conflict) if log.list(tenant).first != head.first => continue,
            groups => groups?,
        };
        // The search ran without the writer, so it counts only if nothing was edited since.
        let writer = log.writer();
        // An edit that changes nothing appends nothing, so an earlier one that failed could land after it.
        writer.settled_head()?;
        caller.tenant_with(&[Right::Delete])?;
        if log.list(tenant).edits != head.edits {
            continue;
        }
        if !groups.is_empty() {
            let event = SnapshotList::of(log, tenant).event(action, groups.values().flatten());
            let records: Vec<_> = groups.into_iter().map(|(new, ids)| record(new, ids)).collect();
            // Unpinning has to work on a full disk, since it leads to freeing space.
            let leaves_reserve = action != Action::Unpin;
            if action == Action::Tag {
                check_amendments(&head, &records)?;
            }
            let list = Some((tenant, records));
            writer.append(Change { list, leaves_reserve, ..Default::default() })?;
            caller.record([event]);
        }
        return Ok(());
    }
}

/// The snapshots among `ids` that change, by their new value.
fn group<T: Ord>(
    mut search: ListSearch<'_>,
    ids: &[Bytes],
    decide: impl Fn(&SnapshotInfo) -> Result<Option<(T, usize)>>,
) -> Result<BTreeMap<T, Vec<Bytes>>> {
    let mut wanted: HashSet<&Bytes> = ids.iter().collect();
    let (mut groups, mut held_bytes) = (BTreeMap::<_, Vec<_>>::new(), 0);
    let keys: HashSet<_> = ids.iter().map(|id| SearchKey::of_id(id)).collect();
    while !wanted.is_empty() {
        let info = search.next(|row| keys.contains(&row.id))?.ok_or(ErrorCode::SnapshotNotFound)?;
        if info.is_listed()
            && wanted.remove(&info.snapshot.id)
            && let Some((new, bytes)) = decide(&info)?
        {
            let group = groups.entry(new).or_default();
            held_bytes += if group.is_empty() { bytes } else { 0 };
            require(held_bytes <= MAX_TAG_BYTES, ErrorCode::TooManyEdits)?;
            group.push(info.id.into());
        }
    }
    Ok(groups)
}
