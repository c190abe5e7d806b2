//! Turns restic's record of one file into an entry.
//!
//! `rustic_core` has a type for these records too, but a restore needs them more exactly. Its times
//! end before restic's do, and it takes a name that it cannot unescape as it stands.

use std::borrow::Cow;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use jiff::civil::date;
use jiff::fmt::temporal::Pieces;
use rustic_core::Id;
use serde::Deserialize;
use serde::de::IgnoredAny;

use crate::{Device, Entry, Kind, Timestamp, TreePath, Xattr, escape};

/// Go's bits for setuid, setgid and sticky, each with the one that Linux has for it.
const SPECIAL_MODES: [(u32, u32); 3] = [(1 << 23, 0o4000), (1 << 22, 0o2000), (1 << 20, 0o1000)];

#[derive(Deserialize)]
struct Tree {
    nodes: Option<Vec<Node>>,
}

/// restic leaves out what is zero or empty, and other programs write `null` there.
#[derive(Deserialize)]
pub(super) struct Node {
    name: String,
    #[serde(rename = "type")]
    kind: String,
    mode: Option<u32>,
    mtime: Option<String>,
    uid: Option<u32>,
    gid: Option<u32>,
    user: Option<String>,
    group: Option<String>,
    pub inode: Option<u64>,
    /// The file system that the inode is on.
    pub device_id: Option<u64>,
    pub links: Option<u64>,
    pub size: Option<u64>,
    linktarget: Option<String>,
    /// The target in Base64, if it is not UTF-8.
    linktarget_raw: Option<String>,
    extended_attributes: Option<Vec<Attribute>>,
    /// What only Windows has, such as a security descriptor.
    pub generic_attributes: Option<IgnoredAny>,
    device: Option<u64>,
    pub content: Option<Vec<Id>>,
    pub subtree: Option<Id>,
}

#[derive(Deserialize)]
struct Attribute {
    name: String,
    value: Option<String>,
}

/// A tree's nodes with their names, last first.
pub(super) type Nodes = Vec<(Vec<u8>, Node)>;

/// Sockets are left out, as restic restores none.
pub(super) fn parse_tree(json: &[u8]) -> Option<Nodes> {
    let nodes = serde_json::from_slice::<Tree>(json).ok()?.nodes.into_iter().flatten();
    let named =
        nodes.filter(|node| node.kind != "socket").map(|node| Some((unquote(&node.name)?, node)));
    let mut nodes: Vec<_> = named.collect::<Option<_>>()?;
    nodes.sort_by(|(a, _), (b, _)| a.cmp(b));
    nodes.reverse();
    Some(nodes)
}

impl Node {
    /// The entry, as yet without a size or content, or else the reason why there can be none.
    pub(super) fn entry(&self, path: TreePath) -> Result<Entry, Cow<'static, str>> {
        const MALFORMED: &str = "restic's record of it is malformed";
        let decoded = |text: &str| STANDARD.decode(text).map_err(|_| MALFORMED);
        let number = self.device.unwrap_or_default();
        let device = Device { major: rustix::fs::major(number), minor: rustix::fs::minor(number) };
        let kind = match &self.kind[..] {
            "file" => Kind::File,
            "dir" => Kind::Directory,
            "symlink" => Kind::Symlink(match &self.linktarget_raw {
                Some(raw) => decoded(raw)?,
                None => self.linktarget.clone().ok_or(MALFORMED)?.into(),
            }),
            "fifo" => Kind::Fifo,
            "chardev" => Kind::CharDevice(device),
            "dev" => Kind::BlockDevice(device),
            other => return Err(format!("its type '{}' is unknown", escape(other)).into()),
        };
        let go_mode = self.mode.unwrap_or_default();
        let special = SPECIAL_MODES.iter().filter(|(bit, _)| go_mode & bit != 0);
        let mut entry = Entry::new(path, kind, special.fold(go_mode & 0o777, |all, it| all | it.1));
        (entry.uid, entry.gid) = (self.uid.unwrap_or_default(), self.gid.unwrap_or_default());
        [entry.user, entry.group] = [&self.user, &self.group]
            .map(|name| name.as_deref().filter(|name| !name.is_empty()).map(Into::into));
        if let Some(mtime) = &self.mtime {
            entry.mtime = parse_time(mtime).ok_or(MALFORMED)?;
        }
        for Attribute { name, value } in self.extended_attributes.iter().flatten() {
            let value = decoded(value.as_deref().unwrap_or_default())?;
            entry.xattrs.push(Xattr { name: name.clone().into(), value });
        }
        entry.xattrs.sort();
        Ok(entry)
    }
}

/// Reads RFC 3339. A `jiff::Timestamp` would not do, since it lacks the last day of the year 9999.
pub(super) fn parse_time(text: &str) -> Option<Timestamp> {
    let pieces = Pieces::parse(text).ok()?;
    let local = pieces.date().to_datetime(pieces.time()?);
    let since_1970 = local.duration_since(date(1970, 1, 1).at(0, 0, 0, 0));
    let offset = pieces.to_numeric_offset()?.duration_since(jiff::tz::Offset::UTC);
    Timestamp::from_nanos(since_1970.as_nanos() - offset.as_nanos())
}

/// Undoes the escapes of a string in Go, which is how restic keeps any bytes as a name.
fn unquote(text: &str) -> Option<Vec<u8>> {
    let (mut name, mut rest) = (Vec::with_capacity(text.len()), text);
    while let Some((plain, escaped)) = rest.split_once('\\') {
        name.extend(plain.as_bytes());
        let (letter, after) = escaped.split_at_checked(1)?;
        rest = after;
        let mut number = |digits| {
            let (hex, after) = rest.split_at_checked(digits)?;
            rest = after;
            u32::from_str_radix(hex, 16).ok()
        };
        let character = match letter {
            "x" => {
                name.push(number(2)? as u8);
                continue;
            }
            "u" => char::from_u32(number(4)?)?,
            "U" => char::from_u32(number(8)?)?,
            "a" => '\x07',
            "b" => '\x08',
            "t" => '\t',
            "n" => '\n',
            "v" => '\x0b',
            "f" => '\x0c',
            "r" => '\r',
            "\"" => '"',
            "\\" => '\\',
            _ => return None,
        };
        name.extend(character.encode_utf8(&mut [0; 4]).as_bytes());
    }
    name.extend(rest.as_bytes());
    Some(name)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_are_unescaped_as_go_does() {
        let name = unquote(r#"é\xff\u00a0\U000e0001\a\b\t\n\v\f\r\"\\x"#).unwrap();
        assert_eq!(name, b"\xc3\xa9\xff\xc2\xa0\xf3\xa0\x80\x81\x07\x08\t\n\x0b\x0c\r\"\\x");
        for malformed in [r"\", r"\q", r"\x1", r"\xé", r"\é", r"\ud800"] {
            assert_eq!(unquote(malformed), None, "{malformed}");
        }
    }

    #[test]
    fn times_keep_their_nanoseconds_over_all_of_restics_years() {
        for (text, seconds, nanos) in [
            ("1970-01-01T01:00:01.000000002+01:00", 1, 2),
            ("1969-12-31T23:59:59.25Z", -1, 250_000_000),
            ("0001-01-01T00:00:00Z", -62_135_596_800, 0),
            ("9999-12-31T23:59:59-00:30", 253_402_302_599, 0),
        ] {
            assert_eq!(parse_time(text), Some(Timestamp { seconds, nanos }), "{text}");
        }
    }
}
