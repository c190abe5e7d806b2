//! The store's own sense of time, since the host's clock may be wrong in either direction.
//!
//! Each log entry records a [`Clock`], which keeps two things apart. Its `time` dates snapshots,
//! and stands still while the host's clock is behind it. Its `elapsed` measures undo periods, and
//! leaves out every step of the host's clock that may have been a correction or a mistake.

use sealstore_format::SnapshotId;
use sealstore_proto::internal::{Clock, ForgottenSnapshot};

pub(crate) const DAY: i64 = 24 * 3600;
/// A longer step forward does not count as time that has passed, unless the store seems to be used
/// that rarely. One that is used once a quarter stays within it.
const LONGEST_STEP: i64 = 100 * DAY;
/// How long the clock has to run far behind the store's time before the store believes it. Without
/// an end to that, one wrong reading would give a year of snapshots the same date.
const DOUBT: i64 = 7 * DAY;
/// The wait is shorter if the clock has gone back to before a jump, which was likely the mistake.
const DOUBT_AFTER_JUMP: i64 = DAY;
const MAX_SETBACKS: usize = 8;

/// A point in time, by each of the measures of a [`Clock`].
#[derive(Clone, Copy, Default)]
pub struct Moment {
    /// What the host's clock said.
    pub reading: i64,
    /// The store's time.
    pub time: i64,
    /// The seconds that the store has counted. Old records lack this.
    pub(crate) elapsed: Option<i64>,
}

impl Moment {
    /// What the host's clock will say when `seconds` have passed since this moment, as seen `now`.
    pub fn after(self, seconds: u64, now: Self) -> i64 {
        let by_date = self.time.saturating_add_unsigned(seconds);
        let Some((began, elapsed)) = self.elapsed.zip(now.elapsed) else { return by_date };
        let left = began.saturating_add_unsigned(seconds).saturating_sub(elapsed);
        let by_elapsed = now.reading.saturating_add(left);
        // A clock that ran fast for a while has added to `elapsed`, so the date must have come too.
        // But a date far in the future was wrong itself, and waiting for it could take years.
        let near = if seconds == 0 { 0 } else { seconds.max(DAY.unsigned_abs()) };
        let is_near = self.time <= now.reading.saturating_add_unsigned(near);
        if is_near { by_elapsed.max(by_date) } else { by_elapsed }
    }

    /// This moment, dated no earlier than a client's clock says. The store cannot tell a slow clock
    /// that is put right from time that passes, but the client may know better. A client that lies
    /// can add only two periods or days, since [`Self::after`] waits for no date far in the future.
    pub fn not_before(self, time: Option<i64>) -> Self {
        Self { time: time.map_or(self.time, |time| time.max(self.time)), ..self }
    }

    /// What the log says of a snapshot that is forgotten or brought back at this moment.
    pub fn record(self, id: SnapshotId, size: u64, by_rule: bool) -> ForgottenSnapshot {
        let Self { time, elapsed, .. } = self;
        ForgottenSnapshot { id: id.into(), size, time, elapsed, by_rule, replaced_bytes: None }
    }
}

impl From<&ForgottenSnapshot> for Moment {
    fn from(record: &ForgottenSnapshot) -> Self {
        let time = record.time;
        Self { reading: time, time, elapsed: record.elapsed }
    }
}

impl From<&Clock> for Moment {
    fn from(clock: &Clock) -> Self {
        Self { reading: clock.reading, time: clock.time, elapsed: Some(clock.elapsed) }
    }
}

pub(crate) fn first_clock(reading: i64) -> Clock {
    Clock { reading, time: reading, elapsed: reading, ..Default::default() }
}

/// Notes the readings that the clock will pass again if `reading`, which is lower, is a mistake.
fn set_back(clock: &mut Clock, reading: i64) {
    // The last reading may have been a mistake too, and the one before its jump the right one.
    let before_jump = clock.jumped_from.filter(|it| (reading + 1..clock.reading).contains(it));
    clock.set_back_from.extend([clock.reading].into_iter().chain(before_jump));
    // The first ones are kept: they are the highest, so the way back to them is the longest.
    clock.set_back_from.truncate(MAX_SETBACKS);
    clock.leapt_at.take_if(|_| clock.reading.saturating_sub(reading) > DAY);
}

/// Counts as much of the step to `reading` as has passed for certain.
fn step_forward(clock: &mut Clock, reading: i64) {
    // A clock that was set back and now returns has not measured any time on the way.
    let mut from = clock.reading;
    while let Some(earlier) = clock.set_back_from.pop_if(|earlier| *earlier <= reading) {
        from = from.max(earlier);
    }
    let step = reading.saturating_sub(from);
    // A clock that was fast before it was set back returns to a little short of where it was.
    let is_most_of_the_way = |earlier: &i64| earlier.saturating_sub(reading) < step;
    if step > DAY && clock.set_back_from.last().is_some_and(is_most_of_the_way) {
        return;
    }
    // One leap may be a mistake. Another with hardly any use in between is a store's habit.
    let is_habit = clock.leapt_at.is_some_and(|then| clock.elapsed.saturating_sub(then) < DOUBT);
    if step <= LONGEST_STEP || is_habit {
        clock.elapsed = clock.elapsed.saturating_add(step);
    }
    if step > LONGEST_STEP {
        clock.leapt_at = Some(clock.elapsed);
    }
}

