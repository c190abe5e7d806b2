//! What a tenant's snapshot list says of each job. None of it depends on the time of asking.

use alloc::{collections::BTreeMap, string::String, vec::Vec};

use bytes::Bytes;
use sealstore_authority::retention::Arrival;
use sealstore_format::{Result, SnapshotId};
use sealstore_proto::{limits::MAX_LIST_ITEMS, v1::JobState};

use super::name::JobName;
use crate::{
    log::Log,
    snapshots::{info::SnapshotInfo, scan::ListScan},
};

/// The names that arrived last are the ones that are looked at.
const MAX_JOBS: usize = 1 << 14;

#[derive(Default)]
pub struct JobSummary {
    /// Those that have a listed snapshot.
    pub(crate) jobs: Vec<Job>,
    pub(crate) incomplete_snapshots: u64,
    pub damaged_snapshots: u64,
    pub(crate) has_more_jobs: bool,
}

#[derive(Default)]
pub(crate) struct Job {
    pub(crate) name: String,
    /// The listed ones.
    pub(crate) snapshots: u64,
    forgotten: u64,
    /// The latest listed snapshot to arrive.
    latest: Option<SnapshotId>,
    /// A listed snapshot says that there were others.
    is_marked: bool,
    pub(crate) is_retired: bool,
    newest: Newest<JobState>,
    last_complete: Newest<Completed>,
}

/// When a complete snapshot was made.
#[derive(Clone, Copy)]
pub(crate) struct Completed {
    pub(crate) time: i64,
    pub(crate) clock_time: i64,
    pub(crate) elapsed: Option<i64>,
}

/// Finds the newest among snapshots that it is offered from the latest arrival on.
struct Newest<T> {
    found: Option<(i64, T)>,
    is_settled: bool,
}

impl<T> Default for Newest<T> {
    fn default() -> Self {
        Self { found: None, is_settled: false }
    }
}

impl<T: Copy> Newest<T> {
    fn offer(&mut self, arrival: Arrival, value: T) {
        if !self.is_settled && self.found.is_none_or(|(time, _)| arrival.time > time) {
            self.found = Some((arrival.time, value));
        }
        // An import may be older than what arrived before it; any other snapshot is newer.
        self.is_settled |= !arrival.is_imported;
    }

    fn get(&self) -> Option<T> {
        self.found.map(|(_, value)| value)
    }
}

impl JobSummary {
    pub(crate) fn read(log: &Log, scan: ListScan) -> Result<Self> {
        let (mut summary, mut jobs) = (Self::default(), BTreeMap::new());
        scan.visit(log, |info| {
            summary.add(&mut jobs, &info);
            true
        })?;
        summary.jobs = jobs.into_values().filter(|job| job.snapshots > 0).collect();
        Ok(summary)
    }

    fn add(&mut self, jobs: &mut BTreeMap<[u8; 32], Job>, info: &SnapshotInfo) {
        if info.is_partial {
            return;
        }
        let (snapshot, is_listed) = (&info.snapshot, info.is_listed());
        self.damaged_snapshots += u64::from(is_listed && snapshot.damaged);
        self.incomplete_snapshots +=
            u64::from(is_listed && snapshot.incomplete && !snapshot.damaged);
        let name = JobName::of_snapshot(snapshot);
        let key = name.digest();
        if jobs.len() < MAX_JOBS || jobs.contains_key(&key) {
            let new = || Job { name: name.shown(), ..Default::default() };
            jobs.entry(key).or_insert_with(new).add(info);
        } else {
            self.has_more_jobs |= is_listed;
        }
    }

    /// The only listed snapshot of each job that will not seem to recur once its forgotten ones are
    /// purged. Under `--keep-last 1` that is every job.
    pub fn about_to_seem_new(&self) -> Vec<Bytes> {
        let is_at_risk = |job: &&Job| job.snapshots == 1 && job.forgotten > 0 && !job.is_marked;
        let latest = self.jobs.iter().filter(is_at_risk).filter_map(|job| job.latest);
        latest.take(MAX_LIST_ITEMS).map(Into::into).collect()
    }
}

impl Job {
    fn add(&mut self, info: &SnapshotInfo) {
        if !info.is_listed() {
            self.forgotten += 1;
            return;
        }
        let (snapshot, arrival) = (&info.snapshot, Arrival::from(&info.snapshot));
        if self.latest.is_none() {
            (self.latest, self.is_retired) = (Some(info.id), snapshot.retired);
        }
        self.snapshots += 1;
        self.is_marked |= snapshot.recurs;
        let state = match (snapshot.damaged, snapshot.incomplete) {
            (true, _) => JobState::Damaged,
            (false, true) => JobState::Incomplete,
            (false, false) => JobState::Ok,
        };
        self.newest.offer(arrival, state);
        if arrival.is_complete {
            let Arrival { time, clock_time, .. } = arrival;
            self.last_complete
                .offer(arrival, Completed { time, clock_time, elapsed: info.elapsed });
        }
    }

    /// Whether more backups are expected of it.
    pub(crate) fn is_expected(&self) -> bool {
        !self.is_retired && (self.snapshots + self.forgotten > 1 || self.is_marked)
    }

    /// What is wrong with its newest snapshot, unless it is retired.
    pub(crate) fn failure(&self) -> Option<JobState> {
        self.newest.get().filter(|state| *state != JobState::Ok && !self.is_retired)
    }

    pub(crate) fn last_complete(&self) -> Option<Completed> {
        self.last_complete.get()
    }
}
