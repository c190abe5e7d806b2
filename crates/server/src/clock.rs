//! The wall clock.

use std::time::{SystemTime, UNIX_EPOCH};

/// The seconds since 1970. The core has no clock of its own, so the host passes this in.
pub(crate) fn unix_time() -> i64 {
    SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |since| since.as_secs() as i64)
}
