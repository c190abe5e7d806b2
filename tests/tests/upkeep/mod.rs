//! Garbage collection, optimizing, checking and repairing.

mod collecting;
mod crashes;
mod damage;
mod ledger;
mod locality;
mod model;
mod optimizing;
mod races;
mod ransomware;
mod retention;
mod shortening;

use sealstore_chunking::Chunker;
use sealstore_client::{Client, Snapshot, SnapshotId, Upload};
use sealstore_proto::v1::{self, upkeep::Task};
use sealstore_tests::{
    Site,
    data::{edited, random, text},
    restored,
};

/// Far enough ahead that the default undo period is over.
const MUCH_LATER: i64 = 30;
const COLLECT: Task =
    Task::Collect(v1::Collect { now: false, max_waste_percent: Some(0), gives_up_lost: false });
const OPTIMIZE: Task = Task::Optimize(v1::Optimize { target: 0.0 });

type History = Vec<(Snapshot, Vec<u8>)>;

/// Backs up `count` versions of half text and half noise, each with edits every `spacing` bytes.
async fn history(client: &Client, count: u64, length: usize, spacing: usize) -> History {
    let (mut data, mut all) = ([text(1, length / 2), random(1, length / 2)].concat(), Vec::new());
    for seed in 0..count {
        all.push((client.backup("data", &data[..]).await.unwrap(), data.clone()));
        data = edited(seed, &data, spacing);
    }
    all
}

fn ids(history: &[(Snapshot, Vec<u8>)]) -> Vec<SnapshotId> {
    history.iter().map(|(snapshot, _)| snapshot.id).collect()
}

async fn assert_restores(client: &Client, history: &[(Snapshot, Vec<u8>)]) {
    for (snapshot, data) in history {
        assert!(restored(client, snapshot.id).await.unwrap() == *data, "{snapshot:?}");
    }
}

/// Appends `data`, and returns once the core has chosen how to store all of it.
async fn append(upload: &mut Upload, mut data: &[u8]) {
    for length in Chunker::default().cuts(data, true).collect::<Vec<_>>() {
        upload.chunk(data.split_off(..length).unwrap()).await.unwrap();
    }
    wait_for_core(upload).await;
}

async fn wait_for_core(upload: &mut Upload) {
    upload.flush().await.unwrap();
    assert!(!upload.can_copy_from(SnapshotId::from_bytes([0; 16])).await.unwrap());
}

fn container_bytes(site: &Site) -> usize {
    site.bytes_in("store/containers")
}
