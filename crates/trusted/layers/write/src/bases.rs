//! Chooses a base for a chunk, and encodes the chunk against it.
//!
//! docs/internals/reduction.md gives the measurements behind these rules.

use alloc::{sync::Arc, vec, vec::Vec};
use core::cmp::Reverse;

use sealstore_delta::Encoder;
use sealstore_format::{
    ChunkId, Encoding, ErrorCode, FrameClass, Result, Run, Tier, distinct, require,
};
use sealstore_keys::Keys;
use sealstore_read::{Chains, Reader, Record};

const FEATURE_POINTS: u32 = 2;
const POSITION_POINTS: u32 = 3;
const MAX_TRIES: usize = 2;
/// After this many failures in a row the data is new, and its position says nothing of a base.
const MAX_MISSES: u32 = 8;

/// Where the base of one chunk may come from.
#[derive(Clone, Copy)]
pub struct BaseRules<'a> {
    /// What reads the candidates.
    pub reader: Reader<'a>,
    /// The keys in force, which say what a chunk may build on.
    pub keys: &'a Keys,
    /// The class of the chunk's own frame.
    pub class: FrameClass,
    /// The longest chain of deltas that may result.
    pub max_depth: u8,
    /// The most frames that reading the chunk may take, its own included.
    pub max_frames: usize,
    /// Whether a chunk may be part of the base.
    pub is_eligible: &'a dyn Fn(&Record) -> bool,
    /// Whether a base may be read, given all that it is made of.
    pub may_read: &'a dyn Fn(&[Arc<Record>]) -> bool,
}

impl BaseRules<'_> {
    fn allows(&self, record: &Record) -> bool {
        record.frame.class.domain == self.class.domain
            && record.frame.class.tags == self.class.tags
            && record.row.encoding != Encoding::Node
            && self.keys.may_newly_build_on(self.class.origin, record.frame.class.origin)
            && (self.is_eligible)(record)
            && self.reader.is_sound(record.row.id) == Ok(true)
    }

    /// The chunk after `id`. Only an upload goes by the layout, since upkeep is changing it.
    fn successor(&self, id: ChunkId) -> ChunkId {
        if self.class.tier == Tier::Fresh { self.reader.successor(id) } else { id.next() }
    }

    /// Whether an upload should look at the chunk with an id next to `middle`'s. If upkeep has put
    /// them apart, they are seldom neighbours, and reading it would cost a table and a frame.
    fn may_adjoin(&self, middle: &Record, id: ChunkId) -> bool {
        self.class.tier != Tier::Fresh
            || middle.frame.class.tier == Tier::Fresh
            || self.reader.home(id) == self.reader.home(middle.row.id)
    }

    fn find(&self, id: ChunkId) -> Option<Arc<Record>> {
        self.reader.find(id).ok().flatten()
    }
}

/// The base of a delta.
pub struct Base {
    /// Its chunks.
    pub run: Run,
    /// The records of its chunks, and of all that they build on.
    pub closure: Vec<Arc<Record>>,
}

/// Where the next chunk's base is likely to be.
#[derive(Clone, Copy, PartialEq)]
pub enum BasePosition {
    /// At this chunk.
    At(ChunkId),
    /// At the chunk that follows this one.
    After(ChunkId),
}

/// What the chunks so far say about the next one's base.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct BaseHint {
    /// The chunk after the last match: in another version of the same data, the likely base.
    position: Option<BasePosition>,
    misses: u32,
}

impl BaseHint {
    /// Whether it suggests a base.
    pub fn leads_anywhere(self) -> bool {
        self.position.is_some()
    }

    fn missed(self) -> Self {
        let (Some(BasePosition::At(id) | BasePosition::After(id)), misses @ ..MAX_MISSES) =
            (self.position, self.misses + 1)
        else {
            return Self::default();
        };
        Self { position: Some(BasePosition::After(id)), misses }
    }
}

/// Makes the deltas of consecutive chunks, and reuses its buffers.
#[derive(Default)]
pub struct DeltaMaker {
    encoder: Encoder,
    /// Where it expects the next base.
    pub hint: BaseHint,
    chains: Chains,
    joined: Vec<u8>,
    delta: Vec<u8>,
    decoded: Vec<u8>,
}

impl DeltaMaker {
    /// Sets where the next base is expected.
    pub fn expect(&mut self, position: BasePosition) {
        self.hint = BaseHint { position: Some(position), misses: 0 };
    }

    /// The delta that [`DeltaMaker::encode`] last made.
    pub fn delta(&self) -> &[u8] {
        &self.delta
    }

