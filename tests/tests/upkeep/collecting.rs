//! What garbage collection frees, and what it refuses to.

use std::{
    fs,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    time::Duration,
};

use sealstore_client::Error;
use sealstore_proto::internal::{HostFailure, host_reply::Reply, host_request::Call};
use sealstore_server::{ByteSize, Schedule};
use sealstore_tests::{
    Site,
    boundary::{Tap, edit_reply},
    data::{MIB, random},
    restored,
};

use super::{assert_restores, container_bytes, history, ids};

#[tokio::test]
async fn only_the_newest_is_left_as_in_a_fresh_store_and_then_nothing() {
    for is_optimized in [false, true] {
        let (site, fresh) = (Site::default(), Site::default());
        let running = site.start().await;
        let client = running.owner().await.client().await.unwrap();
        let all = history(&client, 10, 4 * MIB, 20_000).await;
        if is_optimized {
            client.optimize().await.unwrap();
        }
        client.forget(&ids(&all[..9])).await.unwrap();
        let before = site.files("store/containers");
        let held = client.gc().await.unwrap();
        assert_eq!((held.held_snapshots, held.dropped_chunks), (9, 0));
        let rehearsed = client.gc().now(true).dry_run(true).await.unwrap();
        assert_eq!(site.files("store/containers"), before);

        let report = client.gc().now(true).await.unwrap();
        assert_eq!((report.purged_snapshots, report.held_snapshots), (9, 0));
        assert_eq!(
            (rehearsed.purged_snapshots, rehearsed.dropped_chunks),
            (9, report.dropped_chunks)
        );
        assert!(is_optimized || report.rewritten_chunks > 100, "dead bases are folded away");
        assert_restores(&client, &all[9..]).await;
        let other = fresh.start().await;
        other.tenant("web").await.backup("data", &all[9].1[..]).await.unwrap();
        other.stop().await;
        assert!(container_bytes(&site) * 100 < container_bytes(&fresh) * 112);

        client.forget(&ids(&all[9..])).await.unwrap();
        client.gc().now(true).await.unwrap();
        running.stop().await;
        assert_eq!(container_bytes(&site), 0);
        assert!(site.bytes_in("store") < 450_000, "{}", site.bytes_in("store"));
    }
}

#[tokio::test]
async fn a_container_is_rewritten_only_for_enough_waste() {
    let (site, data) = (Site::default(), random(1, 2 * MIB));
    let running = site.start().await;
    let client = running.owner().await.client().await.unwrap();
    let old = client.backup("old", &data[..]).await.unwrap();
    let most = &data[..data.len() / 100 * 95];
    client.backup("new", most).await.unwrap();
    client.forget(&[old.id]).await.unwrap();
    let before = site.files("store/containers");
    assert!(client.gc().now(true).await.unwrap().dropped_chunks > 3);
    assert!(before.iter().any(|file| file.metadata().is_ok_and(|it| it.len() > data.len() as u64)));

    // The dropped chunks still lie there, and must not be taken for stored.
    client.backup("again", &data[..]).await.unwrap();
    client.gc().max_waste_percent(0).await.unwrap();
    assert!(restored(&client, "again").await.unwrap() == data);
    assert!(container_bytes(&site) < data.len() / 100 * 106);
    running.stop().await;
}

#[tokio::test]
async fn what_one_tenant_forgets_stays_for_another() {
    let site = Site::default();
    let running = site.start().await;
    let (first, second) = (running.tenant("first").await, running.tenant("second").await);
    let all = history(&first, 3, MIB, 20_000).await;
    second.backup("same", &all[2].1[..]).await.unwrap();
    first.forget(&ids(&all)).await.unwrap();
    assert!(matches!(second.gc().await, Err(Error::MissingRight)));
    running.owner().await.client().await.unwrap().gc().now(true).await.unwrap();
    assert!(restored(&second, "same").await.unwrap() == all[2].1);
    running.stop().await;
}

#[tokio::test]
async fn containers_that_the_log_does_not_name_are_deleted() {
    let site = Site::default();
    let running = site.start().await;
    let client = running.owner().await.client().await.unwrap();
    let all = history(&client, 1, 100_000, 1).await;
    let named = site.files("store/containers");
    let digit = named[0].parent().unwrap().file_name().unwrap().to_str().unwrap();
    fs::copy(&named[0], named[0].with_file_name(digit.repeat(32))).unwrap();

    // This one has written a container, but not yet published it.
    let (mut upload, data) = (client.upload().await.unwrap(), random(5, 20 * MIB));
    super::append(&mut upload, &data).await;
    assert!(site.files("store/containers").len() > 2);
    assert_eq!(client.gc().await.unwrap().removed_containers, 1);
    let all = [all, vec![(upload.commit("new").await.unwrap(), data)]].concat();
    running.stop().await;
    let running = site.start().await;
    assert_restores(&running.owner().await.client().await.unwrap(), &all).await;
    running.stop().await;
}

