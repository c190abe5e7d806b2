//! Slows upkeep down while uploads or downloads run, and lends it more threads while none does.

use std::{future::pending, time::Duration};

use futures_util::future::join_all;
use tokio::time::{Instant, sleep};

use crate::{
    ecalls::{self, Ecalls},
    fairness::{Party, SlotPool},
    runner::CoreRunner,
    settings::Settings,
};

/// One thread decides what to do, and it cannot keep more than these busy.
const MAX_HELPERS: usize = 7;
/// A thread that has found no work looks again after this long.
const HELPER_REST: Duration = Duration::from_millis(1);

/// Runs the steps of upkeep, whether a client, the schedule or a repair asks for them.
#[derive(Clone)]
pub(crate) struct UpkeepThrottle {
    core: CoreRunner,
    transfers: SlotPool,
    /// The share of one thread that upkeep may take while any of `transfers` is in use.
    share_percent: u32,
    /// The threads that help with a step while none is.
    helpers: usize,
}

impl UpkeepThrottle {
    pub(crate) fn new(core: CoreRunner, transfers: SlotPool, settings: &Settings) -> Self {
        let helpers = settings.threads.saturating_sub(1).min(MAX_HELPERS);
        Self { core, transfers, share_percent: settings.upkeep_share_percent.into(), helpers }
    }

    /// Runs one step. If transfers are running, it then sleeps long enough to keep to its share,
    /// unless `gc` has fallen behind them and the disk would fill up.
    pub(crate) async fn run<T: Send + 'static>(
        &self,
        party: Party,
        step: impl FnOnce(&Ecalls) -> ecalls::Result<T> + Send + 'static,
    ) -> ecalls::Result<T> {
        let (queued, transfers) = (Instant::now(), self.transfers.clone());
        let timed = self.core.run(party, move |core| {
            let start = Instant::now();
            let must_rest = || transfers.is_in_use() && !core.is_gc_behind();
            step(core).map(|done| (done, start.elapsed(), must_rest()))
        });
        let (done, took, must_rest) = tokio::select! {
            timed = timed => timed?,
            never = self.lend_threads(party) => never,
        };
        if must_rest {
            // The wait for a thread counts as rest, or a busy daemon would leave upkeep next to nothing.
            let rest = (took * 100 / self.share_percent).saturating_sub(queued.elapsed());
            tokio::select! {
                () = sleep(rest) => {}
                () = self.core.shutdown().stopping() => {}
            }
        }
        Ok(done)
    }

    /// Has idle threads take on the work that a step sets aside, until this is dropped.
    async fn lend_threads<T>(&self, party: Party) -> T {
        let help = async |_| {
            sleep(HELPER_REST).await;
            while !self.transfers.is_in_use()
                && self.core.run(party, Ecalls::help_upkeep).await.is_ok()
            {
                sleep(HELPER_REST).await;
            }
        };
        join_all((0..self.helpers).map(help)).await;
        pending().await
    }
}
