//! Nothing links one epoch to the next, or one tenant to another.

use std::{fs, time::Duration};

use sealstore_client::{Access, Client, Eviction, Scheme};
use sealstore_proto::internal::{host_reply::Reply, host_request::Call};
use sealstore_tests::{
    boundary::edit_reply,
    data::{MIB, edited, random},
    privacy::{BOUNDED, ESTIMATED, counted, hiding},
    restored,
};

use super::watched::{View, Watched, send};

const LONG_EPOCH: Scheme = Scheme::Epoch { chunks: Some(1 << 20), time: None };

/// Duplicates, and then chunks that would be deltas.
fn twin_of(data: &[u8]) -> Vec<u8> {
    [&data[..data.len() / 2], &edited(1, &data[data.len() / 2..], 5000)].concat()
}

/// Stores the twin of `data`, which the host saw as `first`, and checks that nothing links the
/// two: not the backup, not upkeep, and not an index that is built anew.
async fn assert_apart(store: &mut Watched, client: &Client, data: &[u8], first: &View) {
    let twin = twin_of(data);
    let second = store.watch(client, "data", &twin).await;
    assert!(!second.links_to(first) && !second.lookups.is_empty());
    assert!(second.written() >= twin.len());
    assert!(restored(client, "data").await.unwrap() == twin);

    let before = store.totals().await;
    store.client.optimize().await.unwrap();
    store.client.gc().now(true).max_waste_percent(0).await.unwrap();
    let after = store.totals().await;
    assert!(after.chunks == before.chunks && after.delta_chunks == before.delta_chunks);
    assert!(after.after_compression_bytes >= (data.len() + twin.len()) as u64);

    store.take_view();
    store.lose_indexes().await;
    assert!(store.take_view().indexed.len() >= first.indexed.len() + second.indexed.len());
}

#[tokio::test]
async fn the_host_links_twins_that_no_scheme_separates() {
    for scheme in [Scheme::Exact, Scheme::PerTenant, LONG_EPOCH] {
        let (mut store, data) = (Watched::new(scheme).await, random(1, MIB));
        let first = store.watch(&store.client, "data", &data).await;
        store.restart().await;
        let second = store.watch(&store.client, "data", &twin_of(&data)).await;
        assert!(second.links_to(&first) && second.written() < data.len() / 20, "{scheme:?}");
        store.stop().await;
    }
}

#[tokio::test]
async fn an_epoch_ends_after_its_chunks_counted_over_restarts() {
    let mut store = Watched::new(Scheme::Epoch { chunks: Some(300), time: None }).await;
    let data = random(2, MIB);
    let first = store.watch(&store.client, "data", &data).await;
    let filler = random(3, 100 * (300 - store.totals().await.chunks as usize));
    store.restart().await;
    send(&store.client, &filler, 100).await;
    store.restart().await;
    let client = store.client.clone();
    assert_apart(&mut store, &client, &data, &first).await;
    store.stop().await;
}

#[tokio::test]
async fn an_epoch_ends_after_its_time() {
    let time = Duration::from_secs(1);
    let mut store = Watched::new(Scheme::Epoch { chunks: None, time: Some(time) }).await;
    let (client, data) = (store.client.clone(), random(4, MIB));
    let first = store.watch(&client, "data", &data).await;
    tokio::time::sleep(time).await;
    assert_apart(&mut store, &client, &data, &first).await;
    store.stop().await;
}

#[tokio::test]
async fn a_full_table_ends_its_epoch() {
    let (mut store, data) = (Watched::new(counted(BOUNDED, 256)).await, random(5, MIB));
    let first = store.watch(&store.client, "data", &data).await;
    send(&store.client, &random(6, 100 * 200), 100).await;
    let client = store.client.clone();
    assert_apart(&mut store, &client, &data, &first).await;
    store.stop().await;
}

