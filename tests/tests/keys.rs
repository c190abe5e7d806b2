//! Recovery, owner keys, rotation and rollback.

use std::fs;

use sealstore_client::{
    Client, EmbeddedOptions, Error, Exposure, Identity, Owner, OwnerKey, StoreSetup, StoreState,
};
use sealstore_server::{Daemon, DaemonError, DaemonOptions, Readiness};
use sealstore_tests::{Running, Site, data::random, restored};

#[tokio::test]
async fn a_store_on_a_new_machine_opens_only_after_recovery() {
    let (site, data) = (Site::default(), random(1, 200_000));
    let running = site.start().await;
    running.enrol("web").await.save(site.path("web.identity")).unwrap();
    let identity = Identity::load(site.path("web.identity")).unwrap();
    running.connect(&identity).await.backup("data", &data[..]).await.unwrap();
    running.stop().await;
    fs::remove_dir_all(site.path("home")).unwrap();

    let running = site.start().await;
    assert_eq!(running.daemon.readiness(), Readiness::Locked);
    assert!(matches!(
        Client::connect(&running.url, &identity, Running::options()).await,
        Err(Error::Locked)
    ));
    // Nothing else would tell this daemon from an impostor who wants the keys.
    let unproven =
        Owner::connect(&running.url, site.key.clone(), Running::options()).await.unwrap();
    assert!(matches!(unproven.recover(None).await, Err(Error::UnprovenDaemon)));
    assert!(matches!(
        running.owner().await.init(StoreSetup::default()).await,
        Err(Error::AlreadySetUp)
    ));
    running.owner().await.recover(None).await.unwrap();
    assert!(restored(&running.connect(&identity).await, "data").await.unwrap() == data);
    running.stop().await;

    let running = site.start().await;
    assert_eq!(running.daemon.readiness(), Readiness::Ready { shielded: false });
    running.stop().await;
}

#[tokio::test]
async fn a_blank_store_is_only_for_the_expected_owner() {
    let site = Site::default();
    let daemon = Daemon::open(site.options()).unwrap();
    let stranger =
        Owner::in_process(daemon.clone(), OwnerKey::generate().unwrap(), Running::options())
            .await
            .unwrap();
    assert!(matches!(stranger.init(StoreSetup::default()).await, Err(Error::MissingRight)));
    assert_eq!(stranger.state().await.unwrap(), StoreState::Blank);
    daemon.close().await.unwrap();
}

#[tokio::test]
async fn a_store_that_lost_its_header_is_not_taken_for_blank() {
    let site = Site::default();
    let running = site.start().await;
    running.enrol("web").await;
    running.stop().await;
    fs::remove_dir_all(site.path("store/keys")).unwrap();
    fs::remove_file(site.path("store/spares/header-00000001")).unwrap();
    assert!(matches!(Daemon::open(site.options()), Err(DaemonError::Damaged)));
    let inside = DaemonOptions::new(site.path("store"), site.path("store/home"));
    assert!(matches!(Daemon::open(inside), Err(DaemonError::HomeInStore(_))));
}

