//! A full disk stops uploads, and nothing that is needed to get out of it.

use std::path::Path;

use sealstore_client::{Client, Error, Snapshot, StoreSetup};
use sealstore_tests::{
    data::{MIB, random},
    disk::Image,
    restored,
};

use super::machine::{Booted, Machine};

const DISK_BYTES: usize = 16 * MIB;
const BACKUP_BYTES: usize = 3 * MIB / 2;

/// Backs up until the disk is full. Each snapshot is named after its seed.
async fn fill(machine: &Machine) -> (Booted, Vec<Snapshot>) {
    let booted = machine.boot(Image::of_size(DISK_BYTES as u64)).unwrap();
    booted.owner().await.unwrap().init(StoreSetup::default()).await.unwrap();
    let (client, mut snapshots) = (booted.client("local").await.unwrap(), Vec::new());
    loop {
        match back_up(&client, snapshots.len() as u64).await {
            Ok(snapshot) => snapshots.push(snapshot),
            Err(Error::DiskFull) => return (booted, snapshots),
            Err(error) => panic!("{error}"),
        }
    }
}

async fn back_up(client: &Client, seed: u64) -> Result<Snapshot, Error> {
    client.backup(seed.to_string(), &random(seed, BACKUP_BYTES)[..]).await
}

async fn assert_holds(client: &Client, snapshots: &[Snapshot]) {
    assert_eq!(client.snapshots().await.unwrap(), snapshots);
    for snapshot in snapshots {
        let data = random(snapshot.name.parse().unwrap(), BACKUP_BYTES);
        assert!(restored(client, snapshot.id).await.unwrap() == data);
    }
    assert!(client.check().await.unwrap().is_clean());
}

async fn assert_gets_out(booted: Booted, mut snapshots: Vec<Snapshot>) {
    let client = booted.client("local").await.unwrap();
    // Not even one of duplicates alone, whose log entries would use up the room for `gc`.
    for seed in [0, 99] {
        assert!(matches!(back_up(&client, seed).await, Err(Error::DiskFull)));
    }
    assert_holds(&client, &snapshots).await;
    booted
        .owner()
        .await
        .unwrap()
        .add_tenant("web", &sealstore_client::Right::TENANT)
        .await
        .unwrap();
    for forgotten in snapshots.split_off(2) {
        client.forget(&[forgotten.id]).await.unwrap();
    }
    client.gc().now(true).await.unwrap();
    snapshots.push(back_up(&client, 99).await.unwrap());
    assert_holds(&client, &snapshots).await;
    assert_eq!(booted.stop().await.list(Path::new("index/ballast")).len(), 4);
}

#[tokio::test]
async fn uploads_stop_at_the_reserve() {
    let machine = Machine::new(0);
    let (booted, snapshots) = fill(&machine).await;
    assert!(booted.disk.image().used() > DISK_BYTES as u64 * 3 / 4);
    assert_gets_out(booted, snapshots).await;
}

#[tokio::test]
async fn another_program_takes_the_last_byte() {
    for restarts in [false, true] {
        let machine = Machine::new(0);
        let (mut booted, snapshots) = fill(&machine).await;
        booted.disk.leave_free(0);
        if restarts {
            booted = machine.boot_with(booted.stop().await, &Default::default()).unwrap();
        }
        assert_gets_out(booted, snapshots).await;
    }
}
