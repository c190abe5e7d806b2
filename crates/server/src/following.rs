//! What a serving daemon does because it shares its store with others.

use std::time::Duration;

use sealstore_containers::Store;
use tokio::time::sleep;

use crate::{Daemon, Mode, Readiness, core::Core};

const INTERVAL: Duration = Duration::from_secs(2);
/// Between two steps of the index, so that uploads get their turn at the log.
const BREATH: Duration = Duration::from_millis(5);
const FENCE_INTERVAL: Duration = Duration::from_millis(200);
const REST_AFTER_FAILURE: Duration = Duration::from_secs(600);

impl Daemon {
    /// Never resolves.
    pub(crate) async fn keep_following(&self) {
        match self.mode() {
            Mode::ReadOnly => self.follow().await,
            Mode::Normal if self.location().folder().is_none() => {
                tokio::join!(self.follow(), self.keep_catalog_copy());
            }
            _ => std::future::pending().await,
        }
    }

    /// Resolves once the daemon may no longer write.
    pub(crate) async fn fenced(&self) {
        if self.mode() != Mode::Normal || self.location().folder().is_some() {
            return std::future::pending().await;
        }
        while !self.store().is_fenced() {
            sleep(FENCE_INTERVAL).await;
        }
    }

    async fn follow(&self) {
        let mut before = Ok(false);
        loop {
            let was_ready = matches!(self.readiness(), Readiness::Ready { .. });
            let followed = self.shared.on_worker(Core::follow).await;
            match (before, followed) {
                _ if was_ready && self.readiness() == Readiness::Locked => tracing::error!(
                    "the store's keys have changed, so this daemon is locked until its owner runs `sealstore recover`"
                ),
                (Ok(_), Err(code)) => {
                    tracing::warn!("cannot follow the log: {}", code.as_str_name())
                }
                (Err(_), Ok(_)) => tracing::info!("following the log again"),
                (Ok(false), Ok(true)) => tracing::info!("the deduplication index is catching up"),
                (Ok(true), Ok(false)) => tracing::info!("the deduplication index has caught up"),
                _ => {}
            }
            before = followed;
            sleep(if followed == Ok(true) { BREATH } else { INTERVAL }).await;
        }
    }

    async fn keep_catalog_copy(&self) {
        loop {
            let tended = self.on_store("copy the catalog", Store::tend_catalog_copy).await;
            sleep(if tended.is_some() { INTERVAL } else { REST_AFTER_FAILURE }).await;
        }
    }
}