    /// Makes a delta that is worth storing, if some base gives one.
    pub fn encode(
        &mut self,
        rules: BaseRules<'_>,
        chunk: &[u8],
        similar: impl Iterator<Item = ChunkId>,
    ) -> Option<Base> {
        if rules.class.tags.hides_duplicates() {
            return None;
        }
        self.chains.clear();
        let mut tried: Vec<Vec<ChunkId>> = Vec::new();
        for candidate in self.rank(rules, similar) {
            let row = &candidate.row;
            let is_capped = !self.is_shallow(rules, &candidate);
            // A near copy of its own base would add depth and little else.
            let is_near_copy = tried.is_empty() && row.encoded_length < row.length / 32;
            let own_base = row.encoding.base().filter(|_| is_capped || is_near_copy);
            let run = match own_base.map(|base| rules.reader.records(&[base])) {
                None => self.around(rules, candidate.clone(), chunk.len()),
                Some(Ok(mut base)) if base.len() == 1 => {
                    self.around(rules, base.remove(0), chunk.len())
                }
                Some(base) => base.unwrap_or_default(),
            };
            let ids: Vec<_> = run.iter().map(|record| record.row.id).collect();
            if tried.iter().any(|earlier| earlier.contains(&row.id) || *earlier == ids) {
                continue;
            }
            // Past the cap each version repeats all earlier changes, so a new base soon pays.
            let limit = if is_capped { chunk.len() / 8 } else { chunk.len() * 3 / 8 };
            // A base that cannot be read is no reason to fail the backup.
            if let Ok(Some((base, successor))) = self.try_run(rules, &run, chunk, limit) {
                self.expect(if own_base.is_some() {
                    BasePosition::After(row.id)
                } else {
                    successor
                });
                return Some(base);
            }
            tried.push(ids);
            if tried.len() == MAX_TRIES {
                break;
            }
        }
        self.hint = self.hint.missed();
        None
    }

    fn is_shallow(&mut self, rules: BaseRules<'_>, record: &Arc<Record>) -> bool {
        self.chains.depth(rules.reader, record).is_ok_and(|depth| depth < rules.max_depth)
    }

    /// `middle` with its neighbours, since an edit moves the cuts around it.
    fn around(
        &mut self,
        rules: BaseRules<'_>,
        middle: Arc<Record>,
        length: usize,
    ) -> Vec<Arc<Record>> {
        if middle.row.length as usize == length {
            return vec![middle];
        }
        let [before, after] = [middle.row.id.previous(), Some(middle.row.id.next())].map(|id| {
            rules
                .find(id.filter(|&id| rules.may_adjoin(&middle, id))?)
                .filter(|record| rules.allows(record) && self.is_shallow(rules, record))
        });
        before.into_iter().chain([middle]).chain(after).collect()
    }

    /// The candidates for a base, the one with the most points first.
    fn rank(
        &mut self,
        rules: BaseRules<'_>,
        similar: impl Iterator<Item = ChunkId>,
    ) -> Vec<Arc<Record>> {
        let mut positional = None;
        while let Some(position) = self.hint.position {
            let id = match position {
                BasePosition::At(id) => id,
                BasePosition::After(id) => rules.successor(id),
            };
            (positional, self.hint.position) = (rules.find(id), Some(BasePosition::At(id)));
            if positional.as_ref().is_none_or(|record| record.row.encoding != Encoding::Node) {
                break;
            }
            self.hint.position = Some(BasePosition::After(id));
        }
        let votes = similar
            .filter_map(|id| rules.find(id))
            .map(|record| (record, FEATURE_POINTS))
            .chain(positional.map(|record| (record, POSITION_POINTS)));
        let mut ranked: Vec<(Arc<Record>, u32)> = Vec::new();
        for (record, points) in votes.filter(|(record, _)| rules.allows(record)) {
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
        rules: BaseRules<'_>,
        run: &[Arc<Record>],
        chunk: &[u8],
        limit: usize,
    ) -> Result<Option<(Base, BasePosition)>> {
        let is_usable =
            run.iter().all(|record| rules.allows(record) && self.is_shallow(rules, record));
        if !is_usable || !(rules.may_read)(&self.chains.closure(run)) {
            return Ok(None);
        }
        let (mut parts, mut spans, mut end) = (Vec::new(), Vec::new(), 0);
        for record in run {
            let (start, part) = (end, rules.reader.base_content(record)?);
            end += part.len();
            spans.push((start..end, record));
            parts.push(part);
        }
        let joined: &[u8] = match &parts[..] {
            [only] => only,
            _ => {
                self.joined.clear();
                parts.iter().for_each(|part| self.joined.extend_from_slice(part));
                &self.joined
            }
        };
        let Some(delta) = self.encoder.encode(joined, chunk, limit) else { return Ok(None) };
        let copied = delta.base_range();
        spans.retain(|(span, _)| span.start < copied.end && copied.start < span.end);
        let (Some((first_span, first)), Some((last_span, last))) = (spans.first(), spans.last())
        else {
            return Ok(None);
        };

        let used: Vec<_> = spans.iter().map(|&(_, record)| record.clone()).collect();
        let closure = self.chains.closure(&used);
        if distinct(closure.iter().map(|record| record.frame.serial)).len() >= rules.max_frames {
            return Ok(None);
        }

        self.delta.clear();
        delta.write(first_span.start, &mut self.delta);
        self.decoded.clear();
        let base = joined.get(first_span.start..last_span.end).unwrap_or_default();
        let decoded = sealstore_delta::decode(base, &self.delta, chunk.len(), &mut self.decoded);
        require(decoded.is_ok() && self.decoded == chunk, ErrorCode::Internal)?;

        let base = Base { run: Run { first: first.row.id, count: used.len() as u32 }, closure };
        let is_used_up = copied.end > last_span.start.midpoint(last_span.end);
        let next = if is_used_up { BasePosition::After } else { BasePosition::At };
        Ok(Some((base, next(last.row.id))))
    }
}
