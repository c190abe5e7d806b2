//! Back-off after transient failures.

use std::hash::{BuildHasher, RandomState};
use std::time::Duration;

use crate::event::Observer;
use crate::{Error, Event, Result};

const LONGEST_DELAY: Duration = Duration::from_secs(60);

/// How often to try again after a transient failure, such as a lost connection.
///
/// The delay doubles each time, up to a minute. Any progress starts the count again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Retry {
    times: u32,
    first_delay: Duration,
}

impl Retry {
    /// Gives up after `times` further attempts in a row have failed.
    pub fn times(times: u32) -> Self {
        Self { times, first_delay: Duration::from_millis(500) }
    }

    /// Sets the first delay, which is half a second by default.
    pub fn first_delay(self, first_delay: Duration) -> Self {
        Self { first_delay, ..self }
    }
}

impl Default for Retry {
    /// Six more attempts over about half a minute, which outlasts a restart of the daemon.
    fn default() -> Self {
        Self::times(6)
    }
}

pub(crate) struct Backoff {
    retry: Retry,
    failures: u32,
    pub observer: Observer,
}

impl Backoff {
    pub(crate) fn new(retry: Retry, observer: Observer) -> Self {
        Self { retry, failures: 0, observer }
    }

    pub(crate) fn reset(&mut self) {
        self.failures = 0;
    }

    /// Waits if `error` deserves another attempt, and otherwise returns it.
    pub(crate) async fn wait(&mut self, error: Error) -> Result<()> {
        if !error.is_transient() || self.failures >= self.retry.times {
            return Err(error);
        }
        let doubled = self.retry.first_delay.saturating_mul(2u32.saturating_pow(self.failures));
        // Agents that lost the same daemon should not all come back at once.
        let percent = 75 + (RandomState::new().hash_one(()) % 51) as u32;
        let delay = doubled.min(LONGEST_DELAY) * percent / 100;
        self.failures += 1;
        self.observer.tell(Event::Retry { error: &error, delay });
        tokio::time::sleep(delay).await;
        Ok(())
    }
}
