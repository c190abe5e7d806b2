//! Puts containers into stripes, and replaces stripes that no longer give what the setting asks.
//!
//! New stripes are written first, then those that they replace are deleted, then the containers
//! that were removed, and then the notes of that. A crash in between leaves only what the next survey does again.

use std::{cmp::Reverse, collections::HashSet, mem, sync::atomic::Ordering::SeqCst};

use super::{
    CheckRoom, Striping,
    format::{self, Description, SHORT_STRIPES, STRIPES, Stripe},
    removals::Noted,
};
use crate::{Error, Health, ObjectId, ObjectKind, Objects, envelope::Restored};

/// A survey holds this many ids of containers at a time, and reads the stripes' tails for each lot.
const SURVEYED_AT_ONCE: usize = 1 << 21;
/// Containers are grouped by size among this many, since parity is as long as the longest member.
const SORTED_AT_ONCE: usize = 1 << 16;
/// A store that is told to hurry still covers this many new containers.
const COVERED_IN_A_HURRY: usize = 128;

/// What a renewal covers.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Scope {
    /// As many of the queued containers as fill whole stripes.
    FullStripes,
    /// All the queued containers.
    Queue,
    /// Every container, after checking every stripe.
    Survey,
}

impl Objects {
    pub(super) fn renew_stripes(&self, scope: Scope, room: CheckRoom) -> Result<(), Error> {
        if scope == Scope::Survey {
            // Beforehand, so that a change meanwhile asks for another.
            self.stripes.is_surveyed.store(true, SeqCst);
        }
        let renewed = self.striping().and_then(|striping| {
            let mut queue = self.stripes.queue.lock();
            let Striping::On { containers, .. } = striping else {
                queue.clear();
                drop(queue);
                return if scope == Scope::Survey { self.discard_all_stripes() } else { Ok(()) };
            };
            if self.stripes.is_by_default.load(SeqCst) {
                queue.clear();
            }
            let width = usize::from(containers);
            let count =
                queue.len() - if scope == Scope::FullStripes { queue.len() % width } else { 0 };
            let queued: Vec<_> = queue.drain(..count).collect();
            drop(queue);
            if queued.is_empty() && scope != Scope::Survey {
                return Ok(());
            }
            let (removed, (members, stale, covered)) =
                (self.finished_removals()?, Default::default());
            Renewal {
                objects: self,
                striping,
                width,
                scope,
                room,
                removed,
                members,
                stale,
                covered,
            }
            .run(queued)
        });
        renewed.inspect_err(|_| self.stripes.is_surveyed.store(false, SeqCst))
    }
}

struct Renewal<'a> {
    objects: &'a Objects,
    striping: Striping,
    width: usize,
    scope: Scope,
    room: CheckRoom<'a>,
    removed: Noted,
    /// Of the stripe that is being filled.
    members: Vec<Restored>,
    /// What to delete at the end, greatest id first until the short ones are added.
    stale: Vec<Stripe>,
    covered: usize,
}

/// Stale stripes that have lost more than they can rebuild. They stay until those containers are
/// removed, since putting one file back may bring back the others.
#[derive(Default)]
struct Kept {
    stripes: HashSet<u128>,
    /// Their members that were removed.
    removed: HashSet<ObjectId>,
}

