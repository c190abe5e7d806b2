//! Gives a stored chunk a new encoding, without making any chain too long or a cycle.

use alloc::{sync::Arc, vec::Vec};
use core::mem;

use bytes::Bytes;
use hashbrown::HashMap;
use sealstore_similarity::{Sketch, SuperFeature};

use super::{
    keeper::Keeper,
    ledger::{Flag, Mark},
};
use crate::{
    Result,
    bases::{DeltaMaker, Sources},
    container::{Encoding, Lane, MAX_DELTA_DEPTH, MAX_FRAMES_NEEDED, Record, Row, Tier},
    ids::{ChunkId, DomainId, Run},
    read::ReadAhead,
    store::Store,
};

const FEATURE_BYTES: usize = 96;

type Features = HashMap<(DomainId, SuperFeature), ChunkId>;

/// What a run remembers of the chunks that it has been through, to find bases among them.
pub(super) struct Encoder {
    deltas: DeltaMaker,
    /// The latest features, and those before. The older half is dropped when the newer is full.
    features: [Features; 2],
    capacity: usize,
    /// What the host's index says of the chunks at hand.
    indexed: Features,
}

struct Choice {
    content: Bytes,
    /// With a sketch, even if the stored one has none.
    row: Row,
    base: Option<Run>,
    has_newer_kin: bool,
}

impl Encoder {
    pub(super) fn new(store: &Store) -> Self {
        let (deltas, features, indexed) = Default::default();
        Self {
            deltas,
            features,
            capacity: store.settings.upkeep_bytes / 8 / FEATURE_BYTES,
            indexed,
        }
    }

    pub(super) fn remember(&mut self, record: &Record) {
        let [newer, older] = &mut self.features;
        if newer.len() >= self.capacity {
            *older = mem::take(newer);
        }
        newer.extend(features(record).map(|feature| (feature, record.row.id)));
    }

    /// Asks the host's index about these chunks, whose relatives may be too far back to remember.
    pub(super) fn look_up(&mut self, store: &Store, records: &[Arc<Record>]) {
        let wanted: Vec<_> = records.iter().flat_map(|record| features(record)).collect();
        self.indexed = store.find_similar(&wanted);
    }

    fn similar(&self, row: &Row, domain: DomainId) -> impl Iterator<Item = ChunkId> {
        let own = row.id;
        row.sketch.into_iter().flat_map(|sketch| sketch.features()).filter_map(move |feature| {
            let mut known = self.features.iter().chain([&self.indexed]);
            known.find_map(|known| known.get(&(domain, feature)).copied().filter(|&id| id != own))
        })
    }
}

fn features(record: &Record) -> impl Iterator<Item = (DomainId, SuperFeature)> {
    let features = record.row.sketch.into_iter().flat_map(|sketch| sketch.features());
    features.map(|feature| (record.frame.lane.domain, feature))
}

impl Keeper {
    /// Keeps uploads from building on these chunks until the next commit, learns what already
    /// does, and fetches them.
    pub(super) async fn reserve(&mut self, records: &[Arc<Record>]) -> Result<ReadAhead> {
        self.store.barrier.reserve(records.iter().map(|record| record.row.id), false);
        self.catch_up().await?;
        self.reader().fetch_ahead(&self.reader().with_bases(records)?)
    }

    /// Moves a chunk to `tier` as it is.
    pub(super) fn copy(&mut self, record: &Record, tier: Tier) -> Result<()> {
        let (encoded, lane) = (self.reader().encoded(record)?, Lane { tier, ..record.frame.lane });
        let is_outdated = tier == Tier::Older && record.row.encoding.base().is_some();
        let row = Row { sketch: record.row.sketch.filter(|_| !is_outdated), ..record.row.clone() };
        self.rewriter.add(&self.store, lane, row, &encoded)
    }

    /// Whether `record` is a delta against chunks that are all `wanted`.
    pub(super) fn builds_only_on(&self, record: &Record, wanted: fn(Mark) -> bool) -> Result<bool> {
        let Some(base) = record.row.encoding.base() else { return Ok(false) };
        base.ids().try_fold(true, |so_far, id| Ok(so_far && wanted(self.ledger.mark(id)?)))
    }

