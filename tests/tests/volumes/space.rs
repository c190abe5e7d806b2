//! What volumes store, share and give back.

use sealstore_client::{Client, Error, Limits, Part, StoreTotals};
use sealstore_tests::{data::random, restored};

use super::{BLOCK, all_of, filled, open, site};

async fn totals(owner: &Client) -> StoreTotals {
    owner.stats().await.unwrap().store.unwrap()
}

#[tokio::test]
async fn two_tenants_store_one_image_once_and_gc_frees_what_both_have_left() {
    let (site, image) = (site(), random(1, 8 << 20));
    let running = site.start().await;
    let owner = running.owner().await.client().await.unwrap();
    let first = filled(&running.tenant("a").await, &image).await;
    let once = site.bytes_in("store/containers");
    let second = filled(&running.tenant("b").await, &image).await;
    assert!(site.bytes_in("store/containers") < once + once / 100);

    first.write(0, random(2, 2 << 20)).await.unwrap();
    first.discard(2 << 20..8 << 20).await.unwrap();
    first.flush().await.unwrap();
    owner.gc().await.unwrap();
    assert!(all_of(&second).await == image);
    second.discard(0..7 << 20).await.unwrap();
    second.close().await.unwrap();
    owner.gc().max_waste_percent(0).await.unwrap();
    assert_eq!(totals(&owner).await.unique_bytes, 3 << 20);
    assert!(site.bytes_in("store/containers") < once / 2);
    running.stop().await;
}

#[tokio::test]
async fn snapshots_clones_and_flushes_cost_no_more_in_a_huge_volume() {
    let site = site();
    let running = site.start().await;
    let client = running.owner().await.client().await.unwrap();
    // 16 million equal blocks, which have no boundary for the nodes of a recipe to end at.
    let (mut source, mut size) = (filled(&client, &[7; 1 << 20]).await.volume().id, 1 << 20);
    for name in ["a", "b", "c", "huge"] {
        let parts = vec![Part::Shared(source, 0..size); 16];
        (source, size) = (client.create_volume(name, parts).await.unwrap().id, 16 * size);
    }
    let ocalls = async || running.daemon.counters().await.unwrap().ocalls;
    let (before, calls) = (totals(&client).await, ocalls().await);

    let disk = open(&client, "huge").await;
    disk.discard(BLOCK as u64..3 * BLOCK as u64).await.unwrap();
    disk.write(size / 2, vec![9; BLOCK]).await.unwrap();
    disk.flush().await.unwrap();
    let snapshot = client.snapshot_volume(disk.volume(), "huge").await.unwrap();
    let parts = [Part::Shared(snapshot.id, 0..size), Part::Zeros(1 << 50)];
    client.create_volume("clone", parts).await.unwrap();
    let after = totals(&client).await;
    assert_eq!(after.unique_bytes - before.unique_bytes, BLOCK as u64);
    assert!(after.metadata_bytes - before.metadata_bytes < 100_000 && ocalls().await - calls < 300);

    let clone = open(&client, "clone").await;
    assert_eq!(clone.read(size / 2 - 1..size / 2 + 1).await.unwrap(), [7, 9]);
    assert_eq!(clone.read(size - 1..size + 1).await.unwrap(), [7, 0]);
    let extents = clone.extents(0..4 * BLOCK as u64).await.unwrap();
    let blocks = extents.iter().map(|it| (it.length as usize / BLOCK, it.is_hole));
    assert_eq!(Vec::from_iter(blocks), [(1, false), (2, true), (1, false)]);
    running.stop().await;
}