impl Renewal<'_> {
    fn run(mut self, queued: Vec<ObjectId>) -> Result<(), Error> {
        let mut kept = Kept::default();
        if self.scope == Scope::Survey {
            // The listing must show them.
            queued.iter().for_each(|&id| self.objects.wait_for(format::container(id)));
            kept = self.find_stale()?;
            self.cover_the_rest()?;
        } else {
            self.cover(&queued)?;
        }
        if self.scope != Scope::FullStripes {
            self.merge_short()?;
        }
        self.write()?;
        let mut replaced = self.stale.iter().filter(|stripe| !kept.stripes.contains(&stripe.id));
        replaced.try_for_each(|&stripe| self.discard(stripe))?;
        if self.scope == Scope::Survey {
            self.objects.delete_noted(&self.removed, |id| !kept.removed.contains(id))?;
            if kept.removed.is_empty() {
                self.objects.drop_notes(&self.removed)?;
            }
            if !self.objects.stripes.is_by_default.load(SeqCst) {
                self.objects.store_striping(self.striping)?;
            }
        }
        Ok(())
    }

    fn find_stale(&mut self) -> Result<Kept, Error> {
        let mut kept = Kept::default();
        for stripe in self.objects.stripes_in(STRIPES) {
            self.check_hurry()?;
            let stripe = stripe?;
            let Some(description) = self.objects.describe(&stripe)? else {
                self.discard(stripe)?;
                continue;
            };
            let (mut gone, mut has_removed, mut has_lost) = (0, false, false);
            for &member in &description.members {
                let is_there = self.objects.file_size(format::container(member))?.is_some();
                if self.removed.has(member) {
                    (gone, has_removed) = (gone + usize::from(!is_there), true);
                } else if !is_there {
                    self.objects.note_holder(member, stripe);
                    if !self.bring_back(member)? {
                        // Another stripe may name it too, and have enough left.
                        self.objects.stripes.holders.lock().remove(&member);
                        has_lost = true;
                    }
                }
            }
            if gone >= stripe.parity().count().min(description.members.len()) {
                // It can rebuild nothing, and a full disk needs its space for the new ones.
                self.discard(stripe)?;
            } else if has_removed || has_lost || !self.is_as_set(stripe, &description) {
                self.stale.push(stripe);
                if has_lost {
                    kept.stripes.insert(stripe.id);
                    kept.removed
                        .extend(description.members.iter().filter(|&&id| self.removed.has(id)));
                }
            }
        }
        Ok(kept)
    }

    /// Says whether a missing container is there again.
    fn bring_back(&self, member: ObjectId) -> Result<bool, Error> {
        let name = format::container(member);
        let health = self.objects.examine(name, true)?.health;
        match health {
            Health::Mended => tracing::warn!(object = %name, "rebuilt a lost container"),
            // Going on could delete the only stripe that still has it.
            Health::Mendable => return Err(Error::Damaged("a lost container cannot be written")),
            Health::Missing if !self.objects.noted_removals()?.has(member) => tracing::error!(
                object = %name,
                "a container is lost, and its stripe cannot rebuild it"
            ),
            _ => {}
        }
        Ok(health != Health::Missing)
    }

    fn is_as_set(&self, stripe: Stripe, description: &Description) -> bool {
        description.striping == self.striping && stripe.parity().count() == description.parity()
    }

    /// Covers every container that is in no stripe, or only in a stale one.
    fn cover_the_rest(&mut self) -> Result<(), Error> {
        let mut below = None;
        loop {
            let listed = self.objects.list(ObjectKind::Container, below, SURVEYED_AT_ONCE)?;
            let mut is_covered = vec![false; listed.len()];
            let mut mark = |id: &ObjectId| {
                if let Ok(place) = listed.binary_search_by(|other| id.cmp(other)) {
                    is_covered[place] = true;
                }
            };
            // These came meanwhile, and have their turn later.
            self.objects.stripes.queue.lock().iter().for_each(&mut mark);
            for stripe in self.objects.stripes_in(STRIPES) {
                self.check_hurry()?;
                let stripe = stripe?;
                if !self.is_stale(stripe)
                    && let Some(description) = self.objects.describe(&stripe)?
                {
                    description.members.iter().for_each(&mut mark);
                }
            }
            for (ids, is_covered) in
                listed.chunks(SORTED_AT_ONCE).zip(is_covered.chunks(SORTED_AT_ONCE))
            {
                let bare = ids.iter().zip(is_covered).filter(|(_, is_covered)| !**is_covered);
                self.cover(&bare.map(|(id, _)| *id).collect::<Vec<_>>())?;
            }
            match listed.get(SURVEYED_AT_ONCE - 1) {
                Some(&last) => below = Some(last),
                None => return Ok(()),
            }
        }
    }

    fn is_stale(&self, stripe: Stripe) -> bool {
        self.stale.binary_search_by(|other| stripe.id.cmp(&other.id)).is_ok()
    }

    /// Leaves at most one short stripe, since each costs as much parity as a full one.
    fn merge_short(&mut self) -> Result<(), Error> {
        let mut short = self.objects.stripes_in(SHORT_STRIPES).collect::<Result<Vec<_>, _>>()?;
        short.retain(|&stripe| !self.is_stale(stripe));
        if short.len() + self.members.len().min(1) < 2 {
            return Ok(());
        }
        let mut members = Vec::new();
        for stripe in short {
            let its = self.objects.describe(&stripe)?.map(|it| it.members).unwrap_or_default();
            let is_there =
                |&id| matches!(self.objects.file_size(format::container(id)), Ok(Some(_)));
            // What becomes of any other is for a survey to say.
            if its.iter().all(is_there) {
                members.extend(its);
                self.stale.push(stripe);
            }
        }
        members.sort_unstable();
        members.dedup();
        self.cover(&members)
    }

    fn cover(&mut self, containers: &[ObjectId]) -> Result<(), Error> {
        let mut sized = Vec::new();
        for &id in containers.iter().filter(|&&id| !self.removed.has(id)) {
            let size = self.objects.file_size(format::container(id))?;
            sized.extend(size.map(|size| (Reverse(size), id)));
        }
        sized.sort_unstable();
        for (_, id) in sized {
            self.check_hurry()?;
            if self.members.iter().any(|member| member.header.name.id == id) {
                continue;
            }
            // What is damaged is mended now, while its old stripe is still there.
            let found = self.objects.examine(format::container(id), true)?;
            self.members.extend(found.object.filter(Restored::is_whole));
            self.covered += 1;
            if self.members.len() == self.width {
                self.write()?;
            }
        }
        Ok(())
    }

    fn write(&mut self) -> Result<(), Error> {
        if self.members.is_empty() {
            return Ok(());
        }
        (self.room)()?;
        let written = self.objects.write_stripe(self.striping, mem::take(&mut self.members));
        self.objects.stripes.holders.lock().clear();
        written
    }

    fn discard(&self, stripe: Stripe) -> Result<(), Error> {
        let discarded = self.objects.discard_stripe(stripe);
        self.objects.stripes.holders.lock().clear();
        discarded
    }

    fn check_hurry(&self) -> Result<(), Error> {
        let is_long = self.scope == Scope::Survey || self.covered >= COVERED_IN_A_HURRY;
        if is_long && self.objects.stripes.is_hurried.load(SeqCst) {
            return Err(Error::closed());
        }
        Ok(())
    }
}
