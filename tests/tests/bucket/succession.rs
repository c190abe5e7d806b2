//! What a writer that loses its bucket says, and what its successor has of its volumes.

use std::{
    sync::{Arc, RwLock},
    time::Duration,
};

use sealstore_client::{DiskOptions, Part};
use sealstore_containers::ObjectKind;
use sealstore_server::{Monitor, Takeover};
use sealstore_tests::{Site, data::random, disk::Image, restored};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
    time::{sleep, timeout},
};

use super::{Flaw, World};

#[tokio::test]
async fn a_writer_is_not_ready_while_it_cannot_renew_its_lease() {
    let mut site = Site::in_memory();
    site.settings.lease = Duration::from_secs(1);
    let (world, line) = (World::new(&site, Image::default()), Arc::new(RwLock::new(())));
    let hanging = line.clone();
    let options = world.options("writer", move |_, _| drop(hanging.read()));
    let writer = world.start(options.settings(site.settings.clone())).await;
    let (monitor, listener) = (Monitor::default(), TcpListener::bind("127.0.0.1:0").await.unwrap());
    let address = listener.local_addr().unwrap();
    monitor.watch(&writer.daemon);
    tokio::spawn(monitor.serve(listener));
    let comes_to_say = async |words: &str| {
        let mut reply = String::new();
        while !reply.ends_with(&format!("\r\n{words}\n")) {
            sleep(Duration::from_millis(50)).await;
            let mut stream = TcpStream::connect(address).await.unwrap();
            stream.write_all(b"GET /readyz HTTP/1.0\r\n\r\n").await.unwrap();
            stream.read_to_string(&mut reply).await.unwrap();
        }
    };
    // It only turns a hang into a failure.
    let limit = Duration::from_secs(120);
    #[expect(clippy::await_holding_lock, reason = "holding it is what stops the requests")]
    let outage = async {
        let _cut = line.write().unwrap();
        comes_to_say("cut off").await;
    };
    timeout(limit, outage).await.unwrap();
    timeout(limit, comes_to_say("ready")).await.unwrap();
    writer.client.backup("later", &b"data"[..]).await.unwrap();
    writer.assert_restores("later", b"data").await;
    writer.close().await;
}

#[tokio::test]
async fn a_writer_that_is_unsure_of_its_keys_leaves_the_bucket_to_another() {
    let mut site = Site::in_memory();
    site.settings.lease = Duration::from_secs(1);
    let world = World::new(&site, Image::default());
    world.writer("first").await.close().await;
    let options = world.flawed_options("unsure", Flaw::LosesReplies(ObjectKind::KeyHeader));
    let unsure = world.start(options.settings(site.settings.clone())).await;
    unsure.client.backup("before", &b"old"[..]).await.unwrap();
    assert!(unsure.owner.rotate_key().await.is_err());

    // This opening fails if the other goes on renewing its claim.
    let next = world.start(world.options("next", |_, _| {}).takeover(Takeover::IfAbandoned)).await;
    assert_eq!(next.owner.verify_key().await.unwrap().generations.len(), 2);
    next.client.backup("after", &b"new"[..]).await.unwrap();
    next.assert_restores("before", b"old").await;
    next.assert_restores("after", b"new").await;
    next.close().await;
    unsure.daemon.close().await.ok();
}

#[tokio::test]
async fn a_volume_goes_on_at_the_successor_with_all_that_was_flushed() {
    let site = Site::in_memory();
    let (world, mut content) = (World::new(&site, Image::default()), random(1, 300_000));
    let old = world.writer("old").await;
    let volume = old.client.create_volume("v", [Part::Zeros(300_000)]).await.unwrap();
    let stale = old.client.open_volume(&volume, DiskOptions::new("test")).await.unwrap();
    stale.write(0, content.clone()).await.unwrap();
    stale.flush().await.unwrap();

    let new = world.writer("new").await;
    stale.write(0, vec![9; 4096]).await.unwrap();
    let volume = new.client.volume("v").await.unwrap();
    let disk = new.client.open_volume(&volume, DiskOptions::new("test")).await.unwrap();
    assert!(disk.read(0..300_000).await.unwrap() == content);
    content[5000..200_000].fill(7);
    disk.write(5000, content[5000..200_000].to_vec()).await.unwrap();
    disk.close().await.unwrap();
    new.collect().await;
    assert!(!matches!(timeout(Duration::from_secs(1), stale.flush()).await, Ok(Ok(()))));

    let reader = world.reader("third").await;
    assert!(restored(&reader.client, volume.id).await.unwrap() == content);
    assert!(new.client.check().await.unwrap().is_clean());
    drop(stale);
    for machine in [reader, new] {
        machine.close().await;
    }
    old.daemon.close().await.ok();
}
