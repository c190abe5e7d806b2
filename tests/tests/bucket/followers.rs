//! Read-only daemons beside a writer.

use std::{thread, time::Duration};

use sealstore_client::{Client, Error, Right};
use sealstore_containers::{ObjectKind, ObjectName, Storage};
use sealstore_server::Mode;
use sealstore_tests::{
    Running, Site,
    data::{MIB, random},
    disk::Image,
};

use super::{Request, Requests, World};

#[tokio::test]
async fn a_reader_follows_backups_gc_and_new_keys() {
    let site = Site::in_memory();
    let world = World::new(&site, Image::default());
    let (writer, reader) = (world.writer("writer").await, world.reader("reader").await);
    assert!(matches!(reader.client.backup("no", &b"x"[..]).await, Err(Error::ReadOnly)));
    for round in 0..3 {
        let data = [random(round, 50_000), random(9, 50_000)].concat();
        let earlier = writer.client.snapshots().await.unwrap();
        writer.client.backup("data", &data[..]).await.unwrap();
        for snapshot in earlier {
            writer.client.forget(&[snapshot.id]).await.unwrap();
            writer.collect().await;
        }
        reader.assert_restores("data", &data).await;
        assert_eq!(reader.client.snapshots().await.unwrap().len(), 1);
        writer.owner.rotate_key().await.unwrap();
    }
    reader.close().await;
    writer.close().await;
}

#[tokio::test]
async fn a_restore_outlasts_a_gc_that_moves_all_of_it() {
    let site = Site::in_memory();
    let world = World::new(&site, Image::default());
    let (writer, data) = (world.writer("writer").await, random(1, 20 * MIB));
    // Each container gets some chunks that will die.
    let pad = |(seed, part): (u64, &[u8])| [part, &random(seed, 100_000)].concat();
    let padded: Vec<u8> = (2..).zip(data.chunks(MIB)).flat_map(pad).collect();
    let first = writer.client.backup("padded", &padded[..]).await.unwrap();
    writer.client.backup("data", &data[..]).await.unwrap();

    let reader = world.reader("reader").await;
    let mut download = reader.client.download("data").await.unwrap();
    download.request(Some(0..MIB as u64));
    let mut content = Vec::new();
    while let Some(bytes) = download.next().await.unwrap() {
        content.extend(bytes);
    }
    let containers = || world.storage.list(ObjectKind::Container, None, 99).unwrap();
    let before = containers();
    writer.client.forget(&[first.id]).await.unwrap();
    writer.collect().await;
    assert!(before.iter().filter(|id| !containers().contains(id)).count() >= 5);

    download.request(Some(MIB as u64..data.len() as u64));
    while let Some(bytes) = download.next().await.unwrap() {
        content.extend(bytes);
    }
    assert!(content == data);
    drop(download);
    reader.close().await;
    writer.close().await;
}

#[tokio::test]
async fn an_idle_reader_makes_few_requests_and_is_current_for_each_client() {
    let (site, requests, minutes) = (Site::in_memory(), Requests::default(), 10);
    let world = World::new(&site, Image::default());
    let writer = world.writer("writer").await;
    let former = writer.owner.add_tenant("former", &Right::TENANT).await.unwrap();
    let options = world.options("reader", requests.hook()).mode(Mode::ReadOnly);
    let reader = site.serve(world.start(options).await.daemon).await;
    let idle_for = async |seconds| {
        tokio::time::pause();
        for _ in 0..seconds {
            tokio::time::advance(Duration::from_secs(1)).await;
            thread::sleep(Duration::from_millis(2));
        }
        tokio::time::resume();
    };
    idle_for(60).await;
    requests.take();
    idle_for(60 * minutes).await;
    let made = requests.take();
    println!("{} requests in {minutes} minutes", made.len());
    assert!((1..=5 * minutes).contains(&made.len()), "{made:?}");
    assert!(made.iter().all(|&(request, _)| request == Request::Read), "{made:?}");

    let newcomer = writer.owner.add_tenant("newcomer", &Right::TENANT).await.unwrap();
    idle_for(3).await;
    reader.connect(&newcomer).await.snapshots().await.unwrap();
    let (connected, owner) = (reader.connect(&former).await, reader.owner().await);
    let owner = owner.client().await.unwrap();
    idle_for(30).await;
    writer.owner.edit_policy(|policy| policy.revoke(former.public_key().id())).await.unwrap();
    writer.client.backup("latest", &b"latest"[..]).await.unwrap();
    assert!(matches!(connected.snapshots().await, Err(Error::UnknownIdentity)));
    assert!(Client::connect(&reader.url, &former, Running::options()).await.is_err());
    assert_eq!(owner.snapshots().await.unwrap().len(), 1);
    reader.stop().await;
    writer.close().await;
}

#[tokio::test]
async fn a_reader_follows_a_shortened_log_without_listing_it_or_the_checkpoints() {
    let (site, requests) = (Site::in_memory(), Requests::default());
    let world = World::new(&site, Image::default());
    let writer = world.writer("writer").await;
    let reader = world.start(world.options("reader", requests.hook()).mode(Mode::ReadOnly)).await;
    let shown = async || reader.client.snapshots().await.unwrap().len();
    for _ in 0..3 {
        requests.take();
        let passing = writer.client.backup("passing", &b"x"[..]).await.unwrap();
        writer.client.forget(&[passing.id]).await.unwrap();
        writer.collect().await;
        assert_eq!(shown().await, 0);
        let mut listed = requests.take();
        listed.retain(|&(request, _)| request == Request::List);
        assert!(!listed.is_empty());
        assert!(listed.iter().all(|it| it.1.original() == ObjectKind::KeyHeader), "{listed:?}");
    }

    let mut count = 0;
    for added in [0, 1, 2, 3, 7, 12] {
        for _ in 0..added {
            writer.client.backup("data", &b"x"[..]).await.unwrap();
        }
        count += added;
        assert_eq!(shown().await, count);
    }
    writer.client.backup("only its spare is left", &b"x"[..]).await.unwrap();
    let kind = ObjectKind::LogEntry;
    let id = world.storage.list(kind, None, 1).unwrap()[0];
    world.storage.remove(ObjectName { kind, id }).unwrap();
    assert_eq!(shown().await, count + 1);
    let made = requests.take();
    assert!(made.iter().all(|&(request, _)| request == Request::Read), "{made:?}");
    reader.close().await;
    writer.close().await;
}
