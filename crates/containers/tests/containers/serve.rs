use std::{fs, io};

use bytes::Bytes;
use fastrand::Rng;
use prost::Message;
use sealstore_containers::{Error, Store, StoreOptions};
use sealstore_proto::internal::{host_reply::Reply, host_request::Call, *};

use crate::support::{damage, noise};

const DONE: Reply = Reply::Done(Done {});

fn id(byte: u8) -> Bytes {
    vec![byte; 16].into()
}

fn container(byte: u8) -> ObjectName {
    ObjectName { kind: ObjectKind::Container.into(), id: id(byte) }
}

fn new_object(byte: u8) -> NewObject {
    let (name, payload) = (Some(container(byte)), vec!["frames ".into(), "table".into()]);
    NewObject {
        name,
        key_generation: 3,
        salt: vec![4; 32].into(),
        payload,
        tail_length: 5,
        leaves_reserve: true,
    }
}

fn create(objects: Vec<NewObject>) -> Call {
    Call::Create(CreateObjects { objects })
}

fn read(byte: u8, range: Option<(u64, u64)>) -> Call {
    let range = range.map(|(offset, length)| PayloadRange { offset, length });
    Call::Read(ReadObjects { reads: vec![ObjectRead { name: Some(container(byte)), range }] })
}

fn parts(byte: u8, payload: &'static str) -> Parts {
    let salt = vec![4; 32].into();
    Parts { parts: vec![Part { id: id(byte), key_generation: 3, salt, payload: payload.into() }] }
}

fn failure(failure: HostFailure) -> Reply {
    Reply::Failure(failure.into())
}

fn ask(store: &Store, call: Call) -> Reply {
    let reply = store.serve(HostRequest { call: Some(call) }.encode_to_vec());
    HostReply::decode(&reply[..]).unwrap().reply.unwrap()
}

/// Every call, with the reply that it gets in this order.
fn conversation() -> Vec<(Call, Reply)> {
    let cursors = |catalog: &'static str, index: &'static str| {
        let cursors = Cursors { catalog: catalog.into(), index: index.into() };
        (Call::GetCursors(GetCursors {}), Reply::Cursors(cursors))
    };
    let catalog = UpdateCatalog {
        clear: true,
        cursor: "c".into(),
        records: vec![CatalogRecord {
            list: id(7),
            place: 1,
            record: "record".into(),
            is_first: true,
        }],
        segments: vec![SegmentRecord { segment: id(8), record: "places".into() }],
    };
    let containers = vec![
        ContainerTags { container: id(2), tags: vec![10, 11, 12] },
        ContainerTags { container: id(9), tags: vec![11] },
    ];
    let list = |kind, below| Call::List(ListObjects { kind, limit: 9, below });
    let write =
        |page: &'static str| Call::WriteScratch(WriteScratch { slot: 5, page: page.into() });
    let read_scratch = Call::ReadScratch(ReadScratch { slot: 5 });
    let bad = failure(HostFailure::BadRequest);
    vec![
        cursors("", ""),
        (create(vec![new_object(1), new_object(2), new_object(3)]), DONE),
        (create(vec![new_object(1)]), failure(HostFailure::AlreadyExists)),
        (create(vec![NewObject { tail_length: 13, ..new_object(4) }]), bad.clone()),
        (create(vec![NewObject { salt: id(0), ..new_object(4) }]), bad.clone()),
        (read(1, None), Reply::Parts(parts(1, "frames table"))),
        (read(3, Some((5, 4))), Reply::Parts(parts(3, "s ta"))),
        (read(1, Some((5, 8))), bad.clone()),
        (read(1, Some((u64::MAX, 2))), bad.clone()),
        (Call::Remove(RemoveObjects { names: vec![container(3), container(4)] }), DONE),
        (read(3, Some((5, 4))), failure(HostFailure::NotFound)),
        (
            list(ObjectKind::Container.into(), Bytes::new()),
            Reply::Ids(ObjectIds { ids: vec![id(2), id(1)] }),
        ),
        (list(ObjectKind::Container.into(), id(2)), Reply::Ids(ObjectIds { ids: vec![id(1)] })),
        (list(0, Bytes::new()), bad),
        (Call::UpdateCatalog(catalog), DONE),
        (Call::UpdateIndex(UpdateIndex { clear: true, cursor: "i".into(), containers }), DONE),
        cursors("c", "i"),
        (
            Call::ReadCatalog(ReadCatalog { list: id(7), first: 0, limit: 9 }),
            Reply::Records(CatalogRecords { records: vec!["record".into()] }),
        ),
        (
            Call::ReadDirectory(ReadDirectory { segments: vec![id(9), id(8)] }),
            Reply::Directory(Directory {
                cursor: "c".into(),
                records: vec!["".into(), "places".into()],
            }),
        ),
        (
            Call::ReadTables(ReadTables { containers: vec![id(3), id(1)] }),
            Reply::Parts(Parts {
                parts: [vec![Part::default()], parts(1, "table").parts].concat(),
            }),
        ),
        (
            Call::FindTags(FindTags { tags: vec![11, 13, 10, 12 | 1 << 48] }),
            Reply::Hits(TagHits { containers: vec![id(9), id(2)], hits: vec![1, 0, 2, 2] }),
        ),
        (write("page"), DONE),
        (write("a longer page"), DONE),
        (
            read_scratch.clone(),
            Reply::Records(CatalogRecords { records: vec!["a longer page".into()] }),
        ),
        (Call::Tidy(Tidy::default()), DONE),
        (read_scratch, failure(HostFailure::NotFound)),
        (
            Call::FindTags(FindTags { tags: vec![11, 10] }),
            Reply::Hits(TagHits { containers: vec![id(2)], hits: vec![0, 1] }),
        ),
        (Call::Pause(Pause {}), DONE),
    ]
}

