//! Whether the hundredth backup of a disk image is as quick as the second.

use rand::{Rng, RngCore, SeedableRng, rngs::StdRng};
use sealstore_server::{ByteSize, Settings};

use crate::{megabytes_a_second, store::Store};

const IMAGE_BYTES: usize = 256 << 20;
const BLOCK_BYTES: usize = 4096;
const GENERATIONS: usize = 100;
/// In each generation, so many blocks are replaced, and so many others get a small change.
const EDITS: usize = 250;
const REPEATS: usize = 7;

/// A store just before one generation is uploaded, and just after.
struct Sample {
    title: String,
    image: Vec<u8>,
    before: Store,
    after: Store,
    uploads: Vec<f64>,
    restores: Vec<f64>,
    bytes_read: u64,
}

/// Half of its bytes are noise.
fn fill(block: &mut [u8], rng: &mut StdRng) {
    rng.fill_bytes(block);
    block.chunks_mut(32).for_each(|record| record[16..].copy_from_slice(b" is in the image"));
}

fn edit(image: &mut [u8], rng: &mut StdRng) {
    for _ in 0..EDITS {
        let start = rng.random_range(0..IMAGE_BYTES / BLOCK_BYTES) * BLOCK_BYTES;
        fill(&mut image[start..][..BLOCK_BYTES], rng);
        let start = rng.random_range(0..IMAGE_BYTES - 64);
        rng.fill_bytes(&mut image[start..][..64]);
    }
}

/// The two caches share a tenth of the store's size.
fn small_caches(store: &Store) -> Settings {
    let mut settings = Settings::default();
    settings.index_memory = ByteSize::mib(1);
    settings.cache_size = ByteSize(store.bytes() / 10) - settings.index_memory;
    settings
}

async fn grow(optimizes: bool, samples: &mut Vec<Sample>) {
    let (store, mut rng, mut image) =
        (Store::new(), StdRng::seed_from_u64(1), vec![0; IMAGE_BYTES]);
    fill(&mut image, &mut rng);
    for generation in 1..=GENERATIONS {
        let is_sampled = generation == GENERATIONS || (generation == 2 && optimizes);
        let before = is_sampled.then(|| store.copy());
        let settings = if generation == 1 { Settings::default() } else { small_caches(&store) };
        let open = store.open(settings).await;
        open.upload(&image).await;
        if optimizes {
            open.client.optimize().await.unwrap();
        }
        open.close().await;
        samples.extend(before.map(|before| Sample {
            title: format!("{generation}{}", if optimizes { "" } else { ", never optimized" }),
            image: image.clone(),
            before,
            after: store.copy(),
            uploads: Vec::new(),
            restores: Vec::new(),
            bytes_read: 0,
        }));
        edit(&mut image, &mut rng);
    }
}

pub(crate) async fn run() {
    let mut samples = Vec::new();
    grow(true, &mut samples).await;
    grow(false, &mut samples).await;
    // By turns, so that a change in the machine's load hits all alike.
    for _ in 0..REPEATS {
        for sample in &mut samples {
            let store = sample.before.copy();
            let open = store.open(small_caches(&store)).await;
            sample.uploads.push(open.upload(&sample.image).await);
            open.close().await;
            let open = sample.after.open(small_caches(&sample.after)).await;
            sample.restores.push(open.restore("data", &sample.image).await);
            sample.bytes_read = open.counters().await.container_reads.as_u64();
            open.close().await;
        }
    }
    println!(
        "| generation | store, MB | upload, MB/s | restore, MB/s | bytes read for each restored |"
    );
    println!("|---|--:|--:|--:|--:|");
    for Sample { title, after, uploads, restores, bytes_read, .. } in samples {
        let [upload, restore] = [uploads, restores].map(|mut seconds| {
            seconds.sort_by(f64::total_cmp);
            megabytes_a_second(IMAGE_BYTES, seconds[REPEATS / 2])
        });
        let (megabytes, read) = (after.bytes() / 1_000_000, bytes_read as f64 / IMAGE_BYTES as f64);
        println!("| {title} | {megabytes} | {upload:.0} | {restore:.0} | {read:.2} |");
    }
}
