//! Has the trusted core repair the damage that has been found, without anyone asking.
//!
//! To *heal* is to find that a later backup has brought a lost chunk back, which makes the
//! snapshots that need it whole again.

use std::{
    sync::{
        Arc, Mutex, MutexGuard, PoisonError,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use backon::{BackoffBuilder, ExponentialBuilder};
use sealstore_containers::{Store, Wanted};
use sealstore_proto::{
    internal::{Rpc, UpkeepStepped},
    v1::ErrorCode,
};
use tokio::{
    sync::{Notify, watch},
    time::{Instant, sleep, timeout},
};

use super::blocking::{DELAY_AFTER_FAILURE, call_store};
use crate::{
    ecalls::Ecalls, error::DaemonError, fairness::Party, host_view::HostView, shutdown::Shutdown,
    upkeep_throttle::UpkeepThrottle,
};

/// How often the daemon looks for damage.
const INTERVAL: Duration = Duration::from_secs(1);
/// The delays between repairs that leave something undone, as they do on a full disk.
const BACKOFF: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(INTERVAL.saturating_mul(2))
    .with_max_delay(DELAY_AFTER_FAILURE)
    .without_max_times();
/// Any backup may bring lost chunks back, but looking for them reads every chunk table. So after
/// one search, the next waits for this many times as long as that one took.
const HEALING_DELAY_FACTOR: u32 = 20;
/// New sessions wait for a repair until it has been pending for this long. That is enough for a
/// small store, where someone is likely to look at the result at once.
const SESSION_TIMEOUT: Duration = Duration::from_secs(5);
/// How long a reply waits for the log's repair. Clients wait much longer than this for a reply.
const LOG_TIMEOUT: Duration = Duration::from_secs(60);
const POLL_INTERVAL: Duration = Duration::from_millis(10);

/// Decides when the core repairs the store, and which sessions wait for that.
pub(crate) struct AutoRepair {
    store: Arc<Store>,
    throttle: UpkeepThrottle,
    view: watch::Receiver<HostView>,
    shutdown: Shutdown,
    is_enabled: bool,
    /// Held during a repair, so that only one runs at a time.
    running: tokio::sync::Mutex<()>,
    /// When sessions stop waiting for the repair that is pending now.
    deadline: Mutex<Option<Instant>>,
    /// Wakes [`Self::run`] early, because a session is waiting.
    is_awaited: Notify,
    has_embedded_backups: AtomicBool,
    /// The last repair found a gap in the log that only the owner can close.
    needs_owner: AtomicBool,
}

impl AutoRepair {
    /// Unless it `is_enabled`, it repairs nothing and makes nobody wait.
    pub(crate) fn new(
        store: Arc<Store>,
        throttle: UpkeepThrottle,
        view: watch::Receiver<HostView>,
        shutdown: Shutdown,
        is_enabled: bool,
    ) -> Self {
        Self {
            store,
            throttle,
            view,
            shutdown,
            is_enabled,
            running: Default::default(),
            deadline: Mutex::default(),
            is_awaited: Notify::new(),
            has_embedded_backups: false.into(),
            needs_owner: false.into(),
        }
    }

    /// Whether backups are refused until the owner has repaired the log.
    pub(crate) fn needs_owner(&self) -> bool {
        self.needs_owner.load(Ordering::Relaxed) && self.store.wanted() == Wanted::LogRepair
    }

    /// The background task of a serving daemon, which looks for damage and repairs it.
    pub(crate) async fn run(&self) {
        let (mut delay, mut backoff) = (INTERVAL, BACKOFF.build());
        let mut next_healing = Instant::now();
        loop {
            let is_awaited = timeout(delay, self.is_awaited.notified()).await.is_ok();
            if !self.may_repair() {
                continue;
            }
            let start = Instant::now();
            let is_settled = match call_store(&self.store, "look for damage", Store::watch).await {
                Some(Wanted::Nothing) => true,
                Some(Wanted::Healing) if start < next_healing && !is_awaited => true,
                Some(wanted) => {
                    let reason = self.reason_for(wanted).await;
                    let repaired = self.repair().await;
                    log(reason, &repaired);
                    next_healing = Instant::now() + start.elapsed() * HEALING_DELAY_FACTOR;
                    repaired == Err(ErrorCode::UpkeepRunning)
                        || (repaired.is_ok() && self.store.wanted() < Wanted::Repair)
                }
                None => false,
            };
            // A waiting session starts a search for lost chunks at once. So the expired deadline
            // stays until the next search is nearly due, or sessions could keep searches running.
            if self.store.wanted() == Wanted::Nothing
                && next_healing < Instant::now() + SESSION_TIMEOUT
            {
                *self.deadline() = None;
            }
            if is_settled {
                (delay, backoff) = (INTERVAL, BACKOFF.build());
            } else {
                delay = backoff.next().unwrap_or(DELAY_AFTER_FAILURE);
            }
        }
    }

    /// Waits briefly for a pending repair, so that the new session sees which snapshots are damaged
    /// and which the last backup has healed.
    pub(crate) async fn wait_before_remote_session(&self, rpc: Rpc) {
        let is_pending = || {
            self.may_repair()
                && (self.store.wanted() != Wanted::Nothing || self.running.try_lock().is_err())
        };
        if matches!(rpc, Rpc::Maintain | Rpc::Keys) || !is_pending() {
            return;
        }
        let deadline = *self.deadline().get_or_insert(Instant::now() + SESSION_TIMEOUT);
        if Instant::now() < deadline {
            self.is_awaited.notify_one();
        }
        while Instant::now() < deadline && is_pending() {
            sleep(POLL_INTERVAL).await;
        }
    }

    /// Delays an upload's reply while the log has a gap. The reply may acknowledge a backup, which
    /// would not survive a crash until the gap is closed.
    pub(crate) async fn wait_for_whole_log(&self) {
        let is_pending =
            || self.store.wanted() == Wanted::LogRepair && self.may_repair() && !self.needs_owner();
        if is_pending() {
            self.is_awaited.notify_one();
            let deadline = Instant::now() + LOG_TIMEOUT;
            while Instant::now() < deadline && is_pending() {
                sleep(POLL_INTERVAL).await;
            }
        }
    }

    /// An embedded daemon runs no background tasks, so it repairs just before each session that
    /// builds on snapshots or reports their state.
    pub(crate) async fn repair_before_embedded_session(&self, rpc: Rpc) {
        match rpc {
            Rpc::Upload | Rpc::List | Rpc::Manage if self.may_repair() => {
                let look = match rpc {
                    Rpc::Upload => Store::look_for_damage,
                    _ => Store::glance_for_damage,
                };
                let wanted = call_store(&self.store, "look for damage", look).await;
                if wanted >= Some(Wanted::Repair) {
                    self.repair_for_command(Wanted::Repair).await;
                }
            }
            Rpc::Download => {}
            _ => return,
        }
        if rpc == Rpc::Upload {
            self.has_embedded_backups.store(true, Ordering::Relaxed);
        } else if self.store.wanted() == Wanted::Healing {
            self.heal_after_embedded_backups().await;
        }
    }

    /// Heals the older snapshots with the chunks that embedded backups have brought.
    pub(crate) async fn heal_after_embedded_backups(&self) {
        let wanted = self.store.wanted();
        if self.has_embedded_backups.load(Ordering::Relaxed)
            && wanted != Wanted::Nothing
            && self.may_repair()
        {
            self.repair_for_command(wanted).await;
        }
    }

    async fn repair_for_command(&self, wanted: Wanted) {
        let reason = self.reason_for(wanted).await;
        // A command that a gap in the log hinders fails with its own error, so that is not logged
        // here too.
        let repaired = self.repair().await;
        if repaired != Err(ErrorCode::LogDamaged) {
            log(reason, &repaired);
        }
    }

    /// Call this before the repair, which dismisses the notes that it reads.
    async fn reason_for(&self, wanted: Wanted) -> RepairReason {
        if wanted < Wanted::Repair {
            return RepairReason::Healing;
        }
        let only_lost_end = |store: &Store| Ok(store.suspects_only_lost_end());
        match call_store(&self.store, "look for damage", only_lost_end).await {
            Some(true) => RepairReason::ShorterLog,
            _ => RepairReason::Damage,
        }
    }

    fn may_repair(&self) -> bool {
        self.is_enabled && self.view.borrow().is_ready() && !self.shutdown.is_draining()
    }

    fn deadline(&self) -> MutexGuard<'_, Option<Instant>> {
        self.deadline.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Runs one repair to its end.
    async fn repair(&self) -> Result<UpkeepStepped, ErrorCode> {
        let _running = self.running.lock().await;
        let repaired = loop {
            match self.throttle.run(Party::Host, Ecalls::step_repair).await {
                // The store keeps its notes of the damage, so the next opening repairs it.
                Ok(step) if !step.is_finished && self.shutdown.is_draining() => {
                    break Err(ErrorCode::UpkeepRunning);
                }
                Ok(step) if !step.is_finished => {}
                ended => break ended,
            }
        };
        self.needs_owner.store(repaired == Err(ErrorCode::LogDamaged), Ordering::Relaxed);
        repaired
    }
}

/// Why a repair ran, which decides what is logged about it.
#[derive(Clone, Copy)]
enum RepairReason {
    Damage,
    /// A client or a cache has seen a longer log. The core cannot bring those entries back.
    ShorterLog,
    /// A backup may have brought lost chunks back.
    Healing,
}

fn log(reason: RepairReason, repaired: &Result<UpkeepStepped, ErrorCode>) {
    match (reason, repaired.as_ref().map(|step| step.damaged_snapshots)) {
        (_, Err(ErrorCode::UpkeepRunning)) => {}
        (_, Err(ErrorCode::DiskFull)) => {
            tracing::error!("cannot repair the store: its disk or bucket is full")
        }
        (_, Err(ErrorCode::Damaged)) => {
            tracing::error!("cannot repair the store yet: more damage keeps coming to light")
        }
        (_, Err(&code)) => {
            tracing::error!("cannot repair the store: {}", DaemonError::from_code(code))
        }
        (RepairReason::ShorterLog, Ok(0)) => tracing::warn!(
            "the store's log was longer once, so the store is an older copy or has lost its newest entries; every snapshot that it lists is whole"
        ),
        (RepairReason::Damage, Ok(0)) => {
            tracing::warn!("repaired damage to the store, and every snapshot is whole")
        }
        (RepairReason::Damage | RepairReason::ShorterLog, Ok(count)) => tracing::error!(
            "the store has lost data, which damages {count} of its snapshots; new backups do not build on it, and heal what they can"
        ),
        (RepairReason::Healing, Ok(0)) => {
            tracing::warn!("the lost data is back, and every snapshot is whole again")
        }
        (RepairReason::Healing, Ok(count)) => {
            tracing::info!("looked for lost data; {count} of the snapshots stay damaged")
        }
    }
}
