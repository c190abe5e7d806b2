//! A server whose objects are on a simulated disk. Its lock and its caches are real files.

use std::{fs, path::PathBuf, sync::Arc};

use sealstore_client::{Client, ConnectOptions, Error, Owner, OwnerKey};
use sealstore_containers::{ObjectId, ObjectKind, Storage, storage::LocalStorage};
use sealstore_server::{ByteSize, Daemon, DaemonOptions, Settings, Striping};
use sealstore_tests::{
    Site,
    disk::{Image, SimulatedDisk},
};

use super::Outcome;

pub(super) struct Machine(Site);

/// The files of `index/` at some moment.
#[derive(Clone, Default)]
pub(super) struct Caches {
    files: Arc<Vec<(PathBuf, Vec<u8>)>>,
    last_entry: Option<ObjectId>,
}

pub(super) struct Booted {
    pub(super) disk: SimulatedDisk,
    pub(super) daemon: Daemon,
    key: OwnerKey,
}

impl Machine {
    pub(super) fn new(seed: u64) -> Self {
        let mut site = Site::in_memory();
        let mut settings = Settings::default();
        (settings.threads, settings.frequent_chunks, settings.upkeep_zstd_level) = (2, 1024, 1);
        settings.index_memory = ByteSize::mib(1);
        // With little, upkeep works in many batches.
        settings.upkeep_memory = [ByteSize::mib(1), ByteSize::kib(4)][seed as usize / 2 % 2];
        settings.striping = (seed % 2 == 1).then_some(Striping::On { containers: 3, parity: 1 });
        site.settings = settings;
        Self(site)
    }

    /// Starts a daemon, with the caches that the last one left.
    pub(super) fn boot(&self, image: Image) -> Outcome<Booted> {
        let disk = SimulatedDisk::new(&self.0.path("store"), image);
        let options: DaemonOptions = self.0.options().disk(Arc::new(disk.clone()));
        Ok(Booted { disk, daemon: Daemon::open(options)?, key: self.0.key.clone() })
    }

    /// No crash leaves caches that are ahead of the log, and the store would rightly take those for
    /// a sign of lost entries. So it then starts with none.
    pub(super) fn boot_with(&self, image: Image, caches: &Caches) -> Outcome<Booted> {
        fs::remove_dir_all(self.0.path("store/index")).ok();
        let is_possible = caches.last_entry <= self.last_entry(image.clone());
        for (path, bytes) in caches.files.iter().filter(|_| is_possible) {
            fs::create_dir_all(path.parent().unwrap())?;
            fs::write(path, bytes)?;
        }
        self.boot(image)
    }

    /// Beside a running daemon, files may go meanwhile.
    pub(super) fn caches(&self, image: Image) -> Caches {
        let read = |path: PathBuf| fs::read(&path).ok().map(|bytes| (path, bytes));
        let files = Arc::new(self.0.files("store/index").into_iter().filter_map(read).collect());
        Caches { files, last_entry: self.last_entry(image) }
    }

    fn last_entry(&self, image: Image) -> Option<ObjectId> {
        let root = self.0.path("store");
        let storage = LocalStorage::read_only(&root).on(Arc::new(SimulatedDisk::new(&root, image)));
        storage.list(ObjectKind::LogEntry, None, 1).unwrap().pop()
    }
}

impl Booted {
    pub(super) async fn owner(&self) -> Result<Owner, Error> {
        Owner::in_process(self.daemon.clone(), self.key.clone(), ConnectOptions::default()).await
    }

    pub(super) async fn client(&self, tenant: &str) -> Result<Client, Error> {
        let options = ConnectOptions::default().tenant(tenant);
        Owner::in_process(self.daemon.clone(), self.key.clone(), options).await?.client().await
    }

    /// Ends the process, which saves nothing that it had not synced.
    pub(super) async fn stop(self) -> Image {
        self.daemon.close().await.unwrap();
        self.disk.image()
    }
}
