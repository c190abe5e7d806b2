//! A copy under Object Lock, read so that nothing which its credentials can do hides any of it.
//!
//! Such credentials can add versions and delete markers, but cannot change the versions
//! that are there. So delete markers count for nothing, the oldest whole version of a name is the
//! object, and the commit marker gives way to the latest state that a restore point proves.
//! `docs/internals/replication.md` says what is left for a thief.

mod history;
mod lock;
mod shown;

use std::{
    io,
    ops::ControlFlow,
    sync::Arc,
    time::{Duration, Instant},
};

use bytes::Bytes;
use jiff::Timestamp;
use parking_lot::{Mutex, RwLock};

use self::{
    history::{Histories, History},
    lock::Records,
    shown::Shown,
};
use super::LOCKED_ADVICE;
use crate::{
    Error, ObjectId, ObjectKind, ObjectName, Storage,
    commit_marker::{self, RestorePoint},
    storage::S3Storage,
};

/// A reader that runs for long looks for a later restore point this often.
const READER_PAUSE: Duration = Duration::from_secs(30);
/// Of the sealed keys from before the restore point and from after it, so many each are listed.
/// The trusted core tries only 256, so more could crowd out those that work.
const SEALED_KEYS: usize = 64;

/// A bucket that is or may become a locked copy. Until it is one, it is passed through as it is.
pub(crate) struct LockedCopy {
    bucket: Arc<S3Storage>,
    histories: Histories,
    /// Whether this process is replication, which alone may change a locked copy.
    is_updating: bool,
    records: RwLock<Option<Records>>,
    /// Until when what is written is locked.
    until: Mutex<Option<Timestamp>>,
    shown: Mutex<Option<(Instant, Shown)>>,
}

impl LockedCopy {
    /// Opens a bucket for replication to write to.
    pub(crate) fn for_updates(bucket: S3Storage) -> Result<Self, Error> {
        Self::open(bucket, true, None)
    }

    /// Opens a bucket for anything else. With `at`, it is read as it was at that time.
    pub(crate) fn open(
        bucket: S3Storage,
        is_updating: bool,
        at: Option<Timestamp>,
    ) -> Result<Self, Error> {
        let bucket = Arc::new(bucket);
        let histories = Histories::new(bucket.clone(), at);
        let (records, until, shown) = Default::default();
        let copy = Self { bucket, histories, is_updating, records, until, shown };
        copy.read_records()?;
        Ok(copy)
    }

    pub(crate) fn is_locked(&self) -> bool {
        self.records.read().is_some()
    }

    /// Whether it is anything else than the bucket as it is now.
    pub(crate) fn reads_versions(&self) -> bool {
        self.is_locked() || self.histories.at().is_some()
    }

    /// The bucket as it is now.
    pub(crate) fn bucket(&self) -> &Arc<S3Storage> {
        &self.bucket
    }

    /// Leases and notes are meant to change, and no restore needs them.
    fn passes(&self, kind: ObjectKind) -> bool {
        !self.reads_versions() || matches!(kind, ObjectKind::Lease | ObjectKind::CopyNote)
    }

    /// What a locked copy shows. Any other bucket has a commit marker that can be believed.
    fn shown(&self) -> Result<Option<Shown>, Error> {
        let Some(store) = self.records.read().as_ref().map(|it| it.store) else { return Ok(None) };
        let mut shown = self.shown.lock();
        match *shown {
            Some((at, shown)) if self.is_updating || at.elapsed() < READER_PAUSE => Ok(Some(shown)),
            _ => Ok(Some(shown.insert((Instant::now(), Shown::find(&self.histories, store)?)).1)),
        }
    }

    /// Whether a name is beyond the point that is shown, or of a kind that no copy has.
    fn hides(&self, name: ObjectName) -> Result<bool, Error> {
        let Some(Shown { point, .. }) = self.shown()? else { return Ok(false) };
        let is_copied = ObjectKind::ALL.contains(&name.kind) && name.kind != ObjectKind::Stripe;
        Ok(!is_copied || point.limit(name.kind).is_some_and(|limit| name.id.0 > limit))
    }

    /// The file of the commit marker or of a restore point, which is made up from what is proved.
    fn point_file(&self, name: ObjectName, shown: &Shown) -> Result<Vec<u8>, Error> {
        let point = match name.id.0 {
            0 => shown.point,
            id if id == shown.point.number.into() => shown.point,
            id if id > shown.point.number.into() => return Err(Error::NotFound),
            _ => shown.earlier(&self.histories, name)?.ok_or(Error::NotFound)?,
        };
        commit_marker::file_of(name, &point)
    }

