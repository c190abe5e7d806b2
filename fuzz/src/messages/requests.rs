//! Valid sessions.

use prost::{Message, bytes::Bytes};
use sealstore_proto::{
    framing,
    internal::Rpc,
    v1::{self, request::Kind, upkeep::Task},
};

use super::session::{AS_TENANT, HURRIES, PARKS, UNFRAMED};
use crate::{
    input::{Seed, text},
    site::{VOLUME_BYTES, VOLUME_VERSION, is_client_encrypted, sample_policy},
};

/// The host's clock, in 2100, when what the template has forgotten can be purged.
pub(super) const NOW: i64 = 4_102_444_800;

/// Stands for the id of one of the template's snapshots.
pub(super) fn snapshot(number: u8) -> Vec<u8> {
    [&b"snapshot number"[..], &[number]].concat()
}

/// Likewise for its id in hex.
pub(super) fn snapshot_in_hex(number: u8) -> Vec<u8> {
    format!("the hex id of snapshot number {number:02}").into()
}

pub(super) fn upkeep() -> Vec<v1::Upkeep> {
    let tasks = [
        Task::Collect(v1::Collect { now: false, max_waste_percent: Some(0), gives_up_lost: false }),
        Task::Optimize(v1::Optimize::default()),
        Task::Check(v1::Check::default()),
        Task::Repair(v1::Repair::default()),
    ];
    tasks.map(|task| v1::Upkeep { task: Some(task), ..Default::default() }).into()
}

pub(super) fn sessions() -> Vec<Seed> {
    let ranges =
        vec![v1::Range { offset: 5, length: 100 }, v1::Range { offset: 900, length: 4000 }];
    let select = Kind::Select(v1::Select { snapshot: "s".into(), ..Default::default() });
    let read = Kind::Read(v1::Read { ranges: ranges.clone(), min_version: 0 });
    let content = text(40, 7);
    let chunks = chunks(&content, &[100, content.len() as u32 - 100]);
    // One literal, a match of 19 bytes, and five more literals.
    let content = b"\x1fa\x01\x00\x00\x50bcdef"[..].into();
    let packed =
        Kind::Chunks(v1::Chunks { content, lengths: vec![25], lz4: true, locks: locks(&[25]) });
    let copy = Kind::Copy(v1::Copy { snapshot: snapshot(1).into(), ranges, ..Default::default() });
    let commit = |partial| {
        let (name, tags) = ("new".into(), vec!["tag".into()]);
        Kind::Commit(v1::Commit { name, tags, partial, ..Default::default() })
    };
    let list =
        |forgotten| Kind::ListSnapshots(v1::ListSnapshots { forgotten, ..Default::default() });
    let forget =
        |number| v1::Forget { snapshots: vec![snapshot(number).into()], ..Default::default() };
    let policy = v1::Signed { body: sample_policy().encode_to_vec().into(), signatures: vec![] };
    let hosts = vec!["backup.example".into()];
    let propose = v1::ProposeHeader { hosts, rotate: true, replaces: 1, ..Default::default() };
    let replace = Kind::Replace(v1::Replace { snapshot: snapshot(1).into(), client_time: None });
    let snapshots = forget(1).snapshots;
    let pin = Kind::SetPinned(v1::SetPinned { snapshots: snapshots.clone(), pinned: true });
    let edit = v1::EditTags { snapshots, add: vec!["tag".into()], ..Default::default() };
    let mut all = vec![
        session(Rpc::Upload, 0, [replace, copy.clone(), commit(false)]),
        session(Rpc::Manage, 0, [Kind::EditTags(edit), pin]),
        session(Rpc::Download, HURRIES, [select, read.clone(), read]),
        session(Rpc::Upload, 0, [Kind::Probe(snapshot(2).into()), chunks, copy, commit(false)]),
        session(Rpc::Upload, AS_TENANT | PARKS, [packed, commit(true), commit(false)]),
        session(Rpc::List, 0, [list(false)]),
        session(Rpc::List, UNFRAMED, [list(true)]),
        session(Rpc::Manage, 0, [Kind::Forget(forget(1)), Kind::Unforget(forget(0))]),
        session(Rpc::Manage, 0, [Kind::RetireJob(v1::RetireJob { name: "s".into() })]),
        session(Rpc::Manage, 0, [Kind::GetPolicy(v1::GetPolicy {}), Kind::SetPolicy(policy)]),
        session(
            Rpc::Manage,
            0,
            [Kind::GetStats(v1::GetStats {}), Kind::GetStatus(v1::GetStatus::default())],
        ),
        session(
            Rpc::Manage,
            0,
            [Kind::ProposeHeader(propose), Kind::AdoptHeader(Default::default())],
        ),
    ];
    all.extend(upkeep().into_iter().map(|task| session(Rpc::Maintain, 0, [Kind::Upkeep(task)])));
    all.extend(volume_sessions());
    all
}

