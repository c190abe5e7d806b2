//! The serial stage of an upload: takes chunks in order, makes deltas and builds the recipe.

pub(crate) mod copy;
pub(crate) mod offers;

use alloc::{boxed::Box, collections::VecDeque, sync::Arc, vec::Vec};
use core::{mem, sync::atomic::Ordering};

use bytes::Bytes;
use sealstore_authority::snapshot_id;
use sealstore_format::{
    ChunkId, Encoding, ErrorCode, Fingerprint, Link, RecipeBuilder, Result, Run, SnapshotId,
    require,
};
use sealstore_keys::Keys;
use sealstore_log::{Tenant, quota_overhead};
use sealstore_proto::v1::{self, StoreTotals};
use sealstore_write::{BasePosition, DeltaMaker, Pin, PinTable};

use crate::{
    context::UploadContext,
    encrypted::EncryptedChunk,
    packer::{NewChunk, Packed, Packer},
    pages::Pages,
    prepare::{Prepared, SpeculativeDelta},
    recent::Recent,
    shared::Shared,
    sources::CopySources,
    speculation,
    vet::{NodeWalk, Vet},
};

/// With this many holds an upload publishes what it has, which leaves it only a few.
const MAX_PINS: usize = 16 << 10;
/// Each step of a copy can store two chunks, so a job that is this short needs little memory.
const COPY_STEPS_A_JOB: usize = 32;
const MAX_FRAMES_A_JOB: usize = 4;

pub(crate) struct Reducer {
    pub(crate) tenant: Tenant,
    pub(crate) shared: Arc<Shared>,
    /// The bytes that it has received and deferred since the pipeline last took this.
    pub(crate) gained: StoreTotals,
    /// Of the present job.
    copy_steps: usize,
    pub(crate) recipe: RecipeBuilder,
    pub(crate) pages: Pages,

    pub(crate) packer: Packer,
    deltas: DeltaMaker,
    sources: CopySources,
    /// The walks that the present task has begun.
    vet: Option<Box<Vet>>,
    nodes: Option<Box<NodeWalk>>,
    /// A volume with lost blocks that it has copied from. Only that volume may get them.
    pub(crate) damaged_volume: Option<SnapshotId>,
    /// What the last offer found stored, and has yet to be appended. Each has its length.
    pub(crate) offered: VecDeque<(ChunkId, Fingerprint, u32)>,
}

impl Reducer {
    pub(crate) fn new(pins: &PinTable, tenant: Tenant, shared: Arc<Shared>) -> Self {
        pins.enter(&shared.pins);
        let packer = Packer::new(tenant, shared.kind.tier(), shared.pins.clone());
        let (gained, copy_steps, recipe, pages, deltas, sources) = Default::default();
        let (vet, nodes, damaged_volume, offered) = Default::default();
        Self {
            tenant,
            shared,
            gained,
            copy_steps,
            recipe,
            pages,
            packer,
            deltas,
            sources,
            vet,
            nodes,
            damaged_volume,
            offered,
        }
    }

    /// Counts what a task has appended as received.
    pub(crate) fn count_received(&mut self, length_before: u64, is_new: bool) {
        if is_new || self.shared.kind.counts_copies() {
            self.gained.received_bytes += self.length() - length_before;
        }
    }

    pub(crate) fn append_zeros(&mut self, length: u64) -> Result<()> {
        self.recipe.push_zeros(length)
    }

    pub(crate) fn pins_too_much(&self) -> bool {
        self.shared.pins.count() > MAX_PINS
    }

    /// Whether the present job should take no further task.
    pub(crate) fn has_done_much(&self) -> bool {
        self.packer.output.frames.len() >= MAX_FRAMES_A_JOB || self.copy_steps >= COPY_STEPS_A_JOB
    }

    pub(crate) fn length(&self) -> u64 {
        self.recipe.length()
    }

    /// What all that was appended would count against the quota.
    pub(crate) fn counted_bytes(&self) -> u64 {
        let overhead = quota_overhead(self.length(), self.recipe.surplus(), self.pages.length());
        self.length().saturating_add(overhead)
    }

