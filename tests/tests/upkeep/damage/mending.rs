//! What the store does about damage without anyone asking.

use std::{fs, thread, time::Duration};

use sealstore_client::Error;
use sealstore_proto::internal::{HostFailure, host_reply::Reply, host_request::Call};
use sealstore_server::ByteSize;
use sealstore_tests::{
    Site,
    boundary::{Tap, edit_reply},
    data::{MIB, edited, random},
    restored,
};
use tokio::sync::oneshot;

use super::{
    super::{History, append, assert_restores, history, wait_for_core},
    assert_clean, back_up_in_tiny_chunks, damaged_count, destroy, restart, start, still_site,
    until,
};

/// Makes one backup, and stops the daemon.
async fn fill_several_containers(site: &Site) -> History {
    let (running, client) = start(site).await;
    let data = random(1, 10 * MIB);
    let all = vec![(client.backup("data", &data[..]).await.unwrap(), data)];
    running.stop().await;
    all
}

#[tokio::test]
async fn no_backup_builds_on_damage_that_a_read_or_a_check_has_met_before_a_restart() {
    for finder in ["restore", "check", "tenant's check"] {
        let site = still_site();
        let (running, owner) = start(&site).await;
        let identity = running.enrol("web").await;
        let all = history(&running.connect(&identity).await, 2, 2 * MIB, 100_000).await;
        drop(owner);
        destroy(&site.largest_container(), 50..70);
        let (running, owner) = restart(&site, running).await;
        let web = running.connect(&identity).await;
        match finder {
            "restore" => assert!(restored(&web, all[0].0.id).await.is_err()),
            "check" => assert!(!owner.check().await.unwrap().is_clean()),
            _ => assert!(!web.check().await.unwrap().is_clean()),
        }

        // No repair has run, so the note alone keeps duplicates, deltas and copies away.
        let (running, _) = restart(&site, running).await;
        let web = running.connect(&identity).await;
        let mut upload = web.upload().await.unwrap();
        assert!(!upload.can_copy_from(all[1].0.id).await.unwrap(), "{finder}");
        let mut unasked = web.upload().await.unwrap();
        unasked.copy(all[1].0.id, 0..all[1].0.size).await.unwrap();
        let refused = unasked.commit("copy").await;
        assert!(matches!(refused, Err(Error::Conflict | Error::SnapshotNotFound)), "{refused:?}");
        let mut fresh = Vec::new();
        for data in [edited(7, &all[1].1, 20_000), all[0].1.clone()] {
            fresh.push((web.backup("data", &data[..]).await.unwrap(), data));
        }
        let (running, _) = restart(&site, running).await;
        let web = running.connect(&identity).await;
        assert_restores(&web, &fresh).await;
        assert_restores(&web, &all).await;
    }
}

#[tokio::test]
async fn a_daemon_repairs_what_its_scrubber_finds_and_the_next_backup_heals_it() {
    let mut site = Site::default();
    let (running, client) = start(&site).await;
    let all = history(&client, 2, 2 * MIB, 100_000).await;
    running.stop().await;
    destroy(&site.largest_container(), 50..70);
    site.settings.scrub_budget = Some(ByteSize::pib(1));
    let (running, client) = start(&site).await;
    until(async || damaged_count(&client).await == 2).await;

    client.backup("data", &all[0].1[..]).await.unwrap();
    until(async || damaged_count(&client).await == 0).await;
    let (_running, client) = restart(&site, running).await;
    assert_restores(&client, &all).await;
    assert_clean(&client).await;
}

#[tokio::test]
async fn a_daemon_misses_any_container_by_itself_and_the_same_backup_brings_it_back() {
    let site = Site::default();
    let all = fill_several_containers(&site).await;
    site.copy("store", &site.path("pristine"));
    let containers = site.files("store/containers");
    assert!(containers.len() >= 3);
    for container in containers {
        site.copy("pristine", &site.path("store"));
        fs::remove_file(container).unwrap();
        let (running, client) = start(&site).await;
        until(async || damaged_count(&client).await == 1).await;
        let again = client.backup("data", &all[0].1[..]).await.unwrap();
        assert!(restored(&client, again.id).await.unwrap() == all[0].1);
        until(async || damaged_count(&client).await == 0).await;
        client.forget(&[again.id]).await.unwrap();
        client.gc().now(true).await.unwrap();
        let (running, client) = restart(&site, running).await;
        assert_restores(&client, &all).await;
        assert_clean(&client).await;
        running.stop().await;
    }
}

