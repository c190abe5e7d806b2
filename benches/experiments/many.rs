//! How the time of garbage collection grows with the number of snapshots.

use futures_util::{StreamExt, stream};
use rand::{RngCore, SeedableRng, rngs::StdRng};
use sealstore_client::{Client, Policy};
use sealstore_server::{ByteSize, Settings};

use crate::store::{Open, Store, timed};

pub(crate) const TENANTS: usize = 250;
const SIZES: [usize; 3] = [15_000, 50_000, 150_000];
const SNAPSHOT_BYTES: usize = 2000;

pub(crate) fn content(number: usize) -> Vec<u8> {
    let mut bytes = vec![0; SNAPSHOT_BYTES];
    StdRng::seed_from_u64(number as u64).fill_bytes(&mut bytes);
    bytes
}

pub(crate) async fn tenants(open: &Open) -> Vec<Client> {
    stream::iter(0..TENANTS).then(async |it| open.as_tenant(&it.to_string()).await).collect().await
}

async fn collect(store: &Store, settings: Settings, size: usize) {
    let (cache, open) = (settings.cache_size, store.open(settings).await);
    let (report, seconds) = timed(open.client.gc().now(true)).await;
    let (purged, each) = (report.purged_snapshots, seconds * 1e6 / size as f64);
    assert_eq!((purged, report.removed_containers), (size as u64 / 10, purged));
    println!("| {size} | {purged} | {cache} | {seconds:.1} | {each:.0} |");
    open.close().await;
}

pub(crate) async fn run() {
    let (store, mut made, mut live) = (Store::new(), 0, 0);
    let open = store.open(Settings::default()).await;
    let enrol =
        |policy: &mut Policy| (0..TENANTS).try_for_each(|it| policy.add_tenant(&it.to_string()));
    open.owner.edit_policy(enrol).await.unwrap();
    open.close().await;

    println!(
        "| snapshots | of them forgotten | cache | gc, s | µs a snapshot |\n|--:|--:|--:|--:|--:|"
    );
    for size in SIZES {
        let open = store.open(Settings::default()).await;
        let clients = &tenants(&open).await;
        let back_up = async |number: usize| {
            clients[number % TENANTS]
                .backup(number.to_string(), &content(number)[..])
                .await
                .unwrap();
        };
        stream::iter(made..made + size - live).for_each_concurrent(8, back_up).await;
        made += size - live;
        for client in clients {
            let snapshots = client.snapshots().await.unwrap();
            client
                .forget(&snapshots.iter().step_by(10).map(|it| it.id).collect::<Vec<_>>())
                .await
                .unwrap();
        }
        open.close().await;

        // The least cache holds the tables of none of the sizes, so they all run alike.
        let mut least = Settings::default();
        least.cache_size = ByteSize::mib(8);
        collect(&store.copy(), least, size).await;
        collect(&store, Settings::default(), size).await;
        live = size - size / 10;
        let open = store.open(Settings::default()).await;
        for client in tenants(&open).await {
            let (oldest, mut restored) = (client.snapshots().await.unwrap().remove(0), Vec::new());
            client.restore(oldest.id, &mut restored).await.unwrap();
            assert!(restored == content(oldest.name.parse().unwrap()));
        }
        open.close().await;
    }
}
