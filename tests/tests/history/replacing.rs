//! Snapshots that take the place of others.

use std::{
    fs,
    path::PathBuf,
    time::{Duration, UNIX_EPOCH},
};

use sealstore_client::{
    Baseline, Client, Description, Error, JobState, Limits, Right, Snapshot, SnapshotId, TagEdit,
};
use sealstore_tests::{
    Running, Site,
    boundary::Tap,
    data::{MIB, edited, random},
    restored,
};

use super::{as_owner, back_up, both_modes, listed, purge, tags, with_rights};

/// Replaces `old` by its first `length` bytes.
async fn cut(client: &Client, old: SnapshotId, length: u64) -> Result<Snapshot, Error> {
    let mut upload = client.upload().await?;
    upload.prepare_to_replace(old).await?;
    upload.copy(old, 0..length).await?;
    upload.commit(Description::replacing(old)).await
}

#[tokio::test]
async fn a_replacement_has_the_description_and_the_place_of_its_original() {
    for site in both_modes() {
        let running = site.start().await;
        let identity = running.enrol("web").await;
        let (client, owner) = (running.connect(&identity).await, as_owner(&site, &running).await);
        let dated = Description::new("db").time(UNIX_EPOCH + Duration::from_secs(1 << 30));
        let import = owner.backup(dated.incomplete(true), &b"import"[..]).await.unwrap();
        let first = Description::new("db").tags(tags("a")).sources(Some(vec![1]));
        let first = client.backup(first, &b"first"[..]).await.unwrap();
        let last = Description::new("db").sources(Some(vec![2]));
        let last = client.backup(last, &b"last"[..]).await.unwrap();
        client.edit_tags(&[first.id], &TagEdit::set(tags("b"))).await.unwrap();
        client.pin(&[first.id]).await.unwrap();

        let new_last = cut(&client, last.id, 3).await.unwrap();
        let between = cut(&client, first.id, 4).await.unwrap();
        let new_first = cut(&client, between.id, 3).await.unwrap();
        let new_import = cut(&client, import.id, 3).await.unwrap();
        assert_eq!((new_first.time, &new_first.tags), (first.time, &tags("b")));
        assert!(new_first.pinned && new_first.rewritten.is_some() && !new_first.imported);
        assert_eq!(new_first.replaces, Some(between.id));
        assert!(new_import.time == import.time && new_import.imported && new_import.incomplete);
        let forgotten = client.forgotten_snapshots().await.unwrap();
        assert!(forgotten.len() == 4 && forgotten.iter().all(|it| !it.pinned));

        let expected = [new_import, new_first, new_last];
        let check = async |client: &Client| {
            assert_eq!(client.arrivals().await.unwrap(), expected);
            for (snapshot, content) in expected.iter().zip([b"imp", b"fir", b"las"]) {
                assert_eq!(restored(client, snapshot.id).await.unwrap(), content);
            }
            assert_eq!(restored(client, "db").await.unwrap(), b"las");
            let baseline = client.upload().await.unwrap().baseline("db").await.unwrap();
            assert_eq!(baseline, Baseline::Sources(vec![2]));
            assert_eq!(client.stats().await.unwrap().logical_bytes, 9);
        };
        check(&client).await;
        owner.gc().now(true).await.unwrap();
        check(&client).await;
        purge(&running).await;
        running.stop().await;
        fs::remove_dir_all(site.path("store/index")).unwrap();
        let running = site.start().await;
        check(&running.connect(&identity).await).await;
        running.stop().await;
    }
}

#[tokio::test]
async fn a_replacement_is_no_backup_and_can_be_undone_for_the_undo_period() {
    let (site, tap) = (Site::in_memory(), Tap::deaf());
    let running = site.start_with(tap.install(site.options())).await;
    let client = running.tenant("web").await;
    let once = back_up(&client, "once", "").await;
    back_up(&client, "daily", "").await;
    let daily = back_up(&client, "daily", "").await;
    tap.set_clock(30 * 24 * 3600);
    let health = async || {
        let own = client.status().await.unwrap().tenants.remove(0);
        (own.last_backup, own.jobs.iter().map(|job| job.state).collect::<Vec<_>>())
    };
    let before = health().await;
    assert_eq!(before.1, [JobState::Late, JobState::Once]);
    cut(&client, once.id, 1).await.unwrap();
    assert_eq!(cut(&client, daily.id, 1).await.unwrap().time, daily.time);
    assert_eq!(health().await, before);

    running.owner().await.client().await.unwrap().gc().await.unwrap();
    client.unforget(&[daily.id]).await.unwrap();
    assert_eq!(restored(&client, "daily").await.unwrap(), b"content");
    running.stop().await;
}

#[tokio::test]
async fn replacing_takes_what_forgetting_and_unpinning_take() {
    let site = Site::in_memory();
    let running = site.start().await;
    let (client, other) = (running.tenant("web").await, running.tenant("other").await);
    let (owner, old) = (as_owner(&site, &running).await, back_up(&client, "db", "").await.id);
    let appender = with_rights(&running, &[Right::Write, Right::Read]).await;
    assert!(matches!(cut(&appender, old, 1).await, Err(Error::MissingRight)));
    assert!(matches!(cut(&other, old, 1).await, Err(Error::SnapshotNotFound)));

    // What happens to the original while the upload runs counts too.
    let (mut pinned, mut late) = (client.upload().await.unwrap(), client.upload().await.unwrap());
    pinned.prepare_to_replace(old).await.unwrap();
    late.prepare_to_replace(old).await.unwrap();
    owner.pin(&[old]).await.unwrap();
    assert!(matches!(pinned.commit(Description::replacing(old)).await, Err(Error::PinnedByOwner)));
    let new = cut(&owner, old, 1).await.unwrap();
    assert!(matches!(late.commit(Description::replacing(old)).await, Err(Error::SnapshotNotFound)));
    assert!(new.pinned_by_owner);
    assert_eq!(listed(&client).await, [new.id]);
    running.stop().await;
}

