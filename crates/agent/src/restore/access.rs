//! Narrows the rights to a file that cannot have its owner, its group or its ACL, so that nobody
//! gains by the loss.

use std::borrow::Cow;

use crate::Entry;
use crate::disk::xattrs::ACCESS_ACL;

pub(super) const SETUID: u32 = 0o4000;
pub(super) const SETGID: u32 = 0o2000;

/// The kernel's form of an ACL is this version, and then rules of 8 bytes: a tag and the rights as
/// 16 bits each, and the number of a user or a group.
const ACL_VERSION: [u8; 4] = 2_u32.to_le_bytes();
const NAMED_USER: u8 = 0x02;
const OWN_GROUP: u8 = 0x04;
const NAMED_GROUP: u8 = 0x08;
const MASK: u8 = 0x10;
const OTHERS: u8 = 0x20;

/// `entry` with the rights that it can safely have if it belongs to `uid` and `gid`.
pub(super) fn for_owner(entry: &Entry, uid: u32, gid: u32) -> Cow<'_, Entry> {
    let (mut narrowed, has_group) = (Cow::Borrowed(entry), gid == entry.gid);
    // Otherwise the program would run as whoever restored it.
    let unsafe_bits =
        if uid == entry.uid { 0 } else { SETUID } | if has_group { 0 } else { SETGID };
    if !entry.is_directory() && entry.mode & unsafe_bits != 0 {
        narrowed.to_mut().mode &= !unsafe_bits;
    }
    if !has_group {
        without_group(narrowed.to_mut());
    }
    narrowed
}

/// The members of the new group were among the others, and those of the old one now are. So both
/// get only what both had.
fn without_group(entry: &mut Entry) {
    let both = entry.mode >> 3 & entry.mode & 7;
    let Some(acl) = entry.xattrs.iter_mut().find(|xattr| xattr.name == ACCESS_ACL) else {
        entry.mode = entry.mode & !0o77 | both << 3 | both;
        return;
    };
    let acl = &mut acl.value;
    let group = common_rights(acl, &[OWN_GROUP, NAMED_GROUP, OTHERS]);
    let others = common_rights(acl, &[OWN_GROUP, MASK, OTHERS]);
    for rule in acl.get_mut(ACL_VERSION.len()..).unwrap_or_default().as_chunks_mut::<8>().0 {
        match rule[0] {
            OWN_GROUP => rule[2] = group as u8,
            OTHERS => rule[2] = others as u8,
            _ => {}
        }
    }
    // The group's bits in the mode are the mask, if the ACL has one.
    let has_mask = rules(acl).is_some_and(|rules| rules.iter().any(|rule| rule[0] == MASK));
    entry.mode &= if has_mask { !0o7 | others } else { !0o77 | group << 3 | others };
}

/// The mode for a file that has lost `acl`. The group's bits were the mask, and not what the group
/// could do. Those whom the ACL named are now in the group or among the others.
pub(super) fn without_acl(mode: u32, acl: &[u8]) -> u32 {
    let names_any =
        rules(acl).is_some_and(|it| it.iter().any(|it| matches!(it[0], NAMED_USER | NAMED_GROUP)));
    let group = common_rights(acl, &[OWN_GROUP, NAMED_USER, MASK]);
    let others = common_rights(acl, &[OTHERS, NAMED_USER, NAMED_GROUP])
        & if names_any { common_rights(acl, &[MASK]) } else { 7 };
    mode & (!0o77 | group << 3 | others)
}

fn rules(acl: &[u8]) -> Option<&[[u8; 8]]> {
    let (rules, rest) = acl.strip_prefix(&ACL_VERSION)?.as_chunks();
    (rest.is_empty() && !rules.is_empty()).then_some(rules)
}

/// The rights that all rules with one of these tags give; none if the ACL cannot be understood.
fn common_rights(acl: &[u8], tags: &[u8]) -> u32 {
    rules(acl).map_or(0, |rules| {
        let tagged = rules.iter().filter(|rule| tags.contains(&rule[0]));
        tagged.fold(7, |common, rule| common & u32::from(rule[2]))
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Kind, TreePath, Xattr};

    /// An ACL with one named user.
    fn acl([user, group, mask, others]: [u8; 4]) -> Vec<u8> {
        let rules =
            [(1, 6), (NAMED_USER, user), (OWN_GROUP, group), (MASK, mask), (OTHERS, others)];
        let rules = rules.map(|(tag, rights)| [tag, 0, rights, 0, 9, 0, 0, 0]);
        [&ACL_VERSION, rules.as_flattened()].concat()
    }

    #[test]
    fn a_lost_acl_gives_nobody_more() {
        assert_eq!(without_acl(0o660, &acl([6, 0, 6, 0])), 0o600, "the mask is not the group's");
        assert_eq!(without_acl(0o664, &acl([6, 4, 6, 4])), 0o644);
        assert_eq!(without_acl(0o644, &acl([0, 4, 4, 4])), 0o600, "one user was shut out");
        assert_eq!(without_acl(0o4755, b"unknown"), 0o4700);
    }

    #[test]
    fn another_group_gets_no_more_than_the_others_had() {
        let file = |mode| Entry::new(TreePath::new("f"), Kind::File, mode);
        for (mode, narrowed) in [(0o640, 0o600), (0o664, 0o644), (0o604, 0o600), (0o6775, 0o4755)] {
            assert_eq!(for_owner(&file(mode), 0, 1).mode, narrowed, "{mode:o}");
        }
        assert_eq!(for_owner(&file(0o6770), 1, 0).mode, 0o2770);
        let xattrs = |rights| vec![Xattr { name: ACCESS_ACL.to_vec(), value: acl(rights) }];
        let shared = Entry { xattrs: xattrs([6, 6, 6, 0]), ..file(0o660) };
        let narrowed = for_owner(&shared, 0, 1);
        assert_eq!((narrowed.mode, &narrowed.xattrs), (0o660, &xattrs([6, 0, 6, 0])));
    }
}
