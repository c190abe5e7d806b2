//! Has the trusted core repair the damage that has been found, without anyone asking.

use std::{
    sync::atomic::{AtomicBool, Ordering},
    time::Duration,
};

use sealstore_containers::{Store, Wanted};
use sealstore_proto::{internal::Rpc, v1::ErrorCode};
use tokio::time::{Instant, sleep};

use crate::{Daemon, DaemonError, Mode, Readiness, core::Core, gate::Party};

const INTERVAL: Duration = Duration::from_secs(1);
/// The rest doubles up to this while repairs leave something to do, as on a full disk.
const LONGEST_REST: Duration = Duration::from_secs(600);
/// Each backup may have brought lost chunks, and looking for them reads every table. So after that
/// it is not done again for this many times as long as it took.
const HEALING_REST: u32 = 20;

/// What the clones of a daemon share about its repairs.
#[derive(Default)]
pub(crate) struct Mending {
    /// Held while one of them drives a repair.
    driving: tokio::sync::Mutex<()>,
    has_embedded_backups: AtomicBool,
    /// The last repair has found a gap in the log that only the owner's can close.
    needs_owner: AtomicBool,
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
        self.mending.needs_owner.load(Ordering::Relaxed) && self.store().wanted() == Wanted::Repair
    }

    /// Never resolves.
    pub(crate) async fn keep_mending(&self) {
        let (mut rest, mut next_healing) = (INTERVAL, Instant::now());
        loop {
            sleep(rest).await;
            if !self.may_mend() {
                continue;
            }
            let start = Instant::now();
            let is_settled = match self.on_store("look for damage", Store::watch).await {
                Some(Wanted::Nothing) => true,
                Some(Wanted::Healing) if start < next_healing => true,
                Some(wanted) => {
                    let mended = self.mend(wanted).await;
                    next_healing = Instant::now() + start.elapsed() * HEALING_REST;
                    mended == Err(ErrorCode::UpkeepRunning)
                        || (mended.is_ok() && self.store().wanted() != Wanted::Repair)
                }
                None => false,
            };
            rest = if is_settled { INTERVAL } else { (2 * rest).min(LONGEST_REST) };
        }
    }

    /// An embedded daemon has no time of its own, so it repairs before the sessions that build on
    /// snapshots or judge them.
    pub(crate) async fn mend_before(&self, rpc: Rpc) {
        self.mending.has_embedded_backups.fetch_or(rpc == Rpc::Upload, Ordering::Relaxed);
        if matches!(rpc, Rpc::Upload | Rpc::List | Rpc::Manage)
            && self.may_mend()
            && self.on_store("look for damage", Store::look_for_damage).await
                == Some(Wanted::Repair)
        {
            self.mend(Wanted::Repair).await.ok();
        }
    }

    /// Lets what an embedded backup has brought heal the snapshots before it.
    pub(crate) async fn mend_after_backups(&self) {
        let wanted = self.store().wanted();
        if self.mending.has_embedded_backups.load(Ordering::Relaxed)
            && wanted != Wanted::Nothing
            && self.may_mend()
        {
            self.mend(wanted).await.ok();
        }
    }

    /// Runs one repair to its end, and logs how it went.
    async fn mend(&self, wanted: Wanted) -> Result<(), ErrorCode> {
        let _driving = self.mending.driving.lock().await;
        let note = |code| {
            self.mending.needs_owner.store(code == Some(ErrorCode::LogDamaged), Ordering::Relaxed)
        };
        let tended = loop {
            match self.shared.throttled_for(Party::Host, Core::mend).await {
                Ok(tended) if tended.is_finished => break tended,
                Ok(_) if !self.is_leaving() => {}
                // The suspects stay noted, for the next opening.
                Ok(_) | Err(ErrorCode::UpkeepRunning) => return Err(ErrorCode::UpkeepRunning),
                Err(code) => {
                    note(Some(code));
                    tracing::error!("cannot repair the store: {}", DaemonError::from_code(code));
                    return Err(code);
                }
            }
        };
        note(None);
        match (wanted, tended.damaged_snapshots) {
            (Wanted::Repair, 0) => {
                tracing::warn!("repaired damage to the store, and every snapshot is whole")
            }
            (Wanted::Repair, count) => tracing::error!(
                "the store has lost data; snapshots marked as damaged: {count}; new backups do not build on it, and heal what they can"
            ),
            (_, count) => {
                tracing::info!("looked for lost chunks; snapshots still damaged: {count}")
            }
        }
        Ok(())
    }
}
