//! Which snapshots retention rules keep. The agent and the trusted core both judge by this.

mod periods;

use alloc::vec::Vec;
use core::{cmp::Reverse, fmt, time::Duration};

use jiff::{Timestamp, tz::Offset};
use sealstore_proto::v1;

use self::periods::KeptPeriods;

const HOUR: i64 = 3600;
const DAY: i64 = 24 * HOUR;
/// How far a date may be ahead of the judge's clock before it counts as future.
const CLOCK_SKEW: i64 = DAY;

/// A reason to keep snapshots. A period with no snapshot does not use up a rule's count.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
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
    /// The latest to arrive. This holds beside any other rule, and cannot stand alone.
    Latest,
    /// It has a tag that is to be kept. This is only ever given as a reason, and keeps nothing itself.
    Tag,
    /// It is pinned. This too is only given as a reason.
    Pin,
}

/// What retention needs to know of a snapshot. Times are seconds since 1970.
#[derive(Clone, Copy, Debug)]
pub struct Arrival {
    /// Its date.
    pub time: i64,
    /// What the server's clock said when it arrived. Unlike the date, this moves on while that
    /// clock is behind, so it tells the snapshots of different days apart.
    pub clock_time: i64,
    /// Whether the owner chose its date.
    pub is_imported: bool,
    /// Whether it is neither incomplete nor damaged.
    pub is_complete: bool,
}

impl From<&v1::Snapshot> for Arrival {
    fn from(snapshot: &v1::Snapshot) -> Self {
        Self {
            time: snapshot.time,
            clock_time: snapshot.clock_time.unwrap_or(snapshot.time),
            is_imported: snapshot.imported,
            is_complete: !snapshot.incomplete && !snapshot.damaged,
        }
    }
}

impl Rule {
    /// Whether its count or span is 0.
    pub fn keeps_nothing(self) -> bool {
        self.count() == 0
    }

