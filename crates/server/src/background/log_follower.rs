//! Keeps the core up to date with a log that another process writes, or wrote.

use std::time::Duration;

use tokio::time::sleep;

use crate::{ecalls::Ecalls, fairness::Party, host_view::Readiness, runner::CoreRunner};

const INTERVAL: Duration = Duration::from_secs(2);
/// The pause between two steps while the index catches up, which lets uploads get at the log.
const CATCH_UP_PAUSE: Duration = Duration::from_millis(5);

/// A read-only daemon learns of new snapshots this way. A bucket's writer uses it to fill an index
/// that lagged when the store was opened.
pub(crate) async fn follow_log(core: &CoreRunner) {
    let readiness = || core.ecalls().view().readiness();
    let mut before = Ok(false);
    loop {
        let was_ready = matches!(readiness(), Readiness::Ready { .. });
        let followed = core.run(Party::Host, Ecalls::follow_log).await;
        core.rest().note_looked();
        match (before, followed) {
            _ if was_ready && readiness() == Readiness::Locked => tracing::error!(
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
        sleep(if followed == Ok(true) { CATCH_UP_PAUSE } else { INTERVAL }).await;
        if core.ecalls().follows_bucket() {
            core.rest().take().await;
        }
    }
}
