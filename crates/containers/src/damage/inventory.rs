//! An inventory notices objects that the log names and the storage lacks.
//!
//! Nothing else would, since a missing file is in no listing and fails only the read that needs it.
//! An inventory lists the storage, and reads the summaries of the log entries since the last one.

use std::{
    cmp::Ordering,
    collections::BTreeMap,
    ops::RangeInclusive,
    time::{Duration, Instant},
};

use super::{
    expected::{Expected, ExpectedList, ExpectedWriter, Presence},
    suspects::{Suspect, Suspects},
};
use crate::{Error, LogSummary, ObjectId, ObjectKind, ObjectName, Objects, Span, access::Access};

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
/// About so many containers of a folder, picked at random, are also checked for their length.
const MEASURED: u64 = 256;

/// Why an inventory is wanted.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Occasion {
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
}

struct Taken {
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
    /// The log is known to have reached this entry, so it is damaged if it ends earlier.
    pub(super) last_known_entry: u64,
}

impl Schedule {
    /// Takes an inventory if one is due, and says whether one was.
    pub(super) fn take_if_due(&mut self, inventory: &Inventory<'_>, occasion: Occasion) -> bool {
        self.is_watched |= occasion == Occasion::Watch;
        let pause = |Taken { took, objects, .. }: &Taken| {
            let is_small = objects.is_some_and(|it| it <= SMALL_STORE_OBJECTS);
            match occasion {
                Occasion::Use | Occasion::Watch
                    if inventory.access.is_bucket && self.is_watched =>
                {
                    objects.map_or(AFTER_FAILURE, |_| BUCKET_INTERVAL)
                }
                Occasion::Use if is_small && !inventory.access.is_bucket => Duration::ZERO,
                Occasion::Deleting if is_small => Duration::ZERO,
                Occasion::Use | Occasion::Deleting => *took * PAUSE_FACTOR,
                Occasion::Watch => {
                    (*took * PAUSE_FACTOR).clamp(*FOLDER_INTERVAL.start(), *FOLDER_INTERVAL.end())
                }
            }
        };
        if self
            .last
            .as_ref()
            .is_some_and(|last| inventory.access.environment.since(last.ended) < pause(last))
        {
            return false;
        }
        let start = inventory.access.environment.now();
        let objects = inventory.count().inspect_err(|error| {
            tracing::warn!(%error, "cannot compare the store's files with its log");
        });
        let objects = objects.ok();
        self.last = Some(Taken {
            ended: inventory.access.environment.now(),
            took: inventory.access.environment.since(start),
            objects,
        });
        true
    }

    /// Makes the next one due at once.
    pub(super) fn make_due(&mut self) {
        self.last = None;
    }
}

