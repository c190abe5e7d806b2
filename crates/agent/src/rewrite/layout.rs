//! Where the content that stays is in the old snapshot, and where it goes in the new one.

use std::ops::Range;

/// The longest chunk, and so the most that small files which share one can span.
const MAX_CHUNK_BYTES: u64 = 1 << 16;

/// Content that stays, with no gap in it.
#[derive(Clone, Debug, PartialEq, Eq)]
struct Run {
    range: Range<u64>,
    /// How many of its first bytes belong to small files.
    small_head: u64,
    /// How many of its last bytes do.
    small_tail: u64,
    /// Where it starts in the new snapshot.
    moved_to: u64,
}

impl Run {
    fn len(&self) -> u64 {
        self.range.end - self.range.start
    }

    /// Takes in `next`, if that starts within this run or directly after it.
    fn absorb(&mut self, next: &Self) -> bool {
        if !(self.range.start..=self.range.end).contains(&next.range.start) {
            return false;
        }
        if next.range.end > self.range.end {
            let added = next.range.end - self.range.end;
            if self.small_head == self.len() {
                self.small_head += next.small_head.min(added);
            }
            let is_all_small = next.small_tail == next.len();
            self.small_tail = if is_all_small { self.small_tail + added } else { next.small_tail };
            self.range.end = next.range.end;
        }
        true
    }
}

/// How one range of the old snapshot gets into the new one.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Step {
    Copy(Range<u64>),
    /// These small files may share a chunk with something that is removed. A copy could keep all of
    /// that chunk in the store, so they are fetched and sent as a new one.
    Resend(Range<u64>),
}

/// Only content that an entry points at stays. A snapshot may hold more, such as the first reading
/// of a file that then changed, and that may be the very secret.
#[derive(Default)]
pub(super) struct Layout(Vec<Run>);

impl Layout {
    /// Keeps a file's content. Files may come in any order, and more than once.
    pub(super) fn keep(&mut self, range: Range<u64>, is_small: bool) {
        let small = if is_small { range.end - range.start } else { 0 };
        let run = Run { range, small_head: small, small_tail: small, moved_to: 0 };
        if !run.range.is_empty() && !self.0.last_mut().is_some_and(|last| last.absorb(&run)) {
            self.0.push(run);
        }
    }

    /// Closes the gaps. Call it after the last [`Self::keep`], and before the methods below.
    pub(super) fn close_gaps(&mut self) {
        self.0.sort_by_key(|run| run.range.start);
        self.0.dedup_by(|next, run| run.absorb(next));
        let mut position = 0;
        for run in &mut self.0 {
            run.moved_to = position;
            position += run.len();
        }
    }

    /// Where an offset of the old snapshot is in the new one.
    pub(super) fn moved(&self, offset: u64) -> u64 {
        let before = &self.0[..self.0.partition_point(|run| run.range.start <= offset)];
        before.last().map_or(0, |run| run.moved_to + offset.min(run.range.end) - run.range.start)
    }

    /// The steps that make the new content out of the old, which has `content_len` bytes.
    pub(super) fn steps(&self, content_len: u64) -> impl Iterator<Item = Step> + '_ {
        let steps = self.0.iter().flat_map(move |run| {
            let margin =
                |small: u64, is_at_gap| if is_at_gap { small.min(MAX_CHUNK_BYTES) } else { 0 };
            let Range { start, end } = run.range;
            let head_end = start + margin(run.small_head, start > 0);
            let tail_start = head_end.max(end - margin(run.small_tail, end < content_len));
            [
                Step::Resend(start..head_end),
                Step::Copy(head_end..tail_start),
                Step::Resend(tail_start..end),
            ]
        });
        steps.filter(|(Step::Copy(range) | Step::Resend(range))| !range.is_empty())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_small_files_beside_a_gap_are_sent_again() {
        let mut layout = Layout::default();
        let files = [(9000..9010, true), (0..10, true), (10..5000, false), (5000..5020, true)];
        for (range, is_small) in files.into_iter().chain([(5030..5040, true), (10..5000, false)]) {
            layout.keep(range, is_small);
        }
        layout.keep(5040..9000, false);
        layout.close_gaps();
        let steps = [
            Step::Copy(0..5000),
            Step::Resend(5000..5020),
            Step::Resend(5030..5040),
            Step::Copy(5040..9010),
        ];
        assert_eq!(layout.steps(9010).collect::<Vec<_>>(), steps);
        assert_eq!(
            [0, 5000, 5025, 5030, 9000].map(|at| layout.moved(at)),
            [0, 5000, 5020, 5020, 8990]
        );
    }

    #[test]
    fn no_more_than_a_chunk_is_sent_on_each_side() {
        let mut layout = Layout::default();
        (1..1000).for_each(|index| layout.keep(index * 1000..(index + 1) * 1000, true));
        layout.close_gaps();
        let steps = [
            Step::Resend(1000..66_536),
            Step::Copy(66_536..934_464),
            Step::Resend(934_464..1_000_000),
        ];
        assert_eq!(layout.steps(1_000_001).collect::<Vec<_>>(), steps);
    }
}