#[test]
fn every_call_gets_its_reply() {
    let dir = tempfile::tempdir().unwrap();
    let store = Store::create(dir.path(), &StoreOptions::default()).unwrap();
    for (call, reply) in conversation() {
        assert_eq!(ask(&store, call.clone()), reply, "{call:?}");
    }

    fs::write(dir.path().join("containers/0").join("01".repeat(16)), "rot").unwrap();
    assert_eq!(ask(&store, read(1, Some((0, 1)))), failure(HostFailure::Damaged));
    let reply = ask(&store, Call::ReadTables(ReadTables { containers: vec![id(1)] }));
    assert_eq!(reply, Reply::Parts(Parts { parts: vec![Part::default()] }));

    store.close().unwrap();
    assert_eq!(ask(&store, read(2, None)), failure(HostFailure::Io));
}

#[test]
fn malformed_requests_are_answered() {
    let dir = tempfile::tempdir().unwrap();
    let store = Store::create(dir.path(), &StoreOptions::default()).unwrap();
    let mut rng = Rng::with_seed(7);
    for (call, _) in conversation().into_iter().cycle().take(600) {
        let mut request = HostRequest { call: Some(call) }.encode_to_vec();
        damage(&mut rng, &mut request);
        for request in [request, noise(&mut rng, 20)] {
            let reply = HostReply::decode(&store.serve(request)[..]).unwrap().reply.unwrap();
            // That is how a caught panic would show.
            assert_ne!(reply, failure(HostFailure::Io));
        }
    }
}

#[test]
fn a_full_disk_and_a_spent_quota_are_told_from_other_errors() {
    for kind in [io::ErrorKind::StorageFull, io::ErrorKind::QuotaExceeded] {
        assert!(matches!(Error::from(io::Error::from(kind)), Error::DiskFull(_)));
    }
    assert!(matches!(Error::from(io::Error::from(io::ErrorKind::NotFound)), Error::Io(_)));
}
