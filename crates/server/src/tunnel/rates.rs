//! Keeps each tenant's uploads and downloads to the rates in the policy.
//!
//! Bytes are charged after they have moved, and the sessions of a tenant in debt are paused. That
//! way no message is delayed halfway, and a paused session can yield its slot.

use std::{
    collections::HashMap,
    num::NonZeroU64,
    sync::{Mutex, PoisonError},
};

use sealstore_proto::internal::Rpc;
use tokio::{sync::watch, time::Instant};

use crate::{fairness::Party, host_view::HostView};

/// A tenant may save up this many seconds' worth, which covers the time that a session takes to
/// notice that it may go on.
const SAVED_SECONDS: f64 = 1.0;

/// Applies the rates in the latest view. Clients in this process have no limit.
pub(super) struct RateLimiter {
    view: watch::Receiver<HostView>,
    buckets: TokenBuckets,
}

impl RateLimiter {
    pub(super) fn new(view: watch::Receiver<HostView>) -> Self {
        Self { view, buckets: TokenBuckets::default() }
    }

    /// Counts `bytes` against the party's rate, and returns whether the party is now over it.
    pub(super) fn charge(&self, party: Party, rpc: Rpc, bytes: usize) -> bool {
        let rate = || self.view.borrow().rates.get(&(party, rpc)).copied();
        let rate = party.is_remote().then(rate).flatten();
        rate.is_some_and(|rate| self.buckets.charge((party, rpc), rate, bytes, Instant::now()))
    }

    pub(super) fn is_over_rate(&self, party: Party, rpc: Rpc) -> bool {
        self.charge(party, rpc, 0)
    }
}

#[derive(Default)]
struct TokenBuckets(Mutex<HashMap<(Party, Rpc), TokenBucket>>);

/// The balance is kept in bytes and not as a time, so that a changed rate applies at once.
struct TokenBucket {
    balance: f64,
    since: Instant,
}

impl TokenBuckets {
    /// Returns whether the bucket is in debt.
    fn charge(&self, key: (Party, Rpc), rate: NonZeroU64, bytes: usize, now: Instant) -> bool {
        let (rate, mut buckets) =
            (rate.get() as f64, self.0.lock().unwrap_or_else(PoisonError::into_inner));
        let most = rate * SAVED_SECONDS;
        let TokenBucket { balance, since } =
            buckets.entry(key).or_insert(TokenBucket { balance: most, since: now });
        *balance = most.min(*balance + rate * (now - *since).as_secs_f64()) - bytes as f64;
        *since = now.max(*since);
        *balance < 0.0
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn a_debt_is_paid_off_at_the_rate_and_little_can_be_saved() {
        let (rates, start, [one, other, _]) =
            (TokenBuckets::default(), Instant::now(), Party::three_tenants());
        let charge = |party, rate, bytes, second| {
            let (rate, now) = (NonZeroU64::new(rate).unwrap(), start + Duration::from_secs(second));
            rates.charge((party, Rpc::Upload), rate, bytes, now)
        };
        assert!(!charge(one, 100, 100, 0) && charge(one, 100, 1000, 0));
        assert!(!charge(other, 100, 100, 0));
        assert!(charge(one, 100, 0, 9) && !charge(one, 100, 0, 10));
        assert!(!charge(one, 100, 100, 3600) && charge(one, 100, 1000, 3600));
        assert!(!charge(one, 1000, 0, 3601));
    }
}
