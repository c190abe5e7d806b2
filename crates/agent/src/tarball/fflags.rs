//! The flags of `chattr` as text, in the record `SCHILY.fflags` that bsdtar and star know.

use crate::chattr::LETTERS;

pub(super) const KEY: &str = "SCHILY.fflags";

/// Each flag's letter in `chattr`, and its names. The first is written. bsdtar has no name for `m`
/// and `x`, and ignores ours.
const NAMES: [(char, &[&str]); 16] = [
    ('s', &["secdel", "securedeletion"]),
    ('u', &["undel"]),
    ('c', &["compress"]),
    ('S', &["sync"]),
    ('i', &["schg", "schange", "simmutable"]),
    ('a', &["sappnd", "sappend"]),
    ('d', &["nodump"]),
    ('A', &["noatime"]),
    ('m', &["dontcompress"]),
    ('j', &["journal-data", "journal"]),
    ('t', &["notail"]),
    ('D', &["dirsync"]),
    ('T', &["topdir"]),
    ('C', &["nocow"]),
    ('x', &["dax"]),
    ('P', &["projinherit"]),
];

fn named_flags() -> impl Iterator<Item = (u32, &'static [&'static str])> {
    LETTERS.iter().filter_map(|(flag, letter)| {
        NAMES.iter().find(|(named, _)| named == letter).map(|(_, names)| (*flag, *names))
    })
}

pub(super) fn format(flags: u32) -> String {
    let set = named_flags().filter(|(flag, _)| flags & flag != 0);
    set.map(|(_, names)| names[0]).collect::<Vec<_>>().join(",")
}

/// The flags in `text`. Calls `unknown` with each name that Linux has no flag for.
pub(super) fn parse(text: &[u8], mut unknown: impl FnMut(&[u8])) -> u32 {
    let mut flags = 0;
    for word in text.split(|byte| b", \t".contains(byte)).filter(|word| !word.is_empty()) {
        match named_flags().find(|(_, names)| names.iter().any(|name| name.as_bytes() == word)) {
            Some((flag, _)) => flags |= flag,
            None => unknown(word),
        }
    }
    flags
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_kept_flag_has_a_name() {
        for (flag, letter) in LETTERS {
            assert_eq!(parse(format(flag).as_bytes(), |_| panic!()), flag, "{letter}");
        }
        assert_eq!(format(0xd0), "schg,nodump,noatime");
    }
}
