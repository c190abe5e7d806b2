//! The census: notices objects that the log names and the storage lacks.
//!
//! Nothing else would, since a missing file is in no listing and fails only the read that needs it.
//! A census takes listings, and the outlines of the log entries since the last one.

mod roster;

use std::{
    cmp::Ordering,
    collections::BTreeMap,
    ops::RangeInclusive,
    path::Path,
    time::{Duration, Instant},
};

use self::roster::{Member, Presence, Roster, RosterWriter};
use crate::{
    Error, ObjectId, ObjectKind, ObjectName, Objects, Span,
    environment::Environment,
    outline::{self, Link},
    suspects::{Suspect, Suspects},
};

/// With at most so many containers and log entries, a census of a folder costs next to nothing.
const SMALL_STORE_OBJECTS: u64 = 512;
/// Any other is followed by a rest of this many times as long as it took.
const REST: u32 = 100;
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

/// Why a census is wanted.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Occasion {
    /// Something is about to rely on the store being whole.
    Use,
    /// Likewise, and snapshots would be lost if it were not.
    Deleting,
    /// A daemon looks every few seconds whether one is due.
    Watch,
}

/// What one opening of a store remembers between censuses.
#[derive(Default)]
pub(crate) struct Census {
    last: Option<Taken>,
    is_watched: bool,
}

struct Taken {
    ended: Instant,
    took: Duration,
    /// Absent if it has failed.
    objects: Option<u64>,
}

/// What a census looks at.
pub(crate) struct Site<'a> {
    pub(crate) environment: &'a dyn Environment,
    pub(crate) objects: &'a Objects,
    pub(crate) suspects: &'a Suspects,
    /// Where the roster lies.
    pub(crate) index: &'a Path,
    /// Only a writer keeps the roster.
    pub(crate) is_writer: bool,
    pub(crate) is_bucket: bool,
    /// The last log entry that this process has made, or that its core has applied. The log
    /// cannot end before it.
    pub(crate) last_known: u64,
}

impl Census {
    /// Takes a census if one is due, and says whether one was.
    pub(crate) fn take_if_due(&mut self, site: &Site<'_>, occasion: Occasion) -> bool {
        self.is_watched |= occasion == Occasion::Watch;
        let rest = |Taken { took, objects, .. }: &Taken| {
            let is_small = objects.is_some_and(|it| it <= SMALL_STORE_OBJECTS);
            match occasion {
                Occasion::Use | Occasion::Watch if site.is_bucket && self.is_watched => {
                    objects.map_or(AFTER_FAILURE, |_| BUCKET_INTERVAL)
                }
                Occasion::Use if is_small && !site.is_bucket => Duration::ZERO,
                Occasion::Deleting if is_small => Duration::ZERO,
                Occasion::Use | Occasion::Deleting => *took * REST,
                Occasion::Watch => {
                    (*took * REST).clamp(*FOLDER_INTERVAL.start(), *FOLDER_INTERVAL.end())
                }
            }
        };
        if self.last.as_ref().is_some_and(|last| site.environment.since(last.ended) < rest(last)) {
            return false;
        }
        let start = site.environment.now();
        let objects = site.count().inspect_err(|error| {
            tracing::warn!(%error, "cannot compare the store's files with its log");
        });
        let objects = objects.ok();
        self.last = Some(Taken {
            ended: site.environment.now(),
            took: site.environment.since(start),
            objects,
        });
        true
    }

    /// Makes the next one due at once.
    pub(crate) fn hasten(&mut self) {
        self.last = None;
    }
}

