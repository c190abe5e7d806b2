//! Decides which snapshots to keep. It reads no clock and forgets nothing itself.

use std::collections::BTreeMap;
use std::mem;
use std::time::SystemTime;

use jiff::tz::TimeZone;
use sealstore_authority::retention::{self, Arrival};
use sealstore_authority::tags;
pub use sealstore_client::Rule;
use sealstore_client::Snapshot;

use crate::{Error, Result, Timestamp};

/// Rules, and the snapshots that they apply to. Each name's snapshots are judged on their own.
///
/// A name's latest arrival is always kept, and so is its newest complete snapshot. One that is
/// incomplete or damaged never takes the place of a complete one. One that is pinned, or has a tag
/// that the policy keeps, is always kept too.
#[derive(Clone, Debug)]
pub struct Retention {
    rules: Vec<Rule>,
    names: Vec<String>,
    tags: Vec<String>,
    keep_tags: Vec<String>,
    zone: TimeZone,
}

/// The verdict on one snapshot.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Decision<'a> {
    /// The snapshot.
    pub snapshot: &'a Snapshot,
    /// The rules that keep it. If there is none, it is to be forgotten.
    pub kept_by: Vec<Rule>,
}

impl Decision<'_> {
    /// Whether any rule keeps the snapshot.
    pub fn keep(&self) -> bool {
        !self.kept_by.is_empty()
    }
}

impl Retention {
    /// Keeps what any of `rules` keeps, with periods in the system's time zone.
    pub fn new(rules: impl IntoIterator<Item = Rule>) -> Result<Self> {
        let rules: Vec<Rule> = rules.into_iter().filter(|rule| !rule.keeps_nothing()).collect();
        if rules.is_empty() {
            return Err(Error::KeepsNothing);
        }
        let (names, tags, keep_tags) = Default::default();
        Ok(Self { rules, names, tags, keep_tags, zone: TimeZone::system() })
    }

    /// Also keeps the snapshots that have any of these tags, where `a,b` means both a and b.
    pub fn keep_tags(self, keep_tags: Vec<String>) -> Self {
        Self { keep_tags, ..self }
    }

    /// Judges only snapshots with one of these names, if any is given.
    pub fn names(self, names: Vec<String>) -> Self {
        Self { names, ..self }
    }

    /// Judges only snapshots that have all of these tags, where `a,b` means both a and b.
    pub fn tags(self, tags: Vec<String>) -> Self {
        Self { tags, ..self }
    }

    /// Counts periods in UTC, so that every machine decides alike.
    pub fn utc(self) -> Self {
        Self { zone: TimeZone::UTC, ..self }
    }

