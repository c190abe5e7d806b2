//! The serial stage of an upload: takes chunks in order, makes deltas and builds the recipe.

use alloc::{boxed::Box, collections::VecDeque, vec, vec::Vec};
use core::{mem, ops::Range, sync::atomic::Ordering};

use bytes::Bytes;
use sealstore_authority::{Digest, snapshot_id};
use sealstore_proto::v1;

use super::{
    Shared,
    drafts::{self, Draft},
    packer::{NewChunk, Packed, Packer},
    pages::Pages,
    prepare::{Prepared, prepare},
    quota,
    recent::Recent,
    sources::{Origin, Source, Sources},
    vet::{NodeWalk, Vet},
};
use crate::{
    ErrorCode, Result,
    access::Tenant,
    barrier::Hold,
    bases::{DeltaMaker, Position},
    container::{Encoding, Tier},
    ids::{ChunkId, Fingerprint, Run, SnapshotId},
    keys::Keys,
    read::Reader,
    recipe::{Cursor, Link, RecipeBuilder, Stretch},
    require,
    store::Store,
    suspects::Known,
};

/// With this many holds an upload publishes what it has, which leaves it only a few.
const MAX_HOLDS: usize = 16 << 10;
/// Each step of a copy can store two chunks, so a job that is this short needs little memory.
const COPY_STEPS_A_JOB: usize = 32;
const MAX_FRAMES_A_JOB: usize = 4;

pub(super) struct Reducer {
    pub(super) tenant: Tenant,
    pub(super) shared: Shared,
    deferred_bytes: u64,
    received_bytes: u64,
    /// Of the present job.
    copy_steps: usize,
    pub(super) recipe: RecipeBuilder,
    pub(super) pages: Pages,
    /// Present if the session signs.
    id_seed: Option<Digest>,
    pub(super) packer: Packer,
    deltas: DeltaMaker,
    sources: Sources,
    /// The walks that the present task has begun.
    vet: Option<Box<Vet>>,
    nodes: Option<Box<NodeWalk>>,
    /// A volume with lost blocks that it has copied from. Only that volume may get them.
    pub(super) damaged_volume: Option<SnapshotId>,
    /// What the last offer found stored, and has yet to be appended. Each has its length.
    pub(super) offered: VecDeque<(ChunkId, Fingerprint, u32)>,
}

impl Reducer {
    pub(super) fn new(
        store: &Store,
        tenant: Tenant,
        shared: Shared,
        id_seed: Option<Digest>,
    ) -> Self {
        store.barrier.enter(&shared.holds);
        let (recipe, pages, deltas, sources) = Default::default();
        let packer = Packer::new(
            tenant,
            if shared.is_volume() { Tier::Blocks } else { Tier::Fresh },
            shared.holds.clone(),
        );
        Self {
            tenant,
            shared,
            deferred_bytes: 0,
            received_bytes: 0,
            copy_steps: 0,
            recipe,
            pages,
            id_seed,
            packer,
            deltas,
            sources,
            vet: None,
            nodes: None,
            damaged_volume: None,
            offered: VecDeque::new(),
        }
    }

    pub(super) fn take_deferred_bytes(&mut self) -> u64 {
        mem::take(&mut self.deferred_bytes)
    }

    pub(super) fn take_received_bytes(&mut self) -> u64 {
        mem::take(&mut self.received_bytes)
    }

    /// Counts what a task has appended. Of a volume only the new blocks count, since each commit
    /// appends all of it again.
    pub(super) fn count_received(&mut self, length_before: u64, is_new: bool) {
        if is_new || !self.shared.is_volume() {
            self.received_bytes += self.length() - length_before;
        }
    }

    pub(super) fn append_zeros(&mut self, length: u64) -> Result<()> {
        self.recipe.push_zeros(length)
    }

    pub(super) fn holds_too_much(&self) -> bool {
        self.shared.holds.len() > MAX_HOLDS
    }

    /// Whether the present job should take no further task.
    pub(super) fn has_done_much(&self) -> bool {
        self.packer.output.frames.len() >= MAX_FRAMES_A_JOB || self.copy_steps >= COPY_STEPS_A_JOB
    }

    pub(super) fn length(&self) -> u64 {
        self.recipe.length()
    }

    /// What all that was appended would count against the quota.
    pub(super) fn counted_bytes(&self) -> u64 {
        let overhead = quota::overhead(self.length(), self.recipe.surplus(), self.pages.length());
        self.length().saturating_add(overhead)
    }

