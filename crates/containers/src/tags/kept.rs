//! Which containers a merge keeps, in under two bits for each.
//!
//! A container's *position* is its place in the container tables of the merged runs, joined.

use std::{io, sync::Arc};

use super::run::Run;
use crate::{Error, ObjectId};

/// Pruning rewrites the whole index, so it waits until one in this many of its containers is gone.
const PRUNE_SHARE: u64 = 32;
/// An index with more containers than this is first judged by a sample of `SAMPLED`.
const SAMPLED_ABOVE: u64 = 8 << 10;
const SAMPLED: u64 = 512;
/// The container tables are read once for each page of the listing.
const LISTED_AT_ONCE: usize = 1 << 21;
const READ_AT_ONCE: u32 = 1 << 14;

/// The containers that the store has.
pub(crate) trait Existing {
    /// Up to `limit` ids that are less than `below`, greatest first.
    fn list(&self, below: Option<ObjectId>, limit: usize) -> Result<Vec<ObjectId>, Error>;

    fn has(&self, id: ObjectId) -> Result<bool, Error>;
}

/// They are sorted, greatest first.
impl Existing for Vec<ObjectId> {
    fn list(&self, below: Option<ObjectId>, limit: usize) -> Result<Vec<ObjectId>, Error> {
        let is_below = |id: &&ObjectId| below.is_none_or(|below| **id < below);
        Ok(self.iter().filter(is_below).take(limit).copied().collect())
    }

    fn has(&self, id: ObjectId) -> Result<bool, Error> {
        Ok(self.binary_search_by(|other| id.cmp(other)).is_ok())
    }
}

pub(super) enum Kept {
    All,
    /// For each 64 positions, a bit for each that is kept, and how many before them are.
    Some(Vec<(u64, u32)>),
}

impl Kept {
    /// The containers of `runs` that exist, if so many are gone that pruning is worth it.
    pub(super) fn existing(
        runs: &[Arc<Run>],
        existing: &dyn Existing,
        random: &mut fastrand::Rng,
    ) -> Result<Option<Self>, Error> {
        let named: u64 = runs.iter().map(|run| u64::from(run.shape.containers)).sum();
        if named == 0 || named > u32::MAX.into() {
            return Ok(None);
        }
        // The sample has to show clearly more, or a store near the limit would be listed every day.
        if named > SAMPLED_ABOVE
            && gone_in_sample(runs, named, existing, random)? <= 2 * SAMPLED / PRUNE_SHARE
        {
            return Ok(None);
        }
        let mut words = vec![(0u64, 0); named.div_ceil(64) as usize];
        let mut below = None;
        loop {
            let page = existing.list(below, LISTED_AT_ONCE)?;
            visit_containers(runs, |position, id| {
                let is_listed = page.binary_search_by(|other| id.cmp(other)).is_ok();
                words[position as usize / 64].0 |= u64::from(is_listed) << (position % 64);
                Ok(())
            })?;
            match page.get(LISTED_AT_ONCE - 1) {
                Some(&last) => below = Some(last),
                None => break,
            }
        }
        let mut kept = 0;
        for (bits, before) in &mut words {
            (*before, kept) = (kept, kept + bits.count_ones());
        }
        Ok((named - u64::from(kept) > named / PRUNE_SHARE).then_some(Self::Some(words)))
    }

    /// The container's place in the merged run, if it is kept.
    pub(super) fn new_place(&self, position: u32) -> Option<u32> {
        let Self::Some(words) = self else { return Some(position) };
        let (&(bits, before), bit) = (words.get(position as usize / 64)?, 1 << (position % 64));
        (bits & bit != 0).then(|| before + (bits & (bit - 1)).count_ones())
    }
}

/// Passes each container of `runs` to `visit`, with its position.
pub(super) fn visit_containers(
    runs: &[Arc<Run>],
    mut visit: impl FnMut(u32, ObjectId) -> io::Result<()>,
) -> io::Result<()> {
    let mut position = 0;
    for run in runs {
        for first in (0..run.shape.containers).step_by(READ_AT_ONCE as usize) {
            let places = first..run.shape.containers.min(first.saturating_add(READ_AT_ONCE));
            for id in run.read_containers(places).inspect_err(|error| run.mark_damaged(error))? {
                visit(position, id)?;
                position += 1;
            }
        }
    }
    Ok(())
}

fn gone_in_sample(
    runs: &[Arc<Run>],
    named: u64,
    existing: &dyn Existing,
    random: &mut fastrand::Rng,
) -> Result<u64, Error> {
    let mut gone = 0;
    for _ in 0..SAMPLED {
        let mut place = random.u64(..named) as u32;
        for run in runs {
            if place < run.shape.containers {
                let read = run.read_containers(place..place + 1);
                for id in read.inspect_err(|error| run.mark_damaged(error))? {
                    gone += u64::from(!existing.has(id)?);
                }
                break;
            }
            place -= run.shape.containers;
        }
    }
    Ok(gone)
}
