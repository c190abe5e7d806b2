//! Gives a stored chunk a new encoding, without making any chain too long or a cycle.

use alloc::{sync::Arc, vec::Vec};
use core::mem;

use bytes::Bytes;
use hashbrown::HashMap;
use sealstore_format::{
    ChunkId, DomainId, Encoding, FrameClass, MAX_DELTA_DEPTH, MAX_FRAMES_NEEDED, Result, Row, Run,
    Tier,
};
use sealstore_read::{ChunkStore, Record};
use sealstore_similarity::SuperFeature;
use sealstore_write::{BaseRules, DeltaMaker};

use crate::{
    ledger::{Flag, Mark},
    run::{RunState, base_of, link, unlink},
};

const FEATURE_BYTES: usize = 96;

type Features = HashMap<(DomainId, SuperFeature), ChunkId>;

/// What a run remembers of the chunks that it has been through, to find bases among them.
pub(crate) struct Reencoder {
    deltas: DeltaMaker,
    /// Which chunks may be bases.
    eligible: fn(Mark) -> bool,
    /// The latest features, and those before. The older half is dropped when the newer is full.
    features: [Features; 2],
    capacity: usize,
    /// What the host's index says of the chunks at hand.
    indexed: Features,
}

/// What the search for a base has found.
struct Choice {
    content: Bytes,
    /// The chunk's new row, with a sketch even if the stored one has none.
    row: Row,
    has_newer_relative: bool,
}

impl Reencoder {
    pub(crate) fn new(memory_bytes: usize, eligible: fn(Mark) -> bool) -> Self {
        let (deltas, features, indexed) = Default::default();
        Self { deltas, eligible, features, capacity: memory_bytes / 8 / FEATURE_BYTES, indexed }
    }

    pub(crate) fn remember(&mut self, record: &Record) {
        let [newer, older] = &mut self.features;
        if newer.len() >= self.capacity {
            *older = mem::take(newer);
        }
        newer.extend(features(record).map(|feature| (feature, record.row.id)));
    }

    /// Asks the host's index about these chunks, whose relatives may be too far back to remember.
    pub(crate) fn look_up(&mut self, chunks: &ChunkStore, records: &[Arc<Record>]) {
        let wanted: Vec<_> = records.iter().flat_map(|record| features(record)).collect();
        self.indexed = chunks.find_similar(&wanted);
    }

    fn similar(&self, row: &Row, domain: DomainId) -> impl Iterator<Item = ChunkId> {
        let own = row.id;
        row.features().filter_map(move |feature| {
            let mut known = self.features.iter().chain([&self.indexed]);
            known.find_map(|known| known.get(&(domain, feature)).copied().filter(|&id| id != own))
        })
    }

    /// Whether any chunk is known that might serve as a base for `record`, which is not read for this.
    pub(crate) fn may_find_base(&self, run: &RunState, record: &Record) -> Result<bool> {
        let mut known =
            self.similar(&record.row, record.frame.class.domain).chain(relatives(run, record)?);
        Ok(known.any(|id| run.ledger.mark(id).is_ok_and(self.eligible)))
    }

    /// Moves a reserved chunk to `tier`, as a delta against eligible chunks or else whole.
    pub(crate) fn encode(&mut self, run: &mut RunState, record: &Record, tier: Tier) -> Result<()> {
        let Choice { content, mut row, has_newer_relative } = self.choose(run, record, tier)?;
        for part in record.row.encoding.base().into_iter().flat_map(Run::ids) {
            run.ledger.set_relative(part, row.id)?;
        }
        self.remember(&Record { row: row.clone(), frame: record.frame.clone(), offset: 0 });
        // Uploads should find the newest version, and a sketch costs more than many a delta.
        let is_delta = row.encoding != Encoding::Whole;
        row.sketch.take_if(|_| tier == Tier::Older && (is_delta || has_newer_relative));
        replace(run, record, tier, row, if is_delta { self.deltas.delta() } else { &content })
    }

