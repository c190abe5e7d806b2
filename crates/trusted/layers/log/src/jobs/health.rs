//! Judges whether each of a tenant's jobs has a recent, complete snapshot.

use alloc::{sync::Arc, vec::Vec};

use sealstore_format::TenantId;
use sealstore_proto::{
    internal::ListHead,
    limits::{CLOCK_TOLERANCE_SECONDS, DEFAULT_MAX_AGE_SECONDS},
    v1::{self, JobState},
};

use super::{
    JobCache,
    summary::{BackupJob, JobSummary},
};
use crate::{
    clock::Moment,
    list_head::{last_journal_backup, quota_room},
    log::Log,
};

/// What a job has to meet.
#[derive(Clone, Copy)]
pub struct Deadline {
    /// The present.
    pub now: Moment,
    /// The age in seconds at which a job's last complete snapshot is too old.
    pub max_age: u64,
}

impl Deadline {
    fn judge(self, last_complete: Option<Moment>) -> JobState {
        let Some(Moment { reading, time, elapsed }) = last_complete else { return JobState::Late };
        // Each measure of time can stand still or go back, so the greatest age counts.
        let age = self.now.reading.saturating_sub(reading);
        let counted =
            self.now.elapsed.zip(elapsed).map_or(0, |(now, then)| now.saturating_sub(then));
        let oldest = age.max(self.now.time.saturating_sub(time)).max(counted).max(0);
        if oldest.unsigned_abs() >= self.max_age {
            JobState::Late
        } else if age.saturating_add_unsigned(CLOCK_TOLERANCE_SECONDS) < 0 {
            JobState::Future
        } else {
            JobState::Ok
        }
    }

    fn state(self, job: &BackupJob) -> JobState {
        match job.failure().unwrap_or_else(|| self.judge(job.last_complete())) {
            _ if job.is_retired => JobState::Retired,
            JobState::Late | JobState::Future if !job.is_expected() => JobState::Once,
            state => state,
        }
    }
}

/// One tenant's jobs, as they stand.
pub struct JobReport {
    /// This is empty if the snapshot list cannot be read, so that other tenants are still reported.
    summary: Arc<JobSummary>,
    is_readable: bool,
    head: ListHead,
    quota: Option<u64>,
}

impl JobReport {
    /// The report on a tenant that has this `quota`.
    pub fn new(log: &Log, jobs: &JobCache, tenant: TenantId, quota: Option<u64>) -> Self {
        let (summary, head) = (jobs.of(tenant), log.list(tenant));
        Self { is_readable: summary.is_ok(), summary: summary.unwrap_or_default(), head, quota }
    }

    /// The figures that do not depend on the present time, which are all that the host gets.
    pub fn totals(&self) -> v1::TenantHealth {
        let Self { summary, head, .. } = self;
        let expected = || summary.jobs().filter(|job| job.is_expected());
        let time = |job: &BackupJob| job.last_complete().map_or(0, |it| it.reading);
        // A tenant whose names never recur still has to back something up.
        let freshest = self.unretired().map(time).max().or(last_journal_backup(head)).unwrap_or(0);
        let freshest = (!self.is_all_retired()).then_some(freshest);
        let volumes = head.volumes.iter().flat_map(|volume| &volume.snapshot);
        v1::TenantHealth {
            jobs: expected().count() as u64,
            failing_jobs: summary.jobs().filter_map(BackupJob::failure).count() as u64,
            incomplete_snapshots: summary.incomplete_snapshots,
            damaged_snapshots: summary.damaged_snapshots
                + volumes.filter(|volume| volume.damaged).count() as u64,
            stalest: expected().map(time).min().or(freshest),
            freshest,
            refused_at: standing_refusal(head, self.quota, DEFAULT_MAX_AGE_SECONDS),
            is_partly_unknown: !self.is_readable || summary.has_more_jobs,
            ..Default::default()
        }
    }

    /// Whether there is something to report even of a tenant that has no snapshot.
    pub fn has_trouble(&self) -> bool {
        let totals = self.totals();
        totals.refused_at.is_some() || totals.damaged_snapshots > 0
    }

    /// The tenant's figures, and its state as judged by `deadline`.
    pub fn health(&self, deadline: Deadline) -> v1::TenantHealth {
        let states = || self.summary.jobs().map(|job| deadline.state(job));
        let is_late = |state: &JobState| matches!(state, JobState::Late | JobState::Future);
        let as_one_job = self.unretired().map(|job| deadline.judge(job.last_complete())).min();
        // A tenant that backs up only into buckets has no jobs, and is judged by those.
        let moment = |time| Some(Moment { reading: time, time, elapsed: None });
        let by_buckets = last_journal_backup(&self.head).map(|time| deadline.judge(moment(time)));
        let worst = states().filter(|state| *state >= JobState::Late).max();
        let state = match worst.max(as_one_job.or(by_buckets)) {
            _ if self.is_all_retired() => JobState::Retired,
            state => state.unwrap_or(JobState::Late),
        };
        v1::TenantHealth {
            state: state.into(),
            late_jobs: states().filter(is_late).count() as u64,
            refused_at: standing_refusal(&self.head, self.quota, deadline.max_age),
            ..self.totals()
        }
    }

    /// Each job, the worst first. This holds names, so it is only for those who may list snapshots.
    pub fn jobs(&self, deadline: Deadline) -> Vec<v1::JobStatus> {
        let status = |job: &BackupJob| v1::JobStatus {
            name: job.name.clone(),
            state: deadline.state(job).into(),
            last_complete: job.last_complete().map(|it| it.reading),
            snapshots: job.snapshots,
        };
        let mut jobs: Vec<_> = self.summary.jobs().map(status).collect();
        jobs.sort_by(|one, other| rank(one).cmp(&rank(other)));
        jobs
    }

    fn unretired(&self) -> impl Iterator<Item = &BackupJob> {
        self.summary.jobs().filter(|job| !job.is_retired)
    }

    fn is_all_retired(&self) -> bool {
        self.summary.jobs().next().is_some() && self.unretired().next().is_none()
    }
}

/// Problems come first, the worst of them at the top; then jobs that run, and then the rest.
fn rank(job: &v1::JobStatus) -> (i32, &str) {
    (if job.state() >= JobState::Late { -job.state } else { job.state }, &job.name)
}

/// When the quota last refused a backup, unless that is unlikely to happen again.
///
/// A small backup that fits says nothing of the large one that did not. So there must also be more
/// room now, or else `max_age` must have passed, in which the large one would have been retried.
fn standing_refusal(head: &ListHead, quota: Option<u64>, max_age: u64) -> Option<i64> {
    let (refusal, room) = head.refusal.zip(quota_room(head, quota))?;
    let is_long_ago = head.last_backup >= Some(refusal.time.saturating_add_unsigned(max_age));
    let is_made_good = refusal.backups_since > 0 && (room > refusal.room || is_long_ago);
    (!is_made_good).then_some(refusal.time)
}
