//! The part of the reducer that copies ranges of earlier snapshots, and checks that it may.

use alloc::{boxed::Box, collections::VecDeque, vec};
use core::{mem, ops::Range};

use sealstore_format::{ErrorCode, Link, Result, SnapshotId, require};
use sealstore_log::DamageVersion;
use sealstore_proto::v1;
use sealstore_read::{Cursor, Extent};
use sealstore_write::BasePosition;

use super::{COPY_STEPS_A_JOB, Reducer};
use crate::{
    context::UploadContext,
    prepare,
    sources::{Origin, Source},
    vet::{NodeWalk, Vet},
};

impl Reducer {
    /// Appends some of `ranges` of an earlier snapshot, and leaves the rest there.
    pub(crate) fn copy(
        &mut self,
        cx: &UploadContext,
        origin: Origin,
        ranges: &mut VecDeque<Range<u64>>,
        now: i64,
    ) -> Result<()> {
        let mut source = self.take_source(cx, origin.id)?;
        require([0, source.version].contains(&origin.version), ErrorCode::Conflict)?;
        if source.is_damaged {
            let is_only = *self.damaged_volume.get_or_insert(source.id) == source.id;
            require(is_only && self.shared.kind.may_copy_damage(), ErrorCode::Damaged)?;
        }
        {
            let mut vetted = self.shared.vetted(&cx.log);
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
                    (length + range.start..length + range.end, &mut self.packer.for_nodes(cx));
                range.start = self.pages.copy_step(&cx.chunks, cursor, &place, sink)? - length;
            } else {
                require(range.end <= length, ErrorCode::OutOfRange)?;
                let reached = self.copy_step(cx, cursor, range, length, now)?;
                let copied = reached - mem::replace(&mut range.start, reached);
                self.shared.locality.count_copied(cx, copied);
            }
            ranges.pop_front_if(|range| range.is_empty());
        }
        self.sources.put(source);
        Ok(())
    }

    /// Appends a subtree, or the chunks of one leaf. Returns the offset that it reached.
    fn copy_step(
        &mut self,
        cx: &UploadContext,
        cursor: &mut Cursor,
        range: &Range<u64>,
        source_length: u64,
        now: i64,
    ) -> Result<u64> {
        // Whether the result can be read is settled before it is committed.
        let reader = cx.chunks.reader().healing();
        let accepts = |level| self.shared.kind.takes_subtree(&self.recipe, level);
        if let Some(link) =
            cx.chunks.retrying(|| cursor.subtree(reader, range, source_length, accepts))?
        {
            self.recipe.push_subtree(link, &mut self.packer.for_nodes(cx))?;
            return Ok(range.start + link.length);
        }
        let mut reached = range.start;
        let stretches = cx.chunks.retrying_past_damage(
            || cursor.extents(reader, range).map(<[_]>::to_vec),
            |all| all.iter().any(Extent::is_gap),
        )?;
        for stretch @ Extent { range: Range { start, end }, chunk, lock, is_hole } in &stretches {
            if *is_hole {
                let part = stretch.overlap(range);
                self.recipe.push_zeros(part.end - part.start)?;
                reached = range.end.min(*end);
                continue;
            }
            let (record, start, end) = (chunk.as_ref().ok_or(ErrorCode::Damaged)?, *start, *end);
            let row = &record.row;
            require(lock.is_some() == cx.log.is_client_encrypted(), ErrorCode::OutOfRange)?;
            if let Some(lock) = lock {
                let (lock, sink) =
                    (lock.narrowed(&stretch.overlap(range)), &mut self.packer.for_nodes(cx));
                self.recipe.push_locked(row.id, row.fingerprint, row.length, lock, sink)?;
            } else if range.start <= start && end <= range.end {
                let sink = &mut self.packer.for_nodes(cx);
                self.recipe.push_chunk(row.id, row.fingerprint, row.length, sink)?;
                self.deltas.expect(BasePosition::After(row.id));
            } else {
                let whole = cx.chunks.retrying(|| reader.verified(&*reader.again(record)?))?;
                let part = stretch.overlap(range);
                let piece = vec![whole.slice(part.start as usize..part.end as usize)];
                self.deltas.expect(BasePosition::At(row.id));
                let batches = prepare::prepare(cx, self.tenant, &self.shared, vec![piece], now)?;
                batches.into_iter().try_for_each(|batch| self.append(cx, batch))?;
            }
            reached = end.min(range.end);
        }
        require(reached > range.start, ErrorCode::Damaged)?;
        Ok(reached)
    }

    fn take_source(&mut self, cx: &UploadContext, id: SnapshotId) -> Result<Source> {
        if let Some(source) = self.sources.take(id) {
            return Ok(source);
        }
        self.copy_steps += COPY_STEPS_A_JOB;
        let source = Source::open(&cx.log, &self.shared, self.tenant.id, id)?;
        // Readers refuse the chunks of a signed snapshot in one that is not signed.
        require(
            self.shared.kind.id_seed().is_some() || !source.is_signed,
            ErrorCode::SnapshotNotFound,
        )?;
        Ok(source)
    }

    /// Answers `GetPaths`. The source is then kept, as by a copy.
    pub(crate) fn evidence(
        &mut self,
        cx: &UploadContext,
        id: SnapshotId,
        offsets: &[u64],
    ) -> Result<v1::Authentication> {
        require(self.shared.kind.id_seed().is_some(), ErrorCode::BadRequest)?;
        let source = self.take_source(cx, id)?;
        let evidence = source.evidence(&cx.chunks, offsets)?;
        let volume_version = source.version;
        self.sources.put(source);
        Ok(v1::Authentication { volume_version, ..evidence })
    }

    /// Whether a snapshot may be copied from; nothing if this has to be called again to find out.
    /// If it `is_thorough`, it first reads the nodes of the snapshot's recipe.
    pub(crate) fn probe(
        &mut self,
        cx: &UploadContext,
        id: SnapshotId,
        is_thorough: bool,
    ) -> Result<Option<bool>> {
        let mut source = match self.sources.take(id) {
            Some(source) => {
                // The client asks again because time has passed.
                (self.vet.is_none() && self.nodes.is_none()).then(|| cx.log.look_for_damage(true));
                source
            }
            None => match self.take_source(cx, id) {
                Err(ErrorCode::SnapshotNotFound) => return Ok(Some(false)),
                source => source?,
            },
        };
        let root = source.cursor.as_ref().map(Cursor::root);
        if is_thorough && self.vet.is_none() {
            let mut nodes = self.nodes.take().unwrap_or_else(|| Box::new(NodeWalk::new(root)));
            self.nodes = (!nodes.step(&cx.chunks)?).then_some(nodes);
        }
        let mut answer = self.nodes.is_none().then_some(!source.is_damaged);
        let is_settled = source.clear_of == Some(cx.log.known_damage()) || source.is_damaged;
        if self.vet.is_some() || (answer.is_some() && !is_settled) {
            let verdict = self.vet(cx, root)?;
            (answer, source.clear_of) = (verdict.map(|it| it.is_some()), verdict.flatten());
        }
        self.sources.put(source);
        Ok(answer)
    }

    /// Goes some way through the recipe beneath `root`. At its end, it returns the damage that the
    /// recipe is clear of, or `Some(None)` if part of it is lost.
    pub(crate) fn vet(
        &mut self,
        cx: &UploadContext,
        root: Option<Link>,
    ) -> Result<Option<Option<DamageVersion>>> {
        let mut vet = self.vet.take().unwrap_or_else(|| Box::new(Vet::new(&cx.log, root)));
        let verdict = vet.step(&cx.chunks)?.map(|is_whole| is_whole.then_some(vet.known));
        self.vet = verdict.is_none().then_some(vet);
        Ok(verdict)
    }
}
