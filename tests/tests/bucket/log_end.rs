//! How a reader finds the end of the log, with entries that no core has to understand.

use std::{ops::RangeInclusive, sync::Arc, time::Duration};

use sealstore_containers::{
    BucketAccess, Location, NewObject, ObjectKind, ObjectName, Objects, Storage, Store,
    StoreOptions, environment::Environment,
};
use sealstore_tests::{Site, disk::Image};

use super::{Request, Requests, World, clock::Clock};

fn signpost() -> ObjectName {
    ObjectName::numbered(ObjectKind::Lease, 0)
}

fn entry(number: u64) -> ObjectName {
    ObjectName::numbered(ObjectKind::LogEntry, number)
}

fn append(objects: &Objects, numbers: RangeInclusive<u64>) {
    for name in numbers.map(entry) {
        let object =
            NewObject { name, key_generation: 1, salt: [0; 32], payload: &[b"x"], tail: 0 };
        objects.create(&object).unwrap();
    }
}

fn shorten(objects: &Objects, numbers: RangeInclusive<u64>) {
    objects.remove_all(&Vec::from_iter(numbers.map(entry))).unwrap();
}

fn open(world: &World, access: BucketAccess, clock: &Arc<Clock>, requests: &Requests) -> Store {
    let Ok(Location::Bucket(bucket)) = "s3://simulated".parse() else { unreachable!() };
    let (bucket, mut options) =
        (bucket.on(world.line(requests.hook(), None)), StoreOptions::default());
    options.environment = clock.clone();
    Store::open_bucket(&bucket, access, world.caches.path(), &options).unwrap()
}

fn open_writer(world: &World) -> Store {
    open(world, BucketAccess::WriteOrCreate, &Clock::new(), &Requests::default())
}

fn newest(reader: &Store) -> u128 {
    reader.objects().list(ObjectKind::LogEntry, None, 1).unwrap()[0].0
}

#[test]
fn a_reader_finds_the_end_of_a_log_whose_shortening_was_cut_short() {
    let site = Site::in_memory();
    let world = World::new(&site, Image::default());
    let writer = open_writer(&world);
    append(writer.objects(), 1..=1);
    let reader = open(&world, BucketAccess::Read, &Clock::new(), &Requests::default());
    assert_eq!(newest(&reader), 1);
    append(writer.objects(), 2..=20);
    // The core deletes from the base downwards.
    shorten(writer.objects(), 4..=17);
    assert_eq!(newest(&reader), 20);
    // Without the signpost it lists.
    append(writer.objects(), 21..=30);
    shorten(writer.objects(), 24..=27);
    world.storage.replace(signpost(), &[b"rot"]).unwrap();
    assert_eq!(newest(&reader), 30);
}

#[test]
fn a_reader_gets_past_an_entry_that_a_replaced_writer_has_put_back() {
    let site = Site::in_memory();
    for has_signpost in [true, false] {
        let (world, clock) = (World::new(&site, Image::default()), Clock::new());
        let (writer, requests) = (open_writer(&world), Requests::default());
        append(writer.objects(), 1..=3);
        let reader = open(&world, BucketAccess::Read, &clock, &requests);
        assert_eq!(newest(&reader), 3);
        append(writer.objects(), 4..=20);
        shorten(writer.objects(), 1..=17);
        append(&Objects::new(world.storage.clone(), &Default::default()), 3..=3);
        if !has_signpost {
            world.storage.remove(signpost()).unwrap();
            clock.sleep(Duration::from_secs(3600));
        }
        assert_eq!(newest(&reader), 20);

        requests.take();
        assert_eq!(newest(&reader), 20);
        let made = requests.take();
        assert!(made.len() == 4 && made.iter().all(|it| it.0 == Request::Read), "{made:?}");
    }
}

/// Such a writer deletes the newest entries first, each with its spare, and stores no signpost.
#[test]
fn a_reader_lists_the_log_until_a_writer_of_version_1_is_replaced() {
    let (site, requests) = (Site::in_memory(), Requests::default());
    let world = World::new(&site, Image::default());
    let old = Objects::new(world.storage.clone(), &Default::default());
    world
        .storage
        .create(ObjectName::numbered(ObjectKind::Lease, 1), &[&released_record_of_version_1()])
        .unwrap();
    append(&old, 1..=1);
    let reader = open(&world, BucketAccess::Read, &Clock::new(), &requests);
    assert_eq!(newest(&reader), 1);
    append(&old, 2..=20);
    shorten(&old, 4..=17);
    requests.take();
    assert_eq!(newest(&reader), 20);
    assert!(requests.take().len() <= 6);

    append(&old, 21..=40);
    shorten(&old, 24..=37);
    let writer = open_writer(&world);
    assert_eq!(newest(&reader), 40);
    append(writer.objects(), 41..=42);
    requests.take();
    assert_eq!(newest(&reader), 42);
    assert!(requests.take().iter().all(|it| it.0 == Request::Read));
}

fn released_record_of_version_1() -> Vec<u8> {
    // The ids and the holder are all zeros, and the CRC-32 comes last.
    let fields: [&[u8]; 5] = [b"SEALCLM\n", &[1, 0], &[1, 1], &30_000u32.to_le_bytes(), &[0; 128]];
    [&fields.concat()[..], &0xc352_8c38_u32.to_le_bytes()].concat()
}
