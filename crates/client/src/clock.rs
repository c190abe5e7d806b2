//! Converts times to and from the wire, and compares the server's clock with this machine's.

use std::{
    fmt,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use sealstore_proto::limits::{CLOCK_TOLERANCE_SECONDS, SNAPSHOT_TIMES};

/// The server's clock is over 15 minutes from this machine's. It displays as a sentence.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ClockSkew {
    /// How far apart they are.
    pub distance: Duration,
    /// Whether the server's is the one that is ahead.
    pub is_ahead: bool,
}

impl ClockSkew {
    /// Compares `server`, a fresh reading of the server's clock in seconds since 1970, with this
    /// machine's clock. Returns `None` if they are close enough.
    pub(crate) fn of(server: i64) -> Option<Self> {
        let own = unix_seconds(SystemTime::now());
        let distance = Duration::from_secs(server.abs_diff(own));
        (distance.as_secs() > CLOCK_TOLERANCE_SECONDS)
            .then_some(Self { distance, is_ahead: server > own })
    }
}

impl fmt::Display for ClockSkew {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let rounded = |unit: u64| self.distance.as_secs().saturating_add(unit / 2) / unit;
        let (count, unit) = match rounded(60) {
            minutes @ ..120 => (minutes, "minutes"),
            ..2880 => (rounded(3600), "hours"),
            _ => (rounded(24 * 3600), "days"),
        };
        let side = if self.is_ahead { "ahead of" } else { "behind" };
        write!(f, "the server's clock is {count} {unit} {side} this machine's")
    }
}

pub(crate) fn unix_seconds(time: SystemTime) -> i64 {
    let seconds = |distance: Duration| i64::try_from(distance.as_secs()).unwrap_or(i64::MAX);
    time.duration_since(UNIX_EPOCH).map_or_else(|earlier| -seconds(earlier.duration()), seconds)
}

/// Converts a time that the server sent. The host is not trusted, so the value is clamped to a
/// range that cannot overflow.
pub(crate) fn server_time(seconds: i64) -> SystemTime {
    let seconds = seconds.clamp(0, *SNAPSHOT_TIMES.end()).unsigned_abs();
    UNIX_EPOCH + Duration::from_secs(seconds)
}
