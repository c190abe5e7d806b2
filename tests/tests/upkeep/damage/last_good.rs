//! A forgotten snapshot that turns out to be the last good one of its name.

use std::fs;

use sealstore_client::{Client, Description, Rule, SnapshotId};
use sealstore_tests::{
    boundary::Tap,
    data::{MIB, random},
    restored,
};

use super::{start, still_site};

const MONTH: i64 = 30 * 24 * 3600;

async fn back_up_incomplete(client: &Client) -> SnapshotId {
    let description = Description::new("db").incomplete(true);
    client.backup(description, &b"a part"[..]).await.unwrap().id
}

async fn forgotten(client: &Client) -> Vec<SnapshotId> {
    client.forgotten_snapshots().await.unwrap().iter().map(|it| it.id).collect()
}

#[tokio::test]
async fn gc_keeps_a_forgotten_snapshot_while_damage_makes_it_the_last_good_one() {
    let (site, tap) = (still_site(), Tap::deaf());
    let running = site.start_with(tap.install(site.options())).await;
    let client = running.owner().await.client().await.unwrap();
    let mut old = Vec::new();
    for (name, content) in [("db", "oldest"), ("db", "old"), ("other", "other")] {
        old.push(client.backup(name, content.as_bytes()).await.unwrap().id);
    }
    client.backup("db", &random(1, MIB)[..]).await.unwrap();
    client.forget(&old).await.unwrap();
    fs::remove_file(site.largest_container()).unwrap();
    tap.set_clock(MONTH);
    assert_eq!(client.gc().await.unwrap().purged_snapshots, 2);
    assert_eq!(client.forgotten_snapshots().await.unwrap()[0].id, old[1]);
    client.backup("db", &b"new"[..]).await.unwrap();
    assert_eq!(client.gc().await.unwrap().purged_snapshots, 1);
}

#[tokio::test]
async fn what_a_rule_forgot_stays_once_the_snapshot_that_displaced_it_has_expired_as_damaged() {
    for is_at_server in [true, false] {
        let (site, tap) = (still_site(), Tap::deaf());
        let running = site.start_with(tap.install(site.options())).await;
        let owner = running.owner().await;
        let client = owner.client().await.unwrap();
        let expire = async |id| {
            if is_at_server {
                assert_eq!(client.gc().await.unwrap().forgotten_snapshots, 1);
            } else {
                client.gc().await.unwrap();
                client.expire(&[id]).await.unwrap();
            }
        };
        if is_at_server {
            owner.edit_policy(|it| it.set_retention("local", &[Rule::Last(1)])).await.unwrap();
        }
        let good = client.backup("db", &b"good"[..]).await.unwrap().id;
        let doomed = client.backup("db", &random(1, MIB)[..]).await.unwrap().id;
        expire(good).await;
        fs::remove_file(site.largest_container()).unwrap();
        back_up_incomplete(&client).await;
        expire(doomed).await;

        client.repair().await.unwrap();
        tap.set_clock(MONTH);
        // This shortens the log, and so writes the record of the forgetting anew.
        assert_eq!(client.gc().max_waste_percent(0).await.unwrap().purged_snapshots, 1);
        let report = client.gc().await.unwrap();
        assert_eq!((report.purged_snapshots, report.last_good_snapshots), (0, 1));
        assert_eq!(forgotten(&client).await, [good]);
        client.unforget(&[good]).await.unwrap();
        assert_eq!(restored(&client, good).await.unwrap(), b"good");
    }
}

#[tokio::test]
async fn what_a_rule_forgot_as_damaged_stays_once_it_is_healed_until_a_complete_one_arrives() {
    let (site, tap) = (still_site(), Tap::deaf());
    let running = site.start_with(tap.install(site.options())).await;
    let client = running.owner().await.client().await.unwrap();
    let healed = client.backup("db", &random(1, MIB)[..]).await.unwrap().id;
    let container = site.largest_container();
    fs::rename(&container, site.path("elsewhere")).unwrap();
    client.repair().await.unwrap();
    assert!(!client.status().await.unwrap().has_unrepaired_damage);
    back_up_incomplete(&client).await;
    client.expire(&[healed]).await.unwrap();

    fs::rename(site.path("elsewhere"), &container).unwrap();
    tap.set_clock(MONTH);
    assert_eq!(client.gc().await.unwrap().purged_snapshots, 0);
    client.backup("db", &b"new"[..]).await.unwrap();
    assert_eq!(client.gc().await.unwrap().purged_snapshots, 1);
}

#[tokio::test]
async fn what_a_person_forgot_beside_an_incomplete_snapshot_or_with_all_its_job_is_purged() {
    let (site, tap) = (still_site(), Tap::deaf());
    let running = site.start_with(tap.install(site.options())).await;
    let client = running.owner().await.client().await.unwrap();
    let older = client.backup("db", &b"the same secret"[..]).await.unwrap().id;
    let unwanted = client.backup("db", &b"a secret"[..]).await.unwrap().id;
    back_up_incomplete(&client).await;
    let expired = client.backup("ended", &b"first"[..]).await.unwrap().id;
    let last = client.backup("ended", &b"last"[..]).await.unwrap().id;
    client.expire(&[older, expired]).await.unwrap();
    client.forget(&[unwanted, last]).await.unwrap();
    tap.set_clock(MONTH);
    assert_eq!(client.gc().await.unwrap().purged_snapshots, 4);
}

#[tokio::test]
async fn what_a_rule_forgot_outlasts_gc_now_and_its_damaged_successor_until_a_person_forgets_it() {
    let site = still_site();
    let (_running, client) = start(&site).await;
    let good = client.backup("db", &b"good"[..]).await.unwrap().id;
    let doomed = client.backup("db", &random(1, MIB)[..]).await.unwrap().id;
    client.expire(&[good]).await.unwrap();
    fs::remove_file(site.largest_container()).unwrap();
    assert_eq!(client.gc().now(true).await.unwrap().purged_snapshots, 0);
    client.forget(&[doomed]).await.unwrap();
    for purged in [1, 0] {
        let report = client.gc().now(true).await.unwrap();
        assert_eq!((report.purged_snapshots, report.last_good_snapshots), (purged, 1));
    }
    client.unforget(&[good]).await.unwrap();
    assert_eq!(restored(&client, good).await.unwrap(), b"good");
    client.forget(&[good]).await.unwrap();
    assert_eq!(client.gc().now(true).await.unwrap().purged_snapshots, 1);
}
