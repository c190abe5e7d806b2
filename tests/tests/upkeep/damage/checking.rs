//! What a check reads, finds and tells.

use std::{
    fs,
    sync::{Arc, Mutex},
};

use sealstore_client::{Error, Grant, Right};
use sealstore_containers::{CatalogUpdate, SegmentId, SegmentRecord, Store};
use sealstore_proto::internal::{ObjectKind, host_request::Call};
use sealstore_tests::{
    boundary::Tap,
    data::{MIB, random},
    restored,
};

use super::{
    super::{assert_restores, history},
    assert_check_is_exact, assert_clean, check, destroy, lost_ranges, restart, start, still_site,
};

#[tokio::test]
async fn each_container_is_read_once_or_only_a_share_of_them() {
    let (site, tap) = (still_site(), Tap::deaf());
    let running = site.start_with(tap.install(site.options())).await;
    let client = running.owner().await.client().await.unwrap();
    history(&client, 4, MIB, 5_000).await;
    for seed in 0..40 {
        client.backup("small", &random(seed + 9, 20_000)[..]).await.unwrap();
    }
    let inspected = Arc::new(Mutex::new(Vec::new()));
    let seen = inspected.clone();
    tap.tamper(Some(Box::new(move |call, _| {
        if let Call::Inspect(call) = call {
            let name = call.name.clone().filter(|name| name.kind() == ObjectKind::Container);
            seen.lock().unwrap().extend(name.map(|name| name.id));
        }
    })));
    let (files, mut counts) = (site.files("store/containers").len(), Vec::new());
    for share in [1.0, 0.5, 0.0] {
        let before = running.daemon.counters().await.unwrap().container_reads.as_u64();
        let report = client.check().share(share).await.unwrap();
        assert!(report.is_clean() && report.checked_snapshots == 44, "{report:?}");
        let read = running.daemon.counters().await.unwrap().container_reads.as_u64() - before;
        let mut ids = std::mem::take(&mut *inspected.lock().unwrap());
        counts.push(ids.len());
        ids.sort();
        ids.dedup();
        assert_eq!(counts.last(), Some(&ids.len()));
        let bytes = site.bytes_in("store/containers") as u64;
        assert!(read <= if share > 0.0 { bytes } else { bytes / 10 }, "{read} of {bytes}");
    }
    assert!(
        counts[0] == files && (2..files - 1).contains(&counts[1]) && counts[2] == 0,
        "{counts:?}"
    );
    assert!(matches!(client.check().share(1.5).await, Err(Error::InvalidInput(_))));
}

#[tokio::test]
async fn damage_is_named_exactly_and_a_restore_goes_on_past_it() {
    let site = still_site();
    let (running, client) = start(&site).await;
    let all = history(&client, 3, 4 * MIB, 200_000).await;
    assert_restores(&client, &all).await;
    destroy(&site.largest_container(), 50..60);

    assert!(client.check().share(0.0).await.unwrap().is_clean());
    // The daemon's cache still has it all, and must not hide that the disk does not.
    let (report, named) = check(&client).await;
    assert!(
        report.damaged_objects == 1 && report.lost_chunks > 0 && named.len() == 3,
        "{report:?}"
    );
    // What has been found once is not overlooked again.
    assert_eq!(client.check().share(0.0).await.unwrap().damaged_snapshots, 3);

    let (_running, client) = restart(&site, running).await;
    assert!((1..3 * MIB as u64).contains(&assert_check_is_exact(&client, &all).await));
    let mut content = Vec::new();
    assert!(matches!(client.restore(all[0].0.id, &mut content).await, Err(Error::Damaged)));
    let lost = lost_ranges(&client, &all[0].0, &all[0].1).await;
    assert!(content == all[0].1[..lost[0].start as usize]);
}

#[tokio::test]
async fn a_lost_container_takes_only_its_own_chunks_with_it() {
    let site = still_site();
    let (running, client) = start(&site).await;
    let (first, second) = (random(1, MIB), random(2, 2 * MIB));
    client.backup("first", &first[..]).await.unwrap();
    let lost = site.largest_container();
    let data = [&second[..MIB], &first, &second[MIB..]].concat();
    let both = client.backup("both", &data[..]).await.unwrap();
    fs::remove_file(lost).unwrap();

    let (_running, client) = restart(&site, running).await;
    let report = client.check().share(0.0).await.unwrap();
    assert_eq!((report.damaged_objects, report.damaged_snapshots), (1, 2));
    let lost = assert_check_is_exact(&client, &[(both, data)]).await;
    assert!((MIB / 2..=MIB).contains(&(lost as usize)), "{lost}");
}