    /// The id of a new snapshot or volume. A writer that signs has worked the same one out.
    pub(crate) fn new_id(&self, cx: &UploadContext) -> Result<SnapshotId> {
        Ok(SnapshotId(match &self.shared.kind.id_seed() {
            Some(seed) => snapshot_id::signed(seed, self.shared.ids.fetch_add(1, Ordering::SeqCst)),
            None => cx.log.host.random()?,
        }))
    }

    pub(crate) fn append_pages(&mut self, cx: &UploadContext, pages: &[Bytes]) -> Result<()> {
        require(self.shared.kind.id_seed().is_some(), ErrorCode::BadRequest)?;
        self.pages.push(pages, &mut self.packer.for_nodes(cx))
    }

    /// Takes what the last call produced. `unpublished` counts the segments sealed before it that
    /// the log does not have yet.
    pub(crate) fn take_output(&mut self, unpublished: usize) -> Packed {
        let output = mem::take(&mut self.packer.output);
        self.copy_steps = 0;
        self.packer.recent.trim(unpublished + output.segments.len() + 1);
        output
    }

    pub(crate) fn append(&mut self, cx: &UploadContext, batch: Vec<Prepared>) -> Result<()> {
        let mut last = None;
        for chunk in batch {
            // Repeats weigh nothing in a request, so no failed look-up may store each of them.
            let repeated = last.filter(|&(label, _)| label == chunk.label);
            let id = match repeated {
                Some((_, id)) => {
                    self.deltas.expect(BasePosition::After(id));
                    id
                }
                None => self.find_or_add(cx, &chunk)?,
            };
            last = Some((chunk.label, id));
            self.recipe.push_chunk(
                id,
                chunk.label.fingerprint,
                chunk.content.len() as u32,
                &mut self.packer.for_nodes(cx),
            )?;
        }
        Ok(())
    }

    pub(crate) fn find_or_add(&mut self, cx: &UploadContext, chunk: &Prepared) -> Result<ChunkId> {
        let Some(id) = self.packer.pin_duplicate(cx, chunk.stored_as, &chunk.label) else {
            return self.add_new(cx, chunk);
        };
        self.deltas.expect(BasePosition::After(id));
        Ok(id)
    }

    /// Ends the open segment, and returns the root of all that was appended, with what its record
    /// says of its size. More may follow.
    pub(crate) fn root(
        &mut self,
        cx: &UploadContext,
        tree_end: Option<&v1::TreeEnd>,
    ) -> Result<(Option<Link>, v1::Snapshot)> {
        require(tree_end.is_some() == self.shared.kind.id_seed().is_some(), ErrorCode::BadRequest)?;
        let (mut recipe, length) = (self.recipe.clone(), self.length());
        if let Some(end) = tree_end {
            let sink = &mut self.packer.for_nodes(cx);
            recipe.push_subtree(self.pages.root(end, sink)?, sink)?;
        }
        let overhead = quota_overhead(length, recipe.surplus(), recipe.length() - length);
        let root = recipe.finish(&mut self.packer.for_nodes(cx))?;
        self.packer.close_segment();
        let is_signed = tree_end.is_some();
        Ok((root, v1::Snapshot { length, overhead, is_signed, ..Default::default() }))
    }

    pub(crate) fn close_segment(&mut self, cx: &UploadContext) -> Result<()> {
        self.pages.store(&mut self.packer.for_nodes(cx))?;
        self.packer.close_segment();
        Ok(())
    }

    /// Frees all but the recipe's open nodes, and holds only what they and the sources lead to.
    /// Every segment must be published.
    pub(crate) fn shrink(&mut self) {
        (self.packer.recent, self.deltas) = (Recent::default(), DeltaMaker::default());
        let mut pins = Vec::new();
        for (runs, links) in [&self.recipe, &self.pages.recipe].map(RecipeBuilder::loose_ends) {
            pins.extend(runs.iter().copied().map(Pin::Chunks));
            pins.extend(links.map(|link| Pin::Tree(Box::new(*link))));
        }
        pins.extend(self.offered.iter().map(|&(id, ..)| Pin::Chunks(id.into())));
        pins.extend(self.sources.rewind().map(|root| Pin::Tree(Box::new(root))));
        self.shared.pins.replace(pins);
    }

