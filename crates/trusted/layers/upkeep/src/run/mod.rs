//! The state of a run, and how it changes the store.

mod catch_up;
mod chains;
mod references;
mod survey;
mod tables;

use alloc::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    vec::Vec,
};
use core::sync::atomic::Ordering;

use sealstore_format::{
    ChunkId, ErrorCode, FrameClass, Home, Link, ObjectId, Places, Result, Row, SegmentId, Tier,
    require, unless_damaged,
};
use sealstore_log::{Change, History, Log, Position};
use sealstore_proto::{
    internal::{ListHead, ObjectKind},
    v1::{StoreTotals, UpkeepStage},
};
use sealstore_read::{Cache, MIN_CACHE_BYTES, Overlay, ReadAhead, Reader, Record, Table};

pub(crate) use self::{
    chains::{Dependants, base_of, link, unlink},
    references::{hold, hold_roots, release, release_roots},
    survey::survey,
    tables::Tables,
};
use crate::{
    context::UpkeepContext,
    ledger::{Bookmark, Container, Key, Ledger, Mark, Queue, Scan, Sizes},
    log_usage::LogUsage,
    progress::{READ_EFFORT, Reporter},
    rewriter::Rewriter,
    side_work::SideTask,
};

/// The ledger is saved after this much work, and after more the more pages that may have to write.
const MIN_UNSAVED_EFFORT: usize = 256 * READ_EFFORT;
const UNSAVED_EFFORT_PER_PAGE: usize = READ_EFFORT;
/// The ledger's file never shrinks, so it is given up once its pages take this many times less.
const SHRUNK_FACTOR: u64 = 4;
const HARMLESS_LEDGER_BYTES: u64 = 16 << 10;
/// A small store may grow by this much more before `gc` counts as behind.
const HARMLESS_GROWTH_BYTES: u64 = 4 << 20;
/// A run ends with a checkpoint if the last one lies so many entries back.
const FAR_ENTRIES: u64 = 16;
/// So many chunks' frames are decompressed as one piece of work for another thread.
const DECODED_ASIDE: usize = 64;

/// What garbage collection, optimizing, checking and repairing have in common.
pub(crate) struct RunState {
    pub(crate) cx: Arc<UpkeepContext>,
    pub(crate) progress: Reporter,
    pub(crate) ledger: Ledger,
    pub(crate) rewriter: Rewriter,
    /// How far the ledger has followed the log.
    pub(crate) position: Position,
    pub(crate) log_usage: LogUsage,
    pub(crate) bookmark: Bookmark,
    pub(crate) phase: Phase,
    /// The last entry in which this run has moved chunks.
    own_entry: u64,
    /// The latest version of each volume that has changed since the run last caught up.
    changed_volumes: BTreeMap<Key, (Link, bool)>,
    /// The ids that several snapshots have. Their roots are all kept.
    shared_ids: BTreeSet<Key>,
    /// The work that would be lost if the run ended now.
    unsaved_effort: usize,
    /// What the store took when the run began. `totals` is from after its full pass.
    first_bytes: u64,
    /// The lists and totals when the run began.
    pub(crate) lists: Vec<ListHead>,
    pub(crate) totals: StoreTotals,
    pub(crate) purpose: Purpose,
    /// It has failed to read a recipe node or a table, and so cannot tell all that is needed.
    pub(crate) has_lost_links: bool,
    /// A check's cache starts empty, so that whatever it reads has come from the disk since.
    own_cache: Option<Cache>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Purpose {
    /// It drops chunks, and so has to know which are live.
    Collect,
    /// It gives chunks other bases, and so has to know what uploads build on.
    Optimize,
    /// It takes nothing away from an upload.
    Check,
    /// It takes nothing away from an upload, and reads what is left of a log with a gap.
    Rebuild,
}

impl Purpose {
    /// Whether the run counts references and dependants, and so keeps its ledger.
    pub(crate) fn counts(self) -> bool {
        matches!(self, Self::Collect | Self::Optimize)
    }
}

/// How far a run is with its ledger.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Phase {
    /// It is bringing a saved one up to the log. That may be out of date, so a file that is missing
    /// is no sign of damage.
    Unproven,
    /// It is still counting, and may take references back.
    Counting,
    /// It heeds the pins of uploads, and counts only grow.
    Running,
}

