//! Memory that sessions share, as slots that tenants take turns at.

use std::{
    mem,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use tokio::{sync::oneshot, time::Instant};

use crate::{
    gate::Party,
    turns::{Ticket, Turns},
};

#[derive(Clone)]
pub(crate) struct Budget(Arc<Mutex<State>>);

struct State {
    size: usize,
    taken: usize,
    /// How many of those taken are about to be given up.
    leaving: usize,
    turns: Turns<oneshot::Sender<()>>,
}

/// A slot, or while [`Budget::slot`] waits, a place in the queue.
pub(crate) struct Slot {
    budget: Budget,
    party: Party,
    ticket: Ticket,
    is_leaving: bool,
    pub(crate) since: Instant,
}

/// Whom a slot's holder makes way for.
#[derive(Clone, Copy)]
pub(crate) enum Waiters {
    /// Tenants that have at least two slots fewer than its own.
    Poorer,
    /// Its own tenant, and those that have fewer slots.
    Equals,
    All,
}

impl Budget {
    pub(crate) fn new(size: usize) -> Self {
        Self(Arc::new(Mutex::new(State { size, taken: 0, leaving: 0, turns: Turns::default() })))
    }

    pub(crate) async fn slot(&self, party: Party) -> Slot {
        let (sender, granted) = oneshot::channel();
        let ticket = self.state().turns.push(party, sender);
        let (budget, since) = (self.clone(), Instant::now());
        let mut slot = Slot { budget, party, ticket, is_leaving: false, since };
        self.state().hand_out();
        granted.await.ok();
        slot.since = Instant::now();
        slot
    }

    pub(crate) fn is_in_use(&self) -> bool {
        self.state().taken > 0
    }

    pub(crate) fn is_contended(&self) -> bool {
        self.state().turns.waiters().next().is_some()
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl State {
    fn hand_out(&mut self) {
        while self.taken < self.size
            && let Some((_, waiter)) = self.turns.pop()
        {
            self.taken += 1;
            waiter.send(()).ok();
        }
    }
}

impl Slot {
    /// Whether this slot is to be given up. Yielding has a price, so no more holders are asked to
    /// than there are waiters, unless they have no use for their slots.
    pub(crate) fn must_yield(&mut self, whom: Waiters) -> bool {
        let mut state = self.budget.state();
        let own = state.turns.running(self.party);
        let claims = state.turns.waiters().map(|(party, running, waiting)| match whom {
            Waiters::Poorer => waiting.min(own.saturating_sub(running) / 2),
            Waiters::Equals if running >= own && party != self.party => 0,
            Waiters::Equals => waiting,
            Waiters::All => state.size,
        });
        if !self.is_leaving && claims.sum::<usize>() > state.leaving {
            (self.is_leaving, state.leaving) = (true, state.leaving + 1);
        }
        self.is_leaving
    }

    /// Takes back what [`Slot::must_yield`] decided.
    pub(crate) fn stay(&mut self) {
        self.budget.state().leaving -= usize::from(mem::take(&mut self.is_leaving));
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        self.stay();
        let mut state = self.budget.state();
        if !state.turns.cancel(self.party, self.ticket) {
            state.turns.finish(self.party);
            state.taken -= 1;
            state.hand_out();
        }
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[tokio::test]
    async fn a_tenant_with_every_slot_gives_up_one_for_each_newcomer() {
        let ([greedy, modest, _], budget) = (Party::some(), Budget::new(3));
        let mut held = Vec::from([(); 3].map(|()| budget.slot(greedy).now_or_never().unwrap()));
        let mut more = Box::pin(budget.slot(greedy));
        assert!((&mut more).now_or_never().is_none());
        assert!(!held[0].must_yield(Waiters::Poorer));

        let mut newcomer = Box::pin(budget.slot(modest));
        assert!((&mut newcomer).now_or_never().is_none());
        let asked = held.iter_mut().map(|slot| slot.must_yield(Waiters::Poorer));
        assert_eq!(asked.collect::<Vec<_>>(), [true, false, false]);
        held.remove(0);
        let mut newcomer = newcomer.now_or_never().unwrap();
        assert!(!newcomer.must_yield(Waiters::Equals) && newcomer.must_yield(Waiters::All));

        drop((more, held, newcomer));
        assert!(!budget.is_in_use() && !budget.is_contended());
    }
}
