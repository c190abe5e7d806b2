//! What the host mends by itself, with no key.

use std::{fs, time::Duration};

use sealstore_server::{ByteSize, Striping};
use sealstore_tests::{
    Site,
    data::{MIB, random},
    restored,
};

#[tokio::test]
async fn the_newest_backup_survives_the_loss_of_any_one_file() {
    let (mut site, data) = (Site::default(), random(1, MIB));
    site.settings.striping = Some(Striping::On { containers: 3, parity: 1 });
    let running = site.start().await;
    let identity = running.enrol("web").await;
    let snapshot = running.connect(&identity).await.backup("data", &data[..]).await.unwrap();
    running.stop().await;
    site.settings.striping = None;
    site.copy("store", &site.path("sound"));
    for file in site.files("store") {
        site.copy("sound", &site.path("store"));
        fs::remove_file(&file).unwrap();
        let running = site.start().await;
        let client = running.connect(&identity).await;
        assert!(restored(&client, snapshot.id).await.unwrap() == data, "{file:?}");
        running.stop().await;
    }
}

#[tokio::test]
async fn stripes_follow_garbage_collection() {
    let mut site = Site::default();
    site.settings.striping = Some(Striping::On { containers: 8, parity: 1 });
    let running = site.start().await;
    let owner = running.owner().await.client().await.unwrap();
    let [gone, kept] = [1, 2].map(|seed| random(seed, MIB));
    let forgotten = owner.backup("gone", &gone[..]).await.unwrap();
    owner.backup("kept", &kept[..]).await.unwrap();
    running.stop().await;

    let running = site.start().await;
    let owner = running.owner().await.client().await.unwrap();
    owner.forget(&[forgotten.id]).await.unwrap();
    let before = site.files("store/containers").len();
    owner.gc().now(true).await.unwrap();
    assert!(site.files("store/containers").len() < before);
    assert_eq!(site.files("store/stripes").len(), 2, "the setting, and one parity object");
    let again = owner.backup("again", &gone[..]).await.unwrap();
    running.stop().await;

    site.copy("store", &site.path("sound"));
    for file in site.files("store/containers") {
        site.copy("sound", &site.path("store"));
        fs::remove_file(&file).unwrap();
        let running = site.start().await;
        let owner = running.owner().await.client().await.unwrap();
        assert!(restored(&owner, "kept").await.unwrap() == kept);
        assert!(restored(&owner, again.id).await.unwrap() == gone);
        running.stop().await;
    }
}

#[tokio::test]
async fn a_serving_daemon_mends_a_bad_sector_in_every_file_by_itself() {
    let mut site = Site::default();
    site.settings.scrub_budget = None;
    let running = site.start().await;
    running.tenant("web").await.backup("data", &random(1, 5 * MIB)[..]).await.unwrap();
    running.stop().await;
    let files = ["keys", "log", "containers"].map(|folder| site.files(&format!("store/{folder}")));
    let sound: Vec<_> =
        files.iter().flatten().map(|file| (file, fs::read(file).unwrap())).collect();
    for (file, mut bytes) in sound.clone() {
        bytes.iter_mut().take(4096).for_each(|byte| *byte = 0);
        fs::write(file, bytes).unwrap();
    }

    // Otherwise what the opening has read might be mended before the scrubber counts it.
    site.settings.repairs_itself = false;
    site.settings.scrub_budget = Some(ByteSize::pib(1));
    let running = site.start().await;
    let counts = async || running.daemon.counters().await.unwrap().scrub;
    while counts().await.mended < sound.len() as u64 && counts().await.objects < 100 {
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
    assert_eq!((counts().await.mended, counts().await.damaged), (sound.len() as u64, 0));
    running.stop().await;
    assert!(sound.iter().all(|(file, bytes)| fs::read(file).unwrap() == *bytes));
}
