//! Short reads from all over a snapshot, as a mount or a volume makes them.

use criterion::{Criterion, SamplingMode, Throughput};
use rand::{Rng, SeedableRng, rngs::StdRng};
use sealstore_client::StoreSetup;
use sealstore_server::Settings;
use tokio::runtime::Runtime;

use crate::{
    data::{self, MIB},
    site::{Route, Site},
};

const SNAPSHOT_BYTES: usize = 64 * MIB;
/// The least that there can be, so that most reads have to fetch and decode their frames.
const CACHE_BYTES: u64 = 8 << 20;

pub(crate) fn run(criterion: &mut Criterion) {
    let runtime = Runtime::new().unwrap();
    let whole = data::records(SNAPSHOT_BYTES);
    let deltas = data::edited(1, &whole);
    let snapshots = [("whole", &whole), ("deltas", &deltas)];
    let start = || async {
        let (site, mut settings) = (Site::create(StoreSetup::default()).await, Settings::default());
        settings.cache_size.0 = CACHE_BYTES;
        let running = site.start(Route::Embedded).await;
        for (name, content) in snapshots {
            running.client.backup(name, content.as_slice()).await.unwrap();
        }
        running.stop().await;
        (site.start_with(Route::Embedded, settings, Default::default()).await, site)
    };

    let (mut group, mut started) = (criterion.benchmark_group("range"), None);
    group.sampling_mode(SamplingMode::Flat);
    for (name, content) in snapshots {
        for (size, length) in [("4KiB", 4 << 10), ("1MiB", MIB)] {
            group.throughput(Throughput::Bytes(length as u64));
            group.bench_function(format!("{size}/{name}"), |b| {
                let (running, _) = started.get_or_insert_with(|| runtime.block_on(start()));
                let mut download = runtime.block_on(running.client.download(name)).unwrap();
                let mut rng = StdRng::seed_from_u64(2);
                b.iter(|| {
                    let offset = rng.random_range(0..content.len() - length);
                    let mut expected = &content[offset..offset + length];
                    download.request(Some(offset as u64..(offset + length) as u64));
                    while let Some(piece) = runtime.block_on(download.next()).unwrap() {
                        assert!(expected.split_off(..piece.len()) == Some(&piece));
                    }
                    assert!(expected.is_empty());
                });
            });
        }
    }
    group.finish();
    if let Some((running, _site)) = started {
        runtime.block_on(running.stop());
    }
}
