//! The power goes before each change to the disk, while a volume is written and collected.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::SeqCst},
    mpsc,
};

use rand::{SeedableRng, rngs::StdRng};
use sealstore_client::{DiskOptions, Part, StoreSetup};
use sealstore_tests::{
    data::random,
    disk::{Image, Operation},
    restored,
};

use super::{
    Outcome,
    machine::{Booted, Caches, Machine},
    require,
    workload::TENANTS,
};

const SIZE: usize = 100_000;
/// Each overwrites some of the one before, and the third is a trim.
const WRITES: [(usize, usize); 4] =
    [(0, 60_000), (30_001, 50_000), (4096, 40_000), (70_000, 30_000)];

struct History {
    /// As they were at the end.
    caches: Caches,
    /// The volume after each flush.
    states: Vec<Vec<u8>>,
    /// The disk, and the last state that was acknowledged by then.
    moments: Vec<(Image, usize)>,
}

async fn record(machine: &Machine, ignored: Option<Operation>) -> Outcome<History> {
    let booted = machine.boot(Image::default())?;
    booted.owner().await?.init(StoreSetup::default()).await?;
    let client = booted.client(TENANTS[0]).await?;
    let volume = client.create_volume("v", [Part::Zeros(SIZE as u64)]).await?;
    let disk = client.open_volume(&volume, DiskOptions::new("test")).await?;
    let ((sender, moments), flushed) = (mpsc::channel(), Arc::new(AtomicUsize::new(0)));
    let acknowledged = flushed.clone();
    booted.disk.ignore(ignored);
    booted.disk.watch(Some(Box::new(move |operation, _, image| {
        if operation != Operation::Look {
            sender.send((image.clone(), acknowledged.load(SeqCst))).unwrap();
        }
        None
    })));
    let mut states = vec![vec![0; SIZE]];
    for (number, (start, length)) in WRITES.into_iter().enumerate() {
        let mut state = states[number].clone();
        let written = &mut state[start..][..length];
        if number == 2 {
            written.fill(0);
            disk.discard(start as u64..(start + length) as u64).await?;
        } else {
            written.copy_from_slice(&random(number as u64, length));
            disk.write(start as u64, written.to_vec()).await?;
        }
        states.push(state);
        disk.flush().await?;
        flushed.fetch_add(1, SeqCst);
        if number == 2 {
            let report = client.gc().now(true).max_waste_percent(0).await?;
            require(report.removed_bytes > 0, || "nothing was collected".into())?;
        }
    }
    booted.disk.watch(None);
    let last = (booted.disk.image(), WRITES.len());
    disk.close().await?;
    let caches = machine.caches(booted.stop().await);
    Ok(History { states, caches, moments: moments.into_iter().chain([last]).collect() })
}

async fn verify(booted: &Booted, allowed: &[Vec<u8>]) -> Outcome {
    let client = booted.client(TENANTS[0]).await?;
    let content = restored(&client, client.volume("v").await?.id).await?;
    require(allowed.contains(&content), || "the volume has lost a flush, or half of one".into())?;
    require(client.check().await?.is_clean(), || "the store is damaged".into())
}

async fn cut_power_everywhere(ignored: Option<Operation>) -> Outcome {
    let (machine, mut rng) = (Machine::new(0), StdRng::seed_from_u64(0));
    let History { states, caches, moments } = record(&machine, ignored).await?;
    let caches = [caches, Caches::default()];
    for (place, (image, flushed)) in moments.into_iter().enumerate() {
        let image = image.after_power_cut(&mut rng, [0.0, 0.5, 0.9][place % 3]);
        let booted = machine.boot_with(image, &caches[place % 2])?;
        let verified = verify(&booted, &states[flushed..states.len().min(flushed + 2)]).await;
        booted.stop().await;
        verified.map_err(|loss| format!("before change {place}: {loss}"))?;
    }
    Ok(())
}

#[tokio::test]
async fn a_volume_keeps_every_flush_through_a_power_cut() {
    cut_power_everywhere(None).await.unwrap();
}

#[tokio::test]
async fn the_volume_test_finds_a_disk_that_ignores_syncs() {
    let loss = cut_power_everywhere(Some(Operation::SyncFolder)).await.unwrap_err();
    assert!(loss.to_string().starts_with("before change"), "{loss}");
}