impl Site<'_> {
    /// Notes what is missing, and returns how many objects it has looked for.
    fn count(&self) -> Result<u64, Error> {
        let head = self.head()?;
        if head == 0 {
            return Ok(0);
        }
        let mut base = None;
        let counted = self.link(head).and_then(|last| {
            base = Some(last.outline.base);
            let entries = self.count_records(last.outline.base.max(1)..=head)?;
            Ok(entries + self.count_containers(&last)?)
        });
        match counted {
            Err(error) if error.is_loss() => {
                // A writer may have shortened the log meanwhile.
                let has_moved = |last: Link| base.is_some_and(|base| base != last.outline.base);
                if !self.suspects.has(Suspect::Records)
                    && !self.link(self.head()?).is_ok_and(has_moved)
                {
                    tracing::error!("the store has lost a log entry or its key header");
                    self.suspects.note(Suspect::Records);
                }
                Ok(0)
            }
            counted => counted,
        }
    }

    fn head(&self) -> Result<u64, Error> {
        let newest = self.objects.list(ObjectKind::LogEntry, Some(ObjectId(u64::MAX.into())), 1)?;
        Ok(newest.first().map_or(0, |id| id.0 as u64).max(self.last_known))
    }

    fn link(&self, number: u64) -> Result<Link, Error> {
        let name = ObjectName { kind: ObjectKind::LogEntry, id: ObjectId(number.into()) };
        let link = Link::parse(number, &self.objects.read(name, Span::Whole)?);
        link.ok_or(Error::Damaged("a log entry has no outline"))
    }

    /// Fails with a loss unless these entries are all there, and a key header.
    fn count_records(&self, entries: RangeInclusive<u64>) -> Result<u64, Error> {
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

    /// Goes through the roster and the listing side by side, from the greatest id down.
    fn count_containers(&self, last: &Link) -> Result<u64, Error> {
        let base = last.outline.base;
        let is_of_this_log = |roster: &Roster| {
            (base.max(1)..=last.number).contains(&roster.entry)
                && self.link(roster.entry).is_ok_and(|link| link.digest == roster.digest)
        };
        let mut roster =
            Roster::open(&*self.environment.files(), self.index).filter(is_of_this_log);
        let (first, restated_base) = match &roster {
            Some(roster) => (roster.entry + 1, None),
            None => (base.max(1), Some(base)),
        };
        let mut tally = Tally {
            site: self,
            listing: Listing { objects: self.objects, page: Vec::new(), below: Some(None) },
            expected: roster.as_ref().map_or(0, |roster| roster.members),
            followed: last.number,
            retired_since: Vec::new(),
            out: self
                .is_writer
                .then(|| RosterWriter::new(self.environment.files(), self.index, last).ok())
                .flatten(),
            has_changed: first <= last.number,
            members: 0,
            random: self.environment.generator(),
        };
        let mut ceiling = Some(u128::MAX);
        while let Some(top) = ceiling {
            let (mut changes, floor) = self.changes(first..=last.number, restated_base, top)?;
            tally.expected += changes.len() as u64;
            loop {
                let change = changes.last_key_value().map(|(&id, _)| id);
                let listed = roster.as_ref().and_then(|roster| roster.next).map(|it| it.id);
                let Some(id) = change.max(listed.filter(|id| id.0 >= floor)) else { break };
                let known = match roster.as_mut().filter(|_| listed == Some(id)) {
                    Some(roster) => roster.take()?,
                    None => None,
                };
                if changes.remove(&id) != Some(false) {
                    tally.look_for(known.unwrap_or(Member { id, presence: Presence::Whole }))?;
                }
            }
            ceiling = floor.checked_sub(1);
        }
        if let Some(out) = tally.out.filter(|_| tally.has_changed)
            && let Err(error) = out.finish()
        {
            tracing::debug!(%error, "cannot save the roster, so the next census takes longer");
        }
        Ok(tally.members)
    }

    /// Whether `entries` leave each container in force, for ids from `top` down to the second
    /// value.
    fn changes(
        &self,
        entries: RangeInclusive<u64>,
        restated_base: Option<u64>,
        top: u128,
    ) -> Result<(BTreeMap<ObjectId, bool>, u128), Error> {
        let (mut changes, mut floor) = (BTreeMap::new(), 0);
        for number in entries {
            let link = self.link(number)?;
            let named = link.named(restated_base).map(|id| (id, true));
            for (id, is_in_force) in
                named.chain(outline::ids(&link.outline.retired).map(|id| (id, false)))
            {
                changes.extend((floor..=top).contains(&id.0).then_some((id, is_in_force)));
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

/// One pass over the containers that are in force.
struct Tally<'a> {
    site: &'a Site<'a>,
    listing: Listing<'a>,
    /// Roughly how many there are.
    expected: u64,
    /// What the entries after the census began, and up to this one, have retired.
    followed: u64,
    retired_since: Vec<ObjectId>,
    /// Absent if the roster cannot be saved.
    out: Option<RosterWriter>,
    has_changed: bool,
    members: u64,
    random: fastrand::Rng,
}

impl Tally<'_> {
    fn look_for(&mut self, Member { id, presence: known }: Member) -> Result<(), Error> {
        let (name, Site { objects, suspects, is_bucket, .. }) =
            (ObjectName { kind: ObjectKind::Container, id }, self.site);
        let is_measured = known != Presence::Whole
            || (!is_bucket && self.random.u64(..=self.expected) <= MEASURED);
        let found = match self.listing.has(id)? {
            false => Presence::Gone,
            true if is_measured && objects.is_short(name) => Presence::Short,
            true => Presence::Whole,
        };
        let is_noted = match found.cmp(&known) {
            Ordering::Less => suspects.note(Suspect::Healable),
            Ordering::Greater if !self.was_retired(id)? => {
                tracing::warn!("container {:032x} is missing or cut short", id.0);
                objects.forget(name);
                suspects.note(Suspect::Container(id))
            }
            _ => false,
        };
        // Unless the note is durable, the next census has to find the same again.
        let presence = if is_noted { found } else { known };
        self.has_changed |= is_noted;
        self.members += 1;
        self.out.take_if(|out| out.push(Member { id, presence }).is_err());
        Ok(())
    }

    /// An entry is durable before what it retires is deleted, so by now it shows.
    fn was_retired(&mut self, id: ObjectId) -> Result<bool, Error> {
        loop {
            match self.site.link(self.followed + 1) {
                Ok(link) => self.retired_since.extend(outline::ids(&link.outline.retired)),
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
    /// The greatest is last.
    page: Vec<ObjectId>,
    /// Where the next page starts; absent after the last.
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
