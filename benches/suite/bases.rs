//! Uploads in which each chunk needs a base, found in a different way in each case.
//!
//! Choosing a base takes the log, the index and the cache, so these are whole embedded uploads. Take
//! `transfer/upload/duplicate/embedded` as the part that is not about bases.

use std::time::{Duration, Instant};

use criterion::{Criterion, SamplingMode, Throughput};
use rand::{SeedableRng, rngs::StdRng, seq::SliceRandom};
use sealstore_client::StoreSetup;
use tokio::runtime::Runtime;

use crate::{
    data::{self, MIB},
    site::{Route, Site},
};

const SNAPSHOT_BYTES: usize = 32 * MIB;
/// A few chunks, so that position soon leads nowhere.
const MOVED_BYTES: usize = 128 << 10;

pub(crate) fn run(criterion: &mut Criterion) {
    let runtime = Runtime::new().unwrap();
    let first = data::records(SNAPSHOT_BYTES);
    let second = data::edited(1, &first);
    let third = data::edited(2, &second);
    let fourth = data::edited(3, &third);
    let mut pieces: Vec<_> = second.chunks(MOVED_BYTES).collect();
    pieces.shuffle(&mut StdRng::seed_from_u64(4));
    let moved = pieces.concat();

    let mut group = criterion.benchmark_group("bases");
    group.sampling_mode(SamplingMode::Flat).sample_size(10);
    for (name, earlier, content) in [
        ("by-position", &[&first][..], &second),
        ("by-sketch", &[&first], &moved),
        ("on-chains", &[&first, &second, &third], &fourth),
    ] {
        group.throughput(Throughput::Bytes(content.len() as u64)).bench_function(name, |b| {
            b.iter_custom(|count| {
                (0..count).map(|_| runtime.block_on(upload(earlier, content))).sum()
            });
        });
    }
    group.finish();
}

async fn upload(earlier: &[&Vec<u8>], content: &[u8]) -> Duration {
    let site = Site::create(StoreSetup::default()).await;
    let running = site.start(Route::Embedded).await;
    for version in earlier {
        running.client.backup("bench", version.as_slice()).await.unwrap();
    }
    let before = running.totals().await;
    let start = Instant::now();
    running.client.backup("bench", content).await.unwrap();
    let elapsed = start.elapsed();
    let after = running.totals().await;
    running.stop().await;
    let (chunks, deltas) = (after.chunks - before.chunks, after.delta_chunks - before.delta_chunks);
    assert!(deltas > chunks / 2, "only {deltas} of {chunks} chunks found a base");
    elapsed
}
