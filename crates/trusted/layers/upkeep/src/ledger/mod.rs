//! The ledger: what upkeep knows of every chunk, container and recipe. It is worked out from the
//! log and what that leads to, never from an index.
//!
//! `gc` and `optimize` keep theirs from run to run, as a hash tree whose root only the core can
//! make.

mod container;
mod page_file;
mod paged;
mod queues;
mod root;
mod saved;
mod segment;
mod tenant;

use alloc::{collections::BTreeSet, sync::Arc, vec::Vec};

use sealstore_format::{
    ChunkId, ErrorCode, Generation, Home, MAX_DELTA_DEPTH, ObjectId, Places, Result, Run,
    SegmentId, TenantId, count_spans, for_each_move, require,
};
use sealstore_log::{Entry, Log};
use sealstore_proto::internal::Placement;
use spin::Mutex;

pub(crate) use self::{
    container::{Container, DEFAULT_MAX_WASTE_PERCENT},
    page_file::{STALE, WRONG},
    paged::Key,
    queues::{Queue, Scan},
    root::Root,
    saved::{Bookmark, FullPass, Saved},
    segment::{Flag, Holders, Mark},
    tenant::{Judgement, Links, ListTotals, Series, TenantState},
};
use self::{
    page_file::PageFile,
    paged::Paged,
    queues::Queues,
    root::Roots,
    segment::{Segment, add_to},
};

/// A tenant's state can be long, so a page is meant for a few only.
const TENANT_WEIGHT: u64 = 4;

/// How many things a ledger is laid out for.
#[derive(Clone, Copy, Default)]
pub(crate) struct Sizes {
    pub(crate) containers: u64,
    /// Only a ledger knows these. There is about one for each container, unless tiny containers
    /// have been merged.
    pub(crate) segments: u64,
    pub(crate) roots: u64,
    pub(crate) tenants: u64,
}

#[derive(Default)]
struct Tally {
    lost_chunks: u64,
    segments: u64,
    /// For each height, how many chunks have it. Those of height 0 are not counted.
    heights: [u64; MAX_DELTA_DEPTH as usize],
}

pub(crate) struct Ledger {
    file: Arc<PageFile>,
    segments: Mutex<Paged<Segment>>,
    containers: Mutex<Paged<Container>>,
    pub(crate) roots: Roots,
    tenants: Mutex<Paged<TenantState>>,
    pub(crate) queues: Arc<Queues>,
    tally: Mutex<Tally>,
}

impl Ledger {
    /// An empty ledger that lasts for one run.
    pub(crate) fn new(log: &Arc<Log>, sizes: Sizes, budget: usize) -> Self {
        Self::in_file(PageFile::new(log, false), sizes, budget)
    }

    fn in_file(file: Arc<PageFile>, sizes: Sizes, budget: usize) -> Self {
        let queues = Arc::<Queues>::default();
        let share = |sixteenths| budget / 16 * sixteenths;
        Self {
            segments: Mutex::new(Paged::new(
                &file,
                0,
                sizes.containers.max(sizes.segments),
                share(10),
            )),
            containers: Mutex::new(Paged::new(&file, 1, sizes.containers, share(4))),
            roots: Roots {
                map: Mutex::new(Paged::new(&file, 2, sizes.roots, share(1))),
                queues: queues.clone(),
            },
            tenants: Mutex::new(Paged::new(&file, 3, sizes.tenants * TENANT_WEIGHT, share(1))),
            queues,
            tally: Mutex::default(),
            file,
        }
    }

    /// Whether the store has grown so much that the ledger should be laid out anew.
    pub(crate) fn is_outgrown_by(&self, sizes: Sizes) -> bool {
        self.segments.lock().is_outgrown_by(sizes.containers.max(sizes.segments))
            || self.roots.map.lock().is_outgrown_by(sizes.roots)
            || self.tenants.lock().is_outgrown_by(sizes.tenants * TENANT_WEIGHT)
    }