impl RunState {
    /// Stands at the head of the log, with an empty ledger.
    pub(crate) fn new(
        cx: Arc<UpkeepContext>,
        progress: Reporter,
        purpose: Purpose,
    ) -> Result<Self> {
        if !progress.is_dry_run {
            cx.log.settle()?;
        }
        let reads_disk = matches!(purpose, Purpose::Check | Purpose::Rebuild);
        if reads_disk {
            cx.log.host.forget_frames()?;
        }
        cx.pins.rewind();
        let (head, totals, lists) = cx.log.totals_and_lists();
        let containers = most_containers(&cx.log, head, &totals);
        Ok(Self {
            ledger: Ledger::new(
                &cx.log,
                Sizes { containers, ..Default::default() },
                cx.ledger_bytes(),
            ),
            bookmark: Bookmark::default(),
            phase: Phase::Running,
            first_bytes: stored_bytes(&totals),
            own_entry: 0,
            changed_volumes: BTreeMap::new(),
            shared_ids: BTreeSet::new(),
            unsaved_effort: 0,
            rewriter: Rewriter::default(),
            position: head,
            log_usage: LogUsage::since(cx.log.base()),
            own_cache: reads_disk.then(|| Cache::new(cx.memory_bytes.max(MIN_CACHE_BYTES))),
            cx,
            progress,
            lists,
            totals,
            purpose,
            has_lost_links: false,
        })
    }

    /// Reads the whole log, and fails unless that leads to its head.
    pub(crate) async fn open(
        cx: Arc<UpkeepContext>,
        progress: Reporter,
        purpose: Purpose,
    ) -> Result<Self> {
        let mut run = Self::new(cx, progress, purpose)?;
        let head = core::mem::replace(&mut run.position, History(&run.cx.log).start()?);
        run.read_log(head).await.map(|()| run)
    }

    /// Takes in the log's entries up to `end`, and fails unless they lead there.
    pub(crate) async fn read_log(&mut self, end: Position) -> Result<()> {
        let entries = end.sequence.saturating_sub(self.position.sequence);
        self.progress.begin(UpkeepStage::ReadingLog, entries).await;
        while self.position.sequence < end.sequence {
            self.read_entry()?;
            self.finish_item(READ_EFFORT).await;
        }
        require(self.position == end, ErrorCode::Damaged)
    }