    fn list_sealed(&self, kind: ObjectKind, shown: &Shown) -> Result<Vec<ObjectId>, Error> {
        let (mut early, mut late) = (Vec::new(), Vec::new());
        self.histories.scan(kind, None, usize::MAX, |id, history| {
            let list = if shown.includes(&history) { &mut early } else { &mut late };
            list.push((history.first_time(), id));
            Ok(ControlFlow::Continue(()))
        })?;
        early.sort_unstable_by_key(|&(time, id)| (id.0 >> 64 != shown.point.header.into(), time));
        late.sort_unstable_by(|one, other| other.cmp(one));
        let mut ids = Vec::from_iter(early.iter().take(SEALED_KEYS).map(|&(_, id)| id));
        for &(_, id) in late.iter().take(SEALED_KEYS) {
            // Recovery adds sealed keys after the restore point, but so may anybody else.
            if id.0 >> 64 == shown.point.header.into()
                && self.histories.load(ObjectName { kind, id })?.is_some()
            {
                ids.push(id);
            }
        }
        ids.sort_unstable_by(|one, other| other.cmp(one));
        Ok(ids)
    }

    /// Until when a write is locked, if this process may write.
    fn until(&self) -> Result<Timestamp, Error> {
        self.until.lock().ok_or_else(|| io::Error::other(LOCKED_ADVICE).into())
    }

    fn put(&self, name: ObjectName, bytes: Bytes) -> Result<(), Error> {
        let put = self.bucket.put_locked(&history::key(name), bytes, self.until()?);
        self.histories.forget(name);
        put
    }

    /// Puts an object, and fails unless that is what will be read under its name.
    fn put_object(&self, name: ObjectName, bytes: Bytes) -> Result<(), Error> {
        self.put(name, bytes.clone())?;
        let is_alone = self.histories.of(name)?.is_some_and(|it| it.is_undisputed());
        if is_alone || self.created_with(name)?.is_some_and(|found| found == bytes) {
            Ok(())
        } else {
            Err(taken(name))
        }
    }

    /// The bytes that the object under a name was created with, if it is whole or can be healed.
    fn created_with(&self, name: ObjectName) -> Result<Option<Vec<u8>>, Error> {
        self.histories.load(name)?.map(|object| object.encode()).transpose()
    }

    /// Every restore point that the copy proves, oldest first, whatever the shown one hides.
    pub(crate) fn proved_points(&self) -> Result<Option<Vec<RestorePoint>>, Error> {
        let store = self.records.read().as_ref().map(|it| it.store);
        store.map(|store| shown::all_proved(&self.histories, store)).transpose()
    }

    /// Writes the commit marker or a restore point. Each version of a point counts, so one that
    /// somebody else has put under the same number does no harm.
    fn put_point(&self, name: ObjectName, bytes: Bytes) -> Result<(), Error> {
        let point = commit_marker::point_in(name, &bytes).filter(|_| name.id.0 > 0);
        self.put(name, bytes)?;
        let Some(point) = point else { return Ok(()) };
        *self.shown.lock() = None;
        let is_shown = |shown: &RestorePoint| shown.has_state_of(&point);
        if self.shown()?.is_some_and(|shown| is_shown(&shown.point)) {
            Ok(())
        } else {
            Err(taken(name))
        }
    }

    /// Deletes the versions of a name, and returns false if a lock keeps any.
    fn delete(&self, name: ObjectName) -> Result<bool, Error> {
        self.histories.forget(name);
        let mut last = None;
        // A history holds only the oldest versions, so there may be more afterwards.
        while let Some(History { versions, .. }) = self.histories.of(name)?
            && last.replace(versions[0].id.clone()).is_none_or(|last| last != versions[0].id)
        {
            for version in versions.iter().rev() {
                if !self.bucket.delete_version(version)? {
                    return Ok(false);
                }
            }
        }
        Ok(true)
    }
}

fn taken(name: ObjectName) -> Error {
    let problem = "is taken by a locked object that is not the source's, so the copy stays at its \
        last restore point: if the source was not rolled back, someone else has the credentials; \
        either way, choose a new target";
    io::Error::other(format!("the name of {name} {problem}")).into()
}

impl Storage for LockedCopy {
    fn create(&self, name: ObjectName, pieces: &[&[u8]]) -> Result<(), Error> {
        let is_sealing = !self.is_updating && name.kind.original() == ObjectKind::SealedKeys;
        if is_sealing || !self.reads_versions() || (self.is_updating && self.passes(name.kind)) {
            return self.bucket.create(name, pieces);
        }
        // Taking the lease stores the key header that the last lease record carries. That must
        // neither stop a run nor plant a header, and the run copies the source's own anyway.
        if self.is_updating && name.kind == ObjectKind::KeyHeader && self.until.lock().is_none() {
            return Err(Error::AlreadyExists);
        }
        self.until()?;
        match self.histories.of(name)? {
            Some(_) => Err(Error::AlreadyExists),
            None => self.put_object(name, pieces.concat().into()),
        }
    }

