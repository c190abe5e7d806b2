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
use sealstore_tests::{
    Running, Site,
    boundary::{Tap, edit_reply},
};

use super::tags;

/// These fill two blocks of the index, and begin a third.
const SNAPSHOTS: u64 = 520;

/// Counts the records and blocks that the core gets from the catalog.
fn count_reads(tap: &Tap) -> Arc<AtomicUsize> {
    let count = Arc::<AtomicUsize>::default();
    let shared = count.clone();
    tap.tamper(Some(Box::new(move |call, reply| {
        if matches!(call, Call::ReadCatalog(_)) {
            edit_reply(reply, |reply| {
                if let Reply::Records(found) = reply {
                    shared.fetch_add(found.records.len(), Ordering::SeqCst);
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