    /// The next page of segments that `scan` has not given yet.
    pub(crate) fn next_page(&self, scan: &mut Scan) -> Option<u32> {
        self.queues.next_of(scan, self.pages())
    }

    /// Takes the next page of the scan's queue out of that, if no work is left on it. Returns
    /// false at the queue's end.
    pub(crate) fn prune_next(&self, scan: &mut Scan) -> Result<bool> {
        let Some((queue, page)) = scan.queue.zip(self.queues.next_of(scan, u32::MAX)) else {
            return Ok(false);
        };
        let any_container = |waits: fn(&Container) -> bool| {
            self.containers.lock().page(page).map(|all| all.values().any(waits))
        };
        let any_root = |waits: fn(&Root) -> bool| {
            self.roots.map.lock().page(page).map(|all| all.values().any(waits))
        };
        let any_chunk = |waits: fn(Mark) -> bool| {
            self.chunks(page, |mark, _| waits(mark)).map(|ids| !ids.is_empty())
        };
        let has_work = match queue {
            Queue::Unsurveyed => any_container(|it| !it.is_surveyed),
            Queue::Wasteful => any_container(|it| it.may_waste_over(DEFAULT_MAX_WASTE_PERCENT)),
            Queue::Tiny => any_container(|it| it.is_tiny),
            Queue::Unheld => any_root(|it| !it.is_held),
            Queue::Purged => any_root(|it| it.is_purged),
            Queue::Dead => any_chunk(|it| !it.is_live()),
            Queue::Outdated => any_chunk(Mark::is_outdated),
            Queue::Wanted => Ok(self.segments.lock().page(page)?.values().any(|it| it.is_wanted)),
        }?;
        if !has_work {
            self.queues.remove(queue, page);
        }
        Ok(true)
    }

    /// Takes in the next entry of a log that is being read from `base`.
    pub(crate) fn apply(&self, entry: &Entry, base: u64) -> Result<()> {
        self.place(&Vec::from_iter(entry.placements(base)), entry.position.sequence)?;
        entry.body.retired.iter().try_for_each(|name| self.retire(ObjectId::try_from(&name.id)?))
    }

    /// Moves chunks as an entry with this number would.
    pub(crate) fn place(&self, placements: &[&Placement], sequence: u64) -> Result<()> {
        for (Placement { container, has_waste, .. }, rank) in placements.iter().zip(0..) {
            let Some(name) = container else { continue };
            let id = ObjectId::try_from(&name.id)?;
            if self.container(id)?.is_none() {
                let generation = Generation(name.key_generation);
                let new = Container { sequence, rank, generation, ..Default::default() };
                let mut containers = self.containers.lock();
                containers.replace(id.0, Some(new))?;
                self.queues.add(Queue::Unsurveyed, containers.page_of(id.0));
            }
            has_waste.then(|| self.note_waste(id)).transpose()?;
        }
        for_each_move(placements.iter().copied(), |id, home, spans| {
            let mut segments = self.segments.lock();
            let mut segment = segments.replace(id.0, None)?.unwrap_or_else(|| {
                self.queues.add(Queue::Dead, segments.page_of(id.0));
                self.queues.add(Queue::Outdated, segments.page_of(id.0));
                self.tally.lock().segments += 1;
                let mut new = Segment::default();
                new.first_entry = sequence;
                new
            });
            for (old, count) in Arc::make_mut(&mut segment.places).apply(home, spans)? {
                self.note_waste(old.container)?;
                self.count_chunks(old, -i64::from(count))?;
            }
            if let Some(home) = home {
                // A shortened log names a container some entries before its lost chunks.
                let added_by = self.count_chunks(home, count_spans(spans)?.into())?;
                segment.first_entry = segment.first_entry.min(added_by.unwrap_or(sequence));
            }
            segment.marks.resize(segment.places.span() as usize, Mark::default());
            self.tally.lock().segments -= u64::from(segment.marks.is_empty());
            segments.replace(id.0, (!segment.marks.is_empty()).then_some(segment)).map(drop)
        })
    }

