//! Chooses what an inventory of a large store looks at, so that a backup waits no longer at any size.
//!
//! Deleting a file changes the time of its folder, so the folders that have changed come first. A
//! share that goes round the store finds the rest: what a disk has lost, and all in a bucket. Since
//! nothing else shows such a loss, that share grows with the time that has passed, to end each round
//! in time.

use std::{io, ops::RangeInclusive, time::SystemTime};

use super::inventory::Occasion;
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
/// A round takes at most half of the usual undo period. So a loss is found while a snapshot that
/// was forgotten in favour of the damaged one can still be brought back.
const ROUND_SECONDS: u64 = 7 * 86_400;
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
    occasion: Occasion,
    before: Progress,
    after: Progress,
    /// A small store is always covered whole, and so has no progress to save.
    is_large: bool,
}

#[derive(Clone, Copy)]
struct Progress {
    /// What has changed before this second since 1970 has been looked at.
    since: i64,
    /// The round has had its due for the time up to this second.
    paid_until: i64,
    next_slice: u64,
    next_entry: u64,
    /// The folders that have changed, and for which no inventory has had room yet.
    postponed: Slices,
}

/// A set of slices, with one bit for each.
#[derive(Clone, Copy)]
struct Slices([u8; SLICES as usize / 8]);

impl Slices {
    const NONE: Self = Self([0; _]);

    fn has(&self, slice: u64) -> bool {
        self.0[slice as usize / 8] & 1 << (slice % 8) != 0
    }

    fn set(&mut self, slice: u64, is_in: bool) {
        let byte = &mut self.0[slice as usize / 8];
        *byte = *byte & !(1 << (slice % 8)) | u8::from(is_in) << (slice % 8);
    }
}

impl<'a> Share<'a> {
    pub(super) fn new(access: &'a Access, occasion: Occasion) -> Self {
        let now = access.environment.wall_clock().duration_since(SystemTime::UNIX_EPOCH);
        let since = now.unwrap_or_default().as_secs() as i64 - TIME_STEP;
        let saved = Progress::read(access);
        let before = match saved.filter(|_| access.is_writer) {
            Some(saved) => saved,
            // A reader saves nothing, so it would always look at the same share.
            None => {
                let start = access.environment.random() as u64;
                let (since, paid_until, postponed) = (i64::MIN, i64::MIN, Slices::NONE);
                let new = Progress { since, paid_until, next_slice: 0, next_entry: 0, postponed };
                Progress { next_slice: start, next_entry: start, ..saved.unwrap_or(new) }
            }
        };
        let paid_until = before.paid_until.min(since);
        let before = Progress { since: before.since.min(since), paid_until, ..before };
        // A backup waits for its inventory, so that leaves what is due to the others.
        let paid_until = if occasion <= Occasion::Use { paid_until } else { since };
        let after = Progress { since, paid_until, ..before };
        Self { access, occasion, before, after, is_large: false }
    }