/// What `clock` becomes with the next reading.
pub(crate) fn advance_clock(mut clock: Clock, reading: i64) -> Clock {
    if reading < clock.reading {
        set_back(&mut clock, reading);
    } else {
        step_forward(&mut clock, reading);
    }
    clock.reading = reading;

    let lag = clock.time.saturating_sub(reading);
    if lag < -DAY {
        clock.jumped_from = Some(clock.time);
    }
    if lag <= DAY {
        (clock.time, clock.behind_since) = (clock.time.max(reading), None);
        return clock;
    }
    let undoes_jump = clock.jumped_from.is_some_and(|from| from <= reading);
    let since = *clock.behind_since.get_or_insert(clock.elapsed);
    if clock.elapsed.saturating_sub(since) >= if undoes_jump { DOUBT_AFTER_JUMP } else { DOUBT } {
        (clock.time, clock.behind_since, clock.jumped_from) = (reading, None, None);
    }
    clock
}

#[cfg(test)]
mod tests {
    use alloc::vec::Vec;

    use super::*;

    const START: i64 = 20_000 * DAY;

    /// The clock after each of these readings, which are in days from the start.
    fn run(days: &[i64]) -> Vec<Moment> {
        let mut clock = first_clock(START);
        let read = |day: &i64| {
            clock = advance_clock(clock.clone(), START + day * DAY);
            Moment::from(&clock)
        };
        days.iter().map(read).collect()
    }

    fn times(days: &[i64]) -> Vec<i64> {
        run(days).iter().map(|moment| (moment.time - START) / DAY).collect()
    }

    /// Whether 14 days that begin at the reading in place `from` are over at the last.
    fn is_over(days: &[i64], from: usize) -> bool {
        let moments = run(days);
        let now = *moments.last().unwrap();
        moments[from].after(14 * DAY as u64, now) <= now.reading
    }

    #[test]
    fn the_time_stands_still_while_the_clock_is_behind() {
        assert_eq!(times(&[1, -30, -29, -28, 2]), [1, 1, 1, 1, 2]);
        assert_eq!(times(&[-20_000, 0, 1]), [0, 0, 1]);
    }

    #[test]
    fn a_time_that_was_far_ahead_is_given_up() {
        assert_eq!(times(&[365, 0, 0, 1, 2]), [365, 365, 365, 1, 2]);
        assert_eq!(times(&[-365, -359, -358, -357]), [0, 0, -358, -357]);
    }

    #[test]
    fn a_period_ends_only_once_it_has_passed_for_certain() {
        let cases: [(&[i64], usize, bool); 24] = [
            (&[0, 13], 0, false),
            (&[0, 14], 0, true),
            (&[0, 90], 0, true),
            // It began under a slow clock.
            (&[-30, 0], 0, false),
            (&[-30, -29, -20, 1], 0, false),
            (&[-30, 0, 14], 0, true),
            (&[365, 0, -30, 0], 2, false),
            // The clock had been fast before it was slow.
            (&[3, -30, 0], 1, false),
            (&[3, -30, 0, 13], 1, false),
            (&[3, -30, 0, 17], 1, true),
            (&[40, -30, 0], 1, false),
            (&[40, -30, 0, 14], 1, true),
            // The store is rarely used.
            (&[0, 120], 0, false),
            (&[0, 120, 240], 0, true),
            (&[0, 120, 121, 240], 0, true),
            (&[0, 365, 1, 365, 1], 0, false),
            (&[120, 130, 365], 1, false),
            // The clock was fast in between, or still is.
            (&[0, 365], 0, false),
            (&[0, 365, 1], 0, false),
            (&[0, 30, 1], 0, false),
            (&[0, 365, 1, 15], 0, true),
            (&[0, 365, 379], 0, true),
            // It began under a fast clock.
            (&[365, 0, 13], 0, false),
            (&[365, 0, 14], 0, true),
        ];
        for (days, from, expected) in cases {
            assert_eq!(is_over(days, from), expected, "{days:?}");
        }
    }

    #[test]
    fn a_clock_that_keeps_going_back_takes_no_more_room() {
        let clock =
            (1..100).fold(first_clock(START), |clock, day| advance_clock(clock, START - day * DAY));
        assert_eq!(clock.set_back_from.len(), MAX_SETBACKS);
        assert_eq!(advance_clock(clock, START).elapsed, START);
    }
}
