//! Merges runs in the background, so that a look-up has few to search.

use std::{
    io,
    ops::Range,
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering},
        mpsc,
    },
    time::Duration,
};

use super::{
    format::{Entry, PAGE_ENTRIES},
    kept::{Existing, Kept, visit_containers},
    run::Run,
    runs::Runs,
};
use crate::{Error, environment::Task};

/// A run is merged with all newer ones once it is at most this many times their size.
const SIZE_RATIO: u64 = 3;
/// With this many runs, updates wait for the merger.
const MAX_RUNS: usize = 24;
/// Closing waits for a merge of more entries than this only when over `MAX_RUNS_AT_REST` are left.
const QUICK_MERGE_ENTRIES: u32 = 4 << 20;
const MAX_RUNS_AT_REST: usize = 10;
/// How many pages of a run are read at once.
const READ_AHEAD: usize = 256;

/// Starts and stops merges, of which only one may run at a time.
pub(super) struct Merger {
    work: Option<Work>,
    /// A merge of more entries than this stops.
    limit: Arc<AtomicU32>,
}

enum Work {
    /// A background task that ends once no merge is due.
    Merging(Box<dyn Task>),
    /// Pruning runs on its caller's thread, and disconnects this channel when it ends.
    Pruning(mpsc::Receiver<()>),
}

impl Work {
    fn is_finished(&self) -> bool {
        match self {
            Self::Merging(task) => task.is_finished(),
            Self::Pruning(end) => end.try_recv() == Err(mpsc::TryRecvError::Disconnected),
        }
    }
}

/// The right to merge all runs into one. No other merge starts until it is dropped.
pub(super) struct Pruning {
    inputs: Vec<Arc<Run>>,
    limit: Arc<AtomicU32>,
    _end: mpsc::Sender<()>,
}

impl Pruning {
    /// Merges the runs without the containers that `existing` leaves out, if those are many.
    pub(super) fn run(self, runs: &Runs, existing: &dyn Existing) -> Result<(), Error> {
        let (inputs, random) = (&self.inputs, &mut runs.environment.generator());
        let entries: u64 = inputs.iter().map(|run| u64::from(run.shape.entries)).sum();
        if entries <= u32::MAX.into()
            && let Some(kept) = Kept::existing(inputs, existing, random)?
            && let Some(merged) = merge(runs, inputs, &kept, &self.limit)?
        {
            runs.replace(0..inputs.len(), merged)?;
        }
        Ok(())
    }
}

impl Default for Merger {
    fn default() -> Self {
        Self { work: None, limit: Arc::new(AtomicU32::new(u32::MAX)) }
    }
}

impl Merger {
    /// Starts whatever merge is due.
    pub(super) fn wake(&mut self, runs: &Arc<Runs>) {
        let busy = self.work.as_ref().is_some_and(|work| !work.is_finished());
        if busy && runs.current().len() < MAX_RUNS {
            return;
        }
        self.join();
        if plan(&runs.current(), u32::MAX).is_some() {
            let (shared, limit) = (runs.clone(), self.limit.clone());
            let step = move || merge_next(&shared, &limit).then_some(Duration::ZERO);
            self.work = runs
                .environment
                .spawn("tag-merge", Duration::ZERO, Box::new(step))
                .map(Work::Merging)
                .inspect_err(|error| tracing::warn!(%error, "cannot start merging the tag index"))
                .ok();
        }
    }

    /// Stops any merge, and fixes the runs that pruning will replace.
    pub(super) fn begin_pruning(&mut self, runs: &Runs) -> Pruning {
        self.cancel();
        let (sender, end) = mpsc::channel();
        *self = Self { work: Some(Work::Pruning(end)), ..Self::default() };
        Pruning { inputs: runs.current(), limit: self.limit.clone(), _end: sender }
    }

    /// Waits for quick merges, and leaves a long one to a later opening.
    pub(super) fn finish(&mut self, runs: &Runs) {
        if self.work.is_some() {
            if runs.current().len() <= MAX_RUNS_AT_REST {
                self.limit.store(QUICK_MERGE_ENTRIES, Ordering::Relaxed);
            }
            self.join();
            while merge_next(runs, &self.limit) {}
        }
    }

