//! Decides when a process that is stopping waits no longer for its bucket.

use std::time::{Duration, Instant};

use parking_lot::Mutex;

/// A server that completes no request for this long is taken to hang.
const LONGEST_SILENCE: Duration = Duration::from_secs(3);
/// After this much silence, it is asked whether it is only slow.
const PROBE_AFTER: Duration = Duration::from_millis(500);

#[derive(Default)]
pub(super) struct Outage(Mutex<State>);

#[derive(Default)]
struct State {
    /// When the stop began, or else the last answer since. Absent until the stop.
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

    /// Whether to fail a request that was first made at `start`. Once one is, all later ones are.
    pub(super) fn gives_up(&self, start: Instant) -> bool {
        let mut state = self.0.lock();
        let is_silent = |last: Instant| last.max(start).elapsed() > LONGEST_SILENCE;
        state.has_given_up |= state.last_heard.is_some_and(is_silent);
        state.has_given_up
    }
}
