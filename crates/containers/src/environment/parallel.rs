//! Makes many slow calls at once, as far as the environment allows.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use parking_lot::Mutex;

use super::Environment;

impl dyn Environment + '_ {
    /// Maps `items`, up to `width` at a time. It starts no call after one has failed, and returns
    /// only once all that it started have ended.
    pub fn try_map<T: Sync, U: Send, E: Send>(
        &self,
        width: usize,
        items: &[T],
        each: impl Fn(&T) -> Result<U, E> + Sync,
    ) -> Result<Vec<U>, E> {
        if width.min(items.len()) <= 1 {
            return items.iter().map(each).collect();
        }
        let (done, has_failed) = (Mutex::new(Vec::new()), AtomicBool::new(false));
        self.run_each(width, items.len(), &|position| {
            if !has_failed.load(Relaxed) {
                let outcome = each(&items[position]);
                has_failed.fetch_or(outcome.is_err(), Relaxed);
                done.lock().push((position, outcome));
            }
        });
        let mut done = done.into_inner();
        done.sort_unstable_by_key(|(position, _)| *position);
        done.into_iter().map(|(_, outcome)| outcome).collect()
    }

    /// Makes two calls, at the same time if `width` is over 1.
    pub(crate) fn both<A: Send, B: Send>(
        &self,
        width: usize,
        first: impl Fn() -> A + Sync,
        second: impl Fn() -> B + Sync,
    ) -> (A, B) {
        let (a, b) = (Mutex::new(None), Mutex::new(None));
        if width > 1 {
            self.run_each(width, 2, &|position| match position {
                0 => *a.lock() = Some(first()),
                _ => *b.lock() = Some(second()),
            });
        }
        (a.into_inner().unwrap_or_else(first), b.into_inner().unwrap_or_else(second))
    }
}
