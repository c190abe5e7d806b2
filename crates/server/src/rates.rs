//! Keeps each tenant's uploads and downloads to the rates in the policy.
//!
//! Bytes are charged as they move, and a tenant in debt has its sessions paused. So what is under
//! way is never held back, and a paused session can yield its slot.

use std::{
    collections::HashMap,
    num::NonZeroU64,
    sync::{Mutex, PoisonError},
};

use sealstore_proto::internal::Rpc;
use tokio::time::Instant;

use crate::{gate::Party, shared::Shared};

/// A tenant may save up this many seconds' worth, which covers the time that a session takes to
/// notice that it may go on.
const SAVED_SECONDS: f64 = 1.0;

#[derive(Default)]
pub(crate) struct Rates(Mutex<HashMap<(Party, Rpc), Account>>);

/// In bytes, so that a changed rate applies at once.
struct Account {
    balance: f64,
    since: Instant,
}

impl Rates {
    /// Returns whether the account is in debt.
    fn charge(&self, account: (Party, Rpc), rate: NonZeroU64, bytes: usize, now: Instant) -> bool {
        let (rate, mut accounts) =
            (rate.get() as f64, self.0.lock().unwrap_or_else(PoisonError::into_inner));
        let most = rate * SAVED_SECONDS;
        let Account { balance, since } =
            accounts.entry(account).or_insert(Account { balance: most, since: now });
        *balance = most.min(*balance + rate * (now - *since).as_secs_f64()) - bytes as f64;
        *since = now.max(*since);
        *balance < 0.0
    }
}

impl Shared {
    /// Counts `bytes` against the party's rate, and returns whether it is ahead of that.
    pub(crate) fn charge(&self, party: Party, rpc: Rpc, bytes: usize) -> bool {
        let rate = party.is_remote().then(|| self.core.rate(party, rpc)).flatten();
        rate.is_some_and(|rate| self.rates.charge((party, rpc), rate, bytes, Instant::now()))
    }

    pub(crate) fn is_over_rate(&self, party: Party, rpc: Rpc) -> bool {
        self.charge(party, rpc, 0)
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn a_debt_is_paid_off_at_the_rate_and_little_can_be_saved() {
        let (rates, start, [one, other, _]) = (Rates::default(), Instant::now(), Party::some());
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
