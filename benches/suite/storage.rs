//! The host's stages: containers on the disk, and the tag index.

use std::hint::black_box;

use criterion::{BatchSize, Criterion, SamplingMode, Throughput};
use rand::{Rng, SeedableRng, rngs::StdRng};
use sealstore_containers::{
    ContainerTags, NewObject, ObjectId, ObjectKind, ObjectName, Objects, Span, StoreOptions, Tag,
    TagIndex, storage::LocalStorage,
};

use crate::{
    data::{self, MIB},
    scratch,
};

const CONTAINER_BYTES: usize = 4 * MIB;
/// About what a compressed frame takes.
const RANGE_BYTES: u64 = 100_000;
const CONTAINER_TAGS: u64 = 1000;
/// With the index's memory below, enough that it writes runs and merges them.
const CONTAINERS: u64 = 1000;
const INDEX_MEMORY: usize = 16 * MIB;

pub(crate) fn run(criterion: &mut Criterion) {
    envelope(criterion);
    tags(criterion);
}

fn envelope(criterion: &mut Criterion) {
    let folder = scratch();
    let objects = Objects::new(LocalStorage::new(folder.path()), &StoreOptions::default());
    let name = ObjectName { kind: ObjectKind::Container, id: ObjectId(1) };
    let payload = data::noise(2, CONTAINER_BYTES);
    let object =
        NewObject { name, key_generation: 1, salt: [0; 32], payload: &[&payload], tail: 0 };
    objects.create(&object).unwrap();

    let mut group = criterion.benchmark_group("envelope");
    group.sampling_mode(SamplingMode::Flat).throughput(Throughput::Bytes(CONTAINER_BYTES as u64));
    group.bench_function("write-and-sync", |b| {
        let remove = || objects.remove(name).unwrap();
        b.iter_batched(remove, |()| objects.create(&object).unwrap(), BatchSize::PerIteration);
    });

    // The file is in the page cache, so this is the cost of the calls and the checksums.
    let mut rng = StdRng::seed_from_u64(3);
    group.throughput(Throughput::Bytes(RANGE_BYTES)).bench_function("read-range", |b| {
        b.iter(|| {
            let offset = rng.random_range(0..CONTAINER_BYTES as u64 - RANGE_BYTES);
            objects.read(name, Span::Range { offset, length: RANGE_BYTES }).unwrap()
        });
    });
    group.finish();
}

fn tags(criterion: &mut Criterion) {
    let mut options = StoreOptions::default();
    options.index_memory = INDEX_MEMORY;
    let stored: Vec<_> = (0..CONTAINERS).map(container).collect();
    let absent: Vec<_> = (CONTAINERS..2 * CONTAINERS).map(container).collect();
    let fill = |folder: &mut tempfile::TempDir| {
        let index = TagIndex::open(folder.path(), &options);
        stored.chunks(1).for_each(|container| index.add(container, b"cursor").unwrap());
        index.close().unwrap();
    };

    let mut group = criterion.benchmark_group("tags");
    group.sampling_mode(SamplingMode::Flat).sample_size(10);
    group.throughput(Throughput::Elements(CONTAINERS * CONTAINER_TAGS));
    group.bench_function("insert", |b| b.iter_batched_ref(scratch, fill, BatchSize::PerIteration));

    let mut folder = scratch();
    fill(&mut folder);
    let index = TagIndex::open(folder.path(), &options);
    for (name, asked, is_stored) in [("find/hit", &stored, true), ("find/miss", &absent, false)] {
        group.bench_function(name, |b| {
            b.iter(|| {
                for asked in asked {
                    let expected = is_stored.then_some(asked.container);
                    assert!(index.find(black_box(&asked.tags)).iter().all(|hit| *hit == expected));
                }
            });
        });
    }
    group.finish();
}

fn container(number: u64) -> ContainerTags {
    let mut rng = StdRng::seed_from_u64(number);
    let tags = (0..CONTAINER_TAGS).map(|_| Tag::new(rng.random())).collect();
    ContainerTags { container: ObjectId(rng.random()), tags }
}
