//! Damages and repairs a store by a seed, among backups and upkeep.

use std::{env, fs, path::PathBuf};

use rand::{Rng, SeedableRng, rngs::StdRng, seq::IndexedRandom};
use sealstore_server::ByteSize;
use sealstore_tests::data::{edited, random, text};

use super::{
    super::{assert_restores, ids},
    assert_check_is_exact, assert_clean, destroy, lost_ranges, restart, start, still_site,
};

async fn run(seed: u64) -> u64 {
    let (mut site, mut rng) = (still_site(), StdRng::seed_from_u64(seed));
    site.settings.frame_size = ByteSize::kib(128);
    site.encryption = (seed % 5 == 4).then(Default::default);
    if seed % 2 == 1 {
        site.settings.upkeep_memory = ByteSize::kib(4);
    }
    let (mut running, mut client) = start(&site).await;
    let (mut versions, mut live) =
        (vec![[text(seed, 500_000), random(seed, 300_000)].concat()], Vec::new());
    let (mut lost_bytes, mut taken) = (0, Vec::new());
    for _ in 0..25 {
        // Nothing but damage may cost a byte.
        let mut may_lose = false;
        match rng.random_range(0..10) {
            0..4 => {
                let mut data = versions.choose(&mut rng).unwrap().clone();
                if rng.random() {
                    data = edited(rng.random(), &data, *[2_000, 60_000].choose(&mut rng).unwrap());
                    versions.push(data.clone());
                }
                live.push((client.backup("data", &data[..]).await.unwrap(), data));
                assert_restores(&client, &live[live.len() - 1..]).await;
            }
            4 | 5 if !live.is_empty() => {
                let gone = live.swap_remove(rng.random_range(0..live.len()));
                client.forget(&[gone.0.id]).await.unwrap();
                client.gc().now(true).max_waste_percent(rng.random_range(0..2) * 10).await.unwrap();
            }
            6 => drop(client.optimize().await.unwrap()),
            7 if !taken.is_empty() => {
                let (file, bytes): (PathBuf, Vec<u8>) =
                    taken.swap_remove(rng.random_range(0..taken.len()));
                fs::write(file, bytes).unwrap();
                client.repair().await.unwrap();
            }
            _ => {
                let Some(file) = site.files("store/containers").choose(&mut rng).cloned() else {
                    continue;
                };
                taken.push((file.clone(), fs::read(&file).unwrap()));
                let start = rng.random_range(0..70);
                match rng.random_range(0..3) {
                    0 => fs::remove_file(file).unwrap(),
                    _ => destroy(&file, start..start + 30),
                }
                (running, client) = restart(&site, running).await;
                assert_check_is_exact(&client, &live).await;
                client.repair().await.unwrap();
                may_lose = true;
            }
        }
        let now = assert_check_is_exact(&client, &live).await;
        assert!(may_lose || now <= lost_bytes, "seed {seed}");
        lost_bytes = now;
    }
    let mut damaged = Vec::new();
    for each in &live {
        if !lost_ranges(&client, &each.0, &each.1).await.is_empty() {
            damaged.push(each.clone());
        }
    }
    if !damaged.is_empty() {
        client.forget(&ids(&damaged)).await.unwrap();
    }
    client.gc().now(true).await.unwrap();
    client.repair().await.unwrap();
    assert_clean(&client).await;
    running.stop().await;
    lost_bytes
}

#[tokio::test]
async fn after_a_repair_backups_are_whole_and_upkeep_loses_nothing_more() {
    let (seeds, mut lost_bytes) =
        (env::var("SEALSTORE_SEEDS").map_or(5, |it| it.parse().unwrap()), 0);
    for seed in 0..seeds {
        lost_bytes += run(seed).await;
    }
    assert!(lost_bytes > 0);
}