    /// The log entries to look for among `all`, which is not empty.
    pub(super) fn entries(&mut self, all: RangeInclusive<u64>) -> io::Result<Vec<Ids>> {
        let (first, last, count) = (*all.start(), *all.end(), all.end() - all.start() + 1);
        let start = Some(self.before.next_entry).filter(|it| all.contains(it));
        let start = start.unwrap_or(first + self.before.next_entry % count);
        let end = last.min(start.saturating_add(self.size(count) - 1));
        self.after.next_entry = if end == last { first } else { end + 1 };
        self.is_large = true;
        // An entry is lost only with both its files, and either may be the one that went last.
        let mut chosen = Vec::new();
        for kind in [ObjectKind::LogEntry, ObjectKind::SpareLogEntry] {
            let (missing, changed) = self.changed(kind, first.into()..=last.into())?;
            let within = |ids: Ids| *ids.start().max(&first.into())..=*ids.end().min(&last.into());
            for folders in [missing, changed] {
                chosen.extend(folders.into_iter().take(CHANGED_LOG_FOLDERS).map(within));
            }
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
        let end = start + SLICES.min(self.size(count).div_ceil(in_a_slice));
        self.after.next_slice = end % SLICES;
        self.is_large = true;
        let (missing, changed) = self.changed(ObjectKind::Container, 0..=u128::MAX)?;
        let slice_of = |ids: &Ids| (ids.start() >> SLICE_BITS) as u64;
        let waiting = &mut self.after.postponed;
        changed.iter().for_each(|ids| waiting.set(slice_of(ids), true));
        // A missing folder has no names to list, so all of those are taken.
        let mut chosen: Vec<_> = (start..end).map(|it| it % SLICES).collect();
        chosen.extend(missing.iter().map(slice_of));
        chosen.iter().for_each(|&slice| waiting.set(slice, false));

        let names = changes.saturating_mul(NAMES_A_CHANGE).saturating_add(2 * USUAL_SHARE);
        let most = chosen.len() as u64 + (names / in_a_slice).max(LEAST_CHANGED_FOLDERS);
        // Of the postponed ones, those that the round would reach last come first.
        let postponed = (end..start + SLICES).rev().map(|it| it % SLICES);
        for slice in changed.iter().map(slice_of).chain(postponed) {
            if waiting.has(slice) && (chosen.len() as u64) < most {
                waiting.set(slice, false);
                chosen.push(slice);
            }
        }
        let firsts = chosen.into_iter().map(|slice| u128::from(slice) << SLICE_BITS);
        Ok(joined(firsts.map(|first| first..=first | ((1 << SLICE_BITS) - 1)).collect()))
    }

    /// Notes that the inventory has looked for every container of a large store.
    pub(super) fn note_all_covered(&mut self) {
        (self.after.postponed, self.after.paid_until) = (Slices::NONE, self.after.since);
        self.is_large = true;
    }

    /// Has the next inventory go on from here. It is not synced, since a loss only repeats work.
    pub(super) fn save(&self) {
        let Progress { since, paid_until, next_slice, next_entry, postponed } = self.after;
        let numbers = [since as u64, paid_until as u64, next_slice, next_entry];
        let mut bytes = [numbers.map(u64::to_le_bytes).as_flattened(), &postponed.0].concat();
        append_checksum(0, &mut bytes);
        let path = self.access.index_folder().join(PROGRESS_FILE);
        if self.access.is_writer
            && self.is_large
            && let Err(error) = self.access.files.write(&path, &bytes)
        {
            tracing::debug!(%error, "cannot save how far the inventories have got");
        }
    }

    fn size(&self, count: u64) -> u64 {
        let least = if self.occasion == Occasion::Watch { BACKGROUND_SHARE } else { USUAL_SHARE };
        let seconds = self.after.paid_until.abs_diff(self.before.paid_until);
        least.max(count.saturating_mul(seconds.min(ROUND_SECONDS)).div_ceil(ROUND_SECONDS))
    }

    /// The folders that are missing, and those that have changed.
    fn changed(&self, kind: ObjectKind, ids: Ids) -> io::Result<(Vec<Ids>, Vec<Ids>)> {
        let Access { files, dir, is_bucket, .. } = self.access;
        match is_bucket {
            true => Ok(Default::default()),
            false => changed_folders(&**files, dir, kind, ids, self.before.since),
        }
    }
}

impl Progress {
    fn read(access: &Access) -> Option<Self> {
        let bytes = access.files.read(&access.index_folder().join(PROGRESS_FILE), 0, 1024).ok()?;
        let mut fields = Fields(strip_checksum(0, &bytes)?);
        let (since, paid_until) = (fields.u64()? as i64, fields.u64()? as i64);
        let (next_slice, next_entry) = (fields.u64()?, fields.u64()?);
        let postponed = Slices(fields.0.try_into().ok()?);
        Some(Self { since, paid_until, next_slice, next_entry, postponed })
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
