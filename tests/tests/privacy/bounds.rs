//! No stored copy is referenced more than t times.

use std::{collections::HashSet, fs};

use futures_util::future::join_all;
use prost::Message;
use sealstore_client::{Access, Eviction, Method, Scheme};
use sealstore_proto::internal::{
    CountTable, HostFailure, HostReply, host_reply::Reply, host_request::Call,
};
use sealstore_tests::{
    boundary::{Tamper, edit_reply},
    data::random,
    privacy::{BOUNDED, ESTIMATED, MAX_REFERENCES, counted, hiding},
    restored,
};

use super::watched::{Watched, send};

const T: u32 = MAX_REFERENCES.get();
const CHUNK_BYTES: usize = 40;
/// More than the core remembers as frequent, so that the host sees every reference to some.
const CHUNKS: usize = 3000;

fn schemes() -> [Scheme; 5] {
    [
        counted(BOUNDED, 4096),
        counted(ESTIMATED, 1 << 17),
        counted(hiding(Access::Bucket, Eviction::LeastExternal), 256),
        counted(hiding(Access::Direct, Eviction::LeastRecent), 256),
        counted(hiding(Access::KAnonymous(3), Eviction::Random), 256),
    ]
}

fn data() -> Vec<u8> {
    random(1, CHUNKS * CHUNK_BYTES)
}

#[tokio::test]
async fn the_exact_scheme_shows_every_reference() {
    let store = Watched::new(Scheme::Exact).await;
    for _ in 0..2 * T {
        send(&store.client, &data(), CHUNK_BYTES).await;
    }
    assert_eq!(store.take_view().most_lookups(), 2 * T);
    store.stop().await;
}

#[tokio::test]
async fn counts_go_on_over_restarts_and_upkeep() {
    for scheme in schemes() {
        let (mut store, data) = (Watched::new(scheme).await, data());
        for round in 1..=2 * T + 1 {
            send(&store.client, &data, CHUNK_BYTES).await;
            let (chunks, fewest) = (store.totals().await.chunks, CHUNKS as u32 * round.div_ceil(T));
            // The sketch may overcount a chunk or two.
            let spare = u64::from(scheme == schemes()[1]) * 10;
            assert!((0..=spare).contains(&(chunks - u64::from(fewest))), "{scheme:?} {round}");
            if round == T + 1 {
                store.client.optimize().await.unwrap();
            } else if round != 2 {
                store.restart().await;
            }
        }
        assert_eq!(store.take_view().most_lookups(), T, "{scheme:?}");
        assert!(restored(&store.client, "data").await.unwrap() == data);
        store.stop().await;
    }
}

#[tokio::test]
async fn saved_counts_outlast_checkpoints_and_a_shortened_log() {
    let (mut store, data) = (Watched::new(schemes()[0]).await, data());
    let first = send(&store.client, &data, CHUNK_BYTES).await;
    send(&store.client, &data, CHUNK_BYTES).await;
    store.restart().await;
    store.client.forget(&[first]).await.unwrap();
    store.client.gc().now(true).max_waste_percent(0).await.unwrap();
    store.restart_after(|site| assert!(!site.path("store/log/0/00000001").exists())).await;
    for copies in [1, 2] {
        send(&store.client, &data, CHUNK_BYTES).await;
        assert_eq!(store.totals().await.chunks, copies * CHUNKS as u64);
    }
    store.stop().await;
}

