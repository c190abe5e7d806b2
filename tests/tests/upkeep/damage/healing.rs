//! What follows a repair.

use std::fs;

use sealstore_client::Error;
use sealstore_proto::internal::{HostFailure, host_reply::Reply, host_request::Call};
use sealstore_tests::{
    boundary::{Tap, edit_reply},
    data::{MIB, random},
    restored,
};

use super::{
    super::{append, assert_restores, history, ids},
    assert_check_is_exact, assert_clean, back_up_in_tiny_chunks, damaged_count, destroy,
    gaps::lose,
    restart, start, still_site,
};

#[tokio::test]
async fn the_next_backup_heals_old_snapshots_for_good() {
    let site = still_site();
    let (running, client) = start(&site).await;
    let all = history(&client, 4, 3 * MIB, 30_000).await;
    // Twice, so that its chunks are among the frequent ones.
    client.forget(&[client.backup("twice", &all[0].1[..]).await.unwrap().id]).await.unwrap();
    destroy(&site.largest_container(), 50..65);
    let report = client.repair().await.unwrap();
    assert!(report.damaged_snapshots == 4 && report.lost_chunks > 0, "{report:?}");
    assert_eq!(damaged_count(&client).await, 4);
    let mut upload = client.upload().await.unwrap();
    assert!(!upload.can_copy_from(all[0].0.id).await.unwrap());
    upload.copy(all[0].0.id, 0..10).await.unwrap();
    assert!(matches!(upload.commit("copy").await, Err(Error::SnapshotNotFound)));

    // Another tenant's will do, and the deltas of later versions come back with their bases.
    let other = running.enrol("other").await;
    let again = running.connect(&other).await.backup("again", &all[0].1[..]).await.unwrap();
    let (running, client) = restart(&site, running).await;
    let other = running.connect(&other).await;
    assert!(restored(&other, again.id).await.unwrap() == all[0].1);
    assert_restores(&client, &all).await;
    assert_eq!(client.check().await.unwrap().damaged_snapshots, 0);

    other.forget(&[again.id]).await.unwrap();
    client.gc().now(true).await.unwrap();
    let (_running, client) = restart(&site, running).await;
    assert_restores(&client, &all).await;
    assert_eq!(damaged_count(&client).await, 0);
    assert_clean(&client).await;
}

#[tokio::test]
async fn gc_keeps_the_twin_of_a_lost_chunk_without_room_to_heal_or_an_index_to_ask() {
    let (site, tap) = (still_site(), Tap::deaf());
    let running = site.start_with(tap.install(site.options())).await;
    let client = running.owner().await.client().await.unwrap();
    let all = history(&client, 1, 2 * MIB, 30_000).await;
    destroy(&site.largest_container(), 50..70);
    client.repair().await.unwrap();
    client.forget(&[client.backup("again", &all[0].1[..]).await.unwrap().id]).await.unwrap();
    tap.tamper(Some(Box::new(|call, reply| match call {
        Call::Create(new) if new.objects.iter().all(|object| !object.leaves_reserve) => {}
        Call::Create(_) => {
            edit_reply(reply, |it| *it = Reply::Failure(HostFailure::DiskFull.into()))
        }
        Call::FindTags(_) => edit_reply(reply, |it| *it = Reply::Failure(HostFailure::Io.into())),
        _ => {}
    })));
    assert_eq!(client.gc().now(true).await.unwrap().purged_snapshots, 1);
    tap.tamper(None);
    assert!(client.repair().await.unwrap().healed_chunks > 0);
    assert_restores(&client, &all).await;
    assert_clean(&client).await;
}

#[tokio::test]
async fn what_is_lost_stays_known_through_upkeep_and_rebuilt_indexes() {
    let site = still_site();
    let (running, client) = start(&site).await;
    let all = history(&client, 5, 2 * MIB, 30_000).await;
    destroy(&site.largest_container(), 50..70);
    // It would have to fold what it cannot read.
    client.forget(&ids(&all[..2])).await.unwrap();
    let (running, client) = restart(&site, running).await;
    client.gc().now(true).await.unwrap();

    let lost = assert_check_is_exact(&client, &all[2..]).await;
    client.optimize().await.unwrap();
    client.gc().now(true).max_waste_percent(0).await.unwrap();
    running.stop().await;
    fs::remove_dir_all(site.path("store/index")).unwrap();
    fs::remove_dir_all(site.path("store/checkpoints")).unwrap();
    let (_running, client) = start(&site).await;
    assert_eq!(assert_check_is_exact(&client, &all[2..]).await, lost);
    assert_eq!(damaged_count(&client).await, 3);

    let again = client.backup("data", &all[4].1[..]).await.unwrap();
    assert_restores(&client, &[(again, all[4].1.clone()), all[4].clone()]).await;
    assert!(client.repair().await.unwrap().healed_chunks > 0);
    client.forget(&ids(&all[2..4])).await.unwrap();
    client.gc().now(true).await.unwrap();
    assert_clean(&client).await;
}