impl Inventory<'_> {
    /// Notes what is missing, and returns how many objects it has looked for.
    fn count(&self) -> Result<u64, Error> {
        let head = self.head()?;
        if head == 0 {
            return Ok(0);
        }
        let mut base = None;
        let counted = self.summary(head).and_then(|last| {
            base = Some(last.base());
            let entries = self.count_log_and_keys(last.base().max(1)..=head)?;
            Ok(entries + self.count_containers(&last)?)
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

    fn summary(&self, number: u64) -> Result<LogSummary, Error> {
        let name = ObjectName::numbered(ObjectKind::LogEntry, number);
        let summary = LogSummary::parse(number, &self.objects.read(name, Span::Whole)?);
        summary.ok_or(Error::Damaged("a log entry has no summary"))
    }

    /// Fails with `NotFound` unless all these log entries and a key header are there.
    fn count_log_and_keys(&self, entries: RangeInclusive<u64>) -> Result<u64, Error> {
        let headers = self.objects.list(ObjectKind::KeyHeader, Some(ObjectId(u128::MAX)), 1)?;
        headers.first().ok_or(Error::NotFound)?;
        let (first, mut below) = (u128::from(*entries.start()), u128::from(*entries.end()) + 1);
        while below > first {
            let wanted = (below - first).min(LISTED_AT_ONCE as u128);
            let ids =
                self.objects.list(ObjectKind::LogEntry, Some(ObjectId(below)), wanted as usize)?;
            below -= wanted;
            if ids.len() as u128 != wanted || ids.last() != Some(&ObjectId(below)) {
                return Err(Error::NotFound);
            }
        }
        Ok(entries.end() - entries.start() + 1)
    }

    /// Goes through the expected containers and the listing side by side, from the greatest id
    /// down.
    fn count_containers(&self, last: &LogSummary) -> Result<u64, Error> {
        let base = last.base();
        let is_of_this_log = |saved: &ExpectedList| {
            (base.max(1)..=last.number).contains(&saved.entry)
                && self.summary(saved.entry).is_ok_and(|summary| summary.digest == saved.digest)
        };
        let mut saved = ExpectedList::open(&*self.access.files, &self.access.index_folder())
            .filter(is_of_this_log);
        let (first, restated_base) = match &saved {
            Some(saved) => (saved.entry + 1, None),
            None => (base.max(1), Some(base)),
        };
        let mut comparison = Comparison {
            inventory: self,
            listing: Listing { objects: self.objects, page: Vec::new(), below: Some(None) },
            expected: saved.as_ref().map_or(0, |saved| saved.count),
            followed: last.number,
            retired_since: Vec::new(),
            out: self
                .access
                .is_writer
                .then(|| {
                    ExpectedWriter::new(
                        self.access.files.clone(),
                        &self.access.index_folder(),
                        last,
                    )
                    .ok()
                })
                .flatten(),
            has_changed: first <= last.number,
            looked_for: 0,
            random: self.access.environment.generator(),
        };
        let mut next_top = Some(u128::MAX);
        while let Some(top) = next_top {
            let (mut changes, floor) = self.changes(first..=last.number, restated_base, top)?;
            comparison.expected += changes.len() as u64;
            loop {
                let change = changes.last_key_value().map(|(&id, _)| id);
                let listed = saved.as_ref().and_then(|saved| saved.next).map(|it| it.id);
                let Some(id) = change.max(listed.filter(|id| id.0 >= floor)) else { break };
                let known = match saved.as_mut().filter(|_| listed == Some(id)) {
                    Some(saved) => saved.take()?,
                    None => None,
                };
                if changes.remove(&id) != Some(false) {
                    comparison
                        .look_for(known.unwrap_or(Expected { id, presence: Presence::Whole }))?;
                }
            }
            next_top = floor.checked_sub(1);
        }
        if let Some(out) = comparison.out.filter(|_| comparison.has_changed)
            && let Err(error) = out.finish()
        {
            tracing::debug!(%error, "cannot save the list of containers, so the next inventory takes longer");
        }
        Ok(comparison.looked_for)
    }

    /// For each container that `entries` add or retire, whether it is still needed after them. To
    /// bound the memory, this covers only the ids from `top` down to the second value returned.
    fn changes(
        &self,
        entries: RangeInclusive<u64>,
        restated_base: Option<u64>,
        top: u128,
    ) -> Result<(BTreeMap<ObjectId, bool>, u128), Error> {
        let (mut changes, mut floor) = (BTreeMap::new(), 0);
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

/// One pass that looks for each expected container in the listing.
struct Comparison<'a> {
    inventory: &'a Inventory<'a>,
    listing: Listing<'a>,
    /// Roughly how many containers are expected.
    expected: u64,
    /// The last log entry that has been read.
    followed: u64,
    /// The containers that log entries have retired since the inventory began.
    retired_since: Vec<ObjectId>,
    /// It is absent if the new list cannot be saved.
    out: Option<ExpectedWriter>,
    has_changed: bool,
    looked_for: u64,
    random: fastrand::Rng,
}

impl Comparison<'_> {
    fn look_for(&mut self, Expected { id, presence: known }: Expected) -> Result<(), Error> {
        let (name, Inventory { objects, suspects, access, .. }) =
            (ObjectName::container(id), self.inventory);
        let is_measured = known != Presence::Whole
            || (!access.is_bucket && self.random.u64(..=self.expected) <= MEASURED);
        let found = match self.listing.has(id)? {
            false => Presence::Gone,
            true if is_measured && objects.is_truncated(name) => Presence::Short,
            true => Presence::Whole,
        };
        let is_noted = match found.cmp(&known) {
            Ordering::Less => suspects.note(Suspect::Healable),
            Ordering::Greater if !self.was_retired(id)? => {
                tracing::warn!("container {:032x} is missing or cut short", id.0);
                objects.reader().forget(name);
                suspects.note(Suspect::Container(id))
            }
            _ => false,
        };
        // Unless the note is durable, the next inventory has to find the same again.
        let presence = if is_noted { found } else { known };
        self.has_changed |= is_noted;
        self.looked_for += 1;
        self.out.take_if(|out| out.push(Expected { id, presence }).is_err());
        Ok(())
    }

    /// Whether a missing container was deleted on purpose. The entry that retires a container is
    /// durable before the deletion, so if there is one, it can be read by now.
    fn was_retired(&mut self, id: ObjectId) -> Result<bool, Error> {
        loop {
            match self.inventory.summary(self.followed + 1) {
                Ok(summary) => self.retired_since.extend(summary.retired()),
                Err(Error::NotFound) => return Ok(self.retired_since.contains(&id)),
                Err(error) => return Err(error),
            }
            self.followed += 1;
        }
    }
}

/// The containers that the storage has, from the greatest id down.
struct Listing<'a> {
    objects: &'a Objects,
    /// The greatest id comes last.
    page: Vec<ObjectId>,
    /// Where the next page starts. It is absent after the last page.
    below: Option<Option<ObjectId>>,
}

impl Listing<'_> {
    /// Ids must be asked for in descending order.
    fn has(&mut self, id: ObjectId) -> Result<bool, Error> {
        loop {
            while self.page.pop_if(|listed| *listed > id).is_some() {}
            let (None, Some(below)) = (self.page.last(), self.below) else {
                return Ok(self.page.last() == Some(&id));
            };
            self.page = self.objects.list(ObjectKind::Container, below, LISTED_AT_ONCE)?;
            self.below = self.page.get(LISTED_AT_ONCE - 1).map(|&last| Some(last));
            self.page.reverse();
        }
    }
}
