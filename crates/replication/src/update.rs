//! One update of a copy: follows the source's log, and copies what it names.

use std::{
    collections::{BTreeMap, BTreeSet},
    mem,
    num::NonZeroUsize,
};

use sealstore_authority::Digest;
use sealstore_containers::{
    LogSummary, ObjectId, ObjectKind, ObjectName, commit_marker::RestorePoint,
};

use crate::{
    error::{ReplicaError, Result},
    history::History,
    progress::Progress,
    side::{Side, Visible, batches},
    transfer::Transfer,
};

/// An update gives up after this many rounds. Each copies only what changed during the one before.
const ROUNDS: usize = 100;
/// The trusted core tries no more sealed keys than this, so no more are copied.
pub(crate) const SEALED_KEYS: usize = 256;
const CHECKPOINTS: usize = 2;
const CONTAINERS_AT_ONCE: usize = 64_000;
/// The copy is listed once for each so many containers of a shortened log. They take about 80 MiB.
const COMPARED_AT_ONCE: usize = 1 << 21;

/// What the copy now shows, and the containers that the source's log records as damaged and of
/// which the copy has no good file.
type Updated = (RestorePoint, Vec<ObjectId>);

pub(crate) struct Update<'a> {
    transfer: &'a Transfer<'a>,
    source: &'a Side,
    target: &'a Side,
    jobs: NonZeroUsize,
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
    /// The containers that are still to be copied, and those that the entries record as damaged.
    named: BTreeSet<ObjectId>,
    recorded_damaged: BTreeSet<ObjectId>,
    /// Whether no interrupted run can have left a container in the copy, so that all are whole.
    follows_whole_run: bool,
    /// Whether the containers are compared with a listing of the copy, which has most of them.
    trusts_listing: bool,
}

impl Cursor {
    fn take_in(&mut self, summary: &LogSummary) {
        (self.done, self.digest) = (summary.number, Some(summary.digest));
        self.named.extend(summary.added(self.base));
        self.recorded_damaged.extend(summary.damaged());
    }

    fn retire(&mut self, id: ObjectId) {
        self.named.remove(&id);
        self.missing.remove(&id);
        self.damaged.remove(&id);
    }
}

impl<'a> Update<'a> {
    pub(crate) fn new(transfer: &'a Transfer<'a>, jobs: NonZeroUsize) -> Self {
        Self { transfer, source: &transfer.source, target: transfer.target, jobs }
    }

    /// Copies in rounds, until one round has found all that the source's state needs.
    pub(crate) fn run(self) -> Result<Updated> {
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
        match (History { source: self.source, now: state, jobs: self.jobs }).check_includes(point) {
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
        let follows_whole_run = !self.has_hidden_entries(earlier)?;
        if !follows_whole_run && earlier.number > 0 && self.transfer.lock.is_none() {
            // The entries that show this are about to be deleted, and this run may fail too.
            Progress::change(self.target, |it| it.interrupted_after = Some(earlier.number))?;
        }
        self.target.blame(self.target.points().discard_beyond(earlier))?;
        Ok(match self.transfer.verifies || earlier.number == 0 {
            true => Cursor::default(),
            false => Cursor {
                done: earlier.head,
                digest: Some(earlier.head_digest),
                follows_whole_run,
                ..Cursor::default()
            },
        })
    }

    /// An entry is copied before its containers, so a run that has left any has left entries too.
    fn has_hidden_entries(&self, earlier: &RestorePoint) -> Result<bool> {
        if let Some(lock) = self.transfer.lock {
            return self.target.blame(lock.has_hidden_entries());
        }
        let newest = self.target.list(ObjectKind::LogEntry, None, 1)?;
        Ok(newest.first().is_some_and(|id| id.0 > earlier.head.into()))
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
            let (base, follows_whole_run) = (Some(state.base), cursor.follows_whole_run);
            *cursor = Cursor { base, done: state.base - 1, follows_whole_run, ..Cursor::default() };
            cursor.trusts_listing = follows_whole_run
                && Progress::of(self.target)?.interrupted_after != Some(earlier.number);
        }
        for batch in batches(cursor.done + 1..=state.head) {
            let is_old = |number| earlier.number > 0 && earlier.entries().contains(&number);
            let copy = |&number: &u64| self.copy_entry(number, is_old(number));
            let summaries = self.source.environment.try_map(self.jobs.get(), &batch, copy)?;
            for summary in &summaries {
                if cursor.digest.is_some_and(|digest| !summary.follows(&digest)) {
                    return Err(ReplicaError::Forked);
                }
                cursor.take_in(summary);
            }
            summaries.iter().flat_map(LogSummary::retired).for_each(|id| cursor.retire(id));
            if !cursor.trusts_listing || cursor.named.len() >= COMPARED_AT_ONCE {
                self.copy_containers(cursor, round)?;
            }
        }
        self.copy_containers(cursor, round)?;
        // What later rounds add is new, so no listing would show it.
        cursor.trusts_listing = false;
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
        if !self.transfer.copy(header)? {
            return Err(ReplicaError::SourceDamaged(header));
        }
        // These may be missing. The copy then needs its owner's key once, as it does on any other
        // machine.
        let kind = ObjectKind::SealedKeys;
        let mut sealed = self.source.list(kind, None, SEALED_KEYS)?;
        sealed.retain(|id| id.0 >> 64 == state.header.into());
        let mut has_all = !sealed.is_empty();
        for id in sealed {
            has_all &= self.transfer.copy(ObjectName { kind, id })?;
        }
        // A rotation may have deleted them just now, and the next round then copies its keys.
        let replaced = ReplicaError::SourceDamaged(header);
        if !has_all && self.was_deleted(&replaced)? { Err(replaced) } else { Ok(()) }
    }