#[tokio::test]
async fn only_the_owner_and_its_tenant_learn_which_snapshot_is_damaged() {
    let site = still_site();
    let (running, owner) = start(&site).await;
    let (hit, spared) = (running.tenant("hit").await, running.tenant("spared").await);
    let snapshot = hit.backup("big", &random(1, 2 * MIB)[..]).await.unwrap();
    spared.backup("small", &random(2, 50_000)[..]).await.unwrap();
    let identities = running
        .owner()
        .await
        .new_identities(&[(None, &[Right::Maintain]), (Some("hit"), &[Right::Write])])
        .await
        .unwrap();
    let grants = [
        Grant::new(identities[0].public_key(), None, &[Right::Maintain], ""),
        Grant::new(identities[1].public_key(), Some("hit"), &[Right::Write], ""),
    ];
    let grant =
        |policy: &mut sealstore_client::Policy| grants.iter().try_for_each(|it| policy.grant(it));
    running.owner().await.edit_policy(grant).await.unwrap();
    let before = spared.check().await.unwrap();
    restored(&hit, "big").await.unwrap();
    destroy(&site.largest_container(), 40..60);

    let ((_, for_owner), (own_report, for_tenant)) = (check(&owner).await, check(&hit).await);
    assert_eq!((&*for_owner[0].tenant, for_owner[0].snapshot.id), ("hit", snapshot.id));
    assert_eq!(for_owner, for_tenant);
    assert_eq!((own_report.checked_snapshots, own_report.checked_objects), (1, 0));
    assert_eq!(check(&spared).await, (before, Vec::new()));
    let (report, named) = check(&running.connect(&identities[0]).await).await;
    assert!(report.damaged_snapshots == 1 && named.is_empty());
    assert!(matches!(
        running.connect(&identities[1]).await.check().await,
        Err(Error::MissingRight)
    ));
    assert!(matches!(hit.repair().await, Err(Error::MissingRight)));
}

#[tokio::test]
async fn sealed_keys_that_vanish_while_the_daemon_runs_are_sealed_again() {
    let site = still_site();
    let (running, client) = start(&site).await;
    let is_sealed = |file: &std::path::PathBuf| {
        file.file_name().unwrap().to_str().unwrap().starts_with("sealed")
    };
    site.files("store")
        .into_iter()
        .filter(is_sealed)
        .for_each(|file| fs::remove_file(file).unwrap());
    assert_eq!(client.check().await.unwrap().mendable_objects, 1);
    assert_eq!(client.repair().await.unwrap().mended_objects, 1);
    assert_clean(&restart(&site, running).await.1).await;
}

#[tokio::test]
async fn a_catalog_that_is_wrong_but_looks_current_is_found_and_rebuilt() {
    let (site, tap) = (still_site(), Tap::deaf());
    let running = site.start_with(tap.install(site.options())).await;
    let (sender, segments) = std::sync::mpsc::channel();
    tap.tamper(Some(Box::new(move |call, _| {
        if let Call::UpdateCatalog(update) = call {
            update.segments.iter().for_each(|each| sender.send(each.segment.clone()).unwrap());
        }
    })));
    let all = history(&running.owner().await.client().await.unwrap(), 2, MIB, 50_000).await;
    tap.tamper(None);
    running.stop().await;
    let segment = SegmentId(segments.recv().unwrap()[..].try_into().unwrap());

    // An empty record makes the catalog forget the segment.
    for record in ["not a sealed record", ""] {
        let store = Store::open(&site.path("store"), &Default::default()).unwrap();
        let (catalog, segments) =
            (store.catalog().unwrap(), vec![SegmentRecord { segment, record: record.into() }]);
        let update =
            CatalogUpdate { clear: false, cursor: catalog.cursor(), records: vec![], segments };
        catalog.update(&update).unwrap();
        store.close().unwrap();

        let running = site.start_with(tap.install(site.options())).await;
        let client = running.owner().await.client().await.unwrap();
        let report = client.check().await.unwrap();
        assert!(report.index_was_damaged && report.damaged_snapshots == 0, "{report:?}");
        assert_restores(&client, &all).await;
        assert_clean(&client).await;
        running.stop().await;
    }
}