    fn add_new(&mut self, cx: &UploadContext, chunk: &Prepared) -> Result<ChunkId> {
        let (keys, length) = (cx.log.keys(), chunk.content.len());
        let delta = match self.take_speculative(cx, &keys, chunk) {
            Some(speculative) => {
                speculative.delta.as_ref().map(|(base, delta)| (base.run, delta.as_slice()))
            }
            None => self.make_delta(cx, &keys, chunk).map(|base| (base, self.deltas.delta())),
        };
        let (encoding, encoded) = match delta {
            Some((base, delta)) => (Encoding::Delta { base }, delta),
            None => (Encoding::Whole, chunk.content.as_ref()),
        };
        let could_be_delta =
            encoding == Encoding::Whole && chunk.similar.iter().any(Option::is_some);
        if could_be_delta && chunk.reach.defers() {
            self.gained.deferred_bytes += length as u64;
        }
        let Prepared { label, domain, sketch, .. } = *chunk;
        self.packer.add(cx, keys, NewChunk { label, domain, length, encoding, encoded, sketch })
    }

    /// The speculative of a chunk, if it will do. Its base is then held.
    fn take_speculative<'a>(
        &mut self,
        cx: &UploadContext,
        keys: &Keys,
        chunk: &'a Prepared,
    ) -> Option<&'a SpeculativeDelta> {
        let speculative = chunk
            .speculative
            .as_deref()
            .filter(|speculative| speculative.generation == keys.newest())?;
        let is_fit = self.similar(chunk).eq(chunk.similar.into_iter().flatten())
            && match &speculative.delta {
                Some((base, _)) => cx.pins.pin_base(
                    &self.shared.pins,
                    speculative.version,
                    base.run,
                    &base.closure,
                ),
                None => speculative.before == self.deltas.hint,
            };
        is_fit.then(|| {
            self.deltas.hint = speculative.after;
            speculative
        })
    }

    /// For each feature, the last chunk that has it, this upload's included.
    fn similar(&self, chunk: &Prepared) -> impl Iterator<Item = ChunkId> + use<> {
        let mut similar = chunk.similar;
        let features = chunk.sketch.into_iter().flat_map(|sketch| sketch.features());
        for (last, feature) in similar.iter_mut().zip(features) {
            *last = self.packer.recent.find_similar(feature).or(*last);
        }
        similar.into_iter().flatten()
    }

    /// Returns the base, which it then holds.
    fn make_delta(&mut self, cx: &UploadContext, keys: &Keys, chunk: &Prepared) -> Option<Run> {
        if !self.shared.kind.makes_deltas(&cx.reduction) {
            return None;
        }
        let version = self.packer.recent.refresh(&cx.log).ok()?;
        let (reader, similar) = (cx.chunks.reader().with(&self.packer.recent), self.similar(chunk));
        let base =
            speculation::encode(&mut self.deltas, reader, keys, &cx.reduction, chunk, similar)?;
        cx.pins.pin_base(&self.shared.pins, version, base.run, &base.closure).then_some(base.run)
    }

    pub(crate) fn append_encrypted(
        &mut self,
        cx: &UploadContext,
        batch: Vec<EncryptedChunk>,
    ) -> Result<()> {
        for EncryptedChunk { lock, sent } in batch {
            let (id, fingerprint, length) = match sent {
                Some(it) => {
                    (self.find_or_add(cx, &it)?, it.label.fingerprint, it.content.len() as u32)
                }
                None => self.offered.pop_front().ok_or(ErrorCode::BadProof)?,
            };
            let sink = &mut self.packer.for_nodes(cx);
            self.recipe.push_locked(id, fingerprint, length, lock, sink)?;
            let has_ended_leaf = self.recipe.accepts(0);
            if has_ended_leaf {
                self.pages.store(sink)?;
            }
        }
        Ok(())
    }
}
