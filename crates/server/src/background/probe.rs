//! Finds out whether a serving daemon still answers.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use sealstore_containers::Store;
use tokio::time::{sleep, timeout};

use crate::fairness::{Party, Workers};

const INTERVAL: Duration = Duration::from_secs(2);
/// Tenants take turns at the workers, so even a daemon at full load answers much sooner than this.
const TIMEOUT: Duration = Duration::from_secs(15);

/// Remembers how the last probe went, for `/readyz`.
#[derive(Default)]
pub(crate) struct StallProbe {
    is_stalled: AtomicBool,
}

impl StallProbe {
    /// Probes the store every few seconds. It does so on one of the core's workers, so that it also
    /// notices when all of those hang.
    pub(crate) async fn run(&self, workers: &Workers, store: &Arc<Store>) {
        loop {
            sleep(INTERVAL).await;
            let store = store.clone();
            let mut probe = workers.run(Party::Host, move || store.probe());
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