#[tokio::test]
async fn a_container_that_goes_missing_during_a_backup_fails_its_commit() {
    let site = still_site();
    let (_running, client) = start(&site).await;
    let data = random(1, MIB);
    let first = client.backup("data", &data[..]).await.unwrap();
    let mut upload = client.upload().await.unwrap();
    assert!(upload.can_copy_from(first.id).await.unwrap());
    upload.copy(first.id, 0..first.size).await.unwrap();
    wait_for_core(&mut upload).await;
    fs::remove_file(site.largest_container()).unwrap();
    assert!(matches!(upload.commit("data").await, Err(Error::Conflict)));
    assert_eq!(client.snapshots().await.unwrap().len(), 1);
}

#[tokio::test]
async fn a_running_backup_outlives_its_source_and_damage_that_does_not_touch_it() {
    let site = still_site();
    let (running, client) = start(&site).await;
    client.backup("other", &random(2, 3 * MIB)[..]).await.unwrap();
    let data = random(1, MIB);
    let source = client.backup("data", &data[..]).await.unwrap();
    let (mut upload, more) = (client.upload().await.unwrap(), edited(1, &data, 50_000));
    assert!(upload.can_copy_from(source.id).await.unwrap());

    client.forget(&[source.id]).await.unwrap();
    assert_eq!(client.gc().now(true).max_waste_percent(0).await.unwrap().purged_snapshots, 1);
    upload.copy(source.id, 0..source.size).await.unwrap();
    append(&mut upload, &more).await;
    destroy(&site.largest_container(), 50..70);
    assert_eq!(client.repair().await.unwrap().damaged_snapshots, 1);
    let made = upload.commit("data").await.unwrap();
    let (_running, client) = restart(&site, running).await;
    assert_restores(&client, &[(made, [data, more].concat())]).await;
}

#[tokio::test]
async fn a_running_backup_learns_that_its_source_has_been_found_damaged() {
    let site = still_site();
    let (running, client) = start(&site).await;
    let data = random(1, 2 * MIB);
    let source = client.backup("data", &data[..]).await.unwrap();
    let mut upload = client.upload().await.unwrap();
    assert!(upload.verify_source(source.id).await.unwrap());
    destroy(&site.largest_container(), 50..70);
    client.repair().await.unwrap();
    assert!(!upload.can_copy_from(source.id).await.unwrap());
    append(&mut upload, &data).await;
    let made = upload.commit("data").await.unwrap();
    let (_running, client) = restart(&site, running).await;
    assert_restores(&client, &[(made, data)]).await;
}

#[tokio::test]
async fn gc_frees_nothing_that_a_missing_file_leads_to_and_the_daemon_sees_it_come_back() {
    let site = Site::default();
    let all = fill_several_containers(&site).await;
    for container in site.files("store/containers") {
        fs::rename(&container, site.path("elsewhere")).unwrap();
        let (running, client) = start(&site).await;
        let report = client.gc().now(true).max_waste_percent(0).await.unwrap();
        assert!(report.waits_for_losses && report.dropped_chunks == 0, "{report:?}");
        assert_eq!(damaged_count(&client).await, 1);
        running.stop().await;

        fs::rename(site.path("elsewhere"), &container).unwrap();
        let (running, client) = start(&site).await;
        until(async || damaged_count(&client).await == 0).await;
        assert_restores(&client, &all).await;
        running.stop().await;
    }
}