#[tokio::test]
async fn whatever_the_host_withholds_or_replays_nothing_live_is_deleted() {
    let (mut site, tap) = (Site::default(), Tap::deaf());
    site.settings.upkeep_memory = ByteSize::kib(4);
    let running = site.start_with(tap.install(site.options())).await;
    let client = running.owner().await.client().await.unwrap();
    let all = history(&client, 6, 150_000, 20_000).await;
    client.forget(&ids(&all[..3])).await.unwrap();
    running.stop().await;
    site.copy("store", &site.path("pristine"));

    // For each kind of read: the runs that were lied to, and those that failed.
    let (mut lied_to, mut failures) = ([0; 5], [0; 5]);
    for (kind, nth) in (0..5).flat_map(|kind| (0..40).step_by(3).map(move |nth| (kind, nth))) {
        site.copy("pristine", &site.path("store"));
        let running = site.start_with(tap.install(site.options())).await;
        let client = running.owner().await.client().await.unwrap();
        let (mut earlier, has_lied) = (Vec::new(), Arc::new(AtomicBool::new(false)));
        let lies = has_lied.clone();
        tap.tamper(Some(Box::new(move |call, reply| {
            let is_it = match call {
                Call::Read(_) => kind == 0,
                Call::ReadTables(_) => kind == 1,
                Call::ReadCatalog(_) => kind == 2,
                Call::ReadLedger(_) => kind == 3,
                Call::ReadScratch(_) => kind == 4,
                _ => false,
            };
            earlier.extend(is_it.then(|| reply.clone()));
            match earlier.len().checked_sub(nth + 1).filter(|_| is_it) {
                Some(0) if nth % 2 == 1 => reply.clone_from(&earlier[nth / 2]),
                Some(_) if nth % 2 == 0 => edit_reply(reply, |reply| match reply {
                    Reply::Parts(found) => found.parts.fill(Default::default()),
                    Reply::Records(found) => drop(found.records.pop()),
                    _ => {}
                }),
                _ => {}
            }
            lies.fetch_or(is_it && earlier.last() != Some(reply), SeqCst);
        })));
        // Only a run that keeps no ledger pages to scratch space.
        let dry_run = if kind == 4 { client.gc().dry_run(true).await.map(drop) } else { Ok(()) };
        let outcome = client.gc().now(true).await.and(client.optimize().await).and(dry_run);
        assert!(outcome.is_ok() || has_lied.load(SeqCst));
        lied_to[kind] += usize::from(has_lied.load(SeqCst));
        failures[kind] += usize::from(outcome.is_err());
        tap.tamper(None);
        client.gc().now(true).await.unwrap();
        assert_restores(&client, &all[3..]).await;
        assert!(!tap.has_panicked());
        running.stop().await;
    }
    // The ledger is a cache, so a run gets past lies about it. Nothing can stand in for the others.
    let [objects, tables, _, ledger, scratch] = failures;
    let is_right = objects > 0 && tables > 0 && ledger == 0 && scratch == lied_to[4];
    assert!(is_right && !lied_to.contains(&0), "{lied_to:?} and {failures:?}");
}

#[tokio::test]
async fn with_no_room_for_containers_it_still_frees_what_it_can() {
    let (site, tap) = (Site::default(), Tap::deaf());
    let running = site.start_with(tap.install(site.options())).await;
    let client = running.owner().await.client().await.unwrap();
    let all = history(&client, 4, MIB, 20_000).await;
    let big = client.backup("big", &random(7, 5 * MIB)[..]).await.unwrap();
    client.forget(&[ids(&all[..3]), vec![big.id]].concat()).await.unwrap();
    tap.tamper(Some(Box::new(|call, reply| {
        if matches!(call, Call::Create(create) if create.objects[0].leaves_reserve) {
            edit_reply(reply, |reply| *reply = Reply::Failure(HostFailure::DiskFull.into()));
        }
    })));
    assert!(matches!(client.gc().now(true).await, Err(Error::DiskFull)));
    assert!(container_bytes(&site) < MIB);
    tap.tamper(None);
    assert_restores(&client, &all[3..]).await;
    assert!(client.gc().await.unwrap().rewritten_chunks > 0);
    assert_restores(&client, &all[3..]).await;
    running.stop().await;
}

#[tokio::test]
async fn a_serving_daemon_collects_on_its_schedule() {
    let mut site = Site::default();
    site.settings.upkeep_schedule = Some(Schedule::new(Duration::from_secs(1), Duration::ZERO));
    let running = site.start().await;
    let client = running.tenant("web").await;
    let no_undo = |policy: &mut sealstore_client::Policy| {
        policy.set_undo_period(Duration::ZERO);
        Ok(())
    };
    running.owner().await.edit_policy(no_undo).await.unwrap();
    client.forget(&ids(&history(&client, 2, 100_000, 20_000).await)).await.unwrap();
    let emptied = async {
        while !site.files("store/containers").is_empty() {
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
    };
    // The deadline only turns a hang into a failure.
    tokio::time::timeout(Duration::from_secs(120), emptied).await.unwrap();
    running.stop().await;
}
