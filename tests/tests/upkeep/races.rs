//! Uploads and restores at every step of upkeep.

use sealstore_client::{Error, Progress};
use sealstore_proto::{
    internal::{HostFailure, ObjectKind, host_reply::Reply, host_request::Call},
    v1::{ErrorCode, upkeep::Task},
};
use sealstore_server::ByteSize;
use sealstore_tests::{
    Site,
    boundary::{Tap, edit_reply},
    data::{MIB, edited, random},
    restored,
};

use super::{
    COLLECT, MUCH_LATER, OPTIMIZE, append, assert_restores, container_bytes, history, ids,
    wait_for_core,
};

/// Takes up to `steps` steps of a new run, and returns whether it has ended.
fn start(tap: &Tap, task: Task, steps: usize) -> bool {
    (0..steps).any(|step| tap.step_upkeep((step == 0).then_some(task), MUCH_LATER).unwrap())
}

fn finish(tap: &Tap, task: Task, steps_taken: usize, has_ended: bool) {
    if !has_ended && (steps_taken > 0 || !start(tap, task, 1)) {
        tap.tend_to_the_end().unwrap();
    }
}

#[tokio::test]
async fn gc_is_not_held_back_once_the_store_outgrows_it() {
    let (site, tap) = (Site::default(), Tap::deaf());
    let running = site.start_with(tap.install(site.options())).await;
    let client = running.tenant("web").await;
    for (seed, bytes, is_behind) in [(1, MIB, false), (2, 6 * MIB, true), (3, MIB, false)] {
        assert!(!start(&tap, COLLECT, 6));
        client.backup("data", &random(seed, bytes)[..]).await.unwrap();
        let mut was_behind = false;
        while !tap.step_upkeep(None, 0).unwrap() {
            was_behind |= tap.is_gc_behind();
        }
        assert_eq!((was_behind, tap.is_gc_behind()), (is_behind, false), "{bytes}");
    }
    running.stop().await;
}

#[tokio::test]
async fn an_upload_may_rely_on_dying_chunks_at_any_step() {
    for steps in 0.. {
        let (site, tap) = (Site::default(), Tap::deaf());
        let running = site.start_with(tap.install(site.options())).await;
        let client = running.tenant("web").await;
        let old = history(&client, 3, 400_000, 30_000).await;
        let (mut repeating, mut editing, mut copying) = (
            client.upload().await.unwrap(),
            client.upload().await.unwrap(),
            client.upload().await.unwrap(),
        );
        let other = random(2, 100_000);
        let source = client.backup("other", &other[..]).await.unwrap();
        copying.copy(source.id, 0..20_000).await.unwrap();
        wait_for_core(&mut copying).await;
        client.forget(&[ids(&old), vec![source.id]].concat()).await.unwrap();

        let has_ended = start(&tap, COLLECT, steps);
        let (repeat, edit) = (&old[2].1[..200_000], edited(9, &old[2].1[200_000..], 4000));
        append(&mut repeating, repeat).await;
        append(&mut editing, &edit).await;
        finish(&tap, COLLECT, steps, has_ended);

        copying.copy(source.id, 20_000..100_000).await.unwrap();
        for (upload, data) in [(repeating, repeat), (editing, &edit), (copying, &other)] {
            let snapshot = upload.commit("new").await.unwrap();
            assert!(restored(&client, snapshot.id).await.unwrap() == data, "after {steps} steps");
        }
        running.stop().await;
        if has_ended {
            return assert!(steps > 6);
        }
    }
}

#[tokio::test]
async fn an_upload_may_build_on_chunks_that_are_being_encoded() {
    for steps in 0.. {
        let (mut site, tap) = (Site::default(), Tap::deaf());
        site.settings.delta_depth = 8;
        let running = site.start_with(tap.install(site.options())).await;
        let client = running.owner().await.client().await.unwrap();
        // The oldest is whole now, and optimizing would make it the deepest.
        let mut all = history(&client, 12, 200_000, 350).await;
        let has_ended = start(&tap, OPTIMIZE, steps);
        let (mut upload, mut data) = (client.upload().await.unwrap(), all[0].1[..40_000].to_vec());
        data.extend(edited(77, &all[0].1[40_000..], 3000));
        append(&mut upload, &data).await;
        finish(&tap, OPTIMIZE, steps, has_ended);

        all.push((upload.commit("new").await.unwrap(), data));
        let deepest = client.gc().dry_run(true).await.unwrap().deepest_chain;
        assert!((7..=8).contains(&deepest), "{deepest} after {steps} steps");
        assert_restores(&client, &all).await;
        running.stop().await;
        if has_ended {
            return assert!(steps > 3);
        }
    }
}

