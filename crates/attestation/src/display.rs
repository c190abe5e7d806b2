//! Formats dates and lists for messages.

use std::time::{SystemTime, UNIX_EPOCH};

use x509_cert::der::DateTime;

/// Writes a time as RFC 3339 does.
pub(crate) fn show_date(time: SystemTime) -> String {
    let since = time.duration_since(UNIX_EPOCH).ok();
    let date = since.and_then(|since| DateTime::from_unix_duration(since).ok());
    date.map_or_else(|| "an impossible date".to_owned(), |date| date.to_string())
}

pub(crate) fn list(advisories: &[String]) -> String {
    if advisories.is_empty() { "none".to_owned() } else { advisories.join(", ") }
}
