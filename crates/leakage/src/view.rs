//! The measures of leakage.

use std::{cmp::Reverse, ops::Range};

/// One of the distinct chunks that were sent, counted from 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ChunkNumber(pub usize);

/// How often the host saw each of some items, such as tags, beside the truth.
#[derive(Clone, Debug)]
pub struct View {
    /// How often each chunk was sent.
    sent: Vec<u64>,
    /// The chunk behind each item and how often it was seen, most often first.
    seen: Vec<(ChunkNumber, u64)>,
}

impl View {
    /// `sent` says how often each chunk was sent. `seen` has the chunk behind each item, and how
    /// often that item was seen; items that were never seen, or are no such chunk, are left out.
    pub fn new(sent: Vec<u64>, seen: impl IntoIterator<Item = (ChunkNumber, u64)>) -> Self {
        let counts = |&(ChunkNumber(chunk), times): &_| chunk < sent.len() && times > 0;
        let mut seen: Vec<_> = seen.into_iter().filter(counts).collect();
        seen.sort_unstable_by_key(|&(_, times)| Reverse(times));
        Self { sent, seen }
    }

    /// The view of a host that sees every reference to every chunk.
    pub fn unprotected(&self) -> Self {
        Self::new(self.sent.clone(), (0..).map(ChunkNumber).zip(self.sent.iter().copied()))
    }

    /// How often each item was seen, most often first.
    pub fn frequencies(&self) -> impl ExactSizeIterator<Item = u64> {
        self.seen.iter().map(|&(_, times)| times)
    }

    /// The number of distinct chunks that were sent.
    pub fn chunks(&self) -> usize {
        self.sent.len()
    }

    /// The Kullback-Leibler divergence of the frequencies from uniform ones, in bits.
    pub fn divergence(&self) -> f64 {
        let (items, total) = (self.seen.len() as f64, self.frequencies().sum::<u64>() as f64);
        let term = |times: u64| times as f64 / total * (times as f64 * items / total).log2();
        self.frequencies().map(term).fold(0.0, |sum, term| sum + term).max(0.0)
    }

    /// The 1/α of (α, δ)-privacy: each item is one of at least this many whose frequencies are
    /// within `delta` of its own.
    pub fn crowd(&self, delta: u64) -> usize {
        let around = |times| within(&self.seen, |&(_, times)| times, times, delta).len();
        self.frequencies().map(around).min().unwrap_or(0)
    }

    /// How many chunks a host identifies that knows how often each was sent, and matches items to
    /// chunks by rank. It breaks ties at random, and this is the mean over all ways to do so.
    pub fn identified(&self) -> f64 {
        let mut ranked = self.sent.clone();
        ranked.sort_unstable_by_key(|&times| Reverse(times));
        let chance = |&(ChunkNumber(chunk), times): &_| {
            let item = within(&self.seen, |&(_, times)| times, times, 0);
            let chunk = within(&ranked, |&times| times, self.sent[chunk], 0);
            let shared = item.end.min(chunk.end).saturating_sub(item.start.max(chunk.start));
            shared as f64 / item.len() as f64 / chunk.len() as f64
        };
        self.seen.iter().map(chance).fold(0.0, |sum, chance| sum + chance)
    }
}

/// The ranks in a falling list whose frequency is within `delta` of `times`.
fn within<T>(falling: &[T], frequency: fn(&T) -> u64, times: u64, delta: u64) -> Range<usize> {
    let (least, most) = (times.saturating_sub(delta), times.saturating_add(delta));
    falling.partition_point(|it| frequency(it) > most)
        ..falling.partition_point(|it| frequency(it) >= least)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn view(sent: &[u64], seen: &[(usize, u64)]) -> View {
        View::new(sent.into(), seen.iter().map(|&(chunk, times)| (ChunkNumber(chunk), times)))
    }

    #[test]
    fn distinct_frequencies_give_every_chunk_away() {
        let plain = view(&[1, 4, 2, 9], &[]).unprotected();
        assert_eq!(plain.identified(), 4.0);
        assert_eq!([0, 1, 5, 8].map(|delta| plain.crowd(delta)), [1, 1, 2, 4]);
    }

    #[test]
    fn even_frequencies_leave_one_lucky_guess() {
        let even = view(&[1, 4, 2, 9], &[(0, 1), (1, 1), (2, 1), (3, 1)]);
        assert_eq!((even.divergence(), even.crowd(0), even.identified()), (0.0, 4, 1.0));
    }

    #[test]
    fn a_hidden_favourite_shifts_every_rank() {
        assert_eq!(view(&[9, 4, 2], &[(1, 4), (2, 2)]).identified(), 0.0);
    }

    #[test]
    fn two_copies_of_a_chunk_identify_it_at_most_once() {
        assert_eq!(view(&[6, 1], &[(0, 3), (0, 3), (1, 1)]).identified(), 1.0);
    }

    #[test]
    fn divergence_is_the_entropy_that_is_missing() {
        // The entropy of 1/2, 1/4, 1/8 and 1/8 is 1.75 of 2 bits.
        assert_eq!(view(&[4, 2, 1, 1], &[]).unprotected().divergence(), 0.25);
    }

    #[test]
    fn nothing_seen_gives_nothing_away() {
        let none = view(&[3], &[(0, 0), (7, 1)]);
        assert_eq!((none.divergence(), none.crowd(0), none.identified()), (0.0, 0, 0.0));
    }
}
