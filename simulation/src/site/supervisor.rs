//! The store's site: its machine or its bucket, and the service manager that keeps a daemon running.

use std::{
    cell::{Cell, RefCell},
    path::Path,
    rc::Rc,
    sync::Arc,
    time::Duration,
};

use sealstore_authority::PublicKey;
use sealstore_containers::{BucketAccess, Location, OpenError, Store, StoreOptions, Takeover};
use sealstore_proto::internal::{Open, OpenMode};

use super::{
    bucket::{Bucket, Connection},
    chores,
    daemon::Daemon,
    environment::SimulatedEnvironment,
    outcome::{self, Outcome, judge},
    process::Process,
};
use crate::{
    disk::{Mount, SimulatedDisk},
    plan::Plan,
    world::{
        dice, faults,
        tally::{Fault, Work},
        tasks::{self, ensure, fail},
    },
};

/// Where the objects are, on the daemon's disk, the bucket's or the replica's.
pub(crate) const STORE: &str = "/store";
/// Where a bucket's writer has its caches.
pub(crate) const CACHE: &str = "/cache";

pub(crate) struct Site {
    pub(crate) plan: Plan,
    pub(crate) bucket: Option<Arc<Bucket>>,
    owner: PublicKey,
    /// The disk of the machine that the daemon runs on.
    disk: RefCell<SimulatedDisk>,
    daemon: RefCell<Option<Rc<Daemon>>>,
    /// Writers that were taken over from, and may not know it yet.
    displaced: RefCell<Vec<Arc<Process>>>,
    is_new: Cell<bool>,
    is_closed: Cell<bool>,
}

impl Site {
    /// Starts a daemon on a blank store, and another whenever that one is gone.
    pub(crate) fn open(plan: Plan, owner: PublicKey) -> Rc<Self> {
        let bucket = plan.is_bucket.then(|| Bucket::new(Path::new(STORE))).transpose();
        let bucket = bucket.unwrap_or_else(|error| fail!("cannot make the bucket: {error}"));
        let (disk, daemon, displaced, is_closed) = Default::default();
        let is_new = Cell::new(true);
        let site =
            Rc::new(Self { plan, bucket, owner, disk, daemon, displaced, is_new, is_closed });
        let own = site.clone();
        tasks::spawn("supervisor", move || own.supervise());
        site
    }

    /// Waits until a daemon serves.
    pub(crate) fn daemon(self: &Rc<Self>) -> Rc<Daemon> {
        loop {
            if let Some(daemon) = self.serving() {
                return daemon;
            }
            let site = self.clone();
            tasks::wait_until(move || site.serving().is_some());
        }
    }

    pub(crate) fn serving(&self) -> Option<Rc<Daemon>> {
        self.daemon.borrow().clone().filter(|daemon| daemon.is_serving())
    }

    pub(crate) fn local_disk(&self) -> SimulatedDisk {
        self.disk.borrow().clone()
    }

    /// The disk that has the store's objects.
    pub(crate) fn object_disk(&self) -> SimulatedDisk {
        self.bucket.as_ref().map_or_else(|| self.local_disk(), |bucket| bucket.disk.clone())
    }

    /// Stops the daemon cleanly. The next one starts by itself.
    pub(crate) fn restart(self: &Rc<Self>) {
        judge(Work::Stop, self.daemon().stop());
    }

    /// Undoes the faults that last, and does what the documentation asks of an operator after them.
    pub(crate) fn recover(self: &Rc<Self>) {
        self.bucket.iter().for_each(Bucket::settle);
        self.local_disk().image().leave_free(u64::MAX, u64::MAX);
        loop {
            let daemon = self.daemon();
            self.displaced.take().iter().for_each(|process| process.end());
            if daemon.process.is_presumed_dead() {
                tasks::sleep(Duration::from_millis(100));
                continue;
            }
            // A writer whose successor died at once learns of it only at its next renewal.
            if self.bucket.is_some() && faults::has_struck(&[Fault::Takeover]) {
                tasks::sleep(self.plan.options.bucket.lease / 2);
            }
            match daemon.on_store(Store::is_fenced) {
                Ok(false) if !daemon.process.needs_restart() => return,
                Ok(_) => self.restart(),
                Err(_) => {}
            }
        }
    }

    pub(crate) fn close(self: &Rc<Self>) {
        let daemon = self.daemon();
        self.is_closed.set(true);
        daemon.process.end();
    }

    /// Serves a copy of the store, out of the reach of faults.
    pub(crate) fn open_copy(
        &self,
        disk: SimulatedDisk,
        is_read_only: bool,
    ) -> Result<Outcome<Rc<Daemon>>, OpenError> {
        let process = Process::start(disk, false);
        let options = self.options(&process, "copy");
        let (store, mode) = match is_read_only {
            true => (Store::open_read_only(Path::new(STORE), &options)?, OpenMode::ReadOnly),
            false => (Store::open(Path::new(STORE), &options)?, OpenMode::Normal),
        };
        let settings = Some(self.plan.settings);
        let open = Open { settings, mode: mode.into(), ..Default::default() };
        Ok(Daemon::start(process, store, open, self.plan.threads))
    }

