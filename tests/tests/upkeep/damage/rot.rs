//! One flipped byte, or one zeroed sector, in any file of a store.

use std::{env, fs, path::Path};

use rand::{Rng, SeedableRng, rngs::StdRng};
use sealstore_client::Client;
use sealstore_tests::{Site, data::random};

use super::{
    super::{History, assert_restores, history, ids},
    assert_clean, start, still_site,
};

const SECTOR_BYTES: usize = 4096;

/// A store with every kind of object, whose log has been shortened.
async fn fill(site: &Site) -> History {
    let (running, client) = start(site).await;
    let mut all = history(&client, 4, 300_000, 20_000).await;
    running.owner().await.rotate_key().await.unwrap();
    client.forget(&ids(&all.drain(..1).collect::<Vec<_>>())).await.unwrap();
    client.gc().now(true).max_waste_percent(0).await.unwrap();
    for data in [random(7, 100), random(8, 30_000)] {
        all.push((client.backup("small", &data[..]).await.unwrap(), data));
    }
    running.stop().await;
    all
}

async fn assert_whole(client: &Client, all: &History) {
    assert_eq!(client.snapshots().await.unwrap().len(), all.len());
    assert_restores(client, all).await;
}

/// Returns whether `check` found the damage.
async fn survive(site: &Site, all: &History, file: &Path, damaged: &[u8]) -> bool {
    let sound = fs::read(file).unwrap();
    fs::write(file, damaged).unwrap();
    let (running, client) = start(site).await;
    let is_found = !client.check().await.unwrap().is_clean();
    assert_whole(&client, all).await;
    let report = client.repair().await.unwrap();
    assert_eq!([report.mendable_objects, report.damaged_objects, report.lost_chunks], [0; 3]);
    assert_clean(&client).await;
    // Deduplication has its index back too.
    let chunks = async || client.stats().await.unwrap().store.unwrap().chunks;
    let before = chunks().await;
    client.backup("again", &all[0].1[..]).await.unwrap();
    assert_eq!(chunks().await, before);
    running.stop().await;
    assert!(
        !is_found || file.starts_with(site.path("store/index")) || fs::read(file).unwrap() == sound
    );
    site.copy("pristine", &site.path("store"));
    is_found
}

#[tokio::test]
async fn is_harmless_or_found_and_then_repaired() {
    let (site, mut rng) = (still_site(), StdRng::seed_from_u64(1));
    let all = fill(&site).await;
    site.copy("store", &site.path("pristine"));
    let (mut files, mut counts) = (site.files("store"), [0; 2]);
    // Those only take up room.
    files.retain(|file| !file.starts_with(site.path("store/index/ballast")));
    for file in &files {
        let sound = fs::read(file).unwrap();
        let mut starts: Vec<_> = (0..sound.len()).step_by(SECTOR_BYTES).collect();
        if env::var_os("SEALSTORE_EVERY_SECTOR").is_none() && !starts.is_empty() {
            starts = vec![starts[rng.random_range(0..starts.len())]];
        }
        for start in starts {
            let sector = start..sound.len().min(start + SECTOR_BYTES);
            let (mut flipped, mut zeroed) = (sound.clone(), sound.clone());
            flipped[rng.random_range(sector.clone())] ^= 1 << rng.random_range(0..8);
            zeroed[sector].fill(0);
            for damaged in [flipped, zeroed].into_iter().filter(|damaged| *damaged != sound) {
                println!("{} from byte {start}", file.display());
                let is_found = survive(&site, &all, file, &damaged).await;
                assert!(is_found || !file.starts_with(site.path("store/containers")));
                counts[usize::from(is_found)] += 1;
            }
        }
    }
    println!("{} files: {} harmless, {} found and repaired", files.len(), counts[0], counts[1]);
    assert!(counts[1] >= files.len(), "{counts:?}");
}
