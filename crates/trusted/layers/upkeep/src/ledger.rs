//! What one run knows of every chunk and container. It comes from the log, never from an index.

use alloc::{collections::BTreeMap, sync::Arc, vec, vec::Vec};

use sealstore_format::{
    ChunkId, ErrorCode, Generation, Home, MAX_SEGMENT_CHUNKS, ObjectId, Parser, Places, Result,
    SegmentId, WireWriter, count_spans, for_each_move,
};
use sealstore_log::{Entry, Log};
use sealstore_proto::internal::{ContainerName, Placement};
use spin::Mutex;

use crate::paged::{Paged, Value};

/// Containers of about the same age build on the same others, which are then still in the cache.
const SORTED_AT_ONCE: usize = 1 << 16;

#[derive(Clone, Copy)]
pub(crate) enum Flag {
    /// A snapshot or an upload needs it.
    Live,
    /// A recipe node that marking has gone through.
    Marked,
    /// It is live, and builds on a chunk that is not.
    ToFold,
    /// The walk that encodes has reached it.
    Reached,
    /// The walk that encodes has gone through it as a recipe node.
    Entered,
    /// The walk that encodes is done with it.
    Settled,
    /// A newest snapshot builds on it where it lies.
    NewestBase,
    /// A running upload builds on it, so it must not become any deeper.
    BuiltOn,
    /// This run has failed to read it.
    Unreadable,
    /// A recipe node beneath which a recipe check has found nothing lost.
    Checked,
    /// A recipe node that the search for lost chunks has gone through.
    Searched,
}

/// What a run has noted of one chunk.
#[derive(Clone, Copy, Default)]
pub(crate) struct Mark {
    flags: u16,
    /// No less than the longest chain of deltas that ends in it.
    pub(crate) height: u8,
    /// The deltas that build on it directly. Once at its maximum it stays there.
    pub(crate) dependants: u8,
}

impl Mark {
    pub(crate) fn has(self, flag: Flag) -> bool {
        self.flags & 1 << flag as u8 != 0
    }

    /// Returns whether that was news.
    pub(crate) fn set(&mut self, flag: Flag) -> bool {
        let is_news = !self.has(flag);
        self.flags |= 1 << flag as u8;
        is_news
    }

    pub(crate) fn clear(&mut self, flag: Flag) {
        self.flags &= !(1 << flag as u8);
    }
}

#[derive(Default)]
struct SegmentState {
    places: Arc<Places>,
    /// The entry that added the oldest container that has held any of its chunks.
    first_entry: u64,
    /// The mark of each chunk, by ordinal.
    marks: Vec<Mark>,
    /// For some ordinals, a newer delta that was made against the chunk, or a lost one's duplicate.
    relatives: BTreeMap<u32, ChunkId>,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Container {
    /// The entry that added it.
    pub(crate) sequence: u64,
    /// Its place in that entry.
    rank: u32,
    pub(crate) generation: Generation,
    /// It may hold dead chunks.
    pub(crate) has_waste: bool,
    /// How many chunks have their place in it, by whether they are lost.
    pub(crate) sound: u32,
    pub(crate) lost: u32,
    /// This run has read all of it since it became a suspect.
    pub(crate) is_inspected: bool,
    /// This run has found damage in it that cannot be mended.
    pub(crate) is_damaged: bool,
    /// This run has failed to read its table.
    pub(crate) is_tableless: bool,
}

impl Container {
    pub(crate) fn name(&self, id: ObjectId) -> ContainerName {
        ContainerName { id: id.into(), key_generation: self.generation.0 }
    }

    /// Sorts containers as they were written.
    pub(crate) fn order(&self) -> (u64, u32) {
        (self.sequence, self.rank)
    }

    fn count(&mut self, home: Home) -> &mut u32 {
        if home.is_lost { &mut self.lost } else { &mut self.sound }
    }
}

/// How far a pass over the containers is.
#[derive(Default)]
pub(crate) struct Scan {
    page: u32,
    /// What is left of the last batch.
    batch: vec::IntoIter<(ObjectId, Container)>,
}

pub(crate) struct Ledger {
    segments: Mutex<Paged<SegmentState>>,
    containers: Mutex<Paged<Container>>,
}

impl Ledger {
    pub(crate) fn new(log: &Arc<Log>, containers: u64, budget: usize) -> Self {
        Self {
            segments: Mutex::new(Paged::new(log.clone(), 0, containers, budget / 4 * 3)),
            containers: Mutex::new(Paged::new(log.clone(), 1, containers, budget / 4)),
        }
    }

    /// Takes in the next entry of a log that is being read from `base`.
    pub(crate) fn apply(&self, entry: &Entry, base: u64) -> Result<()> {
        self.place(&Vec::from_iter(entry.placements(base)), entry.position.sequence)?;
        entry.body.retired.iter().try_for_each(|name| self.retire(ObjectId::try_from(&name.id)?))
    }

