//! Limits on what a client is refused instead of waiting for: connections, streams and buffers.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex, PoisonError},
};

use super::party::Party;

/// A fixed amount that parties take shares of. A party may hold no more than it leaves free. So one
/// party alone gets half, and as the pool fills, the rest is kept for those who hold little.
#[derive(Clone)]
pub(crate) struct Pool(Arc<Mutex<PoolState>>);

struct PoolState {
    free: usize,
    held: HashMap<Party, usize>,
}

/// An amount that one party holds. It goes back to its pool when this is dropped.
pub(crate) struct Share {
    pool: Pool,
    party: Party,
    amount: usize,
}

impl Pool {
    pub(crate) fn new(size: usize) -> Self {
        Self(Arc::new(Mutex::new(PoolState { free: size, held: HashMap::new() })))
    }

    pub(crate) fn empty_share(&self, party: Party) -> Share {
        Share { pool: self.clone(), party, amount: 0 }
    }

    pub(crate) fn take_one(&self, party: Party) -> Option<Share> {
        self.empty_share(party).another(1)
    }
}

impl Share {
    pub(crate) fn amount(&self) -> usize {
        self.amount
    }

    /// A further share for the same party, if it may have that much.
    pub(crate) fn another(&self, amount: usize) -> Option<Self> {
        let mut share = self.pool.empty_share(self.party);
        share.resize(amount).then_some(share)
    }

    /// The most that it could be resized to now.
    pub(crate) fn most(&self) -> usize {
        let PoolState { free, held } = &*self.pool.0.lock().unwrap_or_else(PoisonError::into_inner);
        self.amount + free.saturating_sub(*held.get(&self.party).unwrap_or(&0)) / 2
    }

    /// Returns false, and changes nothing, if the party may not have that much.
    pub(crate) fn resize(&mut self, amount: usize) -> bool {
        if amount == self.amount {
            return true;
        }
        let PoolState { free, held } =
            &mut *self.pool.0.lock().unwrap_or_else(PoisonError::into_inner);
        let own = held.get(&self.party).unwrap_or(&0) - self.amount + amount;
        let left = (*free + self.amount).checked_sub(amount);
        let Some(left) = left.filter(|&left| amount < self.amount || own <= left) else {
            return false;
        };
        (*free, self.amount) = (left, amount);
        match own {
            0 => held.remove(&self.party),
            _ => held.insert(self.party, own),
        };
        true
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        self.resize(0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_greedy_party_leaves_half_of_what_it_found() {
        let (parties, pool) = (Party::three_tenants(), Pool::new(16));
        let take_all = |party| std::iter::from_fn(|| pool.take_one(party)).collect::<Vec<_>>();
        let shares = parties.map(take_all);
        assert_eq!(shares.each_ref().map(Vec::len), [8, 4, 2]);
        drop(shares);
        let mut share = pool.empty_share(parties[2]);
        assert_eq!(share.most(), 8);
        assert_eq!([9, 8, 3].map(|amount| share.resize(amount)), [false, true, true]);
        assert_eq!(take_all(parties[2]).len(), 5);
    }
}
