//! What a tenant's snapshot list says of each job. None of it depends on the time of asking.

use alloc::{collections::BTreeMap, string::String, vec::Vec};

use bytes::Bytes;
use sealstore_authority::retention::Arrival;
use sealstore_format::{Result, SnapshotId};
use sealstore_proto::{limits::MAX_LIST_ITEMS, v1::JobState};

use crate::job_name::JobName;
use crate::{
    clock::Moment,
    log::Log,
    snapshots::{info::SnapshotInfo, scan::ListScan},
};

/// Only this many jobs are looked at: those whose snapshots arrived last.
const MAX_JOBS: usize = 1 << 14;

/// What one tenant's snapshot list says of its jobs.
#[derive(Default)]
pub struct JobSummary {
    /// The jobs by the digests of their names, also those whose snapshots are all forgotten.
    jobs: BTreeMap<[u8; 32], BackupJob>,
    pub(crate) incomplete_snapshots: u64,
    /// How many listed snapshots are damaged.
    pub damaged_snapshots: u64,
    pub(crate) has_more_jobs: bool,
}

#[derive(Clone, Default)]
pub(crate) struct BackupJob {
    pub(crate) name: String,
    /// How many of its snapshots are listed.
    pub(crate) snapshots: u64,
    forgotten: u64,
    /// The latest listed snapshot to arrive.
    latest: Option<SnapshotId>,
    /// A listed snapshot says that there were others.
    recurs: bool,
    pub(crate) is_retired: bool,
    newest: Newest<JobState>,
    last_complete: Newest<Moment>,
}

/// Finds the newest among snapshots that it is offered from the latest arrival on.
#[derive(Clone, Default)]
struct Newest<T> {
    found: Option<(i64, T)>,
    is_settled: bool,
}

impl<T: Copy> Newest<T> {
    fn offer(&mut self, arrival: Arrival, value: T) {
        if !self.is_settled && self.found.is_none_or(|(time, _)| arrival.time > time) {
            self.found = Some((arrival.time, value));
        }
        // An import may be older than what arrived before it; any other snapshot is newer.
        self.is_settled |= !arrival.is_imported;
    }

    /// Takes in what was found among the snapshots that arrived before these.
    fn add_earlier(&mut self, earlier: &Self) {
        let time = |it: &Self| it.found.map(|(time, _)| time);
        if !self.is_settled && time(earlier) > time(self) {
            self.found = earlier.found;
        }
        self.is_settled |= earlier.is_settled;
    }

    fn get(&self) -> Option<T> {
        self.found.map(|(_, value)| value)
    }
}

impl JobSummary {
    pub(crate) fn read(log: &Log, scan: ListScan) -> Result<Self> {
        let mut summary = Self::default();
        scan.visit(log, |info| {
            summary.add(&info);
            true
        })?;
        Ok(summary)
    }

    /// The summary of these snapshots and of all that arrived `earlier`, unless that has too many
    /// jobs to tell which count.
    pub(crate) fn after(mut self, earlier: &Self) -> Option<Self> {
        self.incomplete_snapshots += earlier.incomplete_snapshots;
        self.damaged_snapshots += earlier.damaged_snapshots;
        for (key, job) in &earlier.jobs {
            let add = |later: &mut BackupJob| later.add_earlier(job);
            self.jobs.entry(*key).and_modify(add).or_insert_with(|| job.clone());
        }
        (self.len() < MAX_JOBS).then_some(self)
    }

    /// The jobs that have a listed snapshot.
    pub(crate) fn jobs(&self) -> impl Iterator<Item = &BackupJob> {
        self.jobs.values().filter(|job| job.snapshots > 0)
    }

    /// How many jobs it holds in memory.
    pub(crate) fn len(&self) -> usize {
        self.jobs.len()
    }

    fn add(&mut self, info: &SnapshotInfo) {
        // A snapshot and its replacement are one backup, and a former journal is none.
        if info.is_partial || info.is_replaced || info.snapshot.is_journal {
            return;
        }
        let (snapshot, is_listed) = (&info.snapshot, info.is_listed());
        self.damaged_snapshots += u64::from(is_listed && snapshot.damaged);
        self.incomplete_snapshots +=
            u64::from(is_listed && snapshot.incomplete && !snapshot.damaged);
        let name = JobName::of_snapshot(snapshot);
        let key = name.digest();
        if self.jobs.len() < MAX_JOBS || self.jobs.contains_key(&key) {
            let new = || BackupJob { name: name.shown(), ..Default::default() };
            self.jobs.entry(key).or_insert_with(new).add(info);
        } else {
            self.has_more_jobs |= is_listed;
        }
    }

    /// The only listed snapshot of each job that will not seem to recur once its forgotten ones are
    /// purged. Under `--keep-last 1` that is every job.
    pub fn about_to_seem_new(&self) -> Vec<Bytes> {
        let is_at_risk = |job: &&BackupJob| job.snapshots == 1 && job.forgotten > 0 && !job.recurs;
        let latest = self.jobs().filter(is_at_risk).filter_map(|job| job.latest);
        latest.take(MAX_LIST_ITEMS).map(Into::into).collect()
    }
}

impl BackupJob {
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
        self.recurs |= snapshot.recurs;
        let state = match (snapshot.damaged, snapshot.incomplete) {
            (true, _) => JobState::Damaged,
            (false, true) => JobState::Incomplete,
            (false, false) => JobState::Ok,
        };
        self.newest.offer(arrival, state);
        if arrival.is_complete {
            let Arrival { time, clock_time: reading, .. } = arrival;
            self.last_complete.offer(arrival, Moment { reading, time, elapsed: info.elapsed });
        }
    }

    /// Takes in the same job's snapshots that arrived before these.
    fn add_earlier(&mut self, earlier: &Self) {
        if self.latest.is_none() {
            (self.latest, self.is_retired) = (earlier.latest, earlier.is_retired);
        }
        self.snapshots += earlier.snapshots;
        self.forgotten += earlier.forgotten;
        self.recurs |= earlier.recurs;
        self.newest.add_earlier(&earlier.newest);
        self.last_complete.add_earlier(&earlier.last_complete);
    }

    /// Whether more backups are expected of it.
    pub(crate) fn is_expected(&self) -> bool {
        !self.is_retired && (self.snapshots + self.forgotten > 1 || self.recurs)
    }

    /// What is wrong with its newest snapshot, unless it is retired.
    pub(crate) fn failure(&self) -> Option<JobState> {
        self.newest.get().filter(|state| *state != JobState::Ok && !self.is_retired)
    }

    pub(crate) fn last_complete(&self) -> Option<Moment> {
        self.last_complete.get()
    }
}
