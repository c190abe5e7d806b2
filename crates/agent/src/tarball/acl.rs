//! POSIX ACLs, as the text that tar programs write and as the attribute that Linux keeps.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::disk::accounts::Accounts;

pub(super) const ACCESS_KEY: &str = "SCHILY.acl.access";
pub(super) const DEFAULT_KEY: &str = "SCHILY.acl.default";

const ATTRIBUTE_VERSION: [u8; 4] = 2u32.to_le_bytes();
/// The id in an entry that names nobody.
const NO_ID: u32 = u32::MAX;
/// No more entries fit into an attribute.
const MAX_ENTRIES: usize = 8191;

/// Whom an entry is for. They sort in the order that Linux requires.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Who {
    Owner,
    User(u32),
    OwningGroup,
    Group(u32),
    Mask,
    Other,
}

/// Each entry's rights, as three bits. The owner, the owning group and others always have an entry.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Acl(BTreeMap<Who, u32>);

impl Acl {
    /// Reads the value of an attribute.
    pub(super) fn decode(value: &[u8]) -> Option<Self> {
        let (entries, []) = value.strip_prefix(&ATTRIBUTE_VERSION)?.as_chunks() else {
            return None;
        };
        if entries.len() > MAX_ENTRIES {
            return None;
        }
        let entry = |&[tag, _, rights, _, a, b, c, d]: &[u8; 8]| {
            let id = u32::from_le_bytes([a, b, c, d]);
            let who = match tag {
                0x01 => Who::Owner,
                0x02 => Who::User(id),
                0x04 => Who::OwningGroup,
                0x08 => Who::Group(id),
                0x10 => Who::Mask,
                0x20 => Who::Other,
                _ => return None,
            };
            Some((who, u32::from(rights & 7)))
        };
        Self::checked(entries.iter().map(entry).collect::<Option<_>>()?)
    }

    pub(super) fn encode(&self) -> Vec<u8> {
        let entries = self.0.iter().flat_map(|(who, rights)| {
            let (tag, id) = match *who {
                Who::Owner => (0x01, NO_ID),
                Who::User(id) => (0x02, id),
                Who::OwningGroup => (0x04, NO_ID),
                Who::Group(id) => (0x08, id),
                Who::Mask => (0x10, NO_ID),
                Who::Other => (0x20, NO_ID),
            };
            [tag | rights << 16, id]
        });
        ATTRIBUTE_VERSION.into_iter().chain(entries.flat_map(u32::to_le_bytes)).collect()
    }

    /// Reads text, and also returns the names that have no number. Their entries are left out in a
    /// way that gives nobody more rights. If a mask is missing, the group's bits of `mode` are it.
    pub(super) fn parse(
        text: &[u8],
        mode: u32,
        accounts: &mut Accounts,
    ) -> Option<(Self, Vec<Vec<u8>>)> {
        let (mut entries, mut unknown) = (BTreeMap::new(), Vec::new());
        for line in entry_texts(text) {
            if entries.len() + unknown.len() >= MAX_ENTRIES {
                return None;
            }
            let fields: Vec<_> = line.splitn(5, |&it| it == b':').map(<[u8]>::trim_ascii).collect();
            // bsdtar, star and borg add the number after a name's rights.
            let (tag, name, rights, id) = match fields[..] {
                [tag, rights] => (tag, &[][..], rights, None),
                [tag, name, rights] => (tag, name, rights, None),
                [tag, name, rights, id] => (tag, name, rights, parse_id(id)),
                _ => return None,
            };
            let (rights, id) = (parse_rights(rights)?, id.or_else(|| parse_id(name)));
            let (who, is_user) = match (tag, name) {
                (b"user" | b"u", []) => (Some(Who::Owner), true),
                (b"group" | b"g", []) => (Some(Who::OwningGroup), false),
                (b"mask" | b"m", []) => (Some(Who::Mask), false),
                (b"other" | b"o", []) => (Some(Who::Other), false),
                (b"user" | b"u", _) => {
                    (id.or_else(|| accounts.uid_of(&unquoted(name)?)).map(Who::User), true)
                }
                (b"group" | b"g", _) => {
                    (id.or_else(|| accounts.gid_of(&unquoted(name)?)).map(Who::Group), false)
                }
                _ => return None,
            };
            match who {
                Some(who) => *entries.entry(who).or_insert(rights) &= rights,
                None => unknown.push((name.to_vec(), is_user, rights)),
            }
        }
        if entries.len() + unknown.len() > 3 {
            entries.entry(Who::Mask).or_insert(mode >> 3 & 7);
        }
        let mut acl = Self::checked(entries)?;
        acl.make_up_for(unknown.iter().map(|&(_, is_user, rights)| (is_user, rights)));
        Some((acl, unknown.into_iter().map(|(name, ..)| name).collect()))
    }