#[tokio::test]
async fn a_repair_gives_up_nothing_so_a_file_can_be_put_back() {
    let site = still_site();
    let (running, client) = start(&site).await;
    let all = history(&client, 3, MIB, 30_000).await;
    let container = site.largest_container();
    fs::rename(&container, site.path("elsewhere")).unwrap();
    let (running, client) = restart(&site, running).await;
    // It has freed nothing that only the missing file leads to.
    assert!(client.gc().now(true).await.unwrap().waits_for_losses);
    assert_eq!(client.repair().await.unwrap().damaged_snapshots, 3);
    let report = client.gc().await.unwrap();
    assert!(report.waits_for_losses && report.dropped_chunks == 0, "{report:?}");

    fs::rename(site.path("elsewhere"), &container).unwrap();
    assert_restores(&client, &all).await;
    let report = client.repair().await.unwrap();
    assert!(report.healed_chunks > 0 && report.lost_chunks == 0, "{report:?}");
    let (_running, client) = restart(&site, running).await;
    assert_eq!(damaged_count(&client).await, 0);
    assert_clean(&client).await;
}

#[tokio::test]
async fn after_a_repair_gc_waits_for_a_lost_file_until_the_undo_period_ends_or_the_owner_gives_up()
{
    for gives_up in [true, false] {
        let (site, tap) = (still_site(), Tap::deaf());
        let running = site.start_with(tap.install(site.options())).await;
        let client = running.owner().await.client().await.unwrap();
        history(&client, 3, MIB, 30_000).await;
        fs::remove_file(site.largest_container()).unwrap();
        client.repair().await.unwrap();
        tap.set_clock(13 * 24 * 3600);
        // A repair that finds no new loss does not start the wait again, even if it rebuilds the log.
        lose(&site, &site.files("store/log")[1]);
        client.repair().await.unwrap();
        let for_one = client.gc().give_up_lost(true).only_own_tenant(true).await;
        assert!(matches!(for_one, Err(Error::InvalidInput(_))), "{for_one:?}");
        assert!(!client.gc().give_up_lost(true).dry_run(true).await.unwrap().waits_for_losses);
        assert!(client.gc().now(true).await.unwrap().waits_for_losses);
        if !gives_up {
            tap.set_clock(15 * 24 * 3600);
        }
        let report = client.gc().give_up_lost(gives_up).await.unwrap();
        assert!(!report.waits_for_losses && report.dropped_chunks > 0, "{report:?}");
        assert!(!client.gc().await.unwrap().waits_for_losses);
    }
}

#[tokio::test]
async fn forgetting_the_snapshots_of_a_lost_container_leaves_a_clean_store() {
    let site = still_site();
    let (running, client) = start(&site).await;
    let all = history(&client, 3, MIB, 30_000).await;
    fs::remove_file(site.largest_container()).unwrap();
    let (_running, client) = restart(&site, running).await;
    client.repair().await.unwrap();
    let fresh = vec![(client.backup("data", &all[2].1[..]).await.unwrap(), all[2].1.clone())];
    assert_restores(&client, &fresh).await;

    client.forget(&ids(&all)).await.unwrap();
    client.gc().now(true).max_waste_percent(0).await.unwrap();
    assert_clean(&client).await;
    assert_restores(&client, &fresh).await;
    let named = client.stats().await.unwrap().store.unwrap().containers;
    assert_eq!(site.files("store/containers").len() as u64, named);
}

#[tokio::test]
async fn an_upload_that_may_refer_to_what_a_repair_finds_lost_is_not_acknowledged() {
    let site = still_site();
    let (_running, client) = start(&site).await;
    let data = random(1, 2 * MIB);
    client.backup("data", &data[..]).await.unwrap();
    let (mut spared, mut hit) = (client.upload().await.unwrap(), client.upload().await.unwrap());
    append(&mut spared, b"beside a repair that finds nothing").await;
    assert!(client.repair().await.unwrap().is_clean());
    spared.commit("spared").await.unwrap();

    append(&mut hit, &data).await;
    destroy(&site.largest_container(), 40..60);
    client.repair().await.unwrap();
    assert!(matches!(hit.commit("hit").await, Err(Error::Conflict)));
}

#[tokio::test]
async fn a_backup_heals_a_lost_node_and_all_its_chunks_after_the_log_was_written_anew() {
    let site = still_site();
    let (running, client) = start(&site).await;
    // With these lengths, the damage below ends among the nodes of some container. They lie
    // between its data and its table.
    let mut all = Vec::new();
    for chunks in (2900..3100).step_by(20) {
        let data = random(chunks, 16 * chunks as usize);
        all.push((back_up_in_tiny_chunks(&client, &data).await, data));
    }
    let (running, client) = restart(&site, running).await;
    for container in site.files("store/containers") {
        let mut bytes = fs::read(&container).unwrap();
        bytes[4096..12 * 4096].fill(0);
        fs::write(container, bytes).unwrap();
    }
    assert_eq!(client.repair().await.unwrap().damaged_snapshots, 10);
    lose(&site, &site.files("store/log")[2]);
    client.repair().await.unwrap();
    for (_, data) in &all {
        back_up_in_tiny_chunks(&client, data).await;
    }
    assert_eq!(client.repair().await.unwrap().lost_chunks, 0);
    let (_running, client) = restart(&site, running).await;
    assert_restores(&client, &all).await;
}