#[tokio::test]
async fn more_replacements_than_fit_in_a_page_are_all_listed_and_kept() {
    let site = Site::in_memory();
    let running = site.start().await;
    let client = running.tenant("web").await;
    let mut ids = vec![back_up(&client, "db", "").await.id];
    for _ in 0..70 {
        ids.push(cut(&client, ids[ids.len() - 1], 7).await.unwrap().id);
    }
    client.unforget(&ids[..70]).await.unwrap();
    running.owner().await.client().await.unwrap().gc().now(true).await.unwrap();
    ids.reverse();
    assert_eq!(listed(&client).await, ids);
    running.stop().await;
}

/// Commits so many MiB of zeros, in the place of `old` if there is one.
async fn zeros(client: &Client, old: Option<SnapshotId>, mib: u64) -> Result<SnapshotId, Error> {
    let mut upload = client.upload().await?;
    if let Some(old) = old {
        upload.prepare_to_replace(old).await?;
    }
    upload.zeros(mib << 20).await?;
    Ok(upload.commit(old.map_or("db".into(), Description::replacing)).await?.id)
}

#[tokio::test]
async fn a_tenant_at_its_quota_can_rewrite_but_not_without_end() {
    let site = Site::in_memory();
    let running = site.start().await;
    let (client, mut limits) = (running.tenant("web").await, Limits::default());
    // Replacements may take this to 18 MiB.
    limits.quota_bytes = Some(16 << 20);
    running.owner().await.edit_policy(|policy| policy.set_limits("web", limits)).await.unwrap();
    let used = async || client.status().await.unwrap().tenants[0].quota_used_bytes >> 20;
    let replace = async |old, mib| zeros(&client, Some(old), mib).await;

    // Emptying a snapshot makes room once.
    replace(zeros(&client, None, 16).await.unwrap(), 0).await.unwrap();
    assert_eq!(used().await, 0);
    let mut id = zeros(&client, None, 16).await.unwrap();
    assert!(matches!(replace(id, 0).await, Err(Error::OverQuota)));

    // Slight growth does not add up.
    for mib in [17, 18] {
        purge(&running).await;
        id = replace(id, mib).await.unwrap();
    }
    purge(&running).await;
    assert!(matches!(replace(id, 19).await, Err(Error::OverQuota)));

    // Nor does bringing the originals back.
    let last = replace(id, 18).await.unwrap();
    client.unforget(&[id]).await.unwrap();
    assert_eq!(used().await, 36);
    assert!(matches!(replace(last, 18).await, Err(Error::OverQuota)));
    running.stop().await;
}

async fn stored(running: &Running) -> (u64, u64) {
    let stats = running.owner().await.client().await.unwrap().stats().await.unwrap();
    stats.store.map(|totals| (totals.unique_bytes, totals.delta_chunks)).unwrap()
}

#[tokio::test]
async fn a_purge_leaves_no_byte_that_was_cut_in_a_base_a_checkpoint_or_a_container() {
    let site = Site::in_memory();
    let running = site.start().await;
    let (client, content) = (running.tenant("web").await, random(1, MIB));
    let mut upload = client.upload().await.unwrap();
    let chunks = [&content[..60_000], &content[60_000..120_000], b"secret"].map(<[u8]>::to_vec);
    // The last chunk holds both what stays and the secret, and the next backup builds on it.
    let mixed = [&random(2, 30_000)[..], &chunks[2]].concat();
    for chunk in [&chunks[0], &chunks[1], &mixed] {
        upload.chunk(chunk).await.unwrap();
    }
    upload.checkpoint().await.unwrap();
    let old = upload.commit("db").await.unwrap();
    let (mut upload, similar) =
        (client.upload().await.unwrap(), edited(1, &mixed[..30_000], 30_000));
    upload.chunk(&similar).await.unwrap();
    let later = upload.commit("later").await.unwrap();
    let new = cut(&client, old.id, 150_000).await.unwrap();
    assert!(stored(&running).await.1 > 0);

    let containers = site.files("store/containers");
    purge(&running).await;
    assert_eq!(stored(&running).await.0, new.size + later.size);
    let largest = |file: &&PathBuf| file.metadata().is_ok_and(|it| it.len() > 150_000);
    assert_eq!(containers.iter().find(largest), None, "the first container is deleted");
    assert_eq!(restored(&client, later.id).await.unwrap(), similar);
    assert_eq!(restored(&client, new.id).await.unwrap()[120_000..], mixed[..30_000]);
    running.stop().await;
}

#[tokio::test]
async fn replacing_a_recovered_snapshot_keeps_it_incomplete() {
    let site = Site::client_encrypted();
    let running = site.start().await;
    let client = running.owner().await.client().await.unwrap();
    client.backup(Description::new("db").incomplete(true), &b"partly"[..]).await.unwrap();
    let entry = site.files("store/log").pop().unwrap();
    back_up(&client, "later", "").await;
    running.stop().await;
    let spare =
        site.files("store/spares").into_iter().find(|it| it.file_name() == entry.file_name());
    [spare.unwrap(), entry].iter().for_each(|file| fs::remove_file(file).unwrap());
    fs::remove_dir_all(site.path("store/index")).unwrap();

    let running = site.start().await;
    let client = running.owner().await.client().await.unwrap();
    client.repair().await.unwrap();
    let found = client.snapshots().await.unwrap().into_iter().find(Snapshot::is_recovered);
    assert!(cut(&client, found.unwrap().id, 4).await.unwrap().incomplete);
    running.stop().await;
}