    /// Changes the number of chunks with this home, and returns the entry that added its container.
    fn count_chunks(&self, home: Home, step: i64) -> Result<Option<u64>> {
        let lost_chunks = &mut self.tally.lock().lost_chunks;
        *lost_chunks = lost_chunks.saturating_add_signed(if home.is_lost { step } else { 0 });
        self.change(home.container, |it| {
            *it.count(home) = it.count(home).saturating_add_signed(step as i32);
            it.sequence
        })
    }

    /// Has the next sweep look at a container.
    pub(crate) fn note_waste(&self, id: ObjectId) -> Result<()> {
        self.change(id, |it| (it.has_waste, it.waste_percent) = (true, None))?;
        self.queues.add(Queue::Wasteful, self.containers.lock().page_of(id.0));
        Ok(())
    }

    /// Has `gc` merge a container with others, once there are enough.
    pub(crate) fn note_tiny(&self, id: ObjectId) -> Result<()> {
        self.change(id, |it| it.is_tiny = true)?;
        self.queues.add(Queue::Tiny, self.containers.lock().page_of(id.0));
        Ok(())
    }

    pub(crate) fn retire(&self, id: ObjectId) -> Result<()> {
        self.containers.lock().replace(id.0, None).map(drop)
    }

    pub(crate) fn segment_count(&self) -> u64 {
        self.tally.lock().segments
    }

    pub(crate) fn has_lost_chunks(&self) -> bool {
        self.tally.lock().lost_chunks > 0
    }

    /// The longest chain of deltas.
    pub(crate) fn deepest_chain(&self) -> u32 {
        self.tally.lock().heights.iter().rposition(|&count| count > 0).map_or(0, |at| at as u32 + 1)
    }

    fn segment<T>(&self, id: SegmentId, read: impl FnOnce(&Segment) -> T) -> Result<Option<T>> {
        Ok(self.segments.lock().get(id.0)?.map(read))
    }

    pub(crate) fn places(&self, id: SegmentId) -> Result<Arc<Places>> {
        Ok(self.segment(id, |segment| segment.places.clone())?.unwrap_or_default())
    }

    pub(crate) fn home(&self, id: ChunkId) -> Result<Option<Home>> {
        Ok(self.segment(id.segment, |segment| segment.places.of(id.ordinal))?.flatten())
    }

    /// Whether a chunk was first stored after the entry `sequence`. Its container cannot tell,
    /// since healing and gc move old chunks into new containers.
    pub(crate) fn is_later(&self, id: ChunkId, sequence: u64) -> Result<bool> {
        self.segment(id.segment, |it| it.first_entry > sequence)?.ok_or(ErrorCode::Damaged)
    }

    pub(crate) fn is_lost(&self, id: ChunkId) -> Result<bool> {
        Ok(self.home(id)?.is_some_and(|home| home.is_lost))
    }

    /// Lets `change` change a chunk's mark, if the chunk exists.
    pub(crate) fn with<T>(
        &self,
        id: ChunkId,
        change: impl FnOnce(&mut Mark) -> T,
    ) -> Result<Option<T>> {
        let changed = self.segments.lock().with(id.segment.0, |it| it.mark(id.ordinal).map(change));
        changed.map(Option::flatten)
    }

    /// The mark of a chunk, if that exists.
    pub(crate) fn find(&self, id: ChunkId) -> Result<Option<Mark>> {
        let mark =
            |it: &Segment| it.places.of(id.ordinal).and(it.marks.get(id.ordinal as usize)).copied();
        Ok(self.segment(id.segment, mark)?.flatten())
    }

    /// The mark of a chunk that must exist.
    pub(crate) fn mark(&self, id: ChunkId) -> Result<Mark> {
        self.find(id)?.ok_or(ErrorCode::Damaged)
    }

    /// Flags a chunk if it exists. Returns whether that was news.
    pub(crate) fn try_set(&self, id: ChunkId, flag: Flag) -> Result<bool> {
        Ok(self.with(id, |mark| mark.set(flag))? == Some(true))
    }

