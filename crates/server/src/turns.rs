//! A queue in which tenants take turns, however much each has waiting.

use std::collections::{HashMap, VecDeque};

use crate::gate::Party;

/// Next is always the party that has least running, and of those the one that has waited longest.
pub(crate) struct Turns<T> {
    lines: HashMap<Party, Line<T>>,
    clock: u64,
}

struct Line<T> {
    running: usize,
    /// When it was last served, or began to wait.
    since: u64,
    waiting: VecDeque<(Ticket, T)>,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Ticket(u64);

impl<T> Default for Turns<T> {
    fn default() -> Self {
        Self { lines: HashMap::new(), clock: 0 }
    }
}

impl<T> Turns<T> {
    pub(crate) fn push(&mut self, party: Party, item: T) -> Ticket {
        self.clock += 1;
        let new_line = Line { running: 0, since: 0, waiting: VecDeque::new() };
        let line = self.lines.entry(party).or_insert(new_line);
        if line.waiting.is_empty() {
            line.since = self.clock;
        }
        line.waiting.push_back((Ticket(self.clock), item));
        Ticket(self.clock)
    }

    /// What this returns counts as running until [`Turns::finish`].
    pub(crate) fn pop(&mut self) -> Option<(Party, T)> {
        let lines = self.lines.iter_mut().filter(|(_, line)| !line.waiting.is_empty());
        let (party, line) = lines.min_by_key(|(_, line)| (line.running, line.since))?;
        self.clock += 1;
        (line.running, line.since) = (line.running + 1, self.clock);
        Some((*party, line.waiting.pop_front()?.1))
    }

    pub(crate) fn finish(&mut self, party: Party) {
        self.change(party, |line| line.running -= 1);
    }

    /// Returns false if its turn has come already.
    pub(crate) fn cancel(&mut self, party: Party, ticket: Ticket) -> bool {
        let remove = |line: &mut Line<T>| {
            line.waiting.remove(line.waiting.iter().position(|(own, _)| *own == ticket)?)
        };
        self.change(party, remove).flatten().is_some()
    }

    pub(crate) fn running(&self, party: Party) -> usize {
        self.lines.get(&party).map_or(0, |line| line.running)
    }

    /// Each party that waits, with how many it has running and waiting.
    pub(crate) fn waiters(&self) -> impl Iterator<Item = (Party, usize, usize)> {
        let lines = self.lines.iter().filter(|(_, line)| !line.waiting.is_empty());
        lines.map(|(party, line)| (*party, line.running, line.waiting.len()))
    }

    fn change<R>(&mut self, party: Party, change: impl FnOnce(&mut Line<T>) -> R) -> Option<R> {
        let line = self.lines.get_mut(&party)?;
        let changed = change(line);
        if line.running == 0 && line.waiting.is_empty() {
            self.lines.remove(&party);
        }
        Some(changed)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_line_does_not_hold_up_a_short_one() {
        let ([flood, first, second], mut turns) = (Party::some(), Turns::default());
        (0..100).for_each(|_| _ = turns.push(flood, 'f'));
        turns.push(first, 'a');
        turns.push(first, 'a');
        let cancelled = turns.push(second, 'x');
        let served = turns.push(second, 'b');
        assert!(turns.cancel(second, cancelled));
        let one_at_a_time = |_| turns.pop().map(|(party, item)| (turns.finish(party), item).1);
        assert_eq!((0..7).filter_map(one_at_a_time).collect::<String>(), "fabfaff");
        assert!(!turns.cancel(second, served));

        // Whoever has more running comes later, however long it has waited.
        turns.pop();
        turns.pop();
        (0..3).for_each(|_| _ = turns.push(first, 'a'));
        assert_eq!((0..4).filter_map(|_| Some(turns.pop()?.1)).collect::<String>(), "aafa");
    }
}
