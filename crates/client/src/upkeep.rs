//! Garbage collection and optimizing, which run in the daemon.

use std::{fmt, future::IntoFuture, sync::Arc};

use futures_util::future::BoxFuture;
use sealstore_proto::{
    internal::Rpc,
    v1::{self, reply, request, upkeep::Task},
};

use crate::{Error, Result, connection::Connection};

/// What upkeep is doing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum UpkeepStage {
    /// Applying retention rules and the undo period.
    Expiring,
    /// Learning from the log what exists.
    ReadingLog,
    /// Finding what snapshots need.
    Marking,
    /// Finding what deltas build on.
    Surveying,
    /// Writing chunks anew.
    Encoding,
    /// Recording in the log that chunks are no longer needed.
    Dropping,
    /// Emptying and deleting wasteful containers.
    Sweeping,
    /// Rewriting the log entries that still matter, and deleting the rest.
    ShorteningLog,
    /// Verifying the indexes, or building them anew.
    Indexing,
    /// Reading and verifying what is stored.
    ReadingObjects,
    /// Storing lost chunks again.
    Healing,
    /// Finding the snapshots that damage touches.
    CheckingSnapshots,
}

/// How far upkeep is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct UpkeepProgress {
    /// What it is doing.
    pub stage: UpkeepStage,
    /// How much of the stage is done, in units of its own.
    pub done: u64,
    /// The most that `done` can come to.
    pub total: u64,
}

/// What a run did. A dry run of garbage collection estimates the bytes; one of optimizing counts
/// only the chunks and what is waste already.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct UpkeepReport {
    /// The snapshots that retention rules forgot.
    pub forgotten_snapshots: u64,
    /// The forgotten snapshots that are now gone for good.
    pub purged_snapshots: u64,
    /// The forgotten snapshots that still take space, since they can be brought back.
    pub held_snapshots: u64,
    /// Those of them that are past their undo period, and stay since their names have no other
    /// complete snapshot.
    pub last_good_snapshots: u64,
    /// The deleted or replaced [journals](crate::Journal) that are now gone for good. Each held an
    /// earlier state of a bucket.
    pub purged_journals: u64,
    /// Those that are within their undo period.
    pub held_journals: u64,
    /// The chunks that nothing needed.
    pub dropped_chunks: u64,
    /// The chunks that were encoded or laid out anew.
    pub rewritten_chunks: u64,
    /// The bytes of new containers.
    pub written_bytes: u64,
    /// The bytes of the containers that they replace.
    pub removed_bytes: u64,
    /// The containers that were deleted, those that a crash left behind too.
    pub removed_containers: u64,
    /// The longest chain of deltas in the store when the run began.
    pub deepest_chain: u32,
    /// Some space was not freed, since it may belong to files that the store has lost. A
    /// [repair](crate::Client::repair) names them and brings back what it can. The wait for the rest ends
    /// with the undo period, or with [`Gc::give_up_lost`].
    pub waits_for_losses: bool,
    /// The tenants whose retention rules or purge wait for the next run, because damage waits for a
    /// repair, or because their snapshots or the policy changed meanwhile.
    pub put_off_tenants: u64,
    /// It read the metadata of the whole store, and not only what had changed.
    pub was_full_pass: bool,
    /// That pass found the ledger of earlier runs to be wrong, and replaced it. Run a
    /// [check](crate::Client::check).
    pub ledger_was_wrong: bool,
}

/// The options and the session loop that all four kinds of upkeep share.
pub(crate) struct UpkeepRequest<'a> {
    connection: Arc<Connection>,
    dry_run: bool,
    full: bool,
    pub(crate) is_for_tenant: bool,
    pub(crate) on_progress: Box<dyn FnMut(UpkeepProgress) + Send + 'a>,
}

/// Garbage collection that runs when awaited; see [`Client::gc`](crate::Client::gc).
#[must_use = "it does nothing until it is awaited"]
pub struct Gc<'a>(UpkeepRequest<'a>, v1::Collect);

/// Optimizing that runs when awaited; see [`Client::optimize`](crate::Client::optimize).
#[must_use = "it does nothing until it is awaited"]
pub struct Optimize<'a>(UpkeepRequest<'a>, v1::Optimize);

impl Gc<'_> {
    /// Skips the undo period, for all tenants that are not frozen. Only the owner may. A name's last
    /// good snapshot stays all the same, if a rule forgot it.
    pub fn now(mut self, now: bool) -> Self {
        self.1.now = now;
        self
    }

    /// Stops waiting for lost files, and frees all that only they lead to. Putting them back then
    /// heals nothing. Only the owner may, and not with [`Gc::only_own_tenant`].
    pub fn give_up_lost(mut self, gives_up: bool) -> Self {
        self.1.gives_up_lost = gives_up;
        self
    }

    /// Forgets and purges only the snapshots of the [tenant](crate::ConnectOptions::tenant) that
    /// the owner acts for. Space that no snapshot needs is freed whoever had it.
    pub fn only_own_tenant(mut self, only: bool) -> Self {
        self.0.is_for_tenant = only;
        self
    }

    /// Rewrites a container once more than this share of it is dead: below 100, and 10 by
    /// default. With 0, every dropped byte leaves the disk.
    pub fn max_waste_percent(mut self, percent: u8) -> Self {
        self.1.max_waste_percent = Some(percent.into());
        self
    }
}

impl Optimize<'_> {
    /// Stops once the store has shrunk to this share of its size, from 0 (the default) to 1.
    pub fn target(mut self, share: f64) -> Self {
        self.1.target = share;
        self
    }
}

