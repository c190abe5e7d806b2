//! When upkeep runs.

use std::time::Duration;

/// When a serving daemon collects garbage and then optimizes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Schedule {
    /// The time from one start to the next, in whole seconds.
    pub every: Duration,
    /// The first start after midnight, UTC, on 1 January 1970. With `every` a day, it is the time
    /// of day.
    pub offset: Duration,
}

impl Schedule {
    /// A schedule that starts at `offset`, and then again after each `every`.
    pub fn new(every: Duration, offset: Duration) -> Self {
        Self { every, offset }
    }

    /// The first start after `now`. Both are in seconds since 1970.
    pub(crate) fn next_after(self, now: u64) -> u64 {
        let every = self.every.as_secs().max(1);
        let since_last = (now % every + (every - self.offset.as_secs() % every)) % every;
        now.saturating_add(every - since_last)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_next_start_is_always_ahead() {
        let [every, offset] = [24, 3].map(|hours| Duration::from_secs(hours * 3600));
        let next = |hour: u64| Schedule { every, offset }.next_after(hour * 3600) / 3600;
        assert_eq!([0, 2, 3, 4, 26, 27].map(next), [3, 3, 27, 27, 27, 51]);
    }
}
