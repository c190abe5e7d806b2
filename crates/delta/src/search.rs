//! Finds the parts of a target that the base also has.

use alloc::vec::Vec;

use crate::compare::{common_prefix, common_suffix, equal_bytes, window};
use crate::index::{Index, KEY_LEN, STRIDE};

/// This soon after a match, a few equal bytes in line with it are enough to resume it.
const NEAR: usize = 16;
const RESUME_LEN: usize = 4;

/// The scan speeds up each time it has passed this many bytes without a match.
const SPEED_UP_BYTES: usize = 256;

/// A match in line is given up only for one that reaches this much further.
const JUMP_GAIN: usize = 16;

/// A match of this length is taken without looking for a better one.
const LONG_ENOUGH: usize = 256;

/// The most matches resumed in a row without a look elsewhere.
const RECHECK: usize = 16;

/// The least that a step takes besides its new bytes.
const STEP_COST: usize = 2;

/// Bytes that the target and the base share.
#[derive(Clone, Copy, Default)]
pub(crate) struct Match {
    pub(crate) target: usize,
    pub(crate) base: usize,
    pub(crate) len: usize,
}

impl Match {
    pub(crate) fn target_end(&self) -> usize {
        self.target + self.len
    }

    pub(crate) fn base_end(&self) -> usize {
        self.base + self.len
    }
}

/// One pass over a target.
pub(crate) struct Search<'a> {
    base: &'a [u8],
    target: &'a [u8],
    index: &'a Index,
    matches: &'a mut Vec<Match>,
    /// The sum of the lengths of `matches`.
    matched: usize,
}

impl<'a> Search<'a> {
    pub(crate) fn new(
        base: &'a [u8],
        target: &'a [u8],
        index: &'a Index,
        matches: &'a mut Vec<Match>,
    ) -> Self {
        matches.clear();
        Self { base, target, index, matches, matched: 0 }
    }

    /// Collects matches in the target's order. `None` once a delta of `limit` bytes is out of reach.
    pub(crate) fn run(mut self, limit: usize) -> Option<()> {
        let mut last = Match::default();
        let mut resumed = 0_usize;
        loop {
            let spent = last.target_end() - self.matched + STEP_COST * self.matches.len();
            let left = limit.checked_sub(spent)?;
            let next = if let Some(in_line) = self.resume(last) {
                // Records of one layout resemble each other even when the wrong ones are lined up.
                // So look elsewhere too, less and less often as that proves fruitless.
                resumed += 1;
                if resumed.is_power_of_two() || resumed.is_multiple_of(RECHECK) {
                    self.improve(in_line, last.target_end().saturating_sub(STRIDE - 1), JUMP_GAIN)
                } else {
                    in_line
                }
            } else if let Some(found) = self.scan(last, left) {
                found
            } else {
                return (self.target.len() - self.matched <= limit).then_some(());
            };
            if next.base + last.target != next.target + last.base {
                resumed = 0;
            }
            last = self.accept(next);
        }
    }

    /// Looks just past a change made in place: the commonest edit, and the cheapest to store.
    fn resume(&self, last: Match) -> Option<Match> {
        let (target, base) = (&self.target[last.target_end()..], &self.base[last.base_end()..]);
        let gap = match target.first_chunk().zip(base.first_chunk()) {
            Some((target, base)) => {
                let equal = equal_bytes(target, base);
                let starts =
                    (0..RESUME_LEN).fold(u32::MAX, |starts, shift| starts & equal >> shift);
                starts.trailing_zeros() as usize
            }
            None => target
                .windows(RESUME_LEN)
                .zip(base.windows(RESUME_LEN))
                .position(|(a, b)| a == b)?,
        };
        (gap <= NEAR).then(|| self.match_at(last.target_end() + gap, last.base_end() + gap))
    }

    /// Looks for a match anywhere in the base, within about `budget` bytes of `last`.
    fn scan(&self, last: Match, budget: usize) -> Option<Match> {
        // The scan may be well inside a match before it notices.
        let max_gap = budget.saturating_add(budget / 4 + SPEED_UP_BYTES);
        let mut gap = 0;
        while gap < max_gap {
            let at = last.target_end() + gap;
            let key = window::<KEY_LEN>(self.target, at)?;
            let in_line = last.base_end() + gap;
            if window::<8>(self.base, in_line) == key.first_chunk() {
                return Some(self.improve(self.match_at(at, in_line), at, JUMP_GAIN));
            }
            if let Some(found) = self.index.find(self.base, key) {
                return Some(self.improve(self.match_at(at, found), at + 1, 0));
            }
            // An odd step meets an indexed position within `STRIDE` steps.
            gap += (gap / SPEED_UP_BYTES).min(STRIDE) * 2 + 1;
        }
        None
    }

    /// Swaps a short match for one near `from` that reaches more than `gain` bytes further.
    fn improve(&self, mut best: Match, from: usize, gain: usize) -> Match {
        let mut to_beat = best.target_end() + gain;
        for at in from..from + STRIDE {
            let Some(key) = window(self.target, at).filter(|_| best.len < LONG_ENOUGH) else {
                break;
            };
            if let Some(found) = self.index.find(self.base, key) {
                let other = self.match_at(at, found);
                if other.target_end() > to_beat {
                    (best, to_beat) = (other, other.target_end());
                }
            }
        }
        best
    }

    #[inline(always)]
    fn match_at(&self, target: usize, base: usize) -> Match {
        Match { target, base, len: common_prefix(&self.target[target..], &self.base[base..]) }
    }

    /// Grows a match backwards and keeps it. Earlier ones that it covers were false starts.
    fn accept(&mut self, found: Match) -> Match {
        // Looking back no further than a multiple of the progress made keeps the pass linear.
        let done = self.matches.last().map_or(0, Match::target_end);
        let floor = done.min(found.target).saturating_sub(4 * found.len);
        let behind = common_suffix(&self.target[floor..found.target], &self.base[..found.base]);
        let mut start = found.target - behind;

        let is_covered = |old: &mut Match| old.target + RESUME_LEN > start;
        while let Some(covered) = self.matches.pop_if(is_covered) {
            self.matched -= covered.len;
        }
        start = start.max(self.matches.last().map_or(0, Match::target_end));
        let len = found.target_end() - start;
        let grown = Match { target: start, base: found.base_end() - len, len };
        self.matched += len;
        self.matches.push(grown);
        grown
    }
}