    /// The text, with numbers for users and groups.
    pub(super) fn text(&self) -> String {
        let line = |(who, rights): (&Who, &u32)| {
            let who = match who {
                Who::Owner => "user:".to_owned(),
                Who::User(id) => format!("user:{id}"),
                Who::OwningGroup => "group:".to_owned(),
                Who::Group(id) => format!("group:{id}"),
                Who::Mask => "mask:".to_owned(),
                Who::Other => "other:".to_owned(),
            };
            let rights = ["---", "--x", "-w-", "-wx", "r--", "r-x", "rw-", "rwx"][*rights as usize];
            format!("{who}:{rights}")
        };
        self.0.iter().map(line).collect::<Vec<_>>().join(",")
    }

    /// Whether a mode can say the same.
    pub(super) fn is_trivial(&self) -> bool {
        self.0.len() == 3
    }

    /// The permission bits of a file with this ACL. The group's bits show the mask.
    pub(super) fn mode(&self) -> u32 {
        let group = self.0.get(&Who::Mask).copied().unwrap_or(self.rights(Who::OwningGroup));
        self.rights(Who::Owner) << 6 | group << 3 | self.rights(Who::Other)
    }

    /// The widest permission bits that, with no ACL, give nobody more than this ACL does.
    ///
    /// A plain file is a regular one with no setuid or setgid bit. Whoever may read it can run a
    /// copy of it, so keeping a reader from running it is no reason to take that right from others.
    pub(super) fn mode_without_acl(&self, is_plain_file: bool) -> u32 {
        let in_effect = |rights: u32| if is_plain_file { rights | rights >> 2 } else { rights };
        let mut plain = self.clone();
        plain.make_up_for(self.0.iter().filter_map(|(who, &rights)| match who {
            Who::User(_) => Some((true, in_effect(rights))),
            Who::Group(_) => Some((false, in_effect(rights))),
            _ => None,
        }));
        plain.mode() & (0o707 | plain.rights(Who::OwningGroup) << 3)
    }

    /// An entry can also deny. Without it, a user would get the rights of any group or of others,
    /// and a group's members those of others. So this cuts those down to the rights of the entries
    /// that are `left_out`, each of which comes with whether it is for a user.
    fn make_up_for(&mut self, left_out: impl Iterator<Item = (bool, u32)>) {
        let (mask, mut for_groups, mut for_others) = (self.rights(Who::Mask), 7, 7);
        for (is_user, rights) in left_out {
            for_groups &= if is_user { rights } else { 7 };
            for_others &= rights & mask;
        }
        for (who, rights) in &mut self.0 {
            match who {
                Who::OwningGroup | Who::Group(_) => *rights &= for_groups,
                Who::Other => *rights &= for_others,
                _ => {}
            }
        }
    }

    fn rights(&self, who: Who) -> u32 {
        self.0.get(&who).copied().unwrap_or_default()
    }

    fn checked(entries: BTreeMap<Who, u32>) -> Option<Self> {
        let required = [Who::Owner, Who::OwningGroup, Who::Other];
        required.iter().all(|who| entries.contains_key(who)).then_some(Self(entries))
    }
}

