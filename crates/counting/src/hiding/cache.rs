//! The counts in memory: found by chunk or at random in constant time, and by rank in logarithmic.

use alloc::{collections::BTreeSet, vec::Vec};

use bytes::{Buf, BufMut};
use hashbrown::HashMap;

use super::Tally;
use crate::ChunkKey;

#[derive(Default)]
pub(super) struct CountCache {
    /// Each with its rank.
    entries: Vec<(Tally, u64)>,
    places: HashMap<ChunkKey, u32>,
    by_rank: BTreeSet<(u64, ChunkKey)>,
}

impl CountCache {
    pub(super) fn len(&self) -> usize {
        self.entries.len()
    }

    pub(super) fn has(&self, chunk: ChunkKey) -> bool {
        self.places.contains_key(&chunk)
    }

    pub(super) fn entry(&mut self, chunk: ChunkKey) -> Option<&mut Tally> {
        self.ranked(chunk).map(|(entry, _)| entry)
    }

    fn ranked(&mut self, chunk: ChunkKey) -> Option<&mut (Tally, u64)> {
        self.entries.get_mut(*self.places.get(&chunk)? as usize)
    }

    pub(super) fn any(&self, random: u64) -> Option<Tally> {
        let place = random.checked_rem(self.entries.len() as u64)?;
        self.entries.get(place as usize).map(|(entry, _)| *entry)
    }

    pub(super) fn lowest(&self) -> Option<ChunkKey> {
        self.by_rank.first().map(|(_, chunk)| *chunk)
    }

    /// Adds the entry of a chunk that has none.
    pub(super) fn insert(&mut self, entry: Tally, rank: u64) {
        self.places.insert(entry.chunk, self.entries.len() as u32);
        self.by_rank.insert((rank, entry.chunk));
        self.entries.push((entry, rank));
    }

    pub(super) fn rank(&mut self, chunk: ChunkKey, rank: u64) {
        if let Some(old) = self.ranked(chunk).map(|(_, old)| core::mem::replace(old, rank)) {
            self.by_rank.remove(&(old, chunk));
            self.by_rank.insert((rank, chunk));
        }
    }

    pub(super) fn remove(&mut self, chunk: ChunkKey) -> Option<Tally> {
        let place = self.places.remove(&chunk)?;
        let (entry, rank) = self.entries.swap_remove(place as usize);
        self.by_rank.remove(&(rank, chunk));
        if let Some((moved, _)) = self.entries.get(place as usize) {
            self.places.insert(moved.chunk, place);
        }
        Some(entry)
    }

    pub(super) fn save(self, out: &mut Vec<u8>) {
        let Self { entries, .. } = { self };
        out.reserve_exact(8 + entries.len() * (Tally::BYTES + 8));
        out.put_u64_le(entries.len() as u64);
        for (entry, rank) in entries {
            entry.put(out);
            out.put_u64_le(rank);
        }
    }

    pub(super) fn load(saved: &mut &[u8]) -> Option<Self> {
        let entries = (0..saved.try_get_u64_le().ok()?)
            .map(|_| Some((Tally::take(saved)?, saved.try_get_u64_le().ok()?)));
        let entries: Vec<_> = entries.collect::<Option<_>>()?;
        let places: HashMap<_, _> = entries.iter().map(|(entry, _)| entry.chunk).zip(0..).collect();
        let by_rank = entries.iter().map(|(entry, rank)| (*rank, entry.chunk)).collect();
        (places.len() == entries.len()).then_some(Self { entries, places, by_rank })
    }
}