    fn supervise(self: Rc<Self>) {
        let mut rest = Duration::ZERO;
        loop {
            let site = self.clone();
            tasks::wait_until(move || {
                let daemon = site.daemon.borrow();
                daemon
                    .as_ref()
                    .is_none_or(|it| !it.process.is_alive() || it.process.is_presumed_dead())
            });
            tasks::sleep(rest + Duration::from_millis(dice::range(0..50)));
            if self.is_closed.get() {
                return drop(self.daemon.take());
            }
            let last = self.daemon.borrow().as_ref().map(|daemon| daemon.process.clone());
            let stalled = last.filter(|process| process.is_alive());
            let started = match stalled {
                Some(_) => self.start(SimulatedDisk::default(), dice::one_of(TAKEOVERS)),
                None => self.start(self.local_disk(), Takeover::IfAbandoned),
            };
            stalled.iter().for_each(|process| process.set_presumed_dead(started.is_some()));
            let Some(daemon) = started else {
                rest = (2 * rest + Duration::from_millis(10)).min(Duration::from_secs(5));
                continue;
            };
            chores::start(&daemon, self.plan.is_bucket);
            self.displaced.borrow_mut().extend(stalled);
            self.disk.replace(daemon.process.disk.clone());
            self.daemon.replace(Some(daemon));
            rest = Duration::ZERO;
        }
    }

    fn start(&self, disk: SimulatedDisk, takeover: Takeover) -> Option<Rc<Daemon>> {
        let process = Process::start(disk, true);
        let mut options = self.options(&process, "disk");
        options.bucket.takeover = takeover;
        let started = match self.open_store(&process, &options) {
            Ok(store) => {
                process.note_opened();
                let open = Open {
                    settings: Some(self.plan.settings),
                    expected_owner: self.owner.as_bytes().to_vec().into(),
                    indexes_later: self.plan.is_bucket,
                    is_remote: self.plan.is_bucket,
                    ..Default::default()
                };
                judge(Work::Start, Daemon::start(process.clone(), store, open, self.plan.threads))
            }
            Err(error) => {
                // A folder must open on a full disk. A bucket's writer needs room for its cache folders,
                // which the operator then makes.
                let lacks_room = self.plan.is_bucket && faults::has_struck(&[Fault::FullDisk]);
                let is_explained =
                    !process.is_alive() || outcome::has_storage_failed() || lacks_room;
                ensure!(is_explained, "the store does not open, which no fault explains: {error}");
                if lacks_room {
                    process.disk.image().leave_free(u64::MAX, u64::MAX);
                }
                outcome::count_failed(Work::Start, format_args!("{error}"));
                None
            }
        };
        // A daemon that could not sync what it found may show an entry that a power cut then takes
        // back. Its clients would report a rollback, so the operator lets none near it.
        let started = started.filter(|_| self.plan.is_bucket || !process.needs_restart());
        if started.is_none() {
            process.end();
        }
        // A stall while it was starting is over, and nobody was watching for it yet.
        process.set_presumed_dead(false);
        started
    }

    fn open_store(
        &self,
        process: &Arc<Process>,
        options: &StoreOptions,
    ) -> Result<Store, OpenError> {
        let is_new = self.is_new.replace(false);
        let Some(bucket) = self.bucket.clone() else {
            return if is_new { Store::create } else { Store::open }(Path::new(STORE), options);
        };
        let (width, lease) = (self.plan.bucket_width, options.bucket.lease);
        let connection = Arc::new(Connection { bucket, process: process.clone(), width, lease });
        let Ok(Location::Bucket(address)) = "s3://bucket/store".parse() else {
            fail!("the bucket's address does not parse")
        };
        let access = if is_new { BucketAccess::WriteOrCreate } else { BucketAccess::Write };
        let address = address.with_variables([]).on(connection);
        Store::open_bucket(&address, access, Path::new(CACHE), options)
    }

    fn options(&self, process: &Arc<Process>, name: &'static str) -> StoreOptions {
        let own = process.clone();
        let access = process.disk.access(name, move |operation, path| own.judge(operation, path));
        let files = Arc::new(Mount { access, reports_inodes: self.plan.reports_inodes });
        let mut options = self.plan.options.clone();
        options.environment = Arc::new(SimulatedEnvironment { process: process.clone(), files });
        options
    }
}

/// A successor waits out the lease, or is told not to.
const TAKEOVERS: [Takeover; 2] = [Takeover::IfAbandoned, Takeover::Now];
