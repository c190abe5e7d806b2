//! How long a disk waits for a daemon that is away.

use std::time::Duration;

use tokio::time::{Instant, sleep, timeout};

use crate::{Error, Result};

const FIRST_REST: Duration = Duration::from_millis(20);
const LONGEST_REST: Duration = Duration::from_secs(1);

/// For one operation, over all its attempts.
pub(super) struct Patience {
    limit: Duration,
    last_progress: Instant,
    rest: Duration,
}

impl Patience {
    pub(super) fn new(limit: Duration) -> Self {
        Self { limit, last_progress: Instant::now(), rest: Duration::ZERO }
    }

    /// Starts afresh, for the next operation.
    pub(super) fn renew(&mut self) {
        *self = Self::new(self.limit);
    }

    /// Runs one step of an attempt, unless the daemon is silent for too long.
    pub(super) async fn step<T>(&mut self, step: impl Future<Output = Result<T>>) -> Result<T> {
        let outcome = timeout(self.limit, step).await;
        let value = outcome.map_err(|_| Error::Unreachable("it does not answer".into()))??;
        // Once an attempt has failed, a daemon that fails each halfway must not get more time.
        if self.rest.is_zero() {
            self.last_progress = Instant::now();
        }
        Ok(value)
    }

    /// Rests before the next attempt, or gives the error back.
    pub(super) async fn bear(&mut self, error: Error) -> Result<()> {
        if !error.is_transient() || self.last_progress.elapsed() >= self.limit {
            return Err(error);
        }
        sleep(self.rest).await;
        self.rest = (2 * self.rest).clamp(FIRST_REST, LONGEST_REST);
        Ok(())
    }
}
