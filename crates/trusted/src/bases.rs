//! Chooses a base for a chunk, and encodes the chunk against it.
//!
//! docs/reduction.md gives the measurements behind these rules.

use alloc::{sync::Arc, vec, vec::Vec};
use core::cmp::Reverse;

use sealstore_delta::Encoder;

use crate::{
    ErrorCode, Result,
    container::{Encoding, Lane, Record, Tier},
    ids::{ChunkId, Run},
    keys::Keys,
    read::{Chains, Reader},
    require,
};

const FEATURE_POINTS: u32 = 2;
const POSITION_POINTS: u32 = 3;
const MAX_TRIES: usize = 2;
/// After this many failures in a row the data is new, and position says nothing about it.
const MAX_MISSES: u32 = 8;

/// Where the base of one chunk may come from.
#[derive(Clone, Copy)]
pub(crate) struct Sources<'a> {
    pub(crate) reader: Reader<'a>,
    pub(crate) keys: &'a Keys,
    /// The chunk's own.
    pub(crate) lane: Lane,
    pub(crate) max_depth: u8,
    pub(crate) max_frames: usize,
    /// Whether a chunk may be part of the base.
    pub(crate) is_eligible: &'a dyn Fn(&Record) -> bool,
    /// Whether a base may be read, given all that it is made of.
    pub(crate) may_read: &'a dyn Fn(&[Arc<Record>]) -> bool,
}

impl Sources<'_> {
    fn allows(&self, record: &Record) -> bool {
        record.frame.lane.domain == self.lane.domain
            && record.frame.lane.tags == self.lane.tags
            && record.row.encoding != Encoding::Node
            && self.keys.may_newly_build_on(self.lane.origin, record.frame.lane.origin)
            && (self.is_eligible)(record)
            && self.reader.is_sound(record.row.id) == Ok(true)
    }

    /// Only an upload goes by the layout, since upkeep is changing it.
    fn follower(&self, id: ChunkId) -> ChunkId {
        if self.lane.tier == Tier::Fresh { self.reader.follower(id) } else { id.next() }
    }

    /// Whether an upload should look at the chunk with an id next to `middle`'s. If upkeep has put
    /// them apart, they are seldom neighbours, and reading it would cost a table and a frame.
    fn may_adjoin(&self, middle: &Record, id: ChunkId) -> bool {
        self.lane.tier != Tier::Fresh
            || middle.frame.lane.tier == Tier::Fresh
            || self.reader.home(id) == self.reader.home(middle.row.id)
    }

    fn find(&self, id: ChunkId) -> Option<Arc<Record>> {
        self.reader.find(id).ok().flatten()
    }
}

/// The base of a delta.
pub(crate) struct Base {
    pub(crate) run: Run,
    /// Its chunks, and all that they build on.
    pub(crate) closure: Vec<Arc<Record>>,
}

/// Where the next chunk's base is likely to be.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Position {
    At(ChunkId),
    After(ChunkId),
}

/// What the chunks so far say about the next one's base.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) struct Trail {
    /// The chunk after the last match: in another version of the same data, the likely base.
    position: Option<Position>,
    misses: u32,
}

impl Trail {
    pub(crate) fn leads_anywhere(self) -> bool {
        self.position.is_some()
    }

    fn missed(self) -> Self {
        let (Some(Position::At(id) | Position::After(id)), misses @ ..MAX_MISSES) =
            (self.position, self.misses + 1)
        else {
            return Self::default();
        };
        Self { position: Some(Position::After(id)), misses }
    }
}

#[derive(Default)]
pub(crate) struct DeltaMaker {
    encoder: Encoder,
    pub(crate) trail: Trail,
    chains: Chains,
    base: Vec<u8>,
    delta: Vec<u8>,
    decoded: Vec<u8>,
}

impl DeltaMaker {
    pub(crate) fn expect(&mut self, position: Position) {
        self.trail = Trail { position: Some(position), misses: 0 };
    }

    /// The delta that [`DeltaMaker::encode`] last made.
    pub(crate) fn delta(&self) -> &[u8] {
        &self.delta
    }

    /// Makes a delta that is worth storing, if some base gives one.
    pub(crate) fn encode(
        &mut self,
        sources: Sources<'_>,
        chunk: &[u8],
        similar: impl Iterator<Item = ChunkId>,
    ) -> Option<Base> {
        if sources.lane.tags.hides_twins() {
            return None;
        }
        self.chains.clear();
        let mut tried: Vec<Vec<Arc<Record>>> = Vec::new();
        for candidate in self.rank(sources, similar) {
            let row = &candidate.row;
            let is_capped = !self.is_shallow(sources, &candidate);
            // A near copy of its own base would add depth and little else.
            let is_near_copy = tried.is_empty() && row.encoded_length < row.length / 32;
            let climbs = row.encoding.base().filter(|_| is_capped || is_near_copy);
            let run = match climbs.map(|base| sources.reader.records(&[base])) {
                None => self.around(sources, candidate.clone(), chunk.len()),
                Some(Ok(mut base)) if base.len() == 1 => {
                    self.around(sources, base.remove(0), chunk.len())
                }
                Some(base) => base.unwrap_or_default(),
            };
            let ids =
                |run: &[Arc<Record>]| run.iter().map(|record| record.row.id).collect::<Vec<_>>();
            if tried
                .iter()
                .map(|earlier| ids(earlier))
                .any(|earlier| earlier.contains(&row.id) || earlier == ids(&run))
            {
                continue;
            }
            // Past the cap each version repeats all earlier changes, so a new base soon pays.
            let limit = if is_capped { chunk.len() / 8 } else { chunk.len() * 3 / 8 };
            // A base that cannot be read is no reason to fail the backup.
            if let Ok(Some((base, follower))) = self.try_run(sources, &run, chunk, limit) {
                self.expect(if climbs.is_some() { Position::After(row.id) } else { follower });
                return Some(base);
            }
            tried.push(run);
            if tried.len() == MAX_TRIES {
                break;
            }
        }
        self.trail = self.trail.missed();
        None
    }