    /// Moves chunks as an entry with this number would.
    pub(crate) fn place(&self, placements: &[&Placement], sequence: u64) -> Result<()> {
        let (mut segments, mut containers) = (self.segments.lock(), self.containers.lock());
        for (Placement { container, has_waste, .. }, rank) in placements.iter().zip(0..) {
            let Some(name) = container else { continue };
            let generation = Generation(name.key_generation);
            let new = Container {
                sequence,
                rank,
                generation,
                has_waste: *has_waste,
                ..Default::default()
            };
            let id = ObjectId::try_from(&name.id)?.0;
            if containers.with(id, |known| known.has_waste |= has_waste)?.is_none() {
                containers.replace(id, Some(new))?;
            }
        }
        for_each_move(placements.iter().copied(), |id, home, spans| {
            let new = || SegmentState { first_entry: sequence, ..Default::default() };
            let mut segment = segments.replace(id.0, None)?.unwrap_or_else(new);
            for (old, count) in Arc::make_mut(&mut segment.places).apply(home, spans)? {
                containers.with(old.container.0, |left| {
                    left.has_waste = true;
                    *left.count(old) = left.count(old).saturating_sub(count);
                })?;
            }
            if let Some(home) = home {
                let count = count_spans(spans)?;
                containers.with(home.container.0, |it| {
                    // A shortened log names a container some entries before its lost chunks.
                    segment.first_entry = segment.first_entry.min(it.sequence);
                    *it.count(home) = it.count(home).saturating_add(count)
                })?;
            }
            segment.marks.resize(segment.places.span() as usize, Mark::default());
            segments.replace(id.0, (!segment.marks.is_empty()).then_some(segment)).map(drop)
        })
    }

    pub(crate) fn retire(&self, id: ObjectId) -> Result<()> {
        self.containers.lock().replace(id.0, None).map(drop)
    }

    pub(crate) fn places(&self, id: SegmentId) -> Result<Arc<Places>> {
        Ok(self.segments.lock().with(id.0, |segment| segment.places.clone())?.unwrap_or_default())
    }

    pub(crate) fn home(&self, id: ChunkId) -> Result<Option<Home>> {
        Ok(self.places(id.segment)?.of(id.ordinal))
    }

    /// Whether a chunk was first stored after the entry `sequence`. Its container cannot tell,
    /// since healing and gc move old chunks into new containers.
    pub(crate) fn is_later(&self, id: ChunkId, sequence: u64) -> Result<bool> {
        let is_later = |segment: &mut SegmentState| segment.first_entry > sequence;
        self.segments.lock().with(id.segment.0, is_later)?.ok_or(ErrorCode::Damaged)
    }

    pub(crate) fn is_lost(&self, id: ChunkId) -> Result<bool> {
        Ok(self.home(id)?.is_some_and(|home| home.is_lost))
    }

