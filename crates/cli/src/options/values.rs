//! Sizes, rates, times and the like, as people write them.

use std::{
    fmt,
    num::NonZeroU64,
    str::FromStr,
    time::{Duration, SystemTime},
};

use bytesize::ByteSize;
use jiff::{
    Timestamp,
    civil::{DateTime, Time},
    tz::TimeZone,
};
use sealstore_server::{Compression, Schedule, Striping};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

/// Other tools take a bare rate as KiB, so a small one is surely not meant as bytes.
const SMALLEST_BARE_RATE: u64 = 100_000;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Size(pub ByteSize);

impl FromStr for Size {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        text.trim().parse().map(Self).map_err(|_| "write a size like 4096, 500kB or 2GiB")
    }
}

/// Bytes a second.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Rate(pub NonZeroU64);

impl FromStr for Rate {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let text = text.trim().trim_end_matches("/s");
        let has_unit = text.ends_with(char::is_alphabetic);
        let bytes = text.parse().ok().map(|Size(size)| size.as_u64());
        let bytes = bytes.filter(|&bytes| has_unit || bytes >= SMALLEST_BARE_RATE);
        let rate = bytes.and_then(NonZeroU64::new).map(Self);
        rate.ok_or("write bytes a second, above 0 and with a unit, like 500KiB or 5MB")
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Codec(pub Compression);

impl FromStr for Codec {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let codec = match text {
            "zstd" => Some(Compression::Zstd(3)),
            "lz4" => Some(Compression::Lz4),
            "none" => Some(Compression::None),
            _ => text.strip_prefix("zstd:").and_then(|it| it.parse().ok()).map(Compression::Zstd),
        };
        codec.map(Self).ok_or("choose from zstd, zstd:LEVEL, lz4 and none")
    }
}

/// A size, or `off`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Budget(pub Option<ByteSize>);

impl FromStr for Budget {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let size = (text != "off").then(|| text.parse().map(|Size(size)| size));
        size.transpose().map(Self).map_err(|_| "write a size like 500GB or 2TiB, or off")
    }
}

impl Serialize for Budget {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&self.0.map_or("off".into(), |size| exact(size.as_u64())))
    }
}

/// A rate, or `off`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct RateLimit(pub Option<NonZeroU64>);

impl FromStr for RateLimit {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let rate = (text != "off").then(|| text.parse().map(|Rate(rate)| rate)).transpose();
        rate.map(Self).map_err(|_| "write bytes a second with a unit, like 500KiB or 5MB, or off")
    }
}

impl Serialize for RateLimit {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        Budget(self.0.map(|rate| ByteSize(rate.get()))).serialize(serializer)
    }
}

/// A size in the greatest unit that loses nothing, so that it reads back as it is.
pub(crate) fn exact(bytes: u64) -> String {
    let units = ["K", "M", "G", "T"].into_iter().zip(1..5).flat_map(|(prefix, power)| {
        [(1000u64.pow(power), format!("{prefix}B")), (1024u64.pow(power), format!("{prefix}iB"))]
    });
    let mut fitting = units.filter(|(unit, _)| bytes >= *unit && bytes.is_multiple_of(*unit));
    fitting
        .next_back()
        .map_or(format!("{bytes}B"), |(unit, name)| format!("{}{name}", bytes / unit))
}

/// `K+M`, or `off`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Stripe(pub Striping);

impl FromStr for Stripe {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let on = text.split_once('+').and_then(|(containers, parity)| {
            Some(Striping::On {
                containers: containers.parse().ok()?,
                parity: parity.parse().ok()?,
            })
        });
        let striping = on.or((text == "off").then_some(Striping::Off));
        striping.map(Self).ok_or("write containers and parity objects like 10+2, or off")
    }
}

/// The config file spells these as the command line does.
macro_rules! deserialize_from_text {
    ($($name:ty),*) => {$(
        impl<'de> Deserialize<'de> for $name {
            fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                let value = toml::Value::deserialize(deserializer)?;
                let text = value.as_str().map_or_else(|| value.to_string(), Into::into);
                text.parse().map_err(de::Error::custom)
            }
        }
    )*};
}
deserialize_from_text!(Size, Rate, Codec, Span, Timetable, Budget, RateLimit, Stripe);

/// A length of time, as [`span`] reads it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Span(pub Duration);

impl FromStr for Span {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        span(text).map(Self)
    }
}

impl fmt::Display for Span {
    /// Rounds up to hours.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0.as_secs().div_ceil(3600) {
            hours if hours % 24 == 0 => write!(f, "{}d", hours / 24),
            hours => write!(f, "{hours}h"),
        }
    }
}

impl Serialize for Span {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

/// `off`, a time of day in UTC, or the span between runs.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Timetable(pub Option<Schedule>);

impl FromStr for Timetable {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let daily = text.parse::<Time>().ok().filter(|_| text.contains(':')).map(|time| {
            Schedule::new(
                Duration::from_secs(24 * 3600),
                time.duration_since(Time::midnight()).unsigned_abs(),
            )
        });
        let every = span(text).ok().filter(|every| !every.is_zero());
        match daily.or(every.map(|every| Schedule::new(every, Duration::ZERO))) {
            None if text != "off" => {
                Err("write a time of day in UTC like 03:30, a span like 6h, or off")
            }
            schedule => Ok(Self(schedule)),
        }
    }
}

