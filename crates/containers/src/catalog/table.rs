//! The catalog's entries, in order of their keys: in sled, or in memory where sled cannot be used.

use std::{collections::BTreeMap, iter, ops::Range};

use bytes::Bytes;

use super::{CURSOR_KEY, database::Database};
pub(super) use crate::sorted::Entry;
use crate::{Error, environment::Changes};

/// One call to sled reads or writes no more entries than this, unless they must change together.
pub(super) const PAGE_ENTRIES: usize = 1024;
/// Roughly what an entry takes in memory besides its key and its value.
const ENTRY_OVERHEAD: usize = 96;

pub(super) enum Table {
    OnDisk(Database),
    Memory(InMemory),
    Closed,
}

#[derive(Default)]
pub(super) struct InMemory {
    entries: BTreeMap<Vec<u8>, Bytes>,
    /// The memory that they take.
    pub(super) bytes: usize,
    /// What they took when moving them to a disk last failed.
    pub(super) bytes_at_failed_move: usize,
}

impl Table {
    pub(super) fn in_memory() -> Self {
        Self::Memory(InMemory::default())
    }

    /// The value of each key that has one.
    pub(super) fn get(&self, keys: Vec<Vec<u8>>) -> Result<Vec<Option<Bytes>>, Error> {
        match self {
            Self::OnDisk(database) => database.get(keys),
            Self::Memory(memory) => {
                Ok(keys.iter().map(|key| memory.entries.get(key).cloned()).collect())
            }
            Self::Closed => Err(Error::closed()),
        }
    }

    pub(super) fn cursor(&self) -> Result<Bytes, Error> {
        Ok(self.get(vec![CURSOR_KEY.into()])?.pop().flatten().unwrap_or_default())
    }

    /// The first `limit` entries whose keys are in a range.
    pub(super) fn scan(
        &self,
        mut keys: Range<Vec<u8>>,
        mut limit: usize,
    ) -> impl Iterator<Item = Result<Entry, Error>> {
        let pages = iter::from_fn(move || {
            let wanted = Some(limit.min(PAGE_ENTRIES)).filter(|&it| it > 0 && !keys.is_empty())?;
            let page = self.page(keys.clone(), wanted);
            match page.as_ref().ok().and_then(|page| page.get(wanted - 1)) {
                Some((last, _)) => (keys.start, limit) = (key_after(last), limit - wanted),
                None => limit = 0,
            }
            Some(page.map_or_else(|error| vec![Err(error)], |it| it.into_iter().map(Ok).collect()))
        });
        pages.flatten()
    }

    fn page(&self, keys: Range<Vec<u8>>, limit: usize) -> Result<Vec<Entry>, Error> {
        match self {
            Self::OnDisk(database) => database.range(keys, limit),
            Self::Memory(memory) => {
                let entries = memory.entries.range(keys).take(limit);
                Ok(entries.map(|(key, value)| (key.clone(), value.clone())).collect())
            }
            Self::Closed => Err(Error::closed()),
        }
    }

    /// Makes `changes` together or not at all.
    pub(super) fn apply(&mut self, changes: Changes) -> Result<(), Error> {
        let memory = match self {
            Self::OnDisk(database) => return database.apply(changes),
            Self::Memory(memory) => memory,
            Self::Closed => return Err(Error::closed()),
        };
        for (key, value) in changes {
            let overhead = key.len() + ENTRY_OVERHEAD;
            memory.bytes += value.as_ref().map_or(0, |new| new.len() + overhead);
            let old = match value {
                // The value is copied, since a slice would keep its whole request in memory.
                Some(value) => memory.entries.insert(key, Bytes::copy_from_slice(&value)),
                None => memory.entries.remove(&key),
            };
            memory.bytes -= old.map_or(0, |old| old.len() + overhead);
        }
        Ok(())
    }

    /// Fills an empty table. The cursor comes last, so that a table that was only partly filled has
    /// none.
    pub(super) fn fill(
        &mut self,
        mut entries: impl Iterator<Item = Result<Entry, Error>>,
        cursor: Bytes,
    ) -> Result<(), Error> {
        loop {
            let page = entries.by_ref().take(PAGE_ENTRIES);
            let changes = page.map(|entry| entry.map(|(key, value)| (key, Some(value))));
            let changes = changes.collect::<Result<Changes, _>>()?;
            if changes.is_empty() {
                return self.apply([(CURSOR_KEY.into(), Some(cursor))].into());
            }
            self.apply(changes)?;
        }
    }

    /// Verifies some more entries, and says whether those were the last.
    pub(super) fn verify_some(&self) -> Result<bool, Error> {
        match self {
            Self::OnDisk(database) => database.verify_some(),
            Self::Memory(_) => Ok(true),
            Self::Closed => Err(Error::closed()),
        }
    }
}

/// The least key that is greater than `key`.
pub(super) fn key_after(key: &[u8]) -> Vec<u8> {
    [key, &[0]].concat()
}
