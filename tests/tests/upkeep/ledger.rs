//! The ledger that `gc` and `optimize` keep: it saves work, and no lie about it loses data.

use std::{
    fs,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
};

use sealstore_client::{Client, UpkeepReport};
use sealstore_proto::internal::{host_reply::Reply, host_request::Call};
use sealstore_tests::{
    Running, Site,
    boundary::{Tap, edit_reply},
    data::{MIB, edited, random, text},
};

use super::{
    COLLECT, History, MUCH_LATER, OPTIMIZE, assert_restores, container_bytes, history, ids,
};

const FILES: [&str; 2] = ["store/index/ledger.root", "store/index/ledger.pages"];

async fn start(site: &Site, tap: &Tap) -> (Running, Client) {
    let running = site.start_with(tap.install(site.options())).await;
    let client = running.owner().await.client().await.unwrap();
    (running, client)
}

async fn tend(client: &Client, full: bool) -> [UpkeepReport; 2] {
    let collected = client.gc().now(true).full(full).await.unwrap();
    let reports = [collected, client.optimize().full(full).await.unwrap()];
    assert!(reports.iter().all(|report| !report.ledger_was_wrong));
    reports
}

/// Counts the calls that read the store or its caches, and the bytes of their replies.
fn count_reads(tap: &Tap) -> Arc<[AtomicUsize; 2]> {
    let counts = Arc::new([AtomicUsize::new(0), AtomicUsize::new(0)]);
    let own = counts.clone();
    tap.tamper(Some(Box::new(move |call, reply| {
        let things = match call {
            Call::Read(read) => read.reads.len(),
            Call::ReadTables(read) => read.containers.len(),
            Call::ReadLedger(_) | Call::ReadCatalog(_) | Call::ReadDirectory(_) | Call::List(_) => {
                1
            }
            _ => return,
        };
        own[0].fetch_add(things, SeqCst);
        own[1].fetch_add(reply.len(), SeqCst);
    })));
    counts
}

/// Makes so many small snapshots, each with a container of its own.
async fn fill(client: &Client, count: u64) {
    for seed in 0..count {
        client.backup("other", &random(seed + 100, 2000)[..]).await.unwrap();
    }
}

#[tokio::test]
async fn the_same_change_costs_no_more_than_twice_the_reads_in_ten_times_the_store() {
    let mut reads = Vec::new();
    for others in [150, 1500] {
        let (site, tap) = (Site::in_memory(), Tap::deaf());
        let (running, client) = start(&site, &tap).await;
        fill(&running.tenant("other").await, others).await;
        let mut all = history(&client, 2, MIB, 100_000).await;
        assert_eq!(tend(&client, false).await.map(|it| it.was_full_pass), [true, false]);
        let data = edited(7, &all[1].1, 100_000);
        all.push((client.backup("data", &data[..]).await.unwrap(), data));
        client.forget(&[all.remove(0).0.id]).await.unwrap();
        running.stop().await;

        let (_running, client) = start(&site, &tap).await;
        let counts = count_reads(&tap);
        let taken = || counts.each_ref().map(|count| count.swap(0, SeqCst));
        let collected = client.gc().now(true).await.unwrap();
        let by_gc = taken();
        let optimized = client.optimize().await.unwrap();
        reads.push([by_gc, taken()].concat());
        assert!(collected.dropped_chunks > 0 && optimized.rewritten_chunks > 0);
        assert!(!collected.was_full_pass && !optimized.was_full_pass);
        assert_restores(&client, &all).await;
    }
    assert!(reads[0].iter().zip(&reads[1]).all(|(small, large)| *large <= 2 * small), "{reads:?}");
}

