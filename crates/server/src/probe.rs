//! Finds out whether a serving daemon still answers.

use std::{sync::atomic::Ordering, time::Duration};

use tokio::time::{sleep, timeout};

use crate::{Daemon, gate::Party};

const INTERVAL: Duration = Duration::from_secs(2);
/// Threads are shared in turn, so even a daemon at full load answers much sooner.
const TIMEOUT: Duration = Duration::from_secs(15);

impl Daemon {
    /// Has one of the core's threads look at the store every few seconds. Never resolves.
    pub(crate) async fn keep_probing(&self) {
        loop {
            sleep(INTERVAL).await;
            let daemon = self.clone();
            let mut probe = self.shared.workers.run(Party::Host, move || daemon.store().probe());
            let answer = match timeout(TIMEOUT, &mut probe).await {
                Ok(answer) => answer,
                Err(_) => {
                    self.set_stalled(Some(format!("it has not answered for {TIMEOUT:?}")));
                    probe.await
                }
            };
            self.set_stalled(answer.ok().and_then(Result::err).map(|error| error.to_string()));
        }
    }

    /// Whether a request would now hang, or find the store gone.
    pub(crate) fn is_stalled(&self) -> bool {
        self.is_stalled.load(Ordering::Relaxed)
    }

    fn set_stalled(&self, cause: Option<String>) {
        match (self.is_stalled.swap(cause.is_some(), Ordering::Relaxed), cause) {
            (false, Some(cause)) => tracing::error!("the store cannot be served: {cause}"),
            (true, None) => tracing::info!("the store answers again"),
            _ => {}
        }
    }
}
