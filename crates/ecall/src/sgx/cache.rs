//! Keeps the last collateral, which outlasts an outage of the service: clients judge its age.
//!
//! Intel's library sets no time limit on a request, so each fetch runs on a thread of its own.

use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use sealstore_proto::v1::Collateral;

use super::lock;
use crate::EvidenceError;

/// From the end of a good fetch to the next one.
const REFRESH_AFTER: Duration = Duration::from_secs(3600);
/// From the end of a failed fetch to the next one.
const RETRY_AFTER: Duration = Duration::from_secs(60);
/// From the start of a fetch that does not end to the next one.
const ABANDON_AFTER: Duration = Duration::from_secs(600);
/// A fetch that hangs cannot be stopped, so only this many may run.
const MOST_FETCHES: usize = 16;
/// Only callers start fetches. When none has come for this long, clients may find the copy too
/// old although the service works, so the next callers wait for a new one.
const IDLE_AFTER: Duration = Duration::from_secs(6 * 3600);
/// How long after the start of a fetch a caller may still wait for it.
const LONGEST_WAIT: Duration = Duration::from_secs(20);

type Fetched = Result<Collateral, EvidenceError>;

pub(super) struct Cache {
    state: Mutex<State>,
    fetch_ended: Condvar,
    clock: Box<dyn Fn() -> Instant + Send + Sync>,
}

struct State {
    /// The last good copy, or why there has been none.
    kept: Fetched,
    /// When a caller should start the next fetch.
    due: Instant,
    /// Set while the newest fetch runs, if callers have nothing better to do than wait for it.
    wait_until: Option<Instant>,
    /// The number of the newest fetch.
    newest: u64,
    /// Counts abandoned fetches too.
    running: usize,
}

impl Cache {
    pub(super) fn new() -> Arc<Self> {
        Self::with_clock(Instant::now)
    }

    fn with_clock(clock: impl Fn() -> Instant + Send + Sync + 'static) -> Arc<Self> {
        let kept = Err(EvidenceError::NoCollateralYet);
        let state = State { kept, due: clock(), wait_until: None, newest: 0, running: 0 };
        Arc::new(Self { state: state.into(), fetch_ended: Condvar::new(), clock: Box::new(clock) })
    }

    /// Returns the last copy, and runs `fetch` in the background if a new one is due.
    pub(super) fn get(
        self: &Arc<Self>,
        fetch: impl FnOnce() -> Fetched + Send + 'static,
    ) -> Fetched {
        let mut state = lock(&self.state);
        let now = (self.clock)();
        if now >= state.due {
            self.start(&mut state, now, fetch);
        }
        let timeout = state.wait_until.map_or(Duration::ZERO, |end| end.duration_since(now));
        let waited =
            self.fetch_ended.wait_timeout_while(state, timeout, |it| it.wait_until.is_some());
        waited.unwrap_or_else(PoisonError::into_inner).0.kept.clone()
    }

    fn start(
        self: &Arc<Self>,
        state: &mut State,
        now: Instant,
        fetch: impl FnOnce() -> Fetched + Send + 'static,
    ) {
        let worth_waiting = state.kept.is_err() || now.duration_since(state.due) >= IDLE_AFTER;
        state.due = now + ABANDON_AFTER;
        if state.running >= MOST_FETCHES {
            tracing::error!("every fetch of attestation collateral hangs; restart the daemon");
            return;
        }
        let (cache, number) = (Arc::clone(self), state.newest + 1);
        let named = thread::Builder::new().name("collateral".into());
        match named.spawn(move || cache.finish(number, fetch())) {
            Ok(_) => {
                if state.running > 0 {
                    tracing::warn!("an earlier fetch of attestation collateral still hangs");
                }
                state.newest = number;
                state.running += 1;
                state.wait_until = worth_waiting.then(|| now + LONGEST_WAIT);
            }
            Err(error) => {
                tracing::warn!(%error, "cannot start a thread to fetch attestation collateral");
                state.due = now + RETRY_AFTER;
            }
        }
    }