#[tokio::test]
async fn a_leaked_key_is_replaced_without_touching_data_or_identities() {
    let (mut site, data) = (Site::default(), random(2, 200_000));
    let running = site.start().await;
    let identity = running.enrol("web").await;
    running.connect(&identity).await.backup("data", &data[..]).await.unwrap();
    let containers = site.files("store/containers");
    let (leaked, new, spare) =
        (site.key.clone(), OwnerKey::generate().unwrap(), OwnerKey::generate().unwrap());
    assert_eq!(running.owner().await.add_key(&spare).await.unwrap().generations.len(), 1);
    let details = running.owner().await.replace_key(&new).await.unwrap();
    assert_eq!(details.owner_keys, [spare.id(), new.id()]);
    assert_eq!(
        details.generations[0].exposures,
        [Exposure::Unshielded, Exposure::ReplacedOwnerKey]
    );
    assert_eq!(details.generations[1].exposures, [Exposure::Unshielded]);
    assert!(matches!(
        Owner::connect(&running.url, leaked, Running::options()).await,
        Err(Error::WrongOwnerKey)
    ));
    assert_eq!(site.files("store/containers"), containers);
    assert_eq!(site.files("store/keys").len(), 2, "no escrow to the leaked key stays");
    assert_eq!(site.files("store/spares").len(), 2 + site.files("store/log").len());
    running.stop().await;

    fs::remove_dir_all(site.path("home")).unwrap();
    site.key = spare;
    let running = site.start().await;
    let owner = running.owner().await;
    owner.verify_key().await.unwrap();
    owner.recover(None).await.unwrap();
    assert!(restored(&running.connect(&identity).await, "data").await.unwrap() == data);
    running.enrol("db").await;
    assert_eq!(owner.remove_key(new.id()).await.unwrap().generations.len(), 3);
    running.stop().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn keys_rotate_beside_running_backups() {
    let site = Site::default();
    let running = site.start().await;
    let (owner, client) = (running.owner().await, running.tenant("web").await);
    let writer = client.clone();
    let backups = tokio::spawn(async move {
        for seed in 0..6 {
            writer.backup(seed.to_string(), &random(seed, 5 << 20)[..]).await.unwrap();
        }
    });
    let mut generations = 1;
    while !backups.is_finished() || generations < 3 {
        generations += 1;
        assert_eq!(owner.rotate_key().await.unwrap().generations.len(), generations);
    }
    backups.await.unwrap();
    running.stop().await;

    fs::remove_dir_all(site.path("store/index")).unwrap();
    fs::remove_dir_all(site.path("store/checkpoints")).unwrap();
    let running = site.start().await;
    for seed in 0..6 {
        assert!(restored(&client, &*seed.to_string()).await.unwrap() == random(seed, 5 << 20));
    }
    running.stop().await;
}

#[tokio::test]
async fn a_client_that_saw_a_later_state_notices_a_rollback_and_a_fork() {
    let site = Site::default();
    let running = site.start().await;
    let (web, db) = (running.enrol("web").await, running.enrol("db").await);
    running.stop().await;
    site.copy("store", &site.path("earlier"));
    let list = async |running: &Running, accept| {
        let options = Running::options().remember_in(site.path("seen")).accept_rollback(accept);
        Client::connect(&running.url, &web, options).await?.snapshots().await
    };
    let back_up = async |running: &Running, count| {
        let client = running.connect(&db).await;
        for _ in 0..count {
            client.backup("data", &b"data"[..]).await.unwrap();
        }
    };

    let running = site.start().await;
    for count in [1, 0, 6, 13] {
        back_up(&running, count).await;
        list(&running, false).await.unwrap();
    }
    running.stop().await;
    site.copy("earlier", &site.path("store"));

    let running = site.start().await;
    assert!(matches!(list(&running, false).await, Err(Error::RolledBack)));
    back_up(&running, 30).await;
    assert!(matches!(list(&running, false).await, Err(Error::RolledBack)));
    list(&running, true).await.unwrap();
    list(&running, false).await.unwrap();

    running.owner().await.rotate_key().await.unwrap();
    let newer = running.enrol("newer").await;
    list(&running, false).await.unwrap();
    running.stop().await;
    site.copy("earlier", &site.path("store"));
    let running = site.start().await;
    assert!(matches!(list(&running, false).await, Err(Error::RolledBack)));
    assert!(Client::connect(&running.url, &newer, Running::options()).await.is_err());
    running.stop().await;
}

#[tokio::test]
async fn locking_the_store_does_not_hide_a_rollback_from_the_owner() {
    let site = Site::default();
    site.start().await.stop().await;
    site.copy("store", &site.path("earlier"));
    let owner = async |running: &Running| {
        let options = Running::options().daemon_key(running.daemon.daemon_key().await.unwrap());
        Owner::connect(&running.url, site.key.clone(), options.remember_in(site.path("seen")))
            .await
            .unwrap()
    };
    let running = site.start().await;
    owner(&running).await.client().await.unwrap().backup("data", &b"data"[..]).await.unwrap();
    running.stop().await;
    site.copy("earlier", &site.path("store"));
    fs::remove_dir_all(site.path("home")).unwrap();

    let running = site.start().await;
    assert!(matches!(owner(&running).await.recover(None).await, Err(Error::RolledBack)));
    assert!(matches!(owner(&running).await.policy().await, Err(Error::RolledBack)));
    running.stop().await;
}

#[tokio::test]
async fn key_files_are_checked_and_never_overwritten() {
    let site = Site::default();
    let path = site.path("owner.key");
    site.key.save(&path, Some("correct horse")).unwrap();
    assert!(matches!(site.key.save(&path, None), Err(Error::KeyFile { .. })));
    for wrong in [None, Some("wrong horse")] {
        assert!(matches!(OwnerKey::load(&path, wrong), Err(Error::Passphrase)));
    }
    OwnerKey::change_passphrase(&path, Some("correct horse"), None).unwrap();
    let text = fs::read_to_string(&path).unwrap();
    fs::write(&path, format!("\u{feff}{}", text.replace('\n', "\r\n"))).unwrap();
    assert_eq!(OwnerKey::load(&path, None).unwrap().id(), site.key.id());
    assert!(matches!(Identity::load(&path), Err(Error::KeyFile { .. })));

    let at = text.find("KEY-----\n").unwrap() + 12;
    let typo = if &text[at..=at] == "A" { "B" } else { "A" };
    fs::write(&path, [&text[..at], typo, &text[at + 1..]].concat()).unwrap();
    assert!(matches!(OwnerKey::load(&path, None), Err(Error::KeyFile { .. })));

    let missing =
        Client::embedded(EmbeddedOptions::new(site.path("nothing"), site.path("home"))).await;
    assert!(missing.unwrap_err().to_string().contains("is not a store"));
    assert!(!site.path("nothing").exists() && !site.path("home").exists());
}

#[tokio::test]
async fn after_an_owner_key_is_replaced_new_data_is_no_delta_against_what_that_key_opens() {
    use sealstore_tests::data::{edited, random};
    let (site, data) = (Site::default(), random(1, 1 << 20));
    let running = site.start().await;
    let client = running.tenant("web").await;
    let growth = async |data: Vec<u8>| {
        let before = site.bytes_in("store/containers");
        client.backup("data", &data[..]).await.unwrap();
        site.bytes_in("store/containers") - before
    };
    growth(data.clone()).await;
    running.owner().await.replace_key(&OwnerKey::generate().unwrap()).await.unwrap();
    assert!(growth(edited(1, &data, 4000)).await > data.len() * 9 / 10);
    assert!(growth(edited(2, &data, 4000)).await < data.len() / 4);
    running.stop().await;
}
