//! Sizes, rates, times and the like, as people write them.

mod instant;

use std::{num::NonZeroU64, path::PathBuf, str::FromStr, time::Duration};

use bytesize::ByteSize;
use jiff::civil::Time;
use sealstore_server::{Compression, Schedule, Striping};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

pub(crate) use self::instant::time;
use super::span::AMBIGUOUS_M;
pub(crate) use super::span::{RetentionSpan, TimeSpan};

/// Other tools read a rate without a unit as KiB, so a small one is unlikely to mean bytes.
const SMALLEST_BARE_RATE: u64 = 100_000;
const DAY: Duration = Duration::from_secs(24 * 3600);

#[derive(Clone, Copy, Debug)]
pub(crate) struct Size(pub ByteSize);

impl FromStr for Size {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let text = text.trim();
        let size: ByteSize = text.parse().map_err(|_| "write a size like 4096, 500kB or 2GiB")?;
        // `ByteSize` saturates instead of failing when a size overflows.
        if size.as_u64() == u64::MAX && text.trim_end_matches('B').parse() != Ok(u64::MAX) {
            return Err("that is too large; write a size below 16EiB");
        }
        Ok(Self(size))
    }
}

/// Bytes a second.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Rate(pub NonZeroU64);

impl FromStr for Rate {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let text = text.trim().trim_end_matches("/s");
        if text.ends_with('b') && text.contains(char::is_uppercase) {
            return Err("a small b may mean bits; write bytes a second, like 500KiB or 5MB");
        }
        let has_unit = text.ends_with(char::is_alphabetic);
        let bytes = text.parse().ok().map(|Size(size)| size.as_u64());
        let bytes = bytes.filter(|&bytes| has_unit || bytes >= SMALLEST_BARE_RATE);
        let rate = bytes.and_then(NonZeroU64::new).map(Self);
        rate.ok_or("write bytes a second, above 0 and with a unit, like 500KiB or 5MB")
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct CompressionArg(pub Compression);

impl FromStr for CompressionArg {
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
pub(crate) struct SizeLimit(pub Option<ByteSize>);

impl FromStr for SizeLimit {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let size = (text != "off").then(|| text.parse().map(|Size(size)| size));
        size.transpose().map(Self).map_err(|_| "write a size like 500GB or 2TiB, or off")
    }
}

impl Serialize for SizeLimit {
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
        rate.map(Self)
            .map_err(|_| "write bytes (not bits) a second with a unit, like 500KiB or 5MB, or off")
    }
}

impl Serialize for RateLimit {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        SizeLimit(self.0.map(|rate| ByteSize(rate.get()))).serialize(serializer)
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
pub(crate) struct StripeArg(pub Striping);

impl FromStr for StripeArg {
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
deserialize_from_text!(
    Size,
    Rate,
    CompressionArg,
    TimeSpan,
    RetentionSpan,
    ScheduleArg,
    SizeLimit,
    RateLimit,
    StripeArg
);

/// `off`, a time of day in UTC, or the span between runs.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ScheduleArg(pub Option<Schedule>);

impl FromStr for ScheduleArg {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        if text == "off" {
            return Ok(Self(None));
        }
        // jiff's general parser would accept an offset from UTC and ignore it, so the format is
        // fixed.
        let daily = Time::strptime("%H:%M", text).or_else(|_| Time::strptime("%H:%M:%S", text));
        let (every, offset) = match (daily, text.parse()) {
            (Ok(time), _) => (DAY, time.duration_since(Time::midnight()).unsigned_abs()),
            (_, Ok(TimeSpan(every))) if !every.is_zero() => (every, Duration::ZERO),
            (_, Err(AMBIGUOUS_M)) => return Err(AMBIGUOUS_M),
            _ => return Err("write a time of day in UTC like 03:30, a span like 6h, or off"),
        };
        Ok(Self(Some(Schedule::new(every, offset))))
    }
}

/// A whole percentage, with or without its sign.
pub(crate) fn whole_percent(text: &str) -> Result<u8, &'static str> {
    let percent = text.strip_suffix('%').unwrap_or(text).parse().ok();
    percent.filter(|&percent| percent <= 100).ok_or("write a whole percentage, such as 10")
}

/// Checks a path that a command will write to. It refuses one that scp or rsync would take for
/// another machine, unless its colons belong to a time of day.
pub(crate) fn local_target(path: PathBuf) -> Result<PathBuf, &'static str> {
    let bytes = path.as_os_str().as_encoded_bytes();
    let first = bytes.split(|&byte| byte == b'/').next().unwrap_or_default();
    let is_in_time = |at: usize| {
        let is_digit =
            |at: Option<usize>| at.and_then(|at| first.get(at)).is_some_and(u8::is_ascii_digit);
        [at.checked_sub(2), at.checked_sub(1), Some(at + 1), Some(at + 2)].into_iter().all(is_digit)
    };
    let has_host = first.iter().enumerate().any(|(at, &byte)| byte == b':' && !is_in_time(at));
    if has_host || first.starts_with(br"\\") {
        return Err(
            "it looks like a remote address, and only local paths are supported; mount the \
            remote folder, or pipe `export` there; for a local path of that name, put ./ before it",
        );
    }
    Ok(path)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_timetable_is_a_time_of_day_or_a_span() {
        let hours = |text: &str| {
            let schedule = text.parse::<ScheduleArg>().ok()?.0;
            Some(schedule.map(|it| [it.every, it.offset].map(|span| span.as_secs_f64() / 3600.0)))
        };
        assert_eq!(hours("03:30"), Some(Some([24.0, 3.5])));
        assert_eq!((hours("6h"), hours("off")), (Some(Some([6.0, 0.0])), Some(None)));
        assert_eq!(hours("30min"), Some(Some([0.5, 0.0])));
        for wrong in ["12", "0h", "25:00", "", "30m", "03:30+02:00", "2025-03-31T03:30"] {
            assert_eq!(hours(wrong), None, "{wrong}");
        }
    }

    #[test]
    fn stripes_and_budgets_can_be_off() {
        let stripe = |text: &str| text.parse::<StripeArg>().ok().map(|stripe| stripe.0);
        assert_eq!(stripe("10+2"), Some(Striping::On { containers: 10, parity: 2 }));
        assert_eq!(
            ["off", "10", "10+", "300+1"].map(stripe),
            [Some(Striping::Off), None, None, None]
        );
        let budget = |text: &str| text.parse::<SizeLimit>().ok().map(|budget| budget.0);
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
    fn a_size_that_overflows_is_refused() {
        for wrong in ["16EiB", "18446744073709551616B", "99999999999TB", "99.5EB"] {
            assert!(wrong.parse::<Size>().is_err(), "{wrong}");
        }
    }

    #[test]
    fn a_small_rate_needs_its_unit() {
        let rate = |text: &str| text.parse::<Rate>().ok().map(|rate| rate.0.get());
        assert_eq!(rate("2MiB/s"), Some(2 << 20));
        assert_eq!(rate("1000000"), Some(1_000_000));
        assert_eq!((rate("1024"), rate("0MB"), rate("fast")), (None, None, None));
        assert_eq!(
            ["100Mb", "1Gb/s", "100Mbit", "5mb"].map(rate),
            [None, None, None, Some(5_000_000)]
        );
    }
}
