//! One update of a copy: follows the source's log, and copies what it names.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::atomic::{AtomicU64, Ordering::Relaxed},
};

use sealstore_authority::Digest;

use super::{
    Replica, ReplicaError, RestorePoint, Result, Shown,
    point::numbered,
    side::{Side, batches},
};
use crate::{
    Error, Health, ObjectId, ObjectKind, ObjectName,
    envelope::{self, MAX_FILE_BYTES, Restored},
    outline::{Link, ids},
};

/// Each round has only what changed during the one before to copy.
const ROUNDS: usize = 100;
/// As many as the core tries.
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
    /// The containers that the copy has no better than the source, whose log records the loss.
    pub damaged_containers: Vec<ObjectId>,
}

pub(super) struct Run<'a> {
    replica: &'a Replica,
    source: Side,
    verifies: bool,
    progress: &'a (dyn Fn(u64) + Sync),
    objects: AtomicU64,
    bytes: AtomicU64,
    mended: AtomicU64,
}

/// How far the source's log has been followed.
#[derive(Default)]
struct Walk {
    /// Where it began, if that was a base.
    base: Option<u64>,
    /// The last entry, and its digest if that is known.
    done: u64,
    digest: Option<Digest>,
    /// The containers in force that the source could not give, and the round that asked.
    owed: BTreeMap<ObjectId, usize>,
    damaged: BTreeSet<ObjectId>,
}

impl<'a> Run<'a> {
    pub(super) fn new(
        replica: &'a Replica,
        source: Side,
        verifies: bool,
        progress: &'a (dyn Fn(u64) + Sync),
    ) -> Self {
        let (objects, bytes, mended) = Default::default();
        Self { replica, source, verifies, progress, objects, bytes, mended }
    }

    fn target(&self) -> &Side {
        &self.replica.target
    }

    pub(super) fn finish(self) -> Result<Copied> {
        let (shown, mut walk) = (self.replica.shown()?, None);
        for round in 0..ROUNDS {
            let state = self.source.state()?.ok_or(ReplicaError::EmptySource)?;
            let earlier = shown.as_ref().map_or(RestorePoint::origin(state.store), |it| it.point);
            let followed = self.admit(shown.as_ref(), &state).and_then(|()| {
                let walk = match &mut walk {
                    Some(walk) => walk,
                    None => walk.insert(self.begin(&earlier, shown.as_ref())?),
                };
                self.follow(walk, &earlier, &state, round)
            });
            match (followed, walk.take_if(|walk| walk.owed.is_empty())) {
                (Ok(()), Some(walk)) => return self.commit(earlier, state, walk),
                (Err(error), _) if !self.was_deleted(&error)? => return Err(error),
                (_, unfinished) => walk = walk.or(unfinished),
            }
        }
        Err(ReplicaError::Busy)
    }

    fn admit(&self, shown: Option<&Shown>, state: &RestorePoint) -> Result<()> {
        let Some(Shown { point, was_opened }) = shown else { return Ok(()) };
        match self.source.check_succession(point, state, self.replica.jobs) {
            Err(ReplicaError::RolledBack | ReplicaError::Forked)
                if *was_opened && point.number == 0 =>
            {
                Err(ReplicaError::Promoted)
            }
            checked => checked,
        }
    }

    /// Makes the first change to the copy.
    fn begin(&self, earlier: &RestorePoint, shown: Option<&Shown>) -> Result<Walk> {
        if shown.is_none_or(|shown| shown.was_opened) {
            self.target().set_ceiling(earlier)?;
        } else if earlier.number > 0
            && self.target().own(earlier.is_rewound_to(self.target().storage()))?
        {
            return Err(ReplicaError::Rewound);
        }
        self.target().keep(earlier)?;
        self.target().own(earlier.clear_above(self.target().storage()))?;
        Ok(match self.verifies || earlier.number == 0 {
            true => Walk::default(),
            false => {
                Walk { done: earlier.head, digest: Some(earlier.head_digest), ..Walk::default() }
            }
        })
    }