    /// The id of a new snapshot or volume. A writer that signs has worked the same one out.
    pub(super) fn new_id(&self, store: &Store) -> Result<SnapshotId> {
        Ok(SnapshotId(match &self.id_seed {
            Some(seed) => snapshot_id::signed(seed, self.shared.ids.fetch_add(1, Ordering::SeqCst)),
            None => store.host.random()?,
        }))
    }

    pub(super) fn append_pages(&mut self, store: &Store, pages: &[Bytes]) -> Result<()> {
        require(self.id_seed.is_some(), ErrorCode::BadRequest)?;
        self.pages.push(pages, &mut self.packer.for_nodes(store))
    }

    /// Answers `GetPaths`. The source is then kept, as by a copy.
    pub(super) fn evidence(
        &mut self,
        store: &Store,
        id: SnapshotId,
        offsets: &[u64],
    ) -> Result<v1::Authentication> {
        require(self.id_seed.is_some(), ErrorCode::BadRequest)?;
        let source = self.take_source(store, id)?;
        let evidence = source.evidence(store, offsets)?;
        let volume_version = source.version;
        self.sources.put(source);
        Ok(v1::Authentication { volume_version, ..evidence })
    }

    fn take_source(&mut self, store: &Store, id: SnapshotId) -> Result<Source> {
        if let Some(source) = self.sources.take(id) {
            return Ok(source);
        }
        self.copy_steps += COPY_STEPS_A_JOB;
        let source = Source::open(store, &self.shared, self.tenant.id, id)?;
        // Readers refuse the chunks of a signed snapshot in one that is not signed.
        require(self.id_seed.is_some() || !source.is_signed, ErrorCode::SnapshotNotFound)?;
        Ok(source)
    }

    /// Takes what the last call produced. `unpublished` counts the segments sealed before it that
    /// the log does not have yet.
    pub(super) fn take_output(&mut self, unpublished: usize) -> Packed {
        let output = mem::take(&mut self.packer.output);
        self.copy_steps = 0;
        self.packer.recent.trim(unpublished + output.segments.len() + 1);
        output
    }

    pub(super) fn append(&mut self, store: &Store, batch: Vec<Prepared>) -> Result<()> {
        let mut last = None;
        for chunk in batch {
            // Repeats weigh nothing in a request, so no failed look-up may store each of them.
            let repeated = last.filter(|&(label, _)| label == chunk.label);
            let id = match repeated {
                Some((_, id)) => {
                    self.deltas.expect(Position::After(id));
                    id
                }
                None => self.find_or_add(store, &chunk)?,
            };
            last = Some((chunk.label, id));
            self.recipe.push_chunk(
                id,
                chunk.label.fingerprint,
                chunk.content.len() as u32,
                &mut self.packer.for_nodes(store),
            )?;
        }
        Ok(())
    }

    pub(super) fn find_or_add(&mut self, store: &Store, chunk: &Prepared) -> Result<ChunkId> {
        let Some(id) = self.packer.hold_duplicate(store, chunk.stored_as, &chunk.label) else {
            return self.add_new(store, chunk);
        };
        self.deltas.expect(Position::After(id));
        Ok(id)
    }

    /// Appends some of `ranges` of an earlier snapshot, and leaves the rest there.
    pub(super) fn copy(
        &mut self,
        store: &Store,
        origin: Origin,
        ranges: &mut VecDeque<Range<u64>>,
        now: i64,
    ) -> Result<()> {
        let mut source = self.take_source(store, origin.id)?;
        require([0, source.version].contains(&origin.version), ErrorCode::Conflict)?;
        if source.is_damaged {
            let is_only = *self.damaged_volume.get_or_insert(source.id) == source.id;
            require(is_only && self.shared.is_volume(), ErrorCode::Damaged)?;
        }
        {
            let mut vetted = self.shared.vetted(store);
            vetted.recipe.take_if(|known| source.clear_of != Some(*known));
            vetted.has_copied = true;
        }
        for _ in 0..COPY_STEPS_A_JOB {
            let Some(range) = ranges.front_mut() else { break };
            self.copy_steps += 1;
            let cursor = source.cursor.as_mut().ok_or(ErrorCode::OutOfRange)?;
            let length = source.length;
            if origin.of_tree {
                require(range.end <= cursor.root().length - length, ErrorCode::OutOfRange)?;
                let (place, sink) =
                    (length + range.start..length + range.end, &mut self.packer.for_nodes(store));
                range.start = self.pages.copy_step(store, cursor, &place, sink)? - length;
            } else {
                require(range.end <= length, ErrorCode::OutOfRange)?;
                let reached = self.copy_step(store, cursor, range, length, now)?;
                let copied = reached - mem::replace(&mut range.start, reached);
                self.shared.locality.count_copied(store, copied);
            }
            ranges.pop_front_if(|range| range.is_empty());
        }
        self.sources.put(source);
        Ok(())
    }