    /// Moves a reserved chunk to `tier`, as a delta against `eligible` chunks or else whole.
    pub(super) fn encode(
        &mut self,
        encoder: &mut Encoder,
        record: &Record,
        tier: Tier,
        eligible: fn(Mark) -> bool,
    ) -> Result<()> {
        let Choice { content, row, base, has_newer_kin } =
            self.choose(encoder, record, tier, eligible)?;
        for part in record.row.encoding.base().into_iter().flat_map(Run::ids) {
            self.ledger.set_relative(part, row.id)?;
        }
        encoder.remember(&Record { row: row.clone(), frame: record.frame.clone(), offset: 0 });
        // Uploads should find the newest version, and a sketch costs more than many a delta.
        let is_outdated = tier == Tier::Older && (base.is_some() || has_newer_kin);
        let encoded = if base.is_some() { encoder.deltas.delta() } else { &content };
        self.replace(record, tier, base, row.sketch.filter(|_| !is_outdated), encoded)?;
        self.ledger.set(row.id, Flag::Settled).map(drop)
    }

    /// Moves a reserved delta to the older tier with a base among `eligible` chunks, if that makes
    /// it no longer than `limit`. Returns whether it did.
    pub(super) fn rebase(
        &mut self,
        encoder: &mut Encoder,
        record: &Record,
        limit: usize,
        eligible: fn(Mark) -> bool,
    ) -> Result<bool> {
        let base = self.choose(encoder, record, Tier::Older, eligible)?.base;
        if base.is_none() || encoder.deltas.delta().len() > limit {
            return Ok(false);
        }
        self.replace(record, Tier::Older, base, None, encoder.deltas.delta()).map(|()| true)
    }

    fn replace(
        &mut self,
        record: &Record,
        tier: Tier,
        base: Option<Run>,
        sketch: Option<Sketch>,
        encoded: &[u8],
    ) -> Result<()> {
        record.row.encoding.base().map(|old| self.discount_dependant(old)).transpose()?;
        let height = self.ledger.mark(record.row.id)?.height;
        base.map(|base| self.count_dependant(base, height + 1)).transpose()?;
        let encoding = base.map_or(Encoding::Whole, |base| Encoding::Delta { base });
        let row = Row { encoding, sketch, ..record.row.clone() };
        self.rewriter.add(&self.store, Lane { tier, ..record.frame.lane }, row, encoded)
    }

    /// Looks for a base, and leaves the delta with `encoder`.
    fn choose(
        &self,
        encoder: &mut Encoder,
        record: &Record,
        tier: Tier,
        eligible: fn(Mark) -> bool,
    ) -> Result<Choice> {
        let (reader, settings, id) = (self.reader(), &self.store.settings, record.row.id);
        let (content, lane) = (reader.verified(record)?, Lane { tier, ..record.frame.lane });
        if lane.tags.hides_twins() || self.store.is_client_encrypted {
            return Ok(Choice {
                content,
                row: record.row.clone(),
                base: None,
                has_newer_kin: false,
            });
        }
        let sketch = record.row.sketch.or_else(|| settings.sketch.sketch(&content));
        let row = Row { sketch, ..record.row.clone() };
        let mark @ Mark { height, .. } = self.ledger.mark(id)?;
        let room = if mark.has(Flag::BuiltOn) { 0 } else { MAX_DELTA_DEPTH.saturating_sub(height) };
        let sources = Sources {
            reader,
            keys: &self.store.keys(),
            lane,
            max_depth: match tier {
                Tier::Older if settings.delta_depth > 0 => room,
                // Depth within a newest snapshot is lost to all the older ones that build on it.
                Tier::Newest => room.min(settings.delta_depth).min(1),
                _ => room.min(settings.delta_depth),
            },
            // What builds on this chunk needs frames of its own.
            max_frames: MAX_FRAMES_NEEDED * usize::from(room) / usize::from(MAX_DELTA_DEPTH),
            is_eligible: &|base| self.ledger.mark(base.row.id).is_ok_and(eligible),
            may_read: &|closure| closure.iter().all(|part| part.row.id != id),
        };
        let mut similar: Vec<_> = encoder.similar(&row, lane.domain).collect();
        let has_newer_kin = similar.iter().any(|&id| self.ledger.mark(id).is_ok_and(eligible));
        similar.extend(self.relatives(record)?);
        let base =
            encoder.deltas.encode(sources, &content, similar.into_iter()).map(|base| base.run);
        Ok(Choice { content, row, base, has_newer_kin })
    }

    /// Chunks that are known to be like `record`: one that was a delta against it or against its
    /// base, and what its base builds on.
    fn relatives(&self, record: &Record) -> Result<Vec<ChunkId>> {
        let middle = |base: Run| base.ids().nth(base.count as usize / 2);
        let mut relatives = Vec::from_iter(self.ledger.relative(record.row.id)?);
        let mut base = record.row.encoding.base().and_then(middle);
        for _ in 0..MAX_DELTA_DEPTH {
            let Some(id) = base else { break };
            relatives.extend(self.ledger.relative(id)?.into_iter().chain([id]));
            base = self.base_of(id)?.and_then(middle);
        }
        relatives.dedup();
        Ok(relatives)
    }
}
