//! Which container holds each chunk of one segment, and how log entries change that.

use alloc::vec::Vec;
use core::ops::Range;

use sealstore_proto::internal::{ContainerName, Placement, SegmentChunks};

use crate::{
    ErrorCode, Result,
    ids::{ChunkId, MAX_SEGMENT_CHUNKS, ObjectId, Run, SegmentId},
    require,
    wire::{Parser, WireWriter},
};

/// The home of each chunk of a segment. A chunk exists for as long as it has one, and a copy in any
/// other container is dead.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Places {
    homes: Vec<Home>,
    /// By ordinal: 0 for no chunk, else 1 plus a place in `homes`.
    slots: Vec<u16>,
}

/// The one container in which a chunk counts as stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Home {
    /// The container's id.
    pub container: ObjectId,
    /// A repair could not read it there, so nothing new may refer to it.
    pub is_lost: bool,
}

impl Places {
    /// The home of the chunk with this ordinal, if that exists.
    pub fn of(&self, ordinal: u32) -> Option<Home> {
        let slot = self.slots.get(ordinal as usize)?.checked_sub(1)?;
        self.homes.get(usize::from(slot)).copied()
    }

    /// Whether both give each chunk the same home.
    pub fn agrees_with(&self, other: &Self) -> bool {
        (0..self.span().max(other.span())).all(|ordinal| self.of(ordinal) == other.of(ordinal))
    }

    /// One more than the last ordinal that exists.
    pub fn span(&self) -> u32 {
        self.slots.len() as u32
    }

    /// Roughly the memory that it takes.
    pub fn bytes(&self) -> usize {
        size_of::<Self>() + size_of::<Home>() * self.homes.len() + 2 * self.slots.len()
    }

    /// Gives chunks a `home`, or with none drops them. Returns how many left each of their old ones.
    pub fn apply(&mut self, home: Option<Home>, spans: &[u32]) -> Result<Vec<(Home, u32)>> {
        let mut left: Vec<_> = self.homes.iter().map(|&home| (home, 0)).collect();
        self.homes.extend(home);
        let slot = home.map_or(0, |_| self.homes.len() as u16);
        for range in ranges(spans)? {
            self.slots.resize(self.slots.len().max(range.end), 0);
            for old in self.slots.get_mut(range).unwrap_or_default() {
                let place = usize::from(core::mem::replace(old, slot)).wrapping_sub(1);
                left.get_mut(place).into_iter().for_each(|(_, count)| *count += 1);
            }
        }
        self.tidy();
        left.retain(|&(_, count)| count > 0);
        Ok(left)
    }

    /// Forgets the homes that hold nothing.
    fn tidy(&mut self) {
        let old = core::mem::take(&mut self.homes);
        let mut renumbered = alloc::vec![0; old.len()];
        for slot in &mut self.slots {
            let place = usize::from(*slot).wrapping_sub(1);
            if let Some((new, home)) = renumbered.get_mut(place).zip(old.get(place)) {
                if *new == 0 {
                    self.homes.push(*home);
                    *new = self.homes.len() as u16;
                }
                *slot = *new;
            }
        }
        while self.slots.pop_if(|slot| *slot == 0).is_some() {}
    }

    /// Appends the stored form.
    pub fn write(&self, out: &mut WireWriter) {
        out.count(self.homes.len());
        for home in &self.homes {
            out.bytes(&home.container.0);
            out.number(home.is_lost);
        }
        out.count(self.slots.len());
        for same in self.slots.chunk_by(PartialEq::eq) {
            let slot = usize::from(same.first().copied().unwrap_or_default());
            out.count((same.len() - 1) * (self.homes.len() + 1) + slot);
        }
    }

    /// Reads the stored form.
    pub fn parse(parser: &mut Parser<'_>) -> Result<Self> {
        let most = MAX_SEGMENT_CHUNKS as usize;
        let homes = (0..parser.number(most)?).map(|_| {
            Ok(Home { container: ObjectId(parser.bytes()?), is_lost: parser.number(1u8)? == 1 })
        });
        let homes: Vec<_> = homes.collect::<Result<_>>()?;
        let (count, kinds, mut slots) = (parser.number(most)?, homes.len() + 1, Vec::new());
        while slots.len() < count {
            let same = parser.number((count - slots.len()) * kinds - 1)?;
            slots.resize(slots.len() + same / kinds + 1, (same % kinds) as u16);
        }
        Ok(Self { homes, slots })
    }
}