    pub(super) fn cancel(&mut self) {
        self.limit.store(0, Ordering::Relaxed);
        self.join();
    }

    fn join(&mut self) {
        match self.work.take() {
            Some(Work::Merging(task)) => task.join(),
            Some(Work::Pruning(end)) => _ = end.recv(),
            None => {}
        }
    }
}

/// Makes one merge if any is due, and says whether another may follow.
fn merge_next(runs: &Runs, limit: &AtomicU32) -> bool {
    let current = runs.current();
    let Some(positions) = plan(&current, limit.load(Ordering::Relaxed)) else { return false };
    // Meanwhile runs are only added at the end, so the positions stay right.
    let merged = merge(runs, &current[positions.clone()], &Kept::All, limit)
        .and_then(|merged| merged.map_or(Ok(()), |run| runs.replace(positions, run)));
    if let Err(error) = &merged {
        tracing::warn!(%error, "cannot merge the tag index");
        runs.record_damage();
    }
    merged.is_ok()
}

/// The most runs that are due for a merge of at most `limit` entries.
fn plan(runs: &[Arc<Run>], limit: u32) -> Option<Range<usize>> {
    let (mut newer, mut containers, mut first) = (0u64, 0u64, None);
    for (position, run) in runs.iter().enumerate().rev() {
        let entries = u64::from(run.shape.entries);
        containers += u64::from(run.shape.containers);
        if run.is_damaged() || newer + entries > limit.into() || containers > u32::MAX.into() {
            break;
        }
        if newer > 0 && entries <= newer * SIZE_RATIO {
            first = Some(position);
        }
        newer += entries;
    }
    first.map(|first| first..runs.len())
}

/// Writes the newest entry for each tag of `inputs` among the `kept` containers. Gives `None`
/// if it was told to stop.
fn merge(
    runs: &Runs,
    inputs: &[Arc<Run>],
    kept: &Kept,
    limit: &AtomicU32,
) -> io::Result<Option<Run>> {
    let entries = inputs.iter().map(|run| run.shape.entries).sum();
    let mut writer = runs.writer(entries)?;
    let mut streams = Vec::new();
    let mut first = 0;
    for run in inputs {
        let mut stream = Stream { run, kept, first, pages: Vec::new(), next: 0, head: None };
        first += run.shape.containers;
        stream.advance()?;
        streams.push(stream);
    }
    // Of equal tags `min_by_key` takes the first, which must be the newest.
    streams.reverse();
    while let Some(least) = streams.iter().filter_map(|s| s.head).min_by_key(|entry| entry.tag) {
        if entries > limit.load(Ordering::Relaxed) {
            return Ok(None);
        }
        writer.push_entry(least)?;
        for stream in &mut streams {
            if stream.head.is_some_and(|head| head.tag == least.tag) {
                stream.advance()?;
            }
        }
    }
    visit_containers(inputs, |position, container| {
        kept.new_place(position).map_or(Ok(()), |_| writer.push_container(container))
    })?;
    writer.finish(runs.dir()).map(Some)
}

/// A run's entries in order, with their containers numbered as in the merged run.
struct Stream<'a> {
    run: &'a Run,
    kept: &'a Kept,
    /// The position of its first container.
    first: u32,
    pages: Vec<u8>,
    next: usize,
    head: Option<Entry>,
}

impl Stream<'_> {
    fn advance(&mut self) -> io::Result<()> {
        self.head = None;
        while self.head.is_none() && self.next < self.run.shape.entries as usize {
            self.head = self.read().inspect_err(|error| self.run.mark_damaged(error))?;
        }
        Ok(())
    }

    fn read(&mut self) -> io::Result<Option<Entry>> {
        let shape = &self.run.shape;
        let index = self.next % (READ_AHEAD * PAGE_ENTRIES);
        if index == 0 {
            let page = self.next / PAGE_ENTRIES;
            self.run.read_pages(page..(page + READ_AHEAD).min(shape.pages()), &mut self.pages)?;
        }
        self.next += 1;
        let entry = Entry::in_pages(&self.pages, index);
        let position = self.kept.new_place(self.first + self.run.check_container(entry.container)?);
        Ok(position.map(|container| Entry { container, ..entry }))
    }
}
