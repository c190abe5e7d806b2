//! A queue in which tenants take turns, however much each has waiting.

use std::collections::{HashMap, VecDeque};

use super::party::Party;

/// Serves the party that has the fewest items running, and among those the one that has waited
/// longest.
pub(crate) struct FairQueue<T> {
    queues: HashMap<Party, PartyQueue<T>>,
    /// A counter that orders events. It is not a time.
    clock: u64,
}

struct PartyQueue<T> {
    running: usize,
    /// The value of the clock when the party was last served, or began to wait.
    since: u64,
    waiting: VecDeque<(QueueTicket, T)>,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) struct QueueTicket(u64);

impl<T> Default for FairQueue<T> {
    fn default() -> Self {
        Self { queues: HashMap::new(), clock: 0 }
    }
}

impl<T> FairQueue<T> {
    pub(crate) fn push(&mut self, party: Party, item: T) -> QueueTicket {
        self.clock += 1;
        let new_queue = PartyQueue { running: 0, since: 0, waiting: VecDeque::new() };
        let queue = self.queues.entry(party).or_insert(new_queue);
        if queue.waiting.is_empty() {
            queue.since = self.clock;
        }
        queue.waiting.push_back((QueueTicket(self.clock), item));
        QueueTicket(self.clock)
    }

    /// Takes the next item, which counts as running until [`FairQueue::finish`] is called.
    pub(crate) fn pop(&mut self) -> Option<(Party, T)> {
        let queues = self.queues.iter_mut().filter(|(_, queue)| !queue.waiting.is_empty());
        let (party, queue) = queues.min_by_key(|(_, queue)| (queue.running, queue.since))?;
        self.clock += 1;
        (queue.running, queue.since) = (queue.running + 1, self.clock);
        Some((*party, queue.waiting.pop_front()?.1))
    }

    pub(crate) fn finish(&mut self, party: Party) {
        self.change(party, |queue| queue.running -= 1);
    }

    /// Removes a waiting item. Returns false if the item has been served already.
    pub(crate) fn cancel(&mut self, party: Party, ticket: QueueTicket) -> bool {
        let remove = |queue: &mut PartyQueue<T>| {
            queue.waiting.remove(queue.waiting.iter().position(|(own, _)| *own == ticket)?)
        };
        self.change(party, remove).flatten().is_some()
    }

    pub(crate) fn running(&self, party: Party) -> usize {
        self.queues.get(&party).map_or(0, |queue| queue.running)
    }

    /// Each party that waits, with how many it has running and waiting.
    pub(crate) fn waiters(&self) -> impl Iterator<Item = (Party, usize, usize)> {
        let queues = self.queues.iter().filter(|(_, queue)| !queue.waiting.is_empty());
        queues.map(|(party, queue)| (*party, queue.running, queue.waiting.len()))
    }

    fn change<R>(
        &mut self,
        party: Party,
        change: impl FnOnce(&mut PartyQueue<T>) -> R,
    ) -> Option<R> {
        let queue = self.queues.get_mut(&party)?;
        let changed = change(queue);
        if queue.running == 0 && queue.waiting.is_empty() {
            self.queues.remove(&party);
        }
        Some(changed)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_queue_does_not_hold_up_a_short_one() {
        let ([flood, first, second], mut fair) = (Party::three_tenants(), FairQueue::default());
        (0..100).for_each(|_| _ = fair.push(flood, 'f'));
        fair.push(first, 'a');
        fair.push(first, 'a');
        let cancelled = fair.push(second, 'x');
        let served = fair.push(second, 'b');
        assert!(fair.cancel(second, cancelled));
        let one_at_a_time = |_| fair.pop().map(|(party, item)| (fair.finish(party), item).1);
        assert_eq!((0..7).filter_map(one_at_a_time).collect::<String>(), "fabfaff");
        assert!(!fair.cancel(second, served));

        // A party with more items running is served later, however long it has waited.
        fair.pop();
        fair.pop();
        (0..3).for_each(|_| _ = fair.push(first, 'a'));
        assert_eq!((0..4).filter_map(|_| Some(fair.pop()?.1)).collect::<String>(), "aafa");
    }
}
