//! Stripes: parity across containers, which makes up for whole files that are lost.
//!
//! The host keeps them by itself, as objects of the kind `Stripe`. They are never needed to open a
//! store or to acknowledge a backup.
//!
//! New containers wait in a [`Backlog`] until a [`Renewal`] puts them in stripes. A **scan** is a
//! renewal that also compares every stripe with the containers. It finds what a crash, a removal
//! or a new setting has left out. A folder is scanned seldom, unless it is tiny, and otherwise finds
//! the stripes that a removal touches through its [`Members`].

mod backlog;
mod files;
mod format;
mod members;
mod rebuild;
mod renew;
mod setting;
mod sum;
mod tombstones;

use std::{
    sync::Arc,
    time::{Duration, Instant, SystemTime},
};

use parking_lot::Mutex;

use self::{
    backlog::Backlog,
    files::StripeFiles,
    format::STRIPES,
    members::Members,
    rebuild::Rebuilder,
    renew::{CheckRoom, Renewal, Scope},
    setting::Setting,
    tombstones::Tombstones,
};
use super::{estimate::estimate, files::ObjectFiles, mender::Mender};
use crate::{
    Error, ObjectId, ObjectKind, ObjectName, Striping, envelope::Restored, environment::Environment,
};

/// After a scan in the background, the next waits this many times as long as that one took.
const SCAN_PAUSE_FACTOR: u32 = 50;

pub(crate) struct Stripes {
    environment: Arc<dyn Environment>,
    objects: Arc<ObjectFiles>,
    mender: Arc<Mender>,
    files: Arc<StripeFiles>,
    backlog: Arc<Backlog>,
    setting: Arc<Setting>,
    tombstones: Arc<Tombstones>,
    rebuilder: Rebuilder,
    members: Arc<Members>,
    /// The earliest time for the next scan. It stays locked throughout each renewal, so that only
    /// one runs at a time.
    next_scan: Mutex<Option<Instant>>,
}

impl Stripes {
    pub(super) fn new(
        environment: Arc<dyn Environment>,
        objects: Arc<ObjectFiles>,
        mender: Arc<Mender>,
    ) -> Self {
        let backlog = Arc::new(Backlog::default());
        let files =
            Arc::new(StripeFiles::new(environment.clone(), objects.clone(), mender.clone()));
        let setting = Arc::new(Setting::new(objects.clone(), files.clone(), backlog.clone()));
        let tombstones = Arc::new(Tombstones::new(objects.clone(), files.clone()));
        let members = Arc::new(Members::default());
        let rebuilder = Rebuilder::new(
            objects.clone(),
            files.clone(),
            setting.clone(),
            tombstones.clone(),
            members.clone(),
        );
        let next_scan = Mutex::default();
        Self {
            environment,
            objects,
            mender,
            files,
            backlog,
            setting,
            tombstones,
            rebuilder,
            members,
            next_scan,
        }
    }

    pub(crate) fn backlog(&self) -> &Backlog {
        &self.backlog
    }

    pub(crate) fn members(&self) -> &Members {
        &self.members
    }

    pub(super) fn striping(&self) -> Result<Striping, Error> {
        self.setting.get()
    }

    pub(super) fn rebuild(&self, container: ObjectId) -> Result<Option<Restored>, Error> {
        self.rebuilder.rebuild(container)
    }

    /// Removes objects. With stripes, a container only gets a tombstone, and a scan deletes it.
    pub(super) fn remove_all(&self, names: &[ObjectName]) -> Result<(), Error> {
        let has_container = names.iter().any(|name| name.kind == ObjectKind::Container);
        if !has_container || self.striping()? == Striping::Off {
            return self.objects.remove_all(names);
        }
        self.tombstones.remove_all(names, &self.backlog)
    }

    /// Deletes the files of all removed containers now, even though that weakens their stripes.
    pub(crate) fn force_removals(&self) -> Result<(), Error> {
        self.tombstones.delete_containers(&self.tombstones.load()?, |_| true)
    }

    /// Changes the setting for good. The stripes follow at the next scan.
    pub(crate) fn set_striping(&self, striping: Striping) -> Result<(), Error> {
        if Striping::decode(&striping.encode()) != Some(striping) {
            return Err(Error::BadRequest("a stripe cannot have that shape"));
        }
        let before = self.striping()?;
        if before == Striping::Off && striping != before {
            // Removals got no tombstones while striping was off, so old stripes would take the
            // removed containers for lost ones.
            self.discard_all()?;
        }
        // Even a setting that changes nothing is stored, since it keeps the default from applying.
        self.setting.store(striping)?;
        if self.setting.is_default() || striping != before {
            self.setting.choose(striping);
            self.backlog.request_scan();
        }
        Ok(())
    }

    /// Turns the default on, if there is no setting and the containers come to more than `bytes`.
    pub(crate) fn stripe_by_default_above(&self, bytes: u64) -> Result<(), Error> {
        if self.striping()? != Striping::Off || self.setting.stored()?.is_some() {
            return Ok(());
        }
        if estimate(&self.objects, usize::MAX)?.bytes > bytes {
            self.discard_all()?;
            self.setting.use_default();
        }
        Ok(())
    }

