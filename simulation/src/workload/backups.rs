//! Backs up, forgets and brings back.

use sealstore_proto::{
    internal::Rpc,
    v1::{self, ErrorCode, reply, request},
};

use super::{
    data::{Base, Upload},
    edits,
    model::Kind,
    worker::Worker,
};
use crate::{
    client::requests::snapshot_in,
    site::outcome::{Outcome, Stop},
    world::{clock, dice, tasks::ensure},
};

/// Makes the next snapshot of the worker's name, and returns its place.
pub(crate) fn back_up(worker: &Worker) -> Outcome<usize> {
    let scene = &worker.scene;
    let mut session = worker.client().open(Rpc::Upload)?;
    let last = worker.promised(Kind::Snapshot).pop().filter(|_| dice::chance(0.8));
    let mut base = last.map(|place| {
        scene.item(place, |item| Base { content: item.content(), source: item.id.clone() })
    });
    if let Some(Base { source, .. }) = &mut base
        && let Some(id) = source.take().filter(|_| dice::chance(0.6))
    {
        let ask = dice::one_of([request::Kind::Probe, request::Kind::Verify]);
        let may_copy = session.call(ask(id.clone()))? == reply::Kind::Exists(true);
        *source = may_copy.then_some(id);
    }
    let Upload { chunks, requests } = scene.generator.borrow_mut().next(base);
    for request in requests {
        session.send(request);
        // A long backup saves its progress like this, which publishes its segments early.
        if dice::chance(0.05) {
            session
                .call(request::Kind::Commit(v1::Commit { partial: true, ..Default::default() }))?;
        }
    }
    let (kind, content) = (Kind::Snapshot, chunks.into());
    let place = scene.model.borrow_mut().propose(kind, worker.number, worker.tenant, content);
    let (name, tags) = (format!("worker{}", worker.number), vec![place.to_string()]);
    let commit = request::Kind::Commit(v1::Commit { name, tags, ..Default::default() });
    let snapshot = snapshot_in(session.call(commit)?);
    scene.item(place, |item| {
        item.id = Some(snapshot.id);
        item.settle(true);
    });
    Ok(place)
}

pub(crate) fn forget(worker: &Worker, place: usize) -> Outcome<()> {
    let (scene, client) = (&worker.scene, worker.client());
    if scene.item(place, |item| item.may_be_pinned) {
        edits::unpin(worker, place)?;
    }
    let purges = scene.model.borrow().purges_ended;
    let id = scene.item(place, |item| {
        item.begin_removal();
        item.undo = Some((clock::earliest() + scene.site.plan.terms.undo_seconds as i64, purges));
        item.id.clone()
    });
    client.set_forgotten(&id.unwrap_or_default(), true)?;
    scene.item(place, |item| item.settle(false));
    Ok(())
}

/// The snapshots that the worker has forgotten, and does not know to be purged.
pub(crate) fn forgotten(worker: &Worker) -> Vec<usize> {
    worker.scene.model.borrow().places(|item| {
        item.worker == worker.number && item.undo.is_some() && !item.is_listed && !item.is_in_doubt
    })
}

/// The snapshot must come back, unless `gc` may have purged it.
pub(crate) fn unforget(worker: &Worker, place: usize) -> Outcome<()> {
    let (scene, client) = (&worker.scene, worker.client());
    let id = scene.item(place, |item| {
        item.is_in_doubt = true;
        item.id.clone()
    });
    match client.set_forgotten(&id.unwrap_or_default(), false) {
        Ok(()) => scene.item(place, |item| item.settle(true)),
        Err(Stop::Refused(ErrorCode::SnapshotNotFound)) => {
            let (until, purges) = scene.item(place, |item| item.undo.take()).unwrap_or_default();
            let may_be_purged =
                clock::latest() >= until || scene.model.borrow().purges_begun > purges;
            ensure!(may_be_purged, "Snapshot {place} was purged within its undo period");
            scene.item(place, |item| item.settle(false));
        }
        Err(stop) => return Err(stop),
    }
    Ok(())
}
