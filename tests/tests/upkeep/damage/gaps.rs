//! A log that has lost entries.

use std::{fs, path::Path};

use sealstore_client::{Client, Error};
use sealstore_tests::{
    Running, Site,
    data::{edited, random},
    restored,
};

use super::{
    super::{History, assert_restores},
    assert_clean, start, still_site, until,
};

/// Backs up versions that build on one another.
async fn add_versions(client: &Client, all: &mut History, count: usize) {
    for _ in 0..count {
        let seed = all.len() as u64;
        let data = all.last().map_or_else(|| random(1, 300_000), |it| edited(seed, &it.1, 30_000));
        all.push((client.backup("data", &data[..]).await.unwrap(), data));
    }
}

/// Deletes a log entry or a key header, and its spare.
pub(super) fn lose(site: &Site, file: &Path) {
    let spares = site.files("store/spares");
    let spare = spares.iter().find(|spare| spare.file_name() == file.file_name()).unwrap();
    [file, spare].into_iter().for_each(|file| fs::remove_file(file).unwrap());
}

/// Starts on what a crash would leave at worst: no index, and no checkpoint.
async fn crash(site: &Site, running: Running) -> (Running, Client) {
    running.stop().await;
    for folder in ["store/index", "store/checkpoints"] {
        fs::remove_dir_all(site.path(folder)).ok();
    }
    start(site).await
}

async fn assert_whole(client: &Client, all: &History) {
    let expected: Vec<_> = all.iter().map(|(snapshot, _)| snapshot.clone()).collect();
    assert_eq!(client.snapshots().await.unwrap(), expected);
    assert_restores(client, all).await;
    assert_clean(client).await;
}

#[tokio::test]
async fn a_repair_writes_any_entry_anew_that_a_running_daemon_has_lost() {
    for place in 0..4 {
        let (site, mut all) = (still_site(), Vec::new());
        let (running, client) = start(&site).await;
        add_versions(&client, &mut all, 4).await;
        lose(&site, &site.files("store/log")[place]);
        assert!(matches!(client.check().await, Err(Error::LogDamaged)));
        // It would not open after a crash.
        assert!(matches!(client.backup("data", &b"more"[..]).await, Err(Error::Busy)));
        assert_restores(&client, &all).await;

        let report = client.repair().await.unwrap();
        assert!(report.log_was_rebuilt, "{report:?}");
        assert_eq!([report.unproven_entries, report.lost_chunks, report.incomplete_lists], [0; 3]);
        add_versions(&client, &mut all, 1).await;
        let (_running, client) = crash(&site, running).await;
        assert_whole(&client, &all).await;
    }
}

#[tokio::test]
async fn a_daemon_writes_its_whole_log_and_its_key_header_anew_by_itself() {
    let (site, mut all) = (Site::default(), Vec::new());
    let (running, client) = start(&site).await;
    let web = running.enrol("web").await;
    add_versions(&client, &mut all, 3).await;
    site.files("store/log").iter().for_each(|entry| lose(&site, entry));
    lose(&site, &site.path("store/keys/header-00000001"));
    until(async || client.upload().await.is_ok()).await;
    add_versions(&client, &mut all, 1).await;
    let (running, client) = crash(&site, running).await;
    assert_whole(&client, &all).await;
    running.connect(&web).await;
}

#[tokio::test]
async fn a_gap_that_a_checkpoint_covers_is_closed_without_the_owner() {
    let (site, mut all) = (Site::default(), Vec::new());
    let (running, client) = start(&site).await;
    add_versions(&client, &mut all, 3).await;
    running.enrol("web").await;
    running.stop().await;
    lose(&site, &site.files("store/log")[1]);
    let (running, client) = start(&site).await;
    assert_restores(&client, &all).await;
    until(async || client.upload().await.is_ok()).await;
    let (_running, client) = crash(&site, running).await;
    assert_whole(&client, &all).await;
}

#[tokio::test]
async fn the_owner_gets_every_snapshot_back_from_a_closed_store_with_a_gap() {
    let (site, mut all) = (still_site(), Vec::new());
    let (running, client) = start(&site).await;
    add_versions(&client, &mut all, 4).await;
    running.stop().await;
    site.copy("store", &site.path("pristine"));
    for (place, has_index) in (0..3).flat_map(|place| [(place, true), (place, false)]) {
        site.copy("pristine", &site.path("store"));
        lose(&site, &site.files("store/log")[place]);
        if !has_index {
            fs::remove_dir_all(site.path("store/index")).unwrap();
        }
        let running = site.start().await;
        let client = running.owner().await.client().await.unwrap();
        assert!(matches!(client.snapshots().await, Err(Error::LogDamaged)));
        assert!(matches!(client.gc().await, Err(Error::LogDamaged)));

        let report = client.repair().await.unwrap();
        let nameless = u64::from(!has_index);
        assert_eq!(
            [report.unproven_entries, report.incomplete_lists, report.recovered_snapshots],
            [1, nameless, nameless],
            "entry {place}: {report:?}"
        );
        client.gc().now(true).max_waste_percent(0).await.unwrap();
        let (running, client) = crash(&site, running).await;
        let (listed, mut expected) = (client.snapshots().await.unwrap(), all.clone());
        if let Some(recovered) = listed.iter().find(|snapshot| snapshot.is_recovered()) {
            expected[place].0 = recovered.clone();
        }
        assert_eq!(listed.len(), 4);
        assert_restores(&client, &expected).await;
        assert_clean(&client).await;
        let totals = client.stats().await.unwrap().store.unwrap();
        assert_eq!(totals.containers, site.files("store/containers").len() as u64);
        running.stop().await;
    }
}

#[tokio::test]
async fn losing_an_entry_lets_no_tenant_in_and_undoes_no_revocation() {
    let site = Site::default();
    let (running, _) = start(&site).await;
    let (former, web) = (running.enrol("former").await, running.enrol("web").await);
    let owner = running.owner().await;
    owner.edit_policy(|policy| policy.revoke(former.public_key().id())).await.unwrap();
    let revocation = site.files("store/log").pop().unwrap();
    let client = running.connect(&web).await;
    client.backup("first", &b"first"[..]).await.unwrap();
    let backup = site.files("store/log").pop().unwrap();
    client.backup("second", &b"second"[..]).await.unwrap();
    running.stop().await;
    [revocation, backup].iter().for_each(|entry| lose(&site, entry));
    fs::remove_dir_all(site.path("store/index")).unwrap();

    let running = site.start().await;
    let refused = running.connect(&web).await.stats().await;
    assert!(matches!(refused, Err(Error::LogDamaged)), "{refused:?}");
    running.owner().await.client().await.unwrap().repair().await.unwrap();
    let revoked = Client::connect(&running.url, &former, Running::options()).await;
    assert!(matches!(revoked, Err(Error::UnknownIdentity)));
    let client = running.connect(&web).await;
    assert_eq!(restored(&client, "second").await.unwrap(), b"second");
    let listed = client.snapshots().await.unwrap();
    let first = listed.iter().find(|snapshot| snapshot.is_recovered()).unwrap();
    assert_eq!(restored(&client, first.id).await.unwrap(), b"first");
}
