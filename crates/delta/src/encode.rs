//! Turns matches into steps.

use alloc::vec::Vec;
use core::ops::Range;

use crate::format::{self, HEADER_LEN, JUMP, KIND_BITS, MAX_BASE_LEN, PATCH, REPLACE, put_number};
use crate::index::Index;
use crate::search::{Match, Search};

/// A longer change in place is new content rather than a number, and compresses better as it is.
const MAX_PATCH_LEN: usize = 12;

/// Makes deltas. Keep one for each thread: it reuses its memory.
///
/// A delta depends only on the arguments of [`encode`](Self::encode), never on earlier calls.
#[derive(Default)]
pub struct Encoder {
    index: Index,
    matches: Vec<Match>,
    steps: Vec<u8>,
}

impl Encoder {
    /// An encoder that has allocated nothing yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Describes `target` in at most `limit` bytes, by copying from the first 16 MiB of `base`.
    ///
    /// Gives `None` as soon as the part done so far exceeds `limit`, so a low limit saves time.
    pub fn encode(&mut self, base: &[u8], target: &[u8], limit: usize) -> Option<Delta<'_>> {
        let base = &base[..base.len().min(MAX_BASE_LEN)];
        self.index.rebuild(base);
        Search::new(base, target, &self.index, &mut self.matches).run(limit)?;

        let first_copy = self.matches.first().map_or(0, |first| first.base);
        self.write_steps(base, target, first_copy);
        let start = self.matches.iter().map(|found| found.base).min().unwrap_or(0);
        let end = self.matches.iter().map(Match::base_end).max().unwrap_or(0);
        let delta = Delta { steps: &self.steps, first_copy, base_range: start..end };
        (delta.len() <= limit).then_some(delta)
    }

    fn write_steps(&mut self, base: &[u8], target: &[u8], first_copy: usize) {
        let out = &mut self.steps;
        out.clear();
        let mut last = Match { target: 0, base: first_copy, len: 0 };
        for &next in &self.matches {
            write_step(out, base, target, last, next);
            last = next;
        }
        if last.target_end() < target.len() {
            let nothing = Match { target: target.len(), base: last.base_end(), len: 0 };
            write_step(out, base, target, last, nothing);
        }
    }
}

/// Writes the bytes between two matches, and the copy of the second.
fn write_step(out: &mut Vec<u8>, base: &[u8], target: &[u8], last: Match, next: Match) {
    let new = &target[last.target_end()..next.target];
    let head = (new.len() as u64) << KIND_BITS;
    if next.base != last.base_end() + new.len() {
        put_number(out, head | JUMP);
        out.extend_from_slice(new);
        put_number(out, format::zigzag(next.base as i64 - last.base_end() as i64));
    } else if new.len() <= MAX_PATCH_LEN {
        put_number(out, head | PATCH);
        format::put_difference(out, new, &base[last.base_end()..next.base]);
    } else {
        put_number(out, head | REPLACE);
        out.extend_from_slice(new);
    }
    put_number(out, next.len as u64);
}

/// A delta, held by its [`Encoder`] until it is written.
pub struct Delta<'a> {
    steps: &'a [u8],
    first_copy: usize,
    base_range: Range<usize>,
}

impl Delta<'_> {
    /// Exactly how many bytes [`write`](Self::write) appends.
    #[expect(clippy::len_without_is_empty, reason = "a delta is never empty")]
    pub fn len(&self) -> usize {
        HEADER_LEN + self.steps.len()
    }

    /// The span of the base that decoding reads; `0..0` if nothing is copied.
    pub fn base_range(&self) -> Range<usize> {
        self.base_range.clone()
    }

    /// Appends the delta, to be decoded against `base[base_start..]`.
    ///
    /// # Panics
    ///
    /// If `base_start` is past the start of [`base_range`](Self::base_range).
    pub fn write(&self, base_start: usize, out: &mut Vec<u8>) {
        assert!(base_start <= self.base_range.start, "the delta uses bytes before `base_start`");
        out.extend_from_slice(&(self.first_copy - base_start).to_le_bytes()[..HEADER_LEN]);
        out.extend_from_slice(self.steps);
    }
}
