//! Whole uploads and downloads, on all cores and with syncs on.
//!
//! Each timed transfer has a daemon that has just started, so nothing comes from its caches. Each
//! upload has a store of its own too, and the store's totals must show the work that its name claims.

use std::time::{Duration, Instant};

use criterion::{Criterion, SamplingMode, Throughput};
use sealstore_client::{Encryption, StoreSetup};
use tokio::runtime::Runtime;

use crate::{
    data::{self, MIB},
    site::{Route, Site},
};

const SNAPSHOT_BYTES: usize = 64 * MIB;
const NAME: &str = "bench";

/// How a snapshot stands to what the store already holds.
#[derive(Clone, Copy)]
enum Kind {
    New,
    Duplicate,
    Edited,
    /// New, but one chunk again and again.
    Repeats,
}

struct Case<'a> {
    kind: Kind,
    encryption: Option<Encryption>,
    earlier: Option<&'a [u8]>,
    content: &'a [u8],
}

pub(crate) fn run(criterion: &mut Criterion) {
    let runtime = Runtime::new().unwrap();
    let original = &data::records(SNAPSHOT_BYTES)[..];
    let edited = &data::edited(4, original)[..];
    let (noise, zeros) = (data::noise(5, SNAPSHOT_BYTES), vec![0; SNAPSHOT_BYTES]);
    let case = |kind, encryption| Case {
        kind,
        encryption,
        earlier: matches!(kind, Kind::Duplicate | Kind::Edited).then_some(original),
        content: if matches!(kind, Kind::Edited) { edited } else { original },
    };
    let mut compressing = Encryption::default();
    compressing.compresses = true;
    let cases = [
        ("new", case(Kind::New, None)),
        ("duplicate", case(Kind::Duplicate, None)),
        ("edited", case(Kind::Edited, None)),
        ("incompressible", Case { content: &noise, ..case(Kind::New, None) }),
        ("zeros", Case { content: &zeros, ..case(Kind::Repeats, None) }),
        ("new-client-encrypted", case(Kind::New, Some(Encryption::default()))),
        ("new-client-compressed", case(Kind::New, Some(compressing))),
        ("duplicate-client-encrypted", case(Kind::Duplicate, Some(Encryption::default()))),
    ];

    let mut group = criterion.benchmark_group("transfer");
    group.sampling_mode(SamplingMode::Flat).sample_size(10);
    group.measurement_time(Duration::from_secs(10));
    for (via, route) in [("embedded", Route::Embedded), ("loopback", Route::Loopback)] {
        for (name, case) in &cases {
            group.throughput(Throughput::Bytes(case.content.len() as u64));
            group.bench_function(format!("upload/{name}/{via}"), |b| {
                b.iter_custom(|count| {
                    (0..count).map(|_| runtime.block_on(case.upload(route)).1).sum()
                });
            });
            // Made on first use, so that a benchmark that is filtered out costs nothing.
            let mut site = None;
            group.bench_function(format!("download/{name}/{via}"), |b| {
                let site = site.get_or_insert_with(|| runtime.block_on(case.upload(route)).0);
                b.iter_custom(|count| {
                    (0..count).map(|_| runtime.block_on(case.download(site, route))).sum()
                });
            });
        }
    }
    group.finish();
}

impl Case<'_> {
    async fn upload(&self, route: Route) -> (Site, Duration) {
        let site = Site::create(
            self.encryption
                .iter()
                .cloned()
                .fold(StoreSetup::default(), StoreSetup::client_encrypted),
        )
        .await;
        if let Some(earlier) = self.earlier {
            let running = site.start(Route::Embedded).await;
            running.client.backup(NAME, earlier).await.unwrap();
            running.stop().await;
        }
        let running = site.start(route).await;
        let before = running.totals().await;

        let start = Instant::now();
        running.client.backup(NAME, self.content).await.unwrap();
        let elapsed = start.elapsed();

        let after = running.totals().await;
        running.stop().await;
        let length = self.content.len() as u64;
        let unique = after.unique_bytes - before.unique_bytes;
        let after_delta = after.after_delta_bytes - before.after_delta_bytes;
        let is_as_named = match self.kind {
            Kind::New => match &self.encryption {
                None => after_delta == length,
                Some(encryption) => {
                    after_delta == unique
                        && unique > 0
                        && (unique < length) == encryption.compresses
                }
            },
            Kind::Duplicate => unique == 0,
            Kind::Repeats => (1..MIB as u64).contains(&unique),
            Kind::Edited => unique > length * 9 / 10 && after_delta < length / 4,
        };
        assert!(
            is_as_named,
            "of {length} bytes, {unique} were unique and deltas left {after_delta}"
        );
        (site, elapsed)
    }

    async fn download(&self, site: &Site, route: Route) -> Duration {
        let running = site.start(route).await;
        // Filled, so that its page faults are not timed.
        let mut restored = vec![1; self.content.len()];
        restored.clear();

        let start = Instant::now();
        running.client.restore(NAME, &mut restored).await.unwrap();
        let elapsed = start.elapsed();

        running.stop().await;
        assert!(restored == self.content);
        elapsed
    }
}
