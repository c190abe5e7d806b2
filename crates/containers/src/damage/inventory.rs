//! An inventory notices objects that the log names and the storage lacks.
//!
//! Nothing else would, since a missing file is in no listing and fails only the read that needs it.
//! An inventory lists the storage, and reads the summaries of the log entries since the last one.
//! In a large store it covers only a [`Share`], unless it is the first or follows a repair.

use std::{
    ops::RangeInclusive,
    time::{Duration, Instant},
};

use super::{
    comparison::Comparison,
    expected::{Changes, ExpectedList, ExpectedWriter, expected_in},
    share::{Ids, Share},
    suspects::{Suspect, Suspects},
};
use crate::{
    Error, LogSummary, ObjectId, ObjectKind, ObjectName, Objects, Span, access::Access,
    storage::has_small_folders,
};

/// With at most so many containers and log entries, an inventory of a folder costs next to nothing.
const SMALL_STORE_OBJECTS: u64 = 512;
/// After any other inventory, the next waits this many times as long as that one took.
const PAUSE_FACTOR: u32 = 100;
const FOLDER_INTERVAL: RangeInclusive<Duration> =
    Duration::from_secs(10)..=Duration::from_secs(1800);
/// Listing a bucket costs money.
const BUCKET_INTERVAL: Duration = Duration::from_secs(20 * 3600);
const AFTER_FAILURE: Duration = Duration::from_secs(300);
const LISTED_AT_ONCE: usize = 1 << 20;
/// Beyond this many, the new entries are read again for each range of ids.
const CHANGES_AT_ONCE: usize = 1 << 20;

/// Why an inventory is wanted. One for an earlier occasion puts off none for a later.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Occasion {
    /// A command begins that may only look at the store or at its policy.
    Glance,
    /// Something is about to rely on the store being whole.
    Use,
    /// Something is about to delete data, and would lose snapshots if the store were not whole.
    Deleting,
    /// A daemon looks every few seconds whether one is due.
    Watch,
}

/// Decides when an inventory is due.
#[derive(Default)]
pub(super) struct Schedule {
    last: Option<Taken>,
    is_watched: bool,
    /// The next has to cover all of the store, however large.
    needs_all: bool,
}

struct Taken {
    occasion: Occasion,
    ended: Instant,
    took: Duration,
    /// How many objects it looked for. It is absent if the inventory failed.
    objects: Option<u64>,
}

/// One comparison of the storage with the log.
pub(super) struct Inventory<'a> {
    pub(super) access: &'a Access,
    pub(super) objects: &'a Objects,
    pub(super) suspects: &'a Suspects,
    pub(super) occasion: Occasion,
    /// The log is known to have reached this entry, so it is damaged if it ends earlier.
    pub(super) last_known_entry: u64,
    /// Of more containers or log entries than this, a share will do.
    pub(super) large_above: u64,
}

impl Schedule {
    /// Takes an inventory if one is due, and says whether one was.
    pub(super) fn take_if_due(&mut self, inventory: &Inventory<'_>) -> bool {
        let occasion = inventory.occasion;
        self.is_watched |= occasion == Occasion::Watch;
        let pause = |Taken { took, objects, .. }: &Taken| {
            let is_small = objects.is_some_and(|it| it <= SMALL_STORE_OBJECTS);
            match occasion {
                Occasion::Use | Occasion::Watch
                    if inventory.access.is_bucket && self.is_watched =>
                {
                    objects.map_or(AFTER_FAILURE, |_| BUCKET_INTERVAL)
                }
                Occasion::Glance | Occasion::Use if is_small && !inventory.access.is_bucket => {
                    Duration::ZERO
                }
                Occasion::Deleting if is_small => Duration::ZERO,
                Occasion::Glance | Occasion::Use | Occasion::Deleting => *took * PAUSE_FACTOR,
                Occasion::Watch => {
                    (*took * PAUSE_FACTOR).clamp(*FOLDER_INTERVAL.start(), *FOLDER_INTERVAL.end())
                }
            }
        };
        // A daemon's watch does all that any occasion asks for, so there the clock alone decides.
        let last = self.last.as_ref().filter(|it| it.occasion >= occasion || self.is_watched);
        if last.is_some_and(|last| inventory.access.environment.since(last.ended) < pause(last)) {
            return false;
        }
        let start = inventory.access.environment.now();
        let objects = inventory.count(self.needs_all).inspect_err(|error| {
            tracing::warn!(%error, "cannot compare the store's files with its log");
        });
        let objects = objects.ok();
        self.needs_all &= objects.is_none();
        self.last = Some(Taken {
            occasion,
            ended: inventory.access.environment.now(),
            took: inventory.access.environment.since(start),
            objects,
        });
        true
    }

