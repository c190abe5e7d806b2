//! Lengths of time, such as `90min` and `1y6mo`.

use std::{fmt, str::FromStr, time::Duration};

use jiff::fmt::friendly::SpanParser;
use serde::{Serialize, Serializer};

const MINUTE: u64 = 60;
const HOUR: u64 = 60 * MINUTE;
const DAY: u64 = 24 * HOUR;
// Months and years have their greatest length, so that retention keeps too much and not too little.
const MONTH: u64 = 31 * DAY;
const YEAR: u64 = 366 * DAY;
/// Any date plus this many seconds still fits in the 63 bits that times have.
const LONGEST: u64 = u32::MAX as u64 * YEAR;
/// jiff reads no greater count of days, which is about 20,000 years.
const MOST_DAYS: u64 = 7_304_484;

pub(super) const AMBIGUOUS_M: &str =
    "`m` could mean minutes or months; write `min` for minutes or `mo` for months";
const MALFORMED: &str = "write a span like 90min, 30d or 1y6mo, of s (seconds), min (minutes), \
    h (hours), d (days), w (weeks), mo (months) and y (years)";
const TOO_LONG: &str = "that span is too long; write a shorter one";

/// A length of time. A bare `m` is refused, since taking minutes for months or the reverse would be
/// wrong by a factor of 44,640.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct TimeSpan(pub Duration);

/// How long snapshots are kept. Here a bare `m` is months, as in other backup programs.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct RetentionSpan(pub Duration);

impl FromStr for TimeSpan {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        parse(text, Err(AMBIGUOUS_M)).map(Self)
    }
}

impl FromStr for RetentionSpan {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        parse(text, Ok("mo")).map(Self)
    }
}

/// Adds up terms such as `1y` and `6mo`. `bare_m` is the unit that `m` stands for, or the error.
///
/// jiff is given one term at a time, because it would insist on the largest unit coming first.
fn parse(text: &str, bare_m: Result<&str, &'static str>) -> Result<Duration, &'static str> {
    // This keeps out the signs, fractions and clock times that jiff would also accept.
    if text.is_empty() || !text.bytes().all(|c| c.is_ascii_digit() || c.is_ascii_lowercase()) {
        return Err(MALFORMED);
    }
    let mut total: u64 = 0;
    for term in text.as_bytes().chunk_by(|a, b| a.is_ascii_digit() || !b.is_ascii_digit()) {
        let seconds = match term {
            [count @ .., b'm'] if count.last().is_some_and(u8::is_ascii_digit) => {
                term_seconds(&[count, bare_m?.as_bytes()].concat())?
            }
            _ => term_seconds(term)?,
        };
        total = total.checked_add(seconds).filter(|&sum| sum <= LONGEST).ok_or(TOO_LONG)?;
    }
    Ok(Duration::from_secs(total))
}

fn term_seconds(term: &[u8]) -> Result<u64, &'static str> {
    // Hours and smaller units parse as a duration, which has no practical limit.
    let parser = SpanParser::new();
    if let Ok(exact) = parser.parse_unsigned_duration(term) {
        return if exact.subsec_nanos() == 0 { Ok(exact.as_secs()) } else { Err(MALFORMED) };
    }
    // jiff has no one kind of error for a count that is too large, but such a term does parse
    // once its count is cut to the last digit.
    let span = parser.parse_span(term).map_err(|_| {
        let last_digit = term.iter().rposition(u8::is_ascii_digit).unwrap_or(0);
        if parser.parse_span(&term[last_digit..]).is_ok() { TOO_LONG } else { MALFORMED }
    })?;
    let counts = [span.get_years().into(), span.get_months(), span.get_weeks(), span.get_days()];
    let units = counts.into_iter().zip([YEAR, MONTH, 7 * DAY, DAY]);
    Ok(units.map(|(count, unit)| u64::from(count.unsigned_abs()) * unit).sum())
}

impl fmt::Display for TimeSpan {
    /// Uses the greatest unit up to days that loses nothing, so that it reads back as it is.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let seconds = self.0.as_secs();
        let days = (seconds / DAY <= MOST_DAYS).then_some((DAY, "d"));
        let mut units = days.into_iter().chain([(HOUR, "h"), (MINUTE, "min")]);
        let (unit, name) =
            units.find(|(unit, _)| seconds.is_multiple_of(*unit)).unwrap_or((1, "s"));
        write!(f, "{}{name}", seconds / unit)
    }
}

impl Serialize for TimeSpan {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl Serialize for RetentionSpan {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        TimeSpan(self.0).serialize(serializer)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn seconds(text: &str) -> Result<u64, &'static str> {
        text.parse().map(|TimeSpan(span)| span.as_secs())
    }

    #[test]
    fn spans_add_up_and_need_known_units() {
        assert_eq!(seconds("1w2d3h"), Ok((9 * 24 + 3) * 3600));
        assert_eq!(seconds("1h30min5s"), Ok(5405));
        assert_eq!(seconds("5s30min1h1h"), Ok(9005));
        assert_eq!(seconds("1y6mo"), Ok((366 + 6 * 31) * 86_400));
        for wrong in ["", "30", "d", "1x", "5ms", "1M", "-1d", "1é", "1.5h", "1d ", "1h30"] {
            assert_eq!(seconds(wrong), Err(MALFORMED), "{wrong}");
        }
        for wrong in ["99999999999y", "99999999999999999999s", "4294967295y1s"] {
            assert_eq!(seconds(wrong), Err(TOO_LONG), "{wrong}");
        }
    }

    #[test]
    fn a_bare_m_is_months_only_for_retention() {
        for text in ["30m", "1h30m", "1y6m", "6m1d", "0m"] {
            assert_eq!(seconds(text), Err(AMBIGUOUS_M), "{text}");
        }
        let kept = |text: &str| text.parse().map(|RetentionSpan(span)| span.as_secs());
        assert_eq!(kept("1y6m"), seconds("1y6mo"));
        assert_eq!((kept("2mo"), kept("2min")), (Ok(62 * 86_400), Ok(120)));
    }

    #[test]
    fn a_span_reads_back() {
        let shown = |seconds| TimeSpan(Duration::from_secs(seconds)).to_string();
        assert_eq!(
            [0, 90, 5400, 26 * HOUR, MONTH].map(shown),
            ["0d", "90s", "90min", "26h", "31d"]
        );
        for length in [0, 1, 59, 60, 3601, DAY + MINUTE, YEAR, LONGEST - 1, LONGEST] {
            assert_eq!(seconds(&shown(length)), Ok(length));
        }
        for length in [MOST_DAYS * DAY, (MOST_DAYS + 1) * DAY] {
            assert_eq!(seconds(&shown(length)), Ok(length));
        }
    }
}