#[tokio::test]
async fn over_100_generations_usual_runs_free_what_full_passes_do() {
    let mut freed = Vec::new();
    for full in [false, true] {
        let (site, tap) = (Site::in_memory(), Tap::deaf());
        let (_running, client) = start(&site, &tap).await;
        let (mut data, mut kept) =
            ([text(1, 200_000), random(1, 200_000)].concat(), History::new());
        let mut added = 0;
        for day in 0..100 {
            let before = container_bytes(&site);
            kept.push((client.backup("data", &data[..]).await.unwrap(), data.clone()));
            added += container_bytes(&site) - before;
            // The last five stay, and every tenth for longer.
            let gone = [(5, day % 10 != 5), (45, day % 10 == 5)];
            for (age, _) in gone.into_iter().filter(|&(age, is_due)| is_due && day >= age) {
                let at = if age == 5 { kept.len() - 6 } else { 0 };
                client.forget(&[kept.remove(at).0.id]).await.unwrap();
            }
            let reports = tend(&client, full).await;
            assert_eq!(reports[0].was_full_pass, full || day == 0, "day {day}");
            data = edited(day, &data, 50_000);
            data.drain(..20_000);
            data.extend(random(day + 2, 20_000));
        }
        assert_restores(&client, &kept).await;
        freed.push((added - container_bytes(&site)) as f64);
        assert_eq!(tend(&client, true).await[0].dropped_chunks, 0);
    }
    assert!((freed[0] / freed[1] - 1.0).abs() < 0.02, "{freed:?}");
}

#[tokio::test]
async fn a_full_pass_goes_on_where_it_was_stopped() {
    const CONTAINERS: usize = 900;
    let (site, tap) = (Site::in_memory(), Tap::deaf());
    let (mut running, mut client) = start(&site, &tap).await;
    fill(&client, CONTAINERS as u64).await;
    let mut runs = 0;
    while client.gc().dry_run(true).await.unwrap().was_full_pass {
        // A new daemon has nothing in its cache.
        running.stop().await;
        (running, client) = start(&site, &tap).await;
        runs += 1;
        assert!(runs < 10, "it makes no progress");
        // Each run is cut off long before it could have read the log, the tables and the recipes.
        let (counts, mut task) = (count_reads(&tap), Some(COLLECT));
        while counts[0].load(SeqCst) < CONTAINERS / 3 * 5 {
            tap.step_upkeep(task.take(), 0).unwrap();
        }
        // What arrives in between is taken in too.
        client.backup("late", &random(runs, 2000)[..]).await.unwrap();
        running.stop().await;
        (running, client) = start(&site, &tap).await;
    }
    assert!(runs > 1);
    assert_eq!(tend(&client, true).await[0].dropped_chunks, 0);
}

#[tokio::test]
async fn a_run_that_is_stopped_at_any_step_costs_no_full_pass() {
    let (site, tap) = (Site::in_memory(), Tap::deaf());
    let kept = ledgers_over_time(&site, &tap).await.1;
    site.copy("store", &site.path("pristine"));
    for task in [COLLECT, OPTIMIZE] {
        for steps in 1.. {
            site.copy("pristine", &site.path("store"));
            let (running, client) = start(&site, &tap).await;
            let mut task = Some(task);
            let has_ended = (0..steps).any(|_| tap.step_upkeep(task.take(), MUCH_LATER).unwrap());
            assert_eq!(
                tend(&client, false).await.map(|it| it.was_full_pass),
                [false; 2],
                "{steps}"
            );
            assert_eq!(tend(&client, true).await[0].dropped_chunks, 0);
            assert_restores(&client, &kept).await;
            running.stop().await;
            if has_ended {
                break;
            }
        }
    }
}

#[tokio::test]
async fn a_full_pass_comes_by_itself_every_90_days() {
    let (site, tap) = (Site::in_memory(), Tap::deaf());
    let (_running, client) = start(&site, &tap).await;
    history(&client, 2, 100_000, 30_000).await;
    let mut full_on = Vec::new();
    for day in (0..200).step_by(7) {
        tap.set_clock(day * 24 * 3600);
        full_on.extend(tend(&client, false).await[0].was_full_pass.then_some(day));
    }
    assert_eq!(full_on, [0, 91, 182]);
}

/// The ledger's files at each of several stages of a store, and what that keeps in the end.
async fn ledgers_over_time(site: &Site, tap: &Tap) -> (Vec<[Vec<u8>; 2]>, History) {
    let (running, client) = start(site, tap).await;
    let (mut ledgers, mut kept) = (Vec::new(), history(&client, 3, 200_000, 40_000).await);
    let first = kept[0].1.clone();
    for round in 0..3 {
        // The second round leaves the first snapshot's chunks dead, and the third takes them up again.
        if round == 1 {
            client.forget(&[kept.remove(0).0.id]).await.unwrap();
        }
        tend(&client, false).await;
        ledgers.push(FILES.map(|file| fs::read(site.path(file)).unwrap()));
        let data = if round == 2 { first.clone() } else { edited(round, &kept[1].1, 30_000) };
        kept.push((client.backup("data", &data[..]).await.unwrap(), data));
    }
    client.forget(&ids(&kept[..2])).await.unwrap();
    running.stop().await;
    (ledgers, kept.split_off(2))
}

