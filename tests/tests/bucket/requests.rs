//! How many requests a backup makes, and that the caches which save them hide nothing.

use sealstore_containers::ObjectKind;
use sealstore_tests::{
    Site,
    data::{edited, random, text},
    disk::Image,
};

use super::{Request, Requests, World};

#[tokio::test]
async fn an_incremental_backup_makes_few_requests() {
    let (site, requests) = (Site::in_memory(), Requests::default());
    let (world, mut data) = (World::new(&site, Image::default()), text(1, 1_000_000));
    let first = world.writer("warm").await;
    first.client.backup("data", &data[..]).await.unwrap();
    // A command would otherwise fetch each of these entries.
    for _ in 0..60 {
        first.client.backup("empty", &b""[..]).await.unwrap();
    }
    first.close().await;

    for (seed, machine) in [(2, "warm"), (3, "warm"), (4, "cold")] {
        data = edited(seed, &data, 100_000);
        let containers = world.count(ObjectKind::Container);
        let command = world.start(world.options(machine, requests.hook())).await;
        command.client.backup("data", &data[..]).await.unwrap();
        command.close().await;
        let made = requests.take();
        let reads = |kind| made.iter().filter(|&&it| it == (Request::Read, kind)).count();
        if machine == "cold" {
            assert!(reads(ObjectKind::Container) <= containers, "{made:?}");
        } else {
            assert_eq!((reads(ObjectKind::LogEntry), reads(ObjectKind::Container)), (1, 0));
            // On a slow machine the first listings expire, and are made again.
            assert!(made.len() <= 50, "{made:?}");
        }
    }

    let running =
        site.serve(world.start(world.options("warm", requests.hook())).await.daemon).await;
    let client = running.tenant("web").await;
    client.backup("data", &data[..]).await.unwrap();
    let mut rounds = Vec::new();
    for seed in 5..10 {
        requests.take();
        client.backup("data", &edited(seed, &data, 100_000)[..]).await.unwrap();
        let mut made = requests.take();
        // Notes of damage are listed once a second at most.
        made.retain(|&(_, kind)| kind != ObjectKind::Suspect);
        rounds.push(made);
    }
    // The daemon's first inventory may fall into any of them.
    let made = rounds.into_iter().min_by_key(Vec::len).unwrap();
    assert!(made.len() <= 7, "{made:?}");
    assert!(made.iter().all(|&(request, _)| request != Request::List), "{made:?}");
    running.stop().await;
}

#[tokio::test]
async fn saved_entries_of_another_history_are_not_used() {
    let site = Site::in_memory();
    let world = World::new(&site, Image::default());
    world.writer("first").await.close().await;
    let mut fork = World::new(&site, world.disk.image());
    for (world, seeds) in [(&world, 0..4), (&fork, 10..16)] {
        let writer = world.writer("first").await;
        for seed in seeds {
            writer.client.backup(seed.to_string(), &random(seed, 2000)[..]).await.unwrap();
        }
        writer.close().await;
    }

    fork.caches = world.caches;
    let writer = fork.writer("first").await;
    assert_eq!(writer.client.snapshots().await.unwrap().len(), 6);
    writer.assert_restores("11", &random(11, 2000)).await;
    assert!(writer.client.check().await.unwrap().is_clean());
    writer.close().await;
}
