//! Makes many slow calls at once.

use std::{
    panic,
    sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    thread,
};

/// Maps `items` on up to `width` threads, the caller's among them. It starts none after a failure,
/// and returns only once all that it started have ended.
pub(crate) fn try_map<T: Sync, U: Send, E: Send>(
    width: usize,
    items: &[T],
    each: impl Fn(&T) -> Result<U, E> + Sync,
) -> Result<Vec<U>, E> {
    if width.min(items.len()) <= 1 {
        return items.iter().map(each).collect();
    }
    let (next, has_failed) = (AtomicUsize::new(0), AtomicBool::new(false));
    let work = || {
        let mut done = Vec::new();
        while !has_failed.load(Relaxed) {
            let place = next.fetch_add(1, Relaxed);
            let Some(outcome) = items.get(place).map(&each) else { break };
            has_failed.fetch_or(outcome.is_err(), Relaxed);
            done.push((place, outcome));
        }
        done
    };
    let mut done = thread::scope(|scope| {
        // If the system refuses a thread, the others do its share.
        let spawn = |_| thread::Builder::new().spawn_scoped(scope, work).ok();
        let helpers: Vec<_> = (1..width.min(items.len())).filter_map(spawn).collect();
        let mut done = work();
        for helper in helpers {
            done.extend(helper.join().unwrap_or_else(|cause| panic::resume_unwind(cause)));
        }
        done
    });
    done.sort_unstable_by_key(|(place, _)| *place);
    done.into_iter().map(|(_, outcome)| outcome).collect()
}

/// Runs two calls, at once if `width` allows.
pub(crate) fn both<A: Send, B>(
    width: usize,
    first: impl Fn() -> A + Sync,
    second: impl FnOnce() -> B,
) -> (A, B) {
    thread::scope(|scope| {
        let spawn = || thread::Builder::new().spawn_scoped(scope, &first).ok();
        let Some(helper) = (width > 1).then(spawn).flatten() else { return (first(), second()) };
        let second = second();
        (helper.join().unwrap_or_else(|cause| panic::resume_unwind(cause)), second)
    })
}