#[tokio::test]
async fn no_stale_mixed_foreign_or_missing_ledger_costs_a_live_chunk() {
    let (site, tap) = (Site::in_memory(), Tap::deaf());
    let (mut ledgers, kept) = ledgers_over_time(&site, &tap).await;
    site.copy("store", &site.path("pristine"));
    // This one is from a future that the store no longer has.
    let (running, client) = start(&site, &tap).await;
    client.forget(&ids(&kept)).await.unwrap();
    tend(&client, false).await;
    running.stop().await;
    ledgers.push(FILES.map(|file| fs::read(site.path(file)).unwrap()));
    ledgers.push(ledgers_over_time(&Site::in_memory(), &Tap::deaf()).await.0.remove(2));
    ledgers.push(Default::default());

    let mut were_full = Vec::new();
    for [root, _] in &ledgers {
        for [_, pages] in &ledgers {
            site.copy("pristine", &site.path("store"));
            fs::write(site.path(FILES[0]), root).unwrap();
            fs::write(site.path(FILES[1]), pages).unwrap();
            let (running, client) = start(&site, &tap).await;
            // The log then has as many entries as the one that the future ledger is of.
            for _ in 0..12 {
                client.backup("empty", &b""[..]).await.unwrap();
            }
            let [collected, _] = tend(&client, false).await;
            assert_eq!(collected.purged_snapshots, 2);
            were_full.push(collected.was_full_pass);
            assert_eq!(tend(&client, true).await[0].dropped_chunks, 0);
            assert_restores(&client, &kept).await;
            running.stop().await;
        }
    }
    // The last true ledger is believed, and neither of the three that follow it.
    assert!(!were_full[2 * ledgers.len() + 2]);
    assert!(were_full[3 * ledgers.len()..].iter().all(|&was_full| was_full));
}

#[tokio::test]
async fn a_lie_about_any_one_page_costs_only_a_full_pass() {
    let (site, tap) = (Site::in_memory(), Tap::deaf());
    let kept = ledgers_over_time(&site, &tap).await.1;
    site.copy("store", &site.path("pristine"));
    for target in 0.. {
        site.copy("pristine", &site.path("store"));
        let (running, client) = start(&site, &tap).await;
        let reads = Arc::new(AtomicUsize::new(0));
        let (own, mut earlier) = (reads.clone(), Vec::new());
        tap.tamper(Some(Box::new(move |call, reply| {
            if !matches!(call, Call::ReadLedger(_)) {
                return;
            }
            edit_reply(reply, |reply| {
                let Reply::Records(found) = reply else { return };
                let mut page = found.records[0].to_vec();
                let other = std::mem::replace(&mut earlier, page.clone());
                match (own.fetch_add(1, SeqCst) == target, target % 3) {
                    (false, _) => {}
                    (true, 0) => page[40] ^= 1,
                    (true, 1) => page = other,
                    (true, _) => page.clear(),
                }
                found.records[0] = page.into();
            });
        })));
        let collected = client.gc().now(true).await.unwrap();
        tap.tamper(None);
        let has_lied = reads.load(SeqCst) > target;
        assert_eq!(collected.was_full_pass, has_lied, "read {target}");
        assert_eq!(tend(&client, true).await[0].dropped_chunks, 0);
        assert_restores(&client, &kept).await;
        running.stop().await;
        if !has_lied {
            return assert!(target > 10);
        }
    }
}

#[tokio::test]
async fn optimize_leaves_alone_what_would_not_shrink_or_read_faster() {
    let (site, tap) = (Site::in_memory(), Tap::deaf());
    let (_running, client) = start(&site, &tap).await;
    let mut all = History::new();
    for (seed, name) in (0..).zip(["a", "b", "c", "c", "c"]) {
        let data = random(seed, if seed == 1 { 20_000 } else { 3 * MIB });
        all.push((client.backup(name, &data[..]).await.unwrap(), data));
    }
    let containers = site.files("store/containers");
    for full in [false, true] {
        let report = client.optimize().full(full).await.unwrap();
        assert_eq!((report.rewritten_chunks, report.written_bytes), (0, 0));
    }
    assert_eq!(site.files("store/containers"), containers);
    assert_restores(&client, &all).await;
}
