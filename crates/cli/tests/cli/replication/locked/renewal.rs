//! Nothing in the bucket may keep the real data's lock from being renewed.

use std::time::Duration;

use super::*;

const DATA: &[&str] = &["/containers/", "/log/", "/keys/"];

#[test]
#[cfg_attr(not(minio), ignore = "needs SEALSTORE_MINIO")]
fn a_forged_point_and_a_lease_neither_hide_the_real_points_nor_stop_their_renewal() {
    let scene = Scene::new();
    for seed in [0, 1] {
        scene.back_up(seed);
        scene.replicate("--lock 10h");
    }
    let real = Vec::from_iter(scene.points().iter().map(|point| point.head));
    let versions = Vec::from_iter(DATA.iter().flat_map(|it| scene.versions_in(it)));
    scene.put_point(scene.forge_entry_after(scene.points()[1]), 1);
    scene.put(&format!("copy/claims/{:032x}", 0), b"the last lease there can be");

    let listed = scene.source.json(&format!("replicate {COPY} --list"));
    let heads = listed.as_array().unwrap().iter().map(|it| it["log_entry"].as_u64().unwrap());
    assert_eq!(Vec::from_iter(heads), [real[0], real[1], real[1] + 1]);

    // What only an earlier point needs is renewed too.
    let renewed = scene.source.json(&format!("replicate {COPY} --lock 20h"));
    let end: Timestamp = renewed["locked_until"].as_str().unwrap().parse().unwrap();
    assert!(end > Timestamp::now() + SignedDuration::from_hours(20));
    let points = scene.versions_in(&format!("/replica/{:032x}", !2u128));
    assert!(versions.iter().chain(&points).all(|version| scene.lock_of(version) >= end));
}

#[test]
#[cfg_attr(not(minio), ignore = "needs SEALSTORE_MINIO")]
fn longer_locks_on_a_part_of_the_copy_do_not_put_renewal_off() {
    let scene = Scene::new();
    scene.back_up(1);
    scene.replicate("--lock 10h");
    let lengthen = |kind| {
        let location = scene.server.location(COPY);
        let lock = location.for_updates().unwrap().1.unwrap();
        let until = SystemTime::now() + Duration::from_secs(1000 * 3600);
        lock.begin(&scene.points()[0].store, Duration::from_secs(36_000), until).unwrap();
        lock.extend_all(kind, &Vec::from_iter((1..100).rev().map(ObjectId))).unwrap();
    };
    // A machine that remembers nothing looks at an entry.
    lengthen(ObjectKind::Replica);
    let (machine, line) = scene.failing(|_| None);
    machine.ok(&format!("{line} --lock 20h --verify-every 0d"));
    assert!(scene.is_locked_for(20, DATA));

    lengthen(ObjectKind::LogEntry);
    scene.replicate("--lock 60h --verify-every 0d");
    assert!(scene.is_locked_for(60, DATA));
}

#[test]
#[cfg_attr(not(minio), ignore = "needs SEALSTORE_MINIO")]
fn the_status_tells_servers_apart_and_follows_a_renewal_with_no_update() {
    let scene = Scene::new();
    scene.back_up(1);
    scene.replicate("--lock 10h");
    let renewed = scene.source.json(&format!("replicate {COPY} --lock 20h"));
    let way = format!("--store {COPY} --open-unshielded");
    let status = scene.source.json(&format!("status {way}"));
    assert_eq!(status["copies"][0]["locked_until"], renewed["locked_until"]);

    let (machine, line) = scene.failing(|_| None);
    machine.ok(&format!("{line} --lock 20h"));
    let copies = || scene.source.json("status --store s")["copies"].as_array().unwrap().clone();
    assert_eq!(copies().len(), 2);
    for copy in copies() {
        let arguments = ["replicate", "--store", "s", copy["name"].as_str().unwrap(), "--retire"];
        assert!(scene.source.command("").args(arguments).output().unwrap().status.success());
    }
    assert!(copies().is_empty());
}
