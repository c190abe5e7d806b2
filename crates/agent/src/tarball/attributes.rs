//! Gives an entry the extended attributes, ACLs and flags that its pax records hold, and names each
//! record that a snapshot cannot keep.

use std::collections::{BTreeMap, HashSet};

use base64::Engine;
use base64::engine::general_purpose::STANDARD_NO_PAD;

use super::acl::{ACCESS_KEY, Acl, DEFAULT_KEY};
use super::fflags;
use super::pax::{self, Records};
use super::remarks::Remarks;
use crate::disk::accounts::Accounts;
use crate::disk::xattrs::{self, ACCESS_ACL, DEFAULT_ACL};
use crate::{Entry, Kind, ProblemKind, Xattr, escape};

/// bsdtar's form of an attribute: the name is escaped as in a URL, and the value is in base 64.
const LIBARCHIVE_PREFIX: &[u8] = b"LIBARCHIVE.xattr.";
const SELINUX_KEY: &str = "RHT.security.selinux";
/// Stands for the member of type `A`, in which Solaris keeps the next member's ACL.
pub(super) const SOLARIS_ACL_KEY: &str = "SUN.acl";

type Xattrs = BTreeMap<Vec<u8>, Vec<u8>>;

/// Reads the records of the member called `name`.
pub(super) struct AttributeReader<'a> {
    pub name: &'a [u8],
    pub records: &'a Records,
    pub accounts: &'a mut Accounts,
    pub remarks: &'a mut Remarks,
}

