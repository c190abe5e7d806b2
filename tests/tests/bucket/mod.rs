//! Stores in a bucket, which is simulated unless a test starts a server.

mod caches;
mod clock;
mod followers;
mod leases;
mod log_end;
mod outages;
mod paused;
mod requests;
mod server;
mod succession;

use std::{
    io,
    path::Path,
    sync::{Arc, Mutex, RwLock},
    time::Duration,
};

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
    /// Each overwrite succeeds only at its second attempt.
    Retries,
    /// Listings leave out the lease records from this number on.
    OmitsRecords(u128),
    /// So do reads.
    HidesRecords(u128),
}

/// Says which requests fail before they reach the bucket, and how.
type Failures = RwLock<Box<dyn Fn(Request, ObjectKind) -> Option<io::ErrorKind> + Send + Sync>>;

/// The requests that a machine has made.
#[derive(Clone, Default)]
struct Requests(Arc<Mutex<Vec<(Request, ObjectKind)>>>);

impl Requests {
    fn hook(&self) -> impl Fn(Request, ObjectKind) + use<> {
        let made = self.0.clone();
        move |request, kind| made.lock().unwrap().push((request, kind))
    }

    /// Those since the last call.
    fn take(&self) -> Vec<(Request, ObjectKind)> {
        std::mem::take(&mut self.0.lock().unwrap())
    }
}

/// One machine's way to the bucket. The hook runs before each request.
struct Line(Arc<LocalStorage>, Hook, Option<Flaw>, Arc<Failures>);

impl Line {
    fn to(&self, request: Request, kind: ObjectKind) -> io::Result<&LocalStorage> {
        self.1(request, kind);
        self.3.read().unwrap()(request, kind).map_or(Ok(&self.0), |failure| Err(failure.into()))
    }
}

impl Storage for Line {
    fn create(&self, name: ObjectName, pieces: &[&[u8]]) -> Result<(), Error> {
        if self.2 == Some(Flaw::IgnoresConditions) {
            return self.replace(name, pieces);
        }
        self.to(Request::Create, name.kind)?.create(name, pieces)?;
        if self.2 == Some(Flaw::LosesReplies(name.kind)) {
            return Err(io::Error::from(io::ErrorKind::TimedOut).into());
        }
        Ok(())
    }

    fn replace(&self, name: ObjectName, pieces: &[&[u8]]) -> Result<(), Error> {
        self.to(Request::Replace, name.kind)?.replace(name, pieces)
    }

    fn replace_counting_attempts(&self, name: ObjectName, pieces: &[&[u8]]) -> Result<u32, Error> {
        self.replace(name, pieces).map(|()| if self.2 == Some(Flaw::Retries) { 2 } else { 1 })
    }

    fn read(&self, name: ObjectName, offset: u64, length: usize) -> Result<Vec<u8>, Error> {
        if let (Some(Flaw::HidesRecords(first)), ObjectKind::Lease) = (self.2, name.kind)
            && name.id.0 >= first
        {
            return Err(Error::NotFound);
        }
        self.to(Request::Read, name.kind)?.read(name, offset, length)
    }

    fn size(&self, name: ObjectName) -> Result<u64, Error> {
        self.to(Request::Read, name.kind)?.size(name)
    }

    fn list(
        &self,
        kind: ObjectKind,
        below: Option<ObjectId>,
        limit: usize,
    ) -> Result<Vec<ObjectId>, Error> {
        let below = match (self.2, kind) {
            (Some(Flaw::OmitsRecords(first) | Flaw::HidesRecords(first)), ObjectKind::Lease) => {
                Some(ObjectId(first))
            }
            _ => below,
        };
        self.to(Request::List, kind)?.list(kind, below, limit)
    }

    fn remove(&self, name: ObjectName) -> Result<(), Error> {
        self.to(Request::Remove, name.kind)?.remove(name)
    }
}

/// A bucket, and machines that share a sealing key but no caches.
struct World<'a> {
    site: &'a Site,
    disk: SimulatedDisk,
    storage: Arc<LocalStorage>,
    caches: tempfile::TempDir,
    failures: Arc<Failures>,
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
        let caches = tempfile::tempdir_in(site.path("")).unwrap();
        Self { site, disk, storage, caches, failures: Arc::new(RwLock::new(Box::new(|_, _| None))) }
    }

    fn line(
        &self,
        hook: impl Fn(Request, ObjectKind) + Send + Sync + 'static,
        flaw: Option<Flaw>,
    ) -> Arc<Line> {
        Arc::new(Line(self.storage.clone(), Box::new(hook), flaw, self.failures.clone()))
    }

    /// Sets which requests fail from now on, for all machines.
    fn fail(
        &self,
        failure: impl Fn(Request, ObjectKind) -> Option<io::ErrorKind> + Send + Sync + 'static,
    ) {
        *self.failures.write().unwrap() = Box::new(failure);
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
        self.options_on(machine, self.line(hook, None))
    }

    fn flawed_options(&self, machine: &str, flaw: Flaw) -> DaemonOptions {
        self.options_on(machine, self.line(|_, _| {}, Some(flaw)))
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
