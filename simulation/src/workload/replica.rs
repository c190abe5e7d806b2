//! Replicates the store beside its daemon, and holds the copy to what the store had promised.

use std::{
    cell::{Cell, RefCell},
    collections::BTreeMap,
    num::NonZeroUsize,
    path::Path,
    sync::Arc,
    time::{Duration, SystemTime},
};

use sealstore_containers::{Location, storage::LocalStorage};
use sealstore_proto::v1::{self, ErrorCode, upkeep::Task};
use sealstore_replication::{Replica, ReplicaError};

use super::{
    model::{Item, Kind},
    reading, upkeep,
    worker::Scene,
};
use crate::{
    client::{
        identity::{Identity, TENANTS},
        requests::Client,
    },
    disk::{Mount, Operation, SimulatedDisk, Verdict, media_error},
    site::{
        environment::SimulatedEnvironment,
        outcome::{self, Stop, require},
        process::Process,
        supervisor::STORE,
    },
    world::{
        clock, dice, faults,
        tally::{Fault, Work},
        tasks::{self, ensure, fail},
    },
};

/// What the store had promised of an item when a run began.
#[derive(Clone, Copy)]
struct Promise {
    removals: u32,
    version: usize,
}

/// Why a run has not brought the copy up to date.
#[derive(Debug, PartialEq)]
enum Refusal {
    Diverged,
    Failed(String),
}

/// A copy in a folder on another machine.
#[derive(Default)]
pub(crate) struct Offsite {
    disk: RefCell<SimulatedDisk>,
    /// What the copy must show, by place in the model.
    promises: RefCell<BTreeMap<usize, Promise>>,
    /// A run has ended, so the copy must open from now on.
    has_point: Cell<bool>,
    /// It may hold a log entry that the store has taken back, since its sync failed.
    may_be_ahead: Cell<bool>,
}

impl Offsite {
    /// Runs `replicate` once. If that fails the copy is opened at once, before a run can mend it.
    pub(crate) fn update(&self, scene: &Scene) {
        if !self.try_update(scene) {
            self.verify(scene);
        }
    }

    pub(crate) fn try_update(&self, scene: &Scene) -> bool {
        let promise =
            |item: &Item| Promise { removals: item.removals, version: item.history.len() - 1 };
        let places = scene.model.borrow().places(Item::is_promised).into_iter();
        let mut new: BTreeMap<_, _> =
            places.map(|at| (at, scene.item(at, |it| promise(it)))).collect();
        let process = Process::start(self.disk.borrow().clone(), true);
        let updated = self.replicate(scene, &process);
        process.end();
        if faults::has_struck(&[Fault::FolderSyncError]) {
            self.may_be_ahead.set(true);
        }
        if updated == Err(Refusal::Diverged) {
            // The refusal tells the operator to choose a new target.
            self.verify(scene);
            drop((
                self.disk.take(),
                self.promises.take(),
                self.has_point.take(),
                self.may_be_ahead.take(),
            ));
            return self.try_update(scene);
        }
        // The point is a state that the store was in at some time during the run.
        new.retain(|&at, promise| scene.item(at, |item| item.removals == promise.removals));
        match &updated {
            Ok(()) => {
                outcome::count_completed(Work::Replicate);
                self.promises.replace(new);
                self.has_point.set(true);
            }
            Err(error) => {
                outcome::count_failed(Work::Replicate, format_args!("{error:?}"));
                self.promises.borrow_mut().retain(|at, _| new.contains_key(at));
            }
        }
        updated.is_ok()
    }

