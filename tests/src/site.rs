//! A store in a temporary folder, and a daemon for it.

use std::{
    fs,
    net::SocketAddr,
    path::{Path, PathBuf},
    sync::Mutex,
};

use sealstore_client::{
    Client, ConnectOptions, Encryption, Error, Identity, Owner, OwnerKey, Privacy, Right, Selector,
    StoreSetup,
};
use sealstore_server::{Daemon, DaemonOptions, Readiness, Settings};
use tempfile::TempDir;
use tokio::{net::TcpListener, sync::oneshot, task::JoinHandle};

pub struct Site {
    folder: TempDir,
    pub key: OwnerKey,
    pub settings: Settings,
    /// What a blank store is set up with.
    pub privacy: Privacy,
    pub encryption: Option<Encryption>,
    /// Kept across restarts, as a real daemon's is.
    address: Mutex<SocketAddr>,
}

pub struct Running {
    pub daemon: Daemon,
    pub url: String,
    key: OwnerKey,
    stop: oneshot::Sender<()>,
    served: JoinHandle<()>,
}

impl Default for Site {
    fn default() -> Self {
        // A test that runs across noon must not meet the daily upkeep.
        let mut settings = Settings::default();
        settings.upkeep_schedule = None;
        Self {
            folder: TempDir::new().unwrap(),
            key: OwnerKey::generate().unwrap(),
            settings,
            privacy: Privacy::default(),
            encryption: None,
            address: Mutex::new(([127, 0, 0, 1], 0).into()),
        }
    }
}

impl Site {
    /// In a folder where syncs cost nothing, if the system has one.
    pub fn in_memory() -> Self {
        let site = Self::default();
        Self { folder: TempDir::new_in("/dev/shm").unwrap_or(site.folder), ..site }
    }

    pub fn client_encrypted() -> Self {
        Self { encryption: Some(Encryption::default()), ..Self::default() }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn options(&self) -> DaemonOptions {
        let options = DaemonOptions::new(self.path("store"), self.path("home"));
        options.settings(self.settings.clone()).create(self.key.public_key())
    }

    /// Starts a daemon, and sets the store up if it is blank.
    pub async fn start(&self) -> Running {
        self.start_with(self.options()).await
    }

    pub async fn start_with(&self, options: DaemonOptions) -> Running {
        let running = self.serve(Daemon::open(options).unwrap()).await;
        if running.daemon.readiness() == Readiness::Blank {
            // Tests assert on sizes, which must not vary from run to run.
            let setup = StoreSetup::default().public_cuts().privacy(self.privacy);
            let setup = self.encryption.iter().cloned().fold(setup, StoreSetup::client_encrypted);
            running.owner().await.init(setup).await.unwrap();
        }
        running
    }

    /// Serves `daemon` as it is.
    pub async fn serve(&self, daemon: Daemon) -> Running {
        let address = *self.address.lock().unwrap();
        let listener = match TcpListener::bind(address).await {
            Ok(listener) => listener,
            Err(_) => TcpListener::bind("127.0.0.1:0").await.unwrap(),
        };
        let address = listener.local_addr().unwrap();
        *self.address.lock().unwrap() = address;
        let (stop, stopped) = oneshot::channel();
        let server = daemon.clone();
        let served = tokio::spawn(async move {
            server.serve(listener, async { stopped.await.unwrap_or_default() }).await.unwrap();
        });
        Running { daemon, url: format!("https://{address}"), key: self.key.clone(), stop, served }
    }

    /// Every file under a folder of the site.
    pub fn files(&self, folder: &str) -> Vec<PathBuf> {
        let (mut folders, mut files) = (vec![self.path(folder)], Vec::new());
        while let Some(folder) = folders.pop() {
            for path in
                fs::read_dir(folder).into_iter().flatten().map(|entry| entry.unwrap().path())
            {
                if path.is_dir() { &mut folders } else { &mut files }.push(path);
            }
        }
        files.sort();
        files
    }

    /// The largest file among the store's containers.
    pub fn largest_container(&self) -> PathBuf {
        let files = self.files("store/containers").into_iter();
        files.max_by_key(|file| file.metadata().unwrap().len()).unwrap()
    }

    /// A running daemon replaces files of its index by itself, so one may be gone once it is listed.
    pub fn bytes_in(&self, folder: &str) -> usize {
        self.files(folder).iter().flat_map(fs::metadata).map(|found| found.len() as usize).sum()
    }

    /// Makes the folder `to` a copy of the site's folder `from`.
    pub fn copy(&self, from: &str, to: &Path) {
        fs::remove_dir_all(to).ok();
        for file in self.files(from) {
            let target = to.join(file.strip_prefix(self.path(from)).unwrap());
            fs::create_dir_all(target.parent().unwrap()).unwrap();
            assert!(fs::copy(&file, target).is_ok() || !file.exists(), "{file:?}");
        }
    }
}

impl Running {
    pub fn options() -> ConnectOptions {
        ConnectOptions::default().allow_unshielded(true)
    }

    /// The owner, over the network.
    pub async fn owner(&self) -> Owner {
        let options = Self::options().daemon_key(self.daemon.daemon_key().await.unwrap());
        Owner::connect(&self.url, self.key.clone(), options).await.unwrap()
    }

    pub async fn enrol(&self, tenant: &str) -> Identity {
        self.owner().await.add_tenant(tenant, &Right::TENANT).await.unwrap()
    }

    pub async fn connect(&self, identity: &Identity) -> Client {
        Client::connect(&self.url, identity, Self::options()).await.unwrap()
    }

    /// Adds a tenant and connects as it.
    pub async fn tenant(&self, name: &str) -> Client {
        self.connect(&self.enrol(name).await).await
    }

    pub async fn stop(self) {
        self.stop.send(()).unwrap();
        self.served.await.unwrap();
    }
}

pub async fn restored(client: &Client, snapshot: impl Into<Selector>) -> Result<Vec<u8>, Error> {
    let mut content = Vec::new();
    client.restore(snapshot, &mut content).await?;
    Ok(content)
}