    /// Whether a snapshot may be copied from; nothing if this has to be called again to find out.
    /// If it `is_thorough`, it first reads the nodes of the snapshot's recipe.
    pub(super) fn probe(
        &mut self,
        store: &Store,
        id: SnapshotId,
        is_thorough: bool,
    ) -> Result<Option<bool>> {
        let mut source = match self.sources.take(id) {
            Some(source) => {
                // The client asks again because time has passed.
                (self.vet.is_none() && self.nodes.is_none()).then(|| store.look_for_damage(true));
                source
            }
            None => match self.take_source(store, id) {
                Err(ErrorCode::SnapshotNotFound) => return Ok(Some(false)),
                source => source?,
            },
        };
        let root = source.cursor.as_ref().map(Cursor::root);
        if is_thorough && self.vet.is_none() {
            let mut nodes = self.nodes.take().unwrap_or_else(|| Box::new(NodeWalk::new(root)));
            self.nodes = (!nodes.step(store)?).then_some(nodes);
        }
        let mut answer = self.nodes.is_none().then_some(!source.is_damaged);
        let is_settled = source.clear_of == Some(store.known_damage()) || source.is_damaged;
        if self.vet.is_some() || (answer.is_some() && !is_settled) {
            let verdict = self.vet(store, root)?;
            (answer, source.clear_of) = (verdict.map(|it| it.is_some()), verdict.flatten());
        }
        self.sources.put(source);
        Ok(answer)
    }

    /// Goes some way through the recipe beneath `root`. At its end, it returns the damage that the
    /// recipe is clear of, or `Some(None)` if part of it is lost.
    pub(super) fn vet(
        &mut self,
        store: &Store,
        root: Option<Link>,
    ) -> Result<Option<Option<Known>>> {
        let mut vet = self.vet.take().unwrap_or_else(|| Box::new(Vet::new(store, root)));
        let verdict = vet.step(store)?.map(|is_whole| is_whole.then_some(vet.known));
        self.vet = verdict.is_none().then_some(vet);
        Ok(verdict)
    }

    /// Ends the open segment, and returns the root of all that was appended, with what its record
    /// says of its size. More may follow.
    pub(super) fn root(
        &mut self,
        store: &Store,
        tree_end: Option<&v1::TreeEnd>,
    ) -> Result<(Option<Link>, v1::Snapshot)> {
        require(tree_end.is_some() == self.id_seed.is_some(), ErrorCode::BadRequest)?;
        let (mut recipe, length) = (self.recipe.clone(), self.length());
        if let Some(end) = tree_end {
            let sink = &mut self.packer.for_nodes(store);
            recipe.push_subtree(self.pages.root(end, sink)?, sink)?;
        }
        let overhead = quota::overhead(length, recipe.surplus(), recipe.length() - length);
        let root = recipe.finish(&mut self.packer.for_nodes(store))?;
        self.packer.seal();
        let is_signed = tree_end.is_some();
        Ok((root, v1::Snapshot { length, overhead, is_signed, ..Default::default() }))
    }

    pub(super) fn seal(&mut self, store: &Store) -> Result<()> {
        self.pages.store(&mut self.packer.for_nodes(store))?;
        self.packer.seal();
        Ok(())
    }

    /// Frees all but the recipe's open nodes, and holds only what they and the sources lead to.
    /// Every segment must be published.
    pub(super) fn shrink(&mut self) {
        (self.packer.recent, self.deltas) = (Recent::default(), DeltaMaker::default());
        let mut holds = Vec::new();
        for (runs, links) in [&self.recipe, &self.pages.recipe].map(RecipeBuilder::loose_ends) {
            holds.extend(runs.iter().copied().map(Hold::Chunks));
            holds.extend(links.map(|link| Hold::Tree(Box::new(*link))));
        }
        holds.extend(self.offered.iter().map(|&(id, ..)| Hold::Chunks(id.into())));
        holds.extend(self.sources.rewind().map(|root| Hold::Tree(Box::new(root))));
        self.shared.holds.replace(holds);
    }

