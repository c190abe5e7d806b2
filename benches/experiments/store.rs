//! A store in a temporary folder, with an embedded daemon.

use std::{
    fs,
    path::{Path, PathBuf},
    time::Instant,
};

use sealstore_client::{Client, ConnectOptions, Owner, OwnerKey, Selector, StoreSetup};
use sealstore_server::{Counters, Daemon, DaemonOptions, Readiness, Settings};
use tempfile::TempDir;

pub(crate) struct Store {
    folder: TempDir,
    key: OwnerKey,
}

pub(crate) struct Open {
    pub(crate) client: Client,
    pub(crate) owner: Owner,
    daemon: Daemon,
    key: OwnerKey,
}

impl Store {
    pub(crate) fn new() -> Self {
        Self::within(Path::new(env!("CARGO_TARGET_TMPDIR")))
    }

    pub(crate) fn within(parent: &Path) -> Self {
        Self { folder: TempDir::new_in(parent).unwrap(), key: OwnerKey::generate().unwrap() }
    }

    /// Starts a daemon, whose caches are empty.
    pub(crate) async fn open(&self, settings: Settings) -> Open {
        let [store, home] = ["store", "home"].map(|name| self.folder.path().join(name));
        let options =
            DaemonOptions::new(store, home).settings(settings).create(self.key.public_key());
        let (daemon, key) = (Daemon::open(options).unwrap(), self.key.clone());
        let owner = Owner::in_process(daemon.clone(), key.clone(), ConnectOptions::default())
            .await
            .unwrap();
        if daemon.readiness() == Readiness::Blank {
            // Two stores that are compared must cut alike.
            owner.init(StoreSetup::default().public_cuts()).await.unwrap();
        }
        Open { client: owner.client().await.unwrap(), owner, daemon, key }
    }

    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub(crate) fn owner_key(&self) -> OwnerKey {
        self.key.clone()
    }

    /// The store must be closed. Objects never change, so the two share them.
    pub(crate) fn copy(&self) -> Self {
        let copy = Self { key: self.key.clone(), ..Self::new() };
        visit(self.folder.path(), &mut |file| {
            let relative = file.strip_prefix(self.folder.path()).unwrap();
            let target = copy.folder.path().join(relative);
            fs::create_dir_all(target.parent().unwrap()).unwrap();
            match relative.starts_with("store/containers") {
                true => fs::hard_link(file, target).unwrap(),
                false => drop(fs::copy(file, target).unwrap()),
            }
        });
        copy
    }

    /// The lengths of all its files.
    pub(crate) fn bytes(&self) -> u64 {
        let mut bytes = 0;
        visit(&self.folder.path().join("store"), &mut |file| {
            bytes += file.metadata().unwrap().len()
        });
        bytes
    }
}

fn visit(folder: &Path, each: &mut impl FnMut(&Path)) {
    for path in fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()) {
        if path.is_dir() { visit(&path, each) } else { each(&path) }
    }
}

impl Open {
    pub(crate) async fn as_tenant(&self, name: &str) -> Client {
        let options = ConnectOptions::default().tenant(name);
        let owner =
            Owner::in_process(self.daemon.clone(), self.key.clone(), options).await.unwrap();
        owner.client().await.unwrap()
    }

    pub(crate) async fn counters(&self) -> Counters {
        self.daemon.counters().await.unwrap()
    }

    /// Returns the seconds that it took.
    pub(crate) async fn upload(&self, data: &[u8]) -> f64 {
        timed(self.client.backup("data", data)).await.1
    }

    /// Checks what comes back, and returns the seconds that it took.
    pub(crate) async fn restore(&self, snapshot: impl Into<Selector>, expected: &[u8]) -> f64 {
        let mut content = vec![1; expected.len()];
        content.clear();
        let seconds = timed(self.client.restore(snapshot, &mut content)).await.1;
        assert!(content == expected);
        seconds
    }

    pub(crate) async fn close(self) {
        self.owner.close().await.unwrap();
    }
}

pub(crate) async fn timed<T>(
    work: impl IntoFuture<Output = sealstore_client::Result<T>>,
) -> (T, f64) {
    let start = Instant::now();
    (work.await.unwrap(), start.elapsed().as_secs_f64())
}
