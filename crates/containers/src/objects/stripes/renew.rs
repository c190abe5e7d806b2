//! Puts containers into stripes, and replaces stripes that no longer give what the setting asks.
//!
//! New stripes are written first. Then the stripes that they replace are deleted, then the removed
//! containers, and last their tombstones. So a crash only leaves work that the next scan does
//! again.
//!
//! A stripe with one parity object follows its members as a [`Sum`]. Any other that has to change
//! is made anew from all its members.

use std::{cmp::Reverse, collections::HashSet, io, mem};

use super::{
    backlog::Backlog,
    files::StripeFiles,
    format::{Description, SHORT_STRIPES, STRIPES, Stripe, shard, shard_length},
    members::Members,
    rebuild::Rebuilder,
    sum::Sum,
    tombstones::{Removed, Tombstones},
};
use crate::{
    Error, ObjectId, ObjectKind, ObjectName, Striping,
    envelope::{MAX_FILE_BYTES, Restored},
    erasure,
    objects::{
        files::ObjectFiles,
        mender::{Examined, Health, Mender},
    },
};

/// A scan holds this many ids of containers at a time.
const SCANNED_AT_ONCE: usize = 1 << 21;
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
    /// The containers that wait, and the stripes of those that were removed.
    Changes,
    /// Every container, after checking every stripe.
    Scan,
}

impl Scope {
    /// Whether the stripes lack nothing afterwards.
    pub(super) fn catches_up(self) -> bool {
        matches!(self, Self::Changes | Self::Scan)
    }
}

/// Fails if stripes must not take more of the disk.
pub(crate) type CheckRoom<'a> = &'a dyn Fn() -> io::Result<()>;

