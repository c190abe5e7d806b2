//! Chooses the share of a copy that one run verifies.
//!
//! Container ids are random, so an arc of the ring of ids is that share of the containers. Each run
//! takes the arc after the last run's, as long as the time since then calls for.

use std::time::{Duration, SystemTime};

use sealstore_containers::{ObjectId, ObjectKind};

use crate::{error::Result, progress::Progress, side::Side};

/// A run makes up for no longer a pause than this, which bounds what it reads.
const LONGEST_PAUSE: Duration = Duration::from_secs(7 * 24 * 3600);
/// However soon it follows the last, a run goes on until it has this many containers, or has one
/// and has covered the least arc. So a small copy is covered in few runs.
const LEAST_CONTAINERS: usize = 16;
const LEAST_ARC: u64 = u64::MAX / 16;
const LISTED_AT_ONCE: usize = 1000;
/// Multiplying by 2⁶⁴ over the golden ratio spreads the numbers of log entries evenly over the ring.
const SPREAD: u64 = 0x9e37_79b9_7f4a_7c15;

/// An arc of the ring, which runs downwards.
pub(crate) struct Share {
    /// The upper half of the greatest id in it.
    from: u64,
    /// How far below that it reaches.
    reach: u64,
    second: u64,
    /// Its containers in the copy.
    pub(crate) in_copy: Vec<ObjectId>,
    /// Those that only the source has. The copy may have lost them.
    pub(crate) only_in_source: Vec<ObjectId>,
}

impl Share {
    /// The next share, if all is to be covered once in each `period`.
    pub(crate) fn next(source: &Side, copy: &Side, period: Duration) -> Result<Self> {
        let progress = Progress::of(copy)?;
        let now = copy.environment.wall_clock().duration_since(SystemTime::UNIX_EPOCH);
        let second = now.unwrap_or_default().as_secs();
        let pause = progress.verified_at.map_or(0, |at| second.saturating_sub(at));
        let due = (u128::from(pause.min(LONGEST_PAUSE.as_secs())) << 64)
            / u128::from(period.as_secs().max(1));
        let (from, due) = (progress.verified_to, u64::try_from(due).unwrap_or(u64::MAX));

        let (mut in_copy, mut reach) = (Vec::new(), u64::MAX);
        walk(copy, from, |id, distance| {
            let has_enough =
                in_copy.len() >= LEAST_CONTAINERS || (distance > LEAST_ARC && !in_copy.is_empty());
            if distance > due && has_enough {
                reach = distance - 1;
                return false;
            }
            in_copy.push(id);
            true
        })?;
        in_copy.sort_unstable();
        let mut only_in_source = Vec::new();
        walk(source, from, |id, distance| {
            let is_in_arc = distance <= reach;
            only_in_source.extend((is_in_arc && in_copy.binary_search(&id).is_err()).then_some(id));
            is_in_arc
        })?;
        Ok(Self { from, reach, second, in_copy, only_in_source })
    }

    pub(crate) fn has_entry(&self, number: u64) -> bool {
        self.from.wrapping_sub(number.wrapping_mul(SPREAD)) <= self.reach
    }

    /// Lets the next run go on after this share.
    pub(crate) fn finish(&self, copy: &Side) -> Result<()> {
        Progress::change(copy, |progress| {
            progress.verified_to = self.from.wrapping_sub(self.reach).wrapping_sub(1);
            progress.verified_at = Some(self.second);
        })
    }
}

/// Visits the containers once round the ring, with how far below `from` each is, for as long as
/// `visit` returns true.
fn walk(side: &Side, from: u64, mut visit: impl FnMut(ObjectId, u64) -> bool) -> Result<()> {
    let start = from.checked_add(1).map(|above| ObjectId(u128::from(above) << 64));
    for (mut below, has_wrapped) in [(start, false), (None, true)] {
        loop {
            let ids = side.list(ObjectKind::Container, below, LISTED_AT_ONCE)?;
            for &id in &ids {
                let place = (id.0 >> 64) as u64;
                if (has_wrapped && place <= from) || !visit(id, from.wrapping_sub(place)) {
                    return Ok(());
                }
            }
            below = ids.last().copied();
            if ids.len() < LISTED_AT_ONCE {
                break;
            }
        }
    }
    Ok(())
}