    /// Lets `change` see or change a chunk's mark, if the chunk exists.
    pub(crate) fn with<T>(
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
    pub(crate) fn mark(&self, id: ChunkId) -> Result<Mark> {
        self.with(id, |mark| *mark)?.ok_or(ErrorCode::Damaged)
    }

    /// Flags a chunk if it exists. Returns whether that was news.
    pub(crate) fn try_set(&self, id: ChunkId, flag: Flag) -> Result<bool> {
        Ok(self.with(id, |mark| mark.set(flag))? == Some(true))
    }

    /// Flags a chunk that must exist. Returns whether that was news.
    pub(crate) fn set(&self, id: ChunkId, flag: Flag) -> Result<bool> {
        self.with(id, |mark| mark.set(flag))?.ok_or(ErrorCode::Damaged)
    }

    pub(crate) fn relative(&self, id: ChunkId) -> Result<Option<ChunkId>> {
        let relative = |segment: &mut SegmentState| segment.relatives.get(&id.ordinal).copied();
        Ok(self.segments.lock().with(id.segment.0, relative)?.flatten())
    }

    pub(crate) fn set_relative(&self, id: ChunkId, relative: ChunkId) -> Result<()> {
        let set = |segment: &mut SegmentState| segment.relatives.insert(id.ordinal, relative);
        self.segments.lock().with(id.segment.0, set).map(drop)
    }

    pub(crate) fn container(&self, id: ObjectId) -> Result<Option<Container>> {
        self.containers.lock().with(id.0, |container| *container)
    }

    /// Lets `change` see or change what is known of a container, if that exists.
    pub(crate) fn change<T>(
        &self,
        id: ObjectId,
        change: impl FnOnce(&mut Container) -> T,
    ) -> Result<Option<T>> {
        self.containers.lock().with(id.0, change)
    }

    pub(crate) fn pages(&self) -> u32 {
        self.segments.lock().pages()
    }

    /// Lets `change` change every mark on one page.
    pub(crate) fn change_marks(&self, page: u32, change: impl Fn(&mut Mark)) -> Result<()> {
        let mut segments = self.segments.lock();
        segments.page(page)?.values_mut().flat_map(|segment| &mut segment.marks).for_each(change);
        Ok(())
    }

    /// The segments on one page.
    pub(crate) fn segments(&self, page: u32) -> Result<Vec<SegmentId>> {
        Ok(self.segments.lock().page(page)?.keys().copied().map(SegmentId).collect())
    }

    /// The `wanted` chunks on one page.
    pub(crate) fn chunks(
        &self,
        page: u32,
        wanted: impl Fn(Mark, Home) -> bool,
    ) -> Result<Vec<ChunkId>> {
        let mut ids = Vec::new();
        for (&id, SegmentState { places, marks, .. }) in self.segments.lock().page(page)?.iter() {
            let ordinals = (0..)
                .zip(marks)
                .filter(|&(at, &mark)| places.of(at).is_some_and(|home| wanted(mark, home)));
            ids.extend(ordinals.map(|(ordinal, _)| ChunkId { segment: SegmentId(id), ordinal }));
        }
        Ok(ids)
    }

    /// The next of the `wanted` containers that `scan` has not given yet, in the order of the log.
    pub(crate) fn containers(
        &self,
        scan: &mut Scan,
        wanted: impl Fn(&Container) -> bool,
    ) -> Result<Option<Vec<(ObjectId, Container)>>> {
        let (mut containers, mut found) = (self.containers.lock(), Vec::new());
        while scan.page < containers.pages() && found.len() < SORTED_AT_ONCE {
            let all = containers.page(scan.page)?.iter().map(|(&id, &each)| (ObjectId(id), each));
            found.extend(all.filter(|(_, each)| wanted(each)));
            scan.page += 1;
        }
        found.sort_unstable_by_key(|(_, container)| container.order());
        Ok((!found.is_empty()).then_some(found))
    }

    /// The next of the `wanted` containers, one at a time.
    pub(crate) fn next_container(
        &self,
        scan: &mut Scan,
        wanted: impl Fn(&Container) -> bool,
    ) -> Result<Option<(ObjectId, Container)>> {
        if scan.batch.as_slice().is_empty() {
            scan.batch = self.containers(scan, wanted)?.unwrap_or_default().into_iter();
        }
        Ok(scan.batch.next())
    }
}

impl Value for SegmentState {
    fn bytes(&self) -> usize {
        size_of::<Self>() + self.places.bytes() + 4 * self.marks.len() + 40 * self.relatives.len()
    }

    fn write(&self, out: &mut WireWriter) {
        self.places.write(out);
        out.number(self.first_entry);
        for mark in &self.marks {
            let [low, high] = mark.flags.to_le_bytes();
            out.bytes(&[low, high, mark.height, mark.dependants]);
        }
        out.count(self.relatives.len());
        for (&ordinal, &relative) in &self.relatives {
            out.number(ordinal);
            out.chunk_id(relative);
        }
    }

    fn parse(parser: &mut Parser<'_>) -> Result<Self> {
        let places = Arc::new(Places::parse(parser)?);
        let first_entry = parser.number(u64::MAX)?;
        let mark = |[low, high, height, dependants]: [u8; 4]| Mark {
            flags: u16::from_le_bytes([low, high]),
            height,
            dependants,
        };
        let marks = (0..places.span()).map(|_| parser.bytes().map(mark)).collect::<Result<_>>()?;
        let relatives = (0..parser.number(MAX_SEGMENT_CHUNKS)?)
            .map(|_| Ok((parser.number(MAX_SEGMENT_CHUNKS)?, parser.chunk_id()?)));
        Ok(Self { places, first_entry, marks, relatives: relatives.collect::<Result<_>>()? })
    }
}

impl Value for Container {
    fn bytes(&self) -> usize {
        size_of::<Self>()
    }

    fn write(&self, out: &mut WireWriter) {
        out.number(self.sequence);
        out.number(self.rank);
        out.number(self.generation.0);
        out.number(self.has_waste);
        out.number(self.sound);
        out.number(self.lost);
        out.number(self.is_inspected);
        out.number(self.is_damaged);
        out.number(self.is_tableless);
    }

    fn parse(parser: &mut Parser<'_>) -> Result<Self> {
        Ok(Self {
            sequence: parser.number(u64::MAX)?,
            rank: parser.number(u32::MAX)?,
            generation: Generation(parser.number(u32::MAX)?),
            has_waste: parser.number(1u8)? == 1,
            sound: parser.number(u32::MAX)?,
            lost: parser.number(u32::MAX)?,
            is_inspected: parser.number(1u8)? == 1,
            is_damaged: parser.number(1u8)? == 1,
            is_tableless: parser.number(1u8)? == 1,
        })
    }
}