#[tokio::test]
async fn a_drop_that_lands_although_it_seemed_to_fail_costs_no_later_upload_its_chunks() {
    let (site, tap, data) = (Site::default(), Tap::deaf(), random(1, 300_000));
    let running = site.start_with(tap.install(site.options())).await;
    let client = running.tenant("web").await;
    client.forget(&[client.backup("old", &data[..]).await.unwrap().id]).await.unwrap();
    // The first entry purges, and the second drops.
    let mut entries = 0;
    tap.tamper(Some(Box::new(move |call, reply| {
        let Call::Create(create) = call else { return };
        entries +=
            usize::from(create.objects[0].name.as_ref().unwrap().kind() == ObjectKind::LogEntry);
        if entries == 2 {
            edit_reply(reply, |reply| *reply = Reply::Failure(HostFailure::Io.into()));
        }
    })));
    start(&tap, COLLECT, 1);
    assert_eq!(tap.tend_to_the_end(), Err(ErrorCode::StorageFailed));
    tap.tamper(None);
    client.backup("new", &data[..]).await.unwrap();
    assert!(restored(&client, "new").await.unwrap() == data);
    running.stop().await;
}

#[tokio::test]
async fn an_upload_that_outgrows_its_holds_still_keeps_its_chunks() {
    let (site, tap, data) = (Site::default(), Tap::deaf(), random(1, 20_000 * 64));
    let running = site.start_with(tap.install(site.options())).await;
    let client = running.tenant("web").await;
    let send = async |chunks: Vec<&[u8]>| {
        let mut upload = client.upload().await.unwrap();
        for chunk in chunks {
            upload.chunk(chunk).await.unwrap();
        }
        wait_for_core(&mut upload).await;
        upload
    };
    let old = send(data.chunks(64).collect()).await.commit("old").await.unwrap();
    let entries = site.files("store/log").len();
    // Backwards, no two of them make a run.
    let upload = send(data.rchunks(64).collect()).await;
    assert!(site.files("store/log").len() > entries, "it has published its recipe so far");
    client.forget(&[old.id]).await.unwrap();
    finish(&tap, COLLECT, 0, false);
    upload.commit("new").await.unwrap();
    assert!(
        restored(&client, "new").await.unwrap() == data.rchunks(64).collect::<Vec<_>>().concat()
    );
    running.stop().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_restore_outlives_the_containers_that_it_started_in() {
    let (mut site, tap) = (Site::default(), Tap::deaf());
    (site.settings.cache_size, site.settings.upkeep_zstd_level) = (ByteSize::mib(8), 1);
    let running = site.start_with(tap.install(site.options())).await;
    let client = running.tenant("web").await;
    let all = history(&client, 2, 48 * MIB, 100_000).await;

    let (before, mut content, mut is_due) = (site.files("store/containers"), Vec::new(), true);
    let optimize = |_: Progress| finish(&tap, OPTIMIZE, 0, !std::mem::take(&mut is_due));
    client.restore(all[0].0.id, &mut content).on_progress(optimize).await.unwrap();
    assert!(content == all[0].1);
    assert!(before.iter().filter(|file| !file.exists()).count() > 4);

    let mut download = client.download(all[0].0.id).await.unwrap();
    client.forget(&ids(&all)).await.unwrap();
    finish(&tap, COLLECT, 0, false);
    download.request(Some(0..100));
    assert!(matches!(download.next().await, Err(Error::SnapshotNotFound)));
    assert_eq!(container_bytes(&site), 0);
    running.stop().await;
}

#[tokio::test]
async fn a_client_takes_over_from_the_schedule() {
    let (site, tap) = (Site::default(), Tap::deaf());
    let running = site.start_with(tap.install(site.options())).await;
    assert!(!start(&tap, COLLECT, 2));
    let client = running.owner().await.client().await.unwrap();
    assert!(matches!(client.gc().dry_run(true).await, Err(Error::UpkeepRunning)));
    assert_eq!(tap.step_upkeep(None, 0), Ok(false));
    client.gc().await.unwrap();
    assert_eq!(tap.step_upkeep(None, 0), Err(ErrorCode::UpkeepRunning));
    running.stop().await;
}
