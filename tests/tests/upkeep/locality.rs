//! When uploads defer their deltas.

use rand::{SeedableRng, rngs::StdRng, seq::SliceRandom};
use sealstore_client::{SnapshotId, StoreTotals};
use sealstore_server::{ByteSize, Deltas, Settings};
use sealstore_tests::{
    Site,
    data::{edited, random},
    restored,
};

use super::container_bytes;

const PIECES: u64 = 300;

/// Stores pieces in a container each and then, from a cold start, an edit of them all at once.
async fn scattered_edit(settings: impl FnOnce(&mut Settings)) -> (Site, StoreTotals) {
    let mut site = Site::default();
    settings(&mut site.settings);
    let mut pieces: Vec<_> = (0..PIECES).map(|seed| random(seed, 8000)).collect();
    let running = site.start().await;
    let client = running.owner().await.client().await.unwrap();
    for piece in &pieces {
        client.backup("data", &piece[..]).await.unwrap();
    }
    running.stop().await;

    let running = site.start().await;
    let (client, mut data) = (running.owner().await.client().await.unwrap(), Vec::new());
    pieces.shuffle(&mut StdRng::seed_from_u64(1));
    for half in pieces.chunks(150) {
        let mut upload = client.upload().await.unwrap();
        data.clear();
        for (seed, piece) in (0..).zip(half) {
            let piece = edited(seed, piece, 8000);
            upload.chunk(&piece).await.unwrap();
            data.extend(piece);
            if seed % 30 == 29 {
                upload.flush().await.unwrap();
                // Waiting for an answer keeps the next pieces out of this batch.
                upload.can_copy_from(SnapshotId::from_bytes([0; 16])).await.unwrap();
            }
        }
        upload.commit("data").await.unwrap();
    }
    running.stop().await;

    let running = site.start().await;
    let client = running.owner().await.client().await.unwrap();
    assert!(restored(&client, "data").await.unwrap() == data);
    let totals = client.stats().await.unwrap().store.unwrap();
    running.stop().await;
    (site, totals)
}

#[tokio::test]
async fn scattered_bases_are_deferred_and_the_backlog_outlives_a_restart() {
    let (site, totals) = scattered_edit(|_| {}).await;
    assert!((100..140).contains(&totals.delta_chunks), "{totals:?}");
    assert!(totals.deferred_bytes > 150 * 8000, "{totals:?}");
    let running = site.start().await;
    let client = running.owner().await.client().await.unwrap();
    client.optimize().await.unwrap();
    assert_eq!(client.stats().await.unwrap().store.unwrap().deferred_bytes, 0);
    assert!(container_bytes(&site) < PIECES as usize * 8000 * 11 / 10);
    running.stop().await;
}

#[tokio::test]
async fn a_full_backlog_makes_deltas_inline_again() {
    let (_, totals) = scattered_edit(|settings| {
        (settings.deltas, settings.backlog) = (Deltas::Threshold, ByteSize::kb(500));
    })
    .await;
    assert!((140..=150).contains(&totals.delta_chunks), "{totals:?}");
    assert!((140 * 8000..151 * 8000).contains(&totals.deferred_bytes), "{totals:?}");
}

#[tokio::test]
async fn the_baselines_never_defer() {
    let (_, forward) = scattered_edit(|settings| settings.deltas = Deltas::Forward).await;
    assert!(forward.delta_chunks > 280 && forward.deferred_bytes == 0, "{forward:?}");
    let (_, selective) = scattered_edit(|settings| settings.deltas = Deltas::Selective).await;
    assert_eq!((selective.delta_chunks, selective.deferred_bytes), (0, 0));
}