    /// Sees the store as the log has it, with the changes that are still to be committed.
    pub(crate) fn reader(&self) -> Reader<'_> {
        let cache = self.own_cache.as_ref().unwrap_or(&self.cx.chunks.tables.cache);
        let reader = self.cx.chunks.reader().with(self).through(cache);
        if self.phase == Phase::Unproven { reader.quiet() } else { reader }
    }

    /// Has the host keep the ledger. A failure costs only a later run's time, so it is no error.
    pub(crate) fn save(&mut self) {
        // The ledger counts the new bases of rewritten chunks, which the log does not have yet.
        if self.ledger.is_kept() && self.rewriter.is_empty() {
            // The last room on a disk is for freeing more.
            if !self.cx.log.host.is_disk_full() {
                self.ledger.save(self.position, &self.log_usage, &self.bookmark).ok();
            }
            if self.bookmark.full_pass.is_none() {
                self.bookmark.most_bytes = self.bookmark.most_bytes.max(self.ledger.bytes());
            }
            self.unsaved_effort = 0;
        }
    }

    /// Counts work in the midst of a change to the ledger.
    pub(crate) async fn note_work(&mut self, effort: usize) {
        self.unsaved_effort = self.unsaved_effort.saturating_add(effort);
        self.progress.spend(effort).await;
    }

    /// Counts work after which the ledger is whole, and saves it if enough has been done.
    pub(crate) async fn pause(&mut self, effort: usize) {
        let enough = MIN_UNSAVED_EFFORT + UNSAVED_EFFORT_PER_PAGE * self.ledger.resident_pages();
        if self.unsaved_effort >= enough {
            self.save();
            self.note_growth();
        }
        self.note_work(effort).await;
    }

    /// Says that `gc` is behind, once the store has grown by an eighth since the run began.
    fn note_growth(&self) {
        let growth = stored_bytes(&self.cx.log.totals()).saturating_sub(self.first_bytes);
        let is_behind = growth > self.first_bytes / 8 + HARMLESS_GROWTH_BYTES;
        if is_behind && self.purpose == Purpose::Collect && !self.progress.is_dry_run {
            self.cx.is_gc_behind.store(true, Ordering::SeqCst);
        }
    }

    /// Like [`RunState::pause`], after one more item of the stage.
    pub(crate) async fn finish_item(&mut self, effort: usize) {
        self.progress.advance(1);
        self.pause(effort).await;
    }

    /// Takes the pages out of a queue on which no work is left.
    pub(crate) async fn prune(&mut self, queue: Queue) -> Result<()> {
        let mut scan = Scan::of(queue);
        while self.ledger.prune_next(&mut scan)? {
            self.progress.spend(READ_EFFORT / 8).await;
        }
        Ok(())
    }

    /// Has later reads go to the disk again.
    pub(crate) fn forget_what_was_read(&self) {
        self.own_cache.iter().for_each(Cache::clear);
    }

    /// Lets `change` change the mark of every chunk.
    pub(crate) async fn change_all_marks(&mut self, change: fn(&mut Mark)) -> Result<()> {
        for page in 0..self.ledger.pages() {
            self.ledger.change_marks(page, change)?;
            self.progress.spend(READ_EFFORT / 8).await;
        }
        Ok(())
    }

    /// A container's table, unless that is damaged.
    pub(crate) fn readable_table(&self, id: ObjectId) -> Result<Option<Arc<Table>>> {
        unless_damaged(self.reader().table(id))
    }

    /// A container's table. It may be unreadable only if nothing sound depends on it.
    pub(crate) fn table(&self, id: ObjectId, container: &Container) -> Result<Option<Arc<Table>>> {
        let table = self.readable_table(id)?;
        if table.is_none() && container.sound > 0 {
            if self.phase != Phase::Unproven {
                self.cx.log.suspect_container(id);
            }
            return Err(ErrorCode::Damaged);
        }
        Ok(table)
    }

    /// Whether a copy is *in force*: the log places its chunk in `container`, and not as lost.
    pub(crate) fn is_in_force(&self, container: ObjectId, record: &Record) -> Result<bool> {
        Ok(self.ledger.home(record.row.id)? == Some(Home { container, is_lost: false }))
    }

    /// Stores all that was rewritten, and then lets go of the containers that it replaces.
    pub(crate) async fn commit(&mut self) -> Result<()> {
        let change = self.rewriter.write(&self.cx)?;
        let retired = change.retired.iter().map(|name| ObjectId::try_from(&name.id));
        let retired: Vec<_> = retired.collect::<Result<_>>()?;
        let [gained, lost] =
            [change.gained, change.lost].map(|it| stored_bytes(&it.unwrap_or_default()));
        if !change.moved.is_empty() || !retired.is_empty() {
            self.own_entry = self.append(change)?.sequence;
        }
        self.rewriter = Rewriter::default();
        self.cx.pins.release();
        self.progress.report().written_bytes += gained;
        self.progress.report().removed_bytes += lost;
        self.progress.report().removed_containers += retired.len() as u64;
        if !self.purpose.counts() && !retired.is_empty() {
            self.cx.log.host.remove(ObjectKind::Container, retired)?;
        }
        self.catch_up().await?;
        self.delete_retired()
    }

    /// Deletes the containers that the ledger has seen retired. It must stand at the log's head.
    pub(crate) fn delete_retired(&mut self) -> Result<()> {
        if self.bookmark.undeleted.is_empty() || self.progress.is_dry_run {
            return Ok(());
        }
        // An older ledger would still have to read these containers, to follow the log.
        self.save();
        let undeleted = core::mem::take(&mut self.bookmark.undeleted);
        self.cx.log.host.remove(ObjectKind::Container, undeleted)
    }

    /// Forgets what was not committed, for lack of room.
    pub(crate) async fn give_up_rewriting(&mut self) -> Result<()> {
        let mut ids = self.rewriter.ids();
        ids.retain(|_| self.purpose.counts() && self.phase == Phase::Running);
        ids.iter().try_for_each(|&id| unlink(self, id))?;
        self.rewriter = Rewriter::default();
        for id in ids {
            base_of(self, id)?.map(|base| link(self, id, base)).transpose()?;
        }
        self.commit().await
    }

    pub(crate) async fn commit_if_full(&mut self) -> Result<()> {
        if self.rewriter.is_full() { self.commit().await } else { Ok(()) }
    }

    pub(crate) fn append(&self, change: Change) -> Result<Position> {
        // The head is read under the writer, so it is this entry.
        let writer = self.cx.log.writer();
        writer.append(change).map(|()| self.cx.log.head()).inspect_err(|_| {
            if writer.is_in_doubt() {
                self.cx.pins.abandon();
            }
        })
    }

    pub(crate) fn remove(&self, containers: &[ObjectId]) -> Result<()> {
        self.progress.report().removed_containers += containers.len() as u64;
        if containers.is_empty() || self.progress.is_dry_run {
            return Ok(());
        }
        self.cx.log.host.remove(ObjectKind::Container, containers.iter().copied())
    }

    /// Ends a run that has gone all the way, and takes `lost` off the store's totals.
    pub(crate) fn finish(&mut self, lost: StoreTotals) -> Result<()> {
        if !self.progress.is_dry_run && lost != StoreTotals::default() {
            self.append(Change { lost: Some(lost), ..Default::default() })?;
        }
        self.save();
        let enough = SHRUNK_FACTOR * self.ledger.bytes() + HARMLESS_LEDGER_BYTES;
        if self.ledger.is_kept() && self.bookmark.most_bytes > enough {
            self.cx.log.host.save_ledger(Default::default()).ok();
        }
        // Checkpoints and the host's caches only save time and space.
        self.checkpoint_if_far().ok();
        self.cx.log.host.tidy(self.progress.is_dry_run).ok();
        Ok(())
    }

    /// Saves whoever opens the store next from reading the entries since the last checkpoint.
    fn checkpoint_if_far(&self) -> Result<()> {
        let log = &self.cx.log;
        if self.progress.is_dry_run
            || !self.purpose.counts()
            || log.host.is_disk_full()
            || self.position.sequence < FAR_ENTRIES
        {
            return Ok(());
        }
        let newest =
            log.host.newest(ObjectKind::Checkpoint, 1)?.pop().map_or(Ok(0), ObjectId::number)?;
        if self.position.sequence.saturating_sub(newest) < FAR_ENTRIES {
            Ok(())
        } else {
            log.writer().checkpoint()
        }
    }

    /// Keeps uploads from building on these chunks until the next commit, learns what already
    /// does, and fetches them.
    pub(crate) async fn reserve(&mut self, records: &[Arc<Record>]) -> Result<Fetched> {
        self.cx.pins.reserve(records.iter().map(|record| record.row.id), false);
        self.catch_up().await?;
        self.fetch_ahead(&self.reader().with_bases(records)?)
    }

    /// Fetches the frames of `records`, and has other threads decompress the later ones.
    pub(crate) fn fetch_ahead(&self, records: &[Arc<Record>]) -> Result<Fetched> {
        let decode = |part: &[Arc<Record>]| {
            let (chunks, part) = (self.cx.chunks.clone(), part.to_vec());
            self.cx.side_work.add(move || chunks.reader().quiet().prefetch(&part))
        };
        let frames = self.reader().fetch_ahead(records)?;
        let parts = records.chunks(DECODED_ASIDE).skip(1).filter(|_| self.own_cache.is_none());
        Ok((frames, parts.map(decode).collect()))
    }

    /// Moves a chunk to `tier` as it is.
    pub(crate) fn copy(&mut self, record: &Record, tier: Tier) -> Result<()> {
        let (encoded, class) =
            (self.reader().encoded(record)?, FrameClass { tier, ..record.frame.class });
        let is_outdated = tier == Tier::Older && record.row.encoding.base().is_some();
        let row = Row { sketch: record.row.sketch.filter(|_| !is_outdated), ..record.row.clone() };
        self.rewriter.add(&self.cx, class, row, &encoded)
    }
}