    /// Makes the next one due at once, and has it cover everything.
    pub(super) fn make_due(&mut self) {
        (self.last, self.needs_all) = (None, true);
    }
}

impl Inventory<'_> {
    /// Notes what is missing, and returns how many objects it has looked for. It covers all of
    /// a large store only if it `needs_all`.
    fn count(&self, needs_all: bool) -> Result<u64, Error> {
        let head = self.head()?;
        if head == 0 {
            return Ok(0);
        }
        let mut base = None;
        let counted = self.summary(head).and_then(|last| {
            base = Some(last.base());
            let mut share = (!needs_all).then(|| Share::new(self.access, self.occasion));
            let entries = self.count_log_and_keys(last.base().max(1)..=head, share.as_mut())?;
            let containers = self.count_containers(&last, share.as_mut())?;
            share.iter().for_each(Share::save);
            Ok(entries + containers)
        });
        match counted {
            Err(error) if error.is_loss() => {
                // A writer may have shortened the log meanwhile.
                let has_moved = |last: LogSummary| base.is_some_and(|base| base != last.base());
                if !self.suspects.has(Suspect::LogOrKeys)
                    && !self.summary(self.head()?).is_ok_and(has_moved)
                {
                    tracing::error!("the store has lost a log entry or its key header");
                    self.suspects.note(Suspect::LogOrKeys);
                }
                Ok(0)
            }
            counted => counted,
        }
    }

    fn head(&self) -> Result<u64, Error> {
        let newest = self.objects.list(ObjectKind::LogEntry, Some(ObjectId(u64::MAX.into())), 1)?;
        Ok(newest.first().map_or(0, |id| id.0 as u64).max(self.last_known_entry))
    }

    pub(super) fn summary(&self, number: u64) -> Result<LogSummary, Error> {
        let name = ObjectName::numbered(ObjectKind::LogEntry, number);
        let summary = LogSummary::parse(number, &self.objects.read(name, Span::Whole)?);
        summary.ok_or(Error::Damaged("a log entry has no summary"))
    }

    /// Fails with `NotFound` unless these log entries and a key header are there.
    fn count_log_and_keys(
        &self,
        entries: RangeInclusive<u64>,
        share: Option<&mut Share>,
    ) -> Result<u64, Error> {
        let headers = self.objects.list(ObjectKind::KeyHeader, Some(ObjectId(u128::MAX)), 1)?;
        headers.first().ok_or(Error::NotFound)?;
        let count = entries.end() - entries.start() + 1;
        let chosen = match share.filter(|_| count > self.large_above) {
            Some(share) => share.entries(entries)?,
            None => vec![(*entries.start()).into()..=(*entries.end()).into()],
        };
        chosen.iter().try_for_each(|ids| self.find_entries(ids)).map(|()| count)
    }

    fn find_entries(&self, entries: &Ids) -> Result<(), Error> {
        let (first, mut below) = (*entries.start(), entries.end() + 1);
        while below > first {
            let wanted = (below - first).min(LISTED_AT_ONCE as u128);
            let ids =
                self.objects.list(ObjectKind::LogEntry, Some(ObjectId(below)), wanted as usize)?;
            below -= wanted;
            if ids.len() as u128 != wanted || ids.last() != Some(&ObjectId(below)) {
                return Err(Error::NotFound);
            }
        }
        Ok(())
    }

    fn count_containers(
        &self,
        last: &LogSummary,
        mut share: Option<&mut Share>,
    ) -> Result<u64, Error> {
        let is_of_this_log = |saved: &ExpectedList| {
            (last.base().max(1)..=last.number).contains(&saved.entry)
                && self.summary(saved.entry).is_ok_and(|summary| summary.digest == saved.digest)
        };
        let mut saved = ExpectedList::open(self.access).filter(is_of_this_log);
        let Access { files, dir, is_bucket, .. } = self.access;
        if let (Some(list), Some(share)) = (&saved, &mut share)
            && list.count > self.large_above
            && (*is_bucket || has_small_folders(&**files, dir))
        {
            let counted = self.compare_share(last, list, share);
            if saved.take_if(|list| list.is_damaged()).is_none() {
                return counted;
            }
        }
        let mut counted = self.compare_all(last, saved.as_ref());
        if saved.is_some_and(|list| list.is_damaged()) {
            counted = self.compare_all(last, None);
        }
        if let (Ok(count), Some(share)) = (&counted, share)
            && *count > self.large_above
        {
            share.note_all_covered();
        }
        counted
    }

    /// Looks for every expected container, and saves a new list of them.
    fn compare_all(&self, last: &LogSummary, saved: Option<&ExpectedList>) -> Result<u64, Error> {
        let (first, restated_base) = match saved {
            Some(saved) => (saved.entry + 1, None),
            None => (last.base().max(1), Some(last.base())),
        };
        let mut comparison = Comparison::new(self, saved.map_or(0, |it| it.count), last.number);
        let mut out =
            self.access.is_writer.then(|| ExpectedWriter::new(self.access).ok()).flatten();
        let (mut has_changed, mut count) = (first <= last.number, 0);
        let mut next_top = Some(u128::MAX);
        while let Some(top) = next_top {
            let (changes, floor) = self.changes(first..=last.number, restated_base, top)?;
            comparison.expected += changes.len() as u64;
            comparison.run(expected_in(saved, &changes, floor..=top), |container, is_news| {
                (has_changed, count) = (has_changed || is_news, count + 1);
                out.take_if(|out| out.push(container).is_err());
            })?;
            next_top = floor.checked_sub(1);
        }
        report_unsaved(out.filter(|_| has_changed).map_or(Ok(()), |out| out.finish(last)));
        Ok(count)
    }

    /// Looks for a share of the expected containers, and adds what has changed to their list.
    fn compare_share(
        &self,
        last: &LogSummary,
        saved: &ExpectedList,
        share: &mut Share,
    ) -> Result<u64, Error> {
        let (changes, 0) = self.changes(saved.entry + 1..=last.number, None, u128::MAX)? else {
            return self.compare_all(last, Some(saved));
        };
        let chosen = share.containers(saved.count, changes.len() as u64)?;
        let part: f64 = chosen.iter().map(|ids| (ids.end() - ids.start()) as f64).sum();
        let expected = (part / u128::MAX as f64 * saved.count as f64) as u64;
        let (mut comparison, mut found) =
            (Comparison::new(self, expected, last.number), Vec::new());
        for ids in chosen {
            let containers = expected_in(Some(saved), &changes, ids);
            comparison.run(containers, |it, is_news| found.extend(is_news.then_some(it)))?;
        }
        if self.access.is_writer && (saved.entry < last.number || !found.is_empty()) {
            report_unsaved(saved.advance(last, &changes, &found));
        }
        Ok(saved.count)
    }

    /// For each container that `entries` add or retire, whether it is still needed after them. To
    /// bound the memory, this covers only the ids from `top` down to the second value returned.
    fn changes(
        &self,
        entries: RangeInclusive<u64>,
        restated_base: Option<u64>,
        top: u128,
    ) -> Result<(Changes, u128), Error> {
        let (mut changes, mut floor) = (Changes::new(), 0);
        for number in entries {
            let summary = self.summary(number)?;
            let named = summary.added(restated_base).map(|id| (id, true));
            for (id, is_needed) in named.chain(summary.retired().map(|id| (id, false))) {
                changes.extend((floor..=top).contains(&id.0).then_some((id, is_needed)));
                if changes.len() > CHANGES_AT_ONCE
                    && let Some((least, _)) = changes.pop_first()
                {
                    floor = least.0 + 1;
                }
            }
        }
        Ok((changes, floor))
    }
}

fn report_unsaved(saved: std::io::Result<()>) {
    if let Err(error) = saved {
        tracing::debug!(%error, "cannot save the list of containers, so the next inventory takes longer");
    }
}
