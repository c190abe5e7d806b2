//! One update of a copy: follows the source's log, and copies what it names.

use std::{
    collections::{BTreeMap, BTreeSet},
    num::NonZeroUsize,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use sealstore_authority::Digest;
use sealstore_containers::{
    Error, Health, LogSummary, MAX_FILE_BYTES, ObjectId, ObjectKind, ObjectName, Restored, Storage,
    commit_marker::RestorePoint,
};

use crate::{
    error::{ReplicaError, Result},
    history::History,
    side::{Side, Visible, batches},
};

/// An update gives up after this many rounds. Each copies only what changed during the one before.
const ROUNDS: usize = 100;
/// The trusted core tries no more sealed keys than this, so no more are copied.
const SEALED_KEYS: usize = 256;
const CHECKPOINTS: usize = 2;

/// What an update did.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Copied {
    /// What the copy now shows.
    pub point: RestorePoint,
    /// The objects that it wrote.
    pub objects: u64,
    /// The length of their files.
    pub bytes: u64,
    /// The objects that verifying has mended from the copy's own parity and spares.
    pub mended_objects: u64,
    /// The containers that the source's log records as damaged, and of which the copy has no good
    /// file.
    pub damaged_containers: Vec<ObjectId>,
}

pub(crate) struct Update<'a> {
    source: Side,
    target: &'a Side,
    jobs: NonZeroUsize,
    verifies: bool,
    progress: &'a (dyn Fn(u64) + Sync),
    objects: AtomicU64,
    bytes: AtomicU64,
    mended: AtomicU64,
}

/// How far the source's log has been followed.
#[derive(Default)]
struct Cursor {
    /// The base of the source's log, if the update began there.
    base: Option<u64>,
    /// The last entry, and its digest if that is known.
    done: u64,
    digest: Option<Digest>,
    /// The containers that the log needs but the source did not have, each with the round that
    /// asked.
    missing: BTreeMap<ObjectId, usize>,
    damaged: BTreeSet<ObjectId>,
}

impl<'a> Update<'a> {
    pub(crate) fn new(
        source: Arc<dyn Storage>,
        target: &'a Side,
        jobs: NonZeroUsize,
        verifies: bool,
        progress: &'a (dyn Fn(u64) + Sync),
    ) -> Result<Self> {
        let source = Side::source(target.environment.clone(), source)?;
        let (objects, bytes, mended) = Default::default();
        Ok(Self { source, target, jobs, verifies, progress, objects, bytes, mended })
    }

    /// Copies in rounds, until one round has found all that the source's state needs.
    pub(crate) fn run(self) -> Result<Copied> {
        let (shown, mut cursor) = (self.target.visible()?, None);
        for round in 0..ROUNDS {
            let state = self.source.state()?.ok_or(ReplicaError::EmptySource)?;
            let earlier = shown.as_ref().map_or(RestorePoint::origin(state.store), |it| it.point);
            let followed = self.check_history(shown.as_ref(), &state).and_then(|()| {
                let cursor = match &mut cursor {
                    Some(cursor) => cursor,
                    None => cursor.insert(self.begin(&earlier, shown.as_ref())?),
                };
                self.follow(cursor, &earlier, &state, round)
            });
            match (followed, cursor.take_if(|cursor| cursor.missing.is_empty())) {
                (Ok(()), Some(cursor)) => return self.commit(earlier, state, cursor),
                (Err(error), _) if !self.was_deleted(&error)? => return Err(error),
                (_, unfinished) => cursor = cursor.or(unfinished),
            }
        }
        Err(ReplicaError::Busy)
    }

    /// Fails unless the source's `state` follows from what the copy shows.
    fn check_history(&self, shown: Option<&Visible>, state: &RestorePoint) -> Result<()> {
        let Some(Visible { point, was_opened }) = shown else { return Ok(()) };
        match (History { source: &self.source, now: state, jobs: self.jobs }).check_includes(point)
        {
            Err(ReplicaError::RolledBack | ReplicaError::Forked)
                if *was_opened && point.number == 0 =>
            {
                Err(ReplicaError::Promoted)
            }
            checked => checked,
        }
    }

