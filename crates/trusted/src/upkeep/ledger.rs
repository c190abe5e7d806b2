//! What one run knows of every chunk and container. It comes from the log, never from an index.

use alloc::{collections::BTreeMap, sync::Arc, vec::Vec};

use sealstore_proto::internal::Placement;
use spin::Mutex;

use super::paged::{Paged, Value};
use crate::{
    ErrorCode, Result,
    directory::{Places, for_each_move},
    ids::{ChunkId, MAX_SEGMENT_CHUNKS, ObjectId, SegmentId},
    keys::Generation,
    log::Entry,
    store::Store,
    wire::{Parser, Writer},
};

#[derive(Clone, Copy)]
pub(super) enum Flag {
    /// A snapshot or an upload needs it.
    Live,
    /// A recipe node that marking has gone through.
    Marked,
    /// It is live, and builds on a chunk that is not.
    ToFold,
    /// The walk that encodes has reached it,
    Reached,
    /// or gone through it as a recipe node,
    Entered,
    /// or is done with it.
    Settled,
    /// A newest snapshot builds on it where it lies.
    Pinned,
    /// A running upload builds on it, so it must not become any deeper.
    BuiltOn,
}

#[derive(Clone, Copy, Default)]
pub(super) struct Mark {
    flags: u8,
    /// No less than the longest chain of deltas that ends in it.
    pub(super) height: u8,
    /// The deltas that build on it directly. Once at its maximum it stays there.
    pub(super) dependants: u8,
}

impl Mark {
    pub(super) fn has(self, flag: Flag) -> bool {
        self.flags & 1 << flag as u8 != 0
    }

    /// Returns whether that was news.
    pub(super) fn set(&mut self, flag: Flag) -> bool {
        let is_news = !self.has(flag);
        self.flags |= 1 << flag as u8;
        is_news
    }
}

#[derive(Default)]
struct Segment {
    places: Arc<Places>,
    /// By ordinal.
    marks: Vec<Mark>,
    /// For some ordinals, a newer chunk that was a delta against that one.
    relatives: BTreeMap<u32, ChunkId>,
}

#[derive(Clone, Copy)]
pub(super) struct Container {
    /// The entry that added it.
    pub(super) sequence: u64,
    pub(super) generation: Generation,
    /// It may hold dead chunks.
    pub(super) has_waste: bool,
}

pub(super) struct Ledger {
    segments: Mutex<Paged<Segment>>,
    containers: Mutex<Paged<Container>>,
}

impl Ledger {
    pub(super) fn new(store: &Arc<Store>, containers: u64, budget: usize) -> Self {
        Self {
            segments: Mutex::new(Paged::new(store.clone(), 0, containers, budget / 4 * 3)),
            containers: Mutex::new(Paged::new(store.clone(), 1, containers, budget / 4)),
        }
    }

    /// Follows the log, which it has been reading from `base`.
    pub(super) fn apply(&self, entry: &Entry, base: u64) -> Result<()> {
        let (mut segments, mut containers) = (self.segments.lock(), self.containers.lock());
        for Placement { container, has_waste, .. } in entry.placements(base) {
            let Some(name) = container else { continue };
            let (sequence, generation) = (entry.position.sequence, Generation(name.key_generation));
            let new = Container { sequence, generation, has_waste: *has_waste };
            containers.replace(ObjectId::try_from(&name.id)?.0, Some(new))?;
        }
        for_each_move(entry.placements(base), |id, container, spans| {
            let mut segment = segments.replace(id.0, None)?.unwrap_or_default();
            for left in Arc::make_mut(&mut segment.places).apply(container, spans)? {
                containers.with(left.0, |left| left.has_waste = true)?;
            }
            segment.marks.resize(segment.places.span() as usize, Mark::default());
            segments.replace(id.0, (!segment.marks.is_empty()).then_some(segment)).map(drop)
        })?;
        for name in &entry.body.retired {
            containers.replace(ObjectId::try_from(&name.id)?.0, None)?;
        }
        Ok(())
    }

    pub(super) fn places(&self, id: SegmentId) -> Result<Arc<Places>> {
        Ok(self.segments.lock().with(id.0, |segment| segment.places.clone())?.unwrap_or_default())
    }

    /// Lets `change` see or change a chunk's mark, if the chunk exists.
    pub(super) fn with<T>(
        &self,
        id: ChunkId,
        change: impl FnOnce(&mut Mark) -> T,
    ) -> Result<Option<T>> {
        let changed = self.segments.lock().with(id.segment.0, |segment| {
            segment.places.of(id.ordinal)?;
            segment.marks.get_mut(id.ordinal as usize).map(change)
        });
        changed.map(Option::flatten)
    }

