//! A log that has lost entries.

use std::{fs, path::Path};

use sealstore_client::{Client, DiskOptions, Error, Part, Policy, Volume};
use sealstore_tests::{
    Running, Site,
    data::{edited, random},
    restored,
};

use super::{
    super::{History, append, assert_restores},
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
async fn a_daemon_that_has_written_nothing_yet_misses_the_last_entry_without_being_asked() {
    let (site, mut all) = (Site::default(), Vec::new());
    let (running, client) = start(&site).await;
    add_versions(&client, &mut all, 3).await;
    running.stop().await;
    let running = site.start().await;
    let entries = site.files("store/log");
    lose(&site, entries.last().unwrap());
    // Writing the log anew ends with deleting the old entries.
    until(async || !entries[0].exists()).await;
    let (_running, client) = crash(&site, running).await;
    assert_whole(&client, &all).await;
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
async fn a_store_opens_whole_if_a_checkpoint_covers_a_last_entry_that_cannot_be_read() {
    let (site, mut all) = (Site::default(), Vec::new());
    let (running, client) = start(&site).await;
    add_versions(&client, &mut all, 3).await;
    let web = running.enrol("web").await;
    running.stop().await;
    let last = site.files("store/log").pop().unwrap();
    let length = fs::metadata(&last).unwrap().len();
    lose(&site, &last);
    fs::write(&last, vec![0; length as usize]).unwrap();
    let (running, client) = start(&site).await;
    until(async || client.upload().await.is_ok()).await;
    let (running, client) = crash(&site, running).await;
    assert_whole(&client, &all).await;
    running.connect(&web).await.stats().await.unwrap();
}

#[tokio::test]
async fn a_gap_looks_like_no_rollback_to_clients_that_were_last_here_before_or_in_it() {
    let site = Site::default();
    let running = site.start().await;
    let (web, mut visitors) = (running.enrol("web").await, Vec::new());
    for _ in 0..20 {
        let visitor = running.connect(&web).await;
        visitor.backup("visit", &b"visit"[..]).await.unwrap();
        visitors.push(visitor);
    }
    // The next daemon starts from this change's checkpoint, and has applied no entry itself.
    running.enrol("checkpointed").await;
    running.stop().await;
    site.copy("store", &site.path("pristine"));
    let entries = site.files("store/log");
    let last = entries.len() - 1;
    // A visit moves a client's witness on, so each case has visitors of its own.
    for (case, lost) in [last..=last, 15..=15, 4..=18].into_iter().enumerate() {
        site.copy("pristine", &site.path("store"));
        let running = site.start().await;
        let owner = running.owner().await.client().await.unwrap();
        entries[lost.clone()].iter().for_each(|entry| lose(&site, entry));
        until(async || owner.upload().await.is_ok()).await;
        for visitor in visitors.iter().skip(case).step_by(3) {
            let listed = visitor.snapshots().await.map(|all| all.len());
            assert!(matches!(listed, Ok(20)), "without {lost:?}: {listed:?}");
        }
        running.stop().await;
    }
}

#[tokio::test]
async fn a_running_daemon_remembers_the_visits_that_a_lost_trail_proved() {
    let site = Site::default();
    let (running, client) = start(&site).await;
    let visitor = running.tenant("web").await;
    visitor.backup("visit", &b"visit"[..]).await.unwrap();
    // So many that only the trail names the visit, and no later entry or checkpoint.
    add_versions(&client, &mut Vec::new(), 16).await;
    // Erasing a snapshot has the log shortened.
    let junk = client.backup("junk", &b"junk"[..]).await.unwrap();
    client.forget(&[junk.id]).await.unwrap();
    let first = site.files("store/log").remove(0);
    client.gc().now(true).max_waste_percent(0).await.unwrap();
    assert!(!first.exists());
    site.files("store/log").iter().for_each(|entry| lose(&site, entry));
    until(async || client.upload().await.is_ok()).await;
    let _running = crash(&site, running).await;
    assert_eq!(visitor.snapshots().await.unwrap().len(), 1);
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

async fn write_and_delete(client: &Client, volume: &Volume, data: Vec<u8>) {
    let disk = client.open_volume(volume, DiskOptions::new("test")).await.unwrap();
    disk.write(0, data).await.unwrap();
    disk.close().await.unwrap();
    client.delete_volume(&client.volume(&volume.name).await.unwrap()).await.unwrap();
}

#[tokio::test]
async fn a_volume_that_a_gap_brought_back_can_be_deleted_and_brought_back_again() {
    let (site, data) = (still_site(), random(2, 1 << 16));
    let (running, client) = start(&site).await;
    let volume = client.create_volume("v", [Part::Zeros(data.len() as u64)]).await.unwrap();
    write_and_delete(&client, &volume, random(1, data.len())).await;
    let deletion = site.files("store/log").pop().unwrap();
    add_versions(&client, &mut Vec::new(), 1).await;
    running.stop().await;
    lose(&site, &deletion);
    let running = site.start().await;
    let client = running.owner().await.client().await.unwrap();
    client.repair().await.unwrap();
    client.gc().await.unwrap();

    write_and_delete(&client, &client.volume("v").await.unwrap(), data.clone()).await;
    for _ in 0..2 {
        assert!(!client.gc().max_waste_percent(0).await.unwrap().ledger_was_wrong);
    }
    let forgotten = client.forgotten_snapshots().await.unwrap();
    assert_eq!(forgotten.len(), 2);
    client.unforget(&[volume.id]).await.unwrap();
    // The earlier one is due, but a purge of its id would take the later.
    client.gc().now(true).await.unwrap();
    assert!(restored(&client, volume.id).await.unwrap() == data);
    assert_clean(&client).await;

    client.forget(&[volume.id]).await.unwrap();
    for (left, full) in [(1, false), (0, false), (0, true)] {
        assert!(!client.gc().now(true).full(full).await.unwrap().ledger_was_wrong);
        assert_eq!(client.forgotten_snapshots().await.unwrap().len(), left);
        assert_clean(&client).await;
    }
    running.stop().await;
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

#[tokio::test]
async fn a_lost_change_of_the_policy_shuts_every_identity_out_until_the_owner_signs_again() {
    let site = Site::default();
    let (running, client) = start(&site).await;
    let former = running.enrol("former").await;
    let revoke = |policy: &mut Policy| policy.revoke(former.public_key().id());
    running.owner().await.edit_policy(revoke).await.unwrap();
    let revocation = site.files("store/log").pop().unwrap();
    client.backup("later", &b"later"[..]).await.unwrap();
    running.stop().await;
    lose(&site, &revocation);
    fs::remove_file(site.files("store/checkpoints").pop().unwrap()).unwrap();

    let running = site.start().await;
    let client = running.owner().await.client().await.unwrap();
    assert!(client.repair().await.unwrap().is_policy_outdated);
    let (running, client) = crash(&site, running).await;
    assert!(matches!(running.connect(&former).await.stats().await, Err(Error::LogDamaged)));
    running.owner().await.edit_policy(revoke).await.unwrap();
    assert!(!client.status().await.unwrap().is_policy_outdated);
    running.tenant("new").await.stats().await.unwrap();
}

#[tokio::test]
async fn a_gap_hides_no_rollback_from_the_owner() {
    let site = still_site();
    let (running, client) = start(&site).await;
    add_versions(&client, &mut Vec::new(), 1).await;
    site.copy("store", &site.path("earlier"));
    add_versions(&client, &mut Vec::new(), 2).await;
    running.stop().await;
    site.copy("earlier", &site.path("store"));
    let (running, other) = start(&site).await;
    // So many that the checkpoint does not name the client's entry, which would settle it at once.
    add_versions(&other, &mut Vec::new(), 20).await;
    running.enrol("checkpointed").await;
    running.stop().await;
    site.files("store/log")[1..4].iter().for_each(|entry| lose(&site, entry));

    let _running = site.start().await;
    assert!(client.gc().await.is_err());
    assert!(client.repair().await.unwrap().log_was_rebuilt);
    assert!(matches!(client.snapshots().await, Err(Error::RolledBack)));
}

#[tokio::test]
async fn a_container_that_was_missing_along_with_its_entry_can_be_put_back() {
    let (site, mut all) = (Site::default(), Vec::new());
    let (running, client) = start(&site).await;
    add_versions(&client, &mut all, 1).await;
    let container = site.files("store/containers").remove(0);
    add_versions(&client, &mut all, 1).await;
    fs::rename(&container, site.path("elsewhere")).unwrap();
    lose(&site, &site.files("store/log")[0]);
    until(async || client.upload().await.is_ok()).await;
    assert!(client.gc().await.unwrap().waits_for_losses);

    fs::rename(site.path("elsewhere"), &container).unwrap();
    client.gc().await.unwrap();
    let (_running, client) = crash(&site, running).await;
    assert_whole(&client, &all).await;
}

#[tokio::test]
async fn the_backups_in_a_lost_end_of_the_log_outlast_gc_until_the_owner_recovers_them() {
    for kept in [0, 2] {
        let (site, mut all) = (Site::default(), Vec::new());
        let (running, client) = start(&site).await;
        add_versions(&client, &mut all, 3).await;
        running.stop().await;
        site.files("store/log")[kept..].iter().for_each(|entry| lose(&site, entry));

        let (running, client) = start(&site).await;
        assert!(client.gc().now(true).await.unwrap().waits_for_losses);
        let (running, client) = crash(&site, running).await;
        assert!(client.status().await.unwrap().has_unrepaired_damage);
        assert!(!client.check().await.unwrap().is_clean());
        assert_eq!(client.repair().await.unwrap().recovered_snapshots as usize, 3 - kept);
        assert!(!client.gc().now(true).await.unwrap().waits_for_losses);
        assert!(!client.status().await.unwrap().has_unrepaired_damage);
        let mut contents = Vec::new();
        for snapshot in client.snapshots().await.unwrap() {
            contents.push(restored(&client, snapshot.id).await.unwrap());
        }
        assert!(contents.len() == 3 && all.iter().all(|(_, data)| contents.contains(data)));
        assert_clean(&client).await;
        running.stop().await;
    }
}

#[tokio::test]
async fn a_backup_that_finds_a_gap_as_it_commits_is_acknowledged_only_once_that_is_closed() {
    let (site, mut all) = (Site::default(), Vec::new());
    let (_running, client) = start(&site).await;
    add_versions(&client, &mut all, 2).await;
    let mut upload = client.upload().await.unwrap();
    append(&mut upload, b"last").await;
    lose(&site, &site.files("store/log")[0]);
    all.push((upload.commit("data").await.unwrap(), b"last".into()));

    let mut crashed = Site::default();
    crashed.key = site.key.clone();
    for folder in ["home", "store/keys", "store/log", "store/spares", "store/containers"] {
        site.copy(folder, &crashed.path(folder));
    }
    fs::copy(site.path("store/sealstore.format"), crashed.path("store/sealstore.format")).unwrap();
    let (_running, client) = start(&crashed).await;
    assert_whole(&client, &all).await;
}
