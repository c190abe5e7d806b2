//! Slots, which bound how many sessions work at once and so how much memory they use.

use std::{
    mem,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use tokio::{sync::oneshot, time::Instant};

use super::{
    fair_queue::{FairQueue, QueueTicket},
    party::Party,
};

/// A fixed number of slots, which tenants wait for in turn. Clones share them.
#[derive(Clone)]
pub(crate) struct SlotPool(Arc<Mutex<SlotState>>);

struct SlotState {
    size: usize,
    taken: usize,
    /// How many of the taken slots are about to be given up.
    yielding: usize,
    queue: FairQueue<oneshot::Sender<()>>,
}

/// The right to work, until this is dropped. While [`SlotPool::slot`] waits, it stands for the
/// place in the queue, so that a cancelled wait leaves the queue.
pub(crate) struct SessionSlot {
    pool: SlotPool,
    party: Party,
    ticket: QueueTicket,
    is_yielding: bool,
    pub(crate) since: Instant,
}

/// The waiting tenants for which a session would give up its slot.
#[derive(Clone, Copy)]
pub(crate) enum Waiters {
    /// Tenants that have at least two slots fewer than its own.
    FarFewer,
    /// Its own tenant, and those that have fewer slots.
    OwnOrFewer,
    All,
}

impl SlotPool {
    pub(crate) fn new(size: usize) -> Self {
        Self(Arc::new(Mutex::new(SlotState {
            size,
            taken: 0,
            yielding: 0,
            queue: FairQueue::default(),
        })))
    }

    pub(crate) async fn slot(&self, party: Party) -> SessionSlot {
        let (sender, granted) = oneshot::channel();
        let ticket = self.state().queue.push(party, sender);
        let (pool, since) = (self.clone(), Instant::now());
        let mut slot = SessionSlot { pool, party, ticket, is_yielding: false, since };
        self.state().hand_out();
        granted.await.ok();
        slot.since = Instant::now();
        slot
    }

    pub(crate) fn is_in_use(&self) -> bool {
        self.state().taken > 0
    }

    pub(crate) fn is_contended(&self) -> bool {
        self.state().queue.waiters().next().is_some()
    }

    fn state(&self) -> MutexGuard<'_, SlotState> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl SlotState {
    fn hand_out(&mut self) {
        while self.taken < self.size
            && let Some((_, waiter)) = self.queue.pop()
        {
            self.taken += 1;
            waiter.send(()).ok();
        }
    }
}

impl SessionSlot {
    /// Decides whether this slot must be given up for `whom`. Yielding costs work, so no more
    /// sessions yield than there are waiters. With [`Waiters::All`], which is for stalled sessions,
    /// every one that asks yields.
    pub(crate) fn must_yield(&mut self, whom: Waiters) -> bool {
        let mut state = self.pool.state();
        let own = state.queue.running(self.party);
        let wanted = state.queue.waiters().map(|(party, running, waiting)| match whom {
            Waiters::FarFewer => waiting.min(own.saturating_sub(running) / 2),
            Waiters::OwnOrFewer if running >= own && party != self.party => 0,
            Waiters::OwnOrFewer => waiting,
            Waiters::All => state.size,
        });
        if !self.is_yielding && wanted.sum::<usize>() > state.yielding {
            (self.is_yielding, state.yielding) = (true, state.yielding + 1);
        }
        self.is_yielding
    }

    /// Takes back what [`SessionSlot::must_yield`] decided.
    pub(crate) fn stay(&mut self) {
        self.pool.state().yielding -= usize::from(mem::take(&mut self.is_yielding));
    }
}

impl Drop for SessionSlot {
    fn drop(&mut self) {
        self.stay();
        let mut state = self.pool.state();
        if !state.queue.cancel(self.party, self.ticket) {
            state.queue.finish(self.party);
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
        let ([greedy, modest, _], pool) = (Party::three_tenants(), SlotPool::new(3));
        let mut held = Vec::from([(); 3].map(|()| pool.slot(greedy).now_or_never().unwrap()));
        let mut more = Box::pin(pool.slot(greedy));
        assert!((&mut more).now_or_never().is_none());
        assert!(!held[0].must_yield(Waiters::FarFewer));

        let mut newcomer = Box::pin(pool.slot(modest));
        assert!((&mut newcomer).now_or_never().is_none());
        let asked = held.iter_mut().map(|slot| slot.must_yield(Waiters::FarFewer));
        assert_eq!(asked.collect::<Vec<_>>(), [true, false, false]);
        held.remove(0);
        let mut newcomer = newcomer.now_or_never().unwrap();
        assert!(!newcomer.must_yield(Waiters::OwnOrFewer) && newcomer.must_yield(Waiters::All));

        drop((more, held, newcomer));
        assert!(!pool.is_in_use() && !pool.is_contended());
    }
}