#[tokio::test]
async fn the_bound_holds_over_crashes_and_lost_or_stale_counts() {
    for scheme in schemes() {
        let (mut store, data) = (Watched::new(scheme).await, data());
        for round in 0..11 {
            send(&store.client, &data, CHUNK_BYTES).await;
            let (index, old) = (store.site.path("store/index"), store.site.path("old"));
            match round {
                0 => store.restart().await,
                2 => store.crash().await,
                3 => store.restart_after(|site| site.copy("store/index", &old)).await,
                5 => store.restart_after(|site| site.copy("old", &index)).await,
                8 => store.lose_indexes().await,
                _ => {}
            }
        }
        assert_eq!(store.take_view().most_lookups(), T, "{scheme:?}");
        store.stop().await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn the_bound_holds_for_tenants_that_send_the_same_at_once() {
    for scheme in schemes() {
        let (store, data) = (Watched::new(scheme).await, data());
        let mut tenants = Vec::new();
        for name in 0..2 * T + 1 {
            tenants.push(store.running().tenant(&name.to_string()).await);
        }
        join_all(tenants.iter().map(|tenant| send(tenant, &data, CHUNK_BYTES))).await;
        let view = store.take_view();
        assert!(view.most_lookups() == T && view.indexed.len() >= 3 * CHUNKS, "{scheme:?}");
        assert!(restored(&tenants[0], "data").await.unwrap() == data);
        store.stop().await;
    }
}

#[tokio::test]
async fn a_table_that_fails_or_lies_costs_only_space() {
    let on_reads = |edit: fn(&mut Vec<bytes::Bytes>)| -> Tamper {
        Box::new(move |call, reply| {
            if matches!(call, Call::ReadCounts(_)) {
                edit_reply(reply, |reply| {
                    let Reply::Records(found) = reply else { panic!("{reply:?}") };
                    edit(&mut found.records)
                });
            }
        })
    };
    for access in [Access::Bucket, Access::Direct] {
        let store = Watched::new(counted(hiding(access, Eviction::Random), 256)).await;
        let (path, mut before, mut writes) =
            (store.site.path("store/index/counts.overflow"), None, 0);
        // As on a full disk, the older counts stay.
        let fails_a_write: Tamper = Box::new(move |call, reply| {
            if matches!(call, Call::WriteCounts(it) if it.table() == CountTable::Overflow) {
                writes += 1;
                if let Some(before) = before.take().filter(|_| writes == 9) {
                    fs::write(&path, before).unwrap();
                    let failure = Reply::Failure(HostFailure::DiskFull.into());
                    *reply = HostReply { reply: Some(failure) }.encode_to_vec();
                }
                before = fs::read(&path).ok();
            }
        });
        for tamper in [
            fails_a_write,
            on_reads(|values| values.iter_mut().step_by(2).for_each(|value| value.clear())),
            on_reads(|values| values.rotate_left(1)),
            on_reads(|values| values[0] = vec![7; values[0].len()].into()),
        ] {
            store.tamper(tamper);
            for _ in 0..=T {
                send(&store.client, &data(), CHUNK_BYTES).await;
            }
        }
        assert_eq!(store.take_view().most_lookups(), T, "{access:?}");
        assert!(restored(&store.client, "data").await.unwrap() == data());
        store.stop().await;
    }
}

#[tokio::test]
async fn the_table_is_accessed_as_the_policy_says() {
    let watch = async |access| {
        let store = Watched::new(counted(hiding(access, Eviction::LeastRecent), 256)).await;
        send(&store.client, &data(), CHUNK_BYTES).await;
        let slots: HashSet<_> = store.take_view().slots.concat().into_iter().collect();
        store.client.backup("one", &b"one more"[..]).await.unwrap();
        let widths: Vec<_> = store.take_view().slots.iter().map(Vec::len).collect();
        store.stop().await;
        (slots.len(), widths)
    };
    let (slots, widths) = watch(Access::Direct).await;
    assert!(slots >= CHUNKS - 256 && widths == [1, 1]);
    // A decoy may be drawn twice.
    let widths = watch(Access::KAnonymous(8)).await.1;
    assert!(widths.len() == 2 && widths.iter().all(|width| (4..=8).contains(width)), "{widths:?}");
    assert_eq!(watch(Access::Bucket).await.0, (CHUNKS - 256).div_ceil(16));
}

#[tokio::test]
async fn a_range_that_is_copied_is_not_counted_or_looked_up() {
    let method = Method::Bounded { max_references: 1.try_into().unwrap() };
    let (store, data) = (Watched::new(counted(method, 4096)).await, data());
    let mut source = send(&store.client, &data, CHUNK_BYTES).await;
    store.take_view();
    for _ in 0..3 {
        let mut upload = store.client.upload().await.unwrap();
        upload.copy(source, 0..data.len() as u64).await.unwrap();
        source = upload.commit("data").await.unwrap().id;
    }
    assert!(store.take_view().tags().is_empty() && store.totals().await.chunks == CHUNKS as u64);
    assert!(restored(&store.client, source).await.unwrap() == data);
    store.stop().await;
}
