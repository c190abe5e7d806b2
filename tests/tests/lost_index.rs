//! A folder whose tag index has been lost.

use std::{fs, time::Duration};

use sealstore_client::{ConnectOptions, Owner};
use sealstore_server::Daemon;
use sealstore_tests::{Site, data::random, restored};

#[tokio::test]
async fn a_daemon_serves_at_once_and_rebuilds_the_index_meanwhile() {
    let site = Site::in_memory();
    let running = site.start().await;
    let client = running.owner().await.client().await.unwrap();
    for seed in 0..40 {
        client.backup(seed.to_string(), &random(seed, 2000)[..]).await.unwrap();
    }
    running.stop().await;
    let is_of_tags = |path: &&std::path::PathBuf| path.to_string_lossy().contains("index/tags.");
    site.files("store/index").iter().filter(is_of_tags).for_each(|it| fs::remove_file(it).unwrap());

    let daemon = Daemon::open(site.options().index_later(true)).unwrap();
    let reads = async || daemon.counters().await.unwrap().container_reads.as_u64();
    assert_eq!(reads().await, 0);
    let owner = Owner::in_process(daemon.clone(), site.key.clone(), ConnectOptions::default());
    let client = owner.await.unwrap().client().await.unwrap();
    assert!(restored(&client, "3").await.unwrap() == random(3, 2000));

    let (before, running) = (reads().await, site.serve(daemon.clone()).await);
    while reads().await == before {
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
    // The log's writer is held from the reading of the first tables until they are indexed.
    client.backup("other", &random(99, 2000)[..]).await.unwrap();
    client.backup("again", &random(5, 2000)[..]).await.unwrap();
    assert_eq!(daemon.counters().await.unwrap().second_phase_duplicates, 1);
    running.stop().await;
}