    fn copy_entry(&self, number: u64, is_old: bool) -> Result<LogSummary> {
        let (summary, object) = self.source.entry(number)?;
        if !(is_old && self.transfer.holds(object.name())?) {
            self.transfer.write(&object)?;
        }
        Ok(summary)
    }

    /// Copies the containers that the entries so far have named and not retired.
    fn copy_containers(&self, cursor: &mut Cursor, round: usize) -> Result<()> {
        let mut named = mem::take(&mut cursor.named);
        if cursor.trusts_listing {
            self.leave_out_listed(&mut named)?;
        }
        let named = Vec::from_iter(named);
        for batch in named.chunks(CONTAINERS_AT_ONCE) {
            let copy = |&id: &_| self.transfer.copy(ObjectName::container(id));
            let copied = self.source.environment.try_map(self.jobs.get(), batch, copy)?;
            let missed = batch.iter().zip(copied).filter(|(_, is_copied)| !is_copied);
            cursor.missing.extend(missed.map(|(&id, _)| (id, round)));
        }
        for id in mem::take(&mut cursor.recorded_damaged) {
            if cursor.missing.remove(&id).is_some() {
                self.transfer.copy_remains(ObjectName::container(id))?;
                cursor.damaged.insert(id);
            }
        }
        Ok(())
    }

    /// A bucket lists a thousand containers for the price of asking about one.
    fn leave_out_listed(&self, named: &mut BTreeSet<ObjectId>) -> Result<()> {
        let mut below = None;
        while !named.is_empty() {
            let listed = match self.transfer.lock {
                Some(lock) => self.target.blame(lock.earlier_containers(below, CONTAINERS_AT_ONCE)),
                None => self.target.list(ObjectKind::Container, below, CONTAINERS_AT_ONCE),
            }?;
            listed.iter().for_each(|id| _ = named.remove(id));
            if listed.len() < CONTAINERS_AT_ONCE {
                break;
            }
            below = listed.last().copied();
        }
        Ok(())
    }

    fn commit(self, earlier: RestorePoint, state: RestorePoint, cursor: Cursor) -> Result<Updated> {
        // Checkpoints only make opening quicker, so it does not matter if one has been deleted
        // meanwhile.
        let (kind, beyond) = (ObjectKind::Checkpoint, ObjectId(u128::from(state.head) + 1));
        let checkpoints = self.source.list(kind, Some(beyond), CHECKPOINTS)?;
        for id in checkpoints.into_iter().filter(|id| id.0 >= state.base.into()) {
            self.transfer.copy(ObjectName { kind, id })?;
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
        Ok((point, cursor.damaged.into_iter().collect()))
    }
}
