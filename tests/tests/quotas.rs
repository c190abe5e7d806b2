//! Quotas and rates, and the status that shows them.

use std::{
    num::NonZeroU64,
    time::{Duration, UNIX_EPOCH},
};

use sealstore_client::{
    Client, Description, Error, Limits, Rule, SnapshotId, TenantStatus, Upload,
};
use sealstore_server::{ByteSize, Schedule};
use sealstore_tests::{Running, Site, data::random, restored};
use tokio::time::timeout;

async fn limit(running: &Running, edit: impl Fn(&mut Limits)) {
    let mut limits = Limits::default();
    edit(&mut limits);
    running.owner().await.edit_policy(|policy| policy.set_limits("web", limits)).await.unwrap();
}

async fn with_quota(running: &Running, bytes: u64) -> Client {
    let client = running.tenant("web").await;
    limit(running, |limits| limits.quota_bytes = Some(bytes)).await;
    client
}

async fn own(client: &Client) -> TenantStatus {
    let mut status = client.status().await.unwrap();
    assert!(status.tenants.len() == 1 && status.stats.store.is_none() && status.upkeep.is_empty());
    status.tenants.remove(0)
}

async fn back_up(client: &Client, bytes: usize) -> Result<SnapshotId, Error> {
    Ok(client.backup("data", &random(1, bytes)[..]).await?.id)
}

/// An upload whose bytes the core has taken.
async fn begun(client: &Client, bytes: usize) -> (Upload, SnapshotId) {
    let mut upload = client.upload().await.unwrap();
    upload.chunk(&random(2, bytes)).await.unwrap();
    let checkpoint = upload.checkpoint().await.unwrap();
    (upload, checkpoint)
}

#[tokio::test]
async fn a_quota_counts_the_tenants_own_bytes_until_they_are_purged() {
    let site = Site::in_memory();
    let running = site.start().await;
    let (other, identity) = (running.tenant("other").await, running.enrol("web").await);
    let client = running.connect(&identity).await;
    limit(&running, |limits| limits.quota_bytes = Some(100_000)).await;
    // That the store has these bytes already must make no difference.
    back_up(&other, 200_000).await.unwrap();
    assert!(matches!(back_up(&client, 100_001).await, Err(Error::OverQuota)));
    assert_eq!((own(&client).await.quota_used_bytes, own(&client).await.last_backup), (0, None));
    let first = back_up(&client, 60_000).await.unwrap();
    let last = back_up(&client, 40_000).await.unwrap();
    assert!(matches!(back_up(&client, 1).await, Err(Error::OverQuota)));

    client.forget(&[first, last]).await.unwrap();
    assert!(matches!(back_up(&client, 1).await, Err(Error::OverQuota)));
    client.unforget(&[first]).await.unwrap();
    let before = own(&client).await;
    assert_eq!((before.logical_bytes, before.quota_used_bytes), (60_000, 100_000));
    // This also restates the snapshot list and shortens the log.
    running.owner().await.client().await.unwrap().gc().now(true).await.unwrap();
    running.stop().await;

    let running = site.start().await;
    let client = running.connect(&identity).await;
    let after = own(&client).await;
    assert_eq!((after.quota_used_bytes, after.last_backup), (60_000, before.last_backup));
    assert!(matches!(back_up(&client, 40_001).await, Err(Error::OverQuota)));
    back_up(&client, 40_000).await.unwrap();
    limit(&running, |limits| limits.quota_bytes = Some(0)).await;
    assert!(restored(&client, first).await.unwrap() == random(1, 60_000));
}

#[tokio::test]
async fn copies_and_manifests_count_and_of_two_uploads_the_first_to_commit_wins() {
    let site = Site::in_memory();
    let running = site.start().await;
    let client = with_quota(&running, 50_000).await;
    let ((one, _), (other, _)) = (begun(&client, 30_000).await, begun(&client, 30_000).await);
    let manifest = || Description::new("all manifest").manifest_size(30_000);
    let made = match tokio::join!(one.commit(manifest()), other.commit(manifest())) {
        (Ok(made), Err(Error::OverQuota)) | (Err(Error::OverQuota), Ok(made)) => made,
        both => panic!("{both:?}"),
    };
    assert_eq!(own(&client).await.quota_used_bytes, 30_000);

    for (length, fits) in [(20_001, false), (20_000, true)] {
        let mut upload = client.upload().await.unwrap();
        upload.copy(made.id, 0..length).await.unwrap();
        let copied = upload.commit("copy").await;
        assert!(matches!((copied, fits), (Ok(_), true) | (Err(Error::OverQuota), false)));
    }
}

