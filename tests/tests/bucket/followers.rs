//! Read-only daemons beside a writer.

use sealstore_client::Error;
use sealstore_containers::{ObjectKind, Storage};
use sealstore_tests::{
    Site,
    data::{MIB, random},
    disk::Image,
};

use super::World;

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
