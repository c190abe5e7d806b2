//! What `check`, `repair` and a restore make of a damaged store.

mod checking;
mod gaps;
mod healing;
mod last_good;
mod mending;
mod model;
mod promises;
mod relays;
mod rot;

use std::{fs, ops::Range, path::Path, time::Duration};

use sealstore_client::{CheckReport, Client, Damage, DamagedSnapshot, Piece, Snapshot};
use sealstore_tests::{Running, Site};

/// A site whose daemon leaves damage as it is, until a client asks for upkeep.
fn still_site() -> Site {
    let mut site = Site::default();
    site.settings.repairs_itself = false;
    site
}

/// A daemon, and its owner acting for the local tenant.
async fn start(site: &Site) -> (Running, Client) {
    let running = site.start().await;
    let client = running.owner().await.client().await.unwrap();
    (running, client)
}

/// So that no cache still has what the disk has lost.
async fn restart(site: &Site, running: Running) -> (Running, Client) {
    running.stop().await;
    start(site).await
}

/// Zeroes these percents of a file, which is more than parity mends.
fn destroy(file: &Path, percents: Range<usize>) {
    let mut bytes = fs::read(file).unwrap();
    let length = bytes.len();
    bytes[length * percents.start / 100..length * percents.end / 100].fill(0);
    fs::write(file, bytes).unwrap();
}

/// Tiny chunks make for a large recipe and a large table in little data.
async fn back_up_in_tiny_chunks(client: &Client, data: &[u8]) -> Snapshot {
    let mut upload = client.upload().await.unwrap();
    for chunk in data.chunks(16) {
        upload.chunk(chunk).await.unwrap();
    }
    upload.commit("data").await.unwrap()
}

async fn check(client: &Client) -> (CheckReport, Vec<DamagedSnapshot>) {
    let mut named = Vec::new();
    let on_damage = |damage| {
        if let Damage::Snapshot(snapshot) = damage {
            named.push(snapshot);
        }
    };
    (client.check().on_damage(on_damage).await.unwrap(), named)
}

async fn damaged_count(client: &Client) -> usize {
    client.snapshots().await.unwrap().iter().filter(|snapshot| snapshot.damaged).count()
}

/// The deadline only turns a hang into a failure.
async fn until(mut is_so: impl AsyncFnMut() -> bool) {
    let wait = async {
        while !is_so().await {
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    };
    assert!(tokio::time::timeout(Duration::from_secs(120), wait).await.is_ok(), "it never happens");
}

async fn assert_clean(client: &Client) {
    let report = client.check().await.unwrap();
    assert!(report.is_clean(), "{report:?}");
}

/// The ranges that a restore cannot read. All else must be `data`'s.
async fn lost_ranges(client: &Client, snapshot: &Snapshot, data: &[u8]) -> Vec<Range<u64>> {
    let mut download = client.download(snapshot.id).await.unwrap();
    download.request(std::iter::once(0..snapshot.size));
    let (mut offset, mut lost) = (0, Vec::<Range<u64>>::new());
    while let Some(piece) = download.next_piece().await.unwrap() {
        match piece {
            Piece::Content(content) => {
                assert!(data[offset as usize..].starts_with(&content));
                offset += content.len() as u64;
            }
            Piece::Lost(length) => {
                let start =
                    lost.pop_if(|last| last.end == offset).map_or(offset, |last| last.start);
                offset += length;
                lost.push(start..offset);
            }
            other => panic!("{other:?}"),
        }
    }
    assert_eq!(offset, snapshot.size);
    lost
}

/// Checks that `check` names just what restores cannot read, and returns how many bytes that is.
async fn assert_check_is_exact(client: &Client, history: &[(Snapshot, Vec<u8>)]) -> u64 {
    let ((report, named), mut bytes) = (check(client).await, 0);
    assert_eq!(report.damaged_snapshots, named.len() as u64);
    for (snapshot, data) in history {
        let found = named.iter().find(|found| found.snapshot.id == snapshot.id);
        let lost = lost_ranges(client, snapshot, data).await;
        assert_eq!(found.map(|found| found.lost.clone()).unwrap_or_default(), lost);
        bytes += lost.iter().map(|range| range.end - range.start).sum::<u64>();
    }
    bytes
}
