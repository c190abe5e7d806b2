//! A crash after any write or removal of upkeep leaves a store that is whole.

use std::{fs, path::Path, process::Command, sync::mpsc};

use sealstore_proto::internal::host_request::Call;
use sealstore_server::ByteSize;
use sealstore_tests::{Site, boundary::Tap, restored};

use super::{assert_restores, history, ids};

fn copy(from: &Path, to: &Path) {
    fs::remove_dir_all(to).ok();
    assert!(Command::new("cp").arg("-r").args([from, to]).status().unwrap().success());
}

#[tokio::test]
async fn the_next_start_restores_and_deduplicates_and_collects() {
    let (mut site, tap) = (Site::default(), Tap::deaf());
    // So that chunks are dropped in many batches.
    site.settings.upkeep_memory = ByteSize::kib(4);
    let running = site.start_with(tap.install(site.options())).await;
    let client = running.owner().await.client().await.unwrap();
    let all = history(&client, 8, 400_000, 350).await;
    let (forgotten, kept) = ([&all[..2], &all[3..6]].concat(), [&all[2..3], &all[6..]].concat());
    client.forget(&ids(&forgotten)).await.unwrap();

    let (store, (sender, crashes), mut count) = (site.path("store"), mpsc::channel(), 0);
    tap.tamper(Some(Box::new(move |call, _| {
        if matches!(call, Call::Create(_) | Call::Remove(_)) {
            count += 1;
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
    assert!(crashes.len() > 20, "{}", crashes.len());
    for crashed in crashes {
        copy(&crashed, &site.path("store"));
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
}
