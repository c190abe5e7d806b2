//! What a machine reads of a bucket, and what it keeps.

use std::{
    fs,
    os::unix::fs::MetadataExt,
    sync::{Arc, Mutex},
};

use sealstore_client::Error;
use sealstore_containers::{ObjectKind, ObjectName, Storage};
use sealstore_server::{ByteSize, Mode};
use sealstore_tests::{
    Site,
    data::{MIB, random},
    disk::Image,
};

use super::{Request, World};

#[derive(Clone, Default)]
struct Reads(Arc<Mutex<Vec<ObjectKind>>>);

impl Reads {
    fn hook(&self) -> impl Fn(Request, ObjectKind) + use<> {
        let reads = self.0.clone();
        move |request, kind| {
            reads.lock().unwrap().extend((request == Request::Read).then_some(kind))
        }
    }

    /// Since it was last asked of this kind.
    fn take(&self, kind: ObjectKind) -> usize {
        self.0.lock().unwrap().extract_if(.., |read| *read == kind).count()
    }
}

#[tokio::test]
async fn a_new_machine_restores_before_it_has_read_the_log_or_the_tables() {
    let site = Site::in_memory();
    let world = World::new(&site, Image::default());
    let first = world.writer("first").await;
    for seed in 0..260 {
        first.client.backup(seed.to_string(), &random(seed, 2000)[..]).await.unwrap();
    }
    first.close().await;

    let reads = Reads::default();
    let new = world.start(world.options("new", reads.hook()).index_later(true)).await;
    new.assert_restores("3", &random(3, 2000)).await;
    assert!(reads.take(ObjectKind::LogEntry) < 50 && reads.take(ObjectKind::Container) < 3);

    let running = site.serve(new.daemon.clone()).await;
    let mut tables = 0;
    while tables < 250 {
        tables += reads.take(ObjectKind::Container);
        tokio::time::sleep(std::time::Duration::from_millis(10)).await;
    }
    new.client.backup("again", &random(100, 2000)[..]).await.unwrap();
    assert_eq!(new.daemon.counters().await.unwrap().second_phase_duplicates, 1);
    running.stop().await;

    // The copy is only a cache.
    let kind = ObjectKind::CatalogCopy;
    assert_eq!(world.count(kind), 2);
    let id = world.storage.list(kind, None, 2).unwrap()[1];
    world.storage.replace(ObjectName { kind, id }, &[b"rot"]).unwrap();
    let reader = world.reader("reader").await;
    reader.assert_restores("4", &random(4, 2000)).await;
    reader.close().await;
}

#[tokio::test]
async fn frames_are_kept_within_bounds_and_never_hide_a_loss() {
    let mut site = Site::in_memory();
    site.settings.bucket_cache = ByteSize::mib(1);
    let world = World::new(&site, Image::default());
    let writer = world.writer("writer").await;
    for seed in 0..5 {
        writer.client.backup(seed.to_string(), &random(seed, 300_000)[..]).await.unwrap();
    }
    writer.close().await;
    let reads = Reads::default();
    let start = || world.start(world.options("reader", reads.hook()).mode(Mode::ReadOnly));
    let restore = async |seed: u64| {
        let reader = start().await;
        reader.assert_restores(&seed.to_string(), &random(seed, 300_000)).await;
        reader.close().await;
        reads.take(ObjectKind::Container)
    };
    let kept = || {
        let mut files = site.files("");
        files.retain(|file| file.parent().unwrap().ends_with("reader-0/frames"));
        files
    };
    for seed in 0..5 {
        assert!(restore(seed).await > 0);
    }
    let bytes: u64 = kept().iter().map(|file| file.metadata().unwrap().blocks() * 512).sum();
    assert!((MIB / 2..=MIB).contains(&(bytes as usize)), "{bytes}");
    assert_eq!(restore(4).await, 0);
    kept().into_iter().for_each(|file| fs::write(file, vec![7; 400_000]).unwrap());
    assert!(restore(4).await > 0);

    let kind = ObjectKind::Container;
    for id in world.storage.list(kind, None, 9).unwrap() {
        world.storage.remove(ObjectName { kind, id }).unwrap();
    }
    let reader = start().await;
    assert_eq!(reader.client.check().await.unwrap().damaged_snapshots, 5);
    reader.close().await;
}

#[tokio::test]
async fn a_census_reads_no_container_and_no_old_entry_and_misses_a_deleted_object() {
    let site = Site::in_memory();
    let world = World::new(&site, Image::default());
    let first = world.writer("only").await;
    for seed in 0..20 {
        first.client.backup("data", &random(seed, 2000)[..]).await.unwrap();
    }
    first.close().await;
    let again = world.writer("only").await;
    again.client.status().await.unwrap();
    again.close().await;

    let reads = Reads::default();
    let unchanged = world.start(world.options("only", reads.hook())).await;
    reads.take(ObjectKind::LogEntry);
    assert!(!unchanged.client.status().await.unwrap().has_unrepaired_damage);
    assert_eq!(reads.take(ObjectKind::Container), 0);
    assert!(reads.take(ObjectKind::LogEntry) < 10);
    unchanged.close().await;

    let id = world.storage.list(ObjectKind::Container, None, 1).unwrap()[0];
    world.storage.remove(ObjectName { kind: ObjectKind::Container, id }).unwrap();
    let last = world.writer("only").await;
    let listed = last.client.snapshots().await.unwrap();
    assert_eq!(listed.iter().filter(|snapshot| snapshot.damaged).count(), 1);
    for seed in 0..20 {
        last.client.backup("data", &random(seed, 2000)[..]).await.unwrap();
    }
    last.close().await;
    let elsewhere = world.writer("elsewhere").await;
    assert!(elsewhere.client.check().await.unwrap().is_clean());
    elsewhere.close().await;
}

#[tokio::test]
async fn a_daemon_takes_a_census_of_its_bucket_before_a_rule_forgets() {
    let site = Site::in_memory();
    let world = World::new(&site, Image::default());
    let machine = world.writer("only").await;
    let old = machine.client.backup("db", &b"old"[..]).await.unwrap();
    let containers = || world.storage.list(ObjectKind::Container, None, usize::MAX).unwrap();
    let before = containers();
    machine.client.backup("db", &b"new"[..]).await.unwrap();
    let running = site.serve(machine.daemon.clone()).await;
    let client = running.owner().await.client().await.unwrap();
    let id = containers().into_iter().find(|id| !before.contains(id)).unwrap();
    world.storage.remove(ObjectName { kind: ObjectKind::Container, id }).unwrap();
    assert!(matches!(client.expire(&[old.id]).await, Err(Error::Conflict)));
    running.stop().await;
}