    /// Makes the first change to the copy: it deletes what an interrupted update has left hidden.
    fn begin(&self, earlier: &RestorePoint, shown: Option<&Visible>) -> Result<Cursor> {
        if shown.is_none_or(|shown| shown.was_opened) {
            self.target.blame(self.target.points().set_marker(earlier))?;
        } else if earlier.number > 0
            && self.target.blame(self.target.points().is_rewound_to(earlier))?
        {
            return Err(ReplicaError::Rewound);
        } else if earlier.number > 0
            && self.target.blame(self.target.points().last())?.as_ref() != Some(earlier)
        {
            // The last update wrote the marker but not its point, so the marker may not be durable.
            // It is written again first. Otherwise a power cut could keep the point and undo the
            // marker, and the copy would look rewound.
            self.target.blame(self.target.points().set_marker(earlier))?;
        }
        self.target.blame(self.target.points().keep(earlier))?;
        self.target.blame(self.target.points().discard_beyond(earlier))?;
        Ok(match self.verifies || earlier.number == 0 {
            true => Cursor::default(),
            false => Cursor {
                done: earlier.head,
                digest: Some(earlier.head_digest),
                ..Cursor::default()
            },
        })
    }

    /// Whether the update has missed an object only because the source no longer needs it.
    fn was_deleted(&self, error: &ReplicaError) -> Result<bool> {
        let ReplicaError::SourceDamaged(ObjectName { kind, id }) = error else { return Ok(false) };
        let state = self.source.state()?.ok_or(ReplicaError::EmptySource)?;
        Ok(match kind {
            ObjectKind::LogEntry => id.0 < state.base.into(),
            ObjectKind::KeyHeader => id.0 < state.header.into(),
            _ => false,
        })
    }

    fn follow(
        &self,
        cursor: &mut Cursor,
        earlier: &RestorePoint,
        state: &RestorePoint,
        round: usize,
    ) -> Result<()> {
        self.copy_keys(state)?;
        if cursor.done + 1 < state.base || (cursor.done == 0 && state.base > 0) {
            *cursor = Cursor { base: Some(state.base), done: state.base - 1, ..Cursor::default() };
        }
        for batch in batches(cursor.done + 1..=state.head) {
            let is_old = |number| earlier.number > 0 && earlier.entries().contains(&number);
            let copy = |&number: &u64| self.copy_entry(number, is_old(number));
            let summaries = self.source.environment.try_map(self.jobs.get(), &batch, copy)?;
            for summary in &summaries {
                if cursor.digest.is_some_and(|digest| !summary.follows(&digest)) {
                    return Err(ReplicaError::Forked);
                }
                (cursor.done, cursor.digest) = (summary.number, Some(summary.digest));
            }
            self.copy_containers(cursor, &summaries, round)?;
        }
        if cursor.digest.unwrap_or(state.store) != state.head_digest {
            return Err(ReplicaError::Forked);
        }
        // An entry is durable before what it retires is deleted. So a container that was missing in
        // an earlier round, and that no entry has retired since, is lost.
        match cursor.missing.iter().find(|(_, asked)| **asked < round) {
            Some((&id, _)) => Err(ReplicaError::SourceDamaged(ObjectName::container(id))),
            None => Ok(()),
        }
    }

    fn copy_keys(&self, state: &RestorePoint) -> Result<()> {
        let header = ObjectName::numbered(ObjectKind::KeyHeader, state.header);
        if !self.copy(header)? {
            return Err(ReplicaError::SourceDamaged(header));
        }
        // These may be missing. The copy then needs its owner's key once, as it does on any other
        // machine.
        let kind = ObjectKind::SealedKeys;
        let mut sealed = self.source.list(kind, None, SEALED_KEYS)?;
        sealed.retain(|id| id.0 >> 64 == state.header.into());
        let mut has_all = !sealed.is_empty();
        for id in sealed {
            has_all &= self.copy(ObjectName { kind, id })?;
        }
        // A rotation may have deleted them just now, and the next round then copies its keys.
        let replaced = ReplicaError::SourceDamaged(header);
        if !has_all && self.was_deleted(&replaced)? { Err(replaced) } else { Ok(()) }
    }

    fn copy_entry(&self, number: u64, is_old: bool) -> Result<LogSummary> {
        let (summary, object) = self.source.entry(number)?;
        if !(is_old && self.holds(object.name())?) {
            self.write(&object)?;
        }
        Ok(summary)
    }

