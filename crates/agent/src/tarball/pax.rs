//! The records of a pax extended header.

use crate::Timestamp;
use crate::entry::NANOS_PER_SECOND;

pub(super) const XATTR_PREFIX: &[u8] = b"SCHILY.xattr.";

#[derive(Clone, Default)]
pub(super) struct Records(Vec<(Vec<u8>, Vec<u8>)>);

impl Records {
    pub(super) fn add(&mut self, key: impl Into<Vec<u8>>, value: impl Into<Vec<u8>>) {
        self.0.push((key.into(), value.into()));
    }

    pub(super) fn append(&mut self, later: Self) {
        self.0.extend(later.0);
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (&[u8], &[u8])> {
        self.0.iter().map(|(key, value)| (&key[..], &value[..]))
    }

    /// The value of `key`. An empty one takes back those before it.
    pub(super) fn get(&self, key: &str) -> Option<&[u8]> {
        self.last(key).filter(|value| !value.is_empty())
    }

    /// The last value of `key`, even if it is empty.
    pub(super) fn last(&self, key: &str) -> Option<&[u8]> {
        self.0.iter().rev().find(|(found, _)| found == key.as_bytes()).map(|(_, value)| &value[..])
    }

    /// Adds the records in `bytes`, each of which is `LENGTH KEY=VALUE\n`.
    pub(super) fn parse(&mut self, mut bytes: &[u8]) -> Option<()> {
        while bytes.first().is_some_and(|&byte| byte != 0) {
            let space = bytes.iter().position(|&byte| byte == b' ')?;
            let record = bytes.split_off(..usize::try_from(number(&bytes[..space])?).ok()?)?;
            let record = record.get(space + 1..)?.strip_suffix(b"\n")?;
            let equals = record.iter().position(|&byte| byte == b'=')?;
            self.add(&record[..equals], &record[equals + 1..]);
        }
        Some(())
    }

    pub(super) fn encode(&self) -> Vec<u8> {
        let mut out = Vec::new();
        for (key, value) in &self.0 {
            // The length counts its own digits.
            let rest = key.len() + value.len() + 3;
            let digits = |len: usize| len.ilog10() as usize + 1;
            let len = rest + digits(rest + digits(rest));
            out.extend([len.to_string().as_bytes(), b" ", key, b"=", value, b"\n"].concat());
        }
        out
    }
}

pub(super) fn number(text: &[u8]) -> Option<u64> {
    str::from_utf8(text).ok()?.parse().ok()
}

pub(super) fn parse_time(text: &[u8]) -> Option<Timestamp> {
    let text = str::from_utf8(text).ok()?;
    let (whole, fraction) = text.split_once('.').unwrap_or((text, ""));
    let nanos: u32 = format!("{fraction:0<9.9}").parse().ok()?;
    let whole = i128::from(whole.parse::<i64>().ok()?).abs() * i128::from(NANOS_PER_SECOND);
    Timestamp::from_nanos((whole + i128::from(nanos)) * if text.starts_with('-') { -1 } else { 1 })
}

pub(super) fn format_time(time: Timestamp) -> String {
    let (nanos, second) = (time.as_nanos().abs(), i128::from(NANOS_PER_SECOND));
    format!("{}{}.{:09}", if time.seconds < 0 { "-" } else { "" }, nanos / second, nanos % second)
}

/// Whether GNU tar escapes this byte in the name of an attribute.
pub(super) fn is_escaped(byte: u8) -> bool {
    matches!(byte, b'%' | b'=')
}

/// An attribute's name as part of a key, escaped as GNU tar does.
pub(super) fn encode_name(name: &[u8]) -> Vec<u8> {
    let mut key = XATTR_PREFIX.to_vec();
    for &byte in name {
        match is_escaped(byte) {
            true => key.extend(format!("%{byte:02X}").bytes()),
            false => key.push(byte),
        }
    }
    key
}

/// Replaces each `%XX` that stands for a byte which the writer escapes.
pub(super) fn decode_name(mut key: &[u8], is_escaped: fn(u8) -> bool) -> Vec<u8> {
    let digit = |byte: &u8| char::from(*byte).to_digit(16);
    let mut name = Vec::new();
    while let [first, rest @ ..] = key {
        let escaped = match key {
            [b'%', high, low, ..] => digit(high).zip(digit(low)).map(|(a, b)| (a << 4 | b) as u8),
            _ => None,
        };
        let escaped = escaped.filter(|&byte| is_escaped(byte));
        name.push(escaped.unwrap_or(*first));
        key = if escaped.is_some() { &rest[2..] } else { rest };
    }
    name
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn records_of_every_length_come_back() {
        let mut records = Records::default();
        (0..1100).for_each(|len| records.add("k", vec![b'\n'; len]));
        let mut parsed = Records::default();
        parsed.parse(&records.encode()).unwrap();
        assert!(parsed.0 == records.0);
        for bad in ["0 ", "1 a", "99 a=b\n", "5 ab\n", "x"] {
            assert_eq!(Records::default().parse(bad.as_bytes()), None, "{bad:?}");
        }
    }

    #[test]
    fn times_before_1970_count_their_fraction_backwards() {
        let time = Timestamp { seconds: -1, nanos: 750_000_000 };
        assert_eq!(parse_time(b"-0.25"), Some(time));
        assert_eq!(format_time(time), "-0.250000000");
        assert_eq!(parse_time(b"5.1234567891"), Some(Timestamp { seconds: 5, nanos: 123_456_789 }));
    }
}
