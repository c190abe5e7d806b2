//! Whether backups and upkeep are happening.

mod copies;

use std::{
    fmt,
    time::{Duration, SystemTime},
};

use sealstore_proto::{limits::DEFAULT_MAX_AGE_SECONDS, v1};

pub use self::copies::CopyStatus;
use crate::{
    Error, Health, Job, JobState, Limits, Stats,
    clock::{ClockSkew, server_time},
};

/// The state of all tenants and of upkeep, or for a tenant's identity, of that tenant.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Status {
    /// The totals.
    pub stats: Stats,
    /// The tenants that backups are expected of, by name.
    pub tenants: Vec<TenantStatus>,
    /// The last run of each task that has ended since the daemon started, or else one that failed
    /// before that.
    pub upkeep: Vec<UpkeepRun>,
    /// The daemon's clock, which the other times go by.
    pub now: SystemTime,
    /// How far the daemon's clock is from this machine's, if they are too far apart to both be
    /// right.
    pub clock_skew: Option<ClockSkew>,
    /// Whether damage has been found that no repair has dealt with yet. More snapshots may then be
    /// damaged than are marked.
    pub has_unrepaired_damage: bool,
    /// Whether the log has lost a change of the policy. Only the owner is served until it sets one.
    pub is_policy_outdated: bool,
    /// Whether backups are refused, since the store's disk is down to its reserve.
    pub is_disk_full: bool,
    /// Whether this client has found its embedded store in an older state than it had seen. With a
    /// remote store, that is [`Error::RolledBack`] instead.
    pub has_gone_back: bool,
    /// The copies that replication has noted, by name. A tenant is told of none.
    pub copies: Vec<CopyStatus>,
    /// How old a copy may be. It is 26 hours unless the caller changes it.
    pub max_copy_age: Duration,
}

/// What is wrong with a store as a whole. It displays as a sentence.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum StoreProblem {
    /// See [`Status::has_gone_back`].
    GoneBack,
    /// The last run of this task failed.
    FailedUpkeep(UpkeepTask),
    /// See [`Status::has_unrepaired_damage`].
    UnrepairedDamage,
    /// See [`Status::is_policy_outdated`].
    OutdatedPolicy,
    /// See [`Status::is_disk_full`].
    DiskFull,
    /// One of [`Status::copies`] is older than [`Status::max_copy_age`].
    LateCopy,
    /// The Object Lock on one of them has ended.
    LapsedLock,
    /// A wrong clock puts the age of every job in doubt.
    ClockSkew(ClockSkew),
}

/// What is wrong with one tenant. It displays as the words that follow the tenant's name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum TenantProblem {
    /// It has no recent backup, and no recurring job that is late.
    NoBackup,
    /// Some jobs have no recent, complete snapshot.
    LateJobs,
    /// Some jobs have a newest snapshot that is incomplete or damaged.
    FailingJobs,
    /// Some snapshots are damaged.
    DamagedSnapshots,
    /// Its quota has refused a backup.
    RefusedByQuota,
    /// The daemon could not judge all of its jobs.
    PartlyUnknown,
}

/// How one tenant is doing.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct TenantStatus {
    /// Its name.
    pub name: String,
    /// What metrics and the audit log call it, if they do not use its name.
    pub alias: Option<String>,
    /// Its listed snapshots.
    pub snapshots: u64,
    /// The sum of their sizes.
    pub logical_bytes: u64,
    /// What counts against its quota: listed and forgotten snapshots, with their manifests.
    pub quota_used_bytes: u64,
    /// When it last made a backup, even if that has been forgotten. Imports do not count.
    pub last_backup: Option<SystemTime>,
    /// Its quota and rates.
    pub limits: Limits,
    /// Whether the owner has frozen it.
    pub frozen: bool,
    /// A summary of its jobs.
    pub health: Health,
    /// Its jobs, the worst first, if this identity may list its snapshots. One status names at most
    /// 4,096.
    pub jobs: Vec<Job>,
}

/// A kind of upkeep. It displays as its command.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum UpkeepTask {
    /// [`Client::gc`](crate::Client::gc).
    Gc,
    /// [`Client::optimize`](crate::Client::optimize).
    Optimize,
    /// [`Client::check`](crate::Client::check).
    Check,
    /// [`Client::repair`](crate::Client::repair).
    Repair,
}

/// A run of upkeep that has ended, scheduled or a client's.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct UpkeepRun {
    /// What it was.
    pub task: UpkeepTask,
    /// When it began.
    pub began: SystemTime,
    /// Why it failed, if it did.
    pub error: Option<Error>,
    /// What it wrote.
    pub written_bytes: u64,
    /// What it removed.
    pub removed_bytes: u64,
    /// The snapshots that it found damaged.
    pub damaged_snapshots: u64,
    /// The objects that it found missing or beyond mending.
    pub damaged_objects: u64,
}

impl fmt::Display for UpkeepTask {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Gc => "gc",
            Self::Optimize => "optimize",
            Self::Check => "check",
            Self::Repair => "repair",
        })
    }
}

