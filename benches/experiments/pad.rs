//! Adds made-up entries to a store's tag index, for `benches/scale`.

use std::path::Path;

use rand::{Rng, SeedableRng, rngs::StdRng};
use sealstore_containers::{ContainerTags, ObjectId, Store, StoreOptions, Tag};
use sealstore_similarity::Sketch;

const TAGS_A_CHUNK: usize = 1 + Sketch::FEATURES;
const CHUNKS_A_CONTAINER: usize = 250;

pub(crate) fn run(folder: &Path, chunks: usize) {
    let store = Store::open(folder, &StoreOptions::default()).unwrap();
    let (index, mut rng) = (store.tags().unwrap(), StdRng::seed_from_u64(1));
    // The core keeps an index that has followed its log to the end.
    let cursor = index.cursor();
    for _ in 0..chunks.div_ceil(CHUNKS_A_CONTAINER) {
        let tags = (0..CHUNKS_A_CONTAINER * TAGS_A_CHUNK).map(|_| Tag::new(rng.random())).collect();
        index.add(&[ContainerTags { container: ObjectId(rng.random()), tags }], &cursor).unwrap();
    }
    store.close().unwrap();
}