macro_rules! runs_as {
    ($name:ident, $task:path) => {
        impl<'a> $name<'a> {
            pub(crate) fn new(connection: Arc<Connection>) -> Self {
                Self(UpkeepRequest::new(connection), Default::default())
            }

            /// Changes nothing, and reports what it would do.
            pub fn dry_run(mut self, dry_run: bool) -> Self {
                self.0.dry_run = dry_run;
                self
            }

            /// Makes a full pass now: reads the metadata of the whole store, and checks the ledger
            /// that usual runs go by. One is made every 90 days anyway.
            pub fn full(mut self, full: bool) -> Self {
                self.0.full = full;
                self
            }

            /// Calls `callback` after each step.
            pub fn on_progress(mut self, callback: impl FnMut(UpkeepProgress) + Send + 'a) -> Self {
                self.0.on_progress = Box::new(callback);
                self
            }
        }

        impl<'a> IntoFuture for $name<'a> {
            type Output = Result<UpkeepReport>;
            type IntoFuture = BoxFuture<'a, Self::Output>;

            fn into_future(self) -> Self::IntoFuture {
                Box::pin(async move {
                    let report =
                        self.0.run($task(self.1), |_| Err(Error::unexpected_reply())).await;
                    report.map(UpkeepReport::from_wire)
                })
            }
        }

        impl fmt::Debug for $name<'_> {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.1.fmt(f)
            }
        }
    };
}
runs_as!(Gc, Task::Collect);
runs_as!(Optimize, Task::Optimize);

impl UpkeepRequest<'_> {
    pub(crate) fn new(connection: Arc<Connection>) -> Self {
        let (dry_run, full, is_for_tenant) = Default::default();
        Self { connection, dry_run, full, is_for_tenant, on_progress: Box::new(drop) }
    }

    /// Runs `task` and returns its final report. Replies other than reports go to `on_other`.
    pub(crate) async fn run(
        mut self,
        task: Task,
        mut on_other: impl FnMut(reply::Kind) -> Result<()>,
    ) -> Result<v1::UpkeepReport> {
        match task {
            Task::Collect(task) if task.max_waste_percent() >= 100 => {
                return Err(Error::invalid("the most waste must be from 0 to 99 percent"));
            }
            Task::Collect(task) if task.gives_up_lost && self.is_for_tenant => {
                return Err(Error::invalid("lost files can only be given up for all tenants"));
            }
            Task::Optimize(task) if !(0.0..=1.0).contains(&task.target) => {
                return Err(Error::invalid("the target must be from 0 to 1"));
            }
            Task::Check(task) if !(0.0..=1.0).contains(&task.share()) => {
                return Err(Error::invalid("the share must be from 0 to 1"));
            }
            _ => {}
        }
        let mut session = self.connection.session(Rpc::Maintain).await?;
        let kind =
            if self.is_for_tenant { request::Kind::TenantUpkeep } else { request::Kind::Upkeep };
        session.queue(kind(v1::Upkeep {
            task: Some(task),
            dry_run: self.dry_run,
            full: self.full,
        }))?;
        loop {
            let report = match session.receive().await? {
                reply::Kind::Report(report) => report,
                other => {
                    on_other(other)?;
                    continue;
                }
            };
            let stage = match report.stage() {
                v1::UpkeepStage::Expiring => UpkeepStage::Expiring,
                v1::UpkeepStage::ReadingLog => UpkeepStage::ReadingLog,
                v1::UpkeepStage::Marking => UpkeepStage::Marking,
                v1::UpkeepStage::Surveying => UpkeepStage::Surveying,
                v1::UpkeepStage::Encoding => UpkeepStage::Encoding,
                v1::UpkeepStage::Dropping => UpkeepStage::Dropping,
                v1::UpkeepStage::Sweeping => UpkeepStage::Sweeping,
                v1::UpkeepStage::ShorteningLog => UpkeepStage::ShorteningLog,
                v1::UpkeepStage::Indexing => UpkeepStage::Indexing,
                v1::UpkeepStage::ReadingObjects => UpkeepStage::ReadingObjects,
                v1::UpkeepStage::Healing => UpkeepStage::Healing,
                v1::UpkeepStage::CheckingSnapshots => UpkeepStage::CheckingSnapshots,
                v1::UpkeepStage::Finished => return Ok(report),
            };
            (self.on_progress)(UpkeepProgress {
                stage,
                done: report.stage_done,
                total: report.stage_total,
            });
        }
    }
}

impl UpkeepReport {
    fn from_wire(wire: v1::UpkeepReport) -> Self {
        Self {
            forgotten_snapshots: wire.forgotten_snapshots,
            purged_snapshots: wire.purged_snapshots,
            held_snapshots: wire.held_snapshots,
            last_good_snapshots: wire.last_good_snapshots,
            purged_journals: wire.purged_journals,
            held_journals: wire.held_journals,
            dropped_chunks: wire.dropped_chunks,
            rewritten_chunks: wire.rewritten_chunks,
            written_bytes: wire.written_bytes,
            removed_bytes: wire.removed_bytes,
            removed_containers: wire.removed_containers,
            deepest_chain: wire.deepest_chain,
            waits_for_losses: wire.waits_for_losses,
            put_off_tenants: wire.put_off_tenants,
            was_full_pass: wire.was_full_pass,
            ledger_was_wrong: wire.ledger_was_wrong,
        }
    }
}

impl fmt::Display for UpkeepStage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Expiring => "expiring",
            Self::ReadingLog => "reading the log",
            Self::Marking => "marking",
            Self::Surveying => "surveying",
            Self::Encoding => "encoding",
            Self::Dropping => "dropping",
            Self::Sweeping => "sweeping",
            Self::ShorteningLog => "shortening the log",
            Self::Indexing => "indexing",
            Self::ReadingObjects => "reading",
            Self::Healing => "healing",
            Self::CheckingSnapshots => "checking snapshots",
        })
    }
}
