//! Saves round trips where each read waits for a network.

use std::sync::Arc;

use lru::LruCache;
use parking_lot::Mutex;

use super::{Objects, Part, Span, fetcher::Fetcher, opening::Opening};
use crate::{
    Error, ObjectId, ObjectKind, ObjectName,
    envelope::{self, Header},
};

/// Most log entries, checkpoints and keys fit in one read of this length.
pub(super) const RECORD_BYTES: usize = 256 << 10;
const ENTRIES_AHEAD: u128 = 128;
/// A reader this near the end of the log is taken to go on to it.
const ENTRIES_NEAR_END: u128 = 32;
const ENTRY_MEMORY: usize = 2 * ENTRIES_AHEAD as usize * RECORD_BYTES;
/// What keeping an entry takes besides its payload, whose buffer is at least a sector.
const ENTRY_BYTES: usize = 8 << 10;

pub(super) struct Far {
    pub(super) containers: Arc<Fetcher>,
    pub(super) opening: Mutex<Opening>,
    entries: Mutex<Entries>,
}

/// Log entries that were read or written lately, or are likely to be read next.
struct Entries {
    parts: LruCache<ObjectId, Part>,
    bytes: usize,
    last_read: u128,
    newest: u128,
}

impl Far {
    pub(super) fn new(containers: Fetcher) -> Self {
        let entries = Entries { parts: LruCache::unbounded(), bytes: 0, last_read: 0, newest: 0 };
        Self {
            containers: Arc::new(containers),
            opening: Mutex::default(),
            entries: Mutex::new(entries),
        }
    }

    pub(super) fn note_entry(&self, id: ObjectId) {
        let newest = &mut self.entries.lock().newest;
        *newest = id.0.max(*newest);
    }

    pub(super) fn note_created(&self, name: ObjectName, file: Vec<u8>) {
        match name.kind {
            ObjectKind::Container => self.containers.frames.write(name.id, 0, &file),
            ObjectKind::LogEntry => {
                self.note_entry(name.id);
                whole(name, file).into_iter().for_each(|part| self.keep_entry(name.id, part));
            }
            _ => {}
        }
    }

    pub(super) fn keep_entry(&self, id: ObjectId, part: Part) {
        let cost = |part: &Part| part.payload.len() + ENTRY_BYTES;
        let Entries { parts, bytes, .. } = &mut *self.entries.lock();
        *bytes += cost(&part);
        *bytes -= parts.put(id, part).as_ref().map_or(0, cost);
        while *bytes > ENTRY_MEMORY
            && let Some((_, part)) = parts.pop_lru()
        {
            *bytes -= cost(&part);
        }
    }
}

fn whole(name: ObjectName, file: Vec<u8>) -> Result<Part, Error> {
    let header = Header::parse(name, &file)?;
    Ok(Part::new(&header, envelope::extract(&header, &(0..header.payload_length), file)?))
}

impl Objects {
    /// Empties what stands in for a bucket's containers, so that reads show what it has now.
    pub(crate) fn forget_frames(&self) {
        self.far.iter().for_each(|far| far.containers.frames.clear());
    }

    /// Begins to fetch a container, or only its table, if the storage is far away.
    pub(crate) fn prefetch(&self, container: ObjectId, span: Span) {
        self.far.iter().for_each(|far| far.containers.prefetch(container, span));
    }

    pub(super) fn read_entry(&self, far: &Far, name: ObjectName) -> Result<Part, Error> {
        let mut entries = far.entries.lock();
        let (id, before) = (name.id.0, std::mem::replace(&mut entries.last_read, name.id.0));
        if let Some(part) = entries.parts.get(&name.id) {
            return Ok(part.clone());
        }
        let left = entries.newest.saturating_sub(id);
        let goes_on = id.checked_sub(1) == Some(before) || left < ENTRIES_NEAR_END;
        let ids = id..=id + if goes_on { left.min(ENTRIES_AHEAD - 1) } else { 0 };
        let ids: Vec<_> = ids.map(ObjectId).filter(|id| !entries.parts.contains(id)).collect();
        drop(entries);
        let parts = self.environment.try_map(self.storage.width(), &ids, |&id| {
            let other = ObjectName { id, ..name };
            let read_ahead = || whole(other, self.storage.read(other, 0, RECORD_BYTES)?);
            // What is wrong with the others, or too long, is for their own reads to find.
            let part = if other == name { Some(self.read_whole(name)?) } else { read_ahead().ok() };
            Ok::<_, Error>(part.inspect(|part| far.keep_entry(id, part.clone())))
        })?;
        parts.into_iter().next().flatten().ok_or(Error::NotFound)
    }
}
