//! What a backup does and says when the bucket fails. A failure stands for what is left once the
//! S3 client's own retries are over.

use std::{
    fs,
    io::ErrorKind,
    sync::atomic::{AtomicUsize, Ordering::SeqCst},
    time::Duration,
};

use sealstore_agent::{Backup, Retry, Source};
use sealstore_client::Error;
use sealstore_containers::{ObjectKind, OpenError};
use sealstore_server::{Daemon, DaemonError};
use sealstore_tests::{Site, data::random, disk::Image};

use super::{Request, World};

#[tokio::test]
async fn a_backup_of_files_outlasts_an_outage_at_any_request() {
    let site = Site::in_memory();
    let world = World::new(&site, Image::default());
    let machine = world.writer("only").await;
    let running = site.serve(machine.daemon.clone()).await;
    let remote = running.owner().await.client().await.unwrap();
    let backup = Backup::new("files").retry(Retry::times(9).first_delay(Duration::from_millis(1)));
    let mut seed = 0;
    for client in [&machine.client, &remote] {
        for passed in 0..8 {
            seed += 1;
            fs::write(site.path("file"), random(seed, 50_000)).unwrap();
            let count = AtomicUsize::new(0);
            world.fail(move |_, _| {
                let is_out = (passed..passed + 3).contains(&count.fetch_add(1, SeqCst));
                is_out.then_some(ErrorKind::NotConnected)
            });
            backup.run(client, Source::paths([site.path("file")])).await.unwrap();
        }
    }
    world.fail(|_, _| None);
    assert!(remote.check().await.unwrap().is_clean());
    running.stop().await;
}

#[tokio::test]
async fn errors_say_whether_the_bucket_is_away_full_or_taken_over() {
    let site = Site::in_memory();
    let world = World::new(&site, Image::default());
    let machine = world.writer("only").await;
    let running = site.serve(machine.daemon.clone()).await;
    let remote = running.owner().await.client().await.unwrap();
    for kind in [ErrorKind::NotConnected, ErrorKind::StorageFull, ErrorKind::Other] {
        world.fail(move |request, _| (request == Request::Create).then_some(kind));
        for client in [&machine.client, &remote] {
            let error = client.backup("data", &b"data"[..]).await.unwrap_err();
            match (kind, &error) {
                (ErrorKind::NotConnected, Error::BucketUnreachable(_)) => {
                    let start = "the store's bucket \"s3://simulated\" does not answer";
                    assert!(error.to_string().starts_with(start), "{error}");
                }
                // These come only from the core's own reply, which agents of every version read.
                (ErrorKind::StorageFull, Error::DiskFull)
                | (ErrorKind::Other, Error::StorageFailed) => {}
                _ => panic!("{kind}: {error}"),
            }
            assert_eq!(error.is_transient(), kind == ErrorKind::NotConnected);
        }
    }
    world.fail(|_, _| None);
    running.stop().await;

    let (old, new) = (world.writer("old").await, world.writer("new").await);
    let error = old.client.backup("data", &b"data"[..]).await.unwrap_err();
    assert!(matches!(error, Error::BucketTakenOver(_)), "{error}");
    old.close().await;
    new.close().await;
}

#[tokio::test]
async fn an_outage_while_the_store_opens_is_known_as_one() {
    let site = Site::in_memory();
    let world = World::new(&site, Image::default());
    world.writer("only").await.close().await;
    use ObjectKind::{KeyHeader, Lease, LogEntry, Replica, SealedKeys, Stripe};
    for failing in [KeyHeader, Lease, Replica, Stripe, SealedKeys, LogEntry] {
        world.fail(move |_, kind| (kind == failing).then_some(ErrorKind::NotConnected));
        let error = Daemon::open(world.options("only", |_, _| {})).unwrap_err();
        assert!(matches!(error, DaemonError::Store(OpenError::Unreachable(_))), "{error}");
    }
}