    /// Flags a chunk that must exist. Returns whether that was news.
    pub(crate) fn set(&self, id: ChunkId, flag: Flag) -> Result<bool> {
        self.with(id, |mark| mark.set(flag))?.ok_or(ErrorCode::Damaged)
    }

    /// Adds 1 or -1 to the references to each chunk of `run`. Returns how many the last one then
    /// has, or `None` if any of them does not exist.
    pub(crate) fn count(&self, run: Run, holders: Holders, step: i32) -> Result<Option<u32>> {
        let (mut segments, key) = (self.segments.lock(), run.first.segment.0);
        let (mut last, mut is_whole, mut has_none) = (None, true, false);
        let counted = segments.with(key, |segment| {
            for id in run.ids() {
                last = segment.mark(id.ordinal).map(|it| it.count(holders, step)).transpose()?;
                is_whole &= last.is_some();
                has_none |= last == Some(0);
            }
            Ok::<_, ErrorCode>(())
        });
        counted?.transpose()?;
        if has_none {
            let queue = if holders == Holders::All { Queue::Dead } else { Queue::Outdated };
            self.queues.add(queue, segments.page_of(key));
        }
        Ok(last.filter(|_| is_whole))
    }

    /// Has `optimize` look again at a chunk that only older snapshots have, unless it has just now.
    pub(crate) fn unsettle(&self, id: ChunkId) -> Result<()> {
        let clear =
            |it: &mut Mark| !it.is_newest() && !it.has(Flag::Reached) && it.clear(Flag::Settled);
        if self.with(id, clear)? == Some(true) {
            self.queues.add(Queue::Outdated, self.segments.lock().page_of(id.segment.0));
        }
        Ok(())
    }

    /// Notes that one more delta of the segment `builder`, or one fewer, builds on `base`.
    pub(crate) fn count_builder(&self, base: Run, builder: SegmentId, step: i32) -> Result<()> {
        let add = |it: &mut Segment| add_to(&mut it.builders, builder, step);
        self.segments.lock().with(base.first.segment.0, add)?.unwrap_or(Ok(()))
    }

    /// Notes that a dependant of a chunk makes it `to` high instead of `from`, where 0 stands for
    /// not building on it. Returns the chunk's mark from before and its height now, if it exists.
    pub(crate) fn move_dependant(
        &self,
        id: ChunkId,
        from: u8,
        to: u8,
    ) -> Result<Option<(Mark, u8)>> {
        require(to <= MAX_DELTA_DEPTH, ErrorCode::Damaged)?;
        let moved =
            self.segments.lock().with(id.segment.0, |it| it.move_dependant(id.ordinal, from, to));
        let moved = moved?.transpose()?.flatten();
        for (height, step) in moved.into_iter().flat_map(|(old, new)| [(old.height, -1), (new, 1)])
        {
            if let Some(count) =
                self.tally.lock().heights.get_mut(usize::from(height).wrapping_sub(1))
            {
                *count = count.saturating_add_signed(step);
            }
        }
        Ok(moved)
    }

    /// Marks the segments as wanted whose deltas may build on the `bases` on one page.
    pub(crate) fn want_builders(&self, page: u32, bases: impl Fn(Mark) -> bool) -> Result<()> {
        let mut segments = self.segments.lock();
        let has_base =
            |it: &&Segment| it.chunks().any(|(_, mark, _)| mark.height > 0 && bases(mark));
        let built_on = segments.page(page)?.values().filter(has_base);
        for id in BTreeSet::from_iter(built_on.flat_map(|it| it.builders.keys().copied())) {
            segments.with(id.0, |builder| builder.is_wanted = true)?;
            self.queues.add(Queue::Wanted, segments.page_of(id.0));
        }
        Ok(())
    }