#[tokio::test]
async fn partial_snapshots_are_bounded_and_never_stop_the_backup_that_resumes() {
    let site = Site::in_memory();
    let running = site.start().await;
    let (client, mut checkpoints) = (with_quota(&running, 50_000).await, Vec::new());
    for _ in 0..3 {
        checkpoints.push(begun(&client, 20_000).await.1);
    }
    assert_eq!(own(&client).await.last_backup, None);
    let mut upload = client.upload().await.unwrap();
    for (&checkpoint, is_kept) in checkpoints.iter().zip([false, true, true]) {
        assert_eq!(upload.can_copy_from(checkpoint).await.unwrap(), is_kept);
    }
    upload.copy(checkpoints[1], 0..20_000).await.unwrap();
    upload.chunk(&random(3, 30_000)).await.unwrap();
    // Its source goes here, and what it has copied stays.
    upload.checkpoint().await.unwrap();
    let owner = running.owner().await.client().await.unwrap();
    owner.gc().now(true).await.unwrap();
    let made = upload.commit("resumed").await.unwrap();
    let expected = [random(2, 20_000), random(3, 30_000)].concat();
    assert!(restored(&client, made.id).await.unwrap() == expected);
    assert_eq!(own(&client).await.quota_used_bytes, 50_000);
}

#[tokio::test]
async fn scheduled_upkeep_frees_quota_and_is_on_record() {
    let mut site = Site::in_memory();
    site.settings.upkeep_schedule = Some(Schedule::new(Duration::from_secs(1), Duration::ZERO));
    site.settings.audit_log = Some(site.path("audit"));
    let running = site.start().await;
    let (client, owner) = (with_quota(&running, 3000).await, running.owner().await);
    let old = back_up(&client, 2000).await.unwrap();
    back_up(&client, 1000).await.unwrap();
    let mut policy = owner.policy().await.unwrap();
    policy.set_undo_period(Duration::ZERO);
    policy.set_retention("web", &[Rule::Last(1)]).unwrap();
    owner.set_policy(&policy).await.unwrap();
    let record = format!(r#""purge","role":"schedule","tenant":"web","snapshots":["{old:.12}"]"#);
    let overseer = owner.client().await.unwrap();
    let purged = async {
        while !std::fs::read_to_string(site.path("audit")).unwrap().contains(&record)
            || overseer.status().await.unwrap().upkeep.is_empty()
        {
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
    };
    timeout(Duration::from_secs(120), purged).await.unwrap();
    back_up(&client, 2000).await.unwrap();
}

#[tokio::test]
async fn an_import_is_not_a_backup() {
    let site = Site::in_memory();
    let running = site.start().await;
    let owner = running.owner().await.client().await.unwrap();
    assert_eq!(owner.status().await.unwrap().tenants, []);
    owner.backup(Description::new("old").time(UNIX_EPOCH), &b"history"[..]).await.unwrap();
    let local = owner.status().await.unwrap().tenants.remove(0);
    assert_eq!((&*local.name, local.snapshots, local.last_backup), ("local", 1, None));
}

#[tokio::test]
async fn a_tenant_ahead_of_its_rate_waits_and_holds_up_nobody() {
    let mut site = Site::in_memory();
    // One slot, and a client that waits for longer than it may be idle.
    site.settings.transfer_memory = ByteSize::mib(32);
    site.settings.idle_timeout = Duration::from_secs(2);
    let running = site.start().await;
    let (client, other) = (running.tenant("web").await, running.tenant("other").await);
    let id = back_up(&client, 50_000).await.unwrap();
    // At this rate the handshake passes, and what follows it takes minutes.
    let slow = NonZeroU64::new(10_000);
    limit(&running, |limits| (limits.upload_rate, limits.download_rate) = (slow, None)).await;
    let mut upload = Box::pin(back_up(&client, 6_000_000));
    let others = async {
        tokio::time::sleep(Duration::from_secs(3)).await;
        back_up(&other, 1_000_000).await.unwrap();
        restored(&client, id).await.unwrap();
    };
    tokio::select! {
        ended = &mut upload => panic!("it did not wait: {ended:?}"),
        () = others => {}
    }

    limit(&running, |limits| limits.download_rate = slow).await;
    let id = upload.await.unwrap();
    let mut downloads = Box::pin(async {
        restored(&client, id).await.unwrap();
        restored(&client, id).await.unwrap()
    });
    assert!(timeout(Duration::from_millis(700), &mut downloads).await.is_err());
    limit(&running, |_| {}).await;
    assert!(downloads.await == random(1, 6_000_000));
}