    /// Opens what a power cut would leave of the copy, and reads all of it.
    pub(crate) fn verify(&self, scene: &Scene) {
        if !self.has_point.get() {
            return;
        }
        let disk = self.disk.borrow().duplicate();
        disk.cut_power();
        let opened = scene.site.open_copy(disk, dice::chance(0.5));
        let daemon = opened.unwrap_or_else(|error| fail!("the replica does not open: {error}"));
        let daemon = daemon.unwrap_or_else(|stop| fail!("the replica does not open: {stop:?}"));
        let mut missing = self.promises.borrow().clone();
        for tenant in 0..TENANTS {
            let client = Client { daemon: daemon.clone(), identity: &Identity::tenant(tenant) };
            let listings = [Kind::Snapshot, Kind::Volume]
                .map(|kind| require(Work::List, reading::fetch_listing(&client, kind)));
            for listed in listings.concat() {
                let (place, mut bytes) =
                    (scene.model.borrow().identify(tenant, &listed), Vec::new());
                let oldest = missing.remove(&place).map_or(0, |promise| promise.version);
                let read = client.download(&listed.id, &mut bytes).map(drop);
                let is_right = scene.item(place, |item| item.has_had(oldest, &bytes, read.is_ok()));
                ensure!(is_right, "item {place} has the wrong content in the replica");
                let is_lost =
                    read == Err(Stop::Refused(ErrorCode::Damaged)) && outcome::has_lost_data();
                ensure!(read.is_ok() || is_lost, "item {place} is lost in the replica: {read:?}");
            }
        }
        ensure!(missing.is_empty(), "the replica does not list the items {:?}", missing.keys());
        let owner = Client { daemon, identity: &Identity::owner() };
        let report = require(Work::OpenReplica, owner.upkeep(Task::Check(v1::Check::default())));
        let findings = report.findings.unwrap_or_default();
        let is_clean = upkeep::is_clean(&findings) || outcome::has_lost_data();
        ensure!(is_clean, "check finds a loss in the replica: {findings:?}");
        owner.daemon.process.end();
    }

    fn replicate(&self, scene: &Scene, process: &Arc<Process>) -> Result<(), Refusal> {
        let own = process.clone();
        let access =
            process.disk.access("replica", move |operation, path| judge(&own, operation, path));
        let files = Arc::new(Mount { access, reports_inodes: false });
        let environment = Arc::new(SimulatedEnvironment { process: process.clone(), files });
        let is_struck = || faults::has_struck(&[Fault::ReplicaPowerCut, Fault::ReplicaError]);
        let replica =
            Replica::open_in(&Location::Folder(STORE.into()), environment).map_err(|error| {
                ensure!(
                    is_struck(),
                    "the replica cannot be written, which no fault explains: {error}"
                );
                Refusal::Failed(error.to_string())
            })?;
        let replica = replica.jobs(NonZeroUsize::MIN.saturating_add(dice::one_of([0, 7])));
        // It runs on the store's machine, so a power cut there ends it.
        let access = scene.site.object_disk().access("source", |_, _| {
            tasks::pause();
            Verdict::Succeed
        });
        let source = Arc::new(Mount { access, reports_inodes: false });
        let source = Arc::new(LocalStorage::read_only(Path::new(STORE)).on(source));
        let updated = match dice::chance(0.2) {
            true => replica.verify_and_update(source, &|_| {}),
            false => replica.update(source, &|_| {}),
        };
        let pruned = updated.and_then(|_| match dice::chance(0.5) {
            true => {
                let age = Duration::from_secs(dice::one_of([0, 1, 3600]));
                let deleted = replica.delete_replaced(SystemTime::UNIX_EPOCH + clock::wall() - age);
                deleted.map(|_| outcome::count_completed(Work::PruneReplica))
            }
            false => Ok(()),
        });
        pruned.map_err(|error| {
            if matches!(error, ReplicaError::RolledBack | ReplicaError::Forked)
                && self.may_be_ahead.get()
            {
                return Refusal::Diverged;
            }
            let is_explained = is_struck()
                || match error {
                    ReplicaError::Busy => true,
                    ReplicaError::SourceDamaged(_) if outcome::has_lost_data() => true,
                    ReplicaError::Source(_) => {
                        faults::has_struck(&[Fault::PowerCut, Fault::FolderSyncError])
                    }
                    _ => false,
                };
            ensure!(is_explained, "replication failed, which no fault explains: {error}");
            Refusal::Failed(error.to_string())
        })
    }
}

/// Decides what becomes of an operation on the replica's disk. The daemon goes on meanwhile.
fn judge(process: &Process, operation: Operation, path: &Path) -> Verdict {
    if operation.changes_nothing() {
        return Verdict::Succeed;
    }
    tasks::pause();
    if process
        .suffers(Fault::ReplicaPowerCut, format_args!("before {operation:?} {}", path.display()))
    {
        process.cut_power();
    }
    match process.suffers(Fault::ReplicaError, format_args!("{operation:?} {}", path.display())) {
        true => dice::one_of([Verdict::Fail, Verdict::FailAfterEffect])(media_error()),
        false => Verdict::Succeed,
    }
}
