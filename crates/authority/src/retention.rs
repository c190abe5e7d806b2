//! Which snapshots retention rules keep. The agent and the trusted core both judge by this.

use alloc::vec::Vec;
use core::{fmt, time::Duration};

use jiff::{Timestamp, tz::Offset};
use sealstore_proto::v1;

const HOUR: i64 = 3600;
const DAY: i64 = 24 * HOUR;
/// How far the server's clock may be ahead of the judge's before its times count as future.
const CLOCK_SKEW: i64 = DAY;

/// A reason to keep snapshots. A period with no snapshot does not use up a rule's count.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Rule {
    /// The newest so many.
    Last(u32),
    /// The newest of each of so many hours.
    Hourly(u32),
    /// The newest of each of so many days.
    Daily(u32),
    /// The newest of each of so many weeks, which start on Monday.
    Weekly(u32),
    /// The newest of each of so many months.
    Monthly(u32),
    /// The newest of each of so many years.
    Yearly(u32),
    /// All that are at most this much older than the newest, so that they outlive a backup job
    /// that has stopped.
    Within(Duration),
}

impl Rule {
    /// Whether its count or span is 0.
    pub fn keeps_nothing(self) -> bool {
        self.count() == 0
    }

    fn count(self) -> u32 {
        match self {
            Self::Last(n) | Self::Hourly(n) | Self::Daily(n) => n,
            Self::Weekly(n) | Self::Monthly(n) | Self::Yearly(n) => n,
            Self::Within(span) => u32::from(span.as_secs() > 0),
        }
    }

    /// The period that holds `time`; none if the time is a period of its own.
    fn period(self, time: i64, offset: i32) -> Option<i64> {
        let local = time.checked_add(offset.into())?;
        let date = || Some(Offset::UTC.to_datetime(Timestamp::from_second(local).ok()?));
        match self {
            // The hour that repeats when clocks go back is two hours.
            Self::Hourly(_) => time.checked_sub(local.rem_euclid(HOUR)),
            Self::Daily(_) => Some(local.div_euclid(DAY)),
            // 1970 began on a Thursday.
            Self::Weekly(_) => Some((local.div_euclid(DAY) + 3).div_euclid(7)),
            Self::Monthly(_) => {
                date().map(|date| i64::from(date.year()) * 12 + i64::from(date.month()))
            }
            Self::Yearly(_) => date().map(|date| date.year().into()),
            Self::Last(_) | Self::Within(_) => None,
        }
    }
}

impl fmt::Display for Rule {
    /// The rule's name, such as `daily`.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Last(_) => "last",
            Self::Hourly(_) => "hourly",
            Self::Daily(_) => "daily",
            Self::Weekly(_) => "weekly",
            Self::Monthly(_) => "monthly",
            Self::Yearly(_) => "yearly",
            Self::Within(_) => "within",
        })
    }
}

/// The rules of a policy, less those that keep nothing.
pub fn from_wire(wire: &v1::Retention) -> Vec<Rule> {
    let rules = [
        Rule::Last(wire.last),
        Rule::Hourly(wire.hourly),
        Rule::Daily(wire.daily),
        Rule::Weekly(wire.weekly),
        Rule::Monthly(wire.monthly),
        Rule::Yearly(wire.yearly),
        Rule::Within(Duration::from_secs(wire.within_seconds)),
    ];
    rules.into_iter().filter(|rule| !rule.keeps_nothing()).collect()
}

/// The rules as a policy holds them. Of two of a kind, the one that keeps more counts.
pub fn to_wire(rules: &[Rule]) -> v1::Retention {
    let mut wire = v1::Retention::default();
    for &rule in rules {
        let count = match rule {
            Rule::Last(_) => &mut wire.last,
            Rule::Hourly(_) => &mut wire.hourly,
            Rule::Daily(_) => &mut wire.daily,
            Rule::Weekly(_) => &mut wire.weekly,
            Rule::Monthly(_) => &mut wire.monthly,
            Rule::Yearly(_) => &mut wire.yearly,
            Rule::Within(span) => {
                wire.within_seconds = wire.within_seconds.max(span.as_secs());
                continue;
            }
        };
        *count = rule.count().max(*count);
    }
    wire
}

/// Calls `keep` with each place in `times` and each rule that keeps it. Times are seconds since
/// 1970, newest first, and `offset` says how far local time is ahead at one.
pub fn judge(
    rules: &[Rule],
    times: &[i64],
    now: i64,
    offset: impl Fn(i64) -> i32,
    mut keep: impl FnMut(usize, Rule),
) {
    // A snapshot dated in the future is kept, and pushes no real one out.
    let newest = times.iter().copied().find(|time| *time <= now).unwrap_or(now);
    for &rule in rules {
        let (mut periods, mut last_period) = (0, None);
        for (place, &time) in times.iter().enumerate() {
            let is_kept = match rule {
                _ if time > now.saturating_add(CLOCK_SKEW) => true,
                Rule::Within(span) => time >= newest || newest.abs_diff(time) <= span.as_secs(),
                _ => {
                    let period = rule.period(time, offset(time));
                    let starts_period = period.is_none() || period != last_period;
                    last_period = period;
                    periods += u64::from(starts_period);
                    starts_period && periods <= rule.count().into()
                }
            };
            if is_kept {
                keep(place, rule);
            }
        }
    }
}
