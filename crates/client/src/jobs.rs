//! How a tenant's jobs are doing.

use std::{fmt, time::SystemTime};

use sealstore_proto::v1;

use crate::clock::server_time;

/// A tenant's snapshots of one name, or of names that differ only in a date.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Job {
    /// That name, with `*` for each date. Beyond 255 bytes it is cut off with `...`.
    pub name: String,
    /// How it is doing.
    pub state: JobState,
    /// When its newest complete snapshot arrived.
    pub last_complete: Option<SystemTime>,
    /// Its listed snapshots.
    pub snapshots: u64,
}

/// How a job is doing. It displays as one lowercase word.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum JobState {
    /// Its newest snapshot is complete and recent.
    Ok,
    /// It has only ever had one snapshot, some time ago, so no other is expected.
    Once,
    /// It has been [retired](crate::Client::retire).
    Retired,
    /// Its last complete snapshot is too old.
    Late,
    /// Its last complete snapshot is dated after the present, so its age is unknown.
    Future,
    /// Its newest snapshot is incomplete.
    Incomplete,
    /// Its newest snapshot is damaged.
    Damaged,
}

/// A summary of a tenant's jobs and snapshots. It contains no names, so monitoring may see it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Health {
    /// The worst problem among its jobs. It is also late if it has no recent, complete snapshot of
    /// any name, unless all its jobs are retired.
    pub state: JobState,
    /// Its jobs that recur and are not retired.
    pub jobs: u64,
    /// Those of them that are late, or dated in the future.
    pub late_jobs: u64,
    /// Its jobs whose newest snapshot is not complete, whether or not they recur.
    pub failing_jobs: u64,
    /// Its listed snapshots that are incomplete.
    pub incomplete_snapshots: u64,
    /// Its listed snapshots and its volumes that are damaged.
    pub damaged_snapshots: u64,
    /// When its quota last refused a backup, unless that has since been resolved.
    pub refused_at: Option<SystemTime>,
    /// Whether the daemon could not judge all its jobs, so that the other fields may leave some
    /// out.
    pub is_partly_unknown: bool,
}

impl JobState {
    /// Whether someone has to look into it.
    pub fn is_problem(self) -> bool {
        !matches!(self, Self::Ok | Self::Once | Self::Retired)
    }

    /// A state that this version does not know is taken for a problem.
    fn from_wire(wire: i32) -> Self {
        match v1::JobState::try_from(wire) {
            Ok(v1::JobState::Ok) => Self::Ok,
            Ok(v1::JobState::Once) => Self::Once,
            Ok(v1::JobState::Retired) => Self::Retired,
            Ok(v1::JobState::Late) | Err(_) => Self::Late,
            Ok(v1::JobState::Future) => Self::Future,
            Ok(v1::JobState::Incomplete) => Self::Incomplete,
            Ok(v1::JobState::Damaged) => Self::Damaged,
        }
    }
}

impl fmt::Display for JobState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Ok => "ok",
            Self::Once => "once",
            Self::Retired => "retired",
            Self::Late => "late",
            Self::Future => "future",
            Self::Incomplete => "incomplete",
            Self::Damaged => "damaged",
        })
    }
}

impl Job {
    pub(crate) fn from_wire(wire: v1::JobStatus) -> Self {
        Self {
            name: wire.name,
            state: JobState::from_wire(wire.state),
            last_complete: wire.last_complete.map(server_time),
            snapshots: wire.snapshots,
        }
    }
}

impl Health {
    pub(crate) fn from_wire(wire: Option<v1::TenantHealth>) -> Self {
        // A daemon that says nothing about a tenant's health must not make it look healthy.
        let wire =
            wire.unwrap_or(v1::TenantHealth { is_partly_unknown: true, ..Default::default() });
        Self {
            state: JobState::from_wire(wire.state),
            jobs: wire.jobs,
            late_jobs: wire.late_jobs,
            failing_jobs: wire.failing_jobs,
            incomplete_snapshots: wire.incomplete_snapshots,
            damaged_snapshots: wire.damaged_snapshots,
            refused_at: wire.refused_at.map(server_time),
            is_partly_unknown: wire.is_partly_unknown,
        }
    }
}
