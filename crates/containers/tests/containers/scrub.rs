use std::{
    fs,
    path::Path,
    time::{Duration, SystemTime},
};

use sealstore_containers::{ObjectKind, ScrubStep, Store, StoreOptions};

use crate::support::{name, put, read_files};

fn at(hours: u64) -> SystemTime {
    SystemTime::UNIX_EPOCH + Duration::from_secs((1000 + hours) * 3600)
}

fn open(dir: &Path) -> Store {
    Store::open(dir, &StoreOptions::default()).unwrap()
}

/// Scrubs until the round ends, and gives the objects verified, mended and damaged.
fn finish(store: &Store, hours: u64) -> [u64; 3] {
    while let ScrubStep::Verified { .. } = store.scrub(at(hours)).unwrap() {}
    let counts = store.scrub_counts();
    [counts.objects, counts.mended, counts.damaged]
}

#[test]
fn a_round_goes_on_after_a_restart_mends_what_it_can_and_comes_once_a_day() {
    let dir = tempfile::tempdir().unwrap();
    let store = Store::create(dir.path(), &StoreOptions::default()).unwrap();
    for id in 1..=5 {
        put(store.objects(), name(ObjectKind::LogEntry, id), b"entry");
        put(store.objects(), name(ObjectKind::Container, id), b"container");
    }
    let container = |id: u8| dir.path().join(format!("containers/0/{id:032x}"));
    let sound = fs::read(container(1)).unwrap();
    fs::write(container(1), [&[0; 4096], &sound[4096..]].concat()).unwrap();
    fs::write(container(2), "ruined").unwrap();
    // As an interrupted removal leaves it, which is no damage.
    fs::remove_file(dir.path().join("spares/0/00000001")).unwrap();
    for _ in 0..6 {
        store.scrub(at(0)).unwrap();
    }
    store.objects().remove(name(ObjectKind::Container, 4)).unwrap();
    store.scrub(at(0)).unwrap();
    assert!(!container(4).exists());
    assert_eq!((store.scrub_counts().mended, store.scrub_counts().damaged), (0, 0));
    drop(store);

    assert_eq!(finish(&open(dir.path()), 1), [3, 1, 1]);
    assert_eq!(fs::read(container(1)).unwrap(), sound);
    assert_eq!(read_files(&dir.path().join("spares")).len(), 5);
    let rest = Duration::from_secs(3600);
    assert_eq!(open(dir.path()).scrub(at(23)).unwrap(), ScrubStep::Resting { rest });
    assert_eq!(finish(&open(dir.path()), 24), [9, 0, 1]);
    fs::write(dir.path().join("index/scrub"), [0; 13]).unwrap();
    assert_eq!(finish(&open(dir.path()), 25), [9, 0, 1]);
    let reader = Store::open_read_only(dir.path(), &StoreOptions::default()).unwrap();
    assert!(reader.scrub(at(99)).is_err());
}
