//! Finding one snapshot among many reads only a few records, and believes none of the host's.

use std::{
    fs,
    sync::{
        Arc, Mutex,
        atomic::{AtomicUsize, Ordering},
    },
    time::{Duration, UNIX_EPOCH},
};

use sealstore_client::{Client, Description, Error, Snapshot, SnapshotQuery, TagEdit, TimeWindow};
use sealstore_proto::internal::{host_reply::Reply, host_request::Call};
use sealstore_server::ByteSize;
use sealstore_tests::{
    Running, Site,
    boundary::{Tap, edit_reply},
};

use super::tags;

/// These fill two blocks of the index, and begin a third.
const SNAPSHOTS: u64 = 520;

/// Counts the records and blocks that the core gets from the catalog.
fn count_reads(tap: &Tap) -> Arc<AtomicUsize> {
    weigh_reads(tap, |_| 1)
}

/// Adds up the `weight` of each of them.
fn weigh_reads(tap: &Tap, weight: fn(&[u8]) -> usize) -> Arc<AtomicUsize> {
    let count = Arc::<AtomicUsize>::default();
    let shared = count.clone();
    tap.tamper(Some(Box::new(move |call, reply| {
        if matches!(call, Call::ReadCatalog(_)) {
            edit_reply(reply, |reply| {
                if let Reply::Records(found) = reply {
                    let total = found.records.iter().map(|it| weight(it)).sum();
                    shared.fetch_add(total, Ordering::SeqCst);
                }
            });
        }
    })));
    count
}

/// Answers each read of a single record or block with the answer to the one before.
fn swap_answers(tap: &Tap) {
    let last = Mutex::new(None);
    tap.tamper(Some(Box::new(move |call, reply| {
        if matches!(call, Call::ReadCatalog(read) if read.limit == 1) {
            *reply = last.lock().unwrap().replace(reply.clone()).unwrap_or(reply.clone());
        }
    })));
}

async fn start(site: &Site, tap: &Tap) -> (Running, Client) {
    let running = site.start_with(tap.install(site.options())).await;
    let client = running.owner().await.client().await.unwrap();
    (running, client)
}

async fn opened(client: &Client, text: &str) -> Result<Snapshot, Error> {
    Ok(client.download(text).await?.snapshot().clone())
}

#[tokio::test]
async fn each_way_to_name_a_snapshot_reads_a_few_records_however_long_the_list() {
    let (site, tap) = (Site::in_memory(), Tap::deaf());
    let (running, client) = start(&site, &tap).await;
    let mut all = vec![client.backup("first", &b""[..]).await.unwrap()];
    for number in 1..SNAPSHOTS {
        // Imports come in any order, so only the whole list tells which is the newest.
        let time = UNIX_EPOCH + Duration::from_secs(1000 + number * 7 % SNAPSHOTS);
        all.push(client.backup(Description::new("old").time(time), &b""[..]).await.unwrap());
    }
    let id = |place: usize| all[place].id.to_string();
    client.forget(&[all[2].id]).await.unwrap();
    running.stop().await;

    let (running, client) = start(&site, &tap).await;
    let reads = count_reads(&tap);
    let assert_few = |most: usize, what: &str| {
        let count = reads.swap(0, Ordering::SeqCst);
        assert!(count <= most, "{what} has read {count} records");
    };
    assert_eq!(opened(&client, "first").await.unwrap(), all[0]);
    assert_few(15, "the first search");
    assert_eq!(opened(&client, &id(1)[..9]).await.unwrap(), all[1]);
    assert!(matches!(opened(&client, &id(2)).await, Err(Error::SnapshotNotFound)));
    assert!(matches!(opened(&client, "none").await, Err(Error::SnapshotNotFound)));
    assert_few(3, "searching by id");
    let newest = all[1..].iter().max_by_key(|it| it.time).unwrap();
    assert_eq!(&opened(&client, "old").await.unwrap(), newest);
    assert_few(100, "searching among imports");
    for name in ["first", "new"] {
        client.upload().await.unwrap().baseline(name).await.unwrap();
        client.backup(name, &b"content"[..]).await.unwrap();
        assert_few(50, "a backup");
    }
    client.edit_tags(&[all[1].id], &TagEdit::set(tags("a"))).await.unwrap();
    client.unforget(&[all[2].id]).await.unwrap();
    client.expire(&[all[0].id]).await.unwrap();
    let found = client.snapshots_matching(&SnapshotQuery::named([id(0), id(1)])).await.unwrap();
    assert!(matches!(&found[..], [only] if only.id == all[1].id && only.tags == tags("a")));
    assert_few(80, "three edits and a listing");

    let (window, mut times) = (TimeWindow { start: 1100, goes_back: false, count: 5 }, Vec::new());
    let note = |it: Snapshot| times.push(it.time.duration_since(UNIX_EPOCH).unwrap().as_secs());
    let end = window.visit(&client, &SnapshotQuery::default(), note).await.unwrap();
    times.sort();
    assert_eq!((end, times), (Some(1104), (1100..1105).collect()));
    assert_few(5, "a window");
    client.status().await.unwrap();
    client.backup("new", &b""[..]).await.unwrap();
    reads.store(0, Ordering::SeqCst);
    let jobs = client.status().await.unwrap().tenants.remove(0).jobs;
    assert_few(1, "the status");
    running.stop().await;

    // The index is only a cache, and a wrong answer is never believed.
    for loses_catalog in [false, true] {
        if loses_catalog {
            fs::remove_dir_all(site.path("store/index")).unwrap();
        }
        let (running, client) = start(&site, &tap).await;
        swap_answers(&tap);
        assert!(opened(&client, &id(0)).await.is_err());
        assert!(opened(&client, &id(300)).await.ok().is_none_or(|found| found == all[300]));
        tap.tamper(None);
        assert!(matches!(opened(&client, &id(0)).await, Err(Error::SnapshotNotFound)));
        assert_eq!(opened(&client, &id(2)).await.unwrap(), all[2]);
        assert_eq!(client.status().await.unwrap().tenants[0].jobs, jobs);
        running.stop().await;
    }
}

