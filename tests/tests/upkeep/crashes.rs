//! A crash after any write or removal of upkeep leaves a store that is whole.

use std::{env, fs, path::Path, process::Command, sync::mpsc};

use sealstore_client::Privacy;
use sealstore_proto::internal::host_request::Call;
use sealstore_server::ByteSize;
use sealstore_tests::{Site, boundary::Tap, privacy::schemes, restored};

use super::{assert_restores, history, ids};

fn copy(from: &Path, to: &Path) {
    fs::remove_dir_all(to).ok();
    assert!(Command::new("cp").arg("-r").args([from, to]).status().unwrap().success());
}

#[tokio::test]
async fn the_next_start_restores_and_deduplicates_and_collects() {
    assert!(crash_upkeep(Privacy::default(), 1).await > 20);
}

#[tokio::test]
async fn so_it_does_under_every_privacy_scheme() {
    let stride = if env::var("SEALSTORE_SEEDS").is_ok() { 1 } else { 7 };
    for privacy in schemes(1) {
        assert!(crash_upkeep(privacy, stride).await >= 2, "{privacy:?}");
    }
}

/// Goes on from one in `stride` of the crashes, and returns how many that was.
async fn crash_upkeep(privacy: Privacy, stride: usize) -> usize {
    let (mut site, tap) = (Site::default(), Tap::deaf());
    site.privacy = privacy;
    // So that chunks are dropped in many batches.
    site.settings.upkeep_memory = ByteSize::kib(4);
    let running = site.start_with(tap.install(site.options())).await;
    let client = running.owner().await.client().await.unwrap();
    let all = history(&client, 8, 400_000, 350).await;
    let (forgotten, kept) = ([&all[..2], &all[3..6]].concat(), [&all[2..3], &all[6..]].concat());
    client.forget(&ids(&forgotten)).await.unwrap();

    let (store, (sender, crashes), mut counts) = (site.path("store"), mpsc::channel(), 1..);
    tap.tamper(Some(Box::new(move |call, _| {
        if matches!(call, Call::Create(_) | Call::Remove(_)) && counts.next().unwrap() % stride == 0
        {
            let count = counts.start;
            let crashed = store.with_file_name(format!("crash {count}"));
            copy(&store, &crashed);
            sender.send(crashed).unwrap();
        }
    })));
    client.gc().now(true).max_waste_percent(0).await.unwrap();
    client.optimize().await.unwrap();
    tap.tamper(None);
    running.stop().await;

    let crashes: Vec<_> = crashes.iter().collect();
    for crashed in &crashes {
        copy(crashed, &site.path("store"));
        let running = site.start_with(tap.install(site.options())).await;
        let client = running.owner().await.client().await.unwrap();
        assert_restores(&client, &kept).await;
        // Whatever is left of the forgotten versions is found again here, and must be readable.
        for (_, data) in forgotten.iter().rev() {
            let again = client.backup("again", &data[..]).await.unwrap();
            assert!(restored(&client, again.id).await.unwrap() == *data, "{crashed:?}");
        }
        client.gc().now(true).await.unwrap();
        let named = client.stats().await.unwrap().store.unwrap().containers;
        assert_eq!(site.files("store/containers").len() as u64, named, "{crashed:?}");
        assert_restores(&client, &kept).await;
        running.stop().await;
    }
    crashes.len()
}
