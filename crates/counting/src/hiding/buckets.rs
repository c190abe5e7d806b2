//! The table outside as buckets, each read and written whole. Linear hashing splits them one at a
//! time, so a bucket hides a count among as many others in a small table as in a large one.

use alloc::{vec, vec::Vec};

use bytes::{Buf, BufMut};

use super::{Found, Tally, sorted};
use crate::{ChunkKey, Outside, Slot, Spent};

/// A bucket that waits for its split has up to twice the mean.
const MEAN_ENTRIES: u64 = 16;
/// Fewer than one bucket in a million overflows. The chunks that it drops get a further copy.
const MAX_ENTRIES: usize = 64;
const BUCKET_BYTES: usize = 4 + MAX_ENTRIES * Tally::BYTES;

/// The slot that holds the count of `chunk` while the table has this many `buckets`.
pub fn bucket_of(chunk: ChunkKey, buckets: u64) -> Slot {
    let span = buckets.checked_next_power_of_two().unwrap_or(1);
    let slot = chunk.0 & (span - 1);
    Slot(if slot < buckets { slot } else { slot - span / 2 })
}

#[derive(Default)]
pub(super) struct Buckets {
    count: u64,
    entries: u64,
}

impl Buckets {
    pub(super) fn find(
        &self,
        chunks: &[ChunkKey],
        outside: &mut impl Outside,
    ) -> Result<Vec<Found>, Spent> {
        let slots = sorted(chunks.iter().map(|&chunk| bucket_of(chunk, self.count)).collect());
        let buckets = outside.read(&slots)?;
        let find = |&chunk: &ChunkKey| {
            let place = slots.binary_search(&bucket_of(chunk, self.count)).ok();
            let bucket = place.and_then(|place| buckets.get(place)?.as_deref());
            entries(bucket).fold((None, 0), |(found, accesses), entry| {
                let found = if entry.chunk == chunk { Some(entry) } else { found };
                (found, accesses + u64::from(entry.accesses))
            })
        };
        Ok(chunks.iter().map(find).collect())
    }

    /// Writes `evicted` into their buckets, and splits as many as the table's growth calls for.
    pub(super) fn store(
        &mut self,
        mut evicted: Vec<Tally>,
        outside: &mut impl Outside,
    ) -> Result<(), Spent> {
        let at_most = self.entries.saturating_add(evicted.len() as u64);
        let (old, new) = (self.count, self.count.max(at_most.div_ceil(MEAN_ENTRIES)));
        // A new bucket's number has the low bits of the keys that it takes from an old one.
        let changed = evicted.iter().map(|entry| entry.chunk).chain((old..new).map(ChunkKey));
        let mut slots = sorted(changed.map(|it| bucket_of(it, old)).filter(|_| old > 0).collect());
        let known = if slots.is_empty() { Vec::new() } else { outside.read(&slots)? };
        slots.extend((old..new).map(Slot));

        evicted.sort_unstable_by_key(|entry| entry.chunk);
        let is_evicted =
            |it: &Tally| evicted.binary_search_by_key(&it.chunk, |it| it.chunk).is_ok();
        let (mut buckets, mut replaced) = (vec![Vec::new(); slots.len()], 0);
        let kept = known.iter().flat_map(|bucket| entries(bucket.as_deref())).filter(|entry| {
            let is_replaced = is_evicted(entry);
            replaced += u64::from(is_replaced);
            !is_replaced
        });
        for entry in evicted.iter().copied().chain(kept) {
            let place = slots.binary_search(&bucket_of(entry.chunk, new)).map_err(|_| Spent)?;
            let bucket = buckets.get_mut(place).ok_or(Spent)?;
            bucket.reserve_exact(MAX_ENTRIES - bucket.len());
            bucket.extend((bucket.len() < MAX_ENTRIES).then_some(entry));
        }
        (self.count, self.entries) = (new, at_most.saturating_sub(replaced));
        outside.write(slots.into_iter().zip(buckets.iter().map(|it| encode(it))).collect())
    }

    pub(super) fn save(&self, out: &mut Vec<u8>) {
        out.put_u64_le(self.count);
        out.put_u64_le(self.entries);
    }

    pub(super) fn load(saved: &mut &[u8]) -> Option<Self> {
        let (count, entries) = (saved.try_get_u64_le().ok()?, saved.try_get_u64_le().ok()?);
        (entries.div_ceil(MEAN_ENTRIES) <= count).then_some(Self { count, entries })
    }
}

fn entries(bucket: Option<&[u8]>) -> impl Iterator<Item = Tally> {
    let mut saved = bucket.unwrap_or_default();
    (0..saved.try_get_u32_le().unwrap_or_default()).map_while(move |_| Tally::take(&mut saved))
}

fn encode(entries: &[Tally]) -> Vec<u8> {
    let mut out = Vec::with_capacity(BUCKET_BYTES);
    out.put_u32_le(entries.len() as u32);
    entries.iter().for_each(|entry| entry.put(&mut out));
    out.resize(BUCKET_BYTES, 0);
    out
}
