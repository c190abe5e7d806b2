//! Who may write to a volume.

use sealstore_client::{DiskOptions, Error, Grant, Part, Right};
use sealstore_tests::data::random;

use super::{BLOCK, all_of, filled, open, site};

#[tokio::test]
async fn a_writer_that_was_evicted_changes_nothing() {
    let (site, content) = (site(), random(1, 10 * BLOCK));
    let running = site.start().await;
    let client = running.tenant("a").await;
    let old = filled(&client, &content).await;
    let volume = client.volume("v").await.unwrap();
    let other = || DiskOptions::new("other");
    for refused in [
        client.open_volume(&volume, other()).await.map(drop),
        client.resize_volume(&volume, 1).await.map(drop),
        client.delete_volume(&volume).await,
    ] {
        assert!(matches!(refused, Err(Error::VolumeInUse(holder)) if holder == "test"));
    }

    let free = client.evict_holder(&volume).await.unwrap();
    let new = client.open_volume(&free, other()).await.unwrap();
    old.write(0, vec![1; BLOCK]).await.unwrap();
    for fenced in [
        old.flush().await,
        old.read(0..5000).await.map(drop),
        old.write(0, vec![2; BLOCK]).await,
        // Each of these was decided when the volume had no writer.
        client.open_volume(&free, other()).await.map(drop),
        client.resize_volume(&free, 1).await.map(drop),
    ] {
        assert!(matches!(fenced, Err(Error::Fenced)), "{fenced:?}");
    }
    assert!(all_of(&new).await == content);

    new.close().await.unwrap();
    assert!(matches!(client.resize_volume(&free, 1).await, Err(Error::Conflict)));
    assert!(matches!(client.delete_volume(&free).await, Err(Error::Conflict)));
    assert!(all_of(&open(&client, "v").await).await == content);
    running.stop().await;
}

#[tokio::test]
async fn other_tenants_and_identities_that_only_back_up_are_kept_out() {
    let site = site();
    let running = site.start().await;
    let (client, stranger) = (running.tenant("a").await, running.tenant("b").await);
    let volume = client.create_volume("v", [Part::Zeros(10)]).await.unwrap();
    assert!(matches!(client.create_volume("v", [Part::Zeros(1)]).await, Err(Error::VolumeExists)));
    let options = || DiskOptions::new("test");

    assert!(stranger.volumes().await.unwrap().is_empty());
    assert!(matches!(stranger.open_volume(&volume, options()).await, Err(Error::VolumeNotFound)));
    assert!(matches!(stranger.delete_volume(&volume).await, Err(Error::VolumeNotFound)));
    assert!(matches!(stranger.download(volume.id).await, Err(Error::SnapshotNotFound)));
    assert!(matches!(stranger.resize_volume(&volume, 1).await, Err(Error::SnapshotNotFound)));

    let owner = running.owner().await;
    let identity = owner.new_identities(&[(Some("a"), &[Right::Write])]).await.unwrap().remove(0);
    let grant = Grant::new(identity.public_key(), Some("a"), &[Right::Write], "");
    owner.edit_policy(|policy| policy.grant(&grant)).await.unwrap();
    let agent = running.connect(&identity).await;
    for refused in [
        agent.open_volume(&volume, options()).await.map(drop),
        agent.resize_volume(&volume, 1).await.map(drop),
        agent.delete_volume(&volume).await,
        agent.volumes().await.map(drop),
    ] {
        assert!(matches!(refused, Err(Error::MissingRight)), "{refused:?}");
    }
    assert_eq!(client.volumes().await.unwrap(), [volume]);
    running.stop().await;
}

#[tokio::test]
async fn a_store_that_goes_back_under_an_open_disk_gives_no_old_blocks() {
    let site = site();
    let running = site.start().await;
    let disk = filled(&running.tenant("a").await, &[1; BLOCK]).await;
    site.copy("store", &site.path("old"));
    disk.write(0, vec![2; BLOCK]).await.unwrap();
    disk.flush().await.unwrap();
    running.stop().await;
    site.copy("old", &site.path("store"));
    let running = site.start().await;
    assert!(matches!(disk.read(0..1).await, Err(Error::RolledBack)));
    running.stop().await;
}