    /// The next segments that are wanted, the newest first. They are then wanted no more.
    pub(crate) fn take_wanted(&self, scan: &mut Scan) -> Result<Option<Vec<SegmentId>>> {
        let found = self.next_segments(scan, |it| it.is_wanted)?;
        for id in found.iter().flatten() {
            self.segments.lock().with(id.0, |builder| builder.is_wanted = false)?;
        }
        Ok(found)
    }

    /// The next segments that have a chunk with a `wanted` mark, the newest first.
    pub(crate) fn segments_with(
        &self,
        scan: &mut Scan,
        wanted: impl Fn(Mark) -> bool,
    ) -> Result<Option<Vec<SegmentId>>> {
        self.next_segments(scan, |it| it.chunks().any(|(_, mark, _)| wanted(mark)))
    }

    fn next_segments(
        &self,
        scan: &mut Scan,
        wanted: impl Fn(&Segment) -> bool,
    ) -> Result<Option<Vec<SegmentId>>> {
        let pick =
            |id, it: &Segment| wanted(it).then_some((u64::MAX - it.first_entry, SegmentId(id)));
        self.queues.next_batch(&self.segments, scan, pick)
    }

    pub(crate) fn relative(&self, id: ChunkId) -> Result<Option<ChunkId>> {
        Ok(self.segment(id.segment, |it| it.relatives.get(&id.ordinal).copied())?.flatten())
    }

    pub(crate) fn set_relative(&self, id: ChunkId, relative: ChunkId) -> Result<()> {
        let set = |segment: &mut Segment| segment.relatives.insert(id.ordinal, relative);
        self.segments.lock().with(id.segment.0, set).map(drop)
    }

    pub(crate) fn container(&self, id: ObjectId) -> Result<Option<Container>> {
        Ok(self.containers.lock().get(id.0)?.copied())
    }

    /// Lets `change` change what is known of a container, if that exists.
    pub(crate) fn change<T>(
        &self,
        id: ObjectId,
        change: impl FnOnce(&mut Container) -> T,
    ) -> Result<Option<T>> {
        self.containers.lock().with(id.0, change)
    }

    /// How many pages of segments there are.
    pub(crate) fn pages(&self) -> u32 {
        self.segments.lock().pages()
    }

    /// Lets `change` change every mark on one page.
    pub(crate) fn change_marks(&self, page: u32, change: impl Fn(&mut Mark)) -> Result<()> {
        self.segments(page)?.into_iter().try_for_each(|id| {
            self.segments.lock().with(id.0, |it| it.marks.iter_mut().for_each(&change)).map(drop)
        })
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
        for segment in self.segments(page)? {
            ids.extend(self.chunks_of(segment, &wanted)?);
        }
        Ok(ids)
    }

    /// The `wanted` chunks of one segment.
    pub(crate) fn chunks_of(
        &self,
        segment: SegmentId,
        wanted: impl Fn(Mark, Home) -> bool,
    ) -> Result<Vec<ChunkId>> {
        let pick =
            |(ordinal, mark, home)| wanted(mark, home).then_some(ChunkId { segment, ordinal });
        Ok(self.segment(segment, |it| it.chunks().filter_map(pick).collect())?.unwrap_or_default())
    }

    /// The next of the `wanted` containers that `scan` has not given yet, in the order of the log.
    pub(crate) fn containers(
        &self,
        scan: &mut Scan,
        wanted: impl Fn(&Container) -> bool,
    ) -> Result<Option<Vec<(ObjectId, Container)>>> {
        let pick = |id, it: &Container| wanted(it).then(|| (it.order(), (ObjectId(id), *it)));
        self.queues.next_batch(&self.containers, scan, pick)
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

    pub(crate) fn tenant(&self, id: TenantId) -> Result<TenantState> {
        Ok(self.tenants.lock().get(id.0)?.cloned().unwrap_or_default())
    }

    pub(crate) fn set_tenant(&self, id: TenantId, state: TenantState) -> Result<()> {
        self.tenants.lock().replace(id.0, Some(state)).map(drop)
    }
}