/// Keeps frames at hand for as long as it lives.
pub(crate) type Fetched = (ReadAhead, Vec<SideTask<()>>);

/// How many containers a ledger needs room for. Reading the log up to `head` passes through every
/// size that the store has had since its base.
pub(crate) fn most_containers(log: &Log, head: Position, totals: &StoreTotals) -> u64 {
    // A follower's base may have moved past `head` by now.
    totals.containers.max(2 * head.sequence.saturating_sub(log.base()))
}

impl Overlay for RunState {
    fn record(&self, id: ChunkId) -> Option<Arc<Record>> {
        self.rewriter.record(id)
    }

    fn places(&self, id: SegmentId) -> Result<Option<Arc<Places>>> {
        self.ledger.places(id).map(Some)
    }

    fn has_all_places(&self) -> bool {
        true
    }
}

/// The records of a table, or none if it could not be read.
pub(crate) fn records_of(table: &Option<Arc<Table>>) -> &[Record] {
    table.as_deref().map(Table::records).unwrap_or_default()
}

pub(crate) fn stored_bytes(totals: &StoreTotals) -> u64 {
    totals.after_compression_bytes.saturating_add(totals.metadata_bytes)
}

/// Roughly the bytes that a chunk takes in its container.
pub(crate) fn weight(record: &Record) -> u64 {
    const ROW_BYTES: u64 = 48;
    let (stored, length) = record.frame.place().map_or((1, 1), |it| (it.stored_length, it.length));
    ROW_BYTES + u64::from(record.row.encoded_length) * u64::from(stored) / u64::from(length.max(1))
}
