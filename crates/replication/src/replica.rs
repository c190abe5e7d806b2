//! A copy of a store, and all that can be done to it.

use std::{
    fmt,
    num::NonZeroUsize,
    sync::Arc,
    time::{Duration, SystemTime},
};

use sealstore_containers::{
    Location, LockedStorage, ObjectKind, ObjectName, OpenError, Storage,
    commit_marker::RestorePoint,
    copies::{CopyNotes, ObjectLock},
    environment::{Environment, RealEnvironment},
};

use crate::{
    copied::Copied,
    error::{ReplicaError, Result},
    history::History,
    lock::{KnownEnd, Locker},
    progress::Progress,
    prune::Pruner,
    share::Share,
    side::Side,
    transfer::{Counts, Transfer},
    update::Update,
    verify::Verifier,
};

/// A copy of a store.
///
/// Any call may be cut short at any moment, and leaves a copy that opens and restores.
pub struct Replica {
    target: Side,
    jobs: NonZeroUsize,
    /// The Object Lock of a bucket, whether or not the copy is under it.
    object_lock: Option<Arc<dyn ObjectLock>>,
    lock_span: Option<Duration>,
    known_end: KnownEnd,
    verify_period: Option<Duration>,
    _writer: Option<LockedStorage>,
}

impl Replica {
    /// How many objects are in flight by default.
    pub const DEFAULT_JOBS: NonZeroUsize = NonZeroUsize::new(8).unwrap();
    /// The longest span of a lock, which is ten years.
    pub const LONGEST_LOCK: Duration = Duration::from_secs(10 * 366 * 24 * 3600);

    /// Opens the copy at `location`, which may be missing or empty, and keeps other writers out.
    /// It never displaces one that is running, but waits for the lease of one that was killed.
    pub fn open(location: &Location) -> Result<Self, OpenError> {
        Self::open_in(location, Arc::new(RealEnvironment))
    }

    /// Like [`open`](Self::open), with the time, the threads and the files of `environment`.
    pub fn open_in(
        location: &Location,
        environment: Arc<dyn Environment>,
    ) -> Result<Self, OpenError> {
        let (location, object_lock) = location.for_updates()?;
        let writer = LockedStorage::open(&location, &environment)?;
        // The writer that this one has waited for may have moved the copy on, or locked it.
        object_lock.iter().try_for_each(|lock| lock.refresh()).map_err(OpenError::Copy)?;
        let replica = Self::new(writer.storage().clone()).environment(environment);
        Ok(Self { object_lock, _writer: Some(writer), ..replica })
    }

    /// Opens a locked copy only to renew its lock. That harms no writer, so it takes no lease, and
    /// one that a thief has left cannot hold it up.
    pub fn open_to_renew(location: &Location) -> Result<Self, OpenError> {
        let (location, object_lock) = location.for_updates()?;
        Ok(Self { object_lock, ..Self::new(location.open_or_create_storage()?) })
    }

    /// Keeps the copy on `storage`, which is empty or holds an earlier state of the store.
    /// Unlike [`open`](Self::open), this keeps no other writer out.
    pub fn new(storage: Arc<dyn Storage>) -> Self {
        Self {
            target: Side::target(Arc::new(RealEnvironment), storage),
            jobs: Self::DEFAULT_JOBS,
            object_lock: None,
            lock_span: None,
            known_end: KnownEnd::default(),
            verify_period: None,
            _writer: None,
        }
    }

    /// Takes the time and the threads from `environment`. Only a simulator needs this.
    pub fn environment(self, environment: Arc<dyn Environment>) -> Self {
        Self { target: Side::target(environment, self.target.storage.clone()), ..self }
    }

    /// How many objects to have in flight. Each takes about three times its size in memory. Raise
    /// it when either side is across a network.
    pub fn jobs(self, jobs: NonZeroUsize) -> Self {
        Self { jobs, ..self }
    }

    /// Puts the copy under Object Lock in compliance mode. Each update leaves all that the copy
    /// shows locked for `span` at least, and for half as long again at most. Without this call, a
    /// copy that is locked keeps the span that it has.
    pub fn lock(self, span: Duration) -> Self {
        Self { lock_span: Some(span), ..self }
    }

    /// Gives the [`lock_end`](Self::lock_end) of the last run, which must have been kept outside
    /// the bucket. Then nothing in the bucket can put the next renewal off.
    pub fn last_lock_end(self, end: SystemTime) -> Self {
        self.known_end.set(end);
        self
    }

    /// Until when the copy is known to be locked. A call that then failed may have moved it on.
    pub fn lock_end(&self) -> Option<SystemTime> {
        self.active_lock().and(self.known_end.get())
    }

    /// Has each update also read a share of the copy back, and write again what is missing or
    /// damaged there. All is covered once in each `period`, if there is an update every week.
    pub fn verify_every(self, period: Duration) -> Self {
        Self { verify_period: Some(period), ..self }
    }