impl fmt::Display for StoreProblem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::GoneBack => "the store has gone back to an older state, or is a copy that lags, so newer backups are missing",
            Self::FailedUpkeep(task) => return write!(f, "the last {task} failed"),
            Self::UnrepairedDamage => "the store has found damage that is not yet repaired",
            Self::OutdatedPolicy => "the store has lost a change of its policy, which its owner must set anew",
            Self::DiskFull => "the store's disk is full, so it refuses backups",
            Self::LateCopy => "a copy of the store is out of date",
            Self::LapsedLock => "the lock on a copy of the store has ended",
            Self::ClockSkew(skew) => return skew.fmt(f),
        })
    }
}

impl fmt::Display for TenantProblem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::NoBackup | Self::LateJobs => "lacks a recent, complete backup",
            Self::FailingJobs => "has a job whose newest snapshot is incomplete or damaged",
            Self::DamagedSnapshots => "has damaged snapshots",
            Self::RefusedByQuota => "has had a backup refused by its quota",
            Self::PartlyUnknown => "has jobs that the daemon could not judge",
        })
    }
}

impl TenantStatus {
    /// Its problems, each with the number of jobs or snapshots that have it, or else with 1.
    pub fn problems(&self) -> impl Iterator<Item = (TenantProblem, u64)> + use<> {
        let health = &self.health;
        let is_late = matches!(health.state, JobState::Late | JobState::Future);
        let amounts = [
            (TenantProblem::NoBackup, (is_late && health.late_jobs == 0).into()),
            (TenantProblem::LateJobs, health.late_jobs),
            (TenantProblem::FailingJobs, health.failing_jobs),
            (TenantProblem::DamagedSnapshots, health.damaged_snapshots),
            (TenantProblem::RefusedByQuota, health.refused_at.is_some().into()),
            (TenantProblem::PartlyUnknown, health.is_partly_unknown.into()),
        ];
        amounts.into_iter().filter(|(_, amount)| *amount > 0)
    }
}

impl Status {
    /// The problems of the store as a whole. All is well if there are none, and no tenant has
    /// [any](TenantStatus::problems). What the last check found is left out, since the store may have
    /// healed that by now.
    pub fn store_problems(&self) -> impl Iterator<Item = StoreProblem> {
        let failed = self.upkeep.iter().filter(|run| run.error.is_some());
        let is_late = self.copies.iter().any(|copy| copy.is_late(self.now, self.max_copy_age));
        let has_lapsed = self.copies.iter().any(|copy| copy.has_lapsed(self.now));
        (self.has_gone_back.then_some(StoreProblem::GoneBack).into_iter())
            .chain(failed.map(|run| StoreProblem::FailedUpkeep(run.task)))
            .chain(self.has_unrepaired_damage.then_some(StoreProblem::UnrepairedDamage))
            .chain(self.is_policy_outdated.then_some(StoreProblem::OutdatedPolicy))
            .chain(self.is_disk_full.then_some(StoreProblem::DiskFull))
            .chain(is_late.then_some(StoreProblem::LateCopy))
            .chain(has_lapsed.then_some(StoreProblem::LapsedLock))
            .chain(self.clock_skew.map(StoreProblem::ClockSkew))
    }

    pub(crate) fn from_wire(wire: v1::Status, has_gone_back: bool) -> Self {
        let tenant = |wire: v1::TenantStatus| TenantStatus {
            name: wire.name,
            alias: Some(wire.alias).filter(|alias| !alias.is_empty()),
            snapshots: wire.snapshots,
            logical_bytes: wire.logical_bytes,
            quota_used_bytes: wire.kept_bytes,
            last_backup: wire.last_backup.map(server_time),
            limits: Limits::from_wire(wire.limits),
            frozen: wire.frozen,
            health: Health::from_wire(wire.health),
            jobs: wire.jobs.into_iter().map(Job::from_wire).collect(),
        };
        let run = |wire: v1::UpkeepRun| UpkeepRun {
            task: match wire.task() {
                v1::UpkeepTask::Gc => UpkeepTask::Gc,
                v1::UpkeepTask::Optimize => UpkeepTask::Optimize,
                v1::UpkeepTask::Check => UpkeepTask::Check,
                v1::UpkeepTask::Repair => UpkeepTask::Repair,
            },
            began: server_time(wire.began),
            error: wire.failure.map(|failure| Error::from_code(failure.code())),
            written_bytes: wire.written_bytes,
            removed_bytes: wire.removed_bytes,
            damaged_snapshots: wire.damaged_snapshots,
            damaged_objects: wire.damaged_objects,
        };
        let mut tenants: Vec<_> = wire.tenants.into_iter().map(tenant).collect();
        tenants.sort_by(|one, other| one.name.cmp(&other.name));
        let mut copies: Vec<_> = wire.copies.into_iter().map(CopyStatus::from_wire).collect();
        copies.sort_by(|one, other| one.name.cmp(&other.name));
        Self {
            stats: Stats::from_wire(wire.stats.unwrap_or_default()),
            tenants,
            upkeep: wire.upkeep.into_iter().map(run).collect(),
            now: server_time(wire.now),
            clock_skew: ClockSkew::of(wire.now),
            has_unrepaired_damage: wire.has_unrepaired_damage,
            is_policy_outdated: wire.is_policy_outdated,
            is_disk_full: wire.is_disk_full,
            has_gone_back,
            copies,
            max_copy_age: Duration::from_secs(DEFAULT_MAX_AGE_SECONDS),
        }
    }
}
