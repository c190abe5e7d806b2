//! Simulated time. It passes only when the scheduler says so.

use std::{cell::Cell, time::Duration};

/// The wall clock at the start of each run, in seconds since 1970.
const START: i64 = 1_800_000_000;

thread_local! {
    static ELAPSED: Cell<Duration> = const { Cell::new(Duration::ZERO) };
    /// The seconds by which the wall clock has been set, in all.
    static ERROR: Cell<i64> = const { Cell::new(0) };
    /// The most that the wall clock has shown before it was set back.
    static PEAK: Cell<i64> = const { Cell::new(0) };
    /// The least that it has shown.
    static TROUGH: Cell<i64> = const { Cell::new(START) };
}

/// The time since the run began, which never goes back.
pub(crate) fn elapsed() -> Duration {
    ELAPSED.get()
}

pub(crate) fn advance(span: Duration) {
    ELAPSED.set(ELAPSED.get() + span);
}

/// The wall clock, as time since 1970.
pub(crate) fn wall() -> Duration {
    Duration::from_secs((START + ERROR.get()).unsigned_abs()) + elapsed()
}

/// The wall clock in seconds, as the core is told it.
pub(crate) fn now() -> i64 {
    wall().as_secs() as i64
}

/// The latest time that the wall clock has ever shown.
pub(crate) fn latest() -> i64 {
    PEAK.get().max(now())
}

/// The earliest time that the wall clock has ever shown.
pub(crate) fn earliest() -> i64 {
    TROUGH.get()
}

/// Sets the wall clock forward or back.
pub(crate) fn jump(seconds: i64) {
    PEAK.set(latest());
    ERROR.set(ERROR.get() + seconds);
    TROUGH.set(earliest().min(now()));
}
