//! Stores in a bucket, which is simulated unless a test starts a server.

mod caches;
mod followers;
mod paused;
mod server;
mod succession;

use std::{io, path::Path, sync::Arc, time::Duration};

use sealstore_client::{Client, ConnectOptions, Owner, StoreSetup};
use sealstore_containers::{
    Error, Location, ObjectId, ObjectKind, ObjectName, Storage, storage::LocalStorage,
};
use sealstore_server::{Daemon, DaemonOptions, Mode, Readiness, Takeover};
use sealstore_tests::{
    Site,
    disk::{Image, SimulatedDisk},
    restored,
};

const ROOT: &str = "/simulated";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Request {
    Create,
    Replace,
    Read,
    List,
    Remove,
}

type Hook = Box<dyn Fn(Request, ObjectKind) + Send + Sync>;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Flaw {
    IgnoresConditions,
    /// Objects of this kind are created, but their creator is told that they were not.
    LosesReplies(ObjectKind),
}

/// One machine's way to the bucket. The hook runs before each request.
struct Line(Arc<LocalStorage>, Hook, Option<Flaw>);

impl Line {
    fn to(&self, request: Request, kind: ObjectKind) -> &LocalStorage {
        self.1(request, kind);
        &self.0
    }
}

impl Storage for Line {
    fn create(&self, name: ObjectName, pieces: &[&[u8]]) -> Result<(), Error> {
        if self.2 == Some(Flaw::IgnoresConditions) {
            return self.replace(name, pieces);
        }
        self.to(Request::Create, name.kind).create(name, pieces)?;
        if self.2 == Some(Flaw::LosesReplies(name.kind)) {
            return Err(io::Error::from(io::ErrorKind::TimedOut).into());
        }
        Ok(())
    }

    fn replace(&self, name: ObjectName, pieces: &[&[u8]]) -> Result<(), Error> {
        self.to(Request::Replace, name.kind).replace(name, pieces)
    }

    fn read(&self, name: ObjectName, offset: u64, length: usize) -> Result<Vec<u8>, Error> {
        self.to(Request::Read, name.kind).read(name, offset, length)
    }

    fn size(&self, name: ObjectName) -> Result<u64, Error> {
        self.to(Request::Read, name.kind).size(name)
    }

    fn list(
        &self,
        kind: ObjectKind,
        below: Option<ObjectId>,
        limit: usize,
    ) -> Result<Vec<ObjectId>, Error> {
        self.to(Request::List, kind).list(kind, below, limit)
    }

    fn remove(&self, name: ObjectName) -> Result<(), Error> {
        self.to(Request::Remove, name.kind).remove(name)
    }
}

/// A bucket, and machines that share a sealing key but no caches.
struct World<'a> {
    site: &'a Site,
    disk: SimulatedDisk,
    storage: Arc<LocalStorage>,
    caches: tempfile::TempDir,
}

struct Machine {
    daemon: Daemon,
    owner: Owner,
    client: Client,
}

impl<'a> World<'a> {
    fn new(site: &'a Site, image: Image) -> Self {
        let disk = SimulatedDisk::new(Path::new(ROOT), image);
        let storage = Arc::new(LocalStorage::new(Path::new(ROOT)).on(Arc::new(disk.clone())));
        Self { site, disk, storage, caches: tempfile::tempdir_in(site.path("")).unwrap() }
    }

    fn options_on(&self, machine: &str, storage: Arc<dyn Storage>) -> DaemonOptions {
        let Ok(Location::Bucket(bucket)) = "s3://simulated".parse() else { unreachable!() };
        let mut settings = self.site.settings.clone();
        // So that no renewal comes between the steps of a test.
        (settings.lease, settings.threads) = (Duration::from_secs(3600), 2);
        DaemonOptions::new(Location::Bucket(bucket.on(storage)), self.site.path("home"))
            .settings(settings)
            .cache_in(self.caches.path().join(machine))
            .takeover(Takeover::Now)
            .create(self.site.key.public_key())
    }

    fn options(
        &self,
        machine: &str,
        hook: impl Fn(Request, ObjectKind) + Send + Sync + 'static,
    ) -> DaemonOptions {
        self.options_on(machine, Arc::new(Line(self.storage.clone(), Box::new(hook), None)))
    }

    fn flawed_options(&self, machine: &str, flaw: Flaw) -> DaemonOptions {
        let line = Line(self.storage.clone(), Box::new(|_, _| {}), Some(flaw));
        self.options_on(machine, Arc::new(line))
    }

    async fn start(&self, options: DaemonOptions) -> Machine {
        let (daemon, key) = (Daemon::open(options).unwrap(), self.site.key.clone());
        let owner =
            Owner::in_process(daemon.clone(), key, ConnectOptions::default()).await.unwrap();
        if daemon.readiness() == Readiness::Blank {
            owner.init(StoreSetup::default()).await.unwrap();
        }
        Machine { client: owner.client().await.unwrap(), daemon, owner }
    }

    async fn writer(&self, machine: &str) -> Machine {
        self.start(self.options(machine, |_, _| {})).await
    }

    async fn reader(&self, machine: &str) -> Machine {
        let only_reads = |request, _| assert!(matches!(request, Request::Read | Request::List));
        self.start(self.options(machine, only_reads).mode(Mode::ReadOnly)).await
    }

    fn count(&self, kind: ObjectKind) -> usize {
        self.storage.list(kind, None, usize::MAX).unwrap().len()
    }
}

impl Machine {
    /// Also shortens the log, if a snapshot was forgotten.
    async fn collect(&self) {
        self.client.gc().now(true).max_waste_percent(0).await.unwrap();
    }

    async fn assert_restores(&self, name: &str, data: &[u8]) {
        assert!(restored(&self.client, name).await.unwrap() == data, "{name}");
    }

    async fn close(self) {
        self.daemon.close().await.unwrap();
    }
}
