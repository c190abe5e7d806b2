//! Replaces snapshots, and changes their tags and pins.

use bytes::Bytes;
use sealstore_proto::{
    internal::Rpc,
    v1::{self, ErrorCode, request::Kind},
};

use super::worker::Worker;
use crate::{
    client::requests::snapshot_in,
    site::outcome::{Outcome, Stop, judge},
    world::{
        dice,
        tally::Work,
        tasks::{ensure, fail},
    },
};

/// Edits a snapshot that is promised.
pub(crate) fn run_any(worker: &Worker, place: usize) {
    match dice::range(0..4) {
        0 => judge(Work::Tag, tag(worker, place)),
        1 => judge(Work::Pin, pin(worker, place)),
        _ => judge(Work::Rewrite, rewrite(worker, place)),
    };
}

fn id_of(worker: &Worker, place: usize) -> Bytes {
    worker.scene.item(place, |item| item.id.clone()).unwrap_or_default()
}

/// The copy has the same content and tags, so the model takes it for the same item under a new id.
fn rewrite(worker: &Worker, place: usize) -> Outcome<()> {
    let (scene, id) = (&worker.scene, id_of(worker, place));
    let mut session = worker.client().open(Rpc::Upload)?;
    let replace = v1::Replace { snapshot: id.clone(), client_time: None };
    let old = snapshot_in(session.call(Kind::Replace(replace))?);
    let ranges =
        Vec::from_iter((old.length > 0).then_some(v1::Range { offset: 0, length: old.length }));
    // A snapshot that has just been found damaged is no source.
    if session.call(Kind::Probe(id.clone()))? != v1::reply::Kind::Exists(true) {
        return Err(Stop::Refused(ErrorCode::Damaged));
    }
    if !ranges.is_empty() {
        session.send(Kind::Copy(v1::Copy { snapshot: id.clone(), ranges, ..Default::default() }));
    }
    scene.item(place, |item| {
        item.replaced.push(id);
        item.is_id_in_doubt = true;
    });
    let commit = v1::Commit { name: "ignored".into(), ..Default::default() };
    let new = snapshot_in(session.call(Kind::Commit(commit))?);
    ensure!(
        (&new.name, new.time) == (&old.name, old.time),
        "Snapshot {place} has changed its description"
    );
    scene.item(place, |item| (item.id, item.is_id_in_doubt) = (Some(new.id), false));
    Ok(())
}

fn tag(worker: &Worker, place: usize) -> Outcome<()> {
    let (scene, snapshots) = (&worker.scene, vec![id_of(worker, place)]);
    let number = scene.item(place, |item| {
        item.tags.unanswered += 1;
        item.tags.acknowledged + item.tags.unanswered
    });
    let add = vec![format!("tag{number}")];
    worker.client().manage(Kind::EditTags(v1::EditTags {
        snapshots,
        add,
        ..Default::default()
    }))?;
    scene.item(place, |item| {
        item.tags.unanswered -= 1;
        item.tags.acknowledged += 1;
    });
    Ok(())
}

/// The pin stays until the snapshot is next to be forgotten, so it meets replacements and upkeep.
fn pin(worker: &Worker, place: usize) -> Outcome<()> {
    let (client, id) = (worker.client(), id_of(worker, place));
    worker.scene.item(place, |item| item.may_be_pinned = true);
    client.manage(Kind::SetPinned(v1::SetPinned { snapshots: vec![id.clone()], pinned: true }))?;
    match client.set_forgotten(&id, true) {
        Ok(()) => fail!("Snapshot {place} was forgotten in spite of its pin"),
        Err(Stop::Refused(ErrorCode::Pinned)) => Ok(()),
        Err(stop) => Err(stop),
    }
}

pub(super) fn unpin(worker: &Worker, place: usize) -> Outcome<()> {
    let snapshots = vec![id_of(worker, place)];
    worker.client().manage(Kind::SetPinned(v1::SetPinned { snapshots, pinned: false }))?;
    worker.scene.item(place, |item| item.may_be_pinned = false);
    Ok(())
}