    fn copy_containers(
        &self,
        cursor: &mut Cursor,
        summaries: &[LogSummary],
        round: usize,
    ) -> Result<()> {
        let mut named =
            BTreeSet::from_iter(summaries.iter().flat_map(|summary| summary.added(cursor.base)));
        for id in summaries.iter().flat_map(|summary| summary.retired()) {
            named.remove(&id);
            cursor.missing.remove(&id);
            cursor.damaged.remove(&id);
        }
        let named = Vec::from_iter(named);
        let copied = self
            .source
            .environment
            .try_map(self.jobs.get(), &named, |&id| self.copy(ObjectName::container(id)))?;
        let missed = named.into_iter().zip(copied).filter(|(_, is_copied)| !is_copied);
        cursor.missing.extend(missed.map(|(id, _)| (id, round)));
        for id in summaries.iter().flat_map(|summary| summary.damaged()) {
            if cursor.missing.remove(&id).is_some() {
                self.copy_remains(ObjectName::container(id))?;
                cursor.damaged.insert(id);
            }
        }
        Ok(())
    }

    /// Copies what is left of a damaged container, since its table lets later backups heal it. A
    /// file that the copy already has stays.
    fn copy_remains(&self, name: ObjectName) -> Result<()> {
        let file = match self.source.storage().read(name, 0, MAX_FILE_BYTES) {
            Err(error) if error.is_loss() => return Ok(()),
            read => self.source.blame(read)?,
        };
        match self.target.storage().create(name, &[&file]) {
            Err(Error::AlreadyExists) => Ok(()),
            created => self.target.blame(created),
        }
    }

    fn commit(self, earlier: RestorePoint, state: RestorePoint, cursor: Cursor) -> Result<Copied> {
        // Checkpoints only make opening quicker, so it does not matter if one has been deleted
        // meanwhile.
        let (kind, beyond) = (ObjectKind::Checkpoint, ObjectId(u128::from(state.head) + 1));
        let checkpoints = self.source.list(kind, Some(beyond), CHECKPOINTS)?;
        for id in checkpoints.into_iter().filter(|id| id.0 >= state.base.into()) {
            self.copy(ObjectName { kind, id })?;
        }
        let mut point = earlier;
        if earlier.number == 0 || !earlier.has_state_of(&state) {
            // The source's writer may not have synced these yet, and a power cut there would then
            // fork the two. A source that cannot be synced has no such writer.
            for kind in [ObjectKind::KeyHeader, ObjectKind::LogEntry] {
                self.source.storage().settle(kind).ok();
            }
            point = state.committed_as(
                earlier.number.saturating_add(1),
                self.source.environment.wall_clock(),
            );
            self.target.blame(self.target.points().commit(&point))?;
        }
        Ok(Copied {
            point,
            objects: self.objects.into_inner(),
            bytes: self.bytes.into_inner(),
            mended_objects: self.mended.into_inner(),
            damaged_containers: cursor.damaged.into_iter().collect(),
        })
    }

    /// Copies an object if need be, and returns whether the copy now holds the object whole.
    fn copy(&self, name: ObjectName) -> Result<bool> {
        if self.holds(name)? {
            return Ok(true);
        }
        self.source.load(name)?.map_or(Ok(false), |object| self.write(&object).map(|()| true))
    }

    fn holds(&self, name: ObjectName) -> Result<bool> {
        let (target, objects) = (self.target, self.target.objects());
        if self.verifies {
            let health = target.blame(objects.examine(name, true))?.health;
            self.mended.fetch_add((health == Health::Mended).into(), Relaxed);
            return Ok(matches!(health, Health::Sound | Health::Mended));
        }
        // The spare is written last, so if it is there, both files are.
        let last = name.spare().unwrap_or(name);
        Ok(target.blame(objects.file_size(last))?.is_some_and(|length| length > 0))
    }

    /// Writes the bytes that the object was created with, and then its spare.
    fn write(&self, object: &Restored) -> Result<()> {
        let (target, name) = (self.target, object.name());
        let bytes = self.source.blame(object.encode())?;
        for file in [name].into_iter().chain(name.spare()) {
            target.blame(match target.storage().create(file, &[&bytes]) {
                Err(Error::AlreadyExists) => target.storage().replace(file, &[&bytes]),
                created => created,
            })?;
            self.bytes.fetch_add(bytes.len() as u64, Relaxed);
            (self.progress)(bytes.len() as u64);
        }
        self.objects.fetch_add(1, Relaxed);
        Ok(())
    }
}