    /// Moves a reserved delta to the older tier with a base among eligible chunks, if that makes
    /// it no longer than `limit`. Returns whether it did.
    pub(crate) fn rebase(
        &mut self,
        run: &mut RunState,
        record: &Record,
        limit: usize,
    ) -> Result<bool> {
        let row = Row { sketch: None, ..self.choose(run, record, Tier::Older)?.row };
        if row.encoding == Encoding::Whole || self.deltas.delta().len() > limit {
            return Ok(false);
        }
        replace(run, record, Tier::Older, row, self.deltas.delta()).map(|()| true)
    }

    /// Looks for a base, and leaves the delta in `deltas`.
    fn choose(&mut self, run: &RunState, record: &Record, tier: Tier) -> Result<Choice> {
        let (reader, settings, id) = (run.reader(), &run.cx.reduction, record.row.id);
        let content = reader.verified(record)?;
        let mut row = Row { encoding: Encoding::Whole, ..record.row.clone() };
        let class = FrameClass { tier, ..record.frame.class };
        if class.tags.hides_duplicates() || run.cx.log.is_client_encrypted() {
            return Ok(Choice { content, row, has_newer_relative: false });
        }
        row.sketch = row.sketch.or_else(|| settings.sketch.sketch(&content));
        let mark @ Mark { height, .. } = run.ledger.mark(id)?;
        let room = if mark.has(Flag::BuiltOn) { 0 } else { MAX_DELTA_DEPTH.saturating_sub(height) };
        let rules = BaseRules {
            reader,
            keys: &run.cx.log.keys(),
            class,
            max_depth: match tier {
                Tier::Older if settings.delta_depth > 0 => room,
                // Depth within a newest snapshot is lost to all the older ones that build on it.
                Tier::Newest => room.min(settings.delta_depth).min(1),
                _ => room.min(settings.delta_depth),
            },
            // What builds on this chunk needs frames of its own.
            max_frames: MAX_FRAMES_NEEDED * usize::from(room) / usize::from(MAX_DELTA_DEPTH),
            is_eligible: &|base| run.ledger.mark(base.row.id).is_ok_and(self.eligible),
            may_read: &|closure| closure.iter().all(|part| part.row.id != id),
        };
        let mut similar: Vec<_> = self.similar(&row, class.domain).collect();
        let has_newer_relative =
            similar.iter().any(|&id| run.ledger.mark(id).is_ok_and(self.eligible));
        similar.extend(relatives(run, record)?);
        if let Some(base) = self.deltas.encode(rules, &content, similar.into_iter()) {
            row.encoding = Encoding::Delta { base: base.run };
        }
        Ok(Choice { content, row, has_newer_relative })
    }
}

/// Has the rewriter store `encoded` in the place of `old`, and keeps the ledger's chains true.
fn replace(run: &mut RunState, old: &Record, tier: Tier, row: Row, encoded: &[u8]) -> Result<()> {
    let (id, base) = (row.id, row.encoding.base());
    unlink(run, id)?;
    run.rewriter.add(&run.cx, FrameClass { tier, ..old.frame.class }, row, encoded)?;
    base.map_or(Ok(()), |base| link(run, id, base))
}

/// Chunks that are known to be like `record`: one that was a delta against it or against its
/// base, and what its base builds on.
fn relatives(run: &RunState, record: &Record) -> Result<Vec<ChunkId>> {
    let middle = |base: Run| base.ids().nth(base.count as usize / 2);
    let mut relatives = Vec::from_iter(run.ledger.relative(record.row.id)?);
    let mut base = record.row.encoding.base().and_then(middle);
    for _ in 0..MAX_DELTA_DEPTH {
        let Some(id) = base else { break };
        relatives.extend(run.ledger.relative(id)?.into_iter().chain([id]));
        base = base_of(run, id)?.and_then(middle);
    }
    relatives.dedup();
    Ok(relatives)
}

fn features(record: &Record) -> impl Iterator<Item = (DomainId, SuperFeature)> {
    record.row.features().map(|feature| (record.frame.class.domain, feature))
}
