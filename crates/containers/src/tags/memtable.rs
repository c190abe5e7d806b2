//! The tags that are not in a run yet.

use std::{collections::HashMap, io};

use super::{format::Entry, run::Run, runs::Runs};
use crate::{SegmentId, Tag};

/// A tag's share of the table just after that has doubled, and of the copy that is sorted.
const BYTES_PER_TAG: usize = 56;

#[derive(Default)]
pub(super) struct Memtable {
    places: HashMap<Tag, u32>,
    segments: Vec<SegmentId>,
}

impl Memtable {
    /// The most memory that it takes, also while it is written out.
    pub(super) fn bytes(&self) -> usize {
        self.places.len() * BYTES_PER_TAG + self.segments.capacity() * size_of::<SegmentId>()
    }

    pub(super) fn insert(&mut self, segment: SegmentId, tags: &[Tag]) {
        if self.segments.last() != Some(&segment) {
            self.segments.push(segment);
        }
        let place = self.segments.len() as u32 - 1;
        self.places.extend(tags.iter().map(|tag| (*tag, place)));
    }

    pub(super) fn find(&self, tags: &[Tag]) -> Vec<Option<SegmentId>> {
        let find = |tag| self.segments.get(*self.places.get(tag)? as usize).copied();
        tags.iter().map(find).collect()
    }

    /// Writes a run, unless there is nothing to put in it.
    pub(super) fn write_run(&self, runs: &Runs) -> io::Result<Option<Run>> {
        if self.places.is_empty() {
            return Ok(None);
        }
        let mut entries: Vec<Entry> =
            self.places.iter().map(|(&tag, &segment)| Entry { tag, segment }).collect();
        entries.sort_unstable_by_key(|entry| entry.tag);
        let mut writer = runs.writer(u32::try_from(entries.len()).map_err(io::Error::other)?)?;
        entries.into_iter().try_for_each(|entry| writer.push_entry(entry))?;
        self.segments.iter().try_for_each(|segment| writer.push_segment(*segment))?;
        writer.finish(runs.dir()).map(Some)
    }
}
