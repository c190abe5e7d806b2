//! The serial stage of an upload: takes chunks in order, makes deltas and builds the recipe.

use alloc::{collections::VecDeque, vec, vec::Vec};
use core::{mem, ops::Range};

use super::{
    bases::{DeltaMaker, Sources},
    packer::{NewChunk, Packed, Packer},
    prepare::{Prepared, prepare},
    recent::Recent,
};
use crate::{
    ErrorCode, Result,
    access::Tenant,
    container::Encoding,
    ids::{ChunkId, SnapshotId},
    read::Reader,
    recipe::{Cursor, Link, RecipeBuilder},
    require,
    store::Store,
};

const MAX_OPEN_SOURCES: usize = 8;
/// Each step of a copy can store two chunks, so a job that is this short needs little memory.
const COPY_STEPS_A_JOB: usize = 32;

pub(super) struct Reducer {
    tenant: Tenant,
    recipe: RecipeBuilder,
    packer: Packer,
    deltas: DeltaMaker,
    /// The snapshots last copied from; no cursor for an empty one.
    sources: VecDeque<(SnapshotId, Option<Cursor>)>,
}

impl Reducer {
    pub(super) fn new(tenant: Tenant) -> Self {
        let (recipe, deltas, sources) = Default::default();
        Self { tenant, recipe, packer: Packer::new(tenant.domain), deltas, sources }
    }

    pub(super) fn length(&self) -> u64 {
        self.recipe.length()
    }

    /// Takes what the last call produced. `unpublished` counts the segments sealed before it that
    /// the log does not have yet.
    pub(super) fn take_output(&mut self, unpublished: usize) -> Packed {
        let output = mem::take(&mut self.packer.output);
        self.packer.recent.trim(unpublished + output.segments.len() + 1);
        output
    }

    pub(super) fn append(&mut self, store: &Store, batch: Vec<Prepared>) -> Result<()> {
        for chunk in batch {
            let id = match chunk.stored_as.or_else(|| self.packer.recent.find(&chunk.fingerprint)) {
                Some(id) => {
                    self.deltas.expect(id.next());
                    id
                }
                None => self.add_new(store, &chunk)?,
            };
            self.recipe.push_chunk(
                id,
                chunk.fingerprint,
                chunk.content.len() as u32,
                &mut self.packer.for_nodes(store),
            )?;
        }
        Ok(())
    }

    /// Appends some of `ranges` of an earlier snapshot, and leaves the rest there.
    pub(super) fn copy(
        &mut self,
        store: &Store,
        source: SnapshotId,
        ranges: &mut VecDeque<Range<u64>>,
    ) -> Result<()> {
        let mut cursor = match self.sources.iter().position(|(id, _)| *id == source) {
            Some(place) => self.sources.remove(place).and_then(|(_, cursor)| cursor),
            None => {
                let found = store.find_snapshot(self.tenant.id, &source.0)?;
                found.ok_or(ErrorCode::SnapshotNotFound)?.root.map(Cursor::new)
            }
        };
        for _ in 0..COPY_STEPS_A_JOB {
            let Some(range) = ranges.front_mut() else { break };
            range.start =
                self.copy_step(store, cursor.as_mut().ok_or(ErrorCode::OutOfRange)?, range)?;
            ranges.pop_front_if(|range| range.is_empty());
        }
        self.sources.truncate(MAX_OPEN_SOURCES - 1);
        self.sources.push_front((source, cursor));
        Ok(())
    }

    /// Ends the open segment, and returns the root of all that was appended. More may follow.
    pub(super) fn root(&mut self, store: &Store) -> Result<Option<Link>> {
        let root = self.recipe.clone().finish(&mut self.packer.for_nodes(store))?;
        self.packer.seal();
        Ok(root)
    }

    pub(super) fn seal(&mut self) {
        self.packer.seal();
    }

    /// Frees all but the recipe's open nodes. Every segment must be published.
    pub(super) fn shrink(&mut self) {
        (self.packer.recent, self.deltas, self.sources) =
            (Recent::default(), DeltaMaker::default(), VecDeque::new());
    }

    fn add_new(&mut self, store: &Store, chunk: &Prepared) -> Result<ChunkId> {
        let (recent, keys) = (&self.packer.recent, store.keys());
        let sources = Sources {
            reader: Reader::with_own(store, recent.segments()),
            keys: &keys,
            domain: self.tenant.domain,
            max_depth: store.settings.delta_depth,
        };
        let features =
            chunk.sketch.into_iter().flat_map(|sketch| sketch.features()).zip(&chunk.similar);
        let similar = features.filter_map(|(feature, stored)| {
            recent.find_similar(feature).or_else(|| stored.clone())
        });
        let delta = (sources.max_depth > 0)
            .then(|| self.deltas.encode(sources, &chunk.content, similar))
            .flatten();
        let (encoding, encoded) = delta
            .map_or((Encoding::Whole, chunk.content.as_ref()), |delta| {
                (delta, self.deltas.delta())
            });
        let Prepared { fingerprint, sketch, .. } = *chunk;
        self.packer.add(
            store,
            keys,
            NewChunk { fingerprint, length: chunk.content.len(), encoding, encoded, sketch },
        )
    }

    /// Appends a subtree, or the chunks of one leaf. Returns the offset that it reached.
    fn copy_step(&mut self, store: &Store, cursor: &mut Cursor, range: &Range<u64>) -> Result<u64> {
        let reader = Reader::new(store);
        if let Some(link) = cursor.subtree(reader, range, |level| self.recipe.accepts(level))? {
            self.recipe.push_subtree(link, &mut self.packer.for_nodes(store))?;
            return Ok(range.start + link.length);
        }
        let mut reached = range.start;
        for (start, record) in cursor.chunks(reader, range)? {
            let (row, end) = (&record.row, start + u64::from(record.row.length));
            if range.start <= *start && end <= range.end {
                self.recipe.push_chunk(
                    row.id,
                    row.fingerprint,
                    row.length,
                    &mut self.packer.for_nodes(store),
                )?;
                self.deltas.expect(row.id.next());
            } else {
                let piece =
                    reader.verified(record)?.slice(crate::recipe::overlap(*start, record, range));
                self.deltas.expect(row.id);
                self.append(store, prepare(store, self.tenant.domain, vec![piece]))?;
            }
            reached = end.min(range.end);
        }
        require(reached > range.start, ErrorCode::Damaged)?;
        Ok(reached)
    }
}
