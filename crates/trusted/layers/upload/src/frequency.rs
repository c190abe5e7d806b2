//! The first phase of deduplication, after "Secure and Lightweight Deduplicated Storage via
//! Shielded Deduplication-Before-Encryption": the most frequent chunks are found inside the core,
//! which spares the host's index and hides from the host how frequent they are.

use alloc::{collections::BTreeSet, vec, vec::Vec};

use hashbrown::HashMap;
use sealstore_format::{ChunkId, Fingerprint};

const ROWS: usize = 4;
const MIN_WIDTH: usize = 1 << 10;
const MAX_WIDTH: usize = 1 << 24;
/// Counts halve after this many chunks for each column, so that old favourites make way.
const AGE_AFTER: usize = 8;

/// A count-min sketch. Fingerprints are uniform already, so their words pick the counters.
struct CountMin {
    counters: Vec<u16>,
    width: usize,
}

impl CountMin {
    /// Where the counters of a fingerprint are, one in each row.
    fn places(&self, fingerprint: &Fingerprint) -> impl Iterator<Item = usize> {
        let width = self.width;
        let words = fingerprint.words().take(ROWS);
        words.enumerate().map(move |(row, word)| row * width + word as usize % width)
    }

    fn estimate(&self, fingerprint: &Fingerprint) -> u16 {
        let counts = self.places(fingerprint).filter_map(|place| self.counters.get(place));
        counts.min().copied().unwrap_or(0)
    }

    fn add(&mut self, fingerprint: &Fingerprint) -> u16 {
        let count = self.estimate(fingerprint).saturating_add(1);
        for place in self.places(fingerprint).collect::<Vec<_>>() {
            if let Some(counter) = self.counters.get_mut(place) {
                *counter = count.max(*counter);
            }
        }
        count
    }
}

/// The ids of the `k` stored chunks that uploads repeat most.
pub(crate) struct FrequentChunks {
    sketch: CountMin,
    k: usize,
    top: HashMap<Fingerprint, (ChunkId, u16)>,
    by_count: BTreeSet<(u16, Fingerprint)>,
    seen_since_ageing: usize,
}

impl FrequentChunks {
    pub(crate) fn new(k: usize) -> Self {
        let width = k.saturating_mul(4).clamp(MIN_WIDTH, MAX_WIDTH);
        let sketch = CountMin { counters: vec![0; ROWS * width], width };
        Self { sketch, k, top: HashMap::new(), by_count: BTreeSet::new(), seen_since_ageing: 0 }
    }

    pub(crate) fn clear(&mut self) {
        if self.seen_since_ageing > 0 || !self.top.is_empty() {
            *self = Self::new(self.k);
        }
    }

    /// Counts one occurrence, and returns the chunk's id if it is among the most frequent.
    pub(crate) fn observe(&mut self, fingerprint: &Fingerprint) -> Option<ChunkId> {
        self.seen_since_ageing += 1;
        if self.seen_since_ageing > AGE_AFTER * self.sketch.width {
            self.age();
        }
        let count = self.sketch.add(fingerprint);
        let (id, ranked) = self.top.get_mut(fingerprint)?;
        self.by_count.remove(&(*ranked, *fingerprint));
        self.by_count.insert((count, *fingerprint));
        *ranked = count;
        Some(*id)
    }

    /// Offers a chunk that the log has recorded. It is kept if it outranks the least frequent.
    pub(crate) fn offer(&mut self, fingerprint: Fingerprint, id: ChunkId) {
        let count = self.sketch.estimate(&fingerprint);
        if self.top.contains_key(&fingerprint) {
            return;
        }
        if self.top.len() >= self.k {
            let Some(&least) = self.by_count.first().filter(|least| least.0 < count) else {
                return;
            };
            self.by_count.remove(&least);
            self.top.remove(&least.1);
        }
        self.top.insert(fingerprint, (id, count));
        self.by_count.insert((count, fingerprint));
    }

    /// Drops a chunk that garbage collection has removed.
    pub(crate) fn remove(&mut self, fingerprint: &Fingerprint) {
        if let Some((_, count)) = self.top.remove(fingerprint) {
            self.by_count.remove(&(count, *fingerprint));
        }
    }

    fn age(&mut self) {
        self.seen_since_ageing = 0;
        self.sketch.counters.iter_mut().for_each(|counter| *counter /= 2);
        self.top.values_mut().for_each(|(_, count)| *count /= 2);
        self.by_count =
            self.top.iter().map(|(fingerprint, (_, count))| (*count, *fingerprint)).collect();
    }
}

#[cfg(test)]
mod tests {
    use sealstore_format::SegmentId;

    use super::*;

    fn see(frequent: &mut FrequentChunks, chunk: u32) -> bool {
        let fingerprint = Fingerprint::of(&chunk.to_le_bytes());
        let id = ChunkId { segment: SegmentId([0; 16]), ordinal: chunk };
        let found = frequent.observe(&fingerprint);
        assert!(found.is_none_or(|found| found == id));
        frequent.offer(fingerprint, id);
        found.is_some()
    }

    #[test]
    fn frequent_chunks_stay_while_rare_ones_stream_past() {
        let mut frequent = FrequentChunks::new(8);
        for round in 0..200 {
            let hits = (0..8).filter(|&chunk| see(&mut frequent, chunk)).count();
            assert!(round < 10 || hits == 8, "{hits} hits in round {round}");
            (0..100).for_each(|rare| assert!(!see(&mut frequent, 1000 + round * 100 + rare)));
            assert!(frequent.top.len() <= 8 && frequent.by_count.len() == frequent.top.len());
        }
    }

    #[test]
    fn old_favourites_make_way() {
        let mut frequent = FrequentChunks::new(1);
        (0..60_000).for_each(|_| _ = see(&mut frequent, 1));
        assert!((0..20_000).any(|_| see(&mut frequent, 2)));
    }
}