#[tokio::test]
async fn a_quota_counts_the_size_and_a_deleted_volume_can_come_back() {
    let site = site();
    let running = site.start().await;
    let (client, mut limits) = (running.tenant("a").await, Limits::default());
    limits.quota_bytes = Some(100_000);
    running.owner().await.edit_policy(|policy| policy.set_limits("a", limits)).await.unwrap();
    let content = random(1, 90_000);
    let disk = filled(&client, &content).await;
    disk.write(0, content[..BLOCK].to_vec()).await.unwrap();
    disk.close().await.unwrap();
    let volume = client.volume("v").await.unwrap();
    assert!(matches!(client.resize_volume(&volume, 100_001).await, Err(Error::OverQuota)));
    assert!(matches!(
        client.create_volume("w", [Part::Zeros(10_001)]).await,
        Err(Error::OverQuota)
    ));
    assert!(matches!(client.backup("b", &content[..]).await, Err(Error::OverQuota)));

    let volume = client.resize_volume(&volume, 100_000).await.unwrap();
    client.delete_volume(&volume).await.unwrap();
    assert!(
        client.volumes().await.unwrap().is_empty() && client.snapshots().await.unwrap().is_empty()
    );
    running.owner().await.client().await.unwrap().gc().await.unwrap();
    client.unforget(&[volume.id]).await.unwrap();
    assert!(restored(&client, "v").await.unwrap() == [content, vec![0; 10_000]].concat());
    running.stop().await;
}

#[tokio::test]
async fn damage_fails_only_its_own_reads_and_makes_the_volume_read_only() {
    let mut site = site();
    site.settings.parity_percent = 0;
    let (running, content) = (site.start().await, random(1, 1 << 20));
    let client = running.owner().await.client().await.unwrap();
    filled(&client, &content).await.close().await.unwrap();
    running.stop().await;
    let largest = site.largest_container();
    let mut bytes = std::fs::read(&largest).unwrap();
    bytes[500_000..520_000].fill(0);
    std::fs::write(largest, bytes).unwrap();

    let running = site.start().await;
    let client = running.owner().await.client().await.unwrap();
    assert_eq!(client.repair().await.unwrap().damaged_snapshots, 1);
    client.gc().await.unwrap();
    let disk = open(&client, "v").await;
    let (good, bad) = tokio::join!(disk.read(0..400_000), disk.read(400_000..600_000));
    assert!(good.unwrap() == content[..400_000] && matches!(bad, Err(Error::Damaged)));
    assert!(disk.volume().damaged && matches!(disk.write(0, vec![1]).await, Err(Error::Damaged)));
    assert!(matches!(client.snapshot_volume(disk.volume(), "v").await, Err(Error::Damaged)));
    running.stop().await;
}

#[tokio::test]
async fn gc_merges_the_containers_that_small_flushes_leave() {
    let (site, mut image) = (site(), random(1, 4 << 20));
    let running = site.start().await;
    let client = running.owner().await.client().await.unwrap();
    let disk = filled(&client, &image).await;
    client.gc().await.unwrap();
    // Each of these leaves so little waste that no sweep would take its container.
    for place in 0..50 {
        let (at, data) = (20 * place * BLOCK, random(place as u64 + 2, 16 * BLOCK));
        image[at..at + data.len()].copy_from_slice(&data);
        disk.write(at as u64, data).await.unwrap();
        disk.flush().await.unwrap();
    }
    assert!(site.files("store/containers").len() > 50);
    assert!(!client.gc().await.unwrap().was_full_pass);
    assert!(site.files("store/containers").len() < 10);
    disk.close().await.unwrap();
    assert!(all_of(&open(&client, "v").await).await == image);
    running.stop().await;
}

#[tokio::test]
async fn the_files_of_small_flushes_do_not_pile_up() {
    const FLUSHES: usize = 100;
    let site = site();
    let running = site.start().await;
    let client = running.owner().await.client().await.unwrap();
    let mut content = vec![0; 2 * FLUSHES * BLOCK];
    let disk = filled(&client, &content).await;
    let files =
        || ["log", "spares", "containers"].map(|it| site.files(&format!("store/{it}")).len());
    for round in 0..2 {
        for block in round * FLUSHES..(round + 1) * FLUSHES {
            let bytes = random(block as u64, BLOCK);
            content[block * BLOCK..][..BLOCK].copy_from_slice(&bytes);
            disk.write((block * BLOCK) as u64, bytes).await.unwrap();
            disk.flush().await.unwrap();
        }
        client.gc().await.unwrap();
        assert!(files().iter().sum::<usize>() < FLUSHES / 2, "{:?}", files());
    }
    assert!(all_of(&disk).await == content);
    running.stop().await;
}