#[tokio::test]
async fn whatever_puts_the_counts_in_doubt_ends_their_epoch() {
    let bucket = hiding(Access::Bucket, Eviction::LeastExternal);
    let [bounded, estimated, hiding] = [BOUNDED, ESTIMATED, bucket].map(|it| counted(it, 256));
    for scheme in [LONG_EPOCH, bounded, estimated, hiding] {
        let (mut store, data) = (Watched::new(scheme).await, random(7, MIB / 4));
        let mut views = vec![store.watch(&store.client, "data", &data).await];
        for doubt in 0..3 {
            match doubt {
                0 => drop(store.running().owner().await.rotate_key().await.unwrap()),
                1 => store.crash().await,
                // The counts that this stop saves are used, and must not come back.
                _ => {
                    store.restart().await;
                    store.client.backup("other", &b"other"[..]).await.unwrap();
                    store.crash().await;
                }
            }
            let view = store.watch(&store.client, "data", &data).await;
            assert!(view.written() >= data.len(), "{scheme:?} {doubt}");
            assert!(!views.iter().any(|earlier| view.links_to(earlier)), "{scheme:?} {doubt}");
            views.push(view);
        }
        store.stop().await;
    }
}

#[tokio::test]
async fn a_long_upload_changes_its_tags_as_it_goes() {
    let store = Watched::new(Scheme::Epoch { chunks: Some(500), time: None }).await;
    let data = random(8, 500 * 100).repeat(4);
    send(&store.client, &data, 100).await;
    let view = store.take_view();
    assert!(view.most_lookups() == 1 && view.written() >= data.len());
    assert!(restored(&store.client, "data").await.unwrap() == data);
    store.stop().await;
}

#[tokio::test]
async fn tenants_share_nothing_in_one_group_or_through_a_lying_index() {
    let (mut store, data) = (Watched::new(Scheme::PerTenant).await, random(9, MIB));
    let mut tenants = Vec::new();
    for name in ["a", "b", "c"] {
        tenants.push(store.running().tenant(name).await);
        let owner = store.running().owner().await;
        owner.edit_policy(|policy| policy.set_sharing_group(name, Some("team"))).await.unwrap();
    }
    let first = store.watch(&tenants[0], "data", &data).await;
    // Now they are among the most frequent chunks too.
    assert!(store.watch(&tenants[0], "data", &data).await.written() == 0);

    let theirs = first.created.iter().next().unwrap().clone();
    store.tamper(Box::new(move |call, reply| {
        if matches!(call, Call::FindTags(_)) {
            edit_reply(reply, |reply| {
                let Reply::Hits(found) = reply else { panic!("{reply:?}") };
                found.containers = vec![theirs.clone()];
                found.hits.fill(1);
            });
        }
    }));
    assert!(store.watch(&tenants[1], "data", &data).await.written() >= data.len());
    store.tamper(Box::new(|_, _| {}));
    assert_apart(&mut store, &tenants[2], &data, &first).await;
    store.stop().await;
}

#[tokio::test]
async fn a_lost_chunk_is_healed_only_from_its_own_side() {
    let (mut store, data) = (Watched::new(Scheme::PerTenant).await, random(10, MIB));
    store.client.backup("data", &data[..]).await.unwrap();
    let spoil = |site: &sealstore_tests::Site| {
        let file = &site.files("store/containers")[0];
        let mut bytes = fs::read(file).unwrap();
        bytes[8192..MIB / 2].fill(0);
        fs::write(file, bytes).unwrap();
    };
    store.restart_after(spoil).await;
    let other = store.running().tenant("other").await;
    other.backup("data", &data[..]).await.unwrap();
    let report = store.client.repair().await.unwrap();
    assert!(report.lost_chunks > 0 && report.healed_chunks == 0, "{report:?}");
    store.client.gc().await.unwrap();
    assert!(restored(&store.client, "data").await.is_err());

    store.client.backup("again", &data[..]).await.unwrap();
    assert!(restored(&store.client, "data").await.unwrap() == data);
    assert_eq!(store.client.repair().await.unwrap().lost_chunks, 0);
    store.stop().await;
}
