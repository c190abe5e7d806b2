//! Key generation for a client-encrypted store, against an oblivious PRF.
//!
//! sealstore's figures are for one client's round trips over loopback, with both TLS sessions or the
//! outer one and the masks. The OPRF's are for its arithmetic alone, on one core.

use std::{
    hint::black_box,
    thread,
    time::{Duration, Instant},
};

use criterion::{Criterion, SamplingMode, Throughput};
use rand_core::OsRng;
use sealstore_client::{ConnectOptions, Digest, Encryption, StoreSetup};
use sealstore_server::Settings;
use tokio::runtime::Runtime;
use voprf::{OprfClient, OprfServer, Ristretto255};

use crate::site::{Route, Site};

const BATCH: u32 = 1024;
/// Stands for the time in which a client encrypts a batch, and the service can make masks.
const PAUSE: Duration = Duration::from_micros(500);

pub(crate) fn run(criterion: &mut Criterion) {
    let runtime = Runtime::new().unwrap();
    let requests: Vec<_> = (0..BATCH).map(|n| Digest::of(&[&n.to_le_bytes()])).collect();
    let mut group = criterion.benchmark_group("keys");
    group.sampling_mode(SamplingMode::Flat).throughput(Throughput::Elements(BATCH.into()));
    for (name, speculative, precomputes) in
        [("tls", false, false), ("masked", true, false), ("masked-precomputed", true, true)]
    {
        let mut started = None;
        group.bench_function(name, |b| {
            let (source, first, ..) = started.get_or_insert_with(|| {
                runtime.block_on(async {
                    let (mut encryption, mut settings) =
                        (Encryption::default(), Settings::default());
                    (encryption.keys_per_second, settings.precomputes_masks) =
                        (u32::MAX.try_into().unwrap(), precomputes);
                    let site =
                        Site::create(StoreSetup::default().client_encrypted(encryption)).await;
                    let options = ConnectOptions::default().speculative_keys(speculative);
                    let running = site.start_with(Route::Loopback, settings, options).await;
                    let mut source = running.client.key_source().unwrap();
                    let first = source.derive(&requests).await.unwrap();
                    (source, first, running, site)
                })
            });
            let mut batch = |_| {
                thread::sleep(PAUSE);
                let start = Instant::now();
                let keys = runtime.block_on(source.derive(&requests)).unwrap();
                let elapsed = start.elapsed();
                assert_eq!(keys, *first);
                elapsed
            };
            b.iter_custom(|count| (0..count).map(&mut batch).sum());
        });
        if let Some((source, _, running, _site)) = started {
            drop(source);
            runtime.block_on(running.stop());
        }
    }

    let server = OprfServer::<Ristretto255>::new(&mut OsRng).unwrap();
    group.bench_function("oprf-ristretto255", |b| {
        b.iter(|| {
            for request in &requests {
                let blinded =
                    OprfClient::<Ristretto255>::blind(request.as_bytes(), &mut OsRng).unwrap();
                let evaluated = server.blind_evaluate(&blinded.message);
                black_box(blinded.state.finalize(request.as_bytes(), &evaluated).unwrap());
            }
        });
    });
    group.finish();
}
