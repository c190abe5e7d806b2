//! Has the trusted core repair the damage that has been found, without anyone asking.

use std::{
    sync::{
        Mutex, MutexGuard, PoisonError,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use sealstore_containers::{Store, Wanted};
use sealstore_proto::{
    internal::{Rpc, Tended},
    v1::ErrorCode,
};
use tokio::{
    sync::Notify,
    time::{Instant, sleep, timeout},
};

use crate::{Daemon, DaemonError, Mode, Readiness, core::Core, gate::Party};

const INTERVAL: Duration = Duration::from_secs(1);
/// The rest doubles up to this while repairs leave something to do, as on a full disk.
const LONGEST_REST: Duration = Duration::from_secs(600);
/// Each backup may have brought lost chunks, and looking for them reads every table. So after that
/// it is not done again for this many times as long as it took.
const HEALING_REST: u32 = 20;
/// New sessions wait for a repair until it has been wanted for this long. That is enough in a small
/// store, where someone is likely to look at the result at once.
const LONGEST_WAIT: Duration = Duration::from_secs(5);
/// Well within the time for which clients wait for an answer.
const LONGEST_WAIT_FOR_LOG: Duration = Duration::from_secs(60);
const WAIT_STEP: Duration = Duration::from_millis(10);

/// What the clones of a daemon share about its repairs.
#[derive(Default)]
pub(crate) struct Mending {
    /// Held while one of them drives a repair.
    driving: tokio::sync::Mutex<()>,
    /// When sessions stop waiting for the repair that is wanted now.
    deadline: Mutex<Option<Instant>>,
    is_awaited: Notify,
    has_embedded_backups: AtomicBool,
    /// The last repair has found a gap in the log that only the owner's can close.
    needs_owner: AtomicBool,
}

impl Mending {
    fn deadline(&self) -> MutexGuard<'_, Option<Instant>> {
        self.deadline.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Daemon {
    fn may_mend(&self) -> bool {
        self.shared.repairs_itself
            && self.mode() == Mode::Normal
            && matches!(self.readiness(), Readiness::Ready { .. })
            && !self.is_leaving()
    }

    /// Whether backups are refused until the owner has repaired the log.
    pub(crate) fn needs_owner(&self) -> bool {
        self.mending.needs_owner.load(Ordering::Relaxed)
            && self.store().wanted() == Wanted::LogRepair
    }

    /// Never resolves.
    pub(crate) async fn keep_mending(&self) {
        let (mut rest, mut next_healing) = (INTERVAL, Instant::now());
        loop {
            let is_awaited = timeout(rest, self.mending.is_awaited.notified()).await.is_ok();
            if !self.may_mend() {
                continue;
            }
            let start = Instant::now();
            let is_settled = match self.on_store("look for damage", Store::watch).await {
                Some(Wanted::Nothing) => true,
                Some(Wanted::Healing) if start < next_healing && !is_awaited => true,
                Some(wanted) => {
                    let mended = self.mend().await;
                    log(wanted, &mended);
                    next_healing = Instant::now() + start.elapsed() * HEALING_REST;
                    mended == Err(ErrorCode::UpkeepRunning)
                        || (mended.is_ok() && self.store().wanted() < Wanted::Repair)
                }
                None => false,
            };
            // Sessions get no new wait until the rest is over, or they could keep a store healing.
            if self.store().wanted() == Wanted::Nothing
                && next_healing < Instant::now() + LONGEST_WAIT
            {
                *self.mending.deadline() = None;
            }
            rest = if is_settled { INTERVAL } else { (2 * rest).min(LONGEST_REST) };
        }
    }

    /// Gives a repair that is wanted a moment, so that a new session of a serving daemon sees which
    /// snapshots are damaged, and those that the last backup has healed.
    pub(crate) async fn wait_for_repair(&self, rpc: Rpc) {
        let is_pending = || {
            self.may_mend()
                && (self.store().wanted() != Wanted::Nothing
                    || self.mending.driving.try_lock().is_err())
        };
        if matches!(rpc, Rpc::Maintain | Rpc::Keys) || !is_pending() {
            return;
        }
        let deadline = *self.mending.deadline().get_or_insert(Instant::now() + LONGEST_WAIT);
        if Instant::now() < deadline {
            self.mending.is_awaited.notify_one();
        }
        while Instant::now() < deadline && is_pending() {
            sleep(WAIT_STEP).await;
        }
    }

    /// Holds an upload's replies back while the log has a gap. One of them may acknowledge a backup,
    /// which has to outlast a crash.
    pub(crate) async fn wait_for_log(&self) {
        let is_pending =
            || self.store().wanted() == Wanted::LogRepair && self.may_mend() && !self.needs_owner();
        if is_pending() {
            self.mending.is_awaited.notify_one();
            let deadline = Instant::now() + LONGEST_WAIT_FOR_LOG;
            while Instant::now() < deadline && is_pending() {
                sleep(WAIT_STEP).await;
            }
        }
    }

    /// An embedded daemon has no time of its own, so it repairs before the sessions that build on
    /// snapshots or judge them.
    pub(crate) async fn mend_before(&self, rpc: Rpc) {
        match rpc {
            Rpc::Upload | Rpc::List | Rpc::Manage if self.may_mend() => {
                let wanted = self.on_store("look for damage", Store::look_for_damage).await;
                if wanted >= Some(Wanted::Repair) {
                    self.mend_for_command(Wanted::Repair).await;
                }
            }
            Rpc::Download => {}
            _ => return,
        }
        if rpc == Rpc::Upload {
            self.mending.has_embedded_backups.store(true, Ordering::Relaxed);
        } else if self.store().wanted() == Wanted::Healing {
            self.mend_after_backups().await;
        }
    }

    /// Lets what an embedded backup has brought heal the snapshots before it.
    pub(crate) async fn mend_after_backups(&self) {
        let wanted = self.store().wanted();
        if self.mending.has_embedded_backups.load(Ordering::Relaxed)
            && wanted != Wanted::Nothing
            && self.may_mend()
        {
            self.mend_for_command(wanted).await;
        }
    }

    async fn mend_for_command(&self, wanted: Wanted) {
        // Whatever a gap in the log hinders fails, and says so itself.
        let mended = self.mend().await;
        if mended != Err(ErrorCode::LogDamaged) {
            log(wanted, &mended);
        }
    }

    /// Runs one repair to its end.
    async fn mend(&self) -> Result<Tended, ErrorCode> {
        let _driving = self.mending.driving.lock().await;
        let mended = loop {
            match self.shared.throttled_for(Party::Host, Core::mend).await {
                // The suspects stay noted, for the next opening.
                Ok(tended) if !tended.is_finished && self.is_leaving() => {
                    break Err(ErrorCode::UpkeepRunning);
                }
                Ok(tended) if !tended.is_finished => {}
                ended => break ended,
            }
        };
        self.mending.needs_owner.store(mended == Err(ErrorCode::LogDamaged), Ordering::Relaxed);
        mended
    }
}

fn log(wanted: Wanted, mended: &Result<Tended, ErrorCode>) {
    match (wanted, mended.as_ref().map(|tended| tended.damaged_snapshots)) {
        (_, Err(ErrorCode::UpkeepRunning)) => {}
        (_, Err(ErrorCode::DiskFull)) => {
            tracing::error!("cannot repair the store: its disk is full")
        }
        (_, Err(ErrorCode::Damaged)) => {
            tracing::error!("cannot repair the store yet: more damage keeps coming to light")
        }
        (_, Err(&code)) => {
            tracing::error!("cannot repair the store: {}", DaemonError::from_code(code))
        }
        (Wanted::Repair | Wanted::LogRepair, Ok(0)) => {
            tracing::warn!("repaired damage to the store, and every snapshot is whole")
        }
        (Wanted::Repair | Wanted::LogRepair, Ok(count)) => tracing::error!(
            "the store has lost data, which damages {count} of its snapshots; new backups do not build on it, and heal what they can"
        ),
        (_, Ok(0)) => tracing::warn!("the lost data is back, and every snapshot is whole again"),
        (_, Ok(count)) => {
            tracing::info!("looked for lost data; {count} of the snapshots stay damaged")
        }
    }
}
