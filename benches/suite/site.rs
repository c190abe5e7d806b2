//! A new store with one tenant, and a daemon for it.

use sealstore_client::{
    Client, ConnectOptions, Identity, Owner, OwnerKey, Right, StoreSetup, StoreTotals,
};
use sealstore_server::{Daemon, DaemonOptions, Settings};
use tempfile::TempDir;
use tokio::{net::TcpListener, sync::oneshot, task::JoinHandle};

const TENANT: &str = "bench";

/// How the client reaches the daemon.
#[derive(Clone, Copy)]
pub(crate) enum Route {
    Embedded,
    Loopback,
}

pub(crate) struct Site {
    folder: TempDir,
    key: OwnerKey,
    identity: Identity,
}

pub(crate) struct Running {
    pub(crate) client: Client,
    owner: Owner,
    server: Option<(oneshot::Sender<()>, JoinHandle<()>)>,
}

impl Site {
    pub(crate) async fn create(setup: StoreSetup) -> Self {
        let (folder, key) = (crate::scratch(), OwnerKey::generate().unwrap());
        let options = ConnectOptions::default();
        let owner =
            Owner::in_process(open(&folder, &key, Settings::default()), key.clone(), options)
                .await
                .unwrap();
        owner.init(setup).await.unwrap();
        let identity = owner.add_tenant(TENANT, &Right::TENANT).await.unwrap();
        owner.close().await.unwrap();
        Self { folder, key, identity }
    }

    /// Starts a daemon, whose caches are empty.
    pub(crate) async fn start(&self, route: Route) -> Running {
        self.start_with(route, Settings::default(), ConnectOptions::default()).await
    }

    /// The options are for a client on loopback.
    pub(crate) async fn start_with(
        &self,
        route: Route,
        settings: Settings,
        remote: ConnectOptions,
    ) -> Running {
        let daemon = open(&self.folder, &self.key, settings);
        let options = ConnectOptions::default().tenant(TENANT);
        let owner = Owner::in_process(daemon.clone(), self.key.clone(), options).await.unwrap();
        if let Route::Embedded = route {
            return Running { client: owner.client().await.unwrap(), owner, server: None };
        }
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("https://{}", listener.local_addr().unwrap());
        let (stop, stopped) = oneshot::channel();
        let served = tokio::spawn(async move {
            daemon.serve(listener, async { stopped.await.unwrap_or_default() }).await.unwrap();
        });
        let options = remote.allow_unshielded(true);
        let client = Client::connect(&url, &self.identity, options).await.unwrap();
        Running { client, owner, server: Some((stop, served)) }
    }
}

fn open(folder: &TempDir, key: &OwnerKey, settings: Settings) -> Daemon {
    let options = DaemonOptions::new(folder.path().join("store"), folder.path().join("keys"));
    Daemon::open(options.settings(settings).create(key.public_key())).unwrap()
}

impl Running {
    pub(crate) async fn totals(&self) -> StoreTotals {
        self.owner.client().await.unwrap().stats().await.unwrap().store.unwrap()
    }

    pub(crate) async fn stop(self) {
        drop(self.client);
        match self.server {
            None => self.owner.close().await.unwrap(),
            Some((stop, served)) => {
                stop.send(()).unwrap();
                served.await.unwrap();
            }
        }
    }
}