fn volume_sessions() -> [Seed; 4] {
    let (id, version) = (Bytes::from(snapshot(3)), VOLUME_VERSION);
    let range = |offset, end: u64| v1::Range { offset, length: end - offset };
    let copy = |range| {
        Kind::Copy(v1::Copy { snapshot: id.clone(), ranges: vec![range], ..Default::default() })
    };
    let content = text(20, 3);
    let commits = [
        Kind::BeginVolume(v1::BeginVolume {}),
        copy(range(0, 4096)),
        chunks(&content, &[content.len() as u32]),
        Kind::Zeros(4096),
        copy(range(12_288, VOLUME_BYTES)),
        Kind::CommitVolume(v1::CommitVolume { id: id.clone(), version, ..Default::default() }),
        Kind::Zeros(1 << 40),
        Kind::CommitVolume(v1::CommitVolume { name: "new".into(), ..Default::default() }),
    ];
    let snapshot = String::from_utf8(snapshot_in_hex(3)).unwrap();
    let select = Kind::Select(v1::Select { snapshot, by_id: true, ..Default::default() });
    let ranges = vec![range(8000, 9000), range(0, VOLUME_BYTES)];
    let read = Kind::Read(v1::Read { ranges, min_version: version });
    let (writer, range) = (Bytes::from(vec![7; 16]), Some(range(100, VOLUME_BYTES)));
    let claim = v1::ClaimVolume { id: id.clone(), writer: writer.clone(), ..Default::default() };
    let map = v1::MapVolume { id: id.clone(), range, writer, min_version: version + 1 };
    let delete = Kind::DeleteVolume(v1::DeleteVolume { id: id.clone(), version });
    [
        session(Rpc::Upload, 0, commits),
        session(Rpc::Download, 0, [select, read]),
        session(Rpc::Manage, 0, [Kind::ClaimVolume(claim), Kind::MapVolume(map)]),
        session(Rpc::Manage, 0, [Kind::ListVolumes(v1::ListVolumes {}), delete]),
    ]
}

pub(super) fn chunks(content: &[u8], lengths: &[u32]) -> Kind {
    let (content, locks) = (content.to_vec().into(), locks(lengths));
    Kind::Chunks(v1::Chunks { content, lengths: lengths.into(), lz4: false, locks })
}

/// The core cannot tell whether they open anything.
fn locks(lengths: &[u32]) -> Option<v1::Locks> {
    is_client_encrypted().then(|| v1::Locks {
        envelope: vec![1; 80].into(),
        lengths: lengths.iter().map(|&length| length.max(1)).collect(),
        keys: vec![2; 50 * lengths.len()].into(),
    })
}

pub(super) fn session(rpc: Rpc, flags: u8, requests: impl IntoIterator<Item = Kind>) -> Seed {
    let encode = |kind| match (v1::Request { kind: Some(kind) }, flags & UNFRAMED) {
        (request, 0) => request.encode_to_vec(),
        (request, _) => framing::frame(&request),
    };
    // The core does not look into a statement, but copies a signed snapshot only for one who signs.
    let signed = |mut kind| {
        if let Kind::Commit(v1::Commit { tree_end, .. })
        | Kind::CommitVolume(v1::CommitVolume { tree_end, .. }) = &mut kind
        {
            let end = v1::TreeEnd { pages: vec!["page".into()], statement: "statement".into() };
            *tree_end = crate::site::is_client_encrypted().then_some(end);
        }
        kind
    };
    let hello = Kind::Hello(v1::Hello { nonce: vec![1; 32].into(), ..Default::default() });
    let requests = [hello].into_iter().chain(requests).map(signed).map(encode);
    [vec![rpc as u8, flags]].into_iter().chain(requests).collect()
}