    /// Brings the copy up to the store on `source`, which may be in use and is only read. It
    /// deletes nothing that a restore point needs. `progress` gets the length of each file written.
    pub fn update(
        &self,
        source: Arc<dyn Storage>,
        progress: &(dyn Fn(u64) + Sync),
    ) -> Result<Copied> {
        self.run(source, false, progress)
    }

    /// Like [`update`](Self::update), but also reads all that the new point needs from the copy,
    /// and writes again what is missing or damaged there.
    pub fn verify_and_update(
        &self,
        source: Arc<dyn Storage>,
        progress: &(dyn Fn(u64) + Sync),
    ) -> Result<Copied> {
        self.run(source, true, progress)
    }

    /// Renews the lock with no source, unless [the last run's](Self::last_lock_end) is good for
    /// another span, and returns until when it lasts. The point that is shown may be forged, so
    /// this covers every object. There is no such time if the copy has no lock or no point.
    pub fn renew_lock(&self) -> Result<Option<SystemTime>> {
        let (Some(locker), Some(point)) = (self.locker()?, self.point()?) else { return Ok(None) };
        locker.keep_everything(&point).map(Some)
    }

    /// Renews the lock of a locked copy if that is due, and returns whether it has a point.
    fn keep_locked(&self, source: Option<&Side>) -> Result<bool> {
        let (Some(locker), Some(point)) = (self.locker()?, self.point()?) else { return Ok(false) };
        let vouches = |source: &Side| {
            source.state().ok().flatten().is_some_and(|now| {
                History { source, now: &now, jobs: self.jobs }.check_includes(&point).is_ok()
            })
        };
        match source.is_some_and(vouches) {
            true => locker.keep(&point).map(|_| true),
            false => locker.keep_everything(&point).map(|_| true),
        }
    }

    fn run(
        &self,
        source: Arc<dyn Storage>,
        verifies: bool,
        progress: &(dyn Fn(u64) + Sync),
    ) -> Result<Copied> {
        let (target, jobs, began) = (&self.target, self.jobs, self.target.environment.wall_clock());
        // The lock is renewed first, since it matters most when the source is lost.
        let locker = self.locker()?;
        let source = Side::source(target.environment.clone(), source);
        let is_locked = self.active_lock().is_some() && self.keep_locked(source.as_ref().ok())?;
        let source = source?;
        // Any other target is locked only once the update has shown it to be a copy of the source.
        if let Some(locker) = locker.as_ref().filter(|_| !is_locked) {
            match target.visible()? {
                None => {
                    _ = locker.begin(&source.state()?.ok_or(ReplicaError::EmptySource)?.store)?
                }
                Some(shown) if self.active_lock().is_some() => {
                    _ = locker.begin(&shown.point.store)?
                }
                Some(_) => {}
            }
        }
        // The share is chosen first, so that it has few containers that the log does not name yet.
        // A first copy has nothing to choose from by then.
        let period = self.verify_period.filter(|_| !verifies);
        let next_share =
            |source: &Side| period.map(|it| Share::next(source, target, it)).transpose();
        let is_first = period.is_some() && self.point()?.is_none();
        let share = if is_first { None } else { next_share(&source)? };
        let (lock, counts) = (self.active_lock(), Counts::default());
        let transfer = Transfer { source, target, lock, verifies, progress, counts };
        let (point, mut damaged_containers) = Update::new(&transfer, jobs).run()?;

        let mut locked_until = locker.as_ref().map(|locker| locker.keep(&point)).transpose()?;
        if let Some(share) = if is_first { next_share(&transfer.source)? } else { share } {
            let verifier = Verifier { transfer: &transfer, point: &point, jobs };
            damaged_containers.extend(verifier.verify(&share)?);
            damaged_containers.sort_unstable();
            damaged_containers.dedup();
            if let Some(locker) = &locker
                && verifier.finds_short_lock(&share, locker)?
            {
                locked_until = Some(locker.renew(&point)?);
            }
            share.finish(target)?;
        }
        let Counts { objects, bytes, mended, verified } = transfer.counts;
        Ok(Copied {
            point,
            began,
            locked_until,
            objects: objects.into_inner(),
            bytes: bytes.into_inner(),
            verified_objects: verified.into_inner(),
            mended_objects: mended.into_inner(),
            damaged_containers,
        })
    }

    /// The lock of a copy that is locked already.
    fn active_lock(&self) -> Option<&dyn ObjectLock> {
        self.object_lock.as_deref().filter(|lock| lock.spans().is_some())
    }

