//! Which snapshots a listing goes through: all, or those that the list's index picks.

use alloc::{boxed::Box, collections::BinaryHeap, string::String, vec::Vec};

use hashbrown::HashSet;
use sealstore_format::{Result, TenantId};
use sealstore_log::{IndexRow, ListScan, Log, SearchKey, SearchState, SnapshotInfo, visit_index};
use sealstore_proto::{internal::ListHead, v1};

/// As many as a scan gives at once.
const PAGE_SNAPSHOTS: usize = 64;
/// Finding the end of a window takes 8 bytes for each of its snapshots.
const MAX_WINDOW_SNAPSHOTS: u32 = 1 << 17;

pub(crate) enum Listing {
    All(Box<ListScan>),
    Picked(Box<Picked>),
}

pub(crate) struct Picked {
    search: SearchState,
    words: Words,
    window: Option<Window>,
    has_ended: bool,
}

/// The keys of the names and ids that were asked for. With none, any snapshot will do.
struct Words {
    names: HashSet<SearchKey>,
    ids: HashSet<SearchKey>,
}

impl Words {
    fn new(words: &[String]) -> Self {
        let words = words.iter().map(String::as_str);
        let ids = words.clone().filter_map(SearchKey::of_id_prefix).collect();
        Self { names: words.map(SearchKey::of_name).collect(), ids }
    }

    fn take(&self, row: &IndexRow) -> bool {
        !row.is_partial
            && (self.names.is_empty()
                || self.names.contains(&row.name)
                || self.ids.contains(&row.id))
    }
}

struct Window {
    asked: v1::TimeWindow,
    /// Its last second, unless it goes on to the last snapshot.
    end: Option<i64>,
    /// A snapshot counts as no later than any that arrived after it and was not imported.
    goes_by_arrival: bool,
    /// Such a one was not before the start, so no earlier arrival is either.
    has_started: bool,
}

impl Window {
    fn new(asked: v1::TimeWindow, is_of_forgotten: bool) -> Self {
        let goes_by_arrival = asked.goes_back && !is_of_forgotten;
        Self { asked, end: None, goes_by_arrival, has_started: false }
    }

    /// A number that grows along the window. Applying this twice gives the time again.
    fn order(&self, time: i64) -> i64 {
        if self.asked.goes_back { !time } else { time }
    }

    fn is_from_start(&self, time: i64) -> bool {
        self.order(time) >= self.order(self.asked.start)
    }

    fn is_past_end(&self, time: i64) -> bool {
        self.end.is_some_and(|end| self.order(time) > self.order(end))
    }

    /// Whether all that arrived before the snapshot of `row` count as no later, while it is listed.
    fn is_bound(&self, row: &IndexRow) -> bool {
        self.goes_by_arrival && !row.is_imported
    }

    /// Goes through the index alone, which also has the snapshots that are forgotten or purged. So
    /// the window may turn out to hold more or fewer than were asked for.
    fn find_end(
        &mut self,
        log: &Log,
        tenant: TenantId,
        head: &ListHead,
        words: &Words,
    ) -> Result<()> {
        let (mut first, mut has_more) = (BinaryHeap::new(), false);
        visit_index(log, tenant, head, |row| {
            if !words.take(row) || row.is_replacement || !self.is_from_start(row.time) {
                return true;
            }
            let order = self.order(row.time);
            if first.len() < self.asked.count as usize {
                first.push(order);
            } else if let Some(mut last) = first.peek_mut() {
                has_more = true;
                if order >= *last {
                    return !self.is_bound(row);
                }
                *last = order;
            }
            true
        })?;
        self.end = first.peek().filter(|_| has_more).map(|&order| self.order(order));
        Ok(())
    }

    /// The rows must come from the latest arrival on.
    fn take(&mut self, row: &IndexRow, words: &Words) -> bool {
        // A replacement counts as having arrived with its original, and the search brings it with
        // that. Only its id is its own.
        if row.is_replacement {
            return words.ids.contains(&row.id);
        }
        let (is_from_start, is_bound) = (self.is_from_start(row.time), self.is_bound(row));
        self.has_started |= is_bound && is_from_start;
        (is_from_start || self.has_started) && (is_bound || !self.is_past_end(row.time))
    }

    /// Whether all that arrived before `info` count as past the end.
    fn ends_at(&self, info: &SnapshotInfo) -> bool {
        let v1::Snapshot { imported, time, is_journal, .. } = info.snapshot;
        self.goes_by_arrival
            && info.is_listed()
            && !imported
            && !is_journal
            && self.is_past_end(time)
    }
}

impl Listing {
    pub(super) fn new(log: &Log, tenant: TenantId, wanted: &v1::ListSnapshots) -> Result<Self> {
        let head = log.list(tenant);
        let asked = wanted.window.filter(|it| (1..=MAX_WINDOW_SNAPSHOTS).contains(&it.count));
        if wanted.words.is_empty() && asked.is_none() {
            return Ok(Self::All(ListScan::at(tenant, &head).into()));
        }
        let (words, search) = (Words::new(&wanted.words), SearchState::at(log, tenant, &head));
        let mut window = asked.map(|asked| Window::new(asked, wanted.forgotten));
        window.iter_mut().try_for_each(|window| window.find_end(log, tenant, &head, &words))?;
        Ok(Self::Picked(Picked { search, words, window, has_ended: false }.into()))
    }

    /// The next snapshots, forgotten ones too, the latest to arrive first.
    pub(super) fn next_page(&mut self, log: &Log) -> Result<Vec<SnapshotInfo>> {
        let Picked { search, words, window, has_ended } = match self {
            Self::All(scan) => return scan.next_page(log),
            Self::Picked(picked) => &mut **picked,
        };
        let mut page = Vec::new();
        while !*has_ended && page.len() < PAGE_SNAPSHOTS {
            let next = search.next(log, |row| {
                words.take(row) && window.as_mut().is_none_or(|it| it.take(row, words))
            })?;
            *has_ended =
                next.as_ref().is_none_or(|info| window.as_ref().is_some_and(|it| it.ends_at(info)));
            page.extend(next);
        }
        Ok(page)
    }

    pub(super) fn has_ended(&self) -> bool {
        match self {
            Self::All(scan) => scan.remaining() == 0,
            Self::Picked(picked) => picked.has_ended,
        }
    }

    pub(super) fn window_end(&self) -> Option<i64> {
        match self {
            Self::All(_) => None,
            Self::Picked(picked) => picked.window.as_ref()?.end,
        }
    }
}
