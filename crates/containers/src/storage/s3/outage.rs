//! Decides when a process that is stopping waits no longer for its bucket.

use std::{
    thread,
    time::{Duration, Instant},
};

use parking_lot::Mutex;

/// How often a call that waits looks whether the process is stopping.
pub(super) const TICK: Duration = Duration::from_millis(250);
/// A server that completes no request for this long is taken to hang.
const LONGEST_SILENCE: Duration = Duration::from_secs(3);
/// After this much silence, a small request tests whether the server is only slow.
const PROBE_AFTER: Duration = Duration::from_millis(500);

#[derive(Default)]
pub(super) struct Outage(Mutex<State>);

#[derive(Default)]
struct State {
    /// When the stop began, or else the last answer since. It is absent until the stop.
    last_heard: Option<Instant>,
    last_probe: Option<Instant>,
    has_given_up: bool,
}

impl Outage {
    pub(super) fn begin_stopping(&self) {
        self.0.lock().last_heard.get_or_insert_with(Instant::now);
    }

    pub(super) fn note_answer(&self) {
        self.0.lock().last_heard.iter_mut().for_each(|last| *last = Instant::now());
    }

    /// Whether the caller should now make a small request, to see if the server still answers.
    pub(super) fn takes_probe(&self) -> bool {
        let mut state = self.0.lock();
        let last = state.last_heard.map(|heard| state.last_probe.unwrap_or(heard).max(heard));
        let is_due = last.is_some_and(|last| last.elapsed() > PROBE_AFTER);
        if is_due {
            state.last_probe = Some(Instant::now());
        }
        is_due
    }

    /// Sleeps for `pause`, or until the request that was first made at `start` is given up.
    pub(super) fn sleep(&self, start: Instant, pause: Duration) {
        let wake = Instant::now() + pause;
        while let Some(left) = wake.checked_duration_since(Instant::now())
            && !self.gives_up(start)
        {
            thread::sleep(left.min(TICK));
        }
    }

    /// Whether to give up a request that was first made at `start`. Once one has been given up,
    /// all later ones are too.
    pub(super) fn gives_up(&self, start: Instant) -> bool {
        let mut state = self.0.lock();
        let is_silent = |last: Instant| last.max(start).elapsed() > LONGEST_SILENCE;
        state.has_given_up |= state.last_heard.is_some_and(is_silent);
        state.has_given_up
    }
}
