//! `replicate`: a second copy, made with no key.

mod costs;
mod damage;
mod interruptions;
mod points;
mod refusals;

use std::{fs, sync::Arc, time::SystemTime};

use sealstore_client::{Client, ConnectOptions, Owner, Snapshot};
use sealstore_containers::{Storage, storage::LocalStorage};
use sealstore_replication::{Copied, Replica, ReplicaError};
use sealstore_server::{ByteSize, Daemon, DaemonError, DaemonOptions, Mode};
use sealstore_tests::{
    Site,
    data::{edited, random},
    restored,
    s3::S3Server,
};

/// The listed snapshots, with their content.
type History = Vec<(Snapshot, Vec<u8>)>;

/// A store in use, in the folder `store` of a site.
struct Source {
    site: Site,
    daemon: Daemon,
    owner: Owner,
    client: Client,
    history: History,
}

impl Source {
    async fn new() -> Self {
        let mut site = Site::in_memory();
        let settings = &mut site.settings;
        (settings.threads, settings.frequent_chunks, settings.upkeep_zstd_level) = (2, 1024, 1);
        settings.index_memory = ByteSize::mib(1);
        let daemon = Daemon::open(site.options()).unwrap();
        let owner = connect(&site, &daemon).await;
        owner.init(Default::default()).await.unwrap();
        let client = owner.client().await.unwrap();
        Self { site, daemon, owner, client, history: Vec::new() }
    }

    /// Starts the daemon again, on what was saved as `name`.
    async fn roll_back(&mut self, name: &str) {
        self.daemon.close().await.unwrap();
        self.site.copy(name, &self.site.path("store"));
        self.daemon = Daemon::open(self.site.options()).unwrap();
        self.owner = connect(&self.site, &self.daemon).await;
        self.client = self.owner.client().await.unwrap();
        self.history.truncate(self.client.snapshots().await.unwrap().len());
    }

    fn save(&self, name: &str) {
        self.site.copy("store", &self.site.path(name));
        fs::remove_dir_all(self.site.path(name).join("index")).unwrap();
    }

    /// Backs up an edit of the last snapshot, with a new start.
    async fn back_up(&mut self, seed: u64) {
        let last = self.history.last().map_or_else(|| random(0, 60_000), |(_, data)| data.clone());
        let data = [random(seed, 20_000), edited(seed, &last[20_000..], 20_000)].concat();
        self.history.push((self.client.backup("data", &data[..]).await.unwrap(), data));
    }

    /// Deletes the oldest snapshot, the key header, every log entry and most containers.
    async fn upheave(&mut self, seed: u64) {
        self.back_up(seed).await;
        self.client.forget(&[self.history.remove(0).0.id]).await.unwrap();
        self.owner.rotate_key().await.unwrap();
        self.client.optimize().await.unwrap();
        let newest = self.site.files("store/log").pop().unwrap();
        self.client.gc().now(true).max_waste_percent(0).await.unwrap();
        assert!(!newest.exists());
        // A header that no envelope tells from the one before.
        self.owner.set_hosts(&[format!("host{seed}")]).await.unwrap();
    }

    fn storage(&self) -> Arc<dyn Storage> {
        Arc::new(LocalStorage::read_only(&self.site.path("store")))
    }

    /// The copy in the site's folder `copy`.
    fn replica(&self) -> Replica {
        Replica::open(&self.site.path("copy").into()).unwrap()
    }

    fn replicate(&self) -> Result<Copied, ReplicaError> {
        self.replica().update(self.storage(), &|_| {})
    }

    fn copy_options(&self) -> DaemonOptions {
        DaemonOptions::new(self.site.path("copy"), self.site.path("home"))
            .settings(self.site.settings.clone())
    }

    /// What the copy holds, read with nothing but the owner's key.
    async fn read_copy(&self) -> History {
        self.read(self.copy_options().mode(Mode::Rescue)).await.unwrap()
    }