    /// Looks at every stripe and container, and brings the stripes up to date.
    pub(crate) fn scan(&self, check_room: CheckRoom) -> Result<(), Error> {
        let _renewing = self.next_scan.lock();
        self.renew(Scope::Scan, check_room)
    }

    /// Brings the stripes up to date, with a scan only if it is not known what has changed.
    pub(crate) fn catch_up(&self, check_room: CheckRoom) -> Result<(), Error> {
        let _renewing = self.next_scan.lock();
        self.renew(self.scope_to_catch_up(), check_room)
    }

    /// Does what is due: full stripes while the store is busy, and the rest once it is quiet.
    pub(crate) fn update(&self, check_room: CheckRoom) -> Result<(), Error> {
        let mut next_scan = self.next_scan.lock();
        let start = self.environment.now();
        if self.backlog.is_hurried() {
            Ok(())
        } else if self.backlog.take_busy() {
            self.renew(Scope::FullStripes, check_room)
        } else if self.backlog.is_caught_up() || next_scan.is_some_and(|at| at > start) {
            self.renew(Scope::Queue, check_room)
        } else {
            let renewed = self.renew(self.scope_to_catch_up(), check_room);
            *next_scan =
                Some(self.environment.now() + self.environment.since(start) * SCAN_PAUSE_FACTOR);
            renewed
        }
    }

    /// Covers what was written since the store was opened. Says whether the store has stripes and
    /// they lack nothing.
    pub(crate) fn finish(&self, check_room: CheckRoom) -> Result<bool, Error> {
        let _renewing = self.next_scan.lock();
        if self.backlog.was_changed() {
            let catches_up = !self.backlog.is_caught_up() && !self.backlog.is_hurried();
            self.renew(
                if catches_up { self.scope_to_catch_up() } else { Scope::Queue },
                check_room,
            )?;
        }
        self.backlog.hurry();
        Ok(self.backlog.is_caught_up() && self.striping()? != Striping::Off)
    }

    fn scope_to_catch_up(&self) -> Scope {
        let is_known = self.backlog.is_scanned() && self.members.is_complete(self.now());
        if is_known && self.has_all_parity().unwrap_or(false) {
            Scope::Changes
        } else {
            Scope::Scan
        }
    }

    /// Whether a listing shows the stripes that are known. A large store is taken to have them.
    fn has_all_parity(&self) -> Result<bool, Error> {
        let Some(known) = self.members.few_stripes()? else { return Ok(true) };
        let parity = self.striping()?.parity() as u128;
        let expected = known.iter().flat_map(|&id| id..id + parity).rev();
        Ok(self.files.ids_in(STRIPES).collect::<Result<Vec<_>, _>>()?.into_iter().eq(expected))
    }

    fn now(&self) -> Duration {
        self.environment.wall_clock().duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default()
    }

    fn renew(&self, scope: Scope, check_room: CheckRoom) -> Result<(), Error> {
        if scope.catches_up() {
            self.backlog.begin_catching_up();
        }
        self.try_renew(scope, check_room).inspect_err(|_| self.backlog.set_scanned(false))
    }

    fn try_renew(&self, scope: Scope, check_room: CheckRoom) -> Result<(), Error> {
        let striping = self.striping()?;
        let Striping::On { containers, .. } = striping else {
            self.backlog.clear();
            return if scope.catches_up() { self.discard_all() } else { Ok(()) };
        };
        if scope == Scope::Scan {
            self.members.reset(true);
        }
        // Stripes that nobody asked for are made only after upkeep. Containers are then grouped by
        // size, which keeps the parity small, and no backup is slowed down.
        if self.setting.is_default() && scope != Scope::Changes {
            let queued = self.backlog.take(1);
            if scope == Scope::Scan {
                // The scan's listing would miss a file that is still being written.
                queued.iter().for_each(|&id| self.objects.wait_for(ObjectName::container(id)));
            } else {
                self.members.set_waiting(&queued, true);
            }
        }
        let queued =
            self.backlog.take(if scope == Scope::FullStripes { containers.into() } else { 1 });
        if queued.is_empty() && !scope.catches_up() {
            return Ok(());
        }
        let renewal = Renewal {
            objects: &self.objects,
            mender: &self.mender,
            files: &self.files,
            backlog: &self.backlog,
            tombstones: &self.tombstones,
            rebuilder: &self.rebuilder,
            known_members: &self.members,
            check_room,
            striping,
            scope,
            removed: self.tombstones.load_settled()?,
            members: Vec::new(),
            stale: Vec::new(),
            covered: 0,
        };
        renewal.run(&queued)?;
        if scope == Scope::Scan {
            self.members.end_scan(self.now());
        }
        if scope == Scope::Scan && !self.setting.is_default() {
            // This writes the setting again if its object was lost.
            self.setting.store(striping)?;
        }
        Ok(())
    }

    fn discard_all(&self) -> Result<(), Error> {
        self.members.reset(false);
        self.files.stripes_in(STRIPES).try_for_each(|stripe| self.files.discard(stripe?))?;
        let removed = self.tombstones.load_settled()?;
        self.tombstones.delete_containers(&removed, |_| true)?;
        self.tombstones.discard(&removed)
    }
}
