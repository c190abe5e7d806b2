//! The earlier snapshots that a backup copies from, for as long as the daemon vouches for them.
//!
//! A copy sends no bytes, and a stream cannot be read again. So a backup has to learn that a snapshot
//! has been found damaged before it copies more from it, and from then on send the bytes instead.

use std::time::{Duration, Instant};

use super::outbox::Outbox;
use crate::Result;
use crate::cache::{Earlier, Key, Record, Role};

/// Asking waits for all that is on its way, so it is followed by this many times as long a rest.
const REST: u32 = 50;
const SHORTEST_REST: Duration = Duration::from_millis(500);
/// After the input has paused for this long, little is on its way and much may have happened.
const PAUSE: Duration = Duration::from_millis(50);

pub(super) struct Lenders {
    /// Each with whether it may still be copied from.
    all: Vec<(Earlier, bool)>,
    next_question: Instant,
}

impl Lenders {
    pub(super) fn new(all: impl IntoIterator<Item = Earlier>) -> Self {
        let all = all.into_iter().map(|earlier| (earlier, true)).collect();
        Self { all, next_question: Instant::now() + SHORTEST_REST }
    }

    pub(super) fn get(&mut self, place: usize) -> &mut Earlier {
        &mut self.all[place].0
    }

    /// The place of the first that has the key, and the number and content of its record.
    pub(super) fn find(&mut self, key: &Key, role: Role) -> Option<(usize, u64, Record)> {
        let mut usable = self.all.iter_mut().enumerate().filter(|(_, (_, is_usable))| *is_usable);
        usable.find_map(|(place, (earlier, _))| {
            earlier.find(key, role).map(|(number, record)| (place, number, record))
        })
    }

    /// Like [`Lenders::find`], for something that is to be copied.
    pub(super) fn borrow(
        &mut self,
        key: &Key,
        role: Role,
        outbox: &mut Outbox,
    ) -> Result<Option<(usize, u64, Record)>> {
        let found = self.find(key, role);
        if found.is_none() || Instant::now() < self.next_question {
            return Ok(found);
        }
        let start = Instant::now();
        for (earlier, is_usable) in self.all.iter_mut().filter(|(_, is_usable)| *is_usable) {
            *is_usable = outbox.can_copy_from(earlier.snapshot)?;
        }
        self.next_question = Instant::now() + (start.elapsed() * REST).max(SHORTEST_REST);
        Ok(found.filter(|&(place, ..)| self.all[place].1).or_else(|| self.find(key, role)))
    }

    /// The input has just kept the backup waiting since `start`.
    pub(super) fn note_wait(&mut self, start: Instant) {
        if start.elapsed() >= PAUSE {
            self.next_question = start;
        }
    }
}