    fn replace(&self, name: ObjectName, pieces: &[&[u8]]) -> Result<(), Error> {
        if !self.reads_versions() || (self.is_updating && self.passes(name.kind)) {
            return self.bucket.replace(name, pieces);
        }
        let (until, bytes) = (self.until()?, Bytes::from(pieces.concat()));
        if name.kind == ObjectKind::Replica {
            return self.put_point(name, bytes);
        }
        if let Some(history) = self.histories.of(name)? {
            let version = self.histories.choose(name, &history)?;
            if self.histories.read(&version)? == bytes {
                return self.bucket.retain(&version, until);
            }
            // An older whole version with other content would be read instead of the new one,
            // and a version beyond a full history would never be looked at.
            let is_in_the_way =
                self.created_with(name)?.map_or(history.is_full(), |it| it != bytes);
            if is_in_the_way && !self.delete(name)? {
                return Err(taken(name));
            }
        }
        self.put_object(name, bytes)
    }

    fn read(&self, name: ObjectName, offset: u64, length: usize) -> Result<Vec<u8>, Error> {
        if self.passes(name.kind) {
            return self.bucket.read(name, offset, length);
        }
        if let Some(shown) = self.shown()?.filter(|_| name.kind == ObjectKind::Replica) {
            let file = self.point_file(name, &shown)?.into_iter();
            return Ok(file.skip(offset.try_into().unwrap_or(usize::MAX)).take(length).collect());
        }
        if self.hides(name)? {
            return Err(Error::NotFound);
        }
        let version = self.histories.chosen(name)?.ok_or(Error::NotFound)?;
        self.bucket.read_version(&version, offset, length)
    }

    fn size(&self, name: ObjectName) -> Result<u64, Error> {
        if self.passes(name.kind) {
            return self.bucket.size(name);
        }
        if self.hides(name)? {
            return Err(Error::NotFound);
        }
        self.histories.chosen(name)?.and_then(|version| version.size).ok_or(Error::NotFound)
    }

    fn list(
        &self,
        kind: ObjectKind,
        below: Option<ObjectId>,
        limit: usize,
    ) -> Result<Vec<ObjectId>, Error> {
        if self.passes(kind) {
            return self.bucket.list(kind, below, limit);
        }
        if limit == 0 || self.hides(ObjectName { kind, id: ObjectId(0) })? {
            return Ok(Vec::new());
        }
        let shown = self.shown()?;
        if let Some(shown) = shown.filter(|_| kind.original() == ObjectKind::SealedKeys) {
            let ids = self.list_sealed(kind, &shown)?.into_iter();
            return Ok(ids.filter(|&id| below.is_none_or(|it| id < it)).take(limit).collect());
        }
        let hidden = shown.and_then(|it| it.point.limit(kind)).map(|limit| ObjectId(limit + 1));
        let mut ids = Vec::new();
        self.histories.scan(
            kind,
            below.into_iter().chain(hidden).min(),
            limit,
            |id, history| {
                let name = ObjectName { kind, id };
                if shown.is_none_or(|shown| shown.needs(name) || shown.includes(&history)) {
                    ids.push(id);
                }
                Ok(if ids.len() < limit {
                    ControlFlow::Continue(())
                } else {
                    ControlFlow::Break(())
                })
            },
        )?;
        Ok(ids)
    }

    fn remove(&self, name: ObjectName) -> Result<(), Error> {
        self.remove_all(&[name])
    }

    /// What is still locked stays, and that is no failure.
    fn remove_all(&self, names: &[ObjectName]) -> Result<(), Error> {
        if !self.reads_versions() {
            return self.bucket.remove_all(names);
        }
        if !self.is_updating {
            return Err(io::Error::other(LOCKED_ADVICE).into());
        }
        let (passed, locked): (Vec<_>, Vec<_>) = names.iter().partition(|it| self.passes(it.kind));
        self.bucket.remove_all(&passed)?;
        self.histories.each(&locked, |&name| self.delete(name)).map(drop)
    }

    fn total_size(&self, kind: ObjectKind) -> Result<u64, Error> {
        if self.passes(kind) {
            return self.bucket.total_size(kind);
        }
        let mut total = 0u64;
        self.histories.scan(kind, None, usize::MAX, |_, history| {
            total = total.saturating_add(history.versions[0].size.unwrap_or(0));
            Ok(ControlFlow::Continue(()))
        })?;
        Ok(total)
    }

    /// Only lease records are overwritten with other bytes and then compared.
    fn replace_counting_attempts(&self, name: ObjectName, pieces: &[&[u8]]) -> Result<u32, Error> {
        if self.is_updating && name.kind == ObjectKind::Lease {
            return self.bucket.replace_counting_attempts(name, pieces);
        }
        self.replace(name, pieces).map(|()| 1)
    }

    fn begin_stopping(&self) {
        self.bucket.begin_stopping();
    }

    fn width(&self) -> usize {
        self.bucket.width()
    }
}
