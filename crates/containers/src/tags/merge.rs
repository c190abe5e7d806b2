//! Merges runs in the background, so that a look-up has few to search.

use std::{
    io,
    ops::Range,
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering},
    },
    thread::{self, JoinHandle},
};

use super::{
    format::{Entry, PAGE_ENTRIES},
    run::Run,
    runs::Runs,
};

/// A run is merged with all newer ones once it is at most this many times their size.
const SIZE_RATIO: u64 = 3;
/// With this many runs, updates wait for the merger.
const MAX_RUNS: usize = 24;
/// Closing waits for a merge of more entries than this only when over `MAX_RUNS_AT_REST` are left.
const QUICK_MERGE_ENTRIES: u32 = 4 << 20;
const MAX_RUNS_AT_REST: usize = 10;
/// How many pages, or segments, of a run are read at once.
const READ_AHEAD: usize = 256;

/// The merging thread, which lives only while it has work.
pub(super) struct Merger {
    thread: Option<JoinHandle<()>>,
    /// A merge of more entries than this stops.
    limit: Arc<AtomicU32>,
}

impl Default for Merger {
    fn default() -> Self {
        Self { thread: None, limit: Arc::new(AtomicU32::new(u32::MAX)) }
    }
}

impl Merger {
    /// Starts whatever merge is due.
    pub(super) fn wake(&mut self, runs: &Arc<Runs>) {
        let busy = self.thread.as_ref().is_some_and(|thread| !thread.is_finished());
        if busy && runs.current().len() < MAX_RUNS {
            return;
        }
        self.join();
        if plan(&runs.current(), u32::MAX).is_some() {
            let (runs, limit) = (runs.clone(), self.limit.clone());
            self.thread = thread::Builder::new()
                .name("tag-merge".into())
                .spawn(move || merge_all_due(&runs, &limit))
                .inspect_err(|error| tracing::warn!(%error, "cannot start merging the tag index"))
                .ok();
        }
    }

    /// Waits for quick merges, and leaves a long one to a later opening.
    pub(super) fn finish(&mut self, runs: &Runs) {
        if self.thread.is_some() {
            if runs.current().len() <= MAX_RUNS_AT_REST {
                self.limit.store(QUICK_MERGE_ENTRIES, Ordering::Relaxed);
            }
            self.join();
            merge_all_due(runs, &self.limit);
        }
    }

    pub(super) fn cancel(&mut self) {
        self.limit.store(0, Ordering::Relaxed);
        self.join();
    }

    fn join(&mut self) {
        if self.thread.take().is_some_and(|thread| thread.join().is_err()) {
            tracing::error!("the tag index's merger panicked");
        }
    }
}

fn merge_all_due(runs: &Runs, limit: &AtomicU32) {
    loop {
        let current = runs.current();
        let Some(places) = plan(&current, limit.load(Ordering::Relaxed)) else { return };
        // Meanwhile runs are only added at the end, so the places stay right.
        let merged = merge(runs, &current[places.clone()], limit)
            .and_then(|merged| merged.map_or(Ok(()), |run| runs.replace(places, run)));
        if let Err(error) = merged {
            tracing::warn!(%error, "cannot merge the tag index");
            return runs.record_damage();
        }
    }
}

/// The most runs that are due for a merge of at most `limit` entries.
fn plan(runs: &[Arc<Run>], limit: u32) -> Option<Range<usize>> {
    let (mut newer, mut segments, mut first) = (0u64, 0u64, None);
    for (place, run) in runs.iter().enumerate().rev() {
        let entries = u64::from(run.shape.entries);
        segments += u64::from(run.shape.segments);
        if run.is_damaged() || newer + entries > limit.into() || segments > u32::MAX.into() {
            break;
        }
        if newer > 0 && entries <= newer * SIZE_RATIO {
            first = Some(place);
        }
        newer += entries;
    }
    first.map(|first| first..runs.len())
}

/// Writes the newest entry for each tag of `inputs`. Gives `None` if it was told to stop.
fn merge(runs: &Runs, inputs: &[Arc<Run>], limit: &AtomicU32) -> io::Result<Option<Run>> {
    let entries = inputs.iter().map(|run| run.shape.entries).sum();
    let mut writer = runs.writer(entries)?;
    let mut streams = Vec::new();
    let mut first_segment = 0;
    for run in inputs {
        let mut stream = Stream { run, first_segment, pages: Vec::new(), next: 0, head: None };
        stream.advance()?;
        streams.push(stream);
        first_segment += run.shape.segments;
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
    for run in inputs {
        let count = run.shape.segments;
        for first in (0..count).step_by(READ_AHEAD) {
            let places = first..first.saturating_add(READ_AHEAD as u32).min(count);
            let segments =
                run.read_segments(places).inspect_err(|error| run.mark_damaged(error))?;
            segments.into_iter().try_for_each(|segment| writer.push_segment(segment))?;
        }
    }
    writer.finish(runs.dir()).map(Some)
}

/// A run's entries in order, with their segments numbered as in the merged run.
struct Stream<'a> {
    run: &'a Run,
    first_segment: u32,
    pages: Vec<u8>,
    next: usize,
    head: Option<Entry>,
}

impl Stream<'_> {
    fn advance(&mut self) -> io::Result<()> {
        self.head = self.read().inspect_err(|error| self.run.mark_damaged(error))?;
        Ok(())
    }

    fn read(&mut self) -> io::Result<Option<Entry>> {
        let shape = &self.run.shape;
        if self.next == shape.entries as usize {
            return Ok(None);
        }
        let index = self.next % (READ_AHEAD * PAGE_ENTRIES);
        if index == 0 {
            let page = self.next / PAGE_ENTRIES;
            self.run.read_pages(page..(page + READ_AHEAD).min(shape.pages()), &mut self.pages)?;
        }
        self.next += 1;
        let entry = Entry::in_pages(&self.pages, index);
        let segment = self.first_segment + self.run.check_segment(entry.segment)?;
        Ok(Some(Entry { segment, ..entry }))
    }
}
