//! Damage on either side.

use std::{fs, path::Path, time::SystemTime};

use sealstore_replication::ReplicaError;
use sealstore_server::Daemon;

use super::{Source, connect};

fn spoil(file: &Path, sectors: usize) {
    let mut bytes = fs::read(file).unwrap();
    bytes.iter_mut().step_by(4096).take(sectors).for_each(|byte| *byte ^= 1);
    fs::write(file, bytes).unwrap();
}

#[tokio::test]
async fn damage_in_the_source_never_reaches_good_data() {
    let mut source = Source::new().await;
    source.back_up(1).await;
    let objects = |site: &sealstore_tests::Site| site.files("store/containers");
    let old = objects(&source.site);
    old.iter().chain(&source.site.files("store/log")).for_each(|file| spoil(file, 1));
    source.replicate().unwrap();
    let first = source.history.clone();
    assert!(source.read_copy().await == first, "it was healed on the way");
    source.client.repair().await.unwrap();

    source.back_up(2).await;
    let size = |file: &&std::path::PathBuf| fs::metadata(file).unwrap().len();
    let all = objects(&source.site);
    spoil(all.iter().filter(|file| !old.contains(file)).max_by_key(size).unwrap(), 3);
    let saved: Vec<_> = old.iter().map(|file| fs::read(file).unwrap()).collect();
    old.iter().for_each(|file| fs::remove_file(file).unwrap());
    let error = source.replica().verify_and_update(source.storage(), &|_| {}).unwrap_err();
    assert!(matches!(error, ReplicaError::SourceDamaged(_)), "{error}");
    source.replica().delete_replaced(SystemTime::now()).unwrap();
    assert!(source.read_copy().await == first);

    // Once the source has recorded its losses the copy follows, and keeps what it has.
    assert!(source.client.repair().await.unwrap().lost_chunks > 0);
    assert_eq!(source.replicate().unwrap().damaged_containers.len(), 1);
    let kept = source.copy_files();
    assert!(saved.iter().all(|bytes| kept.iter().any(|(_, kept)| kept == bytes)));
    let daemon = Daemon::open(source.copy_options()).unwrap();
    let client = connect(&source.site, &daemon).await.client().await.unwrap();
    client.repair().await.unwrap();
    assert!(sealstore_tests::restored(&client, first[0].0.id).await.unwrap() == first[0].1);
}

#[tokio::test]
async fn verifying_mends_the_copy() {
    let mut source = Source::new().await;
    source.back_up(1).await;
    source.upheave(2).await;
    source.back_up(3).await;
    source.replicate().unwrap();
    let sound = source.copy_files();
    let containers = source.site.files("copy/containers");
    spoil(&containers[0], 1);
    spoil(&containers[1], 2);
    fs::remove_file(&containers[2]).unwrap();
    fs::remove_dir_all(source.site.path("copy/keys")).unwrap();
    for folder in ["copy/log", "copy/spares/0"] {
        fs::remove_file(source.site.files(folder).remove(1)).unwrap();
    }
    let error = source.replica().delete_replaced(SystemTime::now()).unwrap_err();
    assert!(matches!(error, ReplicaError::CopyDamaged(_)), "{error}");

    let copied = source.replica().verify_and_update(source.storage(), &|_| {}).unwrap();
    assert_eq!((copied.objects, copied.mended_objects), (3, 3));
    assert!(source.copy_files() == sound);
}