    fn add_new(&mut self, store: &Store, chunk: &Prepared) -> Result<ChunkId> {
        let (keys, length) = (store.keys(), chunk.content.len());
        let delta = match self.take_draft(store, &keys, chunk) {
            Some(draft) => draft.delta.as_ref().map(|(base, delta)| (base.run, delta.as_slice())),
            None => self.make_delta(store, &keys, chunk).map(|base| (base, self.deltas.delta())),
        };
        let (encoding, encoded) = match delta {
            Some((base, delta)) => (Encoding::Delta { base }, delta),
            None => (Encoding::Whole, chunk.content.as_ref()),
        };
        let could_be_delta =
            encoding == Encoding::Whole && chunk.similar.iter().any(Option::is_some);
        if could_be_delta && chunk.reach.defers() {
            self.deferred_bytes += length as u64;
        }
        let Prepared { label, domain, sketch, .. } = *chunk;
        self.packer.add(store, keys, NewChunk { label, domain, length, encoding, encoded, sketch })
    }

    /// The draft of a chunk, if it will do. Its base is then held.
    fn take_draft<'a>(
        &mut self,
        store: &Store,
        keys: &Keys,
        chunk: &'a Prepared,
    ) -> Option<&'a Draft> {
        let draft = chunk.draft.as_deref().filter(|draft| draft.generation == keys.newest())?;
        let is_fit = self.similar(chunk).eq(chunk.similar.into_iter().flatten())
            && match &draft.delta {
                Some((base, _)) => {
                    store.hold_base(&self.shared.holds, draft.version, base.run, &base.closure)
                }
                None => draft.before == self.deltas.trail,
            };
        is_fit.then(|| {
            self.deltas.trail = draft.after;
            draft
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
    fn make_delta(&mut self, store: &Store, keys: &Keys, chunk: &Prepared) -> Option<Run> {
        if store.settings.delta_depth == 0 || self.shared.is_volume() {
            return None;
        }
        let version = self.packer.recent.refresh(store).ok()?;
        let (reader, similar) = (Reader::with(store, &self.packer.recent), self.similar(chunk));
        let base = drafts::encode(&mut self.deltas, reader, keys, chunk, similar)?;
        store.hold_base(&self.shared.holds, version, base.run, &base.closure).then_some(base.run)
    }

    /// Appends a subtree, or the chunks of one leaf. Returns the offset that it reached.
    fn copy_step(
        &mut self,
        store: &Store,
        cursor: &mut Cursor,
        range: &Range<u64>,
        source_length: u64,
        now: i64,
    ) -> Result<u64> {
        // Whether the result can be read is settled before it is committed.
        let reader = Reader::new(store).healing();
        let accepts = |level| match self.shared.is_volume() {
            true => self.recipe.can_make_way(level),
            false => self.recipe.accepts(level),
        };
        if let Some(link) =
            store.steadily(|| cursor.subtree(reader, range, source_length, accepts))?
        {
            self.recipe.push_subtree(link, &mut self.packer.for_nodes(store))?;
            return Ok(range.start + link.length);
        }
        let mut reached = range.start;
        let stretches = store.steadily_past_damage(
            || cursor.stretches(reader, range).map(<[_]>::to_vec),
            |all| all.iter().any(Stretch::is_gap),
        )?;
        for stretch @ Stretch { range: Range { start, end }, chunk, lock, is_hole } in &stretches {
            if *is_hole {
                let part = stretch.overlap(range);
                self.recipe.push_zeros(part.end - part.start)?;
                reached = range.end.min(*end);
                continue;
            }
            let (record, start, end) = (chunk.as_ref().ok_or(ErrorCode::Damaged)?, *start, *end);
            let row = &record.row;
            require(lock.is_some() == store.is_client_encrypted, ErrorCode::OutOfRange)?;
            if let Some(lock) = lock {
                let (lock, sink) =
                    (lock.narrowed(&stretch.overlap(range)), &mut self.packer.for_nodes(store));
                self.recipe.push_locked(row.id, row.fingerprint, row.length, lock, sink)?;
            } else if range.start <= start && end <= range.end {
                let sink = &mut self.packer.for_nodes(store);
                self.recipe.push_chunk(row.id, row.fingerprint, row.length, sink)?;
                self.deltas.expect(Position::After(row.id));
            } else {
                let whole = store.steadily(|| reader.verified(&*reader.again(record)?))?;
                let part = stretch.overlap(range);
                let piece = vec![whole.slice(part.start as usize..part.end as usize)];
                self.deltas.expect(Position::At(row.id));
                let batches = prepare(store, self.tenant, &self.shared, vec![piece], now)?;
                batches.into_iter().try_for_each(|batch| self.append(store, batch))?;
            }
            reached = end.min(range.end);
        }
        require(reached > range.start, ErrorCode::Damaged)?;
        Ok(reached)
    }
}
