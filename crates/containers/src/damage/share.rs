//! Chooses what an inventory of a large store looks at, so that it costs the same at any size.
//!
//! Deleting a file changes the time of its folder, so the folders that have changed come first. A
//! share that goes round the store finds the rest: what a disk has lost, and all in a bucket.

use std::{io, ops::RangeInclusive, time::SystemTime};

use crate::{
    ObjectKind,
    access::Access,
    encoding::{Fields, append_checksum, strip_checksum},
    storage::changed_folders,
};

const PROGRESS_FILE: &str = "inventory";
/// The ids of containers are cut into this many slices, which are the folders of a large store.
const SLICES: u64 = 1 << 12;
const SLICE_BITS: u32 = 116;
/// So many containers and log entries have their turn in each inventory.
const USUAL_SHARE: u64 = 4 << 10;
/// A daemon has time for more, and goes round a folder of 50 million containers in about a day.
const BACKGROUND_SHARE: u64 = 16 << 10;
/// A daemon on a bucket takes about one inventory a day, and goes round in this many.
const BUCKET_ROUND: u64 = 30;
/// The store's own changes touch folders too, so each container that the log has added or retired
/// pays for the listing of this many names.
const NAMES_A_CHANGE: u64 = 1 << 10;
const LEAST_CHANGED_FOLDERS: u64 = 16;
const CHANGED_LOG_FOLDERS: usize = 4;
/// Some file systems keep times only to this many seconds.
const TIME_STEP: i64 = 2;

pub(super) type Ids = RangeInclusive<u128>;

/// The choices of one inventory.
pub(super) struct Share<'a> {
    access: &'a Access,
    is_background: bool,
    before: Progress,
    after: Progress,
}

#[derive(Clone, Copy, PartialEq, Eq)]
struct Progress {
    /// What has changed before this second since 1970 has been looked at.
    since: i64,
    next_slice: u64,
    next_entry: u64,
}

impl<'a> Share<'a> {
    pub(super) fn new(access: &'a Access, is_background: bool) -> Self {
        let now = access.environment.wall_clock().duration_since(SystemTime::UNIX_EPOCH);
        let since = now.unwrap_or_default().as_secs() as i64 - TIME_STEP;
        let saved = Progress::read(access);
        let before = match saved.filter(|_| access.is_writer) {
            Some(saved) => saved,
            // A reader saves nothing, so it would always look at the same share.
            None => {
                let start = access.environment.random() as u64;
                let since = saved.map_or(i64::MIN, |it| it.since);
                Progress { since, next_slice: start, next_entry: start }
            }
        };
        let before = Progress { since: before.since.min(since), ..before };
        Self { access, is_background, before, after: Progress { since, ..before } }
    }

    /// The log entries to look for among `all`, which is not empty.
    pub(super) fn entries(&mut self, all: RangeInclusive<u64>) -> io::Result<Vec<Ids>> {
        let (first, last, count) = (*all.start(), *all.end(), all.end() - all.start() + 1);
        let start = Some(self.before.next_entry).filter(|it| all.contains(it));
        let start = start.unwrap_or(first + self.before.next_entry % count);
        let end = last.min(start.saturating_add(self.size(count) - 1));
        self.after.next_entry = if end == last { first } else { end + 1 };
        // An entry is lost only with both its files, and either may be the one that went last.
        let mut chosen = Vec::new();
        for kind in [ObjectKind::LogEntry, ObjectKind::SpareLogEntry] {
            let changed = self.changed(kind, first.into()..=last.into())?.into_iter();
            let within = |ids: Ids| *ids.start().max(&first.into())..=*ids.end().min(&last.into());
            chosen.extend(changed.take(CHANGED_LOG_FOLDERS).map(within));
        }
        // Opening the store needs the newest entries.
        chosen.push(first.max(last.saturating_sub(511)).into()..=last.into());
        chosen.push(start.into()..=end.into());
        Ok(joined(chosen))
    }

    /// The ids to look for among `count` containers, of which `changes` are new or have just gone.
    pub(super) fn containers(&mut self, count: u64, changes: u64) -> io::Result<Vec<Ids>> {
        let in_a_slice = count.div_ceil(SLICES).max(1);
        let start = self.before.next_slice % SLICES;
        let end = SLICES.min(start + self.size(count).div_ceil(in_a_slice));
        self.after.next_slice = end;
        let mut chosen = self.changed(ObjectKind::Container, 0..=u128::MAX)?;
        let names = changes.saturating_mul(NAMES_A_CHANGE).saturating_add(2 * USUAL_SHARE);
        chosen.truncate((names / in_a_slice).clamp(LEAST_CHANGED_FOLDERS, SLICES) as usize);
        let last = u128::from(end - 1) << SLICE_BITS | ((1 << SLICE_BITS) - 1);
        chosen.push(u128::from(start) << SLICE_BITS..=last);
        Ok(joined(chosen))
    }

    /// Has the next inventory go on from here. It is not synced, since a loss only repeats work.
    pub(super) fn save(&self) {
        let Progress { since, next_slice, next_entry } = self.after;
        let mut bytes = [since as u64, next_slice, next_entry].map(u64::to_le_bytes).concat();
        append_checksum(0, &mut bytes);
        let path = self.access.index_folder().join(PROGRESS_FILE);
        let has_moved = Progress { since, ..self.before } != self.after;
        if self.access.is_writer
            && has_moved
            && let Err(error) = self.access.files.write(&path, &bytes)
        {
            tracing::debug!(%error, "cannot save how far the inventories have got");
        }
    }

    fn size(&self, count: u64) -> u64 {
        match (self.is_background, self.access.is_bucket) {
            (false, _) => USUAL_SHARE,
            (true, false) => BACKGROUND_SHARE,
            (true, true) => BACKGROUND_SHARE.max(count / BUCKET_ROUND),
        }
    }

    fn changed(&self, kind: ObjectKind, ids: Ids) -> io::Result<Vec<Ids>> {
        let Access { files, dir, is_bucket, .. } = self.access;
        match is_bucket {
            true => Ok(Vec::new()),
            false => changed_folders(&**files, dir, kind, ids, self.before.since),
        }
    }
}

impl Progress {
    fn read(access: &Access) -> Option<Self> {
        let bytes = access.files.read(&access.index_folder().join(PROGRESS_FILE), 0, 64).ok()?;
        let mut fields = Fields(strip_checksum(0, &bytes)?);
        let since = fields.u64()? as i64;
        Some(Self { since, next_slice: fields.u64()?, next_entry: fields.u64()? })
    }
}

/// The same ids, in ranges that neither overlap nor touch.
fn joined(mut ranges: Vec<Ids>) -> Vec<Ids> {
    ranges.sort_unstable_by_key(|ids| *ids.start());
    ranges.dedup_by(|next, earlier| {
        let touches = *next.start() <= earlier.end().saturating_add(1);
        if touches {
            *earlier = *earlier.start()..=*earlier.end().max(next.end());
        }
        touches
    });
    ranges
}
