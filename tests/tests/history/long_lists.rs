//! Lists that do not fit in one entry of the log.

use std::{fs, path::PathBuf};

use sealstore_client::{Client, Description, Snapshot, TagEdit};
use sealstore_proto::v1::{Collect, upkeep::Task};
use sealstore_tests::{Site, boundary::Tap, restored};

use super::{back_up, purge, tags};

/// Each takes 20 KB to describe, so these fill three entries.
const SNAPSHOTS: usize = 130;

async fn fill(client: &Client) -> Vec<Snapshot> {
    let (tags, mut all) = (Vec::from_iter((0..64).map(|it| format!("{it:0255}"))), Vec::new());
    for number in 0..SNAPSHOTS {
        let description = Description::new(format!("{number:04000}")).tags(tags.clone());
        all.push(client.backup(description, number.to_string().as_bytes()).await.unwrap());
    }
    all
}

fn erasing_gc() -> Option<Task> {
    Some(Task::Collect(Collect { max_waste_percent: Some(0), ..Default::default() }))
}

fn drop_caches(site: &Site) {
    for cache in ["store/index", "store/checkpoints"] {
        fs::remove_dir_all(site.path(cache)).ok();
    }
}

fn entries(site: &Site) -> Vec<PathBuf> {
    site.files("store/log")
}

/// The entries that hold a full part of a list.
fn long_entries(site: &Site) -> Vec<PathBuf> {
    entries(site).into_iter().filter(|it| it.metadata().unwrap().len() > 1 << 20).collect()
}

#[tokio::test]
async fn a_long_list_that_never_holds_still_is_restated_with_every_change() {
    let (site, tap) = (Site::in_memory(), Tap::deaf());
    let running = site.start_with(tap.install(site.options())).await;
    let client = running.tenant("web").await;
    let mut all = fill(&client).await;
    client.forget(&[all.remove(0).id]).await.unwrap();
    let (first, mut forgotten) = (entries(&site).remove(0), Vec::new());

    let mut has_ended = tap.step_upkeep(erasing_gc(), 100).unwrap();
    while !has_ended {
        // Until the list is being restated, a change would only put the purge off.
        if !long_entries(&site).is_empty() {
            forgotten.push(all.remove(0).id);
            client.forget(&forgotten[forgotten.len() - 1..]).await.unwrap();
            client.edit_tags(&[all[0].id], &TagEdit::set(tags("next"))).await.unwrap();
            all[0].tags = tags("next");
            all.push(back_up(&client, "more", "").await);
            assert!(client.snapshots().await.unwrap() == all);
        }
        has_ended = tap.step_upkeep(None, 0).unwrap();
    }
    assert!(!first.exists() && forgotten.len() >= 2 && long_entries(&site).len() == 2);
    running.stop().await;

    drop_caches(&site);
    let running = site.start_with(tap.install(site.options())).await;
    assert!(client.snapshots().await.unwrap() == all);
    let stats = client.stats().await.unwrap();
    let bytes = all.iter().map(|it| it.size).sum();
    assert_eq!((stats.snapshots, stats.logical_bytes), (all.len() as u64, bytes));
    client.unforget(&forgotten).await.unwrap();
    assert_eq!(restored(&client, forgotten[0]).await.unwrap(), b"1");
    running.stop().await;
}

#[tokio::test]
async fn a_stop_between_the_parts_of_a_list_leaves_it_whole_and_repairable() {
    let (site, tap) = (Site::in_memory(), Tap::deaf());
    let mut running = site.start_with(tap.install(site.options())).await;
    let client = running.tenant("web").await;
    let mut all = fill(&client).await;
    for parts in [1, 3] {
        client.forget(&[all.remove(0).id]).await.unwrap();
        tap.step_upkeep(erasing_gc(), 100 * parts as i64).unwrap();
        while long_entries(&site).len() < parts {
            assert!(!tap.step_upkeep(None, 0).unwrap());
        }
        running.stop().await;
        drop_caches(&site);
        running = site.start_with(tap.install(site.options())).await;
        all.push(back_up(&client, "more", "").await);
        assert!(client.snapshots().await.unwrap() == all);
    }

    // The catalog has both chains that were given up, and the repair must take neither for the list.
    let lost = entries(&site).remove(20);
    fs::remove_file(lost.to_str().unwrap().replace("/log/", "/spares/")).unwrap();
    fs::remove_file(lost).unwrap();
    let owner = running.owner().await.client().await.unwrap();
    let report = owner.repair().await.unwrap();
    assert_eq!((report.incomplete_lists, report.recovered_snapshots), (0, 0));
    assert!(entries(&site).len() < 20 && client.snapshots().await.unwrap() == all);

    client.forget(&[all.remove(0).id]).await.unwrap();
    purge(&running).await;
    assert!(client.snapshots().await.unwrap() == all && owner.check().await.unwrap().is_clean());
    running.stop().await;
}

#[tokio::test]
async fn a_lost_part_of_a_list_loses_only_the_names_in_it() {
    let site = Site::in_memory();
    let running = site.start().await;
    let client = running.tenant("web").await;
    let mut all = fill(&client).await;
    client.forget(&[all.remove(0).id]).await.unwrap();
    purge(&running).await;
    running.stop().await;

    let lost = long_entries(&site).remove(1);
    fs::remove_file(lost.to_str().unwrap().replace("/log/", "/spares/")).unwrap();
    fs::remove_file(lost).unwrap();
    drop_caches(&site);
    let running = site.start().await;
    let report = running.owner().await.client().await.unwrap().repair().await.unwrap();
    let listed = client.snapshots().await.unwrap();
    let named = listed.iter().filter(|it| all.contains(it)).count();
    assert_eq!((report.incomplete_lists, listed.len()), (1, all.len()));
    assert!(named > all.len() / 2 && named + report.recovered_snapshots as usize == all.len());
    running.stop().await;
}
