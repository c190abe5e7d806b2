//! The part of the reducer that copies ranges of earlier snapshots, and checks that it may.

use alloc::{boxed::Box, collections::VecDeque, vec};
use core::{mem, ops::Range};

use bytes::Bytes;
use sealstore_format::{ErrorCode, Link, Reason, Result, Row, SnapshotId, require};
use sealstore_log::DamageVersion;
use sealstore_proto::v1;
use sealstore_read::Cursor;
use sealstore_write::BasePosition;

use super::Reducer;
use crate::{
    prepare,
    sources::{CopySources, Origin, Source, extents},
    verify::{NodeWalk, Verifier},
};

/// Each step of a copy can store two chunks, so a job that is this short needs little memory.
pub(super) const STEPS_A_JOB: usize = 32;

/// What the reducer keeps for copying.
#[derive(Default)]
pub(super) struct Copying {
    /// The steps that the present job has taken.
    pub(super) steps: usize,
    pub(super) sources: CopySources,
    /// The walks that the present task has begun.
    verifier: Option<Box<Verifier>>,
    nodes: Option<Box<NodeWalk>>,
    /// A volume with lost blocks that the upload has copied from.
    damaged_volume: Option<SnapshotId>,
    copied: Copied,
}

/// What an upload has copied, by which a journal's commit is judged.
#[derive(Clone, Copy, Default)]
pub(crate) struct Copied {
    /// The upload begins with the first so many bytes of this source.
    pub(crate) prefix: Option<(SnapshotId, u64)>,
    /// The bytes that it shares with its sources.
    pub(crate) bytes: u64,
    /// What the present step has stored anew, since it is only part of a chunk.
    recut: u64,
}

impl Copied {
    /// Notes that `range` of `source` was appended at `offset`.
    fn add(&mut self, source: SnapshotId, range: Range<u64>, offset: u64) {
        if range.start == offset && (offset == 0 || self.prefix == Some((source, offset))) {
            self.prefix = Some((source, range.end));
        }
        self.bytes += (range.end - range.start).saturating_sub(mem::take(&mut self.recut));
    }
}

impl Reducer {
    /// Lost blocks that were copied from a volume may go only into that volume.
    pub(crate) fn may_commit_volume(&self, id: &[u8]) -> bool {
        self.copying.damaged_volume.is_none_or(|source| source.0 == *id)
    }

    pub(crate) fn copied(&self) -> Copied {
        self.copying.copied
    }

    /// Appends some of `ranges` of an earlier snapshot, and leaves the rest there.
    pub(crate) fn copy(
        &mut self,
        origin: Origin,
        ranges: &mut VecDeque<Range<u64>>,
        now: i64,
    ) -> Result<()> {
        let mut source = self.take_source(origin.id)?;
        require([0, source.version].contains(&origin.version), ErrorCode::Conflict)?;
        if source.is_damaged {
            let is_only = *self.copying.damaged_volume.get_or_insert(source.id) == source.id;
            require(is_only && self.shared.kind.may_copy_damage(), ErrorCode::Damaged)?;
        }
        {
            let mut verified = self.shared.verified(&self.cx.log);
            verified.recipe.take_if(|known| source.is_damaged || source.clear_of != Some(*known));
            verified.has_copied = true;
        }
        for _ in 0..STEPS_A_JOB {
            let Some(range) = ranges.front_mut() else { break };
            self.copying.steps += 1;
            let cursor = source.cursor.as_mut().ok_or(ErrorCode::OutOfRange)?;
            let length = source.length;
            if origin.of_tree {
                require(range.end <= cursor.root().length - length, ErrorCode::OutOfRange)?;
                let place = length + range.start..length + range.end;
                let reached =
                    self.pages.copy_step(&self.cx.chunks, cursor, &place, &mut self.packer)?;
                range.start = reached - length;
            } else {
                require(range.end <= length, ErrorCode::OutOfRange)?;
                let offset = self.length();
                let reached = self.copy_step(cursor, range, length, now)?;
                self.copying.copied.add(source.id, range.start..reached, offset);
                let copied = reached - mem::replace(&mut range.start, reached);
                self.shared.locality.count_copied(&self.cx.settings, copied);
                if let Some(added) = source.checkpoint_added {
                    self.added.count_resumed(copied, added, length);
                }
            }
            ranges.pop_front_if(|range| range.is_empty());
        }
        self.copying.sources.put(source);
        Ok(())
    }

    /// Appends a subtree, or the chunks of one leaf. Returns the offset that it reached.
    fn copy_step(
        &mut self,
        cursor: &mut Cursor,
        range: &Range<u64>,
        source_length: u64,
        now: i64,
    ) -> Result<u64> {
        let chunks = self.cx.chunks.clone();
        // Whether the result can be read is settled before it is committed.
        let reader = chunks.reader().healing();
        let accepts = |level| self.shared.kind.takes_subtree(&self.recipe, level);
        let subtree = chunks.retrying(|| cursor.subtree(reader, range, source_length, accepts))?;
        if let Some(link) = subtree {
            self.recipe.push_subtree(link, &mut self.packer)?;
            return Ok(range.start + link.length);
        }
        let mut reached = range.start;
        for extent in extents(&chunks, cursor, range)? {
            let part = extent.overlap(range);
            reached = range.end.min(extent.range.end);
            if extent.is_hole {
                self.recipe.push_zeros(part.end - part.start)?;
                continue;
            }
            let record = extent.chunk.ok_or(ErrorCode::Damaged)?;
            let Row { id, fingerprint, length, .. } = record.row;
            let is_client_encrypted = self.cx.log.is_client_encrypted();
            require(extent.lock.is_some() == is_client_encrypted, ErrorCode::OutOfRange)?;
            if let Some(lock) = extent.lock {
                let lock = lock.narrowed(&part);
                self.recipe.push_locked(id, fingerprint, length, lock, &mut self.packer)?;
            } else if range.start <= extent.range.start && extent.range.end <= range.end {
                self.recipe.push_chunk(id, fingerprint, length, &mut self.packer)?;
                self.deltas.expect(BasePosition::After(id));
            } else {
                let whole = chunks.retrying(|| reader.verified(&*reader.again(&record)?))?;
                let piece = vec![vec![whole.slice(part.start as usize..part.end as usize)]];
                self.copying.copied.recut += part.end - part.start;
                self.deltas.expect(BasePosition::At(id));
                let batches = prepare::prepare(&self.cx, self.tenant, &self.shared, piece, now)?;
                batches.into_iter().try_for_each(|batch| self.append(batch))?;
            }
        }
        require(reached > range.start, ErrorCode::Damaged)?;
        Ok(reached)
    }