/// The ordinals that a placement's spans stand for.
fn ranges(spans: &[u32]) -> Result<Vec<Range<usize>>> {
    let mut end = 0u32;
    let range = |&[skipped, count]: &[u32; 2]| {
        let start = end.saturating_add(skipped);
        end = start.saturating_add(count);
        require(end <= MAX_SEGMENT_CHUNKS, ErrorCode::Damaged)?;
        Ok(start as usize..end as usize)
    };
    spans.as_chunks().0.iter().map(range).collect()
}

/// How many ordinals a placement's spans stand for.
pub fn count_spans(spans: &[u32]) -> Result<u32> {
    Ok(ranges(spans)?.iter().map(|range| range.len() as u32).sum())
}

/// The chunks of `segment` that a placement's spans stand for.
pub fn runs_of(segment: SegmentId, spans: &[u32]) -> Result<Vec<Run>> {
    let run = |range: Range<usize>| Run {
        first: ChunkId { segment, ordinal: range.start as u32 },
        count: range.len() as u32,
    };
    Ok(ranges(spans)?.into_iter().map(run).collect())
}

/// Says that these chunks lie in `container`, or with none that they exist no more.
pub fn placement(container: Option<ContainerName>, mut ids: Vec<ChunkId>) -> Placement {
    ids.sort_unstable();
    let describe = |ids: &[ChunkId]| {
        let (mut spans, mut end) = (Vec::new(), 0);
        for run in ids.chunk_by(|before, after| before.next() == *after) {
            let start = run.first()?.ordinal;
            spans.extend([start.saturating_sub(end), run.len() as u32]);
            end = start + run.len() as u32;
        }
        Some(SegmentChunks { segment: ids.first()?.segment.into(), spans })
    };
    let segments = ids.chunk_by(|before, after| before.segment == after.segment);
    Placement { container, chunks: segments.filter_map(describe).collect(), ..Default::default() }
}

/// Calls `visit` with each segment of `placements`, the home that its spans go to, and those.
pub fn for_each_move<'a>(
    placements: impl Iterator<Item = &'a Placement>,
    mut visit: impl FnMut(SegmentId, Option<Home>, &[u32]) -> Result<()>,
) -> Result<()> {
    for placement in placements {
        let container =
            placement.container.as_ref().map(|name| (&name.id).try_into()).transpose()?;
        let home = container.map(|container| Home { container, is_lost: placement.is_lost });
        for chunks in &placement.chunks {
            visit(SegmentId::try_from(&chunks.segment)?, home, &chunks.spans)?;
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use alloc::collections::BTreeMap;

    use proptest::{collection, option, prelude::*, test_runner::RngSeed};

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn each_chunk_is_where_it_was_last_put(
            moves in collection::vec((option::of(any::<bool>()), collection::btree_set(0..60u32, 1..30)), 1..8),
        ) {
            let (mut places, mut model) = (Places::default(), BTreeMap::new());
            for (number, (is_lost, ordinals)) in (0..).zip(moves) {
                let home = is_lost.map(|is_lost| Home { container: ObjectId([number; 16]), is_lost });
                let ids = ordinals.iter().map(|&ordinal| ChunkId { segment: SegmentId([0; 16]), ordinal });
                let spans = &placement(None, ids.collect()).chunks[0].spans;
                let mut expected = BTreeMap::new();
                for old in ordinals.iter().filter_map(|&ordinal| model.insert(ordinal, home)?) {
                    *expected.entry(old).or_default() += 1;
                }
                prop_assert_eq!(BTreeMap::from_iter(places.apply(home, spans).unwrap()), expected);
                prop_assert_eq!(count_spans(spans), Ok(ordinals.len() as u32));
                prop_assert!((0..61).all(|at| places.of(at) == model.get(&at).copied().flatten()));

                let mut out = WireWriter::default();
                places.write(&mut out);
                prop_assert_eq!(&Places::parse(&mut Parser::new(&out.finish())).unwrap(), &places);
            }
        }

        #[test]
        fn any_bytes_give_places_or_an_error(bytes in collection::vec(0..20u8, 0..80)) {
            let parsed = Places::parse(&mut Parser::new(&bytes));
            prop_assert!(parsed.is_err() || parsed.unwrap().span() <= MAX_SEGMENT_CHUNKS);
        }
    }
}