    /// Opens a store, requires `check` to be clean, and restores all of it.
    async fn read(&self, options: DaemonOptions) -> Result<History, DaemonError> {
        let daemon = Daemon::open(options)?;
        let owner = connect(&self.site, &daemon).await;
        owner.recover(None).await.unwrap();
        let client = owner.client().await.unwrap();
        let report = client.check().await.unwrap();
        assert!(report.is_clean(), "{report:?}");
        let mut history = Vec::new();
        for snapshot in client.snapshots().await.unwrap() {
            let data = restored(&client, snapshot.id).await.unwrap();
            history.push((snapshot, data));
        }
        daemon.close().await.unwrap();
        Ok(history)
    }

    /// The names and the bytes of the copy's files.
    fn copy_files(&self) -> Vec<(std::path::PathBuf, Vec<u8>)> {
        let read = |file| (fs::read(&file).unwrap(), file);
        self.site.files("copy").into_iter().map(read).map(|(bytes, file)| (file, bytes)).collect()
    }
}

async fn connect(site: &Site, daemon: &Daemon) -> Owner {
    Owner::in_process(daemon.clone(), site.key.clone(), ConnectOptions::default()).await.unwrap()
}

#[tokio::test]
async fn a_run_copies_only_what_is_new_and_a_copy_can_be_copied() {
    let mut source = Source::new().await;
    source.back_up(1).await;
    source.back_up(2).await;
    source.replicate().unwrap();
    assert_eq!(source.replicate().unwrap().objects, 0);

    let objects =
        |site: &Site| site.files("store/log").len() + site.files("store/containers").len();
    let before = objects(&source.site);
    source.back_up(3).await;
    assert_eq!(source.replicate().unwrap().objects as usize, objects(&source.site) - before);
    assert!(source.read_copy().await == source.history);

    // What an interrupted run has left in a copy is not passed on.
    let shown = source.history.clone();
    let marker = source.site.files("copy/replica").remove(0);
    let old_marker = fs::read(&marker).unwrap();
    source.upheave(4).await;
    source.replicate().unwrap();
    fs::write(marker, old_marker).unwrap();
    let third = Replica::open(&source.site.path("third").into()).unwrap();
    third.update(Arc::new(LocalStorage::read_only(&source.site.path("copy"))), &|_| {}).unwrap();
    drop(third);
    let options = DaemonOptions::new(source.site.path("third"), source.site.path("elsewhere"));
    assert!(source.read(options).await.unwrap() == shown);
}

#[tokio::test(flavor = "multi_thread")]
#[cfg_attr(not(minio), ignore = "needs SEALSTORE_MINIO")]
async fn a_copy_goes_to_a_bucket_and_back() {
    let (server, mut source) = (S3Server::start(), Source::new().await);
    let bucket = server.location("s3://bucket/copy");
    let options = |site: &Site| {
        DaemonOptions::new(bucket.clone(), site.path("far")).settings(site.settings.clone())
    };
    let update = |source: &Source| {
        let replica = Replica::open(&bucket).unwrap();
        replica.update(source.storage(), &|_| {}).map(|_| replica)
    };
    source.back_up(1).await;
    drop(update(&source).unwrap());
    let (first, between) = (source.history.clone(), SystemTime::now());
    source.upheave(2).await;
    update(&source).unwrap().rewind(between).unwrap();
    // A reader and then a writer, neither of which sees the later point.
    assert!(source.read(options(&source.site).mode(Mode::Rescue)).await.unwrap() == first);
    assert!(Daemon::open(options(&source.site)).is_err());
    Replica::open(&bucket).unwrap().discard_later().unwrap();
    assert!(source.read(options(&source.site)).await.unwrap() == first);

    assert!(update(&source).unwrap().delete_replaced(SystemTime::now()).unwrap() >= 5);
    source.replica().update(bucket.open_storage().unwrap(), &|_| {}).unwrap();
    assert!(source.read_copy().await == source.history);

    let promoted = Daemon::open(options(&source.site)).unwrap();
    let owner = connect(&source.site, &promoted).await;
    owner.recover(None).await.unwrap();
    owner.client().await.unwrap().backup("promoted", &b"new"[..]).await.unwrap();
    promoted.close().await.unwrap();
    assert!(matches!(update(&source), Err(ReplicaError::Promoted)));
}
