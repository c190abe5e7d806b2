//! Compares two snapshots by their manifests.

use std::cmp::Ordering;

use super::Archive;
use crate::{Entry, Kind, Result, TreePath};

/// How many bytes of two streams are compared at a time.
const COMPARED_BYTES: u64 = 4 << 20;

/// How one path differs between two snapshots.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Change {
    /// Only the newer snapshot has it.
    Added(Entry),
    /// Only the older snapshot has it.
    Removed(Entry),
    /// Its content, holes, link target, device number or type differs.
    Modified {
        /// The older entry.
        old: Entry,
        /// The newer entry.
        new: Entry,
    },
    /// Only its mode, owner, time, attributes or hard links differ.
    Metadata {
        /// The older entry.
        old: Entry,
        /// The newer entry.
        new: Entry,
    },
}

impl Change {
    /// The path that differs.
    pub fn path(&self) -> &TreePath {
        match self {
            Self::Added(entry) | Self::Removed(entry) => &entry.path,
            Self::Modified { new, .. } | Self::Metadata { new, .. } => &new.path,
        }
    }
}

/// The differences between two snapshots, in the order of their paths.
pub struct Diff<'a> {
    old: Side<'a>,
    new: Side<'a>,
}

struct Side<'a> {
    archive: &'a mut Archive,
    ordinal: u64,
}

impl Side<'_> {
    async fn peek(&mut self) -> Result<Option<Entry>> {
        match self.ordinal < self.archive.entry_count() {
            true => self.archive.at(self.ordinal).await.map(Some),
            false => Ok(None),
        }
    }

    fn is_stream(&self) -> bool {
        self.archive.snapshot.manifest_size == 0
    }
}

impl Archive {
    /// What changed from this snapshot to `newer`. No content is fetched, except to compare a
    /// stream with something of the same length.
    pub fn diff<'a>(&'a mut self, newer: &'a mut Archive) -> Diff<'a> {
        Diff { old: Side { archive: self, ordinal: 0 }, new: Side { archive: newer, ordinal: 0 } }
    }
}

impl Diff<'_> {
    /// The next change, or none at the end.
    pub async fn next(&mut self) -> Result<Option<Change>> {
        loop {
            let (old, new) = match (self.old.peek().await?, self.new.peek().await?) {
                (Some(old), Some(new)) => match old.path.cmp(&new.path) {
                    Ordering::Less => (Some(old), None),
                    Ordering::Equal => (Some(old), Some(new)),
                    Ordering::Greater => (None, Some(new)),
                },
                one_or_none => one_or_none,
            };
            self.old.ordinal += u64::from(old.is_some());
            self.new.ordinal += u64::from(new.is_some());
            let (old, new) = match (old, new) {
                (Some(old), Some(new)) => (old, new),
                (old, new) => return Ok(old.map(Change::Removed).or(new.map(Change::Added))),
            };
            if !self.same_content(&old, &new).await? {
                return Ok(Some(Change::Modified { old, new }));
            }
            let are_streams = self.old.is_stream() && self.new.is_stream();
            if !are_streams && !same_metadata(&old, &new) {
                return Ok(Some(Change::Metadata { old, new }));
            }
        }
    }

    async fn same_content(&mut self, old: &Entry, new: &Entry) -> Result<bool> {
        if (&old.kind, old.size) != (&new.kind, new.size) {
            return Ok(false);
        }
        if old.kind != Kind::File || !(self.old.is_stream() || self.new.is_stream()) {
            let (old, new) = (&old.content, &new.content);
            return Ok(old.digest == new.digest && old.holes == new.holes);
        }
        for start in (0..old.size).step_by(COMPARED_BYTES as usize) {
            let range = start..start.saturating_add(COMPARED_BYTES);
            let (old, new) =
                (self.old.archive.read(old, range.clone()), self.new.archive.read(new, range));
            let (old, new) = tokio::try_join!(old, new)?;
            if old != new {
                return Ok(false);
            }
        }
        Ok(true)
    }
}

fn same_metadata(old: &Entry, new: &Entry) -> bool {
    (old.mode, old.uid, old.gid, old.mtime) == (new.mode, new.uid, new.gid, new.mtime)
        && old.xattrs == new.xattrs
        && old.hard_link_to() == new.hard_link_to()
}