/// An instant. Without an offset it is local time.
pub(crate) fn time(text: &str) -> Result<SystemTime, &'static str> {
    let local = || TimeZone::system().to_timestamp(text.parse::<DateTime>().ok()?).ok();
    let instant = match text.strip_prefix('@') {
        Some(seconds) => seconds.parse().ok().and_then(|it| Timestamp::from_second(it).ok()),
        None => text.parse().ok().or_else(local),
    };
    instant
        .and_then(|instant| instant.try_into().ok())
        .ok_or("write a time like 2025-03-31, '2025-03-31 14:00', 2025-03-31T14:00:00Z or @SECONDS")
}

/// A span such as `1y6m`. Months and years are as long as they can be, which errs on keeping more.
pub(crate) fn span(text: &str) -> Result<Duration, &'static str> {
    let hours = |part: &str| {
        let (count, unit) = part.split_at_checked(part.len().checked_sub(1)?)?;
        let units = [("h", 1), ("d", 24), ("w", 7 * 24), ("m", 31 * 24), ("y", 366 * 24)];
        let (_, hours) = units.into_iter().find(|(name, _)| *name == unit)?;
        Some(u64::from(count.parse::<u32>().ok()?) * hours)
    };
    let mut parts = text.split_inclusive(char::is_alphabetic);
    let total = parts.try_fold(0, |sum: u64, part| sum.checked_add(hours(part)? * 3600));
    total.filter(|_| !text.is_empty()).map(Duration::from_secs).ok_or(
        "write a span like 30d or 1y6m, of h (hours), d (days), w (weeks), m (months) and y (years)",
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spans_add_up_and_need_known_units() {
        assert_eq!(span("1w2d3h"), Ok(Duration::from_secs((9 * 24 + 3) * 3600)));
        for wrong in ["", "30", "d", "1x", "5min", "-1d", "1é", "99999999999y"] {
            assert!(span(wrong).is_err(), "{wrong}");
        }
    }

    #[test]
    fn a_timetable_is_a_time_of_day_or_a_span() {
        let hours = |text: &str| {
            let schedule = text.parse::<Timetable>().ok()?.0;
            Some(schedule.map(|it| [it.every, it.offset].map(|span| span.as_secs_f64() / 3600.0)))
        };
        assert_eq!(hours("03:30"), Some(Some([24.0, 3.5])));
        assert_eq!((hours("6h"), hours("off")), (Some(Some([6.0, 0.0])), Some(None)));
        assert_eq!(["12", "0h", "25:00", ""].map(hours), [None; 4]);
    }

    #[test]
    fn stripes_and_budgets_can_be_off() {
        let stripe = |text: &str| text.parse::<Stripe>().ok().map(|stripe| stripe.0);
        assert_eq!(stripe("10+2"), Some(Striping::On { containers: 10, parity: 2 }));
        assert_eq!(
            ["off", "10", "10+", "300+1"].map(stripe),
            [Some(Striping::Off), None, None, None]
        );
        let budget = |text: &str| text.parse::<Budget>().ok().map(|budget| budget.0);
        assert_eq!(
            ["2GiB", "off", "daily"].map(budget),
            [Some(Some(ByteSize::gib(2))), Some(None), None]
        );
    }

    #[test]
    fn an_exact_size_reads_back() {
        assert_eq!([0, 1001, 5 << 30, 3_000_000].map(exact), ["0B", "1001B", "5GiB", "3MB"]);
        for bytes in [0, 1, 1536, 1_024_000, 7 << 50, 123_456_789_012_345, u64::MAX] {
            assert_eq!(exact(bytes).parse::<Size>().map(|size| size.0.as_u64()), Ok(bytes));
        }
    }

    #[test]
    fn times_keep_their_offset() {
        let noon = Ok(SystemTime::UNIX_EPOCH + Duration::from_secs(12 * 3600));
        for text in ["1970-01-01T12:00:00Z", "1970-01-01 14:00+02:00", "@43200"] {
            assert_eq!(time(text), noon, "{text}");
        }
        assert_eq!(time("2024-02-29"), time("2024-02-29 00:00"));
        assert!(time("2024-02-29").is_ok());
        assert!(time("01/02/2024").is_err() && time("2023-02-29").is_err());
    }

    #[test]
    fn a_small_rate_needs_its_unit() {
        let rate = |text: &str| text.parse::<Rate>().ok().map(|rate| rate.0.get());
        assert_eq!(rate("2MiB/s"), Some(2 << 20));
        assert_eq!(rate("1000000"), Some(1_000_000));
        assert_eq!((rate("1024"), rate("0MB"), rate("fast")), (None, None, None));
    }
}
