//! Reads beside other reads, restarts and commits.

use std::{thread, time::Duration};

use futures_util::{StreamExt, stream::FuturesUnordered};
use sealstore_proto::internal::host_request::Call;
use sealstore_tests::{boundary::Tap, data::random};
use tokio::sync::oneshot;

use super::{BLOCK, filled, site};

const SIZE: usize = 3 << 20;

#[tokio::test]
async fn queued_reads_each_get_their_own_bytes_across_a_restart() {
    let (site, content) = (site(), random(1, SIZE));
    let running = site.start().await;
    let client = running.connect(&running.enrol("vm").await).await;
    let disk = filled(&client, &content).await;
    let read = async |number: usize| {
        let start = number * 300_007 % (SIZE - 700_000);
        // One in three follows on from the read before it, and one is short.
        let range = start..start + [300_007, 700_000, 5000][number % 3];
        let read = disk.read(range.start as u64..range.end as u64).await.unwrap();
        assert!(read == content[range], "read {number}");
    };
    let mut reads: FuturesUnordered<_> = (0..150).map(read).collect();
    assert_eq!(reads.by_ref().take(30).count().await, 30);
    running.stop().await;
    let running = site.start().await;
    assert_eq!(reads.count().await, 120);
    running.stop().await;
}

#[tokio::test]
async fn a_read_finds_no_damage_while_the_catalog_lacks_the_last_commit() {
    let (site, tap, content) = (site(), Tap::deaf(), random(1, 4 * BLOCK));
    let running = site.start_with(tap.install(site.options())).await;
    let client = running.connect(&running.enrol("vm").await).await;
    let disk = filled(&client, &content).await;
    let mut download = client.download(disk.volume().id).await.unwrap();

    // The core asks for the cursors once it has appended, and before it updates the catalog.
    let (appended, is_appended) = oneshot::channel();
    let mut appended = Some(appended);
    tap.tamper(Some(Box::new(move |call, _| {
        if let Some(appended) = appended.take_if(|_| matches!(call, Call::GetCursors(_))) {
            appended.send(()).unwrap();
            thread::sleep(Duration::from_millis(500));
        }
    })));
    disk.write(0, vec![7; BLOCK]).await.unwrap();
    let read = async {
        is_appended.await.unwrap();
        download.request(std::iter::once(0..2 * BLOCK as u64));
        download.next().await
    };
    let (flushed, read) = tokio::join!(disk.flush(), read);
    flushed.unwrap();
    assert!(read.unwrap().unwrap() == [&[7; BLOCK], &content[BLOCK..2 * BLOCK]].concat());
    running.stop().await;
}
