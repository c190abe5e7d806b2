//! A write that lands although the host reports a failure loses nothing and doubles nothing.

use sealstore_client::Error;
use sealstore_proto::internal::{HostFailure, ObjectKind, host_reply::Reply, host_request::Call};
use sealstore_tests::{
    Site,
    boundary::{Tap, edit_reply},
    data::random,
    restored,
};

fn misreport_next(tap: &Tap, kind: ObjectKind, failure: HostFailure) {
    let mut is_pending = true;
    tap.tamper(Some(Box::new(move |call, reply| {
        let Call::Create(create) = call else { return };
        if create.objects[0].name.as_ref().unwrap().kind() == kind
            && std::mem::take(&mut is_pending)
        {
            edit_reply(reply, |reply| *reply = Reply::Failure(failure.into()));
        }
    })));
}

#[tokio::test]
async fn the_store_goes_on_and_opens_again_after_each() {
    let (site, tap) = (Site::default(), Tap::default());
    let running = site.start_with(tap.install(site.options())).await;
    let (owner, client) = (running.owner().await, running.tenant("web").await);
    let back_up =
        async |seed: u64| client.backup(seed.to_string(), &random(seed, 100_000)[..]).await;

    misreport_next(&tap, ObjectKind::Container, HostFailure::DiskFull);
    assert!(matches!(back_up(0).await, Err(Error::DiskFull)));
    misreport_next(&tap, ObjectKind::LogEntry, HostFailure::Io);
    assert!(matches!(back_up(1).await, Err(Error::StorageFailed)));
    back_up(2).await.unwrap();
    misreport_next(&tap, ObjectKind::LogEntry, HostFailure::AlreadyExists);
    client.forget(&[back_up(3).await.unwrap().id]).await.unwrap();
    misreport_next(&tap, ObjectKind::LogEntry, HostFailure::Io);
    back_up(4).await.unwrap_err();
    owner.rotate_key().await.unwrap();
    back_up(5).await.unwrap();
    misreport_next(&tap, ObjectKind::KeyHeader, HostFailure::Io);
    owner.rotate_key().await.unwrap_err();
    assert!(matches!(back_up(6).await, Err(Error::StorageFailed)));
    running.stop().await;

    let running = site.start_with(tap.install(site.options())).await;
    back_up(7).await.unwrap();
    let names: Vec<_> =
        client.snapshots().await.unwrap().into_iter().map(|snapshot| snapshot.name).collect();
    assert_eq!(names, ["1", "2", "4", "5", "7"]);
    for name in names {
        assert!(restored(&client, &*name).await.unwrap() == random(name.parse().unwrap(), 100_000));
    }
    running.stop().await;
}

#[tokio::test]
async fn the_first_gc_purges_after_a_forget_that_seemed_to_fail() {
    let (site, tap) = (Site::default(), Tap::default());
    let running = site.start_with(tap.install(site.options())).await;
    let client = running.owner().await.client().await.unwrap();
    let first = client.backup("first", &random(1, 1000)[..]).await.unwrap();
    let second = client.backup("second", &random(2, 1000)[..]).await.unwrap();
    client.forget(&[first.id]).await.unwrap();
    misreport_next(&tap, ObjectKind::LogEntry, HostFailure::DiskFull);
    client.forget(&[second.id]).await.unwrap_err();
    let report = client.gc().now(true).await.unwrap();
    assert_eq!((report.purged_snapshots, report.held_snapshots), (2, 0));
    running.stop().await;
}
