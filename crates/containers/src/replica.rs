//! A second copy of a store, kept with no key. `docs/replication.md` argues why it is safe.
//!
//! A copy shows one **restore point** of its source: a key header, a log, and the containers that
//! this log names. The **ceiling** says which, and hides all that a run has written beyond it. So
//! one write takes the copy from one point to the next.

mod ceiling;
mod error;
mod open;
mod point;
mod prune;
mod run;
mod side;
mod succession;

use std::{fmt, num::NonZeroUsize, sync::Arc, time::SystemTime};

pub(crate) use self::{
    ceiling::{below_ceiling, has_ceiling, lift_ceiling},
    open::take_bucket,
};
pub use self::{error::ReplicaError, point::RestorePoint, run::Copied};
use self::{run::Run, side::Side};
use crate::{
    ObjectKind, Storage,
    environment::{Environment, RealEnvironment},
};

type Result<T, E = ReplicaError> = std::result::Result<T, E>;

/// A copy of a store.
///
/// Any call may be cut short at any moment, and leaves a copy that opens and restores.
pub struct Replica {
    target: Side,
    jobs: NonZeroUsize,
    _hold: Option<open::Hold>,
}

impl Replica {
    /// How many objects are in flight by default.
    pub const DEFAULT_JOBS: NonZeroUsize = NonZeroUsize::new(8).unwrap();

    /// Keeps the copy on `storage`, which is empty or holds an earlier state of the store.
    /// Unlike [`open`](Self::open), this keeps no other writer out.
    pub fn new(storage: Arc<dyn Storage>) -> Self {
        Self {
            target: Side::target(Arc::new(RealEnvironment), storage),
            jobs: Self::DEFAULT_JOBS,
            _hold: None,
        }
    }

    /// Takes the time and the threads from `environment`. Only a simulator needs this.
    pub fn environment(self, environment: Arc<dyn Environment>) -> Self {
        Self { target: Side::target(environment, self.target.storage.clone()), ..self }
    }

    /// How many objects to have in flight. Each takes about three times its size in memory. Raise
    /// it when either side is far away.
    pub fn jobs(self, jobs: NonZeroUsize) -> Self {
        Self { jobs, ..self }
    }

    /// Brings the copy up to the store on `source`, which may be in use and is only read. It
    /// deletes nothing that a restore point needs. `progress` gets the length of each file written.
    pub fn update(
        &self,
        source: Arc<dyn Storage>,
        progress: &(dyn Fn(u64) + Sync),
    ) -> Result<Copied> {
        Run::new(self, Side::source(self.target.environment.clone(), source)?, false, progress)
            .finish()
    }

    /// Like [`update`](Self::update), but also reads all that the new point needs from the copy,
    /// and writes again what is missing or damaged there.
    pub fn verify_and_update(
        &self,
        source: Arc<dyn Storage>,
        progress: &(dyn Fn(u64) + Sync),
    ) -> Result<Copied> {
        Run::new(self, Side::source(self.target.environment.clone(), source)?, true, progress)
            .finish()
    }

    /// The point that the copy shows. It has none before its first update has ended, or once a
    /// daemon has written to it.
    pub fn point(&self) -> Result<Option<RestorePoint>> {
        Ok(self.shown()?.map(|shown| shown.point).filter(|point| point.number > 0))
    }

    /// The points that the copy can be made to show, oldest first.
    pub fn points(&self) -> Result<Vec<RestorePoint>> {
        let Some(shown) = self.point()? else { return Ok(Vec::new()) };
        let mut points = self.target.points()?;
        if let Err(place) = points.binary_search_by_key(&shown.number, |point| point.number) {
            points.insert(place, shown);
        }
        Ok(points)
    }

    /// Makes the copy show the last point that was made before `time`. While it has later ones, it
    /// can be neither updated nor opened for writing.
    pub fn rewind(&self, time: SystemTime) -> Result<RestorePoint> {
        let mut points = self.points()?;
        points.truncate(points.iter().take_while(|point| point.time() < time).count());
        let point = points.pop().ok_or(ReplicaError::NoSuchPoint)?;
        // A daemon that had the copy open may have shortened its log.
        self.target.follow(point.entries(), self.jobs, |_| Ok(()))?;
        self.target.header(point.header)?;
        self.point()?.map(|shown| self.target.keep(&shown)).transpose()?;
        self.target.set_ceiling(&point)?;
        Ok(point)
    }

    /// Deletes the points after the one that the copy shows, for good.
    pub fn discard_later(&self) -> Result<()> {
        let Some(point) = self.target.ceiling()? else { return Ok(()) };
        self.target.own(point.clear_above(self.target.storage()))
    }

    /// What a reader of the copy sees, unless it is empty.
    fn shown(&self) -> Result<Option<Shown>> {
        if let Some(point) = self.target.ceiling()? {
            return Ok(Some(Shown { point, was_opened: false }));
        }
        let Some(found) = self.target.state()? else {
            let has = |kind| self.target.list(kind, None, 1).map(|ids| !ids.is_empty());
            let has_data = has(ObjectKind::LogEntry)? || has(ObjectKind::Container)?;
            return if has_data { Err(ReplicaError::NotACopy) } else { Ok(None) };
        };
        let last = self.target.last_point()?.filter(|last| last.has_state_of(&found));
        Ok(Some(Shown { point: last.unwrap_or(found), was_opened: true }))
    }
}

struct Shown {
    /// Its number is 0 unless a run has made it.
    point: RestorePoint,
    /// It has no ceiling, so a daemon may have written to it.
    was_opened: bool,
}

impl fmt::Debug for Replica {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Replica").field("jobs", &self.jobs).finish_non_exhaustive()
    }
}
