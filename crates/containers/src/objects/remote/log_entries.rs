//! Keeps the log entries that were used recently, and reads ahead of a reader that follows the log.

use std::collections::HashMap;

use lru::LruCache;
use parking_lot::Mutex;

use super::{
    FIRST_READ_BYTES,
    saved_entries::{SAVED_ENTRIES, SavedEntries},
};
use crate::{
    Error, LogSummary, ObjectId, ObjectKind, ObjectName, Part, envelope,
    objects::direct::DirectReader,
};

const ENTRIES_AHEAD: u128 = 128;
/// A reader this near the end of the log is expected to read on to the end.
const ENTRIES_NEAR_END: u128 = 32;
const MEMORY: usize = 2 * ENTRIES_AHEAD as usize * FIRST_READ_BYTES;
/// The memory that an entry takes besides its payload, whose buffer is at least a sector long.
const ENTRY_OVERHEAD: usize = 8 << 10;

pub(super) struct EntryCache {
    direct: DirectReader,
    saved: SavedEntries,
    state: Mutex<State>,
}

struct State {
    parts: LruCache<ObjectId, Part>,
    bytes: usize,
    last_read: u128,
    /// The newest entry that is known to exist. Reading ahead stops there.
    newest: u128,
}

impl EntryCache {
    pub(super) fn new(direct: DirectReader, saved: SavedEntries) -> Self {
        let state = State { parts: LruCache::unbounded(), bytes: 0, last_read: 0, newest: 0 };
        Self { direct, saved, state: Mutex::new(state) }
    }

    pub(super) fn note_exists(&self, id: ObjectId) {
        let newest = &mut self.state.lock().newest;
        *newest = id.0.max(*newest);
    }

    /// Loads the entries that opening the store will read. `newest` has the ids of the last few,
    /// greatest first, which are fetched unless they are saved.
    pub(super) fn preload(&self, newest: &[ObjectId]) {
        let Some(&last) = newest.first() else { return };
        let wanted = newest.iter().copied().filter(|&id| id == last || !self.saved.has(id));
        let fetch = |&id: &ObjectId| {
            let part = self.direct.read_whole(ObjectName { kind: ObjectKind::LogEntry, id });
            Ok::<_, Error>(part.ok().inspect(|part| self.keep(id, part.clone())).map(|it| (id, it)))
        };
        let DirectReader { environment, storage, .. } = &self.direct;
        let fetched = environment.try_map(storage.width(), &Vec::from_iter(wanted), fetch);
        let fetched: HashMap<_, _> = fetched.into_iter().flatten().flatten().collect();
        let summary_of =
            |number: u64| LogSummary::parse(number, fetched.get(&ObjectId(number.into()))?);
        let mut next = u64::try_from(last.0).ok().and_then(summary_of);
        let base = next.as_ref().map_or(0, LogSummary::base).max(1);
        for _ in 0..SAVED_ENTRIES {
            let Some(later) = next.filter(|later| later.number > base) else { return };
            next = summary_of(later.number - 1).or_else(|| {
                let (part, summary) = self.saved.before(&later)?;
                self.keep_in_memory(ObjectId(summary.number.into()), part);
                Some(summary)
            });
        }
    }

    /// Keeps an entry as the bucket has it.
    pub(super) fn keep(&self, id: ObjectId, part: Part) {
        if self.state.lock().newest.saturating_sub(id.0) <= SAVED_ENTRIES {
            self.saved.save(id, &part);
        }
        self.keep_in_memory(id, part);
    }

    fn keep_in_memory(&self, id: ObjectId, part: Part) {
        let cost = |part: &Part| part.payload.len() + ENTRY_OVERHEAD;
        let State { parts, bytes, .. } = &mut *self.state.lock();
        *bytes += cost(&part);
        *bytes -= parts.put(id, part).as_ref().map_or(0, cost);
        while *bytes > MEMORY
            && let Some((_, part)) = parts.pop_lru()
        {
            *bytes -= cost(&part);
        }
    }

    pub(super) fn read(&self, name: ObjectName) -> Result<Part, Error> {
        let mut state = self.state.lock();
        let (id, before) = (name.id.0, std::mem::replace(&mut state.last_read, name.id.0));
        if let Some(part) = state.parts.get(&name.id) {
            return Ok(part.clone());
        }
        let left = state.newest.saturating_sub(id);
        let reads_ahead = id.checked_sub(1) == Some(before) || left < ENTRIES_NEAR_END;
        let ids = id..=id + if reads_ahead { left.min(ENTRIES_AHEAD - 1) } else { 0 };
        let ids: Vec<_> = ids.map(ObjectId).filter(|id| !state.parts.contains(id)).collect();
        drop(state);
        let DirectReader { environment, storage, .. } = &self.direct;
        let parts = environment.try_map(storage.width(), &ids, |&id| {
            let other = ObjectName { id, ..name };
            let read_ahead =
                || envelope::extract_whole(other, storage.read(other, 0, FIRST_READ_BYTES)?);
            // A later entry that is damaged or too long is skipped, and is read when it is asked
            // for.
            let part =
                if other == name { Some(self.direct.read_whole(name)?) } else { read_ahead().ok() };
            Ok::<_, Error>(part.inspect(|part| self.keep(id, part.clone())))
        })?;
        parts.into_iter().next().flatten().ok_or(Error::NotFound)
    }
}
