//! The tags that are not in a run yet.

use std::{collections::HashMap, io};

use super::{format::Entry, run::Run, runs::Runs};
use crate::{ObjectId, Tag};

/// A tag's share of the table just after that has doubled, and of the copy that is sorted.
const BYTES_PER_TAG: usize = 56;

#[derive(Default)]
pub(super) struct Memtable {
    positions: HashMap<Tag, u32>,
    containers: Vec<ObjectId>,
}

impl Memtable {
    /// The most memory that it takes, also while it is written out.
    pub(super) fn bytes(&self) -> usize {
        self.positions.len() * BYTES_PER_TAG + self.containers.capacity() * size_of::<ObjectId>()
    }

    pub(super) fn insert(&mut self, container: ObjectId, tags: &[Tag]) {
        if self.containers.last() != Some(&container) {
            self.containers.push(container);
        }
        let position = self.containers.len() as u32 - 1;
        self.positions.extend(tags.iter().map(|tag| (*tag, position)));
    }

    pub(super) fn find(&self, tags: &[Tag]) -> Vec<Option<ObjectId>> {
        let find = |tag| self.containers.get(*self.positions.get(tag)? as usize).copied();
        tags.iter().map(find).collect()
    }

    /// Writes a run, unless there is nothing to put in it.
    pub(super) fn write_run(&self, runs: &Runs) -> io::Result<Option<Run>> {
        if self.positions.is_empty() {
            return Ok(None);
        }
        let mut entries: Vec<Entry> =
            self.positions.iter().map(|(&tag, &container)| Entry { tag, container }).collect();
        entries.sort_unstable_by_key(|entry| entry.tag);
        let mut writer = runs.writer(u32::try_from(entries.len()).map_err(io::Error::other)?)?;
        entries.into_iter().try_for_each(|entry| writer.push_entry(entry))?;
        self.containers.iter().try_for_each(|container| writer.push_container(*container))?;
        writer.finish(runs.dir()).map(Some)
    }
}
