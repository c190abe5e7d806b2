//! The catalog's two layers: its latest changes in a [`Table`], over the rest in a [`SortedMap`].
//!
//! sled takes time in proportion to its size to open, to verify and to copy, so it is kept small.
//! A small catalog has no lower layer.

use std::{io, ops::Range};

use bytes::Bytes;

use super::{
    CURSOR_KEY, END_KEY, RECORD_PREFIX,
    database::FAILED,
    table::{Entry, Table, key_after},
};
use crate::{
    Error,
    environment::Changes,
    sorted::{SortedMap, newest_of},
};

/// Its value is the lower layer's stamp, which shows that the two layers belong together.
const STAMP_KEY: &[u8] = b"b";
/// The lower layer's note is a random stamp of this length, and then its cursor.
const STAMP_BYTES: usize = 16;

pub(super) struct Layers {
    pub(super) recent: Table,
    pub(super) older: SortedMap,
    /// Roughly what has been put in `recent` since it was last moved down, or that was tried.
    pub(super) recent_bytes: usize,
}

/// What has to be done to two layers that have just been opened.
pub(super) enum Mismatch {
    /// The upper layer is a whole catalog by itself.
    OlderIsStale,
    /// The upper layer was lost in a crash, or belongs to another lower one.
    RecentIsStale,
}

impl Layers {
    pub(super) fn mismatch(&self) -> Option<Mismatch> {
        let Ok([stamp, cursor]) = self.stamp_and_cursor() else {
            return Some(Mismatch::RecentIsStale);
        };
        match (stamp.is_empty(), cursor.is_empty()) {
            _ if stamp == self.older_stamp_and_cursor()[0] => None,
            (true, false) => Some(Mismatch::OlderIsStale),
            _ => Some(Mismatch::RecentIsStale),
        }
    }

    /// Makes an empty upper layer go on from the lower one.
    pub(super) fn start_recent(&mut self) -> Result<(), Error> {
        self.recent_bytes = 0;
        let [stamp, cursor] = self.older_stamp_and_cursor();
        if stamp.is_empty() {
            return Ok(());
        }
        self.recent
            .apply([(STAMP_KEY.into(), Some(stamp)), (CURSOR_KEY.into(), Some(cursor))].into())
    }

    /// Sets `recent_bytes`, which need not be exact beyond `most`.
    pub(super) fn measure_recent(&mut self, most: usize) {
        let mut bytes = 0;
        for (key, value) in records_in(&self.recent).map_while(Result::ok) {
            bytes += key.len() + value.len();
            if bytes > most {
                break;
            }
        }
        self.recent_bytes = bytes;
    }

    /// Copies the upper layer into the lower, with `changes` on top and under a new `stamp`. The
    /// caller then empties it.
    pub(super) fn copy_down(&mut self, changes: &Changes, stamp: u128) -> Result<(), Error> {
        let cursor = changes.get(CURSOR_KEY).cloned().flatten().unwrap_or(self.cursor()?);
        let note = [&stamp.to_le_bytes()[..], &cursor].concat();
        let newest = changes.range(RECORD_PREFIX.to_vec()..END_KEY.to_vec());
        let newest =
            newest.map(|(key, value)| Ok((key.clone(), value.clone().unwrap_or_default())));
        let recent = records_in(&self.recent).map(|entry| entry.map_err(io::Error::from));
        Ok(self.older.add(newest_of(vec![Box::new(newest), Box::new(recent)]), note.into())?)
    }

    pub(super) fn cursor(&self) -> Result<Bytes, Error> {
        self.check().and_then(|()| self.recent.cursor())
    }

    /// The values of `keys`; empty for one that is missing.
    pub(super) fn get(&self, keys: Vec<Vec<u8>>) -> Result<Vec<Bytes>, Error> {
        self.check()?;
        let recent = self.recent.get(keys.clone())?;
        let unknown = keys.iter().zip(&recent).filter(|(_, value)| value.is_none());
        let older = self.older.get(unknown.map(|(key, _)| &key[..])).map_err(report)?;
        let mut older = older.into_iter();
        Ok(recent.into_iter().map(|it| it.or_else(|| older.next()).unwrap_or_default()).collect())
    }

    /// The first `limit` entries whose keys are in a range.
    pub(super) fn scan(
        &self,
        keys: Range<Vec<u8>>,
        limit: usize,
    ) -> Box<dyn Iterator<Item = Result<Entry, Error>> + '_> {
        if self.older.note().is_empty() {
            return Box::new(self.recent.scan(keys, limit));
        }
        let recent =
            self.recent.scan(keys.clone(), usize::MAX).map(|it| it.map_err(io::Error::from));
        let both = newest_of(vec![Box::new(recent), Box::new(self.older.scan(keys))]);
        let both = both.filter(crate::sorted::is_present).map(|entry| entry.map_err(report));
        Box::new(self.check().err().map(Err).into_iter().chain(both).take(limit))
    }

    /// All records and segments.
    pub(super) fn content(&self) -> impl Iterator<Item = Result<Entry, Error>> {
        self.scan(RECORD_PREFIX.into()..END_KEY.into(), usize::MAX)
    }

    /// Makes `changes` together or not at all.
    pub(super) fn apply(&mut self, mut changes: Changes) -> Result<(), Error> {
        self.check()?;
        for (key, value) in &mut changes {
            // An empty value hides the one in the lower layer.
            if !self.older.note().is_empty() {
                value.get_or_insert_default();
            }
            self.recent_bytes += key.len() + value.as_ref().map_or(0, Bytes::len);
        }
        self.recent.apply(changes)
    }

    fn check(&self) -> Result<(), Error> {
        if self.older.is_damaged() { Err(FAILED) } else { Ok(()) }
    }

    fn stamp_and_cursor(&self) -> Result<[Bytes; 2], Error> {
        let stamp = self.recent.get(vec![STAMP_KEY.into()])?.pop().flatten();
        Ok([stamp.unwrap_or_default(), self.recent.cursor()?])
    }

    fn older_stamp_and_cursor(&self) -> [Bytes; 2] {
        let mut cursor = self.older.note().clone();
        [cursor.split_to(STAMP_BYTES.min(cursor.len())), cursor]
    }
}

fn records_in(table: &Table) -> impl Iterator<Item = Result<Entry, Error>> {
    table.scan(RECORD_PREFIX.into()..END_KEY.into(), usize::MAX)
}

/// All of an upper layer but its cursor.
pub(super) fn entries_of(table: &Table) -> impl Iterator<Item = Result<Entry, Error>> {
    table.scan(STAMP_KEY.into()..key_after(STAMP_KEY), 1).chain(records_in(table))
}

fn report(error: io::Error) -> Error {
    tracing::warn!(%error, "the catalog failed and has to be rebuilt");
    FAILED
}
