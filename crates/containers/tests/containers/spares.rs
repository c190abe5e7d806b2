use std::{fs, thread};

use sealstore_containers::{
    Error, Health, NewObject, ObjectId, ObjectKind, ObjectName, Objects, Span, Store, StoreOptions,
};

use crate::{
    memory::Memory,
    support::{name, put, read_files},
};

const KINDS: [ObjectKind; 3] =
    [ObjectKind::KeyHeader, ObjectKind::SealedKeys, ObjectKind::LogEntry];

fn spare(name: ObjectName) -> ObjectName {
    ObjectName { kind: name.kind.spare().unwrap(), ..name }
}

fn create(objects: &Objects, name: ObjectName, payload: &[u8]) -> Result<(), Error> {
    objects.create(&NewObject {
        name,
        key_generation: 1,
        salt: [2; 32],
        payload: &[payload],
        tail: 0,
    })
}

#[test]
fn the_newest_object_survives_the_loss_of_either_file() {
    for kind in KINDS {
        let (memory, newest) = (Memory::default(), name(kind, 3));
        let objects = memory.objects();
        (1..=3).for_each(|id| put(&objects, name(kind, id), b"kept"));
        let sound = memory.state().files.clone();
        assert_eq!(sound[&newest].len(), 84 + 4 + 8, "a small one has no parity");
        for lost in [newest, spare(newest)] {
            memory.state().files.remove(&lost);
            assert_eq!(objects.list(kind, None, 2).unwrap(), [3, 2].map(ObjectId));
            assert_eq!(objects.read(newest, Span::Whole).unwrap().payload, "kept");
            assert_eq!(objects.inspect(newest, false).unwrap().health, Health::Mendable);
            assert!(matches!(create(&objects, newest, b"other"), Err(Error::AlreadyExists)));
            objects.inspect(newest, true).unwrap();
            assert_eq!(memory.state().files, sound);
        }
        objects.remove(newest).unwrap();
        assert_eq!(objects.inspect(newest, true).unwrap().health, Health::Missing);
        assert_eq!(memory.state().files.len(), 4);
    }
}

#[test]
fn an_entry_whose_spare_failed_is_not_acknowledged_and_gets_it_before_anything_builds_on_it() {
    let [first, second] = [1, 2].map(|id| name(ObjectKind::LogEntry, id));
    for next in [first, second] {
        let memory = Memory::default();
        let objects = memory.objects();
        memory.state().full_for = Some(ObjectKind::SpareLogEntry);
        for name in [first, next] {
            assert!(matches!(create(&objects, name, b"first"), Err(Error::DiskFull(_))));
        }
        assert_eq!(memory.state().files.len(), 1);
        memory.state().full_for = None;
        assert_eq!(create(&objects, next, b"next").is_ok(), next == second);
        assert_eq!(memory.file(spare(first)), memory.file(first));
        assert_eq!(objects.read(first, Span::Whole).unwrap().payload, "first");
    }
}

#[test]
fn of_racing_writers_one_wins_and_both_files_are_its() {
    let memory = Memory::default();
    let race = |racer: u8| {
        let objects = memory.objects();
        let wins = |id: &u128| create(&objects, name(ObjectKind::LogEntry, *id), &[racer]).is_ok();
        (1..=300).filter(wins).map(|id| (id, racer)).collect::<Vec<_>>()
    };
    let wins: Vec<_> = thread::scope(|scope| {
        let racers: Vec<_> = (0..4).map(|racer| scope.spawn(move || race(racer))).collect();
        racers.into_iter().flat_map(|racer| racer.join().unwrap()).collect()
    });
    assert_eq!(wins.len(), 300);
    for (id, racer) in wins {
        let found = memory.objects().inspect(name(ObjectKind::LogEntry, id), false).unwrap();
        assert_eq!(
            (found.health, found.part.unwrap().payload),
            (Health::Sound, vec![racer].into())
        );
    }
}

#[test]
fn mending_never_brings_back_what_is_removed_meanwhile() {
    let memory = Memory::default();
    let objects = memory.objects();
    for id in 1..=300 {
        let keys = name(ObjectKind::SealedKeys, id);
        put(&objects, keys, &[1; 30_000]);
        memory.edit(keys, |bytes| bytes[99] ^= 1);
        thread::scope(|scope| {
            scope.spawn(|| objects.inspect(keys, true).unwrap());
            while memory.take_reads().is_empty() {
                thread::yield_now();
            }
            objects.remove(keys).unwrap();
        });
        assert!(memory.state().files.is_empty());
        memory.take_reads();
    }
}

#[test]
fn opening_writes_the_spares_that_a_crash_left_out_unless_it_is_read_only() {
    let (dir, options) = (tempfile::tempdir().unwrap(), StoreOptions::default());
    let store = Store::create(dir.path(), &options).unwrap();
    KINDS.iter().for_each(|&kind| put(store.objects(), name(kind, 1), b"first"));
    drop(store);
    let spares = dir.path().join("spares");
    let sound = read_files(&spares);
    assert_eq!(sound.len(), 3);
    fs::remove_dir_all(&spares).unwrap();
    drop(Store::open_read_only(dir.path(), &options).unwrap());
    assert!(!spares.exists());
    drop(Store::open(dir.path(), &options).unwrap());
    assert_eq!(read_files(&spares), sound);

    for folder in ["log", "keys"] {
        fs::remove_dir_all(dir.path().join(folder)).unwrap();
    }
    fs::remove_file(dir.path().join("sealstore.format")).unwrap();
    assert!(Store::exists(dir.path()), "the spares alone tell that it is a store");
}
