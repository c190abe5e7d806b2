//! Creates, claims, writes and deletes a worker's volume.

use bytes::Bytes;
use sealstore_proto::{
    internal::Rpc,
    v1::{self, reply, request},
};

use super::{
    data::{Base, Content, Upload},
    model::Kind,
    reading,
    worker::Worker,
};
use crate::{
    client::{
        requests::{Client, snapshot_in},
        session::Session,
    },
    site::outcome::{Outcome, judge},
    world::{dice, tally::Work},
};

/// Each volume has one worker, so all can go by the same name as its writer.
const WRITER: Bytes = Bytes::from_static(&[1; 16]);

pub(crate) fn create(worker: &Worker) -> Outcome<()> {
    let scene = &worker.scene;
    let mut session = begin(&worker.client())?;
    let content = send_content(worker, &mut session, None);
    let place =
        scene.model.borrow_mut().propose(Kind::Volume, worker.number, worker.tenant, content);
    let commit = v1::CommitVolume { name: place.to_string(), ..Default::default() };
    let volume = snapshot_in(session.call(request::Kind::CommitVolume(commit))?);
    scene.item(place, |item| {
        item.id = Some(volume.id);
        item.settle(true);
    });
    Ok(())
}

/// Does as the real client: claims the volume, learns its content, and commits a few times.
pub(crate) fn write(worker: &Worker, place: usize) -> Option<()> {
    let (scene, client) = (&worker.scene, worker.client());
    let (id, mut version) = judge(Work::VolumeClaim, claim(worker, &client, place))?;
    let mut is_known =
        judge(Work::VolumeRead, reading::read(scene, &client, place, true)).is_some();
    let opened = begin(&client);
    let Ok(mut session) = opened else { return judge(Work::VolumeCommit, opened.map(drop)) };
    for _ in 0..dice::range(1..=3) {
        let committed = (|| {
            let may_copy = is_known
                && session.call(request::Kind::Probe(id.clone()))? == reply::Kind::Exists(true);
            let source = may_copy.then(|| id.clone());
            let base = Base { content: scene.item(place, |item| item.content()), source };
            let content = send_content(worker, &mut session, Some(base));
            scene.item(place, |item| item.unanswered.push(content));
            let commit =
                v1::CommitVolume { id: id.clone(), version, writer: WRITER, ..Default::default() };
            session.call(request::Kind::CommitVolume(commit))
        })();
        version = snapshot_in(judge(Work::VolumeCommit, committed)?).volume?.version;
        scene.item(place, |item| item.history.append(&mut item.unanswered));
        is_known = true;
    }
    Some(())
}

pub(crate) fn delete(worker: &Worker, place: usize) -> Option<()> {
    let (scene, client) = (&worker.scene, worker.client());
    let (id, version) = judge(Work::VolumeClaim, claim(worker, &client, place))?;
    scene.item(place, |item| item.begin_removal());
    let delete = request::Kind::DeleteVolume(v1::DeleteVolume { id, version });
    judge(Work::VolumeDelete, client.manage(delete))?;
    scene.item(place, |item| item.settle(false));
    Some(())
}

/// Returns the volume's id and version. No earlier commit can land after it.
fn claim(worker: &Worker, client: &Client<'_>, place: usize) -> Outcome<(Bytes, u64)> {
    let id = worker.scene.item(place, |item| item.id.clone()).unwrap_or_default();
    let claim = v1::ClaimVolume { id, writer: WRITER, ..Default::default() };
    let claimed = snapshot_in(client.manage(request::Kind::ClaimVolume(claim))?);
    Ok((claimed.id, claimed.volume.unwrap_or_default().version))
}

fn begin<'a>(client: &Client<'a>) -> Outcome<Session<'a>> {
    let mut session = client.open(Rpc::Upload)?;
    session.send(request::Kind::BeginVolume(v1::BeginVolume {}));
    Ok(session)
}

fn send_content(worker: &Worker, session: &mut Session<'_>, base: Option<Base>) -> Content {
    let Upload { chunks, requests } = worker.scene.generator.borrow_mut().next(base);
    requests.into_iter().for_each(|request| session.send(request));
    chunks.into()
}
