//! Each stage saves what it should, and only where it may.

use sealstore_client::{Client, StoreTotals};
use sealstore_server::ByteSize;
use sealstore_tests::{
    Site,
    data::{MIB, edited, random, text},
    restored,
};

async fn growth(site: &Site, client: &Client, data: &[u8]) -> usize {
    let before = site.bytes_in("store/containers");
    let snapshot = client.backup("data", data).await.unwrap();
    assert!(restored(client, snapshot.id).await.unwrap() == data);
    site.bytes_in("store/containers") - before
}

#[tokio::test]
async fn duplicates_are_shared_by_all_and_deltas_only_within_a_group() {
    let (site, data) = (Site::default(), random(1, 8 * MIB));
    let running = site.start().await;
    let [a, b, c] =
        [running.tenant("a").await, running.tenant("b").await, running.tenant("c").await];
    let group = |policy: &mut sealstore_client::Policy| {
        ["a", "c"].iter().try_for_each(|name| policy.set_sharing_group(name, Some("team")))
    };
    running.owner().await.edit_policy(group).await.unwrap();

    assert!((data.len()..data.len() * 103 / 100).contains(&growth(&site, &a, &data).await));
    assert_eq!(growth(&site, &b, &data).await, 0);
    // An edit in every chunk leaves no duplicates. The unedited start leads straight to a's chunks.
    let version = |seed| [&data[..MIB], &edited(seed, &data[MIB..], 4000)].concat();
    assert!(growth(&site, &a, &version(1)).await < data.len() / 20);
    assert!(growth(&site, &c, &version(2)).await < data.len() / 20);
    assert!(growth(&site, &b, &version(3)).await > 7 * MIB - 100_000);
    running.stop().await;
}

#[tokio::test]
async fn a_long_history_stays_small_and_the_totals_say_why() {
    let (mut site, mut data) = (Site::default(), text(2, 4 * MIB));
    site.settings.parity_percent = 0;
    let running = site.start().await;
    let owner = running.owner().await.client().await.unwrap();
    let mut logical = 0;
    for seed in 0..12 {
        growth(&site, &owner, &data).await;
        logical += data.len() as u64;
        data = edited(seed, &data, 30_000);
    }
    let stats = owner.stats().await.unwrap();
    let StoreTotals {
        received_bytes,
        unique_bytes,
        after_delta_bytes,
        after_compression_bytes,
        metadata_bytes,
        ..
    } = stats.store.unwrap();
    assert_eq!((stats.snapshots, stats.logical_bytes, received_bytes), (12, logical, logical));
    assert!(unique_bytes < received_bytes * 4 / 5 && after_delta_bytes < unique_bytes / 4);
    assert!(after_compression_bytes < after_delta_bytes / 2);
    let (counted, on_disk) =
        ((after_compression_bytes + metadata_bytes) as usize, site.bytes_in("store/containers"));
    assert!(counted < on_disk && on_disk < counted * 101 / 100, "{counted} of {on_disk}");
    running.stop().await;
}

#[tokio::test]
async fn repeats_within_one_backup_are_found() {
    let (site, block) = (Site::default(), random(3, 5 * MIB));
    let running = site.start().await;
    let data = [&block[..], &vec![0; 64 * MIB], &block, &edited(3, &block, 4000)].concat();
    assert!(growth(&site, &running.tenant("web").await, &data).await < block.len() * 11 / 10);
    running.stop().await;
}

#[tokio::test]
async fn frequent_chunks_are_found_inside_and_the_cache_keeps_its_bound() {
    let (mut site, data) = (Site::default(), random(4, 40 * MIB));
    (site.settings.frequent_chunks, site.settings.cache_size) = (1024, ByteSize::mib(8));
    let running = site.start().await;
    let client = running.tenant("web").await;
    growth(&site, &client, &data).await;
    let chunks = running.daemon.counters().await.unwrap().chunks;
    growth(&site, &client, &data).await;
    let before = running.daemon.counters().await.unwrap();
    assert_eq!((before.first_phase_duplicates, before.second_phase_duplicates), (0, chunks));
    assert!((ByteSize::mib(4)..=ByteSize::mib(8)).contains(&before.cache_size));

    let popular = &data[10 * MIB..11 * MIB];
    for _ in 0..3 {
        growth(&site, &client, popular).await;
    }
    let before = running.daemon.counters().await.unwrap();
    growth(&site, &client, popular).await;
    let after = running.daemon.counters().await.unwrap();
    assert_eq!(after.second_phase_duplicates, before.second_phase_duplicates);
    assert_eq!(
        after.first_phase_duplicates - before.first_phase_duplicates,
        after.chunks - before.chunks
    );
    running.stop().await;
}
