//! An embedded client makes a store only where one is meant to be.

use std::fs;

use sealstore_client::{Client, EmbeddedOptions, Error, Owner, StoreSetup};

#[tokio::test]
async fn a_store_that_is_gone_is_made_anew_only_on_request() {
    let scratch = tempfile::tempdir().unwrap();
    let store = scratch.path().join("usb");
    let options = || EmbeddedOptions::new(&store, scratch.path().join("home")).create(true);
    let owner = Owner::embedded(options()).await.unwrap();
    let first = owner.init(StoreSetup::default()).await.unwrap().id;
    owner.close().await.unwrap();

    fs::remove_dir_all(&store).unwrap();
    assert!(matches!(Client::embedded(options()).await, Err(Error::StoreVanished(_))));
    assert!(!store.exists());
    let client = Client::embedded(options().create_anew()).await.unwrap();
    let second = client.store();
    client.close().await.unwrap();
    assert_ne!(first, second);
    assert_eq!(Client::embedded(options()).await.unwrap().store(), second);
}

#[tokio::test]
async fn a_remote_address_is_not_taken_for_a_folder() {
    let home = tempfile::tempdir().unwrap();
    for address in ["sftp:u@host:/backups", "s3://bucket/prefix"] {
        let options = EmbeddedOptions::new(address, home.path()).create(true);
        let error = Client::embedded(options).await.unwrap_err().to_string();
        assert!(error.contains("./"), "{error}");
    }
    assert_eq!(home.path().read_dir().unwrap().count(), 0);
}