    /// How many snapshots or periods it keeps. A span counts as 1 unless it is empty.
    fn count(self) -> u32 {
        match self {
            Self::Last(n) | Self::Hourly(n) | Self::Daily(n) => n,
            Self::Weekly(n) | Self::Monthly(n) | Self::Yearly(n) => n,
            Self::Within(span) => u32::from(span.as_secs() > 0),
            Self::Latest | Self::Tag | Self::Pin => 0,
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
            Self::Last(_) | Self::Within(_) | Self::Latest | Self::Tag | Self::Pin => None,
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
            Self::Latest => "latest",
            Self::Tag => "tag",
            Self::Pin => "pinned",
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

/// The places in `arrivals`, the newest first. `arrivals` begins with the latest to arrive.
///
/// A backup is newer than all that arrived before it, whatever their dates. Only an import goes
/// where its date puts it.
pub fn newest_first(arrivals: &[Arrival]) -> Vec<usize> {
    let (mut upper_bound, mut ranked) = (i64::MAX, Vec::new());
    for (place, arrival) in arrivals.iter().enumerate() {
        let time = arrival.time.min(upper_bound);
        upper_bound = if arrival.is_imported { upper_bound } else { time };
        ranked.push((Reverse(time), place));
    }
    ranked.sort_unstable();
    ranked.into_iter().map(|(_, place)| place).collect()
}

/// Calls `keep` with each place in `arrivals` and each rule that keeps it. They are the snapshots of
/// one name, the latest to arrive first, and `offset` says how far local time is ahead at a time.
///
/// The complete ones are judged as if there were no others, so any rule keeps the newest of them.
pub fn judge(
    rules: &[Rule],
    arrivals: &[Arrival],
    now: i64,
    offset: impl Fn(i64) -> i32,
    mut keep: impl FnMut(usize, Rule),
) {
    let (all, from_the_future) = line_up(arrivals, now);
    let complete: Vec<_> = all.iter().copied().filter(|(_, it)| it.is_complete).collect();
    let mut keeps_latest = false;
    for &rule in rules {
        let mut kept = from_the_future.clone();
        if let Rule::Within(span) = rule {
            let others = within(&all, span, now).filter(|(_, it)| !it.is_complete);
            kept.extend(within(&complete, span, now).chain(others).map(|(place, _)| place));
        } else {
            let period = |it: &Arrival| rule.period(it.clock_time, offset(it.clock_time));
            let recent = |series| KeptPeriods::of(series, rule.count() as usize, now, period);
            let KeptPeriods { periods, has_room } = recent(&complete);
            kept.extend(periods.into_iter().flat_map(<[_]>::first).map(|(place, _)| place));
            kept.extend(stand_ins(recent(&all).periods.into_iter(), has_room));
        }
        keeps_latest |= kept.contains(&0);
        kept.into_iter().for_each(|place| keep(place, rule));
    }
    if !keeps_latest && !arrivals.is_empty() {
        keep(0, Rule::Latest);
    }
}

/// A snapshot and its place in the order of arrival.
type Placed = (usize, Arrival);

/// The snapshots to judge, newest first, and the places of the imports that are dated in the future.
/// Those are kept, and push no real one out.
fn line_up(arrivals: &[Arrival], now: i64) -> (Vec<Placed>, Vec<usize>) {
    let (mut all, mut from_the_future, mut next_backup) = (Vec::new(), Vec::new(), None);
    for place in newest_first(arrivals) {
        let mut arrival = arrivals[place];
        match (arrival.time > now.saturating_add(CLOCK_SKEW), arrival.is_imported) {
            (true, true) => {
                from_the_future.push(place);
                continue;
            }
            // The clock was fast. With that date it could take years to grow old.
            (true, false) => arrival.time = next_backup.unwrap_or(arrival.time),
            (false, false) => next_backup = Some(arrival.time),
            (false, true) => {}
        }
        all.push((place, arrival));
    }
    (all, from_the_future)
}

/// Those that are at most `span` older than the newest.
fn within(series: &[Placed], span: Duration, now: i64) -> impl Iterator<Item = &Placed> {
    let newest = series.iter().map(|(_, it)| it.time).find(|time| *time <= now).unwrap_or(now);
    let oldest = newest.saturating_sub_unsigned(span.as_secs());
    series.iter().filter(move |(_, it)| it.time >= oldest)
}

/// The newest of each of those `periods` that have no complete snapshot, since part of a backup is
/// better than none. Behind a complete one they stay only while the rule `has_room`.
fn stand_ins<'a>(periods: impl Iterator<Item = &'a [Placed]>, has_room: bool) -> Vec<usize> {
    let lacks_complete = |period: &&[Placed]| period.iter().all(|(_, it)| !it.is_complete);
    let periods = periods.take_while(|period| has_room || lacks_complete(period));
    periods.filter(lacks_complete).flat_map(<[_]>::first).map(|(place, _)| *place).collect()
}

#[cfg(test)]
mod tests {
    use alloc::string::String;

    use super::*;

    const START: i64 = 20_000 * DAY;

    /// `history` is in order of arrival. Each word is a day, after `i` for an import and `x` for a
    /// snapshot that is not complete. Returns the words of those that are kept on day 30.
    fn kept(rule: Rule, history: &str) -> String {
        let arrival = |word: &str| {
            let time = START + DAY * word.trim_matches(['i', 'x']).parse::<i64>().unwrap();
            let (is_imported, is_complete) = (word.contains('i'), !word.contains('x'));
            Arrival { time, clock_time: time, is_imported, is_complete }
        };
        let words: Vec<_> = history.rsplit(' ').collect();
        let arrivals: Vec<_> = words.iter().copied().map(arrival).collect();
        let mut places = Vec::new();
        judge(&[rule], &arrivals, START + 30 * DAY, |_| 0, |place, _| places.push(place));
        places.sort_unstable();
        places.iter().rev().map(|&place| words[place]).collect::<Vec<_>>().join(" ")
    }

    fn days(count: u64) -> Rule {
        Rule::Within(Duration::from_secs(count * DAY as u64))
    }

    #[test]
    fn one_that_is_not_complete_displaces_no_complete_one_and_still_expires() {
        for (rule, history, expected) in [
            (Rule::Last(1), "1 2 x3 x4", "2 x4"),
            (Rule::Last(2), "1 x2 3", "1 3"),
            (Rule::Daily(7), "1 x1", "1 x1"),
            (Rule::Daily(7), "1 x1 2", "1 2"),
            (Rule::Daily(2), "1 2 x3 x4 x5", "1 2 x4 x5"),
            (Rule::Daily(2), "x1 x2 x3 x3 x4", "x3 x4"),
            // Damage to a long history does not cost what is left of it at once.
            (Rule::Daily(3), "x1 x2 x3 4", "x2 x3 4"),
            (days(2), "1 4 5 x10 x18 x20", "4 5 x18 x20"),
        ] {
            assert_eq!(kept(rule, history), expected, "{rule:?} of {history}");
        }
    }

    #[test]
    fn the_order_of_arrival_decides_what_is_newest() {
        for (rule, history, expected) in [
            (Rule::Last(1), "3 2", "2"),
            (Rule::Last(2), "1 400 2 3", "2 3"),
            (Rule::Daily(1), "i3 2", "2"),
            (Rule::Last(1), "i1 i3 i2", "i3 i2"),
            (Rule::Last(1), "1 2 i400", "2 i400"),
            (days(5), "400 2 20", "20"),
            (days(5), "8 9 -300 10", "8 9 10"),
        ] {
            assert_eq!(kept(rule, history), expected, "{rule:?} of {history}");
        }
    }

    #[test]
    fn a_wrong_reading_uses_up_no_period() {
        for (rule, history, expected) in [
            (Rule::Daily(3), "0 1 2 3 -900 3", "1 2 -900 3"),
            (Rule::Daily(3), "0 1 2 3 400 3", "1 2 400 3"),
            (Rule::Daily(2), "1 2 3 400", "2 3 400"),
            (Rule::Daily(2), "1 2 3 -900", "2 3 -900"),
            (Rule::Daily(2), "1 -900 2 3", "2 3"),
            (Rule::Daily(1), "1 400 2", "2"),
        ] {
            assert_eq!(kept(rule, history), expected, "{rule:?} of {history}");
        }
    }

    /// Tries each history of six backups in six days, with each wrong reading in each place.
    #[test]
    fn one_wrong_reading_never_costs_an_older_period() {
        const NOW: i64 = 5;
        let kept_days = |count, days: &[i64]| -> Vec<i64> {
            let arrival = |day: &i64| {
                let time = START + day * DAY;
                Arrival { time, clock_time: time, is_imported: false, is_complete: true }
            };
            let (arrivals, mut kept): (Vec<_>, _) =
                (days.iter().map(arrival).collect(), Vec::new());
            let keep = |place: usize, _| kept.push(days[place]);
            judge(&[Rule::Daily(count)], &arrivals, START + NOW * DAY, |_| 0, keep);
            kept
        };
        let digits = |number: i64| (0..6).map(|it| number / 6i64.pow(it) % 6).collect::<Vec<_>>();
        for real in (0..6i64.pow(6)).map(digits).filter(|days| days.iter().rev().is_sorted()) {
            let wrong_days = || (-1..=NOW).chain([-900, 400]);
            for (place, day) in (0..=6).flat_map(|place| wrong_days().map(move |it| (place, it))) {
                let mut days = real.clone();
                days.insert(place, day);
                // Such a reading cannot be told from a right one.
                if day <= NOW && days.iter().rev().is_sorted() {
                    continue;
                }
                for count in 2..5 {
                    let kept = kept_days(count, &days);
                    let is_kept = |day: &i64| kept.contains(day);
                    assert!(kept_days(count, &real).iter().all(is_kept), "{count} of {days:?}");
                    assert!(kept.len() <= count as usize + 3, "{count} of {days:?}");
                }
            }
        }
    }
}