#[tokio::test]
async fn gc_says_that_damage_has_put_the_rules_off_and_still_purges() {
    let (site, tap) = (still_site(), Tap::deaf());
    let running = site.start_with(tap.install(site.options())).await;
    let identity = running.enrol("web").await;
    let web = running.connect(&identity).await;
    let all = history(&web, 3, 2 * MIB, 100_000).await;
    web.forget(&[all[1].0.id]).await.unwrap();
    let keep_one = [sealstore_client::Rule::Last(1)];
    running.owner().await.edit_policy(|it| it.set_retention("web", &keep_one)).await.unwrap();
    destroy(&site.largest_container(), 50..70);
    drop(web);
    running.stop().await;
    let running = site.start_with(tap.install(site.options())).await;
    let owner = running.owner().await.client().await.unwrap();
    assert!(restored(&running.connect(&identity).await, all[0].0.id).await.is_err());
    // The repair that comes before gc finds the disk full, so the damage still waits.
    let mut has_failed = false;
    tap.tamper(Some(Box::new(move |call, reply| {
        if matches!(call, Call::Create(_)) && !std::mem::replace(&mut has_failed, true) {
            edit_reply(reply, |reply| *reply = Reply::Failure(HostFailure::DiskFull.into()));
        }
    })));
    let report = owner.gc().now(true).await.unwrap();
    assert_eq!((report.put_off_tenants, report.forgotten_snapshots), (1, 0));
    assert_eq!((report.purged_snapshots, report.held_snapshots), (1, 0));
}

#[tokio::test]
async fn a_repair_does_not_dismiss_damage_that_is_met_after_it_has_passed() {
    let (site, tap) = (still_site(), Tap::deaf());
    let running = site.start_with(tap.install(site.options())).await;
    let client = running.owner().await.client().await.unwrap();
    history(&client, 1, 2 * MIB, 100_000).await;
    let (container, notes) = (site.largest_container(), site.path("store/suspects"));
    let id = u128::from_str_radix(container.file_name().unwrap().to_str().unwrap(), 16).unwrap();
    for seed in 0..40 {
        client.backup("later", &random(seed + 10, 100)[..]).await.unwrap();
    }
    // Once the repair has read the container, it goes bad, and a reader leaves its note.
    let (spoiled, is_spoiled) = oneshot::channel();
    let mut spoiled = Some(spoiled);
    tap.tamper(Some(Box::new(move |call, _| {
        let Call::Inspect(call) = call else { return };
        let is_meant = call.name.as_ref().unwrap().id == id.to_be_bytes()[..];
        match spoiled.take_if(|_| is_meant) {
            Some(spoiled) => {
                destroy(&container, 50..70);
                fs::create_dir_all(&notes).unwrap();
                fs::write(notes.join(format!("{id:032x}")), "").unwrap();
                spoiled.send(()).unwrap();
            }
            // So that the core hears of the note while the repair is still at work.
            None if spoiled.is_none() => thread::sleep(Duration::from_millis(50)),
            None => {}
        }
    })));
    let hear = async {
        is_spoiled.await.unwrap();
        client.status().await.unwrap();
    };
    tokio::join!(async { client.repair().await.unwrap() }, hear);
    let status = client.status().await.unwrap();
    assert!(status.has_unrepaired_damage || damaged_count(&client).await == 1);
}

#[tokio::test]
async fn the_same_backup_heals_any_stretch_of_a_container_and_any_set_of_containers() {
    let site = Site::in_memory();
    let all = fill_several_containers(&site).await;
    site.copy("store", &site.path("pristine"));
    let containers = site.files("store/containers");
    let heals = async |what: String| {
        let (running, client) = start(&site).await;
        assert!(!client.check().await.unwrap().is_clean());
        client.backup("data", &all[0].1[..]).await.unwrap();
        assert_eq!(client.repair().await.unwrap().damaged_snapshots, 0, "{what}");
        assert_restores(&client, &all).await;
        running.stop().await;
        site.copy("pristine", &site.path("store"));
    };
    // Long enough that a frame of recipe nodes is lost together with chunks that it names.
    for (container, from) in containers.iter().flat_map(|it| [0, 33, 66].map(|from| (it, from))) {
        destroy(container, from.max(1)..from + 33);
        heals(format!("{container:?} from {from}%")).await;
    }
    for set in 1..1 << containers.len() {
        let lost = containers.iter().enumerate().filter(|(place, _)| set >> place & 1 == 1);
        lost.for_each(|(_, container)| fs::remove_file(container).unwrap());
        heals(format!("set {set:b}")).await;
    }
}

