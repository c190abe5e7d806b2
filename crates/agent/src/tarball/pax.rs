//! The records of a pax extended header.

use crate::Timestamp;
use crate::entry::NANOS_PER_SECOND;

pub(super) const XATTR_PREFIX: &[u8] = b"SCHILY.xattr.";

#[derive(Clone, Default)]
pub(super) struct Records(pub Vec<(Vec<u8>, Vec<u8>)>);

impl Records {
    pub(super) fn add(&mut self, key: impl Into<Vec<u8>>, value: impl Into<Vec<u8>>) {
        self.0.push((key.into(), value.into()));
    }

    /// The last value of `key`.
    pub(super) fn get(&self, key: &str) -> Option<&[u8]> {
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

/// An attribute's name as part of a key, escaped as GNU tar does.
pub(super) fn encode_name(name: &[u8]) -> Vec<u8> {
    let escaped = name.iter().flat_map(|byte| match byte {
        b'%' => b"%25",
        b'=' => b"%3D",
        other => std::slice::from_ref(other),
    });
    XATTR_PREFIX.iter().chain(escaped).copied().collect()
}

pub(super) fn decode_name(mut key: &[u8]) -> Vec<u8> {
    let mut name = Vec::new();
    loop {
        let (byte, rest) = match key {
            [b'%', b'2', b'5', rest @ ..] => (b'%', rest),
            [b'%', b'3', b'D', rest @ ..] => (b'=', rest),
            [byte, rest @ ..] => (*byte, rest),
            [] => return name,
        };
        name.push(byte);
        key = rest;
    }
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