    /// A journal only grows, so a client that asks about one anew can be shown its present version.
    fn close_outgrown_journal(&mut self, id: SnapshotId) {
        let now = self.cx.log.volume(self.tenant.id, &id.0).and_then(|it| it.snapshot);
        let version = now.filter(|it| it.is_journal).and_then(|it| Some(it.volume?.version));
        if let Some(source) = self.copying.sources.take(id)
            && version.is_none_or(|version| version == source.version)
        {
            self.copying.sources.put(source);
        }
    }

    pub(super) fn take_source(&mut self, id: SnapshotId) -> Result<Source> {
        if let Some(source) = self.copying.sources.take(id) {
            return Ok(source);
        }
        self.copying.steps += STEPS_A_JOB;
        let source = Source::open(&self.cx.log, &self.shared, self.tenant.id, id)?;
        // Readers refuse the chunks of a signed snapshot in one that is not signed.
        let may_copy = self.shared.kind.id_seed().is_some() || !source.is_signed;
        require(may_copy, ErrorCode::SnapshotNotFound).map(|()| source)
    }

    /// Answers `GetPaths`. The source is then kept, as by a copy.
    pub(crate) fn evidence(
        &mut self,
        id: SnapshotId,
        offsets: &[u64],
    ) -> Result<v1::Authentication> {
        require(self.shared.kind.id_seed().is_some(), Reason::BadSigning)?;
        if offsets.is_empty() {
            self.close_outgrown_journal(id);
        }
        let source = self.take_source(id)?;
        let evidence = source.evidence(&self.cx.chunks, offsets)?;
        let volume_version = source.version;
        self.copying.sources.put(source);
        Ok(v1::Authentication { volume_version, ..evidence })
    }

    /// Whether a snapshot may be copied from; nothing if this has to be called again to find out.
    /// If it `is_thorough`, it first reads the nodes of the snapshot's recipe.
    pub(crate) fn probe(&mut self, id: &Bytes, is_thorough: bool) -> Result<Option<bool>> {
        let answer = match SnapshotId::try_from(id) {
            Ok(id) => self.probe_source(id, is_thorough)?,
            Err(_) => Some(false),
        };
        if answer == Some(false) {
            self.shared.verified(&self.cx.log).was_refused = true;
        }
        Ok(answer)
    }

    fn probe_source(&mut self, id: SnapshotId, is_thorough: bool) -> Result<Option<bool>> {
        let is_new_request = self.copying.verifier.is_none() && self.copying.nodes.is_none();
        // A client that asks about an open source again does so because time has passed.
        if is_new_request && self.copying.sources.has(id) {
            self.cx.log.look_for_damage(true);
            self.close_outgrown_journal(id);
        }
        let mut source = match self.take_source(id) {
            Err(ErrorCode::SnapshotNotFound) => return Ok(Some(false)),
            source => source?,
        };
        let root = source.root();
        if is_thorough && self.copying.verifier.is_none() {
            let new = || Box::new(NodeWalk::new(root));
            let mut nodes = self.copying.nodes.take().unwrap_or_else(new);
            self.copying.nodes = (!nodes.step(&self.cx.chunks)?).then_some(nodes);
        }
        let mut answer = self.copying.nodes.is_none().then_some(!source.is_damaged);
        let is_settled = source.clear_of == Some(self.cx.log.known_damage()) || source.is_damaged;
        if self.copying.verifier.is_some() || (answer.is_some() && !is_settled) {
            let verdict = self.verify(root)?;
            (answer, source.clear_of) = (verdict.map(|it| it.is_some()), verdict.flatten());
        }
        self.copying.sources.put(source);
        Ok(answer)
    }

    /// Goes some way through the recipe of a withheld commit. Returns whether all of it is sound.
    pub(crate) fn verify_commit(&mut self, root: Option<Link>) -> Result<bool> {
        let Some(known) = self.verify(root)? else { return Ok(false) };
        self.shared.verified(&self.cx.log).recipe = Some(known.ok_or(ErrorCode::Conflict)?);
        Ok(true)
    }

    /// Goes some way through the recipe beneath `root`. At its end, it returns the damage that the
    /// recipe is clear of, or `Some(None)` if part of it is lost.
    fn verify(&mut self, root: Option<Link>) -> Result<Option<Option<DamageVersion>>> {
        let new = || Box::new(Verifier::new(&self.cx.log, root));
        let mut walk = self.copying.verifier.take().unwrap_or_else(new);
        let verdict = walk.step(&self.cx.chunks)?.map(|is_whole| is_whole.then_some(walk.known));
        self.copying.verifier = verdict.is_none().then_some(walk);
        Ok(verdict)
    }
}