    /// Judges `snapshots`, which are in [order of arrival](sealstore_client::Client::arrivals). The
    /// result is by name, newest first.
    pub fn apply<'a>(&self, snapshots: &'a [Snapshot], now: SystemTime) -> Vec<Decision<'a>> {
        let mut series = BTreeMap::<&str, Vec<&Snapshot>>::new();
        for snapshot in snapshots.iter().rev().filter(|snapshot| self.covers(snapshot)) {
            series.entry(&snapshot.name).or_default().push(snapshot);
        }
        let mut decisions = Vec::new();
        for snapshots in series.into_values() {
            let arrivals: Vec<Arrival> = snapshots.iter().copied().map(Arrival::from).collect();
            let mut kept_by = self.judge(&arrivals, now);
            for (snapshot, rules) in snapshots.iter().zip(&mut kept_by) {
                let has_tag = tags::has_any(&snapshot.tags, &self.keep_tags);
                rules.extend((has_tag || snapshot.has_kept_tag).then_some(Rule::Tag));
                rules.extend(snapshot.pinned.then_some(Rule::Pin));
            }
            decisions.extend(retention::newest_first(&arrivals).into_iter().map(|place| {
                Decision { snapshot: snapshots[place], kept_by: mem::take(&mut kept_by[place]) }
            }));
        }
        decisions
    }

    fn covers(&self, snapshot: &Snapshot) -> bool {
        (self.names.is_empty() || self.names.contains(&snapshot.name))
            && self.tags.iter().all(|tag| tags::has(&snapshot.tags, tag))
    }

    /// The rules that keep each of `arrivals`, which are ordered latest first.
    fn judge(&self, arrivals: &[Arrival], now: SystemTime) -> Vec<Vec<Rule>> {
        let offset = |time| {
            let instant = jiff::Timestamp::from_second(time);
            instant.map_or(0, |instant| self.zone.to_offset(instant).seconds())
        };
        let mut kept_by = vec![Vec::new(); arrivals.len()];
        let now = Timestamp::from(now).seconds;
        retention::judge(&self.rules, arrivals, now, offset, |place, rule| {
            kept_by[place].push(rule);
        });
        kept_by
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    const DAY: Duration = Duration::from_secs(86_400);

    fn at(time: &str) -> SystemTime {
        format!("{time}:00Z").parse::<jiff::Timestamp>().unwrap().try_into().unwrap()
    }

    fn kept(retention: &Retention, times: &[&str]) -> Vec<usize> {
        let import =
            |time| Arrival { time, clock_time: time, is_imported: true, is_complete: true };
        let times: Vec<_> =
            times.iter().map(|it| import(Timestamp::from(at(it)).seconds)).collect();
        let verdicts = retention.judge(&times, at("2026-06-01T00:00"));
        (0..times.len()).filter(|&index| !verdicts[index].is_empty()).collect()
    }

    #[test]
    fn each_rule_keeps_the_newest_of_its_periods() {
        let times = [
            "2025-01-06T10:30",
            "2025-01-06T10:10",
            "2025-01-06T09:00",
            "2025-01-01T12:00",
            "2024-12-30T12:00",
            "2024-12-29T12:00",
            "2024-03-01T12:00",
            "2021-03-01T12:00",
        ];
        let cases: [(&[Rule], &[usize]); 8] = [
            (&[Rule::Last(2)], &[0, 1]),
            (&[Rule::Hourly(2)], &[0, 2]),
            (&[Rule::Daily(3)], &[0, 3, 4]),
            (&[Rule::Weekly(3)], &[0, 3, 5]),
            (&[Rule::Monthly(9)], &[0, 4, 6, 7]),
            (&[Rule::Yearly(3)], &[0, 4, 7]),
            (&[Rule::Within(DAY * 5)], &[0, 1, 2, 3]),
            (&[Rule::Last(2), Rule::Yearly(2), Rule::Daily(0)], &[0, 1, 4]),
        ];
        for (rules, expected) in cases {
            let retention = Retention::new(rules.iter().copied()).unwrap().utc();
            assert_eq!(kept(&retention, &times), expected, "{rules:?}");
        }
    }

    #[test]
    fn a_future_snapshot_pushes_out_no_real_one() {
        let times = ["2099-01-01T00:00", "2026-05-01T00:00", "2026-04-01T00:00"];
        for rule in [Rule::Last(1), Rule::Daily(1), Rule::Within(DAY)] {
            assert_eq!(kept(&Retention::new([rule]).unwrap(), &times), [0, 1]);
        }
    }

    #[test]
    fn days_and_hours_follow_the_time_zone() {
        let zone = TimeZone::posix("CET-1CEST,M3.5.0,M10.5.0/3").unwrap();
        let local = |rule| Retention { zone: zone.clone(), ..Retention::new([rule]).unwrap() };
        assert_eq!(kept(&local(Rule::Daily(9)), &["2025-01-01T23:30", "2025-01-01T22:30"]), [0, 1]);
        let repeated_hour = ["2025-10-26T01:30", "2025-10-26T00:30", "2025-10-26T00:10"];
        assert_eq!(kept(&local(Rule::Hourly(9)), &repeated_hour), [0, 1]);
    }

    #[test]
    fn refuses_rules_that_keep_nothing() {
        for rules in [vec![], vec![Rule::Last(0), Rule::Within(Duration::ZERO)]] {
            assert!(matches!(Retention::new(rules), Err(Error::KeepsNothing)));
        }
    }
}