    fn is_shallow(&mut self, sources: Sources<'_>, record: &Arc<Record>) -> bool {
        self.chains.depth(sources.reader, record).is_ok_and(|depth| depth < sources.max_depth)
    }

    /// `middle` with its neighbours, since an edit moves the cuts around it.
    fn around(
        &mut self,
        sources: Sources<'_>,
        middle: Arc<Record>,
        length: usize,
    ) -> Vec<Arc<Record>> {
        if middle.row.length as usize == length {
            return vec![middle];
        }
        let [before, after] = [middle.row.id.previous(), Some(middle.row.id.next())].map(|id| {
            sources
                .find(id.filter(|&id| sources.may_adjoin(&middle, id))?)
                .filter(|record| sources.allows(record) && self.is_shallow(sources, record))
        });
        before.into_iter().chain([middle]).chain(after).collect()
    }

    fn rank(
        &mut self,
        sources: Sources<'_>,
        similar: impl Iterator<Item = ChunkId>,
    ) -> Vec<Arc<Record>> {
        let mut positional = None;
        while let Some(position) = self.trail.position {
            let id = match position {
                Position::At(id) => id,
                Position::After(id) => sources.follower(id),
            };
            (positional, self.trail.position) = (sources.find(id), Some(Position::At(id)));
            if positional.as_ref().is_none_or(|record| record.row.encoding != Encoding::Node) {
                break;
            }
            self.trail.position = Some(Position::After(id));
        }
        let votes = similar
            .filter_map(|id| sources.find(id))
            .map(|record| (record, FEATURE_POINTS))
            .chain(positional.map(|record| (record, POSITION_POINTS)));
        let mut ranked: Vec<(Arc<Record>, u32)> = Vec::new();
        for (record, points) in votes.filter(|(record, _)| sources.allows(record)) {
            match ranked.iter_mut().find(|(known, _)| known.row.id == record.row.id) {
                Some((_, score)) => *score += points,
                None => ranked.push((record, points)),
            }
        }
        ranked.sort_by_key(|(_, score)| Reverse(*score));
        ranked.into_iter().map(|(record, _)| record).collect()
    }

    /// Returns the base, and where the next one's match is likely to start.
    fn try_run(
        &mut self,
        sources: Sources<'_>,
        run: &[Arc<Record>],
        chunk: &[u8],
        limit: usize,
    ) -> Result<Option<(Base, Position)>> {
        let is_usable =
            run.iter().all(|record| sources.allows(record) && self.is_shallow(sources, record));
        if !is_usable || !(sources.may_read)(&self.chains.closure(run)) {
            return Ok(None);
        }
        self.base.clear();
        let mut spans = Vec::new();
        for record in run {
            let start = self.base.len();
            self.base.extend_from_slice(&sources.reader.base_content(record)?);
            spans.push((start..self.base.len(), record));
        }
        let Some(delta) = self.encoder.encode(&self.base, chunk, limit) else { return Ok(None) };
        let copied = delta.base_range();
        spans.retain(|(span, _)| span.start < copied.end && copied.start < span.end);
        let (Some((first_span, first)), Some((last_span, last))) = (spans.first(), spans.last())
        else {
            return Ok(None);
        };

        let used: Vec<_> = spans.iter().map(|&(_, record)| record.clone()).collect();
        let closure = self.chains.closure(&used);
        let mut frames: Vec<_> = closure.iter().map(|record| record.frame.serial).collect();
        frames.sort_unstable();
        frames.dedup();
        if frames.len() >= sources.max_frames {
            return Ok(None);
        }

        self.delta.clear();
        delta.write(first_span.start, &mut self.delta);
        self.decoded.clear();
        let base = self.base.get(first_span.start..last_span.end).unwrap_or_default();
        let decoded = sealstore_delta::decode(base, &self.delta, chunk.len(), &mut self.decoded);
        require(decoded.is_ok() && self.decoded == chunk, ErrorCode::Internal)?;

        let base = Base { run: Run { first: first.row.id, count: used.len() as u32 }, closure };
        let is_used_up = copied.end > last_span.start.midpoint(last_span.end);
        Ok(Some((
            base,
            if is_used_up { Position::After(last.row.id) } else { Position::At(last.row.id) },
        )))
    }
}