    /// Whether the run has missed an object only because the source no longer needs it.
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
        walk: &mut Walk,
        earlier: &RestorePoint,
        state: &RestorePoint,
        round: usize,
    ) -> Result<()> {
        self.copy_keys(state)?;
        if walk.done + 1 < state.base || (walk.done == 0 && state.base > 0) {
            *walk = Walk { base: Some(state.base), done: state.base - 1, ..Walk::default() };
        }
        for batch in batches(walk.done + 1..=state.head) {
            let is_old = |number| earlier.number > 0 && earlier.entries().contains(&number);
            let copy = |&number: &u64| self.copy_entry(number, is_old(number));
            let links = self.source.environment.try_map(self.replica.jobs.get(), &batch, copy)?;
            for link in &links {
                if walk.digest.is_some_and(|digest| link.outline.previous != digest.as_bytes()[..])
                {
                    return Err(ReplicaError::Forked);
                }
                (walk.done, walk.digest) = (link.number, Some(link.digest));
            }
            self.copy_containers(walk, &links, round)?;
        }
        if walk.digest.unwrap_or(state.store) != state.head_digest {
            return Err(ReplicaError::Forked);
        }
        // An entry is durable before what it retires is deleted, so by now it would have been seen.
        match walk.owed.iter().find(|(_, asked)| **asked < round) {
            Some((&id, _)) => Err(ReplicaError::SourceDamaged(container(id))),
            None => Ok(()),
        }
    }

    fn copy_keys(&self, state: &RestorePoint) -> Result<()> {
        let header = numbered(ObjectKind::KeyHeader, state.header);
        if !self.copy(header)? {
            return Err(ReplicaError::SourceDamaged(header));
        }
        // Without these the copy needs its owner's key once, as it does on any other machine.
        let kind = ObjectKind::SealedKeys;
        let mut sealed = self.source.list(kind, None, SEALED_KEYS)?;
        sealed.retain(|id| id.0 >> 64 == state.header.into());
        sealed.into_iter().try_for_each(|id| self.copy(ObjectName { kind, id }).map(drop))
    }

    fn copy_entry(&self, number: u64, is_old: bool) -> Result<Link> {
        let (link, object) = self.source.entry(number)?;
        if !(is_old && self.holds(object.header.name)?) {
            self.write(&object)?;
        }
        Ok(link)
    }

    fn copy_containers(&self, walk: &mut Walk, links: &[Link], round: usize) -> Result<()> {
        let mut named = BTreeSet::from_iter(links.iter().flat_map(|link| link.named(walk.base)));
        for id in links.iter().flat_map(|link| ids(&link.outline.retired)) {
            named.remove(&id);
            walk.owed.remove(&id);
            walk.damaged.remove(&id);
        }
        let named = Vec::from_iter(named);
        let copied = self
            .source
            .environment
            .try_map(self.replica.jobs.get(), &named, |&id| self.copy(container(id)))?;
        let missed = named.into_iter().zip(copied).filter(|(_, is_copied)| !is_copied);
        walk.owed.extend(missed.map(|(id, _)| (id, round)));
        for id in links.iter().flat_map(|link| ids(&link.outline.damaged)) {
            if walk.owed.remove(&id).is_some() {
                self.copy_remains(container(id))?;
                walk.damaged.insert(id);
            }
        }
        Ok(())
    }

    /// The table of a damaged container lets later backups heal it. It replaces nothing.
    fn copy_remains(&self, name: ObjectName) -> Result<()> {
        let file = match self.source.storage().read(name, 0, MAX_FILE_BYTES) {
            Err(error) if error.is_loss() => return Ok(()),
            read => self.source.own(read)?,
        };
        match self.target().storage().create(name, &[&file]) {
            Err(Error::AlreadyExists) => Ok(()),
            created => self.target().own(created),
        }
    }

    fn commit(self, earlier: RestorePoint, state: RestorePoint, walk: Walk) -> Result<Copied> {
        // They only shorten the opening, so one that has gone meanwhile is not missed.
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
            point = state.numbered_at(
                self.source.environment.wall_clock(),
                earlier.number.saturating_add(1),
            );
            self.target().commit(&point)?;
        }
        Ok(Copied {
            point,
            objects: self.objects.into_inner(),
            bytes: self.bytes.into_inner(),
            mended_objects: self.mended.into_inner(),
            damaged_containers: walk.damaged.into_iter().collect(),
        })
    }

    /// Returns whether the copy now holds the object whole.
    fn copy(&self, name: ObjectName) -> Result<bool> {
        if self.holds(name)? {
            return Ok(true);
        }
        self.source.load(name)?.map_or(Ok(false), |object| self.write(&object).map(|()| true))
    }

    fn holds(&self, name: ObjectName) -> Result<bool> {
        let (target, objects) = (self.target(), self.target().objects());
        if self.verifies {
            let health = target.own(objects.examine(name, true))?.health;
            self.mended.fetch_add((health == Health::Mended).into(), Relaxed);
            return Ok(matches!(health, Health::Sound | Health::Mended));
        }
        let last = name.kind.spare().map_or(name, |kind| ObjectName { kind, ..name });
        Ok(target.own(objects.file_size(last))?.is_some_and(|length| length > 0))
    }

    /// Writes the bytes that the object was created with, and then its spare.
    fn write(&self, object: &Restored) -> Result<()> {
        let (target, name) = (self.target(), object.header.name);
        let bytes = self.source.own(envelope::encode(&object.header, &[&object.payload]))?;
        for kind in [name.kind].into_iter().chain(name.kind.spare()) {
            let file = ObjectName { kind, ..name };
            target.own(match target.storage().create(file, &[&bytes]) {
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

fn container(id: ObjectId) -> ObjectName {
    ObjectName { kind: ObjectKind::Container, id }
}