#[tokio::test]
async fn a_backup_fails_if_a_container_that_it_has_written_is_gone_by_its_commit() {
    let site = still_site();
    let (_running, client) = start(&site).await;
    let mut upload = client.upload().await.unwrap();
    append(&mut upload, &random(1, 10 * MIB)).await;
    let written = || {
        let files = site.files("store/containers").into_iter();
        files.filter(|file| file.file_name().unwrap().len() == 32).collect::<Vec<_>>()
    };
    until(async || !written().is_empty()).await;
    fs::remove_file(&written()[0]).unwrap();
    assert!(matches!(upload.commit("data").await, Err(Error::Conflict)));
}

#[tokio::test]
async fn a_daemon_writes_nothing_into_a_folder_that_has_taken_the_place_of_its_store() {
    let site = Site::default();
    let (_running, client) = start(&site).await;
    let all = history(&client, 1, MIB, 100_000).await;
    fs::rename(site.path("store"), site.path("unmounted")).unwrap();
    fs::create_dir(site.path("store")).unwrap();
    assert!(matches!(client.backup("data", &b"new"[..]).await, Err(Error::StorageFailed)));
    assert!(client.repair().await.is_err());
    assert!(site.files("store").iter().all(|file| file.starts_with(site.path("store/index"))));

    fs::remove_dir_all(site.path("store")).unwrap();
    fs::rename(site.path("unmounted"), site.path("store")).unwrap();
    client.repair().await.unwrap();
    assert_restores(&client, &all).await;
    assert_clean(&client).await;
}

#[tokio::test]
async fn damage_is_remembered_outside_a_store_that_takes_no_note() {
    let site = still_site();
    let (running, client) = start(&site).await;
    let all = history(&client, 1, 2 * MIB, 100_000).await;
    running.stop().await;
    destroy(&site.largest_container(), 50..70);
    // With a file in the place of their folder, not even root can make a note.
    fs::remove_dir(site.path("store/suspects")).unwrap();
    fs::write(site.path("store/suspects"), "").unwrap();
    let (running, client) = start(&site).await;
    assert!(restored(&client, all[0].0.id).await.is_err());
    running.stop().await;

    fs::remove_file(site.path("store/suspects")).unwrap();
    let (_running, client) = start(&site).await;
    assert!(!client.upload().await.unwrap().can_copy_from(all[0].0.id).await.unwrap());
    client.repair().await.unwrap();
    assert_eq!(site.files("home/damage").len(), 0);
}

#[tokio::test]
async fn a_stream_finds_damage_to_the_recipe_of_its_source_before_it_copies() {
    let site = still_site();
    let (running, client) = start(&site).await;
    let source = client.backup("data", &random(1, MIB)[..]).await.unwrap();
    destroy(&site.largest_container(), 1..100);
    let (_running, client) = restart(&site, running).await;
    let mut upload = client.upload().await.unwrap();
    assert!(upload.can_copy_from(source.id).await.unwrap());
    assert!(!upload.verify_source(source.id).await.unwrap());
}

#[tokio::test]
async fn the_same_backup_heals_a_recipe_of_several_levels_whose_inner_nodes_are_lost() {
    let site = Site::in_memory();
    let (running, client) = start(&site).await;
    // Tiny chunks, so that there are some hundred leaves in little data.
    let data = random(1, 40_000 * 16);
    let all = vec![(back_up_in_tiny_chunks(&client, &data).await, data.clone())];
    running.stop().await;
    site.copy("store", &site.path("pristine"));
    let containers = site.files("store/containers");
    for lost in containers.chunks(1).chain([&containers[..]]) {
        site.copy("pristine", &site.path("store"));
        lost.iter().for_each(|container| fs::remove_file(container).unwrap());
        let (running, client) = start(&site).await;
        back_up_in_tiny_chunks(&client, &data).await;
        assert_eq!(client.repair().await.unwrap().damaged_snapshots, 0, "{lost:?}");
        assert_restores(&client, &all).await;
        running.stop().await;
    }
}