/// The entries of an ACL's text, without comments.
fn entry_texts(text: &[u8]) -> impl Iterator<Item = &[u8]> {
    let lines = text.split(|&byte| matches!(byte, b'\n' | 0));
    let entries = lines.flat_map(|line| {
        let mut is_in_comment = false;
        line.split(|&byte| byte == b',').map_while(move |part| {
            let (entry, comment) =
                part.split_at(part.iter().position(|&byte| byte == b'#').unwrap_or(part.len()));
            let entry = (!is_in_comment).then_some(entry.trim_ascii());
            // A comment runs to the end of its line, but this one is also written between commas.
            is_in_comment = !comment.is_empty() && !comment.starts_with(b"#effective:");
            entry
        })
    });
    let entries = entries.filter(|entry| !entry.is_empty());
    entries.map(|entry| entry.strip_prefix(b"default:").unwrap_or(entry))
}

fn parse_rights(text: &[u8]) -> Option<u32> {
    let right = |letter: &u8| match letter {
        b'r' => Some(4),
        b'w' => Some(2),
        b'x' => Some(1),
        b'-' => Some(0),
        _ => None,
    };
    text.iter().try_fold(0, |all, letter| Some(all | right(letter)?))
}

fn parse_id(text: &[u8]) -> Option<u32> {
    str::from_utf8(text).ok()?.parse().ok().filter(|&id| id != NO_ID)
}

/// A name without the escapes of libacl, which writes a space as `\040` and a backslash as `\\`.
fn unquoted(mut text: &[u8]) -> Option<Arc<str>> {
    let mut name = Vec::new();
    loop {
        let (byte, rest) = match text {
            [b'\\', a @ b'0'..=b'3', b @ b'0'..=b'7', c @ b'0'..=b'7', rest @ ..] => {
                ((a - b'0') << 6 | (b - b'0') << 3 | (c - b'0'), rest)
            }
            [b'\\', byte @ b'\\', rest @ ..] | [byte, rest @ ..] => (*byte, rest),
            [] => return str::from_utf8(&name).ok().map(Arc::from),
        };
        name.push(byte);
        text = rest;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(text: &str) -> Option<Acl> {
        Acl::parse(text.as_bytes(), 0o640, &mut Accounts::default()).map(|(acl, _)| acl)
    }

    #[test]
    fn each_writer_s_text_gives_the_same_acl() {
        let plain = "user::rw-,user:0:rwx,group::---,group:77:r--,mask::r--,other::---";
        for text in [
            plain,
            "user::rw-\nuser:root:rwx\t#effective:r--\ngroup::---\ngroup:77:r--\nmask::r--\nother::---\n",
            "user::rw-,group::---,other::---,user:gone:rwx:0,group:root:r--:77,mask::r--",
            "# file: a, b\r\nu::rw,u:r\\157ot:rwx #effective:r--,g::-,g:77:r,m:r,o:- # c, d\n\0",
            "user::rw-,user:0:rwx,group::---,group:77:r--,other::---",
        ] {
            let acl = parse(text).unwrap();
            assert_eq!(acl.text(), plain, "{text}");
            assert_eq!(Acl::decode(&acl.encode()), Some(acl));
        }
        for bad in ["user::rw-", "user::rw-,group::rwz,other::---", "owner@:rwxp::allow", "x"] {
            assert_eq!(parse(bad), None, "{bad}");
        }
    }

    #[test]
    fn leaving_entries_out_gives_nobody_more() {
        let denied = parse("u::rw,u:no such user:r,g::rw,g:5:rwx,m::rwx,o::rx").unwrap();
        assert_eq!(denied.text(), "user::rw-,group::r--,group:5:r--,mask::rwx,other::r--");
        for (text, mode) in [
            ("u::rw,u:5:rw,g::-,m::rw,o::-", 0o600),
            ("u::rw,u:5:rw,g::r,m::rw,o::r", 0o644),
            ("u::rw,u:5:-,g::r,m::r,o::r", 0o600),
            ("u::rw,g::rw,g:5:-,m::r,o::r", 0o640),
            ("u::rwx,g::rx,o::x", 0o751),
        ] {
            assert_eq!(parse(text).unwrap().mode_without_acl(false), mode, "{text}");
        }
        let reader = parse("u::rwx,u:5:r,g::rx,m::rx,o::-").unwrap();
        assert_eq!([true, false].map(|it| reader.mode_without_acl(it)), [0o750, 0o740]);
    }
}