    fn finish(&self, number: u64, fetched: Fetched) {
        let mut state = lock(&self.state);
        state.running -= 1;
        // What an abandoned fetch brings may be older than what has come since.
        if number == state.newest {
            state.due = (self.clock)() + if fetched.is_ok() { REFRESH_AFTER } else { RETRY_AFTER };
            state.wait_until = None;
            match (fetched, &state.kept) {
                (Err(error), Ok(_)) => {
                    tracing::warn!(%error, "serving older attestation collateral")
                }
                (fetched, _) => state.kept = fetched,
            }
        }
        self.fetch_ended.notify_all();
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc::{self, Sender};

    use super::*;

    /// A cache whose clock moves only when the test says so.
    struct Bench {
        cache: Arc<Cache>,
        now: Arc<Mutex<Instant>>,
    }

    fn copy(name: &str) -> Fetched {
        Ok(Collateral { tcb_info: name.into(), ..Default::default() })
    }

    fn outage() -> Fetched {
        Err(EvidenceError::BadCollateral("outage"))
    }

    fn name(fetched: Fetched) -> String {
        fetched.map_or_else(|error| format!("{error:?}"), |collateral| collateral.tcb_info)
    }

    impl Bench {
        fn new() -> Self {
            let now = Arc::new(Mutex::new(Instant::now()));
            let clock = Arc::clone(&now);
            Self { cache: Cache::with_clock(move || *lock(&clock)), now }
        }

        fn with_copy() -> Self {
            let bench = Self::new();
            assert_eq!(name(bench.cache.get(|| copy("first"))), "first");
            bench
        }

        fn pass(&self, time: Duration) {
            *lock(&self.now) += time;
        }

        /// Asks as a session does. The channel is there if a fetch began, which hangs until it is
        /// sent its result.
        fn ask(&self) -> (String, Option<Sender<Fetched>>) {
            let (answer, answered) = mpsc::channel();
            let before = lock(&self.cache.state).newest;
            let served = self.cache.get(move || answered.recv().unwrap_or_else(|_| outage()));
            (name(served), (lock(&self.cache.state).newest > before).then_some(answer))
        }

        /// What is served, when no fetch may begin.
        fn served(&self) -> String {
            let (served, fetch) = self.ask();
            assert!(fetch.is_none(), "a fetch began too soon");
            served
        }

        /// Begins a fetch, for which nobody may wait.
        fn begin(&self, served: &str) -> Sender<Fetched> {
            let asked = self.ask();
            assert_eq!((&*asked.0, lock(&self.cache.state).wait_until), (served, None));
            asked.1.expect("no fetch began")
        }

        fn end(&self, fetch: Sender<Fetched>, result: Fetched) {
            let state = lock(&self.cache.state);
            let running = state.running;
            fetch.send(result).unwrap();
            drop(self.cache.fetch_ended.wait_while(state, |it| it.running == running).unwrap());
        }
    }

    const SECOND: Duration = Duration::from_secs(1);

    #[test]
    fn the_last_copy_is_served_while_a_fetch_hangs() {
        let bench = Bench::with_copy();
        bench.pass(REFRESH_AFTER - SECOND);
        assert_eq!(bench.served(), "first");
        bench.pass(SECOND);
        let fetch = bench.begin("first");
        assert_eq!(bench.served(), "first");
        bench.end(fetch, copy("second"));
        assert_eq!(bench.served(), "second");
    }

    #[test]
    fn a_retry_is_timed_from_the_end_of_the_failed_fetch() {
        let bench = Bench::with_copy();
        bench.pass(REFRESH_AFTER);
        let fetch = bench.begin("first");
        bench.pass(2 * RETRY_AFTER);
        bench.end(fetch, outage());
        bench.pass(RETRY_AFTER - SECOND);
        assert_eq!(bench.served(), "first");
        bench.pass(SECOND);
        bench.begin("first");
    }

    #[test]
    fn with_no_copy_callers_get_the_error_until_the_retry() {
        let bench = Bench::new();
        assert_eq!(name(bench.cache.get(outage)), name(outage()));
        assert_eq!(bench.served(), name(outage()));
        bench.pass(RETRY_AFTER);
        assert_eq!(name(bench.cache.get(|| copy("first"))), "first");
    }

    #[test]
    fn with_no_copy_callers_stop_waiting_for_a_fetch_that_hangs() {
        let bench = Bench::new();
        let (fetch, answered) = mpsc::channel();
        let now = *lock(&bench.now);
        bench.cache.start(&mut lock(&bench.cache.state), now, move || answered.recv().unwrap());
        bench.pass(LONGEST_WAIT);
        assert_eq!(bench.served(), "NoCollateralYet");
        bench.end(fetch, copy("late"));
        assert_eq!(bench.served(), "late");
    }

    #[test]
    fn after_idle_days_the_caller_waits_for_a_new_copy() {
        let bench = Bench::with_copy();
        bench.pass(REFRESH_AFTER + IDLE_AFTER);
        assert_eq!(name(bench.cache.get(|| copy("second"))), "second");
        bench.pass(REFRESH_AFTER + IDLE_AFTER);
        assert_eq!(name(bench.cache.get(outage)), "second");
        bench.pass(RETRY_AFTER);
        bench.begin("second");
    }

    #[test]
    fn fetches_that_hang_are_replaced_up_to_a_limit() {
        let bench = Bench::with_copy();
        bench.pass(REFRESH_AFTER);
        let mut hanging = Vec::new();
        for _ in 0..MOST_FETCHES {
            hanging.push(bench.begin("first"));
            bench.pass(ABANDON_AFTER);
        }
        assert_eq!(bench.served(), "first");
        bench.end(hanging.pop().unwrap(), copy("newest"));
        bench.end(hanging.pop().unwrap(), copy("abandoned"));
        assert_eq!(bench.served(), "newest");
    }
}