    /// The mark of a chunk that must exist.
    pub(super) fn mark(&self, id: ChunkId) -> Result<Mark> {
        self.with(id, |mark| *mark)?.ok_or(ErrorCode::Damaged)
    }

    /// Flags a chunk that must exist. Returns whether that was news.
    pub(super) fn set(&self, id: ChunkId, flag: Flag) -> Result<bool> {
        self.with(id, |mark| mark.set(flag))?.ok_or(ErrorCode::Damaged)
    }

    pub(super) fn relative(&self, id: ChunkId) -> Result<Option<ChunkId>> {
        let relative = |segment: &mut Segment| segment.relatives.get(&id.ordinal).copied();
        Ok(self.segments.lock().with(id.segment.0, relative)?.flatten())
    }

    pub(super) fn set_relative(&self, id: ChunkId, relative: ChunkId) -> Result<()> {
        let set = |segment: &mut Segment| segment.relatives.insert(id.ordinal, relative);
        self.segments.lock().with(id.segment.0, set).map(drop)
    }

    pub(super) fn container(&self, id: ObjectId) -> Result<Option<Container>> {
        self.containers.lock().with(id.0, |container| *container)
    }

    pub(super) fn pages(&self) -> u32 {
        self.segments.lock().pages()
    }

    /// Clears the heights and dependants on one page, for a new survey.
    pub(super) fn clear_chains(&self, page: u32) -> Result<()> {
        let mut segments = self.segments.lock();
        for mark in segments.page(page)?.values_mut().flat_map(|segment| &mut segment.marks) {
            (mark.height, mark.dependants) = (0, 0);
        }
        Ok(())
    }

    /// The chunks on one page whose marks are `wanted`.
    pub(super) fn chunks(&self, page: u32, wanted: impl Fn(Mark) -> bool) -> Result<Vec<ChunkId>> {
        let mut ids = Vec::new();
        for (&id, Segment { places, marks, .. }) in self.segments.lock().page(page)?.iter() {
            let ordinals =
                (0..).zip(marks).filter(|&(at, &mark)| wanted(mark) && places.of(at).is_some());
            ids.extend(ordinals.map(|(ordinal, _)| ChunkId { segment: SegmentId(id), ordinal }));
        }
        Ok(ids)
    }

    /// The `wanted` containers on the pages from `page` on, until there are `enough`, in the order
    /// of the log. It moves `page` past them.
    pub(super) fn containers(
        &self,
        page: &mut u32,
        enough: usize,
        wanted: impl Fn(&Container) -> bool,
    ) -> Result<Vec<(ObjectId, Container)>> {
        let (mut containers, mut found) = (self.containers.lock(), Vec::new());
        while *page < containers.pages() && found.len() < enough {
            let all = containers.page(*page)?.iter().map(|(&id, &each)| (ObjectId(id), each));
            found.extend(all.filter(|(_, each)| wanted(each)));
            *page += 1;
        }
        found.sort_unstable_by_key(|(_, container)| container.sequence);
        Ok(found)
    }
}

impl Value for Segment {
    fn bytes(&self) -> usize {
        size_of::<Self>() + self.places.bytes() + 3 * self.marks.len() + 40 * self.relatives.len()
    }

    fn write(&self, out: &mut Writer) {
        self.places.write(out);
        self.marks.iter().for_each(|mark| out.bytes(&[mark.flags, mark.height, mark.dependants]));
        out.count(self.relatives.len());
        for (&ordinal, &relative) in &self.relatives {
            out.number(ordinal);
            out.chunk_id(relative);
        }
    }

    fn parse(parser: &mut Parser<'_>) -> Result<Self> {
        let places = Arc::new(Places::parse(parser)?);
        let mark = |[flags, height, dependants]: [u8; 3]| Mark { flags, height, dependants };
        let marks = (0..places.span()).map(|_| parser.bytes().map(mark)).collect::<Result<_>>()?;
        let relatives = (0..parser.number(MAX_SEGMENT_CHUNKS)?)
            .map(|_| Ok((parser.number(MAX_SEGMENT_CHUNKS)?, parser.chunk_id()?)));
        Ok(Self { places, marks, relatives: relatives.collect::<Result<_>>()? })
    }
}

impl Value for Container {
    fn bytes(&self) -> usize {
        size_of::<Self>()
    }

    fn write(&self, out: &mut Writer) {
        out.number(self.sequence);
        out.number(self.generation.0);
        out.number(self.has_waste);
    }

    fn parse(parser: &mut Parser<'_>) -> Result<Self> {
        let (sequence, generation) =
            (parser.number(u64::MAX)?, Generation(parser.number(u32::MAX)?));
        Ok(Self { sequence, generation, has_waste: parser.number(1u8)? == 1 })
    }
}
