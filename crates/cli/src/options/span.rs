//! Lengths of time, such as `90min` and `1y6mo`.

use std::{fmt, str::FromStr, time::Duration};

use serde::{Serialize, Serializer};

const MINUTE: u64 = 60;
const HOUR: u64 = 60 * MINUTE;
const DAY: u64 = 24 * HOUR;
// Months and years are as long as they can be, which errs on keeping more.
const MONTH: u64 = 31 * DAY;
const YEAR: u64 = 366 * DAY;
/// Any date plus this many seconds still fits in the 63 bits that times have.
const LONGEST: u64 = u32::MAX as u64 * YEAR;

pub(super) const AMBIGUOUS_M: &str =
    "`m` could mean minutes or months; write `min` for minutes or `mo` for months";
const MALFORMED: &str = "write a span like 90min, 30d or 1y6mo, of s (seconds), min (minutes), \
    h (hours), d (days), w (weeks), mo (months) and y (years)";
const TOO_LONG: &str = "that span is too long; write a shorter one";

/// A length of time. A bare `m` is refused, since either guess at it is wrong 44,640-fold.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Span(pub Duration);

/// How long snapshots are kept. Here a bare `m` is months, as in other backup programs.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct RetentionSpan(pub Duration);

impl FromStr for Span {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        parse(text, Err(AMBIGUOUS_M)).map(Self)
    }
}

impl FromStr for RetentionSpan {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        parse(text, Ok(MONTH)).map(Self)
    }
}

/// Adds up counts, each with its unit. `bare_m` is the seconds in an `m`, or why it has none.
fn parse(mut text: &str, bare_m: Result<u64, &'static str>) -> Result<Duration, &'static str> {
    let mut total: u64 = 0;
    loop {
        let (count, rest) = split_while(text, |c| c.is_ascii_digit());
        let (unit, rest) = split_while(rest, |c| !c.is_ascii_digit());
        let unit = match unit {
            _ if count.is_empty() => return Err(MALFORMED),
            "s" => 1,
            "min" => MINUTE,
            "h" => HOUR,
            "d" => DAY,
            "w" => 7 * DAY,
            "mo" => MONTH,
            "m" => bare_m?,
            "y" => YEAR,
            _ => return Err(MALFORMED),
        };
        let seconds = count.parse::<u64>().ok().and_then(|count| count.checked_mul(unit));
        let sum = seconds.and_then(|seconds| total.checked_add(seconds));
        total = sum.filter(|&sum| sum <= LONGEST).ok_or(TOO_LONG)?;
        if rest.is_empty() {
            return Ok(Duration::from_secs(total));
        }
        text = rest;
    }
}

fn split_while(text: &str, belongs: impl Fn(char) -> bool) -> (&str, &str) {
    text.split_at(text.find(|c| !belongs(c)).unwrap_or(text.len()))
}

impl fmt::Display for Span {
    /// Uses the greatest unit up to days that loses nothing, so that it reads back as it is.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let seconds = self.0.as_secs();
        let mut units = [(DAY, "d"), (HOUR, "h"), (MINUTE, "min")].into_iter();
        let (unit, name) =
            units.find(|(unit, _)| seconds.is_multiple_of(*unit)).unwrap_or((1, "s"));
        write!(f, "{}{name}", seconds / unit)
    }
}

impl Serialize for Span {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl Serialize for RetentionSpan {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        Span(self.0).serialize(serializer)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn seconds(text: &str) -> Result<u64, &'static str> {
        text.parse().map(|Span(span)| span.as_secs())
    }

    #[test]
    fn spans_add_up_and_need_known_units() {
        assert_eq!(seconds("1w2d3h"), Ok((9 * 24 + 3) * 3600));
        assert_eq!(seconds("1h30min5s"), Ok(5405));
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
        let shown = |seconds| Span(Duration::from_secs(seconds)).to_string();
        assert_eq!(
            [0, 90, 5400, 26 * HOUR, MONTH].map(shown),
            ["0d", "90s", "90min", "26h", "31d"]
        );
        for length in [0, 1, 59, 60, 3601, DAY + MINUTE, YEAR, LONGEST - 1, LONGEST] {
            assert_eq!(seconds(&shown(length)), Ok(length));
        }
    }
}