/// The snapshots that `query` takes, in the daemon's order.
async fn arrivals(client: &Client, query: SnapshotQuery) -> Vec<Snapshot> {
    let (unlimited, mut all) = (TimeWindow { start: 0, goes_back: false, count: 0 }, Vec::new());
    unlimited.visit(client, &query, |it| all.push(it)).await.unwrap();
    all
}

async fn rewrite(client: &Client, old: &Snapshot) -> Snapshot {
    client.backup(Description::replacing(old.id), &b""[..]).await.unwrap()
}

#[tokio::test]
async fn a_search_reads_little_more_than_a_scan_however_often_its_snapshots_were_changed() {
    let (mut site, tap) = (Site::in_memory(), Tap::deaf());
    site.settings.cache_size = ByteSize::mib(8);
    let (running, client) = start(&site, &tap).await;
    let mut ids = Vec::new();
    for _ in 0..300 {
        ids.push(client.backup("job", &b""[..]).await.unwrap().id);
    }
    let bytes = weigh_reads(&tap, <[u8]>::len);
    let read = || bytes.swap(0, Ordering::SeqCst);
    // The search can keep all of these changes at first, then only where they are, and then neither.
    for rounds in [1, 9, 20] {
        for _ in 0..rounds {
            client.pin(&ids).await.unwrap();
            client.unpin(&ids).await.unwrap();
        }
        client.pin(&ids[..100]).await.unwrap();
        read();
        let (all, scan) = (arrivals(&client, SnapshotQuery::default()).await, read());
        let assert_little = |what: &str| {
            let search = read();
            assert!(search <= 3 * scan, "{what} has read {search} bytes, and a scan {scan}");
        };
        assert!(arrivals(&client, SnapshotQuery::named(["job"])).await == all);
        assert_little("a listing");
        assert_eq!(opened(&client, &ids[0].to_string()).await.unwrap(), all[299]);
        assert_little("opening");
        client.forget(&ids[100..]).await.unwrap();
        assert_little("forget");
        client.unforget(&ids[100..]).await.unwrap();
        assert_little("unforget");
        client.unpin(&ids).await.unwrap();
        assert_little("unpin");
        assert!(arrivals(&client, SnapshotQuery::named(["none"])).await.is_empty());
        assert_little("finding nothing");
    }
    running.stop().await;
}

#[tokio::test]
async fn a_search_gives_what_a_scan_gives_whether_or_not_it_turns_into_one() {
    let (site, tap) = (Site::in_memory(), Tap::deaf());
    let (running, client) = start(&site, &tap).await;
    let mut all = Vec::new();
    for number in 0..160 {
        let name = if number % 16 == 0 { "rare" } else { "common" };
        all.push(client.backup(name, &b""[..]).await.unwrap());
        let (place, other) = (number / 2, all[number / 3].id);
        if number % 3 < 2 {
            all[place] = rewrite(&client, &all[place]).await;
        } else {
            client.edit_tags(&[other], &TagEdit::set(tags(&number.to_string()))).await.unwrap();
        }
    }
    let ids = |step| Vec::from_iter(all.iter().step_by(step).map(|it| it.id));
    client.forget(&ids(3)).await.unwrap();
    client.unforget(&ids(6)).await.unwrap();
    client.pin(&ids(2)).await.unwrap();
    client.edit_tags(&ids(4), &TagEdit::set(tags("last"))).await.unwrap();
    for is_of_forgotten in [false, true] {
        // Only the undo period goes by the clock.
        let list = async |query: SnapshotQuery| {
            let mut all = arrivals(&client, query.forgotten(is_of_forgotten)).await;
            all.iter_mut().for_each(|it| it.undo_until = None);
            all
        };
        let scanned = list(SnapshotQuery::default()).await;
        for name in ["rare", "common"] {
            let expected = Vec::from_iter(scanned.iter().filter(|it| it.name == name).cloned());
            assert!(!expected.is_empty() && list(SnapshotQuery::named([name])).await == expected);
        }
        for snapshot in scanned.chunks(1) {
            assert_eq!(list(SnapshotQuery::named([snapshot[0].id.to_string()])).await, snapshot);
        }
    }
    running.stop().await;
}

#[tokio::test]
async fn the_newest_page_reads_neither_earlier_blocks_nor_the_replacements_of_other_pages() {
    let (site, tap) = (Site::in_memory(), Tap::deaf());
    let (running, client) = start(&site, &tap).await;
    let mut all = Vec::new();
    for number in 0..SNAPSHOTS as i64 {
        tap.set_clock(10 * number);
        all.push(client.backup("job", &b""[..]).await.unwrap());
    }
    for place in (0..50).chain([518]) {
        all[place] = rewrite(&client, &all[place]).await;
    }
    running.stop().await;

    let (running, client) = start(&site, &tap).await;
    let (reads, mut page) = (count_reads(&tap), Vec::new());
    let window = TimeWindow { start: i64::MAX, goes_back: true, count: 3 };
    window.visit(&client, &SnapshotQuery::default(), |it| page.push(it.id)).await.unwrap();
    assert_eq!(page, Vec::from_iter(all.iter().rev().take(4).map(|it| it.id)));
    // The last block is made from its 59 records. The page takes one more for the replacement.
    assert_eq!(reads.load(Ordering::SeqCst), 59 + 4 + 1);
    running.stop().await;
}
