//! Garbage collection also shortens the log.

use std::fs;

use sealstore_client::{Client, Error};
use sealstore_tests::{Running, Site, boundary::Tap, data::random};

use super::{COLLECT, MUCH_LATER, assert_restores, history, ids};

#[tokio::test]
async fn many_forgotten_snapshots_leave_next_to_nothing() {
    let site = Site::default();
    let running = site.start().await;
    let client = running.owner().await.client().await.unwrap();
    let mut all = Vec::new();
    for seed in 0..600 {
        let data = random(seed, 100);
        all.push((client.backup(format!("{seed:01000}"), &data[..]).await.unwrap(), data));
    }
    client.forget(&ids(&all[1..599])).await.unwrap();
    assert!(site.bytes_in("store") > 1_500_000);
    client.gc().now(true).await.unwrap();
    running.stop().await;
    assert!(
        site.bytes_in("store") < 250_000 && site.files("store/log").len() < 8,
        "{}",
        site.bytes_in("store")
    );

    for cache in ["store/index", "store/checkpoints"] {
        fs::remove_dir_all(site.path(cache)).unwrap();
    }
    let running = site.start().await;
    let client = running.owner().await.client().await.unwrap();
    let kept = [all.remove(0), all.remove(598)];
    assert_eq!(client.snapshots().await.unwrap(), kept.clone().map(|(snapshot, _)| snapshot));
    assert_eq!(client.stats().await.unwrap().logical_bytes, 200);
    assert_restores(&client, &kept).await;
    client.backup("again", &kept[0].1[..]).await.unwrap();
    assert_eq!(site.files("store/containers").len(), 2, "the index was rebuilt too");
    running.stop().await;
}

#[tokio::test]
async fn a_stop_at_any_step_leaves_a_store_that_opens_from_its_objects() {
    for steps in 1.. {
        let (site, tap) = (Site::default(), Tap::deaf());
        let running = site.start_with(tap.install(site.options())).await;
        let client = running.tenant("web").await;
        let mut all = history(&client, 4, 100_000, 20_000).await;
        client.forget(&ids(&all[..2])).await.unwrap();
        let mut has_ended = tap.step_upkeep(Some(COLLECT), MUCH_LATER).unwrap();
        for step in 1..steps {
            let data = random(step, 3000);
            all.push((client.backup("more", &data[..]).await.unwrap(), data));
            has_ended = tap.step_upkeep(None, 0).unwrap();
        }
        running.stop().await;
        for cache in ["store/index", "store/checkpoints"] {
            fs::remove_dir_all(site.path(cache)).ok();
        }
        let running = site.start_with(tap.install(site.options())).await;
        running.owner().await.client().await.unwrap().gc().max_waste_percent(0).await.unwrap();
        assert_restores(&client, &all[2..]).await;
        assert_eq!(client.snapshots().await.unwrap().len(), all.len() - 2);
        running.stop().await;
        if has_ended {
            return assert!(steps > 9);
        }
    }
}

#[tokio::test]
async fn shortening_hides_no_rollback() {
    let site = Site::default();
    let shorten = async |running: &Running| {
        let owner = running.owner().await.client().await.unwrap();
        owner.forget(&ids(&history(&owner, 3, 1000, 100).await)).await.unwrap();
        let first = site.files("store/log").remove(0);
        owner.gc().now(true).max_waste_percent(0).await.unwrap();
        assert!(!first.exists());
    };
    let running = site.start().await;
    let identity = running.enrol("web").await;
    running.stop().await;
    site.copy("store", &site.path("older"));

    let running = site.start().await;
    let remember = |folder| Running::options().remember_in(site.path(folder));
    let client = Client::connect(&running.url, &identity, remember("seen")).await.unwrap();
    client.backup("data", &b"data"[..]).await.unwrap();
    site.copy("seen", &site.path("seen then"));
    shorten(&running).await;
    shorten(&running).await;
    assert_eq!(client.snapshots().await.unwrap().len(), 1);
    running.stop().await;

    site.copy("older", &site.path("store"));
    let running = site.start().await;
    shorten(&running).await;
    let client = Client::connect(&running.url, &identity, remember("seen then")).await.unwrap();
    assert!(matches!(client.snapshots().await, Err(Error::RolledBack)));
    running.stop().await;
}