impl AttributeReader<'_> {
    pub(super) fn apply_to(mut self, entry: &mut Entry) {
        let mut all = self.xattrs();
        if !matches!(entry.kind, Kind::Symlink(_)) {
            self.access_acl(entry, &mut all);
        }
        if entry.is_directory() {
            self.acl(DEFAULT_KEY, DEFAULT_ACL, entry.mode, &mut all);
        }
        entry.xattrs = all.into_iter().map(|(name, value)| Xattr { name, value }).collect();
        if !xattrs::fit(&entry.xattrs) {
            let is_acl = |xattr: &Xattr| [ACCESS_ACL, DEFAULT_ACL].contains(&&xattr.name[..]);
            entry.xattrs.retain(|xattr| is_acl(xattr) && xattr.value.len() <= 1 << 16);
            self.lost("its attributes exceed 4 MiB");
        }
        let flags = fflags::parse(self.records.get(fflags::KEY).unwrap_or_default(), |flag| {
            let reason = format!("the flag '{}' is not kept, here or later", escape(flag));
            self.remarks.notice_once(self.name, reason);
        });
        entry.flags = if matches!(entry.kind, Kind::File | Kind::Directory) { flags } else { 0 };
        self.name_the_rest(entry);
    }

    fn xattrs(&mut self) -> Xattrs {
        let records = self.records;
        // bsdtar writes each attribute in both forms, and escapes the name its own way in both.
        let twins: HashSet<_> =
            records.iter().filter_map(|(key, _)| key.strip_prefix(LIBARCHIVE_PREFIX)).collect();
        let mut all = Xattrs::new();
        if let Some(label) = records.get(SELINUX_KEY) {
            // The kernel keeps a label with a NUL at its end, and tar leaves that out.
            let label = label.strip_suffix(b"\0").unwrap_or(label);
            all.insert(b"security.selinux".into(), [label, b"\0"].concat());
        }
        for (key, value) in records.iter() {
            let (name, value) = if let Some(name) = key.strip_prefix(LIBARCHIVE_PREFIX) {
                let digits = value.split(|&byte| byte == b'=').next().unwrap_or_default();
                (pax::decode_name(name, |_| true), STANDARD_NO_PAD.decode(digits).ok())
            } else if let Some(name) = key.strip_prefix(pax::XATTR_PREFIX)
                && !twins.contains(name)
            {
                (pax::decode_name(name, pax::is_escaped), Some(value.to_vec()))
            } else {
                continue;
            };
            match value.filter(|_| !name.is_empty() && !name.contains(&0)) {
                Some(value) => drop(all.insert(name, value)),
                None => self.lost(format!("its attribute '{}' is malformed", escape(&name))),
            }
        }
        all
    }

    /// The ACL decides the mode, as it does when tar sets it. A header's mode may be narrower, for
    /// the sake of programs that ignore ACLs.
    fn access_acl(&mut self, entry: &mut Entry, all: &mut Xattrs) {
        let has_acl = all.contains_key(ACCESS_ACL) || self.records.get(ACCESS_KEY).is_some();
        match self.acl(ACCESS_KEY, ACCESS_ACL, entry.mode, all) {
            Some(acl) => {
                entry.mode = entry.mode & !0o777 | acl.mode();
                if acl.is_trivial() {
                    all.remove(ACCESS_ACL);
                }
            }
            // Nothing tells whom the ACL kept out.
            None if has_acl => entry.mode &= !0o077,
            None => {}
        }
    }

    /// Makes sure that `attribute` holds a valid ACL or is absent. Where the archive has it both as
    /// an attribute and as text, the attribute counts, since its numbers need no lookup.
    fn acl(&mut self, key: &str, attribute: &[u8], mode: u32, all: &mut Xattrs) -> Option<Acl> {
        if let Some(acl) = all.get(attribute).and_then(|value| Acl::decode(value)) {
            return Some(acl);
        }
        let text = self.records.get(key);
        if all.remove(attribute).is_none() && text.is_none() {
            return None;
        }
        let Some((acl, unknown)) = text.and_then(|text| Acl::parse(text, mode, self.accounts))
        else {
            self.lost(match attribute {
                ACCESS_ACL => "its ACL is malformed, so only its owner keeps access",
                _ => "its default ACL is malformed, and is not kept",
            });
            return None;
        };
        for name in unknown {
            self.lost(format!(
                "its ACL is saved without '{}', a name that this machine does not know: \
                 import it where the name is known, or make the archive with --xattrs",
                escape(&name)
            ));
        }
        all.insert(attribute.to_vec(), acl.encode());
        Some(acl)
    }

    fn name_the_rest(&mut self, entry: &mut Entry) {
        for (key, value) in self.records.iter().filter(|(_, value)| !value.is_empty()) {
            let shown = escape(key);
            if is_foreign_acl(key) {
                // The mode is all that is left, and it would let in whom such an ACL keeps out.
                let may_deny =
                    key != b"SCHILY.acl.ace" || value.windows(4).any(|word| word == b"deny");
                if may_deny {
                    entry.mode &= !0o077;
                    entry.xattrs.retain(|xattr| xattr.name != ACCESS_ACL);
                }
                let outcome = if may_deny { ", so only its owner keeps access" } else { "" };
                self.lost(format!("its ACL ({shown}) is of a kind that is not kept{outcome}"));
            } else if !is_known(key) {
                let reason = format!("the pax record '{shown}' is not kept, here or later");
                self.remarks.notice_once(self.name, reason);
            }
        }
    }

    fn lost(&mut self, reason: impl std::fmt::Display) {
        self.remarks.add(self.name, ProblemKind::Metadata, reason);
    }
}

fn is_foreign_acl(key: &[u8]) -> bool {
    let keys = ["SCHILY.acl.ace", "MSWINDOWS.rawsd", "MSWINDOWS.sd", SOLARIS_ACL_KEY];
    keys.iter().any(|it| it.as_bytes() == key)
}

/// Whether a record is read, or only describes the archive or a thing that no backup keeps.
fn is_known(key: &[u8]) -> bool {
    const READ: [&str; 15] = [
        "path",
        "linkpath",
        "size",
        "mtime",
        "uid",
        "gid",
        "uname",
        "gname",
        "SCHILY.devmajor",
        "SCHILY.devminor",
        "GNU.dumpdir",
        ACCESS_KEY,
        DEFAULT_KEY,
        SELINUX_KEY,
        fflags::KEY,
    ];
    const OF_NO_USE: [&str; 12] = [
        "atime",
        "ctime",
        "charset",
        "hdrcharset",
        "comment",
        "LIBARCHIVE.creationtime",
        "SCHILY.acl.type",
        "SCHILY.archtype",
        "SCHILY.release",
        "SCHILY.dev",
        "SCHILY.ino",
        "SCHILY.nlink",
    ];
    let prefixes = [pax::XATTR_PREFIX, LIBARCHIVE_PREFIX, b"GNU.sparse."];
    READ.iter().chain(&OF_NO_USE).any(|known| known.as_bytes() == key)
        || prefixes.iter().any(|prefix| key.starts_with(prefix))
}
