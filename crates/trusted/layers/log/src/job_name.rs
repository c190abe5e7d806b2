//! Which job a snapshot's name belongs to.

use alloc::{format, string::String};

use sealstore_authority::Digest;
use sealstore_proto::{limits::MAX_LABEL_BYTES, v1::Snapshot};

/// A number is taken for the seconds since 1970 if it is this close to the snapshot's time.
const NEAR_SECONDS: u64 = 7 * 24 * 3600;

/// A snapshot's name with `*` for each date in it, so that `db-2026-03-01` and `db-2026-03-02` are
/// one job.
#[derive(PartialEq, Eq)]
pub struct JobName(String);

impl JobName {
    /// The job of this snapshot.
    pub fn of_snapshot(snapshot: &Snapshot) -> Self {
        Self::of(&snapshot.name, snapshot.clock_time.unwrap_or(snapshot.time))
    }

    /// The job of a snapshot that is made at `time`.
    pub fn of(name: &str, time: i64) -> Self {
        let (mut job, mut rest) = (String::new(), name);
        while let Some(first) = rest.chars().next() {
            let starts_number = !job.ends_with(|last: char| last.is_ascii_digit());
            let date = after_date(rest, time).filter(|_| starts_number);
            job.push(if date.is_some() { '*' } else { first });
            rest = date.or(rest.get(first.len_utf8()..)).unwrap_or_default();
        }
        Self(job)
    }

    pub(crate) fn digest(&self) -> [u8; 32] {
        *Digest::of(&[self.0.as_bytes()]).as_bytes()
    }

    /// The name, cut short if it is long, so that thousands fit in a reply.
    pub fn shown(&self) -> String {
        match self.0.get(..self.0.floor_char_boundary(MAX_LABEL_BYTES)) {
            Some(start) if start.len() < self.0.len() => format!("{start}..."),
            _ => self.0.clone(),
        }
    }
}

/// What follows the date that `text` starts with. That is a year, month and day with or without a
/// time of day, or else about `time` in seconds since 1970.
fn after_date(text: &str, time: i64) -> Option<&str> {
    let day = after_number(text, "", 4, (1970, 2099))
        .and_then(|rest| after_number(rest, "-_./", 2, (1, 12)))
        .and_then(|rest| after_number(rest, "-_./", 2, (1, 31)));
    let minute = day
        .and_then(|rest| after_number(rest, "-_.T ", 2, (0, 23)))
        .and_then(|rest| after_number(rest, "-_.:", 2, (0, 59)));
    let second = minute.and_then(|rest| after_number(rest, "-_.:", 2, (0, 60)));
    // The offset from UTC changes with summer time.
    let zone = second
        .and_then(|rest| rest.strip_prefix(['+', '-']))
        .and_then(|rest| after_number(rest, "", 2, (0, 14)))
        .and_then(|rest| after_number(rest, ":", 2, (0, 45)));
    let time = u64::try_from(time).unwrap_or(0);
    let near = (time.saturating_sub(NEAR_SECONDS), time.saturating_add(NEAR_SECONDS));
    let unix = after_number(text, "", 10, near);
    let ends_number = |rest: &&str| !rest.starts_with(|next: char| next.is_ascii_digit());
    [zone, second, minute, day, unix].into_iter().flatten().find(ends_number)
}

/// What follows a number of so many `digits` within `bounds`. One of `separators` may come first.
fn after_number<'a>(
    text: &'a str,
    separators: &str,
    digits: usize,
    bounds: (u64, u64),
) -> Option<&'a str> {
    let text = text.strip_prefix(|first| separators.contains(first)).unwrap_or(text);
    let (number, rest) = text.split_at_checked(digits)?;
    let is_digits = number.bytes().all(|byte| byte.is_ascii_digit());
    (is_digits && (bounds.0..=bounds.1).contains(&number.parse().ok()?)).then_some(rest)
}

#[cfg(test)]
mod tests {
    use super::*;

    const TIME: i64 = 1_772_340_000;

    #[test]
    fn dates_are_folded_and_other_numbers_are_not() {
        for (name, job) in [
            ("db-2026-03-01", "db-*"),
            ("db_20260301_0230.sql", "db_*.sql"),
            ("20260301023059", "*"),
            ("é 2026-03-01T02:30:59+01:00 é", "é * é"),
            ("db-1772332259", "db-*"),
            ("db-2026-03-01-2", "db-*-2"),
        ] {
            assert_eq!(JobName::of(name, TIME).shown(), job);
        }
        for name in ["web1", "vm-2026", "10.20.30.40", "120260301", "2026-13-01", "202603011"] {
            assert_eq!(JobName::of(name, TIME).shown(), name);
        }
        for name in ["acct-2147483001", "acct-1672332259"] {
            assert_eq!(JobName::of(name, TIME).shown(), name);
        }
        assert_eq!(JobName::of(&"é".repeat(200), TIME).shown(), "é".repeat(127) + "...");
    }
}
