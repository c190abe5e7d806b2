//! Healing from a snapshot that is damaged itself, or was a moment ago. One pass has to do it all,
//! since the retention rules that follow would forget what it leaves damaged.

use std::{fs, path::PathBuf};

use sealstore_client::{Client, Description, Rule, Snapshot};
use sealstore_tests::{
    Site,
    data::{MIB, edited, random},
};

use super::{
    super::assert_restores, damaged_count, destroy, lost_ranges, restart, start, still_site,
};

/// Also returns the largest container that the backup has added.
async fn back_up(
    site: &Site,
    client: &Client,
    description: impl Into<Description>,
    data: &[u8],
) -> (Snapshot, PathBuf) {
    let before = site.files("store/containers");
    let snapshot = client.backup(description, data).await.unwrap();
    let added = site.files("store/containers").into_iter().filter(|it| !before.contains(it));
    (snapshot, added.max_by_key(|it| it.metadata().unwrap().len()).unwrap())
}

#[tokio::test]
async fn a_snapshot_that_has_just_been_healed_heals_the_next_before_any_rule_judges() {
    for is_repair in [true, false] {
        let site = still_site();
        let (running, client) = start(&site).await;
        let (data, incomplete) = (random(1, 2 * MIB), Description::new("db").incomplete(true));
        let (first, container) = back_up(&site, &client, "db", &data).await;
        fs::remove_file(container).unwrap();
        let (_, container) = back_up(&site, &client, incomplete.clone(), &data).await;
        destroy(&container, 50..70);
        client.check().await.unwrap();
        // It has the chunks that the second lacks, and no leaf in common with the first.
        client.backup(incomplete, &data[MIB / 2..]).await.unwrap();

        let (running, client) = restart(&site, running).await;
        if is_repair {
            assert_eq!(client.repair().await.unwrap().damaged_snapshots, 0);
        } else {
            let owner = running.owner().await;
            owner.edit_policy(|it| it.set_retention("local", &[Rule::Last(1)])).await.unwrap();
            assert_eq!(client.gc().await.unwrap().forgotten_snapshots, 1);
        }
        assert_restores(&client, &[(first, data)]).await;
    }
}

#[tokio::test]
async fn a_snapshot_that_stays_damaged_heals_another_with_its_sound_parts() {
    let site = still_site();
    let (running, client) = start(&site).await;
    let data = random(1, 2 * MIB);
    let (first, container) = back_up(&site, &client, "db", &data).await;
    fs::remove_file(container).unwrap();
    let (second, container) = back_up(&site, &client, "db", &data).await;
    destroy(&container, 50..70);

    let (_running, client) = restart(&site, running).await;
    assert_eq!(client.repair().await.unwrap().damaged_snapshots, 2);
    let lost = lost_ranges(&client, &second, &data).await;
    assert!(matches!(&lost[..], [range] if range.end - range.start < MIB as u64), "{lost:?}");
    assert_eq!(lost_ranges(&client, &first, &data).await, lost);
}

#[tokio::test]
async fn a_file_that_is_put_back_heals_the_twins_of_its_chunks_in_the_same_repair() {
    let site = still_site();
    let (running, client) = start(&site).await;
    let base = random(1, 2 * MIB);
    let data = edited(1, &base, 20_000);
    let (_, doomed) = back_up(&site, &client, "base", &base).await;
    let deltas = client.backup("deltas", &data[..]).await.unwrap();
    destroy(&doomed, 30..70);
    client.repair().await.unwrap();
    let (_, twins) = back_up(&site, &client, "twins", &data).await;
    fs::rename(&twins, site.path("elsewhere")).unwrap();
    let (running, client) = restart(&site, running).await;
    client.repair().await.unwrap();
    assert_eq!(damaged_count(&client).await, 3);

    fs::rename(site.path("elsewhere"), &twins).unwrap();
    assert_eq!(client.repair().await.unwrap().damaged_snapshots, 1);
    assert_eq!(client.repair().await.unwrap().healed_chunks, 0);
    let (_running, client) = restart(&site, running).await;
    assert_restores(&client, &[(deltas, data)]).await;
}
