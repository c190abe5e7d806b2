//! Points in time, such as `2025-03-31 14:00`, `yesterday` and `7d`.

use std::time::SystemTime;

use jiff::{
    Span, Timestamp, ZonedDateTime,
    civil::{DateTime, Time},
    tz::TimeZone,
};

use super::{AMBIGUOUS_M, TimeSpan};

const MALFORMED: &str = "write a time like 2025-03-31, '2025-03-31 14:00', 2025-03-31T14:00:00Z, \
    yesterday, 'today 06:00', 7d (that long ago) or @SECONDS";

/// An instant. Without an offset or a zone it is local time.
pub(crate) fn time(text: &str) -> Result<SystemTime, &'static str> {
    let instant = parse(text.trim(), Timestamp::now(), &TimeZone::system())?;
    instant.try_into().map_err(|_| MALFORMED)
}

fn parse(text: &str, now: Timestamp, zone: &TimeZone) -> Result<Timestamp, &'static str> {
    match absolute(text, zone) {
        Some(instant) => Ok(instant),
        None => {
            let text = text.to_ascii_lowercase();
            on_named_day(&text, now, zone).map_or_else(|| ago(&text, now, zone), Ok)
        }
    }
}

fn absolute(text: &str, zone: &TimeZone) -> Option<Timestamp> {
    let local = || zone.to_timestamp(text.parse::<DateTime>().ok()?).ok();
    let zoned = || text.parse::<ZonedDateTime>().ok().map(|time| time.timestamp());
    match text.strip_prefix('@') {
        Some(seconds) => Timestamp::from_second(seconds.parse().ok()?).ok(),
        None => text.parse().ok().or_else(|| if text.contains('[') { zoned() } else { local() }),
    }
}

/// `now`, or `today` or `yesterday` with or without a time of day. Like a date, a day alone means
/// its start.
fn on_named_day(text: &str, now: Timestamp, zone: &TimeZone) -> Option<Timestamp> {
    let (day, clock) = text.split_once(' ').unwrap_or((text, "00:00"));
    let today = zone.to_datetime(now).date();
    let date = match day {
        "now" if text == day => return Some(now),
        "today" => today,
        "yesterday" => today.yesterday().ok()?,
        _ => return None,
    };
    let clock = clock.trim();
    let clock = Time::strptime("%H:%M", clock).or_else(|_| Time::strptime("%H:%M:%S", clock));
    zone.to_timestamp(date.to_datetime(clock.ok()?)).ok()
}

/// A span back from now, such as `7d` or `2 weeks ago`. Months and years go by the calendar.
fn ago(text: &str, now: Timestamp, zone: &TimeZone) -> Result<Timestamp, &'static str> {
    let terms: String = text.strip_suffix("ago").unwrap_or(text).split_whitespace().collect();
    // A span's own rules refuse signs, fractions and a bare `m`, all of which jiff would take.
    terms.parse::<TimeSpan>().map_err(|why| if why == AMBIGUOUS_M { why } else { MALFORMED })?;
    let span: Span = terms.parse().map_err(|_| MALFORMED)?;
    let then = ZonedDateTime::new(now, zone.clone()).checked_sub(span).map_err(|_| MALFORMED)?;
    Ok(then.timestamp())
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn times_keep_their_offset() {
        let noon = Ok(SystemTime::UNIX_EPOCH + Duration::from_secs(12 * 3600));
        for text in
            ["1970-01-01T12:00:00Z", "1970-01-01 14:00+02:00", "1970-01-01 15:00[+03:00]", "@43200"]
        {
            assert_eq!(time(text), noon, "{text}");
        }
        assert_eq!(time("2024-02-29"), time("2024-02-29 00:00"));
        assert!(time("2024-02-29").is_ok());
        assert!(time("01/02/2024").is_err() && time("2023-02-29").is_err());
    }

    #[test]
    fn relative_times_go_by_the_local_calendar() -> Result<(), jiff::Error> {
        // It is half past one on the 31st in this zone.
        let (now, zone) = ("2025-03-30T23:30:00Z".parse()?, TimeZone::fixed(jiff::tz::offset(2)));
        let cases = [
            ("now", "2025-03-31 01:30"),
            ("today", "2025-03-31 00:00"),
            ("Yesterday", "2025-03-30 00:00"),
            ("yesterday 14:05", "2025-03-30 14:05"),
            ("7d", "2025-03-24 01:30"),
            ("1d12h", "2025-03-29 13:30"),
            ("2 weeks ago", "2025-03-17 01:30"),
            ("90min", "2025-03-31 00:00"),
            ("1mo", "2025-02-28 01:30"),
        ];
        for (relative, meant) in cases {
            assert_eq!(parse(relative, now, &zone).ok(), absolute(meant, &zone), "{relative}");
        }
        assert_eq!(parse("6m", now, &zone), Err(AMBIGUOUS_M));
        for wrong in ["", "7", "-7d", "ago", "tomorrow", "today 25:00", "now 1", "99999y"] {
            assert_eq!(parse(wrong, now, &zone), Err(MALFORMED), "{wrong}");
        }
        Ok(())
    }
}