    /// What keeps the copy locked, if it is or is to be.
    fn locker(&self) -> Result<Option<Locker<'_>>> {
        let recorded = self.object_lock.as_ref().and_then(|lock| lock.spans());
        let span = match (self.lock_span, recorded.as_deref()) {
            (None, None) => return Ok(None),
            (Some(span), _) | (None, Some(&[span])) => span,
            (None, Some(spans)) => return Err(ReplicaError::UnknownLockSpan(spans.into())),
        };
        if !(Duration::from_secs(1)..=Self::LONGEST_LOCK).contains(&span) {
            return Err(ReplicaError::BadLockSpan);
        }
        let lock = self.object_lock.as_deref().ok_or(ReplicaError::CannotLock)?;
        if recorded.is_none() && !self.target.blame(lock.is_available())? {
            return Err(ReplicaError::CannotLock);
        }
        Ok(Some(Locker { known: &self.known_end, copy: &self.target, lock, span, jobs: self.jobs }))
    }

    /// Notes in the copy that an update was good, for the status of whoever opens it.
    pub fn note(&self, copied: &Copied) -> Result<()> {
        self.target.blame(CopyNotes(self.target.storage()).record(&copied.status("")))
    }

    /// Notes in the copy until when it is locked, after a renewal with no good update.
    pub fn note_lock(&self) -> Result<()> {
        let Some(end) = self.lock_end() else { return Ok(()) };
        self.target.blame(CopyNotes(self.target.storage()).record_lock("", end))
    }

    /// The point that the copy shows. It has none before its first update has ended, or once a
    /// daemon has written to it.
    pub fn point(&self) -> Result<Option<RestorePoint>> {
        Ok(self.target.visible()?.map(|shown| shown.point).filter(|point| point.number > 0))
    }

    /// The points that the copy can be made to show, oldest first.
    pub fn points(&self) -> Result<Vec<RestorePoint>> {
        let Some(shown) = self.point()? else { return Ok(Vec::new()) };
        let mut points = self.target.blame(self.target.points().all())?;
        if let Err(position) = points.binary_search_by_key(&shown.number, |point| point.number) {
            points.insert(position, shown);
        }
        Ok(points)
    }

    /// Makes the copy show the last point that was made before `time`. While it has later ones, it
    /// can be neither updated nor opened for writing. A locked copy refuses, since whoever has its
    /// credentials could do the same: read it at [`Location::at`] instead.
    pub fn rewind(&self, time: SystemTime) -> Result<RestorePoint> {
        if self.active_lock().is_some() {
            return Err(ReplicaError::Locked);
        }
        let mut points = self.points()?;
        points.truncate(points.iter().take_while(|point| point.time() < time).count());
        let point = points.pop().ok_or(ReplicaError::NoSuchPoint)?;
        // A daemon that had the copy open may have shortened its log, so this checks that the point
        // still has its entries and its key header.
        self.target.follow(point.entries(), self.jobs, |_| Ok(()))?;
        self.target.header(point.header)?;
        if let Some(shown) = self.point()? {
            self.target.blame(self.target.points().keep(&shown))?;
        }
        self.target.blame(self.target.points().set_marker(&point))?;
        Ok(point)
    }

    /// Deletes the points after the one that the copy shows, for good.
    pub fn discard_later(&self) -> Result<()> {
        let Some(point) = self.target.blame(self.target.points().marker())? else { return Ok(()) };
        // No log entry will retire the containers that only the later points have.
        Progress::change(&self.target, |progress| progress.pruned_base = None)?;
        self.target.blame(self.target.points().discard_beyond(&point))
    }

    /// Gives up the points that a later one had replaced by `time`, and deletes what no other
    /// needs. Returns how many objects that was. Only the copy's own log decides, and a point that
    /// is still locked stays.
    pub fn delete_replaced(&self, time: SystemTime) -> Result<u64> {
        let Some(shown) = self.point()? else { return Ok(0) };
        let (points, mut oldest) = (self.target.points(), None::<RestorePoint>);
        let numbers = self.target.blame(points.numbers())?.into_iter();
        let earlier = numbers.take_while(|&number| number < shown.number);
        let earlier = earlier.filter_map(|number| points.read(number).transpose());
        // The last of the old points was still shown at `time`, so it is kept.
        for point in earlier.chain([Ok(shown)]) {
            let point = self.target.blame(point)?;
            if point.time() > time || oldest.map_or(Ok(false), |it| self.is_still_locked(&it))? {
                break;
            }
            oldest = Some(point);
        }
        let Some(oldest) = oldest else { return Ok(0) };
        let kept = || {
            let later = self.points()?.into_iter().filter(|point| point.number > oldest.number);
            Ok([oldest].into_iter().chain(later).collect())
        };
        Pruner { copy: &self.target, jobs: self.jobs }.keep_from(&oldest, kept)
    }

    fn is_still_locked(&self, point: &RestorePoint) -> Result<bool> {
        let Some(lock) = self.active_lock() else { return Ok(false) };
        let name = ObjectName::numbered(ObjectKind::Replica, point.number);
        let end = self.target.blame(lock.end_of(name))?;
        Ok(end.is_some_and(|end| end >= self.target.environment.wall_clock()))
    }
}

impl fmt::Debug for Replica {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Replica").field("jobs", &self.jobs).finish_non_exhaustive()
    }
}
