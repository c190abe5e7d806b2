//! What optimizing saves, and how it leaves the newest snapshot.

use sealstore_client::Client;
use sealstore_server::{ByteSize, Deltas};
use sealstore_tests::{
    Running, Site,
    data::{MIB, edited, random},
    restored,
};

use super::{assert_restores, container_bytes, history};

/// The container bytes that restoring the newest snapshot reads from a cold start.
async fn read_by_restore(site: &Site, running: Running) -> (Running, Client, u64) {
    running.stop().await;
    let running = site.start().await;
    let client = running.owner().await.client().await.unwrap();
    restored(&client, "data").await.unwrap();
    let read = running.daemon.counters().await.unwrap().container_reads;
    (running, client, read.as_u64())
}

#[tokio::test]
async fn the_newest_becomes_the_base_and_a_second_run_has_nothing_to_do() {
    let site = Site::default();
    let running = site.start().await;
    let client = running.owner().await.client().await.unwrap();
    let all = history(&client, 1, 4 * MIB, 1).await;
    let (running, client, first_read) = read_by_restore(&site, running).await;
    let all = [all, history(&client, 20, 4 * MIB, 30_000).await].concat();
    let (running, client, read_before) = read_by_restore(&site, running).await;
    let (files, size_before) = (site.files("store/containers"), container_bytes(&site));
    let rehearsed = client.optimize().dry_run(true).await.unwrap();
    assert_eq!(site.files("store/containers"), files);

    assert_eq!(client.optimize().await.unwrap().rewritten_chunks, rehearsed.rewritten_chunks);
    let (running, client, read_after) = read_by_restore(&site, running).await;
    assert!(
        read_after < first_read * 11 / 10 && read_after < read_before,
        "{first_read} {read_before} {read_after}"
    );
    assert!(container_bytes(&site) < size_before, "{size_before} {}", container_bytes(&site));
    assert_restores(&client, &all).await;
    let again = client.optimize().await.unwrap();
    assert_eq!((again.rewritten_chunks, again.written_bytes, again.removed_bytes), (0, 0, 0));

    // Uploads go on finding their duplicates and bases where they now lie.
    let size = container_bytes(&site);
    client.backup("data", &all[3].1[..]).await.unwrap();
    client.backup("data", &edited(99, &all[20].1, 30_000)[..]).await.unwrap();
    assert!(container_bytes(&site) - size < 4 * MIB / 20);
    running.stop().await;
}

#[tokio::test]
async fn optimizing_after_each_backup_keeps_the_store_small_and_chains_short() {
    let (site, mut data, mut all) = (Site::default(), random(1, MIB), Vec::new());
    let running = site.start().await;
    let client = running.owner().await.client().await.unwrap();
    for seed in 0..24 {
        all.push((client.backup("data", &data[..]).await.unwrap(), data.clone()));
        assert!(client.optimize().await.unwrap().deepest_chain <= 8);
        data = edited(seed, &data, 30_000);
    }
    assert_restores(&client, &all).await;
    assert!(container_bytes(&site) < 3 * MIB, "{}", container_bytes(&site));
    running.stop().await;
}

#[tokio::test]
async fn deltas_within_a_snapshot_are_not_paid_for_again_in_each_version() {
    let mut sizes = Vec::new();
    for optimizes in [false, true] {
        let (site, half) = (Site::default(), random(1, MIB / 2));
        let running = site.start().await;
        let client = running.owner().await.client().await.unwrap();
        let mut data = [&half[..], &edited(1, &half, 150)].concat();
        for seed in 0..12 {
            client.backup("data", &data[..]).await.unwrap();
            if optimizes {
                client.optimize().await.unwrap();
            }
            data = edited(seed + 10, &data, 8000);
        }
        sizes.push(container_bytes(&site));
        running.stop().await;
    }
    assert!(sizes[1] < sizes[0] * 12 / 10, "{sizes:?}");
}

#[tokio::test]
async fn a_target_stops_it_early_and_a_later_run_finishes() {
    let mut site = Site::default();
    (site.settings.deltas, site.settings.locality_threshold) = (Deltas::Threshold, 0.0);
    (site.settings.upkeep_zstd_level, site.settings.cache_size) = (1, ByteSize::mib(64));
    let running = site.start().await;
    let client = running.owner().await.client().await.unwrap();
    let all = history(&client, 8, 12 * MIB, 10_000).await;
    let deferred = async || client.stats().await.unwrap().store.unwrap().deferred_bytes;
    let inline = container_bytes(&site) as f64;
    let share = || container_bytes(&site) as f64 / inline;

    assert_eq!(client.optimize().target(1.0).await.unwrap().rewritten_chunks, 0);
    client.optimize().target(0.7).await.unwrap();
    assert!((0.4..0.77).contains(&share()) && deferred().await > 0, "{}", share());
    client.optimize().await.unwrap();
    assert!(share() < 0.2 && deferred().await == 0, "{}", share());
    assert_restores(&client, &all).await;
    running.stop().await;
}

#[tokio::test]
async fn data_under_an_exposed_key_moves_to_the_newest() {
    let site = Site::default();
    let running = site.start().await;
    let (owner, client) = (running.owner().await, running.owner().await.client().await.unwrap());
    let all = history(&client, 3, MIB, 20_000).await;
    client.optimize().await.unwrap();
    owner.rotate_key().await.unwrap();
    let emptied = async || -> Vec<_> {
        client.attest().await.unwrap().store.generations.iter().map(|it| it.is_emptied).collect()
    };
    assert_eq!(emptied().await, [false, false]);
    client.optimize().await.unwrap();
    assert_eq!(emptied().await, [true, false]);
    for file in site.files("store/containers") {
        assert_eq!(std::fs::read(file).unwrap()[12..16], 2u32.to_le_bytes());
    }
    assert_restores(&client, &all).await;
    running.stop().await;
}