/// One pass that writes new stripes and deletes old ones.
pub(super) struct Renewal<'a> {
    pub(super) objects: &'a ObjectFiles,
    pub(super) mender: &'a Mender,
    pub(super) files: &'a StripeFiles,
    pub(super) backlog: &'a Backlog,
    pub(super) tombstones: &'a Tombstones,
    pub(super) rebuilder: &'a Rebuilder,
    pub(super) known_members: &'a Members,
    pub(super) check_room: CheckRoom<'a>,
    pub(super) striping: Striping,
    pub(super) scope: Scope,
    pub(super) removed: Removed,
    /// The containers of the stripe that is being filled.
    pub(super) members: Vec<Restored>,
    /// The stripes to delete at the end. They are sorted, greatest id first, until short stripes
    /// are added.
    pub(super) stale: Vec<Stripe>,
    /// How many containers have been read for new stripes.
    pub(super) covered: usize,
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
    pub(super) fn run(mut self, queued: &[ObjectId]) -> Result<(), Error> {
        let mut kept = Kept::default();
        // A container is queued before its file exists, and would be skipped if it were not there.
        queued.iter().for_each(|&id| self.objects.wait_for(ObjectName::container(id)));
        match self.scope {
            Scope::Scan => {
                kept = self.find_stale(self.files.stripes_in(STRIPES), |_| ())?;
                self.cover_the_rest()?;
            }
            Scope::Changes => kept = self.cover_changes(queued)?,
            Scope::FullStripes | Scope::Queue => self.cover(queued)?,
        }
        if !kept.stripes.is_empty() {
            // Only a scan looks at such a stripe again.
            self.known_members.reset(false);
        }
        if self.scope != Scope::FullStripes {
            self.merge_short()?;
        }
        self.write()?;
        let mut replaced = self.stale.iter().filter(|stripe| !kept.stripes.contains(&stripe.id));
        replaced.try_for_each(|&stripe| self.discard(stripe))?;
        if self.scope.catches_up() {
            self.tombstones.delete_containers(&self.removed, |id| !kept.removed.contains(id))?;
            if kept.removed.is_empty() {
                self.tombstones.discard(&self.removed)?;
            }
        }
        Ok(())
    }

    fn cover_changes(&mut self, queued: &[ObjectId]) -> Result<Kept, Error> {
        let mut ids = Vec::new();
        for &container in self.removed.containers() {
            ids.extend(self.known_members.stripes_of(container)?);
        }
        ids.sort_unstable_by_key(|&id| Reverse(id));
        ids.dedup();
        let (files, waiting) = (self.files, self.known_members.waiting()?);
        let stripes = ids.into_iter().filter_map(|id| files.find(id).transpose());
        let mut uncovered = [&waiting, queued].concat();
        let kept = self.find_stale(stripes, |members| uncovered.extend(members))?;
        uncovered.sort_unstable();
        uncovered.dedup();
        uncovered.chunks(SORTED_AT_ONCE).try_for_each(|ids| self.cover(ids))?;
        self.known_members.set_waiting(&waiting, false);
        Ok(kept)
    }

    /// Goes through `stripes`, greatest id first. `uncover` gets the members of each that has to go.
    fn find_stale(
        &mut self,
        stripes: impl Iterator<Item = Result<Stripe, Error>>,
        mut uncover: impl FnMut(&[ObjectId]),
    ) -> Result<Kept, Error> {
        let (mut kept, mut changed) = (Kept::default(), Vec::new());
        for stripe in stripes {
            self.check_hurry()?;
            let stripe = stripe?;
            let Some(description) = self.files.describe(&stripe)? else {
                if self.scope == Scope::Changes {
                    // Nothing else tells which containers it had.
                    self.backlog.request_scan();
                }
                self.discard(stripe)?;
                continue;
            };
            let (mut gone, mut has_removed, mut has_lost) = (0, false, false);
            for &member in &description.members {
                let is_there = self.objects.size(ObjectName::container(member))?.is_some();
                if self.removed.has(member) {
                    (gone, has_removed) = (gone + usize::from(!is_there), true);
                } else if !is_there {
                    self.rebuilder.remember_stripe(member, stripe);
                    if !self.bring_back(member)? {
                        // Another stripe may name it too, and have enough left.
                        self.rebuilder.forget(member);
                        has_lost = true;
                    }
                }
            }
            if gone >= stripe.parity().count().min(description.members.len()) {
                // This stripe can rebuild nothing, and a full disk needs its space for the new
                // ones.
                uncover(&description.members);
                self.discard(stripe)?;
            } else if has_removed || has_lost || !self.matches_setting(stripe, &description) {
                self.stale.push(stripe);
                if has_removed && !has_lost {
                    changed.push((stripe, description));
                    continue;
                }
                uncover(&description.members);
                if has_lost {
                    kept.stripes.insert(stripe.id);
                    kept.removed
                        .extend(description.members.iter().filter(|&&id| self.removed.has(id)));
                }
            }
        }
        // Writing may delete removed containers for want of room, so it waits until all that was
        // lost has been rebuilt with them.
        for (stripe, description) in changed {
            self.check_hurry()?;
            if !self.take_out_removed(stripe, &description)? {
                uncover(&description.members);
            }
        }
        Ok(kept)
    }

    /// Writes a stripe's successor from its parity and its removed members, and says whether it could.
    fn take_out_removed(&self, stripe: Stripe, description: &Description) -> Result<bool, Error> {
        let (removed, left): (Vec<_>, Vec<_>) =
            description.members.iter().partition(|&&id| self.removed.has(id));
        // A stripe with few members costs as much parity as a full one, so only a quarter may go.
        let is_thin = !stripe.is_short() && 4 * left.len() < 3 * self.striping.containers();
        let (id, reads_less) = (stripe.successor(&removed), removed.len() < left.len());
        // The ids of the removed members may cancel out, which would leave no new name.
        if description.parity() != 1 || is_thin || !reads_less || id == stripe.id {
            return Ok(false);
        }
        // A crash may have left the successor beside this stripe. It must not be written twice.
        if let Some(earlier) = self.files.find(id)? {
            let is_same = self.files.describe(&earlier)?.is_some_and(|it| it.members == left);
            return Ok(is_same && self.matches_setting(earlier, description));
        }
        let Some(mut sum) = self.read_sum(stripe, description)? else { return Ok(false) };
        for member in removed {
            match self.objects.load_whole(ObjectName::container(member))? {
                Some(member) => sum.remove(&member),
                None => return Ok(false),
            }
        }
        let Some(sum) = self.fit(sum)? else { return Ok(false) };
        self.write_stripe(id, sum.members, &[sum.parity]).map(|()| true)
    }

    fn read_sum(&self, stripe: Stripe, description: &Description) -> Result<Option<Sum>, Error> {
        if description.parity() != 1 || !self.matches_setting(stripe, description) {
            return Ok(None);
        }
        let parity = self.files.read_shard(stripe.id, description)?;
        Ok(parity.map(|it| Sum { members: description.members.clone(), parity: it.into() }))
    }

    /// Shortens the parity to its longest member. A member's file is longer than its payload, unless
    /// it was cut short. Then nothing is returned, and making the stripe anew mends that member.
    fn fit(&self, sum: Sum) -> Result<Option<Sum>, Error> {
        let mut longest = 0;
        for &member in &sum.members {
            longest = longest.max(self.objects.size(ObjectName::container(member))?.unwrap_or(0));
        }
        Ok(sum.cut_to(longest.min(MAX_FILE_BYTES as u64) as usize))
    }

    /// Says whether a missing container is there again.
    fn bring_back(&self, member: ObjectId) -> Result<bool, Error> {
        let name = ObjectName::container(member);
        let health = self.mend(member)?.health;
        match health {
            Health::Mended => tracing::warn!(object = %name, "rebuilt a lost container"),
            // Going on could delete the only stripe that still has it.
            Health::Mendable => return Err(Error::Damaged("a lost container cannot be written")),
            Health::Missing if !self.tombstones.load()?.has(member) => tracing::error!(
                object = %name,
                "a container is lost, and its stripe cannot rebuild it"
            ),
            _ => {}
        }
        Ok(health != Health::Missing)
    }

    fn mend(&self, container: ObjectId) -> Result<Examined, Error> {
        self.mender
            .examine(ObjectName::container(container), true, &|id| self.rebuilder.rebuild(id))
    }

    fn matches_setting(&self, stripe: Stripe, description: &Description) -> bool {
        description.striping == self.striping && stripe.parity().count() == description.parity()
    }

    /// Covers every container that is in no stripe, or only in a stale one.
    fn cover_the_rest(&mut self) -> Result<(), Error> {
        let mut below = None;
        loop {
            let listed = self.objects.list(ObjectKind::Container, below, SCANNED_AT_ONCE)?;
            let mut is_covered = vec![false; listed.len()];
            let mut mark = |id: &ObjectId| {
                if let Ok(position) = listed.binary_search_by(|other| id.cmp(other)) {
                    is_covered[position] = true;
                }
            };
            // These were created during the scan, and a later renewal covers them.
            self.backlog.queued().iter().for_each(&mut mark);
            // The first page has recorded all members, which saves reading the stripes for each.
            let are_known = below.is_some() && self.known_members.is_in_use();
            for id in listed.iter().filter(|_| are_known) {
                self.check_hurry()?;
                if !self.known_members.stripes_of(*id)?.is_empty() {
                    mark(id);
                }
            }
            for stripe in self.files.stripes_in(STRIPES).take_while(|_| !are_known) {
                self.check_hurry()?;
                let stripe = stripe?;
                if !self.is_stale(stripe)
                    && let Some(description) = self.files.describe(&stripe)?
                {
                    description.members.iter().for_each(&mut mark);
                    if below.is_none() {
                        self.known_members.set_stripe(stripe.id, &description.members, true);
                    }
                }
            }
            for (ids, is_covered) in
                listed.chunks(SORTED_AT_ONCE).zip(is_covered.chunks(SORTED_AT_ONCE))
            {
                let uncovered = ids.iter().zip(is_covered).filter(|(_, is_covered)| !**is_covered);
                self.cover(&uncovered.map(|(id, _)| *id).collect::<Vec<_>>())?;
            }
            match listed.get(SCANNED_AT_ONCE - 1) {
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
        let mut short = self.files.stripes_in(SHORT_STRIPES).collect::<Result<Vec<_>, _>>()?;
        short.retain(|&stripe| !self.is_stale(stripe));
        if short.len() + self.members.len().min(1) < 2 {
            return Ok(());
        }
        let mut members = Vec::new();
        for &stripe in &short {
            let description = self.files.describe(&stripe)?;
            let its = description.iter().flat_map(|it| &it.members);
            let is_there =
                |&id| matches!(self.objects.size(ObjectName::container(id)), Ok(Some(_)));
            // A stripe that lacks a member is left for a scan, which may rebuild that member.
            if !its.clone().all(is_there) {
                continue;
            }
            self.stale.push(stripe);
            // Several short stripes may have members in common, so they cannot be added up.
            if let ([_], Some(description)) = (&short[..], &description)
                && let Some(sum) = self.read_sum(stripe, description)?
            {
                return self.fill(sum);
            }
            members.extend(its);
        }
        members.sort_unstable();
        members.dedup();
        self.cover(&members)
    }

    /// Adds as many containers to the short stripe as it has room for, the longest first.
    fn fill(&mut self, mut sum: Sum) -> Result<(), Error> {
        self.members.retain(|member| !sum.members.contains(&member.name().id));
        let room = self.striping.containers().saturating_sub(sum.members.len());
        self.members.drain(..room.min(self.members.len())).for_each(|member| sum.add(&member));
        let id = self.files.new_stripe_id(sum.members.len() < self.striping.containers());
        self.write_stripe(id, sum.members, &[sum.parity])
    }

    fn cover(&mut self, containers: &[ObjectId]) -> Result<(), Error> {
        let mut sized = Vec::new();
        for &id in containers.iter().filter(|&&id| !self.removed.has(id)) {
            let size = self.objects.size(ObjectName::container(id))?;
            sized.extend(size.map(|size| (Reverse(size), id)));
        }
        sized.sort_unstable();
        for (_, id) in sized {
            self.check_hurry()?;
            if self.members.iter().any(|member| member.name().id == id) {
                continue;
            }
            // What is damaged is mended now, while its old stripe is still there.
            let found = self.mend(id)?;
            self.members.extend(found.object.filter(Restored::is_whole));
            self.covered += 1;
            if self.members.len() == self.striping.containers() {
                self.write()?;
            }
        }
        Ok(())
    }

    fn write(&mut self) -> Result<(), Error> {
        if self.members.is_empty() {
            return Ok(());
        }
        let members = mem::take(&mut self.members);
        let ids: Vec<_> = members.iter().map(|member| member.name().id).collect();
        let length = shard_length(members.iter().map(|it| it.payload.len()).max().unwrap_or(0));
        let shards: Vec<_> = members.into_iter().map(|member| shard(&member, length)).collect();
        let shards: Vec<_> = shards.iter().map(Vec::as_slice).collect();
        let id = self.files.new_stripe_id(ids.len() < self.striping.containers());
        self.write_stripe(id, ids, &erasure::encode(&shards, self.striping.parity())?)
    }

    fn write_stripe(
        &self,
        id: u128,
        members: Vec<ObjectId>,
        parity: &[Vec<u8>],
    ) -> Result<(), Error> {
        (self.check_room)()?;
        let description = Description { striping: self.striping, members };
        let written = self.files.write(id, &description, parity);
        self.rebuilder.forget_all();
        written.map(|()| self.known_members.set_stripe(id, &description.members, true))
    }

    fn discard(&self, stripe: Stripe) -> Result<(), Error> {
        if self.known_members.is_in_use()
            && let Some(description) = self.files.describe(&stripe)?
        {
            self.known_members.set_stripe(stripe.id, &description.members, false);
        }
        let discarded = self.files.discard(stripe);
        self.rebuilder.forget_all();
        discarded
    }

    fn check_hurry(&self) -> Result<(), Error> {
        let is_long = self.scope.catches_up() || self.covered >= COVERED_IN_A_HURRY;
        if is_long && self.backlog.is_hurried() {
            return Err(Error::closed());
        }
        Ok(())
    }
}
