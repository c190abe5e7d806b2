//! How many keys each tenant may still have, by the host's clock.

use core::num::NonZeroUsize;

use lru::LruCache;
use sealstore_format::TenantId;

/// A tenant that has been idle may have this many seconds' keys at once.
const BURST_SECONDS: i64 = 10;
/// A time that is further back means that the clock was set.
const MAX_QUEUE_SECONDS: i64 = 300;
/// This is more tenants than a policy can have.
const MAX_TENANTS: NonZeroUsize = NonZeroUsize::MIN.saturating_add(8191);

/// For each tenant: the keys that it has left or owes, and as of when.
pub(crate) struct Allowances(LruCache<TenantId, (i64, i64)>);

impl Default for Allowances {
    fn default() -> Self {
        Self(LruCache::new(MAX_TENANTS))
    }
}

impl Allowances {
    /// Takes `keys`, or else says how many seconds to wait. One batch may run into debt, so that a
    /// low rate does not refuse it for ever.
    pub(crate) fn take(
        &mut self,
        tenant: TenantId,
        keys: usize,
        rate: u32,
        now: i64,
    ) -> Option<u32> {
        let rate = i64::from(rate.max(1));
        let (left, since) = self.0.get_or_insert_mut(tenant, || (rate * BURST_SECONDS, now));
        let earned = now.saturating_sub(*since).max(0).saturating_mul(rate);
        *left = left.saturating_add(earned).min(rate * BURST_SECONDS);
        // Requests that have queued come with an older time, which must not be earned twice.
        if !(since.saturating_sub(MAX_QUEUE_SECONDS)..*since).contains(&now) {
            *since = now;
        }
        if *left <= 0 {
            return Some((-*left / rate + 1) as u32);
        }
        *left -= keys as i64;
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tenant_gets_its_rate_and_no_more_and_others_are_not_held_up() {
        let (mut allowances, [greedy, other]) =
            (Allowances::default(), [1, 2].map(|n| TenantId([n; 16])));
        let mut given = 0;
        for now in (0..1000).flat_map(|now| [now, now - 1, now]) {
            while allowances.take(greedy, 1024, 100, now).is_none() {
                given += 1024;
            }
        }
        assert!((100_000..100 * (1000 + BURST_SECONDS) + 1024).contains(&given), "{given}");
        let wait = i64::from(allowances.take(greedy, 1, 100, 999).unwrap());
        assert!(allowances.take(greedy, 1, 100, 999 + wait - 1).is_some());
        assert!(allowances.take(greedy, 1, 100, 999 + wait).is_none());
        assert!(allowances.take(other, 1024, 100, 999).is_none());
    }
}
