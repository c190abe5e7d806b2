//! Measures the caches on made-up entries: `cache_costs [MILLIONS_OF_TAGS]`.

use std::{env, error::Error, path::Path, time::Instant};

use fastrand::Rng;
use sealstore_containers::{
    CatalogRecord, CatalogUpdate, ContainerTags, ObjectId, SegmentId, SegmentRecord, ShelfId,
    Store, StoreOptions, Tag,
};

const BATCH: u64 = 1000;

fn main() -> Result<(), Box<dyn Error>> {
    let millions: u64 = env::args().nth(1).map_or(Ok(5), |text| text.parse())?;
    measure_catalog(tempfile::tempdir()?.path())?;
    measure_tags(tempfile::tempdir()?.path(), millions.max(1) * 1_000_000 / BATCH)
}

fn measure_catalog(dir: &Path) -> Result<(), Box<dyn Error>> {
    let options = StoreOptions::default();
    Store::create(dir, &options)?;
    let start = Instant::now();
    for place in 1..=100 {
        let store = Store::open(dir, &options)?;
        let record = CatalogRecord {
            shelf: ShelfId([0; 16]),
            place,
            record: vec![0; 256].into(),
            is_first: false,
        };
        let segment = SegmentRecord {
            segment: SegmentId(batch(place).container.0.to_be_bytes()),
            record: vec![0; 96].into(),
        };
        let (records, segments) = (vec![record], vec![segment]);
        let cursor = vec![1; 40].into();
        store.catalog()?.update(&CatalogUpdate { clear: false, cursor, records, segments })?;
        store.close()?;
        if [1, 10, 30, 100].contains(&place) {
            println!("catalog after {place} openings: {} bytes", store.usage()?.index_bytes);
        }
    }
    println!("open, update and close: {:.1?}", start.elapsed() / 100);
    Ok(())
}

fn measure_tags(dir: &Path, batches: u64) -> Result<(), Box<dyn Error>> {
    let options = StoreOptions::default();
    let store = Store::create(dir, &options)?;
    let start = Instant::now();
    for number in 0..batches {
        store.tags()?.add(&[batch(number)], b"cursor")?;
    }
    store.close()?;
    let tags = (batches * BATCH) as f64;
    println!("insert: {:.2} µs a tag", start.elapsed().as_secs_f64() * 1e6 / tags);
    println!("disk: {:.2} bytes a tag", store.usage()?.index_bytes as f64 / tags);

    let store = Store::open(dir, &options)?;
    for (what, first, step) in [("miss", batches, 1), ("hit", 0, batches / 500)] {
        let asked: Vec<_> = (0..500).map(|number| batch(first + number * step).tags).collect();
        let (index, start) = (store.tags()?, Instant::now());
        let hits: usize = asked.iter().map(|tags| index.find(tags).iter().flatten().count()).sum();
        let each = start.elapsed().as_secs_f64() * 1e6 / (500 * BATCH) as f64;
        println!("{what}: {each:.2} µs a tag ({hits} found)");
    }
    Ok(())
}

fn batch(number: u64) -> ContainerTags {
    let mut rng = Rng::with_seed(number);
    let tags = (0..BATCH).map(|_| Tag::new(rng.u64(..))).collect();
    ContainerTags { container: ObjectId(rng.u128(..)), tags }
}
