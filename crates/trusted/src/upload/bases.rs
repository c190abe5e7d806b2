//! Chooses a base for a new chunk, and encodes the chunk against it.
//!
//! docs/reduction.md gives the measurements behind these rules.

use alloc::{sync::Arc, vec, vec::Vec};
use core::cmp::Reverse;

use sealstore_delta::Encoder;

use crate::{
    ErrorCode, Result,
    container::{Encoding, MAX_FRAMES_NEEDED, Record},
    ids::{ChunkId, DomainId, Run},
    keys::Keys,
    read::Reader,
    require,
};

const FEATURE_POINTS: u32 = 2;
const POSITION_POINTS: u32 = 3;
const MAX_TRIES: usize = 2;
/// After this many failures in a row the data is new, and position says nothing about it.
const MAX_MISSES: u32 = 8;

/// Where the bases of one upload may come from.
#[derive(Clone, Copy)]
pub(super) struct Sources<'a> {
    pub(super) reader: Reader<'a>,
    pub(super) keys: &'a Keys,
    pub(super) domain: DomainId,
    pub(super) max_depth: u8,
}

impl Sources<'_> {
    fn allows(&self, record: &Record) -> bool {
        record.frame.domain == self.domain
            && record.row.encoding != Encoding::Node
            && self.keys.may_build_on(self.keys.newest(), record.frame.generation)
    }

    fn find(&self, id: ChunkId) -> Option<Arc<Record>> {
        self.reader.find(id).ok().flatten()
    }

    fn is_shallow(&self, record: &Record) -> bool {
        record.row.encoding.depth() < self.max_depth
    }

    /// `middle` with its neighbours, since an edit moves the cuts around it.
    fn around(&self, middle: Arc<Record>, length: usize) -> Vec<Arc<Record>> {
        if middle.row.length as usize == length {
            return vec![middle];
        }
        let neighbour =
            |id| self.find(id).filter(|record| self.allows(record) && self.is_shallow(record));
        let (before, after) =
            (middle.row.id.previous().and_then(neighbour), neighbour(middle.row.id.next()));
        before.into_iter().chain([middle]).chain(after).collect()
    }
}

#[derive(Default)]
pub(super) struct DeltaMaker {
    encoder: Encoder,
    /// The chunk after the last match: in a new version of the same data, the likely base.
    position: Option<ChunkId>,
    misses: u32,
    base: Vec<u8>,
    delta: Vec<u8>,
    decoded: Vec<u8>,
}

impl DeltaMaker {
    pub(super) fn expect(&mut self, id: ChunkId) {
        (self.position, self.misses) = (Some(id), 0);
    }

    /// The delta that [`DeltaMaker::encode`] last made.
    pub(super) fn delta(&self) -> &[u8] {
        &self.delta
    }

    /// Makes a delta that is worth storing, if some base gives one.
    pub(super) fn encode(
        &mut self,
        sources: Sources<'_>,
        chunk: &[u8],
        similar: impl Iterator<Item = Arc<Record>>,
    ) -> Option<Encoding> {
        let mut tried: Vec<Vec<Arc<Record>>> = Vec::new();
        for candidate in self.rank(sources, similar) {
            let row = &candidate.row;
            let is_capped = !sources.is_shallow(&candidate);
            // A near copy of its own base would add depth and little else.
            let is_near_copy = tried.is_empty() && row.encoded_length < row.length / 32;
            let climbs = row.encoding.base().filter(|_| is_capped || is_near_copy);
            let run = match climbs.map(|base| sources.reader.records(&[base])) {
                None => sources.around(candidate.clone(), chunk.len()),
                Some(Ok(mut base)) if base.len() == 1 => {
                    sources.around(base.remove(0), chunk.len())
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
            if let Ok(Some((encoding, follower))) = self.try_run(sources, &run, chunk, limit) {
                self.expect(if climbs.is_some() { row.id.next() } else { follower });
                return Some(encoding);
            }
            tried.push(run);
            if tried.len() == MAX_TRIES {
                break;
            }
        }
        self.position = self.position.map(ChunkId::next);
        self.misses = self.misses.saturating_add(1);
        None
    }

    fn rank(
        &mut self,
        sources: Sources<'_>,
        similar: impl Iterator<Item = Arc<Record>>,
    ) -> Vec<Arc<Record>> {
        let mut positional = None;
        while let Some(id) = self.position.filter(|_| self.misses < MAX_MISSES) {
            positional = sources.find(id);
            if positional.as_ref().is_none_or(|record| record.row.encoding != Encoding::Node) {
                break;
            }
            self.position = Some(id.next());
        }
        let votes = similar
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

    /// Returns the encoding, and the chunk in which the next one's match is likely to start.
    fn try_run(
        &mut self,
        sources: Sources<'_>,
        run: &[Arc<Record>],
        chunk: &[u8],
        limit: usize,
    ) -> Result<Option<(Encoding, ChunkId)>> {
        if !run.iter().all(|record| sources.allows(record) && sources.is_shallow(record)) {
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
        let mut frames: Vec<_> =
            sources.reader.with_bases(&used)?.iter().map(|record| record.frame.serial).collect();
        frames.sort_unstable();
        frames.dedup();
        if frames.len() >= MAX_FRAMES_NEEDED {
            return Ok(None);
        }

        self.delta.clear();
        delta.write(first_span.start, &mut self.delta);
        self.decoded.clear();
        let base = self.base.get(first_span.start..last_span.end).unwrap_or_default();
        let decoded = sealstore_delta::decode(base, &self.delta, chunk.len(), &mut self.decoded);
        require(decoded.is_ok() && self.decoded == chunk, ErrorCode::Internal)?;

        let depth = 1 + used.iter().map(|record| record.row.encoding.depth()).max().unwrap_or(0);
        let base = Run { first: first.row.id, count: used.len() as u32 };
        let is_used_up = copied.end > last_span.start.midpoint(last_span.end);
        Ok(Some((
            Encoding::Delta { base, depth },
            if is_used_up { last.row.id.next() } else { last.row.id },
        )))
    }
}
